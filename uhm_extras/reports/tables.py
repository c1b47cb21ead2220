"""A paper's table from a folder of runs."""

import csv
import io
import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from scipy import stats
from tabulate import tabulate

import uhm
from uhm_extras.agents.baselines import BASELINES
from uhm_extras.reports.intervals import interquartile_mean, with_interval
from uhm_extras.runs.upgrade import upgrade_settings
from uhm_extras.settings import DEFAULTS, FREE, GIVEN, all_settings, defaults

# Settings that may differ between runs that are averaged together.
POOLED = {"seed", "task", "began_in", *FREE}
# The entries of config.json that are no settings.
REPORTS = {"data", "versions", "format_version", "code", "hardware", "parts", "wandb_id"}
OUR_CLASSES = {"Agent", "Extended", *(kind.__name__ for kind in BASELINES.values())}
LEGEND = (
    "Success in % (or the return), the mean of the last three evaluations, averaged over tasks "
    "within a seed; then the mean ± the sample standard deviation over (so many) seeds. "
    "The paper's figures are for all five tasks and the official data."
)
SUITE_LEGEND = "IQM: the interquartile mean of all runs, with a 95% stratified bootstrap interval."


@dataclass
class Run:
    config: dict[str, Any]
    score: float
    curve: dict[int, float]
    measure: str
    result: dict[str, Any]
    seconds: dict[int, float]  # of training, up to each step of the log


@dataclass
class Group:
    """Runs that differ only in task and seed, every seed having the same tasks."""

    env: str
    variant: str
    data: str
    tasks: list[int]
    seeds: dict[int, list[Run]]

    @property
    def first(self) -> Run:
        return next(iter(self.seeds.values()))[0]

    @property
    def scores(self) -> dict[int, float]:
        """Each seed's mean over the tasks."""
        return {seed: fmean(run.score for run in runs) for seed, runs in self.seeds.items()}


def paper_scores() -> dict[str, dict[str, str]]:
    with Path(__file__).with_name("paper.csv").open() as file:
        return {row["env"]: row for row in csv.DictReader(file)}


def read_files(folder: Path) -> tuple[dict[str, Any], dict[str, Any], list[dict[str, Any]]]:
    """A finished run's config, result and log."""
    config, result = (json.loads((folder / x).read_bytes()) for x in ("config.json", "result.json"))
    lines = (folder / "metrics.jsonl").read_bytes().splitlines()
    return config, result, [json.loads(line) for line in lines if line.strip()]


def read_runs(root: Path) -> tuple[list[Run], list[str]]:
    """The finished runs below a folder, and a note on each other one."""
    finished, notes = [], []
    for folder in sorted(
        {path.parent for name in ("config.json", "command.json") for path in root.rglob(name)}
    ):
        if not (folder / "result.json").exists():
            state = "unfinished" if (folder / "config.json").exists() else "never started"
            notes.append(f"{state}: {folder}")
            continue
        try:
            config, result, rows = read_files(folder)
            if result["format_version"] > uhm.FORMAT_VERSION:
                notes.append(f"from a newer uhm: {folder}")
            elif not result["evaluations"]:
                notes.append(f"not evaluated: {folder}")
            else:
                config = upgrade_settings(config, config["format_version"])
                finished.append((DEFAULTS | config, result["return"], result, rows))
        except (OSError, ValueError, KeyError) as error:
            notes.append(f"unreadable: {folder} ({error!r})")
    # Some environments report a success only when there is one. Returns can always be averaged.
    by_return = {env_label(config) for config, _, result, _ in finished if "success" not in result}
    runs = []
    for config, score, result, rows in finished:
        curve, measure = {row["step"]: row["return"] for row in rows if "return" in row}, "return"
        if env_label(config) not in by_return:
            curve = {row["step"]: 100 * row.get("success", 0) for row in rows if "return" in row}
            score, measure = 100 * result["success"], "success"
        runs.append(Run(config, score, curve, measure, result, training_times(rows)))
    return runs, notes


def training_times(rows: list[dict[str, Any]]) -> dict[int, float]:
    times = {0: 0.0}
    for row in rows:
        last = next(reversed(times))
        pace = row.get("updates_per_second") or math.nan
        times[row["step"]] = times[last] + (row["step"] - last) / pace
    return times


def env_label(config: dict[str, Any]) -> str:
    """A user's `env=` takes the place of the named one."""
    return config["data"].get("environment") or config["env_id"] or ""


