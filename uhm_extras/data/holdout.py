"""Keep a few episodes out of training."""

import numpy as np
import torch
from torch import Tensor

from uhm import require
from uhm_extras.data.linking import Episodes, episode_ends, view_of

MOST_ROWS = 4096


def split(dataset: Episodes, episodes: int) -> tuple[Episodes, Tensor | None]:
    """The data to train on, and rows of the held-out episodes.

    Those are spread evenly over the file, since data is often recorded from bad to good.
    """
    if not episodes:
        return dataset, None
    dataset = view_of(dataset)
    ends = episode_ends(dataset)
    numbers, count = ends.cumsum(0) - ends.long(), int(ends.sum())
    problem = f"--holdout-episodes {episodes} leaves none of the {count} episodes to train on"
    require(episodes < count, problem)
    chosen = ((np.arange(episodes) + 0.5) * count / episodes).astype(int)
    is_held = torch.isin(numbers, torch.from_numpy(chosen))
    held = dataset.rows[is_held[dataset.rows]]
    dataset.rows = dataset.rows[~is_held[dataset.rows]]
    dataset.goal_rows = dataset.goal_rows[~is_held[dataset.goal_rows]]
    dataset.flip_rows = dataset.flip_rows[~is_held[dataset.flip_rows]]
    require(len(held) and len(dataset.rows), "--holdout-episodes leaves one side without a row")
    return dataset, held[:: len(held) // MOST_ROWS + 1]
