"""Our step past the paper: actions in chunks, and an actor with several heads.

Chunks are a change of data: a row becomes (s_t, a_t … a_t+h-1, Σ γ^i r_t+i, s_t+h), with the
discount γ^h. The method is untouched, and its n counts chunks. docs/chunks.md has the details.
"""

import copy
import math
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from uhm import Actor, Agent, Batch, Dataset, Settings, require
from uhm_extras.columns import warn

# --preset chunked is the cpu preset with these changes. The first pattern that fits applies.
RECIPE = {"heads": 4, "learning_rate": 3e-3, "policy_noise": 0.0}
RECIPE |= {"goal_fraction": 0.0, "hide_joints": False}
COLUMNS = ("chunk", "alpha", "gamma", "reward", "total_steps")
ARM = {"hide_joints": True, "goal_fraction": 0.02}
LANDMARKS = ARM | {"landmarks": True}
# A small model gets most boards wrong, so a puzzle backs up one chunk, as --algo td does quicker.
PUZZLE = {"heads": 8, "lambda_final": 0.0, "goal_fraction": 0.02}
ENVIRONMENTS = {
    "scene-": ((5, 0.2, 0.996, "sparse", 20_000), ARM),
    "cube-single": ((5, 0.12, 0.99, "dense", 12_000), LANDMARKS),
    "cube-": ((5, 0.15, 0.995, "dense", 12_000), LANDMARKS),
    "puzzle-3x3": ((5, 0.9, 0.997, "sparse", 9_000), PUZZLE | LANDMARKS),
    "puzzle-": ((5, 0.7, 0.995, "dense", 100_000), PUZZLE),
}
ELSEWHERE = {"chunk": 5}  # Other settings stay the cpu preset's.

LEAST_ODDS = 0.1  # A head may act if it is at least this likely, relative to the likeliest.


def recipe(env_id: str) -> dict[str, Any]:
    for start, (row, more) in ENVIRONMENTS.items():
        if re.match(start, env_id):
            return RECIPE | dict(zip(COLUMNS, row, strict=True)) | more
    return RECIPE | ELSEWHERE


class ChunkedDataset(Dataset):
    """Rows of `length` steps. A terminal state absorbs; a chunk that a timeout cuts is no row."""

    def __init__(self, dataset: Dataset, length: int, gamma: float):
        vars(self).update(vars(copy.copy(dataset).to("cpu")))
        rows = torch.arange(len(self.actions))
        end_rows = self.ends.nonzero()[:, 0]
        last_rows = end_rows[torch.searchsorted(end_rows, rows)]
        # Past a terminal state actions have no effect, so the last recorded one fills the chunk.
        steps = torch.minimum(rows[:, None] + torch.arange(length), last_rows[:, None])
        self.actions = self.actions[steps].flatten(1)

        steps_in_all = int((self.successors[rows] != rows).sum())
        terminal, at = self.states[:, -1] > 0, rows
        rewards, self.is_whole = torch.zeros(len(rows)), torch.ones(len(rows), dtype=torch.bool)
        for step in range(length):
            moves = self.successors[at] != at
            rewards += gamma**step * self.rewards[at.clamp(max=len(rows) - 1)] * moves
            self.is_whole &= moves | terminal[at]
            at = self.successors[at]
        self.rewards = rewards
        self.successors = torch.arange(len(self.states))
        self.successors[rows] = torch.where(self.is_whole, at, rows)
        self.layout = self.layout | {"chunk": length, "gamma": gamma}
        self.check_kept(int((self.successors[rows] != rows).sum()), steps_in_all)
        self.index(goal_steps=math.ceil(10 / length))

    def check_kept(self, kept: int, steps: int) -> None:
        length, episodes = self.layout["chunk"], int(self.ends.sum())
        require(kept, f"no episode has {length} steps or a terminal state; lower --chunk")
        if kept < steps / 2:
            problem = f"only {kept:,} of {steps:,} transitions begin a chunk of {length} steps"
            require(steps > 2 * episodes, f"{problem}: chunks need whole episodes, in time order")
            warn(f"{problem}, since most episodes are short; lower --chunk")

    def batch(self, rows: Tensor) -> Batch:
        batch = super().batch(rows)
        next_rows = self.successors[rows].clamp(max=len(self.actions) - 1)
        batch.has_next_action = batch.has_next_action & self.is_whole[next_rows]
        return batch


