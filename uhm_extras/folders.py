"""Which folder a command's run is in, and with which settings, whichever release began it."""

import contextlib
import copy
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import filelock
import torch

from uhm import Args, InputError, Settings, plain, read_checkpoint, resolve

# These say where and how fast a run goes, so they may change when it is continued.
FREE_SETTINGS = {"run_dir", "dataset", "dataset_dir", "data_source", "device", "precision"}
FREE_SETTINGS |= {"compile", "log_every", "checkpoint_every", "track", "eval_workers"}
FREE_SETTINGS |= {"observation_dim", "action_dim"}  # The data's fingerprint covers these.
# The first release's values of what the cpu preset now sets otherwise, anywhere.
FIRST_CPU_PRESET: dict[str, Any] = {"total_steps": 120_000, "width": 160, "activation": "sine"}
FIRST_CPU_PRESET |= {"flow_steps": 2, "learning_rate": 1e-3}
FIRST_CPU_PRESET |= {"goal_fraction": 0.03, "flip_fraction": 0.4}
FIRST_PUZZLE = {"gamma": 0.999, "alpha": 0.08}  # puzzle-3x3's, which both presets had


def later_settings() -> dict[str, Any]:
    """The fields that came after the first release's last, `track`, with what means "as before"."""
    names = [field.name for field in fields(Args)]
    return {name: getattr(Settings, name) for name in names[names.index("track") + 1 :]}


def identity(args: Args, parts: str = "") -> dict[str, Any]:
    """The settings that tell runs apart.

    A field that came after the first release counts only when it is off its default.
    So adding a field whose default means "as before" moves no run to a new folder.
    """
    values = vars(resolve(args)) | {"parts": parts}
    first = {field.name for field in fields(Args)} - later_settings().keys()
    defaults = {field.name: field.default for field in fields(args) + fields(Settings)}
    changed = {name for name, value in values.items() if value != defaults.get(name)}
    counted = (first | changed) - FREE_SETTINGS
    return plain({name: values[name] for name in counted})


def run_folder(args: Args, fingerprint: str, parts: str = "") -> Path:
    settings = resolve(args)
    if settings.run_dir:
        return Path(settings.run_dir).expanduser()
    run = identity(args, parts) | {"data fingerprint": fingerprint}
    run["device"] = torch.device(settings.device).type
    digest = hashlib.sha256(json.dumps(run, sort_keys=True).encode()).hexdigest()[:8]
    name = re.sub(r"[^\w.-]", "_", settings.env_id or "own-data")
    task = f"-task{settings.task}" if settings.task else ""
    return Path(f"runs/{name}{task}-{settings.algo}-seed{settings.seed}-{digest}")


def first_release_args(args: Args) -> Args:
    """The same command, with the defaults that the first release gave it and this one does not."""
    settings = resolve(args)
    former: dict[str, Any] = {"preset": "cpu" if settings.device == "cpu" else "paper"}
    preset = args.preset or former["preset"]
    if preset == "cpu":
        paper = resolve(Args(args.env_id, preset="paper", device="cpu"))
        former |= {key: getattr(paper, key) for key in ("gamma", "lambda_final", "alpha", "beta")}
        former |= FIRST_CPU_PRESET
    if preset != "chunked" and settings.task and str(settings.env_id).startswith("puzzle-3x3"):
        former |= FIRST_PUZZLE
    unset = [key for key in former if isinstance(getattr(args, key), type(Args.beta) | None)]
    args = copy.copy(args)
    vars(args).update({key: former[key] for key in unset})
    return args


def locate(args: Args, fingerprint: str, parts: str = "") -> Args:
    """The command with its folder filled in. A first-release run keeps the defaults that it had."""
    former = first_release_args(args)
    folder = run_folder(former, fingerprint, parts)
    if resolve(former) != resolve(args) and (folder / "checkpoint.pt").exists():
        run = read_checkpoint(folder).get("run", {})
        was_finished = (folder / "result.json").exists() and "pending" not in run
        # Only that release wrote an identity. What it finished is run again, with today's defaults.
        if "identity" in run and (args.run_dir or not was_finished):
            args = former
    located = copy.copy(args)
    located.run_dir = run_folder(args, fingerprint, parts)
    return located


def changes(stored: dict[str, Any], settings: Settings) -> list[str]:
    """How settings differ from a folder's. A setting that it lacks had the default, "as before"."""
    old, new = vars(Settings()) | stored, plain(vars(settings))
    keys = sorted(old.keys() & new.keys() - FREE_SETTINGS)
    return [f"{key} was {old[key]}, not {new[key]}" for key in keys if old[key] != new[key]]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system holds the lock, so it goes with a killed process."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        problem = f"another process is running in {folder}"
        raise InputError(f"{problem}; wait for it, or use another --run-dir") from error
    with lock:
        yield
