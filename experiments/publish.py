"""Keep a run's logs under experiments/results/, and rebuild the tables and curves of docs/results.md from all of them.

python experiments/publish.py                                  rebuild
python experiments/publish.py RUN --name NAME [--agent FILE]   add a run first, and perhaps export its agent
"""

import argparse
import json
import re
import shutil
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))

import uhm  # noqa: E402
from experiments import tables  # noqa: E402

RESULTS, PAGE = ROOT / "experiments" / "results", ROOT / "docs" / "results.md"


def keep_logs(run: Path, name: str) -> None:
    """Copy what the table needs, without the paths and the package list of the machine that made it."""
    uhm.require((run / "result.json").exists(), f"{run} is not a finished run")
    uhm.require(not (RESULTS / name).exists(), f"{RESULTS / name} exists; delete it first to replace it")
    config = json.loads((run / "config.json").read_bytes())
    config |= {"run_dir": name, "dataset": config["dataset"] and Path(config["dataset"]).name}
    config["dataset_dir"] = uhm.Args.dataset_dir
    config["versions"] = {key: config["versions"][key] for key in ("torch", "numpy", "ogbench", "mujoco", "gymnasium")}
    (RESULTS / name).mkdir(parents=True)
    (RESULTS / name / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for file in ("metrics.jsonl", "result.json"):
        shutil.copy(run / file, RESULTS / name)


def export_agent(run: Path, path: Path) -> None:
    """A checkpoint that `uhm.load` reads, without the optimizer and the run's state."""
    saved = uhm.read_checkpoint(run / "checkpoint.pt")
    saved["args"] |= {"run_dir": None, "dataset": None, "dataset_dir": uhm.Args.dataset_dir}
    torch.save({key: saved[key] for key in ("format_version", "args", "units", "weights")}, path)


def rebuilt_page(runs: list[tables.Run]) -> str:
    """The page, with the table of all runs and that of the puzzle's tasks filled in between their markers."""
    page, puzzles = PAGE.read_text(encoding="utf-8"), [run for run in runs if run.config["env_id"] == "puzzle-3x3-play"]
    whole = tables.table(tables.group_runs(runs)[0], "markdown")
    tasks = tables.table(tables.group_runs(puzzles, by_task=True)[0], "markdown").removesuffix(tables.LEGEND).strip()
    filled = {"table": whole, "tasks": tasks}
    return re.sub(r"(?s)(<!-- (table|tasks) -->\n).*?(?=<!-- end -->)", lambda m: f"{m[1]}{filled[m[2]]}\n", page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, nargs="?")
    parser.add_argument("--name", help="the folder under experiments/results/ (default: the run's own name)")
    parser.add_argument("--agent", type=Path)
    options = parser.parse_args()
    try:
        if options.run:
            keep_logs(options.run, options.name or options.run.name)
            if options.agent:
                export_agent(options.run, options.agent)
    except (uhm.InputError, OSError) as error:
        sys.exit(f"error: {error}")
    runs, notes = tables.read_runs(RESULTS)
    groups, gaps = tables.group_runs(runs)
    for note in notes + gaps:
        print(note, file=sys.stderr)
    PAGE.write_text(rebuilt_page(runs), encoding="utf-8")
    tables.curves(groups, PAGE.with_name("curves.png"))


if __name__ == "__main__":
    main()
