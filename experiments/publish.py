"""Keep a finished run's result, and rebuild the tables of docs/results.md and the README.

python experiments/publish.py                                  rebuild
python experiments/publish.py RUN --name NAME [--agent FILE]   keep a run's logs, and its agent
python experiments/publish.py RUN --name NAME --score-only     keep only a row of scores.csv

A page names the runs for each block: `<!-- KIND: PATTERN ... -->` up to `<!-- end -->`. KIND is
`table` (runs with logs), `scores` or `claim` (rows of scores.csv), or the name of a .png (curves).
"""

import argparse
import csv
import fnmatch
import json
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, stdev

import torch

ROOT = Path(__file__).resolve().parents[1]
if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))

import uhm  # noqa: E402
from uhm_extras.reports import pictures, tables  # noqa: E402
from uhm_extras.runs import stored  # noqa: E402

RESULTS, PAGE = ROOT / "experiments" / "results", ROOT / "docs" / "results.md"
SCORES = RESULTS / "scores.csv"
BLOCK = re.compile(
    r"(?s)(?P<start><!-- (?P<kind>table|scores|claim|[\w-]+\.png): (?P<patterns>.*?) -->\n)"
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


def score_row(run: tables.Run, name: str, together: int = 1) -> dict[str, str]:
    """A run that was trained together with others gets its share of their time."""
    config = run.config
    row = {"name": name, "environment": config["env_id"], "task": config["task"]}
    row |= {"method": tables.variant_label(config), "seed": config["seed"]}
    row |= {"score": f"{run.score:.2f}", "episodes": config["eval_episodes"]}
    row |= {
        "data": tables.data_label(config),
        "precision": "fp32" if config["device"] == "cpu" else "tf32",
    }
    row["hardware"] = config.get("hardware", "")
    return row | {"seconds": f"{run.result['training_seconds'] / together:.0f}"}


def keep_score(run: Path, name: str, together: int = 1) -> None:
    runs, _ = tables.read_runs(run)
    uhm.require(len(runs) == 1, f"{run} is not a finished, evaluated run")
    uhm.require(name not in read_scores(), f"{SCORES.name} has {name} already")
    with SCORES.open("a", newline="", encoding="utf-8") as file:
        row = score_row(runs[0], name, together)
        csv.writer(file, lineterminator="\n").writerow(row.values())


def read_scores() -> dict[str, dict[str, str]]:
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


def score_table(rows: list[dict[str, str]]) -> str:
    """Each method's seeds, with what all rows share stated once."""
    alike: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
    for row in rows:
        about = [row["environment"], f"task {row['task']}", *row["method"].split(", ")]
        alike[*about, row["data"], f"{row['episodes']} episodes"][row["seed"]] = float(row["score"])
    shared = [part for part in next(iter(alike)) if all(part in about for about in alike)]
    table = [["run", "seeds", "each run", "mean"]]
    for parts, scores in alike.items():
        label = ", ".join(part for part in parts if part not in shared)
        mean = f"{fmean(scores.values()):.1f}"
        table.append([label, " ".join(scores), listed(scores.values()), mean])
    return f"{tables.markdown(table)}\n\nAll rows: {', '.join(shared)}."


def claim_table(rows: list[dict[str, str]]) -> str:
    """Each algorithm's mean ± deviation over seeds and a run's time, beside the paper's figures."""
    table = [["environment", *map(str.upper, ALGOS), "the paper's, in that order"]]
    means = []
    for env in dict.fromkeys(row["environment"] for row in rows):
        cells, scores = [], []
        for algo in ALGOS:
            own = [x for x in rows if (x["environment"], x["method"].split(",")[0]) == (env, algo)]
            uhm.require(own, f"{SCORES.name} has no {algo} run on {env}")
            seeds = {row["seed"] for row in own}
            each = [fmean(float(x["score"]) for x in own if x["seed"] == seed) for seed in seeds]
            seconds = fmean(float(row["seconds"]) for row in own)
            cells.append(f"{fmean(each):.0f} ± {stdev(each):.0f} ({seconds:.0f} s)")
            scores.append(fmean(each))
        theirs = tables.paper_scores().get(env)
        table.append([env, *cells, ", ".join(theirs[algo] for algo in ALGOS) if theirs else ""])
        means.append(scores)
    table.append(["mean", *(f"{fmean(column):.0f}" for column in zip(*means, strict=True)), ""])
    return tables.markdown(table)


def rebuilt_page(page: str, runs: list[tables.Run], folder: Path | None = None) -> str:
    """The page with each block filled in. Curves are drawn only if there is a folder for them."""
    by_name, scores = {run.config["run_dir"]: run for run in runs}, read_scores()

    def fill(block: re.Match[str]) -> str:
        kind, patterns = block["kind"], block["patterns"]
        if kind in ("scores", "claim"):
            rows = [scores[name] for name in select(scores, patterns)]
            text = score_table(rows) if kind == "scores" else claim_table(rows)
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
    parser.add_argument("--score-only", action="store_true")
    options = parser.parse_args()
    try:
        if options.run:
            keep = keep_score if options.score_only else keep_logs
            keep(options.run, options.name or options.run.name)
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
