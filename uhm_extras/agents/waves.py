"""`--waves`: random sines of a small observation, as extra inputs.

Without them a small network cannot turn round at a narrow goal, or drop in value across a wall.
"""

import math

import torch
from torch import Tensor, nn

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
