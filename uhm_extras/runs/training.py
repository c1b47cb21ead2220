"""A run of uhm.fit with what the extras add: other data and agents, workers, and trackers."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import uhm
from uhm import Agent, Row, Run, require
from uhm_extras.agents import agent_class
from uhm_extras.data import holdout, sources
from uhm_extras.runs import envs, tracking, upgrade, workers
from uhm_extras.settings import check_source, completed, not_deciding


@dataclass
class Plan:
    """The arguments of uhm.fit."""

    run: Run
    env: Any
    evaluate: Callable[..., Row]
    listeners: list[Callable[[Row], object]] = field(default_factory=list)

    def on_row(self, row: Row) -> None:
        for listener in self.listeners:
            listener(row)


def train(args: uhm.Settings, data: Any = None, **options: Any) -> Agent:
    try:
        with Run() as run:
            plan = prepare(run, args, data, **options)
            uhm.fit(run, plan.env, plan.evaluate, plan.on_row)
    except RuntimeError as error:
        if re.search("allocate|bad_alloc", str(error)):
            problem = "the data or the networks are too large for memory"
            raise MemoryError(f"{problem}: {str(error).splitlines()[0]}") from error
        raise
    return run.agent


def prepare(
    run: Run, args: uhm.Settings, data: Any, env: Any = None, callback: Any = None, **parts: type
) -> Plan:
    """Open the run. Whatever must be closed is closed with it."""
    for name, part in parts.items():
        require(name in ("actor", "measure"), f"train has no option '{name}'")
        require(isinstance(part, type), f"the {name} must be a class, not {part!r}")
    older = upgrade.older_run(args.run_dir)
    settings = upgrade.settings_to_continue(args, older) if older else completed(args)
    check_source(settings, data is not None or settings.dataset is not None)
    tracker = tracking.Tracker() if settings.track else None
    run.enter_context(torch.cuda.device(-1 if settings.device == "cpu" else settings.device))

    make = functools.partial(envs.open_env, settings, env)
    simulator = make()
    if simulator is not None:
        run.callback(simulator.close)
    time_limit = settings.time_limit or envs.own_time_limit(simulator)
    dataset = sources.read(settings, data, simulator, time_limit)
    if simulator is not None:
        envs.check_fit(simulator, dataset.units)
    dataset, held_out = holdout.split(dataset, settings.holdout_episodes)

    units = uhm.Units(**older["units"]) if older else dataset.units
    torch.manual_seed(settings.seed)
    agent = agent_class(settings, units)(settings, units, **parts)
    name = re.sub(r"[^\w.-]", "_", settings.env_id or "own-data")
    name += f"-task{settings.task}" if settings.task else ""
    name += f"-{settings.algo}-seed{settings.seed}"
    code = code_of(agent, has_own=bool(env or parts))
    run.open(agent, dataset, name, not_deciding(settings), code)

    plan = Plan(run, simulator, workers.evaluator(settings.eval_workers, make))
    if held_out is not None:
        plan.listeners.append(lambda row: row.update(holdout.errors(agent, dataset, held_out)))
    if callback:
        plan.listeners.append(lambda row: callback(dict(row)))
    if tracker and not (run.folder / "result.json").exists():
        run.enter_context(tracker.following(run))
        plan.listeners.append(tracker.log)
    upgrade.log_pending_rows(run, simulator, plan.on_row)
    return plan


def code_of(agent: Agent, has_own: bool) -> str:
    """What decides the result besides uhm.py, for the default folder's name.

    Nothing tells whether a user's own code is still the same, so it gets a new folder each time.
    """
    if has_own:
        return os.urandom(8).hex()
    if type(agent) is Agent:
        return ""
    root = Path(__file__).parents[1]
    files = [root / "chunks.py", *sorted(root.glob("agents/*.py"))]
    return "".join(path.read_text("utf-8") for path in files)