def data_label(config: dict[str, Any]) -> str:
    """OGBench's tasks relabel one file, so there the fingerprint would only tell tasks apart."""
    data = config["data"]
    is_ogbench = data["origin"].startswith(("official", "regenerated"))
    origin = data["origin"]
    if origin == "regenerated" and config["env_id"].startswith("antmaze"):
        origin += " by our expert"
    return f"{origin}, {data['rows']:,} rows" + (
        "" if is_ogbench else f", {data['fingerprint'][:8]}"
    )


def variant_label(config: dict[str, Any]) -> str:
    """The algorithm and preset, and each setting that departs from that preset's."""
    preset = {"preset": config["preset"]}
    usual = vars(all_settings(defaults(config["env_id"], preset) | preset | {"device": "cpu"}))
    named_elsewhere = POOLED | REPORTS | {"algo", "eval_episodes", "inputs", "policy"}
    keys = [*usual, *sorted(config.keys() - usual.keys())]  # The last are a user's own.
    changed = [key for key in keys if config.get(key, usual.get(key)) != usual.get(key)]
    changes = [f"{key}={config[key]}" for key in changed if key not in named_elsewhere]
    changes += [name for name in config.get("parts", []) if name not in OUR_CLASSES]
    changes += [f"{name} {content[:8]}" for name, content in (config.get("inputs") or {}).items()]
    if config.get("began_in") and not config.get("inputs"):  # It kept paths, and no hashes.
        changes += [f"{key}={config[key]}" for key in ("init_from", "policy") if config.get(key)]
        if config.get("policy") == GIVEN:
            changes.append(Path(config["run_dir"]).name)
    return ", ".join([config["algo"], f"{config['preset']} preset", *changes])


def code_of(config: dict[str, Any]) -> list[str]:
    """A run that other code continued has several hashes. Format 1 kept none."""
    code = config.get("code")
    return str(code.get("hash", "unknown") if isinstance(code, dict) else "unknown").split("+")


