"""Keep a finished run's result, and rebuild the tables of docs/results.md and the README.

python experiments/publish.py                                  rebuild
python experiments/publish.py RUN --name NAME [--agent FILE]   keep a run's logs, and its agent

A page names the runs for each block: `<!-- KIND: PATTERN ... -->` up to `<!-- end -->`. KIND is
`table` (runs with logs), `claim` or `choices` (rows of scores.csv, which claim.py adds), or the
name of a .png (curves).
"""

import argparse
import csv
import fnmatch
import itertools
import json
import re
import shutil
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

ROOT = Path(__file__).resolve().parents[1]
if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))

import uhm  # noqa: E402
from uhm import Row  # noqa: E402
from uhm_extras.reports import intervals, pictures, tables  # noqa: E402
from uhm_extras.runs import stored  # noqa: E402

RESULTS, PAGE = ROOT / "experiments" / "results", ROOT / "docs" / "results.md"
SCORES = RESULTS / "scores.csv"
BLOCK = re.compile(
    r"(?s)(?P<start><!-- (?P<kind>table|claim|choices|[\w-]+\.png): (?P<patterns>.*?) -->\n)"
    r".*?(?=<!-- end -->)"
)
ALGOS = ["uhm", "td", "dtd", "mbtd", "ghm"]
PACKAGES = ("torch", "numpy", "ogbench", "mujoco", "gymnasium")


