"""Keep a finished run's score, and rebuild the tables of docs/results.md and the README.

python experiments/publish.py                                  rebuild
python experiments/publish.py RUN --name NAME [--agent FILE]   add to scores.csv; keep its agent

A page names the rows of scores.csv for each table: `<!-- KIND: PATTERN ... -->`, up to
`<!-- end -->`. KIND is one of TABLES.
"""

import argparse
import csv
import fnmatch
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from operator import itemgetter
from pathlib import Path
from statistics import fmean

import torch

ROOT = Path(__file__).resolve().parents[1]
if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))

import uhm  # noqa: E402
from uhm import Row  # noqa: E402
from uhm_extras.reports import intervals, tables  # noqa: E402
from uhm_extras.runs import stored  # noqa: E402

RESULTS, PAGE = ROOT / "experiments" / "results", ROOT / "docs" / "results.md"
SCORES = RESULTS / "scores.csv"
BLOCK = re.compile(r"(?s)(?P<start><!-- (?P<kind>\w+): (?P<patterns>.*?) -->\n).*?(?=<!-- end -->)")
ALGOS = ["uhm", "td", "dtd", "mbtd", "ghm"]
VALUES = "first_q", "discounted_return"  # what Q expects of an episode, and what the policy earns


def score_row(run: tables.Run, name: str, together: int = 1) -> Row:
    """A run that was trained together with others has the time of them all."""
    config = run.config
    row = {"name": name, "environment": config["env_id"]}
    row |= {key: config[key] for key in ("algo", "task", "seed", "alpha", "lambda_final")}
    row |= {"score": f"{run.score:.2f}", "return": f"{run.result['return']:.1f}"}
    row |= {"updates": config["total_steps"], "episodes": config["eval_episodes"]}
    row |= {"data": tables.data_label(config), "hardware": config["hardware"]}
    row |= {"together": together, "seconds": f"{run.result['training_seconds']:.0f}"}
    return row | {key: f"{run.result[key]:.1f}" if key in run.result else "" for key in VALUES}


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
    keys = "format_version", "args", "parts", "code", "units", "weights"
    torch.save({key: saved.get(key) for key in keys}, path)


def select(names: Iterable[str], patterns: str) -> list[str]:
    """The names that match, in the order of the patterns."""
    chosen = []
    for pattern in patterns.split():
        matches = fnmatch.filter(names, pattern)
        uhm.require(matches, f"{PAGE.name} asks for the runs {pattern}, and there are none")
        chosen += matches
    return list(dict.fromkeys(chosen))


def run_table(rows: list[Row]) -> str:
    """Each task's runs, by seed: a few scores say more than their deviation does."""
    table = [["set", "task", "data", "seeds", "each seed", "mean"]]
    for (env, task, data), group in itertools.groupby(
        rows, itemgetter("environment", "task", "data")
    ):
        seeds, scores = zip(*((row["seed"], float(row["score"])) for row in group), strict=True)
        each = ", ".join(f"{score:.0f}" for score in scores)
        table.append([env, task, data, ", ".join(seeds), each, f"{fmean(scores):.0f}"])
    return tables.markdown(table)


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
    table = [["set", *map(str.upper, ALGOS)]]
    for place, env in enumerate(cells):
        table.append([env, *(mean([strata[algo][place]]) for algo in ALGOS)])
    table.append(["mean", *(mean(strata[algo]) for algo in ALGOS)])
    chances = [chance(strata["uhm"] + strata[algo]) for algo in ALGOS[1:]]
    return tables.markdown([*table, ["chance that UHM beats it", "", *chances]])


def beside_table(rows: list[Row]) -> str:
    """Our means, each set's above the paper's."""
    table = [["set", "from", *map(str.upper, ALGOS)]]
    for env, cells in by_cell(rows).items():
        table.append([env, "ours", *(f"{fmean(seed_scores(own)):.0f}" for own in cells.values())])
        if theirs := tables.paper_scores().get(env):
            table.append(["", "the paper", *(theirs[algo] for algo in ALGOS)])
    return tables.markdown(table)


def task_table(rows: list[Row]) -> str:
    """One set's tasks, with each seed's score, and then means over the tasks."""
    scores: dict[tuple[str, str], list[float]] = defaultdict(list)
    for row in sorted(rows, key=itemgetter("seed")):
        scores[row["task"], row["algo"]].append(float(row["score"]))
    tasks = sorted({task for task, _ in scores})
    table = [["task", *map(str.upper, ALGOS)]]
    for task in tasks:
        table.append([task, *(", ".join(f"{x:.0f}" for x in scores[task, a]) for a in ALGOS)])

    def mean(algo: str, over: list[str]) -> str:
        cells = [scores[task, algo] for task in over]
        return f"{fmean(map(fmean, cells)):.0f}" if all(cells) else ""

    compared = [task for task in tasks if any(scores[task, algo] for algo in ALGOS[1:])]
    for over in [compared, tasks] if compared != tasks else [tasks]:
        table.append([f"mean of {', '.join(over)}", *(mean(algo, over) for algo in ALGOS)])
    theirs = tables.paper_scores()[rows[0]["environment"]]
    return tables.markdown([*table, ["the paper, over five", *(theirs[algo] for algo in ALGOS)]])


TABLES = {"runs": run_table, "claim": claim_table, "beside": beside_table, "tasks": task_table}


def rebuilt_page(page: str, scores: dict[str, Row]) -> str:
    def fill(block: re.Match[str]) -> str:
        rows = [scores[name] for name in select(scores, block["patterns"])]
        return f"{block['start']}{TABLES[block['kind']](rows)}\n"

    return BLOCK.sub(fill, page)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("run", type=Path, nargs="?")
    parser.add_argument("--name", help="its name among the results (default: the folder's)")
    parser.add_argument("--agent", type=Path)
    options = parser.parse_args()
    try:
        if options.run:
            runs, notes = tables.read_runs(options.run)
            uhm.require(len(runs) == 1, f"{options.run} is not one finished run: {notes}")
            keep_score(runs[0], options.name or options.run.name, together=1)
            if options.agent:
                export_agent(options.run, options.agent)
        for path in (ROOT / "README.md", PAGE):
            page = path.read_text(encoding="utf-8")
            path.write_text(rebuilt_page(page, read_scores()), encoding="utf-8")
    except (uhm.InputError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
