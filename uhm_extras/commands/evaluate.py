"""The command behind `python eval.py` and `uhm-eval`."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

import uhm
from uhm import require
from uhm_extras import export
from uhm_extras.agents import given
from uhm_extras.agents.extended import Extended
from uhm_extras.data import holdout, sources
from uhm_extras.reports import pictures, ranking, tables
from uhm_extras.reports.report import Report
from uhm_extras.runs import envs, requests, starts, stored
from uhm_extras.settings import GIVEN, AllSettings, all_settings


@dataclass
class Options:
    """Evaluate, judge, picture or export a saved agent, tabulate runs, or rank policies."""

    path: tyro.conf.Positional[Path]  # a run's folder, a checkpoint, a folder of runs, or a log
    episodes: int | None = None  # None: as in training, or no score if a file is asked for
    device: str = "cpu"  # cpu, cuda or cuda:N
    env_id: str | None = None  # a Gymnasium environment, for an agent trained without one
    video: Path | None = None  # write one episode here, as .gif or .mp4
    futures: Path | None = None  # on a maze, draw the model's sampled futures beside real ones
    errors: Path | None = None  # draw the model's error against n
    report: Path | None = None  # judge the run by recorded episodes, and draw that here
    dataset: Path | None = None  # the episodes for --report (None: the run's own data)
    format: Literal["markdown", "csv", "latex"] = "markdown"  # of the table
    by_task: bool = False  # give each task its own row in the table
    curves: Path | None = None  # draw the runs' learning curves
    metric: str | None = None  # the key of metrics.jsonl to tabulate and draw (None: the score)
    by_time: bool = False  # draw those against training time, not updates
    export: Path | None = None  # write the policy here, as .pt2 or .onnx
    time_limit: int | None = None  # steps in an episode (None: as in training)
    rank: tuple[Path, ...] = ()  # value these saved agents or .onnx files, from the log
    ranges: Path | None = None  # draw their values' ranges here
    gamma: float = 0.99  # their discount
    as_stated: bool = False  # the log is right as it is: infer nothing, and doubt nothing


def environment_settings(options: Options, agent: uhm.Agent) -> AllSettings:
    settings = all_settings(agent.args)
    settings.time_limit = options.time_limit or settings.time_limit
    if options.env_id:
        named = requests.Args(options.env_id)
        if named.env_id != settings.env_id or "-task" in options.env_id:
            settings.env_id, settings.task = named.env_id, named.task
        return settings
    name = settings.env_id or ""
    remedy = "Judge it by --report report.png, use it by --export, or name one with --env-id"
    require(name, f"{options.path} was trained without a simulator. {remedy}")
    # A file must not choose what code runs.
    require(":" not in name, f"{name} imports a module; if you trust it, repeat it with --env-id")
    return settings


def show_report(options: Options, agent: uhm.Agent, path: Path) -> None:
    settings = all_settings(agent.args)
    if options.dataset:
        settings.dataset, settings.dataset_episodes = options.dataset, None
    trained_on = stored.read(options.path).get("identity", {}).get("data fingerprint")
    problem = "the run's data came from Python: save it by np.savez, and give it as --dataset"
    require(settings.dataset or settings.task, problem)
    has_env = settings.env_id and ":" not in settings.env_id
    with envs.open_env(settings) if has_env else contextlib.nullcontext() as env:
        dataset = sources.read(settings, None, env, settings.time_limit or envs.own_time_limit(env))
    starts.same_shapes(agent.units, dataset.units)
    rows: Any
    if dataset.summary["fingerprint"] != trained_on:
        rows, about = dataset.rows, "all of this data, which is not known to be the run's own"
    elif settings.holdout_episodes:
        dataset, rows = holdout.split(dataset, settings.holdout_episodes)
        about = f"{settings.holdout_episodes} held-out episodes"
    else:
        rows, about = dataset.rows, "rows that it trained on; --holdout-episodes keeps some apart"
    print(f"judged on {about}", *Report(agent, dataset, rows, path).findings, sep="\n")
    print(f"wrote {path}")


def show_agent(options: Options) -> None:
    for flag, count in [("episodes", options.episodes), ("time-limit", options.time_limit)]:
        require(count is None or count > 0, f"--{flag} must be at least 1")
    if options.video and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo reads this when it is imported.
    agent = stored.load(options.path, options.device)
    valued = all_settings(agent.args).policy
    if valued and valued != GIVEN:
        given.follow(agent, stored.usable_policy(valued, agent.units))
    drawings = {pictures.video: options.video, pictures.futures: options.futures}
    drawings[pictures.errors] = options.errors
    if options.export:
        export.export(agent, options.export)
        print(f"wrote {options.export}")
    if options.report:
        show_report(options, agent, options.report)
    if (options.export or options.report) and not (options.episodes or any(drawings.values())):
        return

    settings = environment_settings(options, agent)
    rendering = {"render_mode": "rgb_array"} if options.video and not settings.task else {}
    with envs.open_env(settings, None, **rendering) as env:
        envs.check_fit(env, agent.units)
        if isinstance(agent, Extended) and not settings.task:
            envs.check_starts(env, agent.units, agent.observations.undo(agent.seen[:, :-2]))
        for draw, path in drawings.items():
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                draw(agent, env, path)
                print(f"wrote {path}")
        if options.episodes or not any(drawings.values()):
            print(uhm.score_line(agent, env, options.episodes))


def show_runs(options: Options) -> None:
    runs, notes = tables.read_runs(options.path, options.metric)
    groups, gaps = tables.group_runs(runs, options.by_task)
    for note in notes + gaps:
        print(note, file=sys.stderr)
    wanted = f"run that logs {options.metric}" if options.metric else "evaluated run"
    require(groups, f"there is no finished, {wanted} in {options.path}")
    print(tables.table(groups, options.format))
    if options.curves:
        pictures.curves(groups, options.curves, options.by_time)


def main() -> None:
    options = tyro.cli(Options)
    try:
        is_agent = not options.path.is_dir() or (options.path / "checkpoint.pt").exists()
        if options.rank:
            settings = {x: getattr(options, x) for x in ("gamma", "time_limit", "as_stated")}
            policies = {str(path): path for path in options.rank}
            ranking.rank(options.path, policies, options.ranges, **settings)
        elif is_agent and not (options.curves or options.metric):
            show_agent(options)
        else:
            files = options.video, options.futures, options.errors, options.export, options.report
            require(not any(files), "pictures, videos, reports and exports need one agent")
            show_runs(options)
    except (uhm.InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
