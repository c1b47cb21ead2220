"""A run's inputs besides its rows, each identified by its content and never by its path."""

import inspect
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

from uhm import Row
from uhm_extras.data.linking import Episodes
from uhm_extras.data.units import layout_of
from uhm_extras.runs import stored
from uhm_extras.settings import GIVEN, AllSettings, all_settings


def identified(settings: AllSettings, **parts: type) -> AllSettings:
    """The settings as a run stores them. Resuming, sweeps and tables all compare these."""
    inputs = {name: source_hash(part) for name, part in parts.items()}
    if settings.init_from:
        inputs["parent"] = file_hash(settings.init_from)
    if settings.policy not in (None, GIVEN):
        inputs["policy"] = file_hash(str(settings.policy))
    values: Row = vars(settings) | {"inputs": inputs or None}
    if settings.policy:  # The model and the critic must follow it alone. Any code may be in it.
        values |= {"beta": 0.0, "policy_noise": 0.0, "compile": False}
    return all_settings(values)


def with_marks(settings: AllSettings, dataset: Episodes) -> AllSettings:
    """With what the data says besides its rows, which have their own fingerprint."""
    marks = {}
    if dataset.marked_starts is not None:
        marks["first states"] = digest([dataset.marked_starts.numpy().tobytes()])
    if origin := layout_of(dataset.units).origin:
        marks["origin"] = digest([repr(origin).encode()])
    return all_settings(vars(settings) | {"inputs": (settings.inputs or {}) | marks or None})


def of_older_run(stored: Row | None, asked: Row | None) -> Row | None:
    """Of an earlier release's hashes, only a parent's can be compared with today's."""
    parent = {name: x for name, x in (stored or {}).items() if name == "parent"}
    return (asked or {}) | parent or None


def digest(pieces: Iterable[bytes]) -> str:
    return sha256(b"".join(pieces)).hexdigest()[:16]


def file_hash(path: str | Path) -> str:
    """An agent is its weights, whether a run's folder or a file holds them."""
    path = Path(path).expanduser()
    if path.suffix not in (".onnx", ".pt2"):
        return digest(tensor.numpy().tobytes() for tensor in stored.read(path)["weights"].values())
    if not path.is_file():
        return "missing"  # Loading it says so.
    graph = path.read_bytes()  # It names any file that holds its weights.
    beside = [file for file in sorted(path.parent.iterdir()) if file.suffix and file.is_file()]
    return digest([graph, *(file.read_bytes() for file in beside if file.name.encode() in graph)])


def source_hash(kind: type) -> str:
    """Another hash proves an edit. The same one proves nothing: a class can depend on anything."""
    try:
        return digest([inspect.getsource(kind).encode()])
    except (OSError, TypeError):  # A notebook's class has no source.
        return "unknown"
