"""From checked flat arrays to linked rows."""

import copy
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from uhm import FLAG, AugmentedDataset, Batch, Row, Units, require
from uhm_extras.data import endings, formats
from uhm_extras.data.units import HELD, make_units

Linked = tuple[np.ndarray, ...]  # states, successors, actions, rewards and ends
Data = TypeVar("Data", bound=AugmentedDataset)
MEASURED = 500_000  # moves that give the observations' moments; more would only take memory


class Episodes(AugmentedDataset):
    """Rows that know where episodes end. Any rows past `ends` serve only as an s'."""

    marked_starts: Tensor | None = None  # the episodes' first rows, if the data says

    def __init__(self, linked: Linked, scale_floor: float = 0.0):
        states, successors, actions, rewards, ends = map(torch.from_numpy, linked)
        self.scale_floor = scale_floor
        super().__init__(states, successors, actions, rewards)
        self.ends = nn.Buffer(ends)
        self.rows = self.rows[self.rows < len(ends)]
        self.summary["rows"] = len(ends)
        self.summary["terminal_rows"] = int((states[:, -1] > 0).sum())
        recorded = states, successors, actions[: len(ends)], rewards[: len(ends)]
        self.summary["fingerprint"] = self.fingerprint(*recorded)

    def batch(self, rows: Tensor) -> Batch:
        batch: Any = super().batch(rows)
        batch.source = self, rows  # for a future that reads on in them
        return batch

    def compute_units(self, moves: Tensor) -> Units:
        """A user's data may also have constant columns, busy switches, and any rewards."""
        some = moves.repeat(2) if len(moves) == 1 else moves  # One move has no spread.
        if len(moves) > MEASURED:
            drawn = np.random.default_rng(0).integers(len(moves), size=MEASURED)
            some = moves[np.sort(drawn)]
        units, batch = super().compute_units(some), self.batch(some)
        low, high = self.states[:, :-1].aminmax(dim=0)
        scale = torch.where(low < high, units.observation_scale, 1)
        move = (batch.next_observation - batch.observation).std(0) / scale
        units.stride[:-1] = (2 * move).clamp(0.02, 1).maximum(move / 2)

        ends = self.states[self.successors[moves], -1] > 0
        reward_scale = float(self.rewards[moves].abs().max()) or 1.0
        rewards = self.rewards[moves].double() / reward_scale
        largest_recurring = float((rewards * ~ends).abs().max())
        return replace(
            units,
            observation_scale=scale,
            reward_scale=reward_scale,
            reward_size=max(float(rewards.abs().mean()), largest_recurring / 4),
            mean_reward=float(rewards.mean()),
            terminal_rate=float(ends.double().mean()),
        )


def link(source: Any, scale_floor: float = 0.0) -> Episodes:
    """uhm.Dataset."""
    flat = formats.flat_arrays(source)
    own_units = action_units(flat["actions"]) | flat["layout"]
    dataset = Episodes(linked_rows(flat), scale_floor)
    dataset.units = make_units(**vars(dataset.units) | own_units)
    if flat.get("starts", np.zeros(0)).any():
        dataset.marked_starts = torch.from_numpy(np.flatnonzero(flat["starts"]))
    return dataset


class WithEnds(Episodes):
    """A view of any rows, with their episodes' ends. By default, those are the timeouts."""

    def __init__(self, dataset: AugmentedDataset, ends: Tensor | None = None):
        vars(self).update(vars(view_of(dataset)))  # They are linked and measured already.
        if ends is None and not hasattr(self, "ends"):
            ends = (self.successors == torch.arange(len(self.states))) & (self.states[:, -1] == 0)
            ends[-1] = True
        if ends is not None:
            self.ends = nn.Buffer(ends)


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
    centre, scale = (low + high) / 2, np.maximum((high - low) / 2, HELD)
    return {"action_centre": torch.tensor(centre), "action_scale": torch.tensor(scale)}


def episode_ends(dataset: Episodes) -> torch.Tensor:
    """`dataset.ends`, but for the terminals after which the same recording goes on."""
    states, successors, ends = (
        x.numpy(force=True) for x in (dataset.states, dataset.successors, dataset.ends)
    )
    successors, ends = successors[: len(ends)], ends.copy()
    rows = np.flatnonzero(ends & (successors >= len(ends)) & (states[successors, -1] > 0))
    ends[endings.recorded_on(states[:, :-1], ends, rows, states[successors[rows], :-1])] = False
    return torch.from_numpy(ends).to(dataset.ends.device)


def view_of(dataset: Data) -> Data:
    """A dataset on the CPU that can be changed by assignment, and shares the rows until then."""
    shared = {id(tensor): tensor for tensor in dataset.buffers()}
    return copy.deepcopy(dataset, shared).cpu()
