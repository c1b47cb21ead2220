"""A run of uhm.fit with what the extras add: other data and agents, workers, and trackers."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch

import uhm
from uhm import Agent, Dataset, Row, Run, require
from uhm_extras.agents import agent_class, audit, given
from uhm_extras.data import holdout, linking, sources
from uhm_extras.data.doubts import Doubt
from uhm_extras.runs import envs, starts, tracking, upgrade, workers
from uhm_extras.settings import AllSettings, check_source, completed, not_deciding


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
    if isinstance(run.agent.actor, given.Given):
        print(audit.value_line(run.state["log"][-1]))
    return run.agent


def prepare(
    run: Run,
    args: uhm.Settings,
    data: Any,
    env: Any = None,
    callback: Any = None,
    policy: given.Policy | None = None,
    **parts: type,
) -> Plan:
    """Open the run. Whatever must be closed is closed with it."""
    for name, part in parts.items():
        require(name in ("actor", "measure"), f"train has no option '{name}'")
        require(isinstance(part, type), f"the {name} must be a class, not {part!r}")
    has_own_code = bool(env or parts) or policy is not None
    older = upgrade.older_run(args.run_dir)
    settings = upgrade.settings_to_continue(args, older) if older else completed(args)
    parent = uhm.read_checkpoint(settings.init_from) if settings.init_from else None
    if parent:
        settings = starts.inherited(settings, parent)
    if policy is not None:
        require(settings.policy in (None, given.FUNCTION), "give --policy or policy=, not both")
        settings.policy = given.FUNCTION
    if settings.policy:  # The model and the critic must follow it alone. Any code may be in it.
        settings.beta, settings.policy_noise, settings.compile = 0.0, 0.0, False
    check_source(settings, data is not None or settings.dataset is not None)
    tracker = tracking.Tracker() if settings.track else None
    run.enter_context(torch.cuda.device(-1 if settings.device == "cpu" else settings.device))

    make = functools.partial(envs.open_env, settings, env)
    simulator = make()
    if simulator is not None:
        run.callback(simulator.close)
    notes = {"environment": envs.label_of(simulator)} if env else {}
    try:
        dataset = checked_data(settings, data, simulator)
    except Doubt:
        if not older:
            raise
        dataset = checked_data(completed(vars(settings) | {"as_stated": True}), data, simulator)
    dataset, held_out = holdout.split(linking.view_of(dataset), settings.holdout_episodes)

    units = uhm.Units(**older["units"]) if older else dataset.units
    units = starts.same_shapes(uhm.Units(**parent["units"]), units) if parent else units
    if settings.policy and policy is None:
        policy = given.saved_policy(Path(settings.policy).expanduser(), units, settings.device)
    torch.manual_seed(settings.seed)
    agent = agent_class(settings, units)(settings, units, **parts)
    if parent:
        notes["parent"] = starts.start_from(parent, agent)
    if policy is not None:
        given.follow(agent, policy)
    dataset.summary = dataset.summary | notes
    name = re.sub(r"[^\w.-]", "_", settings.env_id or "own-data")
    name += f"-task{settings.task}" if settings.task else ""
    name += f"-{settings.algo}-seed{settings.seed}"
    code = code_of(agent, has_own_code) + notes.get("parent", "")
    run.open(agent, dataset, name, not_deciding(settings), code)

    plan = Plan(run, simulator, workers.evaluator(settings.eval_workers, make))
    if held_out is not None:
        plan.listeners.append(
            lambda row: row.update(audit.held_out_errors(agent, dataset, held_out))
        )
    if settings.policy:
        plan.listeners.append(lambda row: row.update(audit.policy_value(agent, dataset)))
    if callback:
        plan.listeners.append(lambda row: callback(dict(row)))
    if tracker and not (run.folder / "result.json").exists():
        run.enter_context(tracker.following(run))
        plan.listeners.append(tracker.log)
    upgrade.log_pending_rows(run, simulator, plan.on_row)
    return plan


def checked_data(settings: AllSettings, data: Any, simulator: Any) -> Dataset:
    time_limit = settings.time_limit or envs.own_time_limit(simulator)
    dataset = sources.read(settings, data, simulator, time_limit)
    if simulator is not None:
        envs.check_fit(simulator, dataset.units)
        if (data is not None or settings.dataset) and not settings.as_stated:
            envs.check_agreement(simulator, dataset)
    return dataset


def code_of(agent: Agent, has_own: bool) -> str:
    """What decides the result besides uhm.py, for the default folder's name.

    Nothing tells whether a user's code is still the same, so it gets a new folder each time.
    """
    if has_own:
        return os.urandom(8).hex()
    if type(agent) is Agent and not (agent.has_payoffs or agent.args.waves):
        return ""
    root = Path(__file__).parents[1]
    files = [root / "chunks.py", *sorted(root.glob("agents/*.py"))]
    if policy := getattr(agent.args, "policy", None):
        path = Path(policy).expanduser()
        files.append(path / "checkpoint.pt" if path.is_dir() else path)
    return sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
