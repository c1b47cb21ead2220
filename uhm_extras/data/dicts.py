"""Observations that are dicts: joined into one vector, in an order that the agent keeps."""

import math
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from uhm import require

Shapes = dict[str, list[int]]  # for each key that is used, in order, the shape of one value


def listed(names: Iterable[object]) -> str:
    """For a message, which a file of ten thousand keys must not flood."""
    return textwrap.shorten(", ".join(map(str, names)), 300, placeholder=" ...")


def leaves(entry: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A nested dict as a flat one, with keys such as "robot/position"."""
    flat: dict[str, Any] = {}
    for key in entry:
        value = entry[key]
        if isinstance(value, Mapping):
            flat |= leaves(value, f"{prefix}{key}/")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def without_tuples(value: Any) -> Any:
    """The observation of a Tuple space, as a dict by position."""
    if isinstance(value, tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        return {str(key): without_tuples(part) for key, part in value.items()}
    return value


def is_vector(rows: Any) -> bool:
    """Are these rows of numbers, and not of images or text? A small matrix counts as a vector."""
    shape = np.shape(rows)
    is_numeric = bool(shape) and np.asarray(rows[:1]).dtype.kind in "biuf"
    return is_numeric and (len(shape) < 3 or len(shape) == 3 and min(shape[1:]) < 16)


def shapes_of(entry: Mapping[str, Any]) -> tuple[Shapes, list[str]]:
    """The keys to use, in alphabetical order, and those to leave out."""
    flat = leaves(entry)
    used = sorted(key for key in flat if is_vector(flat[key]))
    require(used, f"the observations hold no vector, only images or text: {listed(flat)}")
    return {key: list(np.shape(flat[key])[1:]) or [1] for key in used}, sorted(flat.keys() - used)


def joined(observations: Any, shapes: Shapes) -> Any:
    """One dict as a vector; a dict of rows, or a list of dicts, as rows. Arrays stay as given."""
    if any(name.isdigit() for key in shapes for name in key.split("/")):
        observations = without_tuples(observations)
    if isinstance(observations, list | tuple) and isinstance(observations[0], Mapping):
        return np.stack([joined(observation, shapes) for observation in observations])
    if not isinstance(observations, Mapping):
        return observations
    flat, columns, is_single = leaves(observations), [], True
    for key, shape in shapes.items():
        require(key in flat, f"the observation has no '{key}'; it needs {listed(shapes)}")
        value, size = np.asarray(flat[key]), math.prod(shape)
        is_one = value.size == size and value.ndim <= len(shape)
        fits = is_one or value.ndim > 0 and value.size == len(value) * size
        require(fits, f"'{key}' has shape {value.shape}, and one observation has {tuple(shape)}")
        columns.append(value.reshape(-1, size))
        is_single &= is_one
    lengths = {key: len(column) for key, column in zip(shapes, columns, strict=True)}
    require(len(set(lengths.values())) == 1, f"the observation's keys differ in length: {lengths}")
    rows = np.concatenate(columns, axis=1)
    return rows[0] if is_single else rows
