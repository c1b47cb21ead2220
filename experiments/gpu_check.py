"""Run the CUDA tests and time each path, and write a report to paste.

python experiments/gpu_check.py [--out gpu-report.md]

On a CPU it runs a reduced form, with a stand-in for the graph.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch


def section(title: str, words: list[str]) -> tuple[bool, str]:
    """In a process of its own, since a failed capture can spoil one. A lost speed-up fails it."""
    root = Path(__file__).resolve().parents[1]
    done = subprocess.run([sys.executable, *words], cwd=root, capture_output=True, text=True)
    output = (done.stdout + done.stderr).replace(str(root), ".")
    passed = done.returncode == 0 and "warning: training without" not in output
    text = f"## {title}: {'passed' if passed else 'FAILED'}\n\n```\n{output[-6000:]}\n```\n"
    print(text, flush=True)
    return passed, text


def main() -> None:
    parser = argparse.ArgumentParser(description="Check and time the CUDA paths.")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    out = parser.parse_args().out
    tests = ["-m", "pytest", "-q", "--tb=short", "tests/method", "tests/runs/test_together.py"]
    timing = ["experiments/speed.py", "--algos", "uhm"]
    if torch.cuda.is_available():
        machine = torch.cuda.get_device_name()
        tests += ["-m", "gpu"]
        timing += ["--together", "16", "--seconds", "1"]
    else:
        machine = "NO GPU: the reduced form, on a CPU"
        tests += ["-m", "", "-k", "replayed_graph and uhm]"]
        timing += ["--preset", "cpu", "--together", "2", "--no-compile", "--seconds", "0.01"]
    results = [section("Tests", tests), section("Timing", timing)]
    title = f"# GPU check\n\n{machine}; torch {torch.__version__}.\n"
    out.write_text("\n".join([title, *(text for _, text in results)]), encoding="utf-8")
    print(f"wrote {out}")
    sys.exit(not all(passed for passed, _ in results))


if __name__ == "__main__":
    main()
