"""uhm.Agent with our extensions, each of which a setting or the data turns on."""

import warnings
from typing import Any

import numpy as np
from torch import Tensor

from uhm import Actor, Agent, Batch, Noise, Settings, Units, require
from uhm_extras.agents import joints, landmarks, walls
from uhm_extras.agents.given import Given
from uhm_extras.agents.heads import Heads
from uhm_extras.agents.queries import vectors
from uhm_extras.settings import AllSettings, completed


class Extended(Agent):
    """With chunks, `value` and `predict` take whole ones, (N, chunk, A), and n counts chunks."""

    args: AllSettings
    futures_are_logged = False  # The data's own states need no anchor.

    def __init__(self, args: Settings, units: Units, **parts: type):
        args, length = completed(args), units.layout.get("chunk", 1)
        problem = f"the agent plans {args.chunk} actions, and the data's rows hold {length}"
        require(args.chunk == length, f"{problem}: see uhm_extras.chunks.chunked")
        gamma = units.layout.get("gamma", args.gamma)
        require(gamma == args.gamma, f"the chunks have gamma {gamma}, not {args.gamma}")
        if args.policy:
            is_whole = not (args.hide_joints or units.layout.keys() & {"chunk", "origin"})
            problem = "chunks, hidden joints, or observations that float32 cannot hold"
            require(is_whole, f"a given policy cannot be valued with {problem}")
        if args.hide_joints:
            units = joints.hidden(units, args.env_id or "")
        super().__init__(args, units, **parts)

    def build(self, actor: type) -> None:  # type: ignore[override]
        self.settings.gamma **= self.args.chunk
        self.measure = type(self.measure)(self.settings)
        if self.args.policy:
            require(actor is Actor, "a given policy replaces the actor, so it cannot go with yours")
            actor = Given
        elif self.args.heads > 1:
            require(actor is Actor, "--heads replaces the actor, so it cannot go with your own")
            actor = Heads
        super().build(actor)
        if self.args.landmarks:
            problem = "--landmarks needs an actor that subclasses uhm.Actor"
            require(issubclass(actor, Actor | Given), problem)
            for net in [self.actor] * (actor is not Given) + list(self.critic.twins):
                landmarks.add(net, self.args.env_id or "", self.units)
        self.move = float(self.units.stride[:-1].norm()) / 2  # a typical step's length

    def standardise(self, batch: Batch) -> Batch:
        problem = (
            "float32 cannot hold this data's observations, so a Batch must come from a Dataset"
        )
        require(batch.source or "origin" not in self.units.layout, problem)
        return super().standardise(batch)

    def worth(self, batch: Batch, noise: Noise, n: Tensor, x1: Tensor) -> tuple[Tensor, Tensor]:
        if self.futures_are_logged or not self.args.anchor_futures:
            return super().worth(batch, noise, n, x1)
        anchors, excess = walls.anchored(x1, batch.next_observation)
        reward, q = super().worth(batch, noise, n, anchors)
        return reward, q - walls.STRAYING_COST * self.units.reward_size * excess / self.move

    def plan(self, observations: Any) -> np.ndarray:
        actions = super().act(vectors(observations, self.units))
        return actions.reshape(*actions.shape[:-1], self.args.chunk, -1)

    def act(self, observations: Any) -> np.ndarray:
        if self.args.chunk > 1:
            problem = "act gives only the first action of a chunk, which scores worse"
            warnings.warn(f"{problem}: use `for action in agent.plan(observation)`", stacklevel=2)
        return self.plan(observations)[..., 0, :]
