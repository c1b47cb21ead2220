"""Read a user's data, in whatever format it comes, as the flat arrays that uhm.Dataset links."""

import contextlib
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from uhm import InputError, require
from uhm_extras.data import columns, dicts, endings
from uhm_extras.data.columns import BY_POSITION, Columns
from uhm_extras.optional import optional

SUPPORTED = "an .npz file, an HDF5 file (D4RL's or robomimic's layout), or a Minari id or folder"
TORCH_SUFFIXES = (".pt", ".pth", ".ckpt")  # These are zip files too, of pickles.


class Flat(dict[str, Any]):
    """Checked arrays under uhm.Dataset's own keys. `report` tells the user what was read."""

    report: list[str]

    def __getitem__(self, key: str) -> Any:
        """A Dataset keeps few of the next observations, so they are handed over, to be freed."""
        return self.pop(key) if key == "next_observations" else super().__getitem__(key)


class Nested(Mapping[str, Any]):
    """An .npz file, in which "obs/position" is the entry "position" of the dict "obs"."""

    def __init__(self, file: Mapping[str, Any]):
        self.file = file

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(key.split("/")[0] for key in self.file))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, key: str) -> Any:
        inside = [name for name in self.file if name.startswith(f"{key}/")]
        return {name[len(key) + 1 :]: self.file[name] for name in inside} or self.file[key]


def flat_arrays(source: Any, time_limit: int | None = None, episodes: int | None = None) -> Flat:
    """From a dict of arrays, a list of episodes or a Minari dataset; or its first `episodes`."""
    if isinstance(source, Flat):
        return source
    found = gather(source)
    rows = len(found.arrays["observations"])
    for role, key in found.keys.items():
        length = len(found.arrays[role])
        problem = f"'{found.keys['observations']}' has {rows} rows and '{key}' has {length}"
        require(length == rows, f"unequal lengths: {problem}")
    sizes = [found.arrays[role].shape[1] for role in columns.OBSERVATIONS if role in found.arrays]
    problem = f"'{found.keys.get('next_observations')}' has size {sizes[-1]}"
    require(sizes[0] == sizes[-1], f"{problem}, and '{found.keys['observations']}' {sizes[0]}")

    found.arrays = endings.in_episode_order(found.arrays)
    arrays = endings.with_endings(found, time_limit)
    bounds = np.zeros(rows, bool)
    if found.keys.get("episodes") == BY_POSITION:
        bounds = endings.marked_ends(found.arrays)
    arrays = endings.without_false_rows(arrays, bounds)
    endings.check_order(arrays)
    ends = arrays["terminals"] | arrays.get("timeouts", False) | endings.jumps(arrays)
    ends[-1] = True
    if episodes:
        ends = ends[: np.flatnonzero(ends)[:episodes][-1] + 1]
        arrays = {key: array[: len(ends)] for key, array in arrays.items()}

    flat = Flat(arrays, layout={"keys": found.shapes} if found.shapes else {})
    flat.report = describe(found, arrays, ends)
    return flat


def describe(found: Columns, arrays: dict[str, np.ndarray], ends: np.ndarray) -> list[str]:
    keys = dict(found.keys)
    if found.shapes:
        keys["observations"] += f" ({', '.join(found.shapes)})"
    terminals = ~arrays["masks"] if "masks" in arrays else arrays["terminals"]
    moves = np.ones_like(ends) if "next_observations" in arrays else ~ends | terminals
    if "masks" in arrays:
        moves &= arrays["masks"] | (arrays["rewards"] != 0)
    counts = f"{ends.sum():,} episodes, {moves.sum():,} transitions, "
    counts += f"{terminals.sum():,} terminals, {(ends & ~terminals).sum():,} timeouts"
    roles = ", ".join(f"{role} = {key}" for role, key in keys.items())
    return [f"read    {roles}", f"unread  {', '.join(found.unread) or 'none'}", f"found   {counts}"]


def gather(source: Any) -> Columns:
    """Each role's array, with the episodes one after another."""
    if hasattr(source, "iterate_episodes"):  # Minari
        keys = "observations", "actions", "rewards", "terminations", "truncations"
        return in_sequence({key: getattr(one, key) for key in keys} for one in source)
    if isinstance(source, list | tuple):
        return in_sequence(source)
    if hasattr(source, "items") and not isinstance(source, Mapping):
        source = dict(source.items())
    kind = type(source).__name__
    require(isinstance(source, Mapping), f"the data must be a dict or a list of them, not {kind}")

    if not any(columns.role_of(key) == "actions" for key in source):  # a group for each episode
        groups = source["data"] if isinstance(source.get("data"), Mapping) else source
        numbers = {key: re.fullmatch(r"[A-Za-z_-]*(\d+)", str(key)) for key in groups}
        order = sorted((int(match[1]), key) for key, match in numbers.items() if match)
        if order:
            return in_sequence(groups[key] for _, key in order)

    rewards = [key for key in source if columns.role_of(key) == "rewards"]
    shape: Any = np.shape(columns.entry(source, rewards[0])) if rewards else ()
    stacked = unstacked(source, shape) if len(shape) > 1 and shape[1] > 1 else None
    return stacked or columns.read_columns(source)


