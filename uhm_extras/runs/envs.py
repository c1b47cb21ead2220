"""An environment to evaluate in: one whose episodes end, and that fits the data."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from uhm import InputError, Units, make_env, require
from uhm_extras.data import dicts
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
    elif settings.env_id:
        try:
            env = make_env(settings.env_id, settings.task, max_episode_steps=limit, **options)
        except (optional("gymnasium").error.Error, ImportError) as error:
            raise InputError(f"cannot make the environment {settings.env_id}: {error}") from error
    else:
        return None
    if limit is None and own_time_limit(env) is None:
        limit = LONGEST_EPISODE
        problem = f"{name_of(env)} has no time limit, so episodes are cut after {limit:,} steps"
        print(f"warning: {problem}. --time-limit sets another", file=sys.stderr)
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


def check_fit(env: Any, units: Units) -> None:
    spaces = {"actions": env.action_space}
    observation, _ = env.reset(seed=0)  # Some spaces misstate its size.
    if "keys" in units.layout:
        observation = dicts.joined(observation, units.layout["keys"])
    else:
        spaces = {"observations": env.observation_space} | spaces
    for kind, space in spaces.items():
        is_vector = hasattr(space, "low") and len(space.shape) == 1
        require(is_vector, f"{kind} must be continuous vectors, as in the data, not {space}")
    action_size = len(units.action_centre) // units.layout.get("chunk", 1)
    for kind, size, real in [
        ("observations", len(units.observation_centre), np.size(observation)),
        ("actions", action_size, env.action_space.shape[0]),
    ]:
        problem = f"the data's {kind} have size {size}, but those of {name_of(env)}"
        require(real == size, f"{problem} have size {real}")
