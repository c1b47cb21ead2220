"""Work out where episodes end and why, and find the rows that are no transitions."""

import numpy as np

from uhm import InputError, require
from uhm_extras.data.columns import BY_POSITION, Columns, warn

Arrays = dict[str, np.ndarray]


def jumps(arrays: Arrays) -> np.ndarray:
    """The rows whose s' is not the next row's s."""
    found = np.zeros(len(arrays["rewards"]), bool)
    if "next_observations" in arrays:
        found[:-1] = (arrays["next_observations"][:-1] != arrays["observations"][1:]).any(1)
    return found


def marked_ends(arrays: Arrays) -> np.ndarray:
    """The last rows of episodes, by their numbers or by flags on their first rows."""
    ends = np.zeros(len(arrays["rewards"]), bool)
    if "episodes" in arrays:
        ends[:-1] |= arrays["episodes"][:-1] != arrays["episodes"][1:]
    if "starts" in arrays:
        ends[:-1] |= arrays["starts"][1:]
    return ends


def steps_taken(ends: np.ndarray) -> np.ndarray:
    """For each row, its place in its episode, from 1."""
    rows = np.arange(len(ends))
    return rows + 1 - np.maximum.accumulate(np.where(np.roll(ends, 1), rows, 0))


def in_episode_order(arrays: Arrays) -> Arrays:
    """Rows of several environments that take turns, sorted by their episodes' numbers."""
    numbers = arrays.get("episodes")
    if numbers is None or np.sum(numbers[1:] != numbers[:-1]) <= len(numbers) / 2:
        return arrays
    _, first_rows, episode = np.unique(numbers, return_index=True, return_inverse=True)
    order = np.argsort(first_rows[episode], kind="stable")
    return {role: array[order] for role, array in arrays.items()}


def drop_padding_masks(columns: Columns) -> None:
    """A `mask` or `valid` often says only which rows are filled, and nothing of how they end."""
    arrays, keys = columns.arrays, columns.keys
    for role in {"masks", "valids"} & arrays.keys():
        zeros = ~arrays[role]
        if zeros.any():
            ends = marked_ends(arrays)
            ends[-1] = True
            is_padding = zeros.sum() > 1 and not np.any(zeros & ~blank_rows(arrays))
            is_padding = is_padding and not np.any(zeros & ~ends & ~np.roll(zeros, -1))
        else:  # Data with no goal has masks of 1, and then `terminals` or `dones` are timeouts.
            is_padding = role == "valids" or keys[role].lower() == "mask"
            is_padding |= keys.get("terminals", "terminals").lower() != "terminals"
        if is_padding:
            del arrays[role]
            columns.unread.append(f"{keys.pop(role)} (it only marks the filled rows)")


def masks_describe_the_next_state(columns: Columns, ends: np.ndarray) -> bool:
    """OGBench's mask is 0 where s is a goal. Many other loaders' is 0 where s' is terminal."""
    arrays, keys = columns.arrays, columns.keys
    stops, rewards = ~arrays["masks"], arrays["rewards"]
    has_ogbench_names = keys.get("terminals", "").lower() == "terminals" or "valids" in arrays
    pays_as_ogbench = np.array_equal(stops, rewards == 0)
    if np.all((ends | jumps(arrays))[:-1][stops[:-1]]) and stops.any():
        return not (has_ogbench_names and pays_as_ogbench)
    in_doubt = np.flatnonzero(stops & ~ends & (rewards == 0))
    if len(in_doubt) and not (has_ogbench_names or pays_as_ogbench):
        problem = f"'{keys['masks']}' is 0 in row {in_doubt[0]}, where no episode ends"
        raise InputError(f"{problem}, so it may describe s or s'. Give 'terminals' in its place")
    return False


def terminals_in_dones(columns: Columns, timeouts: np.ndarray, limit: int | None) -> np.ndarray:
    """`done` covers both kinds of ending, so look for any sign that one is a timeout."""
    arrays, key = columns.arrays, columns.keys["dones"]
    dones = arrays["dones"]
    if "timeouts" in arrays:
        return dones & ~arrays["timeouts"]
    lengths = steps_taken(dones | timeouts)
    if limit and np.any(dones & (lengths == limit)):
        return dones & (lengths != limit)
    if dones.sum() > 2 and len(set(lengths[dones])) == 1 and (length := lengths[dones][0]) > 1:
        problem = f"every '{key}' comes after {length} steps, as a time limit would"
        if columns.keys.get("episodes", BY_POSITION) != BY_POSITION:
            warn(f"{problem}, so they are taken as timeouts. Name them 'terminals' if they are not")
            return np.zeros_like(dones)
        warn(f"{problem}. They are taken as terminal: if they are not, add them as 'timeouts'")
    return dones