def unstacked(source: Mapping[str, Any], shape: tuple[int, ...]) -> Columns | None:
    """The episodes in arrays shaped (episodes, T, size), if that is what they are."""
    entries = {key: columns.entry(source, key) for key in source if columns.role_of(key)}
    entries = {key: value for key, value in entries.items() if value is not None}
    for key, value in entries.items():
        if isinstance(value, Mapping):
            entries[key] = {name: np.asarray(x) for name, x in dicts.leaves(value).items()}
    arrays = dicts.leaves(entries).values()
    vectors = {key: entries[key] for key in entries if columns.role_of(key) in columns.VECTORS}
    steps = {array.shape[1:2] for array in dicts.leaves(vectors).values()}
    is_flat = len(steps) > 1 and all(array.ndim < 3 for array in arrays)  # several rewards a row
    has_steps = steps <= {(shape[1],), (shape[1] + 1,)} and not is_flat
    if not (has_steps and all(array.shape[:1] == shape[:1] for array in arrays)):
        return None

    def episode(index: int, entry: Any) -> Any:
        if isinstance(entry, Mapping):
            return {key: episode(index, value) for key, value in entry.items()}
        return entry[index]

    found = in_sequence(episode(index, entries) for index in range(shape[0]))
    found.unread += [str(key) for key in source if key not in entries]
    states = found.arrays["observations"].astype(np.float64)
    if shape[0] > 2 and states.ndim < 3 and len(states) == shape[0] * shape[1]:
        states = states.reshape(*shape[:2], -1)
        across, along = (np.median(np.abs(np.diff(states, axis=axis)).sum(2)) for axis in (0, 1))
        if across < along / 2:
            problem = "the arrays are read as (episodes, T, size), but time seems to be first"
            columns.warn(f"{problem}. If so, swap the first two axes")
    return found


def in_sequence(episodes: Iterable[Any]) -> Columns:
    """Episodes with T or T + 1 observations, joined, and numbered."""
    found: list[Columns] = []
    for index, episode in enumerate(episodes):
        try:
            require(isinstance(episode, Mapping), f"it is a {type(episode).__name__}, not a dict")
            one = columns.read_columns(episode, check=False)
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
        found[0].arrays[role] = columns.checked(role, found[0].keys[role], joined)
    return found[0]


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Report a fault in reading with the file's name."""
    try:
        yield
    except (InputError, FileNotFoundError, PermissionError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from error
    except MemoryError as error:
        raise InputError(f"{path} is too large for this machine's memory: {error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} is damaged or incomplete: {error}") from error


def open_minari(folder: Path) -> Any:
    folder = folder / "data" if (folder / "data").is_dir() else folder
    require((folder / "metadata.json").exists(), f"not a Minari folder. Give {SUPPORTED}")
    stated = json.loads((folder / "metadata.json").read_bytes()).keys()
    problem = "it states no spaces, so Minari would run the code that it names"
    require({"observation_space", "action_space"} <= stated, problem)
    return optional("minari").MinariDataset(folder)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The source of data at a path. Nothing in it is ever unpickled."""
    if not path.exists() and re.search(r"-v\d+$", path.name):  # a Minari id
        folder = Path(optional("minari.storage").get_dataset_path()) / path
        require(folder.exists(), f"no such file. For a Minari id, run `minari download {path}`")
        path = folder
    if path.is_dir():
        yield open_minari(path)
        return
    path.open("rb").close()  # to name a missing or forbidden file as such
    is_hdf5 = find_spec("h5py") and optional("h5py").is_hdf5(path)
    is_npz = path.suffix == ".npz" or zipfile.is_zipfile(path) and path.suffix not in TORCH_SUFFIXES
    if is_npz and not is_hdf5:
        with path.open("rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as file:
            yield Nested(file)
        return
    is_supported = is_hdf5 or path.suffix.lower() in (".h5", ".hdf", ".hdf5")
    require(is_supported, f"this kind of file is not supported. Give {SUPPORTED}")
    with optional("h5py").File(path, "r") as file:  # By its path, so that links can be followed.
        yield file


def read_file(path: Path, time_limit: int | None = None, episodes: int | None = None) -> Flat:
    with naming(path), opened(path) as source:
        return flat_arrays(source, time_limit, episodes)
