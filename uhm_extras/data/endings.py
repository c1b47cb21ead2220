"""Work out where episodes end, and why."""

import numpy as np

from uhm import InputError, require
from uhm_extras.data.columns import Columns
from uhm_extras.data.dicts import listed
from uhm_extras.data.doubts import Arrays, evenly, steps_taken, trust
from uhm_extras.data.false_rows import blank_rows


def jumps(arrays: Arrays) -> np.ndarray:
    """The rows whose s' is not the next row's s."""
    found = np.zeros(len(arrays["rewards"]), bool)
    if "next_observations" in arrays:
        following, states = arrays["next_observations"][:-1], arrays["observations"][1:]
        for start in range(0, len(states), 10_000):  # in blocks, to spare memory
            rows = slice(start, start + 10_000)
            found[:-1][rows] = (following[rows] != states[rows]).any(1)
    return found


def marked_ends(arrays: Arrays) -> np.ndarray:
    """The last rows of episodes, by their numbers or by flags on their first rows."""
    ends = np.zeros(len(arrays["rewards"]), bool)
    if "episodes" in arrays:
        ends[:-1] |= arrays["episodes"][:-1] != arrays["episodes"][1:]
    if "starts" in arrays:
        ends[:-1] |= arrays["starts"][1:]
    return ends


def recorded_on(
    states: np.ndarray, ends: np.ndarray, rows: np.ndarray, following: np.ndarray
) -> np.ndarray:
    """Those of some terminal rows after which the recording goes on, as robomimic's does."""
    inner = evenly(np.flatnonzero(~ends))
    following, rows = following[rows + 1 < len(ends)], rows[rows + 1 < len(ends)]
    if not len(inner):
        return rows[:0]
    spread = evenly(states).std(0) + 1e-30
    usual = np.quantile(np.abs((states[inner + 1] - states[inner]) / spread).mean(1), 0.95)
    gaps = np.abs((states[rows + 1] - following) / spread).mean(1)
    usual = usual if usual < 0.5 else 0  # Among moves that large, a reset would hide.
    goes_on = np.sum(gaps <= usual) > max(2, len(rows) / 2)  # A few are near by chance.
    return rows[goes_on & (gaps <= 2 * usual)]  # One real move in twenty is longer than usual.


def in_episode_order(arrays: Arrays) -> Arrays:
    """Rows of several environments, interleaved in any way, sorted by their episodes' numbers."""
    numbers = arrays.get("episodes")
    if numbers is None:
        return arrays
    _, first_rows, episode = np.unique(numbers, return_index=True, return_inverse=True)
    order = np.argsort(first_rows[episode], kind="stable")
    before, after = order[:-1], order[1:]
    flags = [arrays[role] for role in ("terminals", "timeouts", "dones") if role in arrays]
    has_ended = np.logical_or.reduce([np.zeros(len(numbers), bool), *flags])
    goes_on = (episode[before] == episode[after]) & ~has_ended[before]
    joins, inner = (
        evenly(np.flatnonzero(goes_on & x)) for x in (after > before + 1, after == before + 1)
    )
    if not len(joins):
        return arrays
    if np.sum(numbers[1:] != numbers[:-1]) <= len(numbers) / 2:
        # Files that were joined may each count their episodes from 0.
        states = arrays["observations"]
        spread = evenly(states).std(0) + 1e-30
        across, within = (
            np.abs((states[after[rows]] - states[before[rows]]) / spread).mean(1)
            for rows in (joins, inner)
        )
        if np.median(across) > np.quantile(within, 0.95):
            return arrays
    return {role: array[order] for role, array in arrays.items()}


def is_cut_evenly(ends: np.ndarray) -> bool:
    """Episodes of one length say that the rows are in order: shuffling would scatter their ends."""
    lengths = steps_taken(ends)[:-1][ends[:-1]]
    return len(lengths) > 1 and np.mean(lengths == lengths.max()) > 0.75 and lengths.max() > 1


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
            arrays["filled"] = arrays.pop(role)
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


def terminals_in_dones(arrays: Arrays, timeouts: np.ndarray, limit: int | None) -> np.ndarray:
    """`done` covers both kinds of ending."""
    dones = arrays["dones"]
    if "timeouts" in arrays:
        return dones & ~arrays["timeouts"]
    return dones & (steps_taken(dones | timeouts) != (limit or 0))


