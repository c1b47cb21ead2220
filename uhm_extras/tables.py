"""Tables and learning curves from a folder of runs, for eval.py."""

import csv
import io
import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

import uhm

# Settings that may differ between runs that are averaged together.
POOLED = {"seed", "task", *uhm.FREE_SETTINGS.split()}
LEGEND = (
    "Ours: success in % (or the return), the mean of the last three evaluations, averaged over tasks within a seed, "
    "then over seeds, with a 95% Student t interval. "
    "Paper: that algorithm, unablated, on all five tasks and the official data."
)


@dataclass
class Run:
    config: dict[str, Any]
    score: float
    curve: dict[int, float]
    measure: str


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


def paper_scores() -> dict[str, dict[str, str]]:
    with Path(__file__).with_name("paper.csv").open() as file:
        return {row["env"]: row for row in csv.DictReader(file)}


def read_runs(root: Path) -> tuple[list[Run], list[str]]:
    """The finished runs below a folder, and a note on each other one."""
    runs, notes = [], []
    for folder in sorted(
        {path.parent for name in ("config.json", "command.json") for path in root.rglob(name)}
    ):
        if not (folder / "result.json").exists():
            notes.append(
                f"{'unfinished' if (folder / 'config.json').exists() else 'never started'}: {folder}"
            )
            continue
        try:
            config, result = (
                json.loads((folder / name).read_bytes()) for name in ("config.json", "result.json")
            )
            rows = [
                json.loads(line)
                for line in (folder / "metrics.jsonl").read_bytes().splitlines()
                if line.strip()
            ]
            if result["format_version"] > uhm.FORMAT_VERSION:
                notes.append(f"from a newer uhm: {folder}")
            elif not result["evaluations"]:
                notes.append(f"not evaluated: {folder}")
            else:
                measure, unit = ("success", 100) if "success" in result else ("return", 1)
                curve = {row["step"]: unit * row[measure] for row in rows if measure in row}
                runs.append(Run(config, unit * result[measure], curve, measure))
        except (OSError, ValueError, KeyError) as error:
            notes.append(f"unreadable: {folder} ({error!r})")
    return runs, notes


def data_label(config: dict[str, Any]) -> str:
    """OGBench's tasks relabel one file, so there the fingerprint differs by task and cannot tell the data apart."""
    data = config["data"]
    is_ogbench = data["origin"] in ("official", "regenerated")
    return f"{data['origin']}, {data['rows']:,} rows" + (
        "" if is_ogbench else f", {data['fingerprint'][:8]}"
    )


def variant_label(config: dict[str, Any]) -> str:
    """The algorithm and preset, and each setting that departs from that preset's."""
    defaults = uhm.resolve(uhm.Args(env_id=config["env_id"], preset=config["preset"], device="cpu"))
    defaults.eval_every = math.ceil(config["total_steps"] / 10)
    keys = [
        field.name
        for field in fields(uhm.Args)
        if field.name not in POOLED | {"algo", "eval_episodes"}
    ]
    changes = [
        f"{key}={config[key]}"
        for key in keys
        if key in config and config[key] != getattr(defaults, key)
    ]
    return ", ".join([config["algo"], f"{config['preset']} preset", config["precision"], *changes])