def chunked(dataset: Dataset, length: int, gamma: float) -> Dataset:
    """The data for an agent with `chunk=length`. γ is the discount of a single step."""
    if dataset.layout.get("chunk", 1) == length:
        return dataset
    require("chunk" not in dataset.layout, "the data is in chunks of another length already")
    return ChunkedDataset(dataset, length, gamma)


class Heads(Actor):
    """TD3+BC on the nearest of K proposals, so that cloning need not average the data's ways."""

    def __init__(self, settings: Settings):
        super().__init__(settings, outputs=settings.heads * (settings.action_dim + 1))
        self.count = settings.heads

    def propose(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Actions (B, K, A), and their logits (B, K)."""
        output = self(observation).unflatten(1, (self.count, -1))
        return output[..., :-1].tanh(), output[..., -1]

    def act(self, observation: Tensor, critic: Any, noise: Tensor | None = None) -> Tensor:
        """The best of the likely proposals. For a target one twin chooses, and both then value."""
        actions, logits = self.propose(observation)
        observations = observation[:, None].expand(-1, self.count, -1)
        twins = critic.twins if noise is None else critic.twins[:1]
        q = sum(twin(observations, actions)[..., 0] for twin in twins)
        is_likely = logits >= logits.amax(1, keepdim=True) + math.log(LEAST_ODDS)
        action = pick(actions, torch.where(is_likely, q, -math.inf).argmax(1))
        if noise is None:
            return action
        return (action + (self.policy_noise * noise).clamp(-0.5, 0.5)).clamp(-1, 1)

    def loss(self, batch: Batch, q: Callable[[Tensor], Tensor]) -> Tensor:
        actions, logits = self.propose(batch.observation)
        distances = (actions - batch.action[:, None]).square().sum(-1)
        distance, nearest = distances.min(1)
        guess = nn.functional.cross_entropy(logits, nearest)
        upkeep = 0.01 * distances.mean()  # Without it, a head that is never nearest never learns.
        cloning = distance.mean() + 0.1 * guess + upkeep
        return self.alpha * cloning - q(pick(actions, nearest)).mean()


def pick(actions: Tensor, head: Tensor) -> Tensor:
    return actions.gather(1, head[:, None, None].expand(-1, 1, actions.shape[2]))[:, 0]


class Chunked(Agent):
    """`value` and `predict` take whole chunks, (N, chunk, A), and n counts chunks."""

    has_warned = False

    def build(self, actor: type) -> None:
        self.settings = copy.copy(self.args)
        self.settings.gamma **= self.args.chunk
        self.measure = type(self.measure)(self.settings)
        if self.args.heads > 1:
            require(actor is Actor, "--heads replaces the actor, so it cannot go with your own")
            actor = Heads
        super().build(actor)

    def plan(self, observations: Any) -> np.ndarray:
        actions = super().act(observations)
        return actions.reshape(*actions.shape[:-1], self.args.chunk, -1)

    def act(self, observations: Any) -> np.ndarray:
        if self.args.chunk > 1 and not self.has_warned:
            self.has_warned = True
            problem = "act gives only the first action of a chunk, which scores worse"
            warnings.warn(f"{problem}: use `for action in agent.plan(observation)`", stacklevel=2)
        return self.plan(observations)[..., 0, :]

    def inputs(self, *arrays: Any) -> Iterator[Tensor]:
        observations, *chunks = arrays
        rows = len(np.atleast_2d(observations))
        return super().inputs(observations, *(np.reshape(chunk, (rows, -1)) for chunk in chunks))
