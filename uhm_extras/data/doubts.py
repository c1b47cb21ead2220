"""Checks on what a reader has inferred. What the data states outright is believed."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from uhm import InputError

Arrays = dict[str, np.ndarray]
SAMPLE = 4000  # moves that a check looks at
LONGEST_TURN = 256  # environments whose rows may take turns
# What loggers write for "no value": runs of nines, and the ends of the integer types.
SENTINELS = [10**digits - last for digits in range(3, 10) for last in (1, 0.1, 0.01)]
SENTINELS += [2**bits - last for bits in (15, 16, 31, 32) for last in (0, 1)]


class Doubt(InputError):
    """A refusal that the user can overrule."""


def trust(condition: object, problem: str) -> None:
    if not condition:
        raise Doubt(f"{problem}. If all is right as it is, pass --as-stated")


def ends_of(flat: Arrays) -> np.ndarray:
    ends = flat["terminals"] | flat.get("timeouts", False)
    ends[-1] = True
    return ends


def evenly(rows: np.ndarray) -> np.ndarray:
    return rows[:: len(rows) // SAMPLE + 1]


def residuals(targets: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
    """What least squares leaves, on the inputs and, if the rows allow, their products."""
    x = np.column_stack(inputs).astype(np.float64)
    x = (x - x.mean(0)) / (x.std(0) + 1e-30)
    first, second = np.triu_indices(x.shape[1])
    if len(first) < min(100, len(x) / 20):
        x = np.column_stack([x, x[:, first] * x[:, second]])
    x = np.column_stack([x, np.ones(len(x))])
    return targets - x @ np.linalg.solve(x.T @ x + 1e-6 * np.eye(x.shape[1]), x.T @ targets)


class Moves:
    """The rows that are linked to an s' within their episode."""

    def __init__(self, flat: Arrays):
        self.flat, self.states, self.ends = flat, flat["observations"], ends_of(flat)
        self.has_next = "next_observations" in flat
        self.rows = np.flatnonzero(~self.ends)
        self.sample = evenly(self.rows)
        self.spread = evenly(self.states).std(0, dtype=np.float64)
        inputs = self.states.shape[1] + flat["actions"].shape[1]
        self.can_fit = len(self.sample) >= max(50, 5 * inputs) and self.spread.any()

    def of(self, rows: np.ndarray) -> np.ndarray:
        """s' - s."""
        there = self.flat["next_observations"][rows] if self.has_next else self.states[rows + 1]
        return there - self.states[rows].astype(np.float64)

    def length(self, moves: np.ndarray) -> np.ndarray:
        return np.linalg.norm(moves / np.where(self.spread > 0, self.spread, np.inf), axis=1)

    def surprises(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What s and a do not explain of these moves, and of the usual ones."""
        both = np.concatenate([rows, self.sample])
        left = residuals(self.of(both), self.states[both], self.flat["actions"][both])
        return left[: len(rows)], left[len(rows) :]

    def land_at_a_start(self, rows: np.ndarray) -> bool:
        """Do these moves end among the episodes' first states, as far as those are known?"""
        firsts = evenly(self.states[np.roll(self.ends, 1)])
        theirs, usual = (self.length(x - firsts.mean(0)) for x in (self.states[rows + 1], firsts))
        return len(firsts) < 5 or np.median(theirs) <= 1.5 * usual.max()

    def leaps(self, rows: np.ndarray, margin: float) -> bool:
        """Are most of these moves far less predictable than the usual ones?"""
        if not (self.can_fit and len(rows)):
            return False
        theirs, usual = map(self.length, self.surprises(evenly(rows)[: len(self.sample) // 10]))
        step = np.median(self.length(self.of(self.sample)))
        return bool(np.median(theirs) > margin * np.quantile(usual, 0.95) + step + 1e-6)


def check_actions(key: str, actions: np.ndarray) -> None:
    """Floats at two levels are an on-off controller's."""
    sample = evenly(actions)
    if len(sample) < 20 or np.any(sample != np.round(sample * 1.0)) or sample.min() < 0:
        return
    choices, size = len(np.unique(sample, axis=0)), sample.shape[1]
    is_whole = sample.dtype.kind != "f"
    is_index = size == 1 and choices <= min(64, len(sample) / 4)
    is_index &= is_whole or 2 < choices == sample.max() + 1
    is_one_hot = size > 1 and np.all(sample.sum(1) == 1)
    problem = f"'{key}' looks like a choice among {choices} discrete actions"
    trust(choices == 1 or not (is_index or is_one_hot), f"{problem}, and uhm needs continuous ones")


def check_strays(role: str, key: str, array: np.ndarray) -> None:
    """A sentinel would set the scale of its whole column. A rare event is as far out, but real."""
    for index, edges in enumerate(zip(array.min(0), array.max(0), strict=True)):
        for edge in map(float, edges):
            is_marker = np.isclose(abs(edge), SENTINELS, rtol=1e-7, atol=0).any()
            if role == "rewards":  # A penalty of -999 is one that people really set.
                is_marker &= abs(edge) > 1000
            if len(array) < 20 or not (is_marker or abs(edge) > 1e6):
                continue
            values = array[:, index].astype(np.float64)
            rest = np.abs(values[values != edge])
            if len(rest) and abs(edge) > (10 if is_marker else 1e6) * rest.max():
                row = np.argmax(values == edge)
                problem = f"'{key}' has {edge:g} in row {row}, far from the rest of column {index}"
                trust(False, f"{problem}: correct it, or leave such rows out")


def steps_taken(ends: np.ndarray) -> np.ndarray:
    """For each row, its place in its episode, from 1."""
    rows = np.arange(len(ends))
    return rows + 1 - np.maximum.accumulate(np.where(np.roll(ends, 1), rows, 0))


def check_moves(flat: Arrays, states_its_order: bool) -> None:
    moves = Moves(flat)
    if len(moves.rows) >= 10 and not moves.of(moves.sample).any():
        problem = "every next observation equals its observation"
        trust(False, f"{problem}: copy the array that the environment returns, before storing it")
    if moves.can_fit and not moves.has_next:
        if not states_its_order:
            check_order(moves)
        if not flat.get("timeouts", flat["terminals"])[:-1].any():
            check_resets(moves)
    if moves.can_fit:
        check_shift(moves)


def check_order(moves: Moves) -> None:
    """Without next_observations, s' is the next row, which is right only for rows in time order."""
    states, rows = moves.states, moves.sample
    step = np.median(moves.length(moves.of(rows)))
    chance = np.median(
        moves.length(states[np.random.default_rng(0).permutation(rows)] - states[rows])
    )
    if step < chance / 4:
        return
    remedy = "Shuffled or interleaved rows need 'next_observations'"
    following = states[rows + 1][:, moves.spread > 0].astype(np.float64)
    errors = residuals(following, states[rows], moves.flat["actions"][rows])
    left = errors.var(0)
    by_luck = (min(100, len(rows) / 20) + states.shape[1] + 20) / len(rows)
    is_related = np.any(left < (0.95 - by_luck) * following.var(0))
    problem = "each row is taken as the next state of the one before, but they look unrelated"
    trust(is_related or step < 0.6 * chance, f"{problem}. {remedy}")
    # A quick oscillation also returns, but there each row foretells the next.
    miss = np.median(np.linalg.norm(errors / moves.spread[moves.spread > 0], axis=1))
    episode, rows = moves.ends.cumsum() - moves.ends, rows[:: len(rows) // 500 + 1]
    for turn in range(2, LONGEST_TURN + 1):
        here = rows[rows + turn < len(states)]
        here = here[episode[here] == episode[here + turn]]
        if len(here) < len(rows) / 2:
            break
        far = np.median(moves.length(states[here + turn] - states[here]))
        if far == 0:  # an exact cycle
            break
        problem = f"rows {turn} apart are far closer than neighbours, as if environments took turns"
        trust(far > min(step / 3, miss / 2), f"{problem}. {remedy}")


def check_resets(moves: Moves) -> None:
    """A new goal or a blow can look like a reset, but only a time limit keeps to the clock."""
    rows = moves.rows[: 5 * SAMPLE]
    rows = rows[~(np.roll(moves.ends, -1) | np.roll(moves.ends, -2))[rows]]  # A fall is violent.
    moving = np.quantile(np.abs(moves.of(moves.sample)), 0.9, axis=0) > 0
    if len(rows) < 50 or not moving.any():
        return
    errors = np.abs(residuals(moves.of(rows), moves.states[rows], moves.flat["actions"][rows]))
    errors = errors[:, moving] / (
        np.quantile(errors[:, moving], 0.8, axis=0) + 1e-6 * moves.spread[moving] + 1e-30
    )
    surprise = np.quantile(errors, 0.4, axis=1, method="lower")  # A clock's wrap is in one column.
    rarity = (1 + np.argsort(np.argsort(-surprise))) / len(rows)
    taken = steps_taken(moves.ends)[rows]
    far = taken[np.argsort(-surprise)[:12]]
    for limit in np.unique(np.gcd.outer(far, far)):
        due = taken % limit == 0
        count = int(due.sum())
        if limit < 5 or count < 2 or np.median(surprise[due]) < 1.5:
            continue
        by_luck = np.quantile(rarity[due], 0.7, method="higher") ** (0.7 * count + 0.6) * len(rows)
        if by_luck < 0.01 and moves.leaps(rows[due], 1) and moves.land_at_a_start(rows[due]):
            problem = f"the state jumps every {limit} steps, first after row {rows[due][0]}"
            problem += ", as at a reset, but no episode ends there"
            trust(False, f"{problem}: give 'timeouts', or --time-limit")


def check_shift(moves: Moves) -> None:
    """Some formats keep in row t the action that led to it. Then a move reveals the next row's.

    So does a controller's answer to a gust. But that opposes the move, which the row's own caused.
    """
    states, actions, rows = moves.states, moves.flat["actions"], moves.sample
    if moves.has_next:
        rows = rows[(moves.flat["next_observations"][rows] == states[rows + 1]).all(1)]
    if len(rows) < max(50, 10 * states.shape[1]):
        return
    here, there = states[rows], states[rows + 1]
    own, following = (actions[at] / (actions[rows].std(0) + 1e-30) for at in (rows, rows + 1))

    def revealed(action: np.ndarray, *known: np.ndarray) -> tuple[float, np.ndarray]:
        """The share of an action's noise that the move explains, and what it adds to the move."""
        noise, move = (residuals(x.astype(np.float64), *known) for x in (action, there - here))
        move /= move.std(0) + 1e-6 * moves.spread + 1e-30
        fitted = move @ np.linalg.lstsq(move, noise, rcond=1e-6)[0]
        share = fitted.var(0).sum() / (noise.var(0).sum() + 1e-4)
        return share, (move.T @ noise).ravel()

    own_share, own_effect = revealed(own, here)
    next_effect = revealed(following, here)[1]
    own_size, next_size = np.linalg.norm(own_effect), np.linalg.norm(next_effect)
    is_alike = own_effect @ next_effect > 0.8 * own_size * next_size
    size = here.shape[1]
    is_idle = own_share < (size + 4 * np.sqrt(2 * size / own.shape[1])) / len(rows)
    # A function of s' needs no move to tell it, but for what a fit misses of its saturation.
    is_no_policy = revealed(following, there)[0] > (0.6 if is_idle else 0.3)
    is_new = revealed(following, here, own)[0] > 0.3 + 2 * revealed(own, here, following)[0]
    if is_new and is_no_policy and (is_idle or is_alike):
        firsts = np.roll(moves.ends, 1)
        problem = "each episode's first row has an action and a reward of 0"
        if actions[firsts].any() or moves.flat["rewards"][firsts].any():
            problem = "moves follow the next row's action better than their own"
        remedy = (
            "as if each row held the action and reward that led to it: shift those back one row"
        )
        trust(False, f"{problem}, {remedy}")


def marked_rows(values: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """The last rows of episodes, for each way in which some numbers could mark them."""
    values = values.astype(np.int64)
    if len(values) == count:  # flags, numbers or a clock
        changes = np.diff(values)
        yield from map(np.flatnonzero, [changes < 0, changes > 0])
    else:  # lengths, or indices from 0 or 1
        yield from [values.cumsum() - 1, values - 1, values]


def check_unread(flat: Arrays, source: Mapping[str, Any], keys: list[str]) -> None:
    """A key that has no role may be what marks the episodes."""
    hint = "(?i)ep|traj|end|len|done|reset|last|first|start|begin|step|time|index|id|term|bound|^t$"
    moves = Moves(flat)
    for key in [key for key in keys if key in source and re.search(hint, key)]:
        try:
            values = np.squeeze(source[key])
        except (ValueError, TypeError, KeyError):  # It holds objects, which are never unpickled.
            continue
        if values.ndim != 1 or values.dtype.kind not in "biuf" or not np.isfinite(values).all():
            continue
        for rows in marked_rows(values, len(moves.ends)):
            rows = np.intersect1d(rows, moves.rows)
            problem = f"'{key}' seems to mark where episodes end, and is not a key that uhm reads"
            is_rare = len(rows) < len(moves.rows) / 3
            trust(not (is_rare and moves.leaps(rows, 1)), f"{problem}: give 'timeouts' there")
