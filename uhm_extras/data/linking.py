"""From checked flat arrays to the linked rows of a uhm.Dataset."""

import copy
from typing import Any

import numpy as np
import torch

from uhm import FLAG, Dataset, Row, require
from uhm_extras.data import endings, formats

Linked = tuple[np.ndarray, ...]  # states, successors, actions, rewards and ends


def link(source: Any) -> tuple[Linked, Row]:
    """The rows, and the units that uhm.py does not measure."""
    flat = formats.flat_arrays(source)
    units = action_units(flat["actions"]) | {"layout": flat["layout"]}
    return linked_rows(flat), units


def linked_rows(flat: dict[str, Any]) -> Linked:
    """It takes the observations out of `flat`, so that they can be freed."""
    jumps = endings.jumps(flat)
    observations, rewards = flat.pop("observations"), flat["rewards"]
    count, size = observations.shape
    enters = flat["terminals"]  # In D4RL's layout, this says that s' is terminal.
    ends = enters | flat.get("timeouts", False)
    at_goal = np.zeros_like(ends)
    if "masks" in flat:  # In OGBench's it only ends a trajectory, and a 0 here says s is a goal.
        at_goal = ~flat["masks"] & (rewards == 0)
        enters = ~flat["masks"] & (rewards != 0)  # These pay, and then stop.
        ends |= enters
    ends[-1] = True
    # A trajectory's last s' gets a row after all others, if it is known or known to be terminal.
    added, following = enters, observations
    if "next_observations" in flat:
        added, following = ends, flat.pop("next_observations")
        ends |= jumps  # flagged or not
    following = following[added]
    states = np.empty((count + len(following), size + 1), np.float32)
    np.concatenate([observations, following], out=states[:, :-1])
    states[:, -1] = FLAG * np.concatenate([at_goal, enters[added]])
    successors = np.arange(len(states))
    successors[:count][~ends & ~at_goal] += 1
    successors[:count][added & ~at_goal] = np.arange(count, len(states))[~at_goal[added]]
    has_moves = np.any(successors != np.arange(len(states)))
    require(has_moves, "the data holds no transition: no row has a next state")
    actions = np.full((len(states), flat["actions"].shape[1]), np.nan, np.float32)
    actions[:count] = flat["actions"]
    return states, successors, actions, np.pad(rewards, (0, len(following))), ends


def action_units(actions: np.ndarray) -> Row:
    """The data's range becomes [-1, 1], so the actor cannot leave it."""
    low, high = actions.min(0), actions.max(0)
    centre, scale = (low + high) / 2, np.maximum((high - low) / 2, 1e-9)
    return {"action_centre": torch.tensor(centre), "action_scale": torch.tensor(scale)}


def episode_ends(dataset: Dataset) -> torch.Tensor:
    """`dataset.ends`, but for the terminals after which the same recording goes on."""
    states, successors, ends = (
        x.numpy(force=True) for x in (dataset.states, dataset.successors, dataset.ends)
    )
    successors, ends = successors[: len(ends)], ends.copy()
    rows = np.flatnonzero(ends & (successors >= len(ends)) & (states[successors, -1] > 0))
    ends[endings.recorded_on(states[:, :-1], ends, rows, states[successors[rows], :-1])] = False
    return torch.from_numpy(ends).to(dataset.ends.device)


def view_of(dataset: Dataset) -> Dataset:
    """A Dataset on the CPU that can be changed by assignment, and shares the rows until then."""
    shared = {id(tensor): tensor for tensor in dataset.buffers()}
    return copy.deepcopy(dataset, shared).cpu()
