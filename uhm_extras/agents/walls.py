"""`--anchor-futures`: an aid for walls, where one batch of small observations maps out the data.

Data seldom touches a wall, so the model follows the policy into one, and the critic there sees the
value behind it. The aid knows nothing of mazes.
"""

from typing import Any

import torch
from torch import Tensor

STRAYING_COST = 8  # in typical rewards, for each step's length that a future lies off the data


def anchored(states: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Each state at the nearest real one, and how unusually far that is."""
    columns = zip(states[:, :-1].T, real.T, strict=True)
    squares: Any = sum((ours[:, None] - theirs).square() for ours, theirs in columns)
    nearest = squares.argmin(1)
    distance = (states[:, :-1] - real[nearest]).norm(dim=1)
    excess = (distance - distance.mean()).relu() * (states[:, -1] == 0)
    return torch.cat([real[nearest], states[:, -1:]], dim=-1), excess
