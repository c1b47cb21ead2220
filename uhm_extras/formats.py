"""Read a user's data, and check it."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from uhm import Dataset, InputError, optional, require

VECTORS = ["observations", "actions", "next_observations"]
FLAGS = ["terminals", "terminations", "dones", "timeouts", "truncations", "masks", "valids"]


def read_column(arrays: Mapping[str, Any], key: str, rows: int | None = None) -> np.ndarray:
    require(key in arrays, f"the data has no '{key}'; its keys are {', '.join(map(str, arrays))}")
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(arrays[key], np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"'{key}' does not hold plain numbers: {error}") from error
    shape = array.shape
    require(len(shape) < 3, f"'{key}' has shape {shape}: images are not supported")
    require(shape and all(shape), f"'{key}' is empty, or not an array: its shape is {shape}")
    is_flat = key in VECTORS or array.size == len(array)
    require(is_flat, f"'{key}' must hold one number a row, but its shape is {shape}")
    require(rows in (None, shape[0]), f"'observations' has {rows} rows and '{key}' has {shape[0]}")
    array = array.reshape(len(array), -1)
    finite = np.isfinite(array.min(1)) & np.isfinite(array.max(1))
    require(finite.all(), f"'{key}' has NaN or infinity in row {finite.argmin()}")
    return array if key in VECTORS else array[:, 0]


def flat_arrays(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    flat = {"observations": read_column(arrays, "observations")}
    count, size = flat["observations"].shape
    flat |= {key: read_column(arrays, key, count) for key in ("actions", "rewards")}
    if "next_observations" in arrays:
        flat["next_observations"] = following = read_column(arrays, "next_observations", count)
        require(following.shape[1] == size, f"'next_observations' has size {following.shape[1]}")
    flags = {key: read_column(arrays, key, count) != 0 for key in FLAGS if key in arrays}
    name = next((key for key in FLAGS[:3] if key in flags), "terminals")
    terminals, never = read_column(arrays, name, count) != 0, np.zeros(count, bool)
    timeouts = flags.get("timeouts", never) | flags.get("truncations", never)
    if "masks" in flags or "valids" in flags:
        ends = ~flags["valids"] if "valids" in flags else terminals
        return flat | {"masks": flags.get("masks", ~never), "terminals": ends | timeouts}
    terminals = terminals & ~timeouts if name == "dones" else terminals
    return flat | {"terminals": terminals, "timeouts": timeouts | flags.get("dones", never)}


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Report a fault in reading with the file's name."""
    try:
        yield
    except (InputError, FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} is damaged, or not an .npz or HDF5 file ({error})") from error


def read_file(path: Path) -> Dataset:
    with naming(path), path.open("rb") as file:
        is_npz = zipfile.is_zipfile(file)
        with np.load(path) if is_npz else optional("h5py").File(path) as arrays:
            return Dataset(arrays, origin=f"file {path.name}")
