"""Which folder a command's run is in, and with which settings, whichever release began it."""

import hashlib
import json
import re
from dataclasses import fields, replace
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
