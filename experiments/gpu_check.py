"""Check and time the CUDA paths in under ten minutes, and write a report to commit or to paste.

python experiments/gpu_check.py [--out gpu-report.md]

On a CPU it runs a reduced form, with stand-ins for the graph. One check needs a simulator.
"""

import argparse
import contextlib
import importlib.util
import io
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).resolve().parents[1]
if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))

import uhm  # noqa: E402
from experiments.speed import hardware  # noqa: E402
from uhm_extras.processes import usable_cores  # noqa: E402

HAS_GPU = torch.cuda.is_available()
SECONDS = 280  # for the checks, which run side by side, and again for the timing, which runs alone


def quietly_trained(args: uhm.Settings, arrays: dict[str, np.ndarray]) -> uhm.Agent:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        args.run_dir = folder
        return uhm.train(args, arrays)


def learn_a_cycle() -> None:
    """Three states follow each other, so linear algebra gives their values."""
    states = np.arange(3000) % 3
    arrays = {"observations": np.eye(3)[states], "rewards": -1.0 - states, "terminals": 0 * states}
    arrays["actions"] = np.random.default_rng(0).uniform(-1, 1, len(states))
    args = uhm.Args(preset="cpu", gamma=0.8, alpha=1, total_steps=20_000)  # long enough to compile
    if not HAS_GPU:
        args.total_steps, args.width, args.learning_rate = 800, 24, 0.005
    values = quietly_trained(args, arrays).value(np.eye(3), np.zeros((3, 1)))
    truth = np.linalg.solve(np.eye(3) - 0.8 * np.roll(np.eye(3), 1, axis=1), [-1, -2, -3])
    print(f"learned {values.round(2)}; exact {truth.round(2)}")
    sys.exit(not np.allclose(values, truth, rtol=0.03))


def swing_up() -> None:
    """With a GPU, the agent must beat the data's -558 by far. On a CPU it only has to run."""
    from experiments import pendulum

    args = uhm.Args(preset="cpu", width=96, flow_steps=2, total_steps=5000 if HAS_GPU else 5)
    agent = quietly_trained(args, pendulum.record(200 if HAS_GPU else 2))
    score = uhm.evaluate(agent, uhm.make_env("Pendulum-v1"), 50 if HAS_GPU else 1)["return"]
    print(f"return {score:.1f} after {args.total_steps} updates")
    sys.exit(HAS_GPU and score < -300)


def section(title: str, words: list[str]) -> tuple[bool, str]:
    """In a process of its own, since a failed capture can spoil one. A lost speed-up fails it."""
    start = time.monotonic()
    try:
        done = subprocess.run(
            [sys.executable, "-u", *words],
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=SECONDS,
        )
        output, code = done.stdout, done.returncode
    except subprocess.TimeoutExpired as error:
        output, code = (error.stdout or b"") + b"\nout of time", 1
    passed = code == 0 and b"warning: training without" not in output
    text = "\n".join(output.decode(errors="replace").replace(str(ROOT), ".").splitlines()[-60:])
    verdict = f"{'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s"
    print(text := f"## {title}: {verdict}\n\n```\n{text}\n```\n", flush=True)  # in case of a kill
    return passed, text


def main() -> None:
    parser = argparse.ArgumentParser(description="Check and time the CUDA paths.")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    out = parser.parse_args().out
    tests = ["-m", "pytest", "-q", "--tb=short", "--show-capture=stderr", "-m", ""]
    tests += ["tests/method/test_speed_ups.py", "tests/runs/test_together.py"]
    timing = ["experiments/speed.py", "--algos", "uhm"]
    call = "from experiments import gpu_check; gpu_check.{}()".format
    if HAS_GPU:  # Each algorithm compiles for a minute, so they go side by side.
        baselines = ["[td]", "[dtd]", "[mbtd]", "[ghm]"]
        kinds = [*baselines, f"not ({' or '.join(baselines)})"]
        checks = {f"CUDA tests, {kind}": [*tests, "-m", "gpu", "-k", kind] for kind in kinds}
        timing += ["--together", "16", "--seconds", "1"]
    else:
        checks = {"Stand-ins for CUDA": [*tests, "-k", "replayed_graph and uhm]"]}
        timing += ["--preset", "cpu", "--together", "2", "--no-compile", "--seconds", "0.01"]
    checks["Exact values"] = ["-c", call("learn_a_cycle")]
    skipped = ["Pendulum: skipped, since there is no simulator.\n"]
    if importlib.util.find_spec("ogbench"):
        checks["Pendulum"], skipped = ["-c", call("swing_up")], []

    with ThreadPoolExecutor(usable_cores()) as pool:
        results = list(pool.map(section, checks, checks.values()))
    results.append(section("Timing", timing))
    machine = hardware("cuda") if HAS_GPU else "NO GPU: the reduced form, on a CPU"
    code = f"uhm {uhm.__version__}, torch {torch.__version__}"
    parts = [f"# GPU check\n\n{machine}; {code}.\n", *(text for _, text in results), *skipped]
    out.write_text("\n".join(parts), encoding="utf-8")
    print(f"wrote {out}")
    sys.exit(not all(passed for passed, _ in results))


if __name__ == "__main__":
    main()
