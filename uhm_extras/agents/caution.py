"""`--caution`: an actor gains nothing by futures that lie far from the data.

There the model and the critic both guess, and the actor seeks out the guesses that are too high.
A given policy seeks nothing, so its value is left alone.
"""

import torch
from torch import Tensor


def cautious(q: Tensor, futures: Tensor, real: Tensor) -> Tensor:
    """Q falls towards the batch's worst, from where a future is lonelier than the real states."""
    itself = 1e6 * torch.eye(len(real), device=real.device)
    loneliest = (distances(real, real) + itself).amin(1).topk(len(real) // 100 + 1).values[-1]
    excess = distances(futures[:, :-1], real).amin(1) / (loneliest + 0.1) - 1
    return q.lerp(q.amin(), (excess / 2).clamp(0, 1) * (futures[:, -1] == 0))


def distances(rows: Tensor, others: Tensor) -> Tensor:
    squares = rows.square().sum(1, keepdim=True) + others.square().sum(1) - 2 * rows @ others.T
    return squares.relu().sqrt()
