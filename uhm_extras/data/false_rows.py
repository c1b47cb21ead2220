"""Find the rows that are no transitions: padding, and the resets of vector environments."""

import numpy as np

from uhm import require
from uhm_extras.data.columns import warn
from uhm_extras.data.doubts import Arrays, Moves, evenly, trust


def blank_rows(arrays: Arrays) -> np.ndarray:
    """With T + 1 observations, the first row of padding still holds the episode's last one."""
    blank = arrays["rewards"] == 0
    blank[blank] = ~arrays["actions"][blank].any(1)
    following = arrays.get("next_observations", arrays["observations"])
    goes_on = ~arrays.get("terminals", arrays.get("dones", np.zeros_like(blank)))[blank]
    blank[blank] = ~arrays["observations"][blank].any(1) | goes_on & ~following[blank].any(1)
    return blank


def unfilled_rows(flat: Arrays, bounds: np.ndarray) -> np.ndarray:
    """Rows of zeros that no real move leads to or from. `bounds` as in `without_false_rows`."""
    blank, states, moves = blank_rows(flat), flat["observations"], Moves(flat)
    unfilled = np.zeros_like(blank)
    if blank.sum() < 2 or blank.all():
        return blank if blank.all() else unfilled
    is_flagged = flat["terminals"] | flat.get("timeouts", False) & ~bounds
    usual = evenly(moves.rows[~blank[moves.rows] & ~blank[moves.rows + 1]])
    reach = 1.5 * np.abs(moves.of(usual)).max(0, initial=0)

    def leads_on(row: int) -> bool:
        if row < 0 or bounds[row] or is_flagged[row]:
            return False
        if moves.has_next:
            return np.array_equal(flat["next_observations"][row], states[row + 1])
        return bool(np.all(np.abs(states[row + 1] - states[row]) <= reach))

    is_ordered = np.mean([leads_on(row) for row in usual[:100].tolist()] or 1) > 0.5
    starts = np.flatnonzero(blank & np.roll(~blank | bounds, 1))
    lasts = np.flatnonzero(blank & (np.roll(~blank, -1) | bounds))
    for start, last in zip(starts.tolist(), lasts.tolist(), strict=True):
        is_entered = leads_on(start - 1) and not states[start].any()
        if not bounds[last]:
            is_real = is_entered or leads_on(last) or not is_ordered and last - start < 8
            problem = f"rows {start} to {last} are all zero, like the unfilled part of a buffer"
            trust(is_real, f"{problem}: leave them out")
        elif is_entered:  # It stopped at the origin. What follows its ending is padding.
            flags = is_flagged[start : last + 1]
            problem = f"rows {start} to {last} are all zero, and may be real or padding"
            trust(flags.any() or start == last, f"{problem}: leave any padding out")
            unfilled[start + flags.argmax() + 1 : last + 1] = True
        else:
            unfilled[start : last + 1] = True
    return unfilled


def filler_rows(flat: Arrays) -> np.ndarray:
    """After each ending, a Gymnasium vector environment spends one step, which pays 0, on reset."""
    observations, rewards = flat["observations"], flat["rewards"]
    none = np.zeros(0, int)
    ends = np.flatnonzero(flat["terminals"] | flat.get("timeouts", False))
    if "masks" in flat or len(ends) < 2:
        return none
    lag, following = 1, flat.get("next_observations")
    if following is not None:  # With several environments, their rows take turns.
        matches = (observations[ends[0] + 1 : ends[0] + 4097] == following[ends[0]]).all(1)
        lag += int(matches.argmax()) if len(matches) else 0
    rows = ends[ends + lag < len(rewards) - (following is None)] + lag
    if len(rows) < 2 or rewards[rows].any() or np.isin(rows, ends).any():
        return none
    if following is not None and not np.array_equal(observations[rows], following[rows - lag]):
        return none

    def typical_move(rows: np.ndarray) -> float:
        there = observations[rows + 1] if following is None else following[rows]
        return float(np.median(np.linalg.norm(there - observations[rows], axis=1)))

    resets = typical_move(rows) > 3 * typical_move(np.minimum(rows + lag, len(rewards) - 2))
    if following is None:
        resets &= Moves(flat).leaps(rows, 1) or np.sum(rewards == 0) == len(rows)
    if not resets and (following is None or np.sum(rewards == 0) > len(rows)):
        return none  # Many tasks begin by paying 0.
    if following is None and not flat["actions"][rows].any():  # dummies: see doubts.check_shift
        return none
    problem = "each episode's first row pays 0, as a vector environment's reset step does"
    trust(following is not None, f"{problem}: leave those rows out, or give 'next_observations'")
    return rows


def rows_into_a_reset(flat: Arrays) -> np.ndarray:
    """An environment that resets within its last step gives the next episode's start as s'."""
    if "next_observations" not in flat or "masks" in flat:
        return np.zeros(0, int)
    moves, cut = Moves(flat), np.flatnonzero(flat["timeouts"] & ~flat["terminals"])
    inner = cut[cut + 1 < len(moves.states)]
    joined = inner[(flat["next_observations"][inner] == moves.states[inner + 1]).all(1)]
    if moves.leaps(joined, 1):  # The last episode has no next one to compare with.
        last = np.setdiff1d(cut, inner)
        others = np.setdiff1d(inner, joined)
        suspects = [rows for rows in (last, others) if moves.leaps(rows, 1)]
        return np.concatenate([joined, *suspects])
    problem = "at timeouts the next observation is far off, as if it came after the reset"
    trust(len(cut) < 3 or not moves.leaps(cut, 4), f"{problem}: leave those rows out")
    return np.zeros(0, int)


def without(flat: Arrays, rows: np.ndarray, what: str, lag: int = 1) -> Arrays:
    """The row `lag` before each then ends its episode."""
    if not len(rows):
        return flat
    require(len(rows) < len(flat["rewards"]), "every row of the data is zero")
    warn(f"left out {len(rows)} {what}, from row {rows.min()} on")
    key = "terminals" if "masks" in flat else "timeouts"
    flat = flat | {key: flat[key] | np.isin(np.arange(len(flat[key])), rows - lag)}
    return {key: np.delete(array, rows, axis=0) for key, array in flat.items()}


def without_false_rows(flat: Arrays, bounds: np.ndarray, as_stated: bool) -> Arrays:
    """`bounds` marks the data's last row, and that of each episode that was given separately."""
    flat = dict(flat)
    filled = flat.pop("filled", np.ones_like(bounds))
    if filled.all() and not as_stated:
        filled = ~unfilled_rows(flat, bounds)
    flat = without(flat, np.flatnonzero(~filled), "unfilled rows of zeros")
    if as_stated:
        return flat
    flat = without(flat, filler_rows(flat), "rows that are a vector environment's resets", lag=0)
    return without(flat, rows_into_a_reset(flat), "rows whose s' is the next episode's start")
