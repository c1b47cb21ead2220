"""Stored agents and runs, of any format."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

import uhm
from uhm import Agent, Row, Units, require
from uhm_extras.agents import agent_class, given
from uhm_extras.data.units import make_units
from uhm_extras.runs.upgrade import upgrade
from uhm_extras.settings import FREE, AllSettings, all_settings


def read(path: str | Path) -> Row:
    """uhm.read_checkpoint, in today's format."""
    return upgrade(uhm.read_checkpoint(path), Path(path).expanduser())


def settings_of(saved: Row, device: Any = "cpu") -> AllSettings:
    """An agent's file names no paths, but a run's does."""
    paths = {name: x for name, x in saved.get("config", {}).items() if name in FREE | {"policy"}}
    return all_settings(saved["args"] | paths | {"device": str(device)})


def older_defaults(folder: str | None) -> Row:
    """If an earlier release began the run in a folder, the defaults that it had."""
    saved = uhm.stored_run(folder)
    if not folder or not saved:
        return {}
    settings = settings_of(upgrade(saved, Path(folder).expanduser()))
    typed = FREE | {"env_id", "task", "seed", "algo", "policy", "inputs"}
    return {x: value for x, value in vars(settings).items() if settings.began_in and x not in typed}


def load(
    path: str | Path,
    device: Any = "cpu",
    agent: type | None = None,
    policy: given.Policy | None = None,
    **parts: type,
) -> Agent:
    saved = read(path)
    settings, units = settings_of(saved, device), make_units(**saved["units"])
    kind = agent or (Agent if "Agent" in saved["parts"] else agent_class(settings, units, True))
    names = uhm.names_of(kind, *parts.values())
    problem = f"it was trained with the classes {saved['parts']}, not {names}"
    require(names == saved["parts"], f"{problem}: pass yours as agent=, actor= or measure=")
    loaded = kind(settings, units, **parts)
    loaded.restore(saved)
    if policy is not None:
        given.follow(loaded, usable_policy(policy, units))
    return loaded


def usable_policy(policy: Any, units: Units) -> Callable[[Tensor], Tensor]:
    """A function, a network, an agent or the path of one, for data in these units."""
    if isinstance(policy, str | Path):
        path = Path(policy).expanduser()
        problem = f"loading {path} could run code: give its run, or an .onnx file"
        require(path.suffix != ".pt2", problem)
        policy = given.exported_policy(path, units) if path.suffix == ".onnx" else load(path)
    if isinstance(policy, Agent):
        policy = given.agents_policy(policy, units)
    return given.checked(policy, units)
