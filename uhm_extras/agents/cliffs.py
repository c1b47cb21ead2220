"""`--cliffs`: a future has ended if it passes a side of the data beyond which only endings lie.

A log may hold one fall to the left among hundreds to the right: too few to learn from, but enough
to show where the edge is. Clipped back inside, such a future would stand on the edge for ever.
"""

import math

import torch
from torch import Tensor, nn

from uhm import Batch


class Cliffs(nn.Module):
    def __init__(self, size: int):
        super().__init__()
        # How far living states have reached on each side, and how far terminal ones.
        self.living = nn.Buffer(torch.zeros(2 * size))
        self.ended = nn.Buffer(torch.zeros(2 * size))

    def observe(self, here: Tensor, there: Tensor, batch: Batch) -> None:
        """Take note of a batch's s and s', in standard units."""
        states, is_terminal = torch.cat([here, there]), torch.cat([batch.absorbed, batch.terminal])
        for reach, others in (self.living, is_terminal), (self.ended, ~is_terminal):
            farthest = sides(states).masked_fill(others[:, None], -math.inf).amax(0)
            reach.copy_(reach.maximum(farthest))
        # A side on which a state can rest is a wall, even if it has a door.
        is_wall = ((sides(here) == self.living) & (sides(there) == self.living)).any(0)
        self.living.masked_fill_(is_wall, 1e30)

    def forward(self, observation: Tensor) -> Tensor:
        """Which rows are over the edge."""
        # Halfway out, so that blur does not end a future at the last living state.
        edge = (self.living + self.ended) / 2
        return ((sides(observation) > edge) & (self.ended > self.living)).any(-1)


def sides(observation: Tensor) -> Tensor:
    return torch.cat([observation, -observation], -1)
