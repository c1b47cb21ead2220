"""A run of uhm.fit with what the extras add: other data and agents, workers, and trackers."""

import copy
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

import uhm
from uhm import Agent, Row, require
from uhm_extras.agents import audit, given, make_agent, trust
from uhm_extras.data import holdout, sources
from uhm_extras.data.doubts import Doubt
from uhm_extras.data.linking import Episodes
from uhm_extras.data.units import make_units
from uhm_extras.runs import envs, inputs, starts, stored, tracking, workers
from uhm_extras.settings import GIVEN, AllSettings, all_settings, check_source


def train(args: uhm.Settings, data: Any = None, **options: Any) -> Agent:
    try:
        with uhm.isolated(all_settings(args)), ExitStack() as cleanup:
            fit = prepare(cleanup, args, data, **options)
            fit()
    except RuntimeError as error:
        if re.search("allocate|bad_alloc", str(error)):
            problem = "the data or the networks are too large for memory"
            raise MemoryError(f"{problem}: {str(error).splitlines()[0]}") from error
        raise
    agent = fit.args[0]
    if isinstance(agent.actor, given.Given):
        _, log, *_ = stored.read(agent.args.run_dir)["run"]
        print(trust.value_line(log[-1], fit.args[1]))
    return agent


def train_regenerated(args: uhm.Settings) -> Agent:
    """For uhm.train, once no host has given the file."""
    return train(all_settings(vars(args) | {"data_source": "regenerated"}))


def prepare(
    cleanup: ExitStack,
    args: uhm.Settings,
    data: Any,
    env: Any = None,
    callback: Any = None,
    policy: given.Policy | None = None,
    **parts: type,
) -> partial:
    """uhm.fit, with its agent, its data and all else filled in."""
    for name, part in parts.items():
        require(name in ("actor", "measure"), f"train has no option '{name}'")
        require(isinstance(part, type), f"the {name} must be a class, not {part!r}")
    settings = all_settings(args)
    if isinstance(data, str | os.PathLike):  # The run records it, so that a report can find it.
        settings.dataset, data = os.fspath(data), None
    if policy is not None:
        require(settings.policy in (None, GIVEN), "give --policy or policy=, not both")
        settings.policy = GIVEN
    check_source(settings, data is not None or settings.dataset is not None)
    settings = inputs.identified(settings, **parts)
    tracker = tracking.Tracker() if settings.track else None

    make_env = partial(envs.open_env, settings, env)
    simulator = make_env()
    if simulator is not None:
        cleanup.callback(simulator.close)
    notes = {"environment": envs.label_of(simulator)} if env else {}
    dataset = checked_data(settings, data, simulator)
    dataset, held_out = holdout.split(dataset, settings.holdout_episodes)
    if settings.init_from:
        notes["parent"] = (settings.inputs or {})["parent"]
    dataset.summary = dataset.summary | notes

    agent = built_agent(settings, dataset, policy, parts)
    name = re.sub(r"[^\w.-]", "_", settings.env_id or "own-data")
    name += f"-task{settings.task}" if settings.task else ""
    name += f"-{settings.algo}-seed{settings.seed}"
    if (env or parts or policy is not None) and not settings.run_dir:
        # A user's code can depend on anything, so nothing tells whether it is still the same.
        agent.asked.run_dir = f"runs/{name}-{os.urandom(4).hex()}"

    listeners: list[Callable[[Row], object]] = []
    if settings.flow_output == "guided":  # Its loss is mostly noise that no fit removes.
        rows = audit.spread_over(dataset.rows, 500)
        listeners.append(lambda row: row.update(audit.model_fit(agent, dataset, rows)))
    if held_out is not None:
        listeners.append(lambda row: row.update(audit.held_out_errors(agent, dataset, held_out)))
    if settings.policy:
        listeners.append(lambda row: row.update(trust.policy_value(agent, dataset)))
    if callback:
        listeners.append(lambda row: callback(dict(row)))
    if tracker:
        listeners.append(cleanup.enter_context(tracker.following(agent)))

    def on_row(row: Row) -> None:
        for listener in listeners:
            listener(row)

    score = None
    if simulator is not None:
        score = workers.evaluator(simulator, settings.eval_workers, make_env)
    read = partial(read_run, agent, on_row, score=score)
    return partial(uhm.fit, agent, dataset, name, score=score, callback=on_row, read=read)


def checked_data(settings: AllSettings, data: Any, simulator: Any) -> Episodes:
    time_limit = settings.time_limit or envs.own_time_limit(simulator)
    try:
        dataset = sources.read(settings, data, simulator, time_limit)
        if simulator is not None:
            envs.check_fit(simulator, dataset.units)
            if (data is not None or settings.dataset) and not settings.as_stated:
                envs.check_agreement(simulator, dataset)
    except Doubt:
        if not settings.began_in:
            raise
        # An earlier release accepted this data.
        return checked_data(all_settings(vars(settings) | {"as_stated": True}), data, simulator)
    return dataset


def built_agent(
    settings: AllSettings, dataset: Episodes, policy: given.Policy | None, parts: dict[str, type]
) -> Agent:
    """In the units of its parent, or of the older run that it continues, or else of its data."""
    parent = stored.read(settings.init_from) if settings.init_from else None
    older = settings.began_in and uhm.stored_run(settings.run_dir)
    units = dataset.units
    if source := stored.read(str(settings.run_dir)) if older else parent:
        units = starts.same_shapes(make_units(**source["units"]), units)
        if not older:
            starts.check_reach(units, dataset.units)
    function = policy
    if settings.policy and policy is None:
        policy = stored.load_policy(settings.policy, units, settings.device)

    torch.manual_seed(settings.seed)
    agent: Any = make_agent(settings, units, **parts)
    if parent:
        starts.start_from(parent, agent)
    if policy is not None:
        given.follow(agent, policy)
    if function is not None:
        content = inputs.function_hash(function, units, settings.device)
        agent.asked.inputs = (settings.inputs or {}) | {"policy": content}
    return agent


def read_run(agent: Any, on_row: Callable[[Row], None], folder: str, score: Any) -> Row:
    """uhm.stored_run, for a run of any format."""
    version = uhm.stored_run(folder).get("format_version")
    saved = stored.read(folder) if version else {}
    require(not saved or "run" in saved, f"{folder} holds a saved agent, and no run to continue")
    if version in (1, 2) and getattr(agent.args, "inputs", None):  # They kept no such hashes.
        saved["identity"]["inputs"] = agent.args.inputs
    for waiting in saved.get("pending", []):
        row = waiting["row"]
        if waiting["episodes"]:
            then = copy.deepcopy(agent).cpu()
            then.load_state_dict(waiting["weights"])
            row |= score(then, episodes=waiting["episodes"])
        on_row(row)
        saved["run"][1].append(row)
    return saved
