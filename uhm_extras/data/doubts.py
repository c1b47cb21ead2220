"""Checks on what a reader has inferred. Unusual but honest data can fail one: see --as-stated."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from uhm import InputError

Arrays = dict[str, np.ndarray]
SAMPLE = 4000  # moves that a check looks at
LONGEST_TURN = 256  # environments whose rows may take turns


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

    def leaps(self, rows: np.ndarray, margin: float) -> bool:
        """Are most of these moves far less predictable than the usual ones?"""
        if not (self.can_fit and len(rows)):
            return False
        theirs, usual = map(self.length, self.surprises(evenly(rows)[: len(self.sample) // 10]))
        step = np.median(self.length(self.of(self.sample)))
        return bool(np.median(theirs) > margin * np.quantile(usual, 0.95) + step + 1e-6)


def check_actions(key: str, actions: np.ndarray) -> None:
    sample = evenly(actions)
    if len(sample) < 20 or np.any(sample != sample.round()) or sample.min() < 0:
        return
    choices = len(np.unique(sample, axis=0))
    is_index = sample.shape[1] == 1 and choices <= min(64, len(sample) / 4)
    is_one_hot = np.all(sample.sum(1) == 1)
    problem = f"'{key}' looks like a choice among {choices} discrete actions"
    trust(choices == 1 or not (is_index or is_one_hot), f"{problem}, and uhm needs continuous ones")


def check_strays(role: str, key: str, array: np.ndarray) -> None:
    """A stray value, such as a sentinel, would set the scale of its whole column."""
    if len(array) < 20:
        return
    sample = np.sort(evenly(array).astype(np.float64), axis=0)
    margin = -(-len(sample) // 200)
    low, high = sample[margin], sample[-1 - margin]
    room = 20 * np.maximum(high - low, 1)
    if role != "actions":  # Rare events are often real here, so only a far larger one is suspect.
        room = np.where(high > low, 1000 * (high - low), np.inf)
    for index, edges in enumerate(zip(array.min(0), array.max(0), strict=True)):
        values = array[:, index]
        for edge in edges:
            is_stray = not low[index] - room[index] <= edge <= high[index] + room[index]
            if is_stray or role != "rewards" and stands_alone(edge, sample[:, index], values):
                row = np.argmax(values == edge)
                problem = f"'{key}' has {edge:g} in row {row}, far from the rest of column {index}"
                trust(False, f"{problem}: correct it, or leave such rows out")


def stands_alone(edge: float, *samples: np.ndarray) -> bool:
    """Is a value 100 times farther from all others than they are wide? A sample goes first."""
    for values in samples:
        rest = values[values != edge].astype(np.float64)
        if not len(rest) or not 0 < 100 * np.ptp(rest) < np.abs(rest - float(edge)).min():
            return False
    return len(np.unique(rest)) > 10  # A switch with a little noise on one side is no sentinel.


def check_moves(flat: Arrays) -> None:
    moves = Moves(flat)
    if len(moves.rows) >= 10 and not moves.of(moves.sample).any():
        problem = "every next observation equals its observation"
        trust(False, f"{problem}: copy the array that the environment returns, before storing it")
    if moves.can_fit and not moves.has_next:
        check_order(moves)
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
    left = residuals(following, states[rows], moves.flat["actions"][rows]).var(0)
    by_luck = (min(100, len(rows) / 20) + states.shape[1] + 20) / len(rows)
    is_related = np.any(left < (0.95 - by_luck) * following.var(0))
    problem = "each row is taken as the next state of the one before, but they look unrelated"
    trust(is_related or step < 0.6 * chance, f"{problem}. {remedy}")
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
        trust(far > step / 3, f"{problem}. {remedy}")


def check_resets(moves: Moves) -> None:
    """A reset moves nearly every number at once, far, and in a way that nothing predicts."""
    usual = np.quantile(np.abs(moves.of(moves.sample)), 0.9, axis=0)
    columns = np.flatnonzero(usual > 0)
    votes = np.zeros(len(moves.states) - 1, int)
    for index in columns:
        far = max(3 * usual[index], moves.spread[index] / 2)
        votes += np.abs(np.diff(moves.states[:, index])) > far
    rows = moves.rows[votes[moves.rows] >= max(2 / 3 * len(columns), 1)]
    if len(rows) >= max(2, len(moves.rows) / 5000) and moves.leaps(rows, 4):
        problem = f"the state jumps after {len(rows):,} rows, such as {rows[0]}, as at a reset"
        trust(False, f"{problem}, but no episode ends there: give 'timeouts', or --time-limit")


def check_shift(moves: Moves) -> None:
    """Some formats keep in row t the action that led to it. Then a move reveals the next row's."""
    states, actions, ends = moves.states, moves.flat["actions"], moves.ends
    remedy = "as if each row held the action and reward that led to it: shift those back one row"
    firsts = np.flatnonzero(np.roll(ends, 1))
    is_idle = ~actions.any(1) & (moves.flat["rewards"] == 0)
    has_dummies = len(firsts) > 2 and is_idle[firsts].all() and is_idle.sum() < 1.1 * len(firsts)
    trust(not has_dummies, f"each episode's first row has an action and a reward of 0, {remedy}")

    rows = moves.sample
    if moves.has_next:
        rows = rows[(moves.flat["next_observations"][rows] == states[rows + 1]).all(1)]
    if len(rows) < max(50, 10 * states.shape[1]):
        return

    def unexplained(at: np.ndarray, other: np.ndarray) -> float:
        """The share of an action's noise, given its own state, that another state leaves."""
        taken = actions[at].astype(np.float64)
        floor = 0.01 * taken.var(0) + 1e-30
        own = residuals(taken, states[at])
        left = residuals(own, states[at], states[other] - states[at])
        return float(np.mean((left.var(0) + floor) / (own.var(0) + floor)))

    is_shifted = unexplained(rows + 1, rows) < unexplained(rows, rows + 1) / 2
    trust(not is_shifted, f"moves follow the next row's action better than their own, {remedy}")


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
