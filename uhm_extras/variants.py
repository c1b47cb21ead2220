"""The class of agent that the settings and data ask for. `uhm.Agent(args, units)` asks here."""

import functools
from typing import Any

from uhm import Agent, Args, Units, require, resolve
from uhm_extras.baselines import BASELINES
from uhm_extras.chunks import Chunked
from uhm_extras.clipping import Clipped
from uhm_extras.dicts import Keyed
from uhm_extras.joints import HiddenJoints
from uhm_extras.landmarks import Landmarks


def agent_class(base: type, args: Args, units: Units) -> type:
    settings, length = resolve(args), units.layout.get("chunk", 1)
    problem = f"the agent plans {settings.chunk} actions, and the data's rows hold {length}"
    require(settings.chunk == length, f"{problem}: see uhm_extras.chunks.chunked")
    gamma = units.layout.get("gamma", settings.gamma)
    require(gamma == settings.gamma, f"the chunks have gamma {gamma}, not {settings.gamma}")
    variants: list[type] = []
    if settings.chunk > 1 or settings.heads > 1:
        variants.append(Chunked)
    if settings.hide_joints:
        variants.append(HiddenJoints)
    if settings.landmarks:
        variants.append(Landmarks)
    if settings.clip_futures:
        variants.append(Clipped)
    if "keys" in units.layout:
        variants.append(Keyed)
    if settings.algo != "uhm":
        variants.append(BASELINES[settings.algo])
    return combined(base, *variants)


@functools.cache
def combined(base: type, *variants: type) -> type:
    """`base` is Agent itself, or a class whose own methods come first, such as a user's agent."""
    if all(issubclass(base, variant) for variant in variants):
        return base

    def reduce(agent: Agent) -> tuple[Any, ...]:  # Pickle cannot find such a class by its name.
        return empty_agent, (base, *variants), agent.__getstate__()

    parents = variants if base is Agent else (base, *variants)
    name = "".join(parent.__name__ for parent in parents)
    return type(name, parents, {"__reduce__": reduce})


def empty_agent(*classes: type) -> Agent:
    return object.__new__(combined(*classes))
