"""Read a user's data, in whatever format it comes, as the flat arrays that uhm.Dataset links."""

import contextlib
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from uhm import InputError, require
from uhm_extras.data import columns, doubts, endings, false_rows, layouts
from uhm_extras.data.columns import BY_POSITION, Columns
from uhm_extras.data.dicts import listed
from uhm_extras.optional import optional

SUPPORTED = "an .npz file, an HDF5 file (D4RL's or robomimic's layout), or a Minari id or folder"
TORCH_SUFFIXES = (".pt", ".pth", ".ckpt")  # These are zip files too, of pickles.


class Flat(dict[str, Any]):
    """Checked arrays under uhm.Dataset's own keys. `report` tells the user what was read."""

    report: list[str]


class Nested(Mapping[str, Any]):
    """An .npz file, in which "obs/position" is the entry "position" of the dict "obs"."""

    def __init__(self, file: Mapping[str, Any], names: list[str], prefix: str = ""):
        self.file, self.prefix = file, prefix
        self.inside: dict[str, list[str]] = {}
        for name in names:
            self.inside.setdefault(name.removeprefix(prefix).split("/")[0], []).append(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.inside)

    def __len__(self) -> int:
        return len(self.inside)

    def __contains__(self, key: object) -> bool:
        return key in self.inside

    def __getitem__(self, key: str) -> Any:
        name = self.prefix + key
        parts = [part for part in self.inside[key] if part != name]
        return Nested(self.file, parts, f"{name}/") if parts else self.file[name]


def flat_arrays(
    source: Any, time_limit: int | None = None, episodes: int | None = None, as_stated: bool = False
) -> Flat:
    """From a dict of arrays, a list of episodes or a Minari dataset; or its first `episodes`."""
    if isinstance(source, Flat):
        require("observations" in source, "these arrays were handed to a Dataset already")
        return source
    found = layouts.gather(source, as_stated)
    count = len(found.arrays["observations"])
    for role, key in found.keys.items():
        length = len(found.arrays[role])
        problem = f"'{found.keys['observations']}' has {count} rows and '{key}' has {length}"
        require(length == count, f"unequal lengths: {problem}")
    sizes = [found.arrays[role].shape[1] for role in columns.OBSERVATIONS if role in found.arrays]
    problem = f"'{found.keys.get('next_observations')}' has size {sizes[-1]}"
    require(sizes[0] == sizes[-1], f"{problem}, and '{found.keys['observations']}' {sizes[0]}")

    as_given, found.arrays = found.arrays, endings.in_episode_order(found.arrays)
    # Sorting would put even shuffled rows in episodes of one length, unless they have flags.
    tells_order = as_given is found.arrays or bool(as_given.keys() & {"timeouts", "dones"})
    del as_given
    arrays = endings.with_endings(found, time_limit)
    bounds = np.arange(count) == count - 1
    if found.keys.get("episodes") == BY_POSITION:
        bounds[:-1] = np.diff(found.arrays["episodes"]) != 0
    arrays = false_rows.without_false_rows(arrays, bounds, as_stated)
    if not as_stated:
        going = np.where(arrays["terminals"], np.median(arrays["rewards"]), arrays["rewards"])
        doubts.check_strays("rewards", found.keys["rewards"], going[:, None])  # An ending pays any.
        if isinstance(source, Mapping) and "next_observations" not in arrays:
            doubts.check_unread(arrays, source, found.unread)
        doubts.check_moves(arrays, tells_order and endings.is_cut_evenly(doubts.ends_of(arrays)))
        if "masks" not in arrays:
            endings.check_reasons(arrays, found.keys, time_limit)
    ends = arrays["terminals"] | arrays.get("timeouts", False) | endings.jumps(arrays)
    ends[-1] = True
    if "masks" not in arrays:
        states, rows = (
            arrays["observations"],
            np.flatnonzero(arrays["terminals"] & ~arrays["timeouts"]),
        )
        following = arrays.get("next_observations", states)[rows]
        ends[endings.recorded_on(states, ends, rows, following)] = False
    if episodes:
        ends = ends[: np.flatnonzero(ends)[:episodes][-1] + 1]
        arrays = {key: array[: len(ends)] for key, array in arrays.items()}

    layout: dict[str, Any] = {"keys": found.shapes} if found.shapes else {}
    if found.origin is not None and found.origin.any():
        layout["origin"] = found.origin.tolist()
    flat = Flat(arrays, layout=layout)
    flat.report = describe(found, arrays, ends)
    return flat


def describe(found: Columns, arrays: dict[str, np.ndarray], ends: np.ndarray) -> list[str]:
    keys = dict(found.keys)
    if found.shapes:
        keys["observations"] += f" ({listed(found.shapes)})"
    terminals = ~arrays["masks"] if "masks" in arrays else arrays["terminals"]
    moves = np.ones_like(ends) if "next_observations" in arrays else ~ends | terminals
    if "masks" in arrays:
        moves &= arrays["masks"] | (arrays["rewards"] != 0)
    counts = f"{ends.sum():,} episodes, {moves.sum():,} transitions, "
    counts += f"{terminals.sum():,} terminals, {(ends & ~terminals).sum():,} timeouts"
    roles = ", ".join(f"{role} = {key}" for role, key in keys.items())
    return [f"read    {roles}", f"unread  {listed(found.unread) or 'none'}", f"found   {counts}"]


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Report a fault in reading with the file's name."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except BlockingIOError as error:
        raise InputError(f"{path} is locked: another program has it open for writing") from error
    except MemoryError as error:
        raise InputError(f"{path} is too large for this machine's memory: {error}") from error
    except ImportError as error:
        raise InputError(f"reading {path} needs a package: {error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
        if re.search("plugin|not registered", str(error)):
            raise InputError(f"{path} has a compression filter: pip install hdf5plugin") from error
        raise InputError(f"{path} is damaged or incomplete: {error}") from error
    except (ValueError, KeyError, NotImplementedError) as error:
        raise InputError(f"{path} cannot be read: {error!r:.300}") from error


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
    with path.open("rb") as raw:
        start = raw.read(24)
    is_pointer = start == b"version https://git-lfs."
    require(not is_pointer, "it is a Git LFS pointer, and not the data: run `git lfs pull`")
    is_hdf5 = start.startswith(b"\x89HDF") or find_spec("h5py") and optional("h5py").is_hdf5(path)
    is_npz = path.suffix == ".npz" or zipfile.is_zipfile(path) and path.suffix not in TORCH_SUFFIXES
    if is_npz and not is_hdf5:
        with path.open("rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as file:
            yield Nested(file, file.files)
        return
    is_supported = is_hdf5 or path.suffix.lower() in (".h5", ".hdf", ".hdf5")
    require(is_supported, f"this kind of file is not supported. Give {SUPPORTED}")
    if find_spec("hdf5plugin"):
        optional("hdf5plugin")  # Importing it registers Blosc and other filters.
    with optional("h5py").File(path, "r") as file:  # By its path, so that links can be followed.
        yield file


def read_file(
    path: Path, time_limit: int | None = None, episodes: int | None = None, as_stated: bool = False
) -> Flat:
    with naming(path), opened(path) as source:
        return flat_arrays(source, time_limit, episodes, as_stated)