def check_reasons(flat: Arrays, keys: dict[str, str], limit: int | None) -> None:
    """Lengths tell whether episodes ended by the clock or by their state."""
    terminals = flat["terminals"]
    ends = terminals | flat["timeouts"] | jumps(flat)
    lengths = steps_taken(ends)
    key = keys.get("terminals") or keys.get("dones") or keys.get("masks")
    if key is None:
        longest = lengths.max()
        early = np.sum(lengths[:-1][ends[:-1]] < longest)
        problem = f"{early} episodes end in under {longest} steps, and no key says why"
        trust(not early, f"{problem}: give 'terminals', which are 0 where one was only cut")
        return
    longest = lengths.max()
    has_clock = terminals[lengths.argmax()] and any(
        np.array_equal(x == x[lengths.argmax()], lengths == longest) for x in flat["observations"].T
    )
    if has_clock or "timeouts" in keys or "terminat" in key.lower():  # It tells the two apart.
        return
    at_limit, just_before = (np.sum(terminals & (lengths == longest - k)) for k in (0, 1))
    # Where the rows of timeouts were left out, the episodes that were cut are a step shorter.
    is_never_cut = not np.any((ends & ~terminals & (lengths >= longest - 1))[:-1])
    piles_up = at_limit > max(3 * just_before + 2, ends.sum() / 20) or longest == limit
    if longest > 1 and at_limit > 1 and is_never_cut and piles_up:
        problem = f"'{key}' ends {at_limit} episodes after {longest} steps, as a time limit would"
        trust(
            False, f"{problem}: mark those as 'timeouts', or name it 'dones' and give --time-limit"
        )


def with_endings(columns: Columns, limit: int | None) -> Arrays:
    """The arrays in D4RL's layout, or in OGBench's if their masks are about s."""
    arrays, never = columns.arrays, np.zeros(len(columns.arrays["rewards"]), bool)
    if arrays.get("last_states", never).any() and not arrays.keys() & {"terminals", "dones"}:
        problem = f"'{columns.keys['last_states']}' describes s, and such formats differ in which"
        remedy = "Give 'terminals' about s', and the reward for taking a in s"
        raise InputError(f"{problem} row holds a step's reward. {remedy}")
    flags = {"terminals", "dones", "masks", "valids", "episodes", "starts"}
    names = listed([*columns.keys.values(), *columns.unread])
    problem = "the data has no 'terminals' (give zeros, if no state is terminal)"
    require(flags & arrays.keys(), f"{problem}; its keys are {names}")
    drop_padding_masks(columns)
    kept = ["observations", "actions", "rewards", "next_observations", "filled", "starts"]
    flat = {role: arrays[role] for role in kept if role in arrays}
    terminals, dones = arrays.get("terminals", never), arrays.get("dones", never)
    timeouts = arrays.get("timeouts", never) | marked_ends(arrays)
    if "masks" not in arrays and dones.any() and np.any(terminals & ~dones):
        done, terminal = columns.keys["dones"], columns.keys["terminals"]
        problem = (
            f"'{terminal}' ends episodes that '{done}' does not, so they may mean the opposite"
        )
        remedy = "name real endings 'terminals', and cuts 'timeouts'"
        require(done.lower().startswith("episode"), f"{problem} of ours: {remedy}")

    if "masks" in arrays or "valids" in arrays:
        ends = timeouts | (~arrays["valids"] if "valids" in arrays else terminals | dones)
        if "masks" in arrays and masks_describe_the_next_state(columns, ends):
            return flat | {"terminals": ~arrays["masks"], "timeouts": ends}
        return flat | {"masks": arrays.get("masks", ~never), "terminals": ends}
    if "dones" in arrays and "terminals" not in arrays:
        terminals = terminals_in_dones(arrays, timeouts, limit)
    timeouts = timeouts | dones
    marks_timeouts = arrays.keys() & {"timeouts", "episodes", "starts", "next_observations"}
    if limit and not marks_timeouts:  # as D4RL's own loader does
        timeouts = timeouts | (steps_taken(terminals | timeouts) % limit == 0)
    return flat | {"terminals": terminals, "timeouts": timeouts}