def with_endings(columns: Columns, limit: int | None) -> Arrays:
    """The arrays in D4RL's layout, or in OGBench's if their masks are about s."""
    arrays, never = columns.arrays, np.zeros(len(columns.arrays["rewards"]), bool)
    if arrays.get("last_states", never).any() and not arrays.keys() & {"terminals", "dones"}:
        problem = f"'{columns.keys['last_states']}' describes s, and such formats differ in which"
        remedy = "Give 'terminals' about s', and the reward for taking a in s"
        raise InputError(f"{problem} row holds a step's reward. {remedy}")
    flags = {"terminals", "dones", "masks", "valids", "episodes", "starts"}
    names = ", ".join([*columns.keys.values(), *columns.unread])
    problem = "the data has no 'terminals' (give zeros, if no state is terminal)"
    require(flags & arrays.keys(), f"{problem}; its keys are {names}")
    drop_padding_masks(columns)
    kept = ["observations", "actions", "rewards", "next_observations"]
    flat = {role: arrays[role] for role in kept if role in arrays}
    terminals, dones = arrays.get("terminals", never), arrays.get("dones", never)
    timeouts = arrays.get("timeouts", never) | marked_ends(arrays)

    if "masks" in arrays or "valids" in arrays:
        ends = timeouts | (~arrays["valids"] if "valids" in arrays else terminals | dones)
        if "masks" in arrays and masks_describe_the_next_state(columns, ends):
            return flat | {"terminals": ~arrays["masks"], "timeouts": ends}
        return flat | {"masks": arrays.get("masks", ~never), "terminals": ends}
    if "dones" in arrays and "terminals" not in arrays:
        terminals = terminals_in_dones(columns, timeouts, limit)
    timeouts = timeouts | dones
    marks_timeouts = arrays.keys() & {"timeouts", "episodes", "starts", "next_observations"}
    if limit and not marks_timeouts:  # as D4RL's own loader does
        timeouts = timeouts | (steps_taken(terminals | timeouts) % limit == 0)
    return flat | {"terminals": terminals, "timeouts": timeouts}


def blank_rows(arrays: Arrays) -> np.ndarray:
    """With T + 1 observations, the first row of padding still holds the episode's last one."""
    blank = arrays["rewards"] == 0
    blank[blank] = ~arrays["actions"][blank].any(1)
    following = arrays.get("next_observations", arrays["observations"])
    goes_on = ~arrays.get("terminals", arrays.get("dones", np.zeros_like(blank)))[blank]
    blank[blank] = ~arrays["observations"][blank].any(1) | goes_on & ~following[blank].any(1)
    return blank


def unfilled_rows(flat: Arrays, bounds: np.ndarray) -> np.ndarray:
    """Rows of zeros at the end of a buffer, or of an episode that was padded to a common length."""
    blank = blank_rows(flat)
    rows = np.arange(len(blank))
    next_filled = np.minimum.accumulate(np.where(blank, len(rows), rows)[::-1])[::-1]
    last_row = np.minimum.accumulate(np.where(bounds, rows, len(rows) - 1)[::-1])[::-1]
    unfilled = next_filled > last_row
    return unfilled if unfilled.sum() > 1 else np.zeros_like(blank)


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
    if not resets and np.mean(rewards == 0) ** len(rows) > 1e-3:  # It may well be chance.
        return none
    if following is None:  # Only next observations can prove it.
        warn("each episode's first row pays 0. If it is a vector environment's reset, leave it out")
        return none
    return rows


def without_false_rows(flat: Arrays, bounds: np.ndarray) -> Arrays:
    """`bounds` marks the last row of each episode that the user gave separately."""
    unfilled = unfilled_rows(flat, bounds)
    if unfilled.any():
        require(not unfilled.all(), "every row of the data is zero")
        warn(f"left out {unfilled.sum()} unfilled rows of zeros, from row {unfilled.argmax()} on")
        ends = "terminals" if "masks" in flat else "timeouts"
        flat = flat | {ends: flat[ends] | np.roll(unfilled, -1)}
        flat = {key: array[~unfilled] for key, array in flat.items()}
    if len(fillers := filler_rows(flat)):
        what = "the resets of a vector environment, one after each ending"
        warn(f"left out {len(fillers)} rows, from row {fillers[0]} on, that are {what}")
        flat = {key: np.delete(array, fillers, axis=0) for key, array in flat.items()}
    return flat


def check_order(flat: Arrays) -> None:
    """Without next_observations, s' is the next row, which is right only for rows in time order."""
    rows = flat["observations"][:5000].astype(np.float64)
    if "next_observations" in flat or len(rows) < 50:
        return
    linked = ~(flat["terminals"] | flat.get("timeouts", False))[: len(rows) - 1]
    rows = rows.clip(*np.quantile(rows, [0.01, 0.99], axis=0))  # A spike is no sign of disorder.
    moves = np.abs(np.diff(rows, axis=0))[linked]
    chance = np.abs(rows - np.random.default_rng(0).permutation(rows)).mean(0)
    if len(moves) and chance.any() and np.all(moves.mean(0) >= 0.8 * chance):
        problem = "each row is taken as the next state of the one before, but they look unrelated"
        warn(f"{problem}. Shuffled or interleaved rows need 'next_observations'")
