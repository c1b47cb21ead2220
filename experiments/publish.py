"""Keep a run's logs under experiments/results/, and rebuild the tables and curves of docs/results.md from all of them.

python experiments/publish.py                                  rebuild
python experiments/publish.py RUN --name NAME [--agent FILE]   add a run first, and perhaps export its agent

The page names the runs for each block: `<!-- KIND: PATTERN ... -->` up to `<!-- end -->`. KIND is `table` (means and
intervals), `seeds` (every score) or the name of a .png (curves).
"""

import argparse
import fnmatch
import json
import re
import shutil
import statistics
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))

import uhm  # noqa: E402
from experiments import tables  # noqa: E402

RESULTS, PAGE = ROOT / "experiments" / "results", ROOT / "docs" / "results.md"
BLOCK = re.compile(r"(?s)(?P<start><!-- (?P<kind>table|seeds|[\w-]+\.png): (?P<patterns>.*?) -->\n).*?(?=<!-- end -->)")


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


def select(runs: list[tables.Run], patterns: str) -> list[tables.Run]:
    """The runs whose names match, in the order of the patterns."""
    chosen = []
    for pattern in patterns.split():
        matches = [run for run in runs if fnmatch.fnmatchcase(run.config["run_dir"], pattern)]
        uhm.require(matches, f"{PAGE.name} asks for the runs {pattern}, and there are none")
        chosen += matches
    return chosen


def seed_table(runs: list[tables.Run]) -> str:
    """Each seed's score, with what all rows share stated once. Three seeds say more than their interval does."""
    groups = tables.group_runs(runs, by_task=True)[0]
    groups.sort(key=lambda group: runs.index(group.first))
    shared, labels = tables.shared_and_own(groups)
    seeds = sorted({seed for group in groups for seed in group.seeds})
    rows = [["run", *(f"seed {seed}" for seed in seeds), "mean"], ["---"] * (len(seeds) + 2)]
    for group, label in zip(groups, labels, strict=True):
        scores = {seed: run.score for seed, (run,) in group.seeds.items()}
        cells = [f"{scores[seed]:.1f}" if seed in scores else "" for seed in seeds]
        rows.append([label, *cells, f"{statistics.mean(scores.values()):.1f}"])
    return "\n".join([*("| " + " | ".join(row) + " |" for row in rows), "", f"All rows: {shared}."])


def rebuilt_page(page: str, runs: list[tables.Run], pictures: Path | None = None) -> str:
    """The page with each block filled in. Curves are drawn only if there is a folder for them."""

    def fill(block: re.Match[str]) -> str:
        kind, chosen = block["kind"], select(runs, block["patterns"])
        groups = tables.group_runs(chosen)[0]
        if kind.endswith(".png"):
            if pictures:
                tables.curves(groups, pictures / kind)
            text = f"![Learning curves]({kind})"
        else:
            text = tables.table(groups, "markdown") if kind == "table" else seed_table(chosen)
        return f"{block['start']}{text}\n"

    return BLOCK.sub(fill, page)


def unreported(page: str, runs: list[tables.Run]) -> list[str]:
    """The names of the runs that no table shows. Leaving one out would be picking seeds."""
    patterns = " ".join(block["patterns"] for block in BLOCK.finditer(page) if not block["kind"].endswith(".png"))
    shown = select(runs, patterns)
    return [run.config["run_dir"] for run in runs if run not in shown]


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
        runs, notes = tables.read_runs(RESULTS)
        page = PAGE.read_text(encoding="utf-8")
        PAGE.write_text(rebuilt_page(page, runs, PAGE.parent), encoding="utf-8")
    except (uhm.InputError, OSError) as error:
        sys.exit(f"error: {error}")
    for note in notes + [f"in no table of {PAGE.name}: {name}" for name in unreported(page, runs)]:
        print(note, file=sys.stderr)


if __name__ == "__main__":
    main()
