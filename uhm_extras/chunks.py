"""Our step past the paper: actions in chunks.

Chunks are a change of data: a row becomes (s_t, a_t … a_t+h-1, Σ γ^i r_t+i, s_t+h), with the
discount γ^h. The method is untouched, and its n counts chunks. docs/chunks.md has the details.
"""

import math

import torch

from uhm import Dataset, require
from uhm_extras.data.columns import warn
from uhm_extras.data.linking import action_units, view_of


def chunked(dataset: Dataset, length: int, gamma: float) -> Dataset:
    """The data for an agent with `chunk=length`. γ is the discount of a single step.

    A terminal state absorbs, and a chunk that a timeout cuts is no row.
    """
    if dataset.units.layout.get("chunk", 1) == length:
        return dataset
    require("chunk" not in dataset.units.layout, "the data is in chunks of another length already")
    data = view_of(dataset)
    rows, recorded = torch.arange(len(data.states)), torch.arange(len(data.ends))
    terminal, at = data.states[:, -1] > 0, rows
    rewards, is_whole = torch.zeros(len(rows)), rows < len(recorded)
    for step in range(length):
        moves = data.successors[at] != at
        rewards += gamma**step * data.rewards[at] * moves
        is_whole &= moves | terminal[at]
        at = data.successors[at]
    successors = torch.where(is_whole, at, rows)
    check_kept(data, int((successors != rows).sum()), length)

    end_rows = data.ends.nonzero()[:, 0]
    last_rows = end_rows[torch.searchsorted(end_rows, recorded)]
    # Past a terminal state actions have no effect, so the last recorded one fills the chunk.
    steps = torch.minimum(recorded[:, None] + torch.arange(length), last_rows[:, None])
    actions = torch.full((len(rows), length * data.actions.shape[1]), math.nan)
    actions[recorded] = data.actions[steps].flatten(1)
    own = action_units(actions[recorded].numpy(), 0.1 if data.scale_floor else 1.8)
    actions[~is_whole] = math.nan

    linked = [x.numpy() for x in (data.states, successors, actions, rewards, data.ends)]
    chunks = Dataset(linked, linked=True, scale_floor=data.scale_floor)
    layout = data.units.layout | {"chunk": length, "gamma": gamma}
    chunks.units, chunks.summary = chunks.units._replace(**own, layout=layout), data.summary
    ahead = chunks.goal_rows
    for _ in range(math.ceil(10 / length)):  # ten steps, not ten chunks
        ahead = successors[ahead]
    chunks.goal_rows = chunks.goal_rows[terminal[ahead]]
    return chunks


def check_kept(data: Dataset, kept: int, length: int) -> None:
    steps = int((data.successors != torch.arange(len(data.states))).sum())
    require(kept, f"no episode has {length} steps or a terminal state; lower --chunk")
    if kept < steps / 2:
        problem = f"only {kept:,} of {steps:,} transitions begin a chunk of {length} steps"
        is_ordered = steps > 2 * data.ends.sum()
        require(is_ordered, f"{problem}: chunks need whole episodes, in time order")
        warn(f"{problem}, since most episodes are short; lower --chunk")
