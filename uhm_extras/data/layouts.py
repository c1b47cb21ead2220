"""Put episodes one after another, however the user's data arranges them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from uhm import InputError, require
from uhm_extras.data import columns, dicts
from uhm_extras.data.columns import BY_POSITION, Columns, role_of
from uhm_extras.data.doubts import trust


def gather(source: Any, as_stated: bool) -> Columns:
    """Each role's array."""
    if hasattr(source, "iterate_episodes"):  # Minari
        problem = f"the actions are {source.action_space}, and uhm needs a continuous Box"
        require(hasattr(source.action_space, "low"), problem)
        return in_sequence(source, as_stated)
    if isinstance(source, list | tuple):
        return in_sequence(source, as_stated)
    if hasattr(source, "items") and not isinstance(source, Mapping):
        source = dict(source.items())
    kind = type(source).__name__
    require(isinstance(source, Mapping), f"the data must be a dict or a list of them, not {kind}")

    if "num_episodes" in source and "actions_0" in source:
        return in_sequence(d3rlpy_episodes(source), as_stated)
    if not any(role_of(key) == "actions" for key in source):
        groups, unread = episode_groups(source)
        if groups:
            found = in_sequence(groups, as_stated)
            found.unread += unread
            return found

    rewards = [key for key in source if role_of(key) == "rewards"]
    shape: Any = np.shape(columns.entry(source, rewards[0])) if rewards else ()
    stacked = unstacked(source, shape, as_stated) if len(shape) > 1 else None
    return stacked or columns.read_columns(source, as_stated)


def minari_episode(episode: Any) -> dict[str, Any]:
    keys = "actions", "rewards", "terminations", "truncations"
    steps = {key: getattr(episode, key) for key in keys}
    return {"observations": dicts.without_tuples(episode.observations)} | steps


