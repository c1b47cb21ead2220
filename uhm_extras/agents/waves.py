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
    def __init__(self, size: int):
        super().__init__()
        self.frequencies = nn.Buffer(random_frequencies(size))

    def forward(self, inputs: Tensor) -> Tensor:
        phases = inputs[..., : len(self.frequencies)].detach() @ self.frequencies
        return torch.cat([inputs, phases.sin(), phases.cos()], dim=-1)


def add_waves(agent: Any) -> None:
    """Before the first layers of the critics, and of the actor unless it is of another kind."""
    size = agent.settings.observation_dim
    nets: Any = [net for net in (agent.actor, *agent.critic.twins) if isinstance(net, MLP)]
    for net in nets if size <= LARGEST else []:
        first, waves = net.layers[0], WithWaves(size)
        inputs = first[0].in_features + 2 * waves.frequencies.shape[1]
        first[0] = nn.Sequential(waves, nn.Linear(inputs, first[0].out_features))