def keep_logs(run: Path, name: str) -> None:
    """Copy what the table needs, without the paths and package list of the machine that made it."""
    uhm.require((run / "result.json").exists(), f"{run} is not a finished run")
    uhm.require(not (RESULTS / name).exists(), f"{RESULTS / name} exists; delete it to replace it")
    config = json.loads((run / "config.json").read_bytes())
    config |= {"run_dir": name, "dataset": config.get("dataset") and Path(config["dataset"]).name}
    config["dataset_dir"] = uhm.Settings.dataset_dir
    config["versions"] = {key: config["versions"][key] for key in PACKAGES}
    (RESULTS / name).mkdir(parents=True)
    (RESULTS / name / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for file in ("metrics.jsonl", "result.json"):
        shutil.copy(run / file, RESULTS / name)


def score_row(run: tables.Run, name: str, together: int = 1) -> Row:
    """A run that was trained together with others has the time of them all."""
    config = run.config
    row = {"name": name, "environment": config["env_id"]}
    row |= {key: config[key] for key in ("algo", "task", "seed", "alpha", "lambda_final")}
    row |= {"score": f"{run.score:.2f}", "return": f"{run.result['return']:.1f}"}
    row |= {"updates": config["total_steps"], "episodes": config["eval_episodes"]}
    row |= {"data": tables.data_label(config), "hardware": config["hardware"]}
    return row | {"together": together, "seconds": f"{run.result['training_seconds']:.0f}"}


def keep_score(run: tables.Run, name: str, together: int) -> None:
    uhm.require(name not in read_scores(), f"{SCORES.name} has {name} already")
    with SCORES.open("a", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerow(score_row(run, name, together).values())


def read_scores() -> dict[str, Row]:
    with SCORES.open(encoding="utf-8") as file:
        return {row["name"]: row for row in csv.DictReader(file)}


def export_agent(run: Path, path: Path) -> None:
    """A checkpoint that `uhm.load` reads, without the optimizer and the run's state.

    Once the step size has decayed, the EMA networks are the online ones, and are stored as those.
    """
    saved = stored.read(run)
    saved["args"] = stored.settings_of(saved).deciding()
    weights = saved["weights"]
    for name, tensor in weights.items():
        if torch.allclose(tensor, online := weights[name.removeprefix("ema.")], rtol=0, atol=1e-5):
            weights[name] = online
    torch.save(
        {key: saved[key] for key in ("format_version", "args", "parts", "units", "weights")}, path
    )


def select(names: Iterable[str], patterns: str) -> list[str]:
    """The names that match, in the order of the patterns."""
    chosen = []
    for pattern in patterns.split():
        matches = fnmatch.filter(names, pattern)
        uhm.require(matches, f"{PAGE.name} asks for the runs {pattern}, and there are none")
        chosen += matches
    return list(dict.fromkeys(chosen))


def listed(numbers: Iterable[float]) -> str:
    return ", ".join(f"{number:.1f}" for number in numbers)


def run_table(groups: list[tables.Group]) -> str:
    """Every seed's score, or every task's: a few of those say more than their deviation does."""
    rows = [["environment", "method", "data", "tasks", "seeds", "each run", "mean", "paper's UHM"]]
    for group in groups:
        tasks, seeds = tables.spaced(group.tasks), " ".join(map(str, group.seeds))
        each = listed(run.score for runs in group.seeds.values() for run in runs)
        unit = "return " if group.first.measure == "return" else ""
        mean = f"{unit}{fmean(group.scores.values()):.1f}"
        theirs = tables.paper_scores().get(group.env, {}).get("uhm", "")
        rows.append([group.env, group.variant, group.data, tasks, seeds, each, mean, theirs])
    return tables.markdown(rows)


def by_cell(rows: list[Row]) -> dict[str, dict[str, list[Row]]]:
    """Each environment's rows, by algorithm."""
    cells: dict = {row["environment"]: {algo: [] for algo in ALGOS} for row in rows}
    for row in rows:
        cells[row["environment"]][row["algo"]].append(row)
    for env, algo in itertools.product(cells, ALGOS):
        uhm.require(cells[env][algo], f"{SCORES.name} has no {algo} run on {env}")
    return cells


def seed_scores(rows: list[Row]) -> list[float]:
    """Each seed's mean over the tasks. It is rounded, so that equal scores tie."""
    seeds = sorted({row["seed"] for row in rows})
    return [round(fmean(float(x["score"]) for x in rows if x["seed"] == s), 1) for s in seeds]


def claim_table(rows: list[Row]) -> str:
    """Means with their intervals, and UHM's chance against each baseline. A set is a stratum."""
    cells = by_cell(rows)
    strata = {algo: [seed_scores(cells[env][algo]) for env in cells] for algo in ALGOS}
    mean = partial(intervals.with_interval, intervals.mean, digits=0)
    chance = partial(intervals.with_interval, intervals.chance_of_beating, digits=0)
    table = [["environment", *map(str.upper, ALGOS), "the paper's, in that order"]]
    for place, env in enumerate(cells):
        theirs = tables.paper_scores().get(env)
        ours = [mean([strata[algo][place]]) for algo in ALGOS]
        table.append([env, *ours, ", ".join(theirs[algo] for algo in ALGOS) if theirs else ""])
    table.append(["mean", *(mean(strata[algo]) for algo in ALGOS), ""])
    chances = [chance(strata["uhm"] + strata[algo]) for algo in ALGOS[1:]]
    return tables.markdown([*table, ["chance that UHM beats it", "", *chances, ""]])


def choices_table(rows: list[Row]) -> str:
    """The α and λ_f that each algorithm took from the grid."""
    table = [["environment", "updates", *map(str.upper, ALGOS)]]
    for env, cells in by_cell(rows).items():
        chosen = [f"{own[0]['alpha']}, {own[0]['lambda_final']}" for own in cells.values()]
        table.append([env, f"{int(cells['uhm'][0]['updates']):,}", *chosen])
    return tables.markdown(table)


def rebuilt_page(page: str, runs: list[tables.Run], folder: Path | None = None) -> str:
    """The page with each block filled in. Curves are drawn only if there is a folder for them."""
    by_name, scores = {run.config["run_dir"]: run for run in runs}, read_scores()

    def fill(block: re.Match[str]) -> str:
        kind, patterns = block["kind"], block["patterns"]
        if kind in ("claim", "choices"):
            rows = [scores[name] for name in select(scores, patterns)]
            text = claim_table(rows) if kind == "claim" else choices_table(rows)
            return f"{block['start']}{text}\n"
        groups, _ = tables.group_runs([by_name[name] for name in select(by_name, patterns)])
        if kind != "table" and folder:
            pictures.curves(groups, folder / kind)
        text = run_table(groups) if kind == "table" else f"![Learning curves]({kind})"
        return f"{block['start']}{text}\n"

    return BLOCK.sub(fill, page)


def unreported(page: str, runs: list[tables.Run]) -> list[str]:
    """The names of the runs with logs that no table shows. Leaving one out would pick seeds."""
    names = [run.config["run_dir"] for run in runs]
    patterns = [block["patterns"] for block in BLOCK.finditer(page) if block["kind"] == "table"]
    return [name for name in names if name not in select(names, " ".join(patterns))]


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("run", type=Path, nargs="?")
    parser.add_argument("--name", help="its name among the results (default: the folder's)")
    parser.add_argument("--agent", type=Path)
    options = parser.parse_args()
    try:
        if options.run:
            keep_logs(options.run, options.name or options.run.name)
            if options.agent:
                export_agent(options.run, options.agent)
        runs, notes = tables.read_runs(RESULTS)
        for path in (ROOT / "README.md", PAGE):
            page = path.read_text(encoding="utf-8")
            path.write_text(rebuilt_page(page, runs, path.parent), encoding="utf-8")
    except (uhm.InputError, OSError) as error:
        sys.exit(f"error: {error}")
    for note in notes + [f"in no table of {PAGE.name}: {name}" for name in unreported(page, runs)]:
        print(note, file=sys.stderr)


if __name__ == "__main__":
    main()