def d3rlpy_episodes(file: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """d3rlpy 2 ends each key with its episode's number, and then any place in a tuple."""
    parts = [key.split("_")[2] for key in file if key.startswith("observations_0_")]
    for number in range(int(np.asarray(file["num_episodes"]))):
        episode = {key: file[f"{key}_{number}"] for key in ("actions", "rewards", "terminated")}
        observations = {part: file[f"observations_{number}_{part}"] for part in parts}
        yield episode | {"observations": observations or file[f"observations_{number}"]}


def episode_groups(source: Mapping[str, Any], path: str = "") -> tuple[list[Any], list[str]]:
    """Every group that has actions, at any depth, by the numbers in its name; and all else."""
    groups, unread = [], []
    for key in sorted(source, key=lambda key: (numbers_in(key), str(key))):
        group = source.get(key) if is_group(source, key) else None
        if group is None:
            unread.append(f"{path}{key}")
        elif any(role_of(name) in columns.VECTORS for name in group):  # It may lack a part.
            groups.append(group)
        else:
            inner, rest = episode_groups(group, f"{path}{key}/")
            groups += inner
            unread += rest if inner else [f"{path}{key}"]
    return groups, unread


def numbers_in(key: object) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", str(key))]


def is_group(source: Mapping[str, Any], key: str) -> bool:
    try:
        return isinstance(source.get(key), Mapping)
    except ValueError:  # It holds objects, which are never unpickled.
        return False


def unstacked(source: Mapping[str, Any], shape: tuple[int, ...], as_stated: bool) -> Columns | None:
    """Arrays shaped (episodes, T, size) or (steps, environments, size), if they are so shaped."""
    actions = [columns.entry(source, key) for key in source if role_of(key) == "actions"]
    if shape[1] == 1 and not any(np.ndim(array) == 3 for array in actions):  # a column of rewards
        return None
    entries = {key: columns.entry(source, key) for key in source if role_of(key)}
    entries = {key: value for key, value in entries.items() if value is not None}
    for key, value in entries.items():
        if isinstance(value, Mapping):
            entries[key] = {name: np.asarray(x) for name, x in dicts.leaves(value).items()}
    arrays = dicts.leaves(entries).values()
    vectors = {key: entries[key] for key in entries if role_of(key) in columns.VECTORS}
    steps = {array.shape[1:2] for array in dicts.leaves(vectors).values()}
    is_flat = len(steps) > 1 and all(array.ndim < 3 for array in arrays)  # several rewards a row
    has_steps = steps <= {(shape[1],), (shape[1] + 1,)} and not is_flat
    if not (has_steps and all(array.shape[:1] == shape[:1] for array in arrays)):
        return None

    axis = int(steps == {(shape[1],)} and time_is_first(vectors, as_stated))

    def episode(index: int, entry: Any) -> Any:
        if isinstance(entry, Mapping):
            return {key: episode(index, value) for key, value in entry.items()}
        return entry[:, index] if axis and entry.ndim > 1 else entry[index]

    found = in_sequence((episode(index, entries) for index in range(shape[axis])), as_stated)
    found.unread += [str(key) for key in source if key not in entries]
    return found


def time_is_first(vectors: dict[str, Any], as_stated: bool) -> bool:
    """Next observations show along which axis rows follow. Without them, moves' sizes hint."""
    by_role = {}
    for key, value in reversed(vectors.items()):
        parts = sorted(dicts.leaves({"": value}).items())
        corner = [x[:200, :200] for _, x in parts if x.dtype.kind in "biuf" and x.ndim < 5]
        if corner:
            rows = np.concatenate([x.reshape(*x.shape[:2], -1) for x in corner], axis=2)
            by_role[role_of(key)] = rows.astype(np.float64)
    states, following = map(by_role.get, columns.OBSERVATIONS)
    if states is None or len(states) == 1 or states.shape[1] == 1:
        return states is not None and len(states) > 1
    if following is not None and following.shape == states.shape:
        down = (following[:-1] == states[1:]).all(2).mean()
        return bool(down > (following[:, :-1] == states[:, 1:]).all(2).mean())
    down, along = (np.median(np.abs(np.diff(states, axis=axis)).sum(2)) for axis in (0, 1))
    problem = "the arrays are read as (episodes, T, size), but time seems to be first"
    is_plain = as_stated or len(states) < 3 or down >= along / 2
    trust(is_plain, f"{problem}: swap the first two axes, or give 'next_observations'")
    return False


def in_sequence(episodes: Iterable[Any], as_stated: bool) -> Columns:
    """Episodes with T or T + 1 observations, joined, and numbered."""
    found: list[Columns] = []
    for index, episode in enumerate(episodes):
        try:
            episode = minari_episode(episode) if hasattr(episode, "terminations") else episode
            require(isinstance(episode, Mapping), f"it is a {type(episode).__name__}, not a dict")
            one = columns.read_columns(episode, as_stated, check=False)
            if not (steps := len(np.atleast_1d(one.arrays["actions"]))):
                continue
            found.append(one)
            one.arrays["episodes"], one.keys["episodes"] = np.full(steps, index), BY_POSITION
            observations = np.atleast_1d(one.arrays["observations"])
            if len(observations) == steps + 1:
                one.arrays["observations"] = observations[:-1]
                one.arrays.setdefault("next_observations", observations[1:])
                one.keys.setdefault("next_observations", one.keys["observations"])
            for role, array in one.arrays.items():
                if array.ndim == 0 and role not in (*columns.VECTORS, "rewards"):
                    one.arrays[role] = array = array * (np.arange(steps) == steps - 1)
                problem = f"it has {steps} actions, and '{one.keys[role]}' has shape {array.shape}"
                require(array.shape[:1] == (steps,), problem)
            layouts = [{role: x.shape[1:] for role, x in c.arrays.items()} for c in (one, found[0])]
            problem = f"it holds {layouts[0]}, and the first episode {layouts[1]}"
            require(layouts[0] == layouts[1] and one.shapes == found[0].shapes, problem)
        except InputError as error:
            raise InputError(f"episode {index}: {error}") from error
    require(found, "the data holds no episode")
    for role in list(found[0].arrays):
        joined = np.concatenate([one.arrays.pop(role) for one in found])
        found[0].arrays[role] = found[0].narrowed(role, found[0].keys[role], joined)
    return found[0]
