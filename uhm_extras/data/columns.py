"""Find which of a user's keys plays which role, and read each as checked rows of numbers."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from uhm import InputError, require
from uhm_extras.data import dicts, doubts

# For each role, its usual names. Letter case and a plural's "s" do not matter.
NAMES = {
    "observations": "observation obs state",
    "next_observations": "next_observation next_obs next_state obs_next observations_next "
    "obs2 new_obs",
    "actions": "action act",
    "rewards": "reward rew",
    "terminals": "terminal terminated termination",
    "timeouts": "timeout time_out truncated truncation timelimit.truncated",
    "dones": "done dones_float episode_terminal",
    "masks": "mask not_done",
    "valids": "valid",
    "episodes": "episode episode_id episode_index episode_idx episode_number episode_num ep_id "
    "traj_id trajectory_id",
    "starts": "episode_start is_first",
    "last_states": "is_terminal",
}
ROLES = {name + s: role for role in NAMES for name in NAMES[role].split() for s in ("", "s")}
OBSERVATIONS = ("observations", "next_observations")
VECTORS = (*OBSERVATIONS, "actions")
BY_POSITION = "their places"  # stands for the key of episodes that were given one by one
LARGEST = 1e15  # Squares of larger numbers overflow float32 on their way through a network.


@dataclass
class Columns:
    """Arrays by role, with what is known of where they came from."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)  # the user's key for each role
    unread: list[str] = field(default_factory=list)
    shapes: dicts.Shapes = field(default_factory=dict)  # of dict observations
    origin: np.ndarray | None = None  # subtracted from observations, before float32 rounds them
    as_stated: bool = False

    def narrowed(self, role: str, key: str, array: np.ndarray) -> np.ndarray:
        """Vectors as float32 (N, size), rewards as float32 (N,), and flags as booleans."""
        array = checked(role, key, array)
        if role == "episodes":
            return array
        if not self.as_stated and role in VECTORS:
            doubts.check_strays(role, key, array)
        if not self.as_stated and role == "actions":
            doubts.check_actions(key, array)
        if role in OBSERVATIONS:
            self.origin = origin_of(array) if self.origin is None else self.origin
            if self.origin.any() and len(self.origin) == array.shape[1]:
                array = array - self.origin
                problem = f"'{key}' spans too much for float32 to hold its moves: rescale it"
                doubts.trust(self.as_stated or not origin_of(array).any(), problem)
        if role in VECTORS:
            return array.astype(np.float32, copy=False)
        return array[:, 0].astype(np.float32) if role == "rewards" else array[:, 0] != 0


def warn(message: str) -> None:
    warnings.warn_explicit(message, UserWarning, "data", 0)  # A line of our source would not help.


def role_of(key: object) -> str | None:
    return ROLES.get(str(key).strip().lower())


def check_virtual_parts(key: str, value: Any) -> None:
    """HDF5 reads the missing parts of a virtual dataset as zeros, without a word."""
    for part in value.virtual_sources() if getattr(value, "is_virtual", False) else []:
        places = Path(value.file.filename).parent / part.file_name, Path(part.file_name)
        problem = f"'{key}' is made of {part.file_name}, which is missing"
        require(any(place.exists() for place in places), problem)


def entry(source: Mapping[str, Any], key: str) -> Any:
    """What a key holds: an array, or a dict of them."""
    try:
        value = source[key]
        if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
            steps = [dicts.leaves(step) for step in value]
            value = {name: [step[name] for step in steps] for name in steps[0]}
        if value is None or isinstance(value, Mapping):
            return value
        check_virtual_parts(key, value)
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        return array.astype(np.float64) if array.dtype == object else array
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"'{key}' does not hold plain numbers: {error}") from error


def read_columns(source: Mapping[str, Any], as_stated: bool, check: bool = True) -> Columns:
    """The arrays that have a role. Each is checked and narrowed before the next is read."""
    columns = Columns(as_stated=as_stated)
    has_other_state = False
    # Beside `obs`, robomimic and others keep the simulator's own `states`, so those come last.
    for key in sorted(source, key=lambda key: len(str(key)) * ("state" in str(key).lower())):
        role = role_of(key)
        array = entry(source, key) if role else None
        follows_other_state = "state" in str(key).lower() and has_other_state
        if role is None or array is None or follows_other_state:
            columns.unread.append(str(key))
            continue
        if isinstance(array, Mapping):
            require(role in OBSERVATIONS, f"'{key}' must be an array, not a dict")
            shapes, images = dicts.shapes_of(array)
            columns.shapes = columns.shapes or shapes
            columns.unread += [f"{key}/{name} (an image, or no rows of numbers)" for name in images]
            array = np.atleast_2d(dicts.joined(array, columns.shapes))
        first = columns.arrays.get(role)
        is_other_state = first is not None and (columns.shapes or first.size != array.size)
        if is_other_state and "state" in key.lower():
            columns.unread.append(key)
            has_other_state = True
            continue
        array = columns.narrowed(role, key, array) if check else array
        if first is None:
            columns.arrays[role], columns.keys[role] = array, key
        else:
            problem = f"'{columns.keys[role]}' and '{key}' both hold the {role}, and they disagree"
            require(np.array_equal(first.ravel(), array.ravel()), problem)
    for role in ("observations", "actions", "rewards"):
        names = dicts.listed(source)
        require(role in columns.arrays, f"the data has no '{role}'; its keys are {names}")
    return columns


def checked(role: str, key: str, array: np.ndarray) -> np.ndarray:
    """Rows of finite numbers, (N, size)."""
    shape = array.shape
    require(shape and all(shape), f"'{key}' is empty, or not an array: its shape is {shape}")
    problem = "each row must be a flat vector, and images are not supported"
    require(len(shape) < 3, f"'{key}' has shape {shape}: {problem}")
    is_flat = role in VECTORS or array.size == len(array)
    require(is_flat, f"'{key}' must hold one number a row, but its shape is {shape}")
    if role == "episodes":  # These may be text, or too large for float32.
        return array.ravel()
    kind = array.dtype
    require(kind.kind in "biuf", f"'{key}' does not hold plain numbers: its type is {kind}")
    array = array.reshape(len(array), -1)
    if not max(-float(array.min()), float(array.max())) < LARGEST:
        row, index = np.argwhere(~(np.abs(array.astype(np.float64)) < LARGEST))[0]
        value = array[row, index]
        is_finite = abs(float(value)) < float(np.finfo(np.float32).max)
        fault = f"{value:g}, which is too large to be real," if is_finite else None
        raise InputError(f"'{key}' has {fault or 'NaN or infinity'} in row {row}")
    return array


def origin_of(array: np.ndarray) -> np.ndarray:
    """0, or the middle of a column that is so large that float32 would lose its moves."""
    origin = np.zeros(array.shape[1])
    if np.can_cast(array.dtype, np.float32):
        return origin
    for index, column in enumerate(array[:20_000].T):
        values = column.astype(np.float64)
        moves, size = np.abs(np.diff(values)), np.abs(values).max()
        # float64's own rounding, and the jitter of a body at rest, are no motion to lose.
        moves = moves[moves > max(1e-14 * size, 1e-6 * min(size, 1))]
        if len(moves) and np.spacing(np.float32(size)) > np.median(moves) / 4:
            origin[index] = np.median(values)
    return origin
