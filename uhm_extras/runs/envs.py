"""An environment to evaluate in: one whose episodes end, and that fits the data."""

import json
from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import Any

import numpy as np
import torch

import uhm
from uhm import InputError, Units, make_env, require
from uhm_extras.data import dicts
from uhm_extras.data.columns import warn
from uhm_extras.data.doubts import trust
from uhm_extras.data.linking import Episodes
from uhm_extras.data.units import layout_of, vectors
from uhm_extras.optional import optional
from uhm_extras.settings import AllSettings

LONGEST_EPISODE = 10_000  # where neither the environment nor --time-limit sets a limit


def open_env(
    settings: AllSettings, factory: Callable[[], Any] | None = None, **options: Any
) -> Any:
    limit = settings.time_limit
    if factory is not None:
        require(callable(factory), "env must be a function that makes an environment")
        env = factory()
        kind = type(env).__name__
        is_vector = isinstance(env, optional("gymnasium").vector.VectorEnv)
        require(not is_vector, f"{kind} is a vector environment: pass a single one")
        problem = f"{kind} is not a gymnasium.Env; the package shimmy converts older kinds"
        require(isinstance(env, optional("gymnasium").Env), problem)
    elif settings.env_id:
        try:
            env = make_env(settings.env_id, settings.task, max_episode_steps=limit, **options)
        except (optional("gymnasium").error.Error, ImportError) as error:
            cause = str(error).split(" Did you mean")[0]  # It would suggest one of OGBench's.
            remedy = "Name an installed Gymnasium environment, or leave --env-id out"
            problem = f"cannot make the environment {settings.env_id}: {cause}"
            raise InputError(f"{problem} {remedy}") from error
    else:
        return None
    if limit is None and own_time_limit(env) is None:
        limit = LONGEST_EPISODE
        problem = f"{name_of(env)} has no time limit, so episodes are cut after {limit:,} steps"
        uhm.warn(f"{problem}. --time-limit sets another")
    if limit not in (None, own_time_limit(env)):
        env = optional("gymnasium").wrappers.TimeLimit(env, limit)
    return env


def own_time_limit(env: Any) -> int | None:
    try:
        return env.get_wrapper_attr("_max_episode_steps")
    except AttributeError:
        return None


def name_of(env: Any) -> str:
    return env.spec.id if env.spec else type(env.unwrapped).__name__


def label_of(env: Any) -> str:
    """For tables, which keep a user's environments apart: a name, and a hash of its settings."""
    settings, layer = [env.spec and env.spec.kwargs], env
    while layer is not None:
        own = {key: x for key, x in vars(layer).items() if isinstance(x, int | float | str)}
        settings.append((type(layer).__name__, own))
        layer = vars(layer).get("env")
    text = json.dumps(settings, default=lambda value: type(value).__name__)
    return f"{name_of(env)} {sha256(text.encode()).hexdigest()[:6]}"


def first_observation(env: Any) -> Any:
    """It also checks that the environment speaks Gymnasium's interface, one step at a time."""
    old = f"{name_of(env)} has old Gym's interface, and uhm needs Gymnasium's"
    try:
        result = env.reset(seed=0)
    except TypeError as error:
        raise InputError(f"{old}: reset(seed=0) raised {error!r}") from error
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    require(is_pair, f"{old}: reset must return (observation, info)")
    parts = dicts.leaves({"": result[0]}).values()
    problem = f"{name_of(env)} gives tensors or batches: wrap it, to give one numpy observation"
    is_batch = isinstance(result[0], np.ndarray) and result[0].shape[:-1] == (1,)
    require(not (is_batch or any(map(torch.is_tensor, parts))), problem)
    return result[0]


def check_agreement(env: Any, dataset: Episodes) -> None:
    """Data that was scaled or rearranged on its way to the file would get a false score."""
    units, name = dataset.units, name_of(env)
    layout = layout_of(units)
    keys = layout.keys
    problem = f"the data has dict observations, joined in the order {', '.join(keys)}"
    is_keyed = isinstance(first_observation(env), Mapping | tuple)
    trust(len(keys) < 2 or is_keyed, f"{problem}, and {name} gives vectors in an order of its own")

    least, most = env.action_space.low, env.action_space.high
    centre, reach = (x.numpy()[: len(least)] for x in (units.action_centre, units.action_scale))
    low, high = centre - reach, centre + reach
    width = np.float64(most) - least
    fills_unit_box = np.allclose([-low, high], 0.96, atol=0.041)
    is_other_box = np.isfinite(width).all() and not np.allclose([-least, most], 1, atol=0.1)
    is_far = np.any(
        (centre < least) | (centre > most) | (reach > 4 * width)
    )  # Noise may overshoot.
    problem = f"the data's actions span {low} to {high}, and those of {name} {least} to {most}"
    is_scaled = fills_unit_box and is_other_box
    is_gentle = np.all((least <= -1) & (most >= 1))  # A careful controller's log is the same.
    trust(not (is_far or is_scaled and not is_gentle), f"{problem}: undo any scaling")
    if is_scaled:
        warn(f"{problem}: if the logger scaled them, undo that")

    space = env.observation_space
    if not (layout.keys or layout.origin) and space.shape == units.observation_scale.shape:
        rows = dataset.rows[:: len(dataset.rows) // 5000 + 1]
        states = dataset.states[rows, :-1].numpy(force=True)
        slack = 0.1 * (np.float64(space.high) - space.low)
        outside = ((states < space.low - slack) | (states > space.high + slack)).mean(0)
        problem = f"{outside.max():.0%} of the data's observations lie outside the space of {name}"
        trust(outside.max() < 0.05, f"{problem}, in column {outside.argmax()}: undo any scaling")
    check_starts(env, units, dataset.states[:, :-1])


def check_starts(env: Any, units: Units, states: torch.Tensor) -> None:
    """An unbounded space rules nothing out, but episodes should start near some of the states."""
    low, high = (x.numpy(force=True) for x in states.aminmax(dim=0))
    start = vectors(first_observation(env), units)
    is_far = (start < low - (high - low)) | (start > high + (high - low))
    for column in np.flatnonzero(is_far & (low < high))[:1]:
        problem = f"column {column} of the data's observations spans {low[column]:.3g} to "
        problem += f"{high[column]:.3g}, and {name_of(env)} starts at {start[column]:.3g}"
        uhm.warn(f"{problem}: if the logger scaled them, undo that")


def check_fit(env: Any, units: Units) -> None:
    spaces = {"actions": env.action_space}
    observation = first_observation(env)  # Some spaces misstate its size.
    layout = layout_of(units)
    if layout.keys:
        observation = dicts.joined(observation, layout.keys)
    else:
        spaces = {"observations": env.observation_space} | spaces
    for kind, space in spaces.items():
        is_vector = hasattr(space, "low") and len(space.shape) == 1
        require(is_vector, f"{kind} must be continuous vectors, as in the data, not {space}")
    action_size = len(units.action_centre) // layout.chunk
    for kind, size, real in [
        ("observations", len(units.observation_centre), np.size(observation)),
        ("actions", action_size, env.action_space.shape[0]),
    ]:
        problem = f"the data's {kind} have size {size}, but those of {name_of(env)}"
        require(real == size, f"{problem} have size {real}")
