"""A run's inputs besides its data, each identified by its content and never by its path."""

from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path
from types import CodeType

import torch

from uhm import Row, Units
from uhm_extras.agents.given import Policy, as_deployed
from uhm_extras.runs import stored
from uhm_extras.settings import GIVEN, AllSettings, all_settings


def identified(settings: AllSettings, **parts: type) -> AllSettings:
    """The settings as a run stores them. Resuming, sweeps and tables all compare these."""
    inputs = {name: class_hash(part) for name, part in parts.items()}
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
    if path.suffix in (".onnx", ".pt2"):
        return digest(
            [path.read_bytes()] if path.is_file() else []
        )  # Loading it says what is wrong.
    return digest(tensor.numpy().tobytes() for tensor in stored.read(path)["weights"].values())


def function_hash(policy: Policy, units: Units, device: str) -> str:
    """A function is what it does, on a few observations like the data's."""
    noise = torch.randn(8, len(units.stride) - 1, generator=torch.Generator().manual_seed(0))
    observations = units.observation_centre + units.observation_scale * noise
    actions = as_deployed(policy, observations.to(device))
    standard = (torch.as_tensor(actions).cpu() - units.action_centre) / units.action_scale
    return digest([(500 * standard).round().long().numpy().tobytes()])


def class_hash(kind: type) -> str:
    """The code that was loaded, which a file may no longer hold, and the class's constants."""

    def describe(value: object) -> object:
        code = getattr(value, "__code__", value)
        if isinstance(code, CodeType):
            return code.co_code, code.co_names, [describe(x) for x in code.co_consts]
        return value if isinstance(value, int | float | str) else None

    own = [base for base in kind.__mro__ if not base.__module__.startswith(("uhm", "torch"))]
    members = [item for base in own for item in vars(base).items() if item[0] != "__module__"]
    return digest([repr([(name, describe(value)) for name, value in members]).encode()])
