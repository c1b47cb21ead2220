"""The class of agent that some settings ask for: `uhm.Agent(args, units)` comes here to learn it."""

import functools
from typing import Any

from uhm import Agent, Args
from uhm_extras.baselines import BASELINES


def agent_class(base: type, args: Args) -> type:
    return combined(base, BASELINES[args.algo])


@functools.cache
def combined(base: type, *variants: type) -> type:
    """`base` is Agent, or a user's subclass, whose own methods come first."""
    if all(issubclass(base, variant) for variant in variants):
        return base

    def reduce(agent: Agent) -> tuple[Any, ...]:  # Pickle cannot find such a class by its name.
        return empty_agent, (base, *variants), agent.__getstate__()

    parents = variants if base is Agent else (base, *variants)
    name = "".join(parent.__name__ for parent in parents)
    return type(name, parents, {"__reduce__": reduce})


def empty_agent(*classes: type) -> Agent:
    return object.__new__(combined(*classes))
