"""A run's inputs besides its data, each identified by its content and never by its path."""

import inspect
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

from uhm import Row, require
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


def digest(pieces: Iterable[bytes]) -> str:
    return sha256(b"".join(pieces)).hexdigest()[:16]


def file_hash(path: str | Path) -> str:
    """An agent is its weights, whether a run's folder or a file holds them."""
    path = Path(path).expanduser()
    require(path.suffix != ".pt2", f"loading {path} could run code: give its run, or an .onnx file")
    if path.suffix != ".onnx":
        return digest(tensor.numpy().tobytes() for tensor in stored.read(path)["weights"].values())
    graph = path.read_bytes()  # It names any file that holds its weights.
    beside = [file for file in sorted(path.parent.iterdir()) if file.suffix and file.is_file()]
    return digest([graph, *(file.read_bytes() for file in beside if file.name.encode() in graph)])


def source_hash(kind: type) -> str:
    """Another hash proves an edit. The same one proves nothing: a class can depend on anything."""
    try:
        return digest([inspect.getsource(kind).encode()])
    except (OSError, TypeError):  # A notebook's class has no source.
        return "unknown"