def group_runs(runs: list[Run], by_task: bool = False) -> tuple[list[Group], list[str]]:
    """Group what may be averaged, and note the tasks that a seed lacks."""
    alike: dict[tuple[str, str, str, int], dict[int, dict[int, Run]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    groups, notes = [], []
    for run in runs:
        config = run.config
        key = (
            env_label(config),
            variant_label(config),
            data_label(config),
            config["eval_episodes"],
        )
        if alike[key][config["seed"]].setdefault(config["task"] or 0, run) is not run:
            notes.append(f"repeated, and counted once: {config['run_dir']}")
    for (env, variant, data, _), seeds in sorted(alike.items()):
        pooled = [run.config for done in seeds.values() for run in done.values()]
        if len(codes := {code for config in pooled for code in code_of(config)}) > 1:
            notes.append(
                f"trained by different code: {env} ({variant}), {', '.join(sorted(codes))}"
            )
        all_tasks = {task for done in seeds.values() for task in done}
        by_tasks: dict[tuple[int, ...], dict[int, list[Run]]] = defaultdict(dict)
        for seed, done in sorted(seeds.items()):
            if missing := sorted(all_tasks - set(done)):
                notes.append(f"missing: {env} ({variant}), seed {seed}, tasks {missing}")
            for tasks in [(task,) for task in done] if by_task else [tuple(sorted(done))]:
                by_tasks[tasks][seed] = [done[task] for task in tasks]
        groups += [
            Group(env, variant, data, list(tasks), members)
            for tasks, members in sorted(by_tasks.items())
        ]
    return groups, notes


def mean_and_deviation(scores: list[float]) -> str:
    deviation = f" ± {stdev(scores):.1f}" if len(scores) > 1 else ""
    return f"{fmean(scores):.1f}{deviation} ({len(scores)})"


def suite_cells(groups: list[Group], envs: set[str]) -> list[str]:
    """One method's mean and IQM; blank unless it has each environment once, from one origin."""
    tasks = [(group.env, task) for group in groups for task in group.tasks]
    origins = {group.first.config["data"]["origin"] for group in groups}
    if {env for env, _ in tasks} != envs or len(set(tasks)) < len(tasks) or len(origins) > 1:
        return ["", ""]
    # Each environment weighs the same, however many rows it has.
    weights = [1 / sum(other.env == group.env for other in groups) for group in groups]
    mean = f"{fmean([fmean(group.scores.values()) for group in groups], weights):.1f}"
    seeds = groups[0].seeds.keys()
    if all(group.seeds.keys() == seeds for group in groups):
        by_seed = [fmean([group.scores[seed] for group in groups], weights) for seed in seeds]
        mean = mean_and_deviation(by_seed)
    by_task = [runs for group in groups for runs in zip(*group.seeds.values(), strict=True)]
    strata = [[run.score for run in runs] for runs in by_task]
    return [mean, with_interval(interquartile_mean, strata)]


def wide_rows(groups: list[Group]) -> list[list[str]]:
    """A row for each environment, then each suite; a column for each method, then the paper's."""
    paper, methods = paper_scores(), sorted({group.variant for group in groups})
    algos = sorted({group.first.config["algo"] for group in groups if group.env in paper})
    cells: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for group in groups:
        episodes = str(group.first.config["eval_episodes"])
        about = group.env, group.data, spaced(group.tasks), episodes
        unit = "return " if group.first.measure == "return" else ""
        cells[about][group.variant] = unit + mean_and_deviation(list(group.scores.values()))

    header = ["environment", "data", "tasks", "episodes", *methods]
    rows = [header + [f"paper's {algo}" for algo in algos]]
    for row, ours in sorted(cells.items()):
        theirs = [paper.get(row[0], {}).get(algo, "") for algo in algos]
        rows.append([*row, *(ours.get(method, "") for method in methods), *theirs])
    for suite in dict.fromkeys(scores["suite"] for scores in paper.values()):
        members = {env for env in paper if paper[env]["suite"] == suite}
        envs = members & {group.env for group in groups}
        if len(envs) < 2:
            continue
        summaries = [
            suite_cells([g for g in groups if g.variant == method and g.env in envs], envs)
            for method in methods
        ]
        means, quartiles = zip(*summaries, strict=True)
        theirs = [f"{fmean(float(paper[env][algo]) for env in envs):.1f}" for algo in algos]
        name = f"{suite} suite, {len(envs)} of {len(members)}"
        rows.append([f"{name}: mean", "", "", "", *means, *theirs])
        rows.append([f"{name}: IQM", "", "", "", *quartiles, *[""] * len(algos)])
    return rows


def long_rows(groups: list[Group]) -> list[list[str]]:
    """For programs and spreadsheets: a row for each environment and method, a number a cell."""
    header = "environment method data tasks seeds episodes measure mean t95_half_width paper std"
    rows = [header.split()]
    for group in groups:
        config, scores = group.first.config, list(group.scores.values())
        margin = deviation = ""
        if len(scores) > 1:
            margin = f"{stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores):.1f}"
            deviation = f"{stdev(scores):.1f}"
        about = [group.env, group.variant, group.data, spaced(group.tasks)]
        about += [" ".join(map(str, group.seeds)), str(config["eval_episodes"])]
        theirs = paper_scores().get(group.env, {}).get(config["algo"], "")
        mean = f"{fmean(scores):.1f}"
        rows.append([*about, group.first.measure, mean, margin, theirs, deviation])
    return rows


def spaced(tasks: list[int]) -> str:
    return " ".join(str(task) for task in tasks if task)


def on_one_line(rows: list[list[str]]) -> list[list[str]]:
    return [[" ".join(cell.split()) for cell in row] for row in rows]


def markdown(rows: list[list[str]]) -> str:
    markup = (
        r"[|*<`~&$\\]|(?<=\])\(|(?<![^\W_])_|_(?![^\W_])"  # An underscore within a word is text.
    )
    escaped = [[re.sub(markup, r"\\\g<0>", cell) for cell in row] for row in on_one_line(rows)]
    return tabulate(escaped, "firstrow", "github", disable_numparse=True)


def table(groups: list[Group], style: str) -> str:
    if style == "csv":  # A spreadsheet would run a cell that starts like a formula.
        rows = [[re.sub(r"^([=+@]|-(?!\d))", r"'\1", x) for x in row] for row in long_rows(groups)]
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
        return text.getvalue().rstrip()
    rows = wide_rows(groups)
    legend = f"{LEGEND} {SUITE_LEGEND}" if rows[-1][0].endswith("IQM") else LEGEND
    if style == "markdown":
        return f"{markdown(rows)}\n\n{legend}"
    return f"% {legend}\n" + tabulate(on_one_line(rows), "firstrow", "latex", disable_numparse=True)


def shared_and_own(groups: list[Group]) -> tuple[str, list[str]]:
    """What describes all of the groups, and for each its algorithm and what sets it apart."""
    parts = []
    for group in groups:
        tasks = [f"task{'s' * (len(group.tasks) > 1)} {' '.join(map(str, group.tasks))}"] * any(
            group.tasks
        )
        episodes = f"{group.first.config['eval_episodes']} episodes"
        parts.append([*group.variant.split(", "), group.env, *tasks, group.data, episodes])
    shared = [part for part in parts[0][1:] if all(part in own for own in parts)]
    return ", ".join(shared), [
        ", ".join(part for part in own if part not in shared) for own in parts
    ]
