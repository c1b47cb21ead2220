"""Evaluate a saved agent, look at it, or tabulate a folder of runs.

python eval.py RUN                        the score, with no dataset and no repeated flags
python eval.py RUN --video policy.gif     also --futures and --errors, which picture the horizon model
python eval.py runs --format latex        a table of all runs below a folder; --curves draws them
"""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

import uhm
from uhm import require


@dataclass
class Options:
    """Evaluate a saved agent, or tabulate a folder of runs."""

    path: tyro.conf.Positional[Path]  # a run's folder, a checkpoint file, or a folder of runs
    episodes: int | None = None  # None: as many as in training. With a picture or a video, None skips the score
    device: str = "cpu"  # cpu, cuda or cuda:N
    env_id: str | None = None  # a Gymnasium environment, for an agent that was trained without one
    video: Path | None = None  # write one episode here, as .gif or .mp4
    futures: Path | None = None  # on a maze, draw the model's sampled futures beside real ones
    errors: Path | None = None  # draw the model's error against n
    format: Literal["markdown", "csv", "latex"] = "markdown"  # of the table
    by_task: bool = False  # give each task its own row in the table
    curves: Path | None = None  # draw the runs' learning curves


def show_agent(options: Options) -> None:
    require(options.episodes is None or options.episodes > 0, "--episodes must be at least 1")
    if options.video and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo reads this when it is imported.
    agent = uhm.load(options.path, options.device)
    args = uhm.resolve(uhm.Args(env_id=options.env_id)) if options.env_id else agent.args
    require(args.env_id, f"{options.path} was trained without a simulator; name one with --env-id")
    imports_module = ":" in args.env_id and not options.env_id  # A file must not choose what code runs.
    require(not imports_module, f"{args.env_id} imports a module; if you trust it, repeat it with --env-id")
    own_task = args.env_id == agent.args.env_id and "-task" not in (options.env_id or "")
    task = agent.args.task if own_task else args.task

    rendering = {"render_mode": "rgb_array"} if options.video and args.env_id not in uhm.OGBENCH else {}
    with uhm.make_env(args.env_id, task, **rendering) as env:
        uhm.check_fit(env, agent.units)
        wanted = {name: path for name in ("video", "futures", "errors") if (path := getattr(options, name))}
        for name, path in wanted.items():
            from experiments import pictures

            path.parent.mkdir(parents=True, exist_ok=True)
            getattr(pictures, name)(agent, env, path)
            print(f"wrote {path}")
        if options.episodes or not wanted:
            episodes = options.episodes or agent.args.eval_episodes or 50
            score = uhm.describe_score(uhm.evaluate(agent, env, episodes))
            print(f"{env.spec.id} after {int(agent.step):,} updates, {episodes} episodes: {score}")


def show_runs(options: Options) -> None:
    from experiments import tables

    runs, notes = tables.read_runs(options.path)
    groups, gaps = tables.group_runs(runs, options.by_task)
    for note in notes + gaps:
        print(note, file=sys.stderr)
    require(groups, f"there is no finished, evaluated run in {options.path}")
    print(tables.table(groups, options.format))
    if options.curves:
        tables.curves(groups, options.curves)


def main() -> None:
    options = tyro.cli(Options)
    try:
        is_agent = not options.path.is_dir() or (options.path / "checkpoint.pt").exists()
        if is_agent and not options.curves:
            show_agent(options)
        else:
            require(not (options.video or options.futures or options.errors), "pictures and videos need one agent")
            show_runs(options)
    except (uhm.InputError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
