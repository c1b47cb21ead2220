"""Keep a few episodes out of training, and measure the errors on them."""

import numpy as np
import torch
from torch import Tensor

from uhm import Agent, Dataset, require
from uhm_extras.data.linking import view_of

MOST_ROWS = 4096


def split(dataset: Dataset, episodes: int) -> tuple[Dataset, Tensor | None]:
    """The data to train on, and rows of the held-out episodes.

    Those are spread evenly over the file, since data is often recorded from bad to good.
    """
    if not episodes:
        return dataset, None
    dataset = view_of(dataset)
    numbers, count = dataset.ends.cumsum(0) - dataset.ends.long(), int(dataset.ends.sum())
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


@torch.no_grad()
def errors(agent: Agent, dataset: Dataset, rows: Tensor) -> dict[str, float]:
    """In standard units, like the training losses. The noise is the same at every call."""
    device = agent.step.device
    batch = agent.standardise(dataset.batch(rows.to(device)))
    with torch.random.fork_rng([device] if agent.step.is_cuda else []):
        torch.manual_seed(0)
        progress = agent.step / agent.args.total_steps
        _, metrics = agent.losses(batch, agent.draw_noise(len(rows)), progress)
        action = agent.actor.act(batch.observation, agent.critic)
    metrics["cloning_error"] = (action - batch.action).square().sum(-1).mean()
    names = ["critic_loss", "model_loss", "reward_loss", "cloning_error"]
    return {f"holdout_{name}": metrics[name].item() for name in names if name in metrics}