def group_runs(runs: list[Run], by_task: bool = False) -> tuple[list[Group], list[str]]:
    """Group what may be averaged, and note the tasks that a seed lacks."""
    alike: dict[tuple[str, str, str, int], dict[int, dict[int, Run]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    groups, notes = [], []
    for run in runs:
        config = run.config
        key = config["env_id"], variant_label(config), data_label(config), config["eval_episodes"]
        if alike[key][config["seed"]].setdefault(config["task"] or 0, run) is not run:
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


def mean_and_interval(by_seed: Any) -> tuple[Any, Any]:
    """The mean over seeds (the first axis), and the half-width of its 95% Student t interval; NaN for one seed."""
    from scipy import stats

    count, mean = len(by_seed), np.mean(by_seed, axis=0)
    return mean, stats.t.ppf(0.975, count - 1) * stats.sem(by_seed) if count > 1 else mean * np.nan


def escape_latex(text: str) -> str:
    names = {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "±": r"$\pm$",
    }
    return re.sub(r"[\\~^±&%$#_{}]", lambda match: names.get(match[0], "\\" + match[0]), text)


def table(groups: list[Group], style: str) -> str:
    paper, is_csv = paper_scores(), style == "csv"
    ours = ["measure", "mean", "t95_half_width"] if is_csv else ["ours"]
    rows = [["environment", "method", "data", "tasks", "seeds", "episodes", *ours, "paper"]]
    for group in groups:
        config, measure = group.first.config, group.first.measure
        mean, interval = mean_and_interval(
            [np.mean([run.score for run in runs]) for runs in group.seeds.values()]
        )
        margin = "" if np.isnan(interval) else f"{interval:.1f}"
        cell = f"{'return ' * (measure == 'return')}{mean:.1f}{margin and ' ± ' + margin}"
        tasks, seeds = (
            " ".join(map(str, numbers)) for numbers in (filter(None, group.tasks), group.seeds)
        )
        about = [group.env, group.variant, group.data, tasks, seeds, str(config["eval_episodes"])]
        scores = [measure, f"{mean:.1f}", margin] if is_csv else [cell]
        rows.append([*about, *scores, paper.get(group.env, {}).get(config["algo"], "")])
    if is_csv:  # A spreadsheet would run a cell that starts like a formula.
        rows = [[re.sub(r"^([=+@]|-(?!\d))", r"'\1", cell) for cell in row] for row in rows]
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
        return text.getvalue().rstrip()
    if style == "latex":
        header, *body = [" & ".join(map(escape_latex, row)) + r" \\" for row in rows]
        return "\n".join(
            [
                f"% {LEGEND}",
                r"\begin{tabular}{lllllrrr}",
                header,
                r"\hline",
                *body,
                r"\end{tabular}",
            ]
        )
    header, *body = [
        "| " + " | ".join(re.sub(r"([|*<\\])", r"\\\1", cell) for cell in row) + " |"
        for row in rows
    ]
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body, "", LEGEND])


def shared_and_own(groups: list[Group]) -> tuple[str, list[str]]:
    """What describes all of the groups, and for each its algorithm and whatever else sets it apart."""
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


def curves(groups: list[Group], path: Path) -> None:
    """One panel for each environment. A band is the table's interval, so one seed has none."""
    uhm.optional("matplotlib")
    from matplotlib.figure import Figure

    envs = sorted({group.env for group in groups})
    columns = min(len(envs), 3)
    figure = Figure(
        figsize=(5.5 * columns, 4.2 * math.ceil(len(envs) / columns)), layout="constrained"
    )
    for index, env in enumerate(envs):
        axes = figure.add_subplot(math.ceil(len(envs) / columns), columns, index + 1)
        members = [group for group in groups if group.env == env]
        for group, label in zip(members, shared_and_own(members)[1], strict=True):
            steps = sorted(group.first.curve)
            by_seed = [
                np.mean([[run.curve[s] for s in steps] for run in runs], 0)
                for runs in group.seeds.values()
            ]
            mean, interval = mean_and_interval(by_seed)
            axes.plot(steps, mean, "o-", markersize=3, label=f"{label} (n = {len(by_seed)})")
            axes.fill_between(steps, mean - interval, mean + interval, alpha=0.15)
        is_success = members[0].first.measure == "success"
        axes.set(title=env, xlabel="updates", ylabel="success (%)" if is_success else "return")
        axes.set_ylim((-3, 103) if is_success else axes.get_ylim())
        axes.legend(fontsize=8)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        figure.savefig(path, dpi=100)
    except ValueError as error:
        raise uhm.InputError(f"{path}: {error}") from error
