"""Which folder a command's run is in, and with which settings, whichever release began it."""

import copy
import hashlib
import json
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from uhm import FREE_SETTINGS, Args, Settings, plain, read_checkpoint, resolve


def identity(args: Args, parts: str = "") -> dict[str, Any]:
    """The settings that tell runs apart.

    A field after `track`, the last of the first release, counts only when it is off its default.
    So adding a field whose default means "as before" moves no run to a new folder.
    """
    values = vars(resolve(args)) | {"parts": parts}
    names = [field.name for field in fields(Args)]
    defaults = {field.name: field.default for field in fields(args) + fields(Settings)}
    changed = {name for name, value in values.items() if value != defaults.get(name)}
    counted = {*names[: names.index("track")], *changed} - FREE_SETTINGS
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
    former: dict[str, Any] = {}
    if settings.preset == "cpu":
        former = {"goal_fraction": 0.03, "flip_fraction": 0.4}
    args = copy.copy(args)
    vars(args).update({key: value for key, value in former.items() if getattr(args, key) is None})
    return args


def locate(args: Args, fingerprint: str, parts: str = "") -> tuple[Args, Path]:
    """A run that the first release began is finished with the defaults that it had."""
    former = first_release_args(args)
    folder = run_folder(former, fingerprint, parts)
    is_wanted = args.run_dir or not (folder / "result.json").exists()
    if resolve(former) != resolve(args) and is_wanted and (folder / "checkpoint.pt").exists():
        run = read_checkpoint(folder / "checkpoint.pt").get("run", {})
        if "identity" in run:  # Only that release wrote this, and a continued run keeps it.
            return former, folder
    return args, run_folder(args, fingerprint, parts)
