"""A run of uhm.fit with what the extras add: other data and agents, workers, and trackers."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch

import uhm
from uhm import Agent, Row, Run, require
from uhm_extras.agents import audit, ensemble, given, make_agent
from uhm_extras.data import holdout, sources
from uhm_extras.data.doubts import Doubt
from uhm_extras.data.linking import Episodes
from uhm_extras.data.units import make_units
from uhm_extras.optional import optional
from uhm_extras.runs import envs, inputs, starts, stored, tracking, upgrade, workers
from uhm_extras.settings import GIVEN, AllSettings, all_settings, check_source


def train(args: uhm.Settings, data: Any = None, **options: Any) -> Agent:
    settings = all_settings(args)
    try:
        with uhm.isolated(settings.seed, settings.device), ExitStack() as cleanup:
            run = started_run(cleanup, settings, data, **options)
            uhm.fit(run)
    except RuntimeError as error:
        if re.search("allocate|bad_alloc", str(error)):
            problem = "the data or the networks are too large for memory"
            raise MemoryError(f"{problem}: {str(error).splitlines()[0]}") from error
        raise
    if isinstance(run.agent.actor, given.Given):
        print(value_line(run.log[-1], run.dataset))
    return run.agent


def value_line(row: Row, dataset: Any) -> str:
    value, share = f"{row['policy_value']:.4g}", row["outside_share"]
    if "policy_value_low" in row:  # An earlier release's log has no range.
        value += f" (from {row['policy_value_low']:.4g} to {row['policy_value_high']:.4g})"
    states = ensemble.states_valued(dataset)
    outside = f"{share:.0%} of the policy's actions lie outside the data's"
    if share > 0.5:
        return f"value   a guess, since {outside}: {value} over {states}"
    return f"value   {value} over {states}; {outside}"


def train_regenerated(args: uhm.Settings) -> Agent:
    """For uhm.train, once no host has given the file."""
    return train(all_settings(vars(args) | {"data_source": "regenerated"}))


def started_run(
    cleanup: ExitStack,
    settings: AllSettings,
    data: Any,
    env: Any = None,
    callback: Any = None,
    policy: given.Policy | None = None,
    **parts: type,
) -> Run:
    """A run that is ready for its next update. It holds its folder until `cleanup` closes."""
    for name, part in parts.items():
        require(name in ("actor", "measure"), f"train has no option '{name}'")
        require(isinstance(part, type), f"the {name} must be a class, not {part!r}")
    if isinstance(data, str | os.PathLike):  # The run records it, so that a report can find it.
        settings.dataset, data = os.fspath(data), None
    if policy is not None:
        require(settings.policy in (None, GIVEN), "give --policy or policy=, not both")
        settings.policy = GIVEN
    if isinstance(policy, str | os.PathLike):
        settings.policy, policy = os.fspath(policy), None
    check_source(settings, data is not None or settings.dataset is not None)
    settings = inputs.identified(settings, **parts)
    if settings.track:
        optional("wandb")  # Its lack is told before any work.

    make_env = partial(envs.open_env, settings, env)
    simulator = make_env()
    if simulator is not None:
        cleanup.callback(simulator.close)
    notes = {"environment": envs.label_of(simulator)} if env else {}
    dataset = checked_data(settings, data, simulator)
    settings = inputs.with_marks(settings, dataset)
    dataset, held_out = holdout.split(dataset, settings.holdout_episodes)
    if settings.init_from:
        notes["parent"] = (settings.inputs or {})["parent"]
    dataset.summary = dataset.summary | notes

    agent = built_agent(settings, dataset, policy, parts)
    name = re.sub(r"[^\w.-]", "_", settings.env_id or "own-data")
    name += f"-task{settings.task}" if settings.task else ""
    name += f"-{settings.algo}-seed{settings.seed}"
    has_own_code = bool(env or parts or policy is not None)
    if has_own_code and not settings.run_dir:  # Nothing tells whether it is still the same.
        agent.settings.run_dir = f"runs/{name}-{os.urandom(4).hex()}"
    tracker = settings.track and cleanup.enter_context(tracking.following(agent))
    on_row = row_listener(agent, dataset, held_out, [callback, tracker])
    score = simulator and workers.evaluator(simulator, settings.eval_workers, make_env)
    run = Run(agent, dataset, name, score, on_row)
    cleanup.enter_context(uhm.locked(run.folder))
    start(run, has_own_code)
    return run


def row_listener(
    agent: Agent, dataset: Episodes, held_out: torch.Tensor | None, readers: list[Any]
) -> Callable[[Row], None]:
    """It adds what the recorded rows say of the agent to a row, and hands copies to the readers."""
    settings = all_settings(agent.args)

    @cache  # Nothing that the agent learns changes it.
    def policy_value() -> Row:
        found = ensemble.estimate_for(agent, dataset)
        with audit.same_noise(agent):
            share = audit.outside_share(agent, dataset, dataset.rows)
        bounds = {"policy_value_low": found.low, "policy_value_high": found.high}
        return {"policy_value": found.value, **bounds, "outside_share": share}

    def on_row(row: Row) -> None:
        if settings.flow_output == "guided":  # Its loss is mostly noise that no fit removes.
            row |= audit.model_fit(agent, dataset, audit.spread_over(dataset.rows, 500))
        if held_out is not None:
            row |= audit.held_out_errors(agent, dataset, held_out)
        if settings.policy:
            row |= policy_value()
        for reader in filter(None, readers):
            reader(dict(row))

    return on_row


def start(run: Run, has_own_code: bool) -> None:
    """Run.start, from a checkpoint of any format."""
    saved = upgrade.upgrade(saved, run.folder) if (saved := uhm.stored_run(run.folder)) else {}
    settings = all_settings(run.agent.args)
    if "log" in saved and has_own_code:
        is_finished = saved["weights"]["step"] == settings.total_steps and not saved["summed"]
        problem = f"{run.folder} holds a run with your own code, which may have changed since"
        remedy = "name a new folder, or use uhm.load"
        is_function = settings.policy == GIVEN and not settings.began_in
        require(not (is_finished or is_function), f"{problem}: {remedy}")
    if "log" in saved and settings.began_in:
        theirs = saved["identity"].get("inputs")
        saved["identity"]["inputs"] = inputs.of_older_run(theirs, settings.inputs)
    if saved:
        run.restore(saved)
        upgrade.finish_due_rows(run, saved)
    run.start()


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
        if not (older or settings.as_stated):
            starts.check_units(units, dataset, settings.rounds)
    if settings.policy:
        policy = stored.usable_policy(settings.policy if policy is None else policy, units)

    torch.manual_seed(settings.seed)
    agent: Any = make_agent(settings, units, **parts)
    if parent:
        starts.start_from(parent, agent)
    if policy is not None:
        given.follow(agent, policy)
    return agent
