"""Our step past the paper: actions in chunks.

Chunks are a change of data: a row becomes (s_t, a_t … a_t+h-1, Σ γ^i r_t+i, s_t+h), with the
discount γ^h. The method is untouched, and its n counts chunks. docs/chunks.md has the details.
"""

import math

import torch
from torch import Tensor

from uhm import AugmentedDataset, require
from uhm_extras.data.columns import warn
from uhm_extras.data.linking import Episodes, WithEnds
from uhm_extras.data.units import layout_of, make_units


def chunked(dataset: AugmentedDataset, length: int, gamma: float) -> Episodes:
    """The data for an agent with `chunk=length`. γ is the discount of a single step.

    A terminal state absorbs, and a chunk that a timeout cuts is no row.
    """
    data, layout = WithEnds(dataset), layout_of(dataset.units)
    if layout.chunk == length:
        return data
    require(layout.chunk == 1, "the data is in chunks of another length already")
    rows, recorded = torch.arange(len(data.states)), torch.arange(len(data.ends))
    last_rows = data.ends.nonzero()[:, 0]
    longest = int(last_rows.diff(prepend=torch.tensor([-1])).max())
    require(length <= longest, f"no episode has {length} steps in time order; lower --chunk")
    generator = torch.Generator().manual_seed(0)
    terminal, at = data.states[:, -1] > 0, rows
    rewards, is_whole = torch.zeros(len(rows)), rows < len(recorded)
    for step in range(length):
        moves = data.successors[at] != at
        rewards += gamma**step * data.rewards[at] * moves
        is_whole &= moves | terminal[at]
        at = data.successors[at]
    is_whole[recorded] &= would_be_whole(data, length, generator) | terminal[recorded]
    successors = torch.where(is_whole, at, rows)
    check_kept(data, int((successors != rows).sum()), length)

    actions = torch.full((len(rows), length * data.actions.shape[1]), math.nan)
    actions[recorded] = data.actions[action_rows(data, length, generator)].flatten(1)
    actions[~is_whole] = math.nan

    linked = tuple(x.numpy() for x in (data.states, successors, actions, rewards, data.ends))
    chunks = Episodes(linked, data.scale_floor)
    chunks.summary = data.summary
    values = vars(chunks.units) | vars(layout) | {"chunk": length, "gamma": gamma}
    values["action_centre"] = data.units.action_centre.repeat(length)
    values["action_scale"] = data.units.action_scale.repeat(length)
    chunks.units = make_units(**values)
    ahead = chunks.goal_rows
    for _ in range(math.ceil(10 / length)):  # ten steps, not ten chunks
        ahead = successors[ahead]
    chunks.goal_rows = chunks.goal_rows[terminal[ahead]]
    return chunks


def would_be_whole(data: Episodes, length: int, generator: torch.Generator) -> Tensor:
    """Would each row's chunk have escaped the timeout, had nothing terminated?

    Keeping only the terminated ones of those that would not have makes endings look likelier. Where
    the recording stops at the ending, the other episodes' timeouts give the odds (Kaplan-Meier).
    """
    lasts = data.ends.nonzero()[:, 0]
    episode = data.ends.cumsum(0) - data.ends.long()
    firsts = torch.cat([torch.tensor([0]), lasts[:-1] + 1])
    goes_on = data.successors[lasts] != lasts
    steps = lasts - firsts + goes_on
    stops = goes_on & (data.states[data.successors[lasts], -1] > 0)

    size = int(steps.max()) + length + 1
    cut, ended = (torch.bincount(steps[kind], minlength=size) for kind in (~stops, stops))
    at_risk = len(steps) - (cut + ended).cumsum(0) + cut
    allowed = torch.cat([torch.ones(1), (1 - cut / at_risk.clamp(min=1)).cumprod(0)])  # k steps
    needed, had = torch.arange(len(episode)) - firsts[episode] + length, steps[episode]
    luck = torch.rand(len(episode), generator=generator)
    return (needed <= had) | stops[episode] & (luck * allowed[had] < allowed[needed])


def action_rows(data: Episodes, length: int, generator: torch.Generator) -> Tensor:
    """The rows whose actions make up each row's chunk, (N, length).

    Past the recording's end they have no effect, and must carry no news of the ending. So each is
    what followed a like action in an unrelated row: as smooth as the data, and no more so.
    """
    lasts, inner = data.ends.nonzero()[:, 0], (~data.ends).nonzero()[:, 0]
    scaled, path = data.actions / data.units.action_scale, [lasts]
    for _ in range(length - 1):
        drawn = inner[torch.randint(len(inner), (len(lasts), 32), generator=generator)]
        distances = (scaled[drawn] - scaled[path[-1], None]).square().sum(-1)
        distances[drawn == path[-1][:, None]] = math.inf
        path.append(drawn.gather(1, distances.argmin(1, keepdim=True))[:, 0] + 1)
    episode = data.ends.cumsum(0) - data.ends.long()
    ahead = torch.arange(len(episode))[:, None] + torch.arange(length)
    past = (ahead - lasts[episode, None]).clamp(min=0)
    return torch.where(past > 0, torch.stack(path, dim=1)[episode].gather(1, past), ahead)


def check_kept(data: Episodes, kept: int, length: int) -> None:
    steps = int((data.successors != torch.arange(len(data.states))).sum())
    require(kept, f"no episode has {length} steps or a terminal state; lower --chunk")
    if kept < steps / 2:
        problem = f"only {kept:,} of {steps:,} transitions begin a chunk of {length} steps"
        is_ordered = steps > 2 * data.ends.sum()
        require(is_ordered, f"{problem}: chunks need whole episodes, in time order")
        warn(f"{problem}, since most episodes are short; lower --chunk")
