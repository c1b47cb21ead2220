"""Refuse bad settings before any work is done."""

import difflib
import itertools
import math
from collections.abc import Callable
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin

import torch

from uhm import Args, Settings, require, resolve

FAMILIES = [
    ("pointmaze- antmaze-", "medium- large- giant- teleport-", "navigate stitch"),
    ("antmaze-", "medium- large- teleport-", "explore"),
    ("humanoidmaze-", "medium- large- giant-", "navigate stitch"),
    ("antsoccer-", "arena- medium-", "navigate stitch"),
    ("cube-", "single- double- triple- quadruple-", "play noisy"),
    ("puzzle-", "3x3- 4x4- 4x5- 4x6-", "play noisy"),
    ("scene", "-", "play noisy"),
]
OGBENCH = ["".join(name) for row in FAMILIES for name in itertools.product(*map(str.split, row))]


def check_settings(given: dict[str, Any]) -> None:
    """`given` holds the fields of Args that are not None."""

    def need(names: str, holds: Callable[[Any], bool], rule: str) -> None:
        for name in given.keys() & names.split():
            flag = "--" + name.replace("_", "-")
            require(holds(given[name]), f"{flag} must be {rule}, not {given[name]!r}")

    for field in fields(Args):  # Python callers bypass tyro's checks.
        for kind in (field.type, *get_args(field.type)):
            if kind is int:
                need(field.name, lambda x: isinstance(x, int), "an integer")
            elif kind is float:
                need(field.name, lambda x: isinstance(x, int | float), "a number")
            elif get_origin(kind) is Literal:
                need(field.name, get_args(kind).__contains__, f"one of {get_args(kind)}")
    need("task", lambda x: 1 <= x <= 5, "from 1 to 5")
    need("gamma lambda_final", lambda x: 0 <= x < 1, "at least 0 and below 1")
    need("tail_mass ema_rate", lambda x: 0 < x <= 1, "above 0 and at most 1")
    need("beta goal_fraction flip_fraction", lambda x: 0 <= x <= 1, "from 0 to 1")
    need("schedule_fraction decay_fraction", lambda x: 0 <= x <= 1, "from 0 to 1")
    need("alpha policy_noise learning_rate", lambda x: 0 <= x < math.inf, "finite and at least 0")
    need("seed eval_episodes", lambda x: 0 <= x < 2**63, "finite and at least 0")
    need("holdout_episodes eval_workers", lambda x: x >= 0, "at least 0")
    need("total_steps flow_steps batch_size dataset_episodes", lambda x: x >= 1, "at least 1")
    need("width reward_width depth chunk heads time_limit", lambda x: x >= 1, "at least 1")
    need("eval_every log_every checkpoint_every", lambda x: x >= 1, "at least 1")

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    device = given.get("device", "cpu")
    problem = f"--device {device} is not available; this machine has {', '.join(devices)}"
    require(device in devices, problem)

    name = given.get("env_id", "")
    require(not name.startswith("visual-"), f"{name} has image observations, not state vectors")
    require(not name.startswith("powderworld-"), f"{name} has discrete actions, not continuous")


def check_source(args: Args, has_data: bool) -> None:
    """Without data of the user's own, the name must be one of OGBench's."""
    settings = resolve(args)
    name = settings.env_id
    require(name or has_data, "give --env-id (for example puzzle-3x3-play) or --dataset")
    is_given = args.reward is not None and not isinstance(args, Settings)
    require(
        not (has_data and is_given), "--reward relabels OGBench's data, and cannot change yours"
    )
    if name and not has_data:
        nearest = difflib.get_close_matches(name.split("-singletask")[0], OGBENCH, cutoff=0)
        problem = f"{name} is not an OGBench dataset; the nearest are {', '.join(nearest)}"
        require(name in OGBENCH, f"{problem}. Other environments need --dataset")
    require(settings.task is None or name in OGBENCH, "--task needs an OGBench --env-id")
