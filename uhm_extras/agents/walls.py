"""Two aids for walls, where an observation is so small that one batch maps out the data.

Data seldom touches a wall, so the model follows the policy into one, and a smooth critic there
sees the value behind it. Neither aid knows anything of mazes. The point maze needs both.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

WAVES = 32
STRAYING_COST = 3  # in typical rewards, for each step's length that a future lies off the data


class WithWaves(nn.Module):
    """`--waves`: inputs, and random sines of the observation, so that values can change sharply."""

    def __init__(self, size: int):
        super().__init__()
        self.frequencies = nn.Buffer(3 * math.sqrt(2 / size) * torch.randn(size, WAVES))

    def forward(self, inputs: Tensor) -> Tensor:
        phases = inputs[..., : len(self.frequencies)].detach() @ self.frequencies
        return torch.cat([inputs, phases.sin(), phases.cos()], dim=-1)


def add_waves(net: Any, size: int) -> None:
    first = net.layers[0]
    linear = nn.Linear(first[0].in_features + 2 * WAVES, first[0].out_features)
    first[0] = nn.Sequential(WithWaves(size), linear)


def anchored(states: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """`--anchor-futures`: each state at the nearest real one, and how unusually far that is."""
    columns = zip(states[:, :-1].T, real.T, strict=True)
    squares: Any = sum((ours[:, None] - theirs).square() for ours, theirs in columns)
    nearest = squares.argmin(1)
    distance = (states[:, :-1] - real[nearest]).norm(dim=1)
    excess = (distance - distance.mean()).relu() * (states[:, -1] == 0)
    return torch.cat([real[nearest], states[:, -1:]], dim=-1), excess
