"""A paper's table from a folder of runs."""

import csv
import io
import json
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
    "Success in % (or the named metric), the mean of its last three values, averaged over tasks "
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
    log: list[dict[str, Any]]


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


def read_runs(root: Path, metric: str | None = None) -> tuple[list[Run], list[str]]:
    """The finished runs below a folder, and a note on each other one."""
    finished, notes = [], []
    files = [path for name in ("config.json", "command.json") for path in root.rglob(name)]
    for folder in sorted({path.parent for path in files}):
        if not (folder / "result.json").exists():
            state = "unfinished" if (folder / "config.json").exists() else "never started"
            notes.append(f"{state}: {folder}")
            continue
        try:
            config, result, log = read_files(folder)
            if result["format_version"] > uhm.FORMAT_VERSION:
                notes.append(f"from a newer uhm: {folder}")
            elif not any((metric or "return") in row for row in log):
                notes.append(f"{f'no {metric}' if metric else 'not evaluated'}: {folder}")
            else:
                config = upgrade_settings(config, config["format_version"])
                finished.append((DEFAULTS | config, result, log))
        except (OSError, ValueError, KeyError) as error:
            notes.append(f"unreadable: {folder} ({error!r})")
    # Some environments report a success only when there is one. Returns can always be averaged.
    by_return = {env_label(config) for config, result, _ in finished if "success" not in result}
    runs = []
    for config, result, log in finished:
        measure = metric or ("return" if env_label(config) in by_return else "success")
        rows = [row for row in log if (metric or "return") in row]
        unit = 100 if measure == "success" else 1
        curve = {row["step"]: unit * row.get(measure, 0) for row in rows}
        score = fmean(list(curve.values())[-3:])
        runs.append(Run(config, score, curve, measure, result, log))
    return runs, notes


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
    if config.get("policy") == GIVEN:  # No two are known to be one.
        changes.append(Path(config["run_dir"]).name)
    elif not config.get("inputs"):  # Formats 1 and 2 kept paths, and no hashes.
        changes += [f"{key}={config[key]}" for key in ("init_from", "policy") if config.get(key)]
    return ", ".join([config["algo"], f"{config['preset']} preset", *changes])


def code_of(config: dict[str, Any]) -> str:
    """uhm.py's hash, then "-" and any of the extras'. A run that other code continued has "+"."""
    code = config.get("code")
    return code.get("hash", "unknown") if isinstance(code, dict) else "unknown"


def differ_in_code(runs: list[Run]) -> bool:
    """That only some use the extras, as a baseline does, is no difference."""
    codes = [code.partition("-") for run in runs for code in code_of(run.config).split("+")]
    return len({own for own, _, _ in codes}) > 1 or len({x for _, _, x in codes if x}) > 1


def group_runs(runs: list[Run], by_task: bool = False) -> tuple[list[Group], list[str]]:
    """Group what may be averaged, and note the tasks that a seed lacks."""
    alike: dict[tuple[str, str, str, int], dict[int, dict[int, Run]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    groups, notes = [], []
    is_mixed = differ_in_code(runs)
    for run in runs:
        config = run.config
        variant = variant_label(config) + f", code {code_of(config)}" * is_mixed
        for label in variant, f"{variant}, {config['run_dir']}":
            key = env_label(config), label, data_label(config), config["eval_episodes"]
            first = alike[key][config["seed"]].setdefault(config["task"] or 0, run)
            if first.curve == run.curve:  # Otherwise something differs that no label shows.
                break
        if first is not run:
            notes.append(f"repeated, and counted once: {config['run_dir']}")
    for (env, variant, data, _), seeds in sorted(alike.items()):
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


def rounded(number: float) -> str:
    """A loss may be far below a score's tenths."""
    return f"{number:.2g}" if 0 < abs(number) < 1 else f"{number:.1f}"


def mean_and_deviation(scores: list[float]) -> str:
    deviation = f" ± {rounded(stdev(scores))}" if len(scores) > 1 else ""
    return f"{rounded(fmean(scores))}{deviation} ({len(scores)})"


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
        unit = "" if group.first.measure == "success" else f"{group.first.measure} "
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
            margin = rounded(stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores))
            deviation = rounded(stdev(scores))
        about = [group.env, group.variant, group.data, spaced(group.tasks)]
        about += [" ".join(map(str, group.seeds)), str(config["eval_episodes"])]
        theirs = paper_scores().get(group.env, {}).get(config["algo"], "")
        mean = rounded(fmean(scores))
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


def own_labels(groups: list[Group]) -> list[str]:
    """For each group, its algorithm and what sets it apart from the others."""
    parts = []
    for group in groups:
        episodes = f"{group.first.config['eval_episodes']} episodes"
        parts.append(
            [*group.variant.split(", "), f"tasks {spaced(group.tasks)}", group.data, episodes]
        )
    shared = [part for part in parts[0][1:] if all(part in own for own in parts)]
    return [", ".join(part for part in own if part not in shared) for own in parts]
