"""`--waves`: random sines of a small observation, as extra inputs.

Without them a small network cannot turn round at a narrow goal, or drop in value across a wall.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from uhm import MLP

LARGEST = 4  # Data cannot fill a larger space at the sines' wavelength, so they would be noise.


def random_frequencies(size: int) -> Tensor:
    return 3 * math.sqrt(2 / size) * torch.randn(size, 32 if size <= LARGEST else 0)


class WithWaves(nn.Module):
    def __init__(self, size: int, start: int):
        super().__init__()
        self.frequencies = nn.Buffer(random_frequencies(size))
        self.columns = slice(start, start + size)

    def forward(self, inputs: Tensor) -> Tensor:
        phases = inputs[..., self.columns].detach() @ self.frequencies
        return torch.cat([inputs, phases.sin(), phases.cos()], dim=-1)


def add(net: Any, size: int, start: int = 0) -> None:
    """Before an MLP's first layer, among whose inputs the observation begins at `start`."""
    if size <= LARGEST:
        first, waves = net.layers[0], WithWaves(size, start)
        inputs = first[0].in_features + 2 * waves.frequencies.shape[1]
        first[0] = nn.Sequential(waves, nn.Linear(inputs, first[0].out_features))


def add_waves(agent: Any) -> None:
    for net in (agent.actor, *agent.critic.twins):
        if isinstance(net, MLP):  # An actor may be of another kind.
            add(net, agent.settings.observation_dim)
