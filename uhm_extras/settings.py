"""The settings that uhm.py lacks, and the chunked preset."""

import difflib
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import uhm
from uhm import Row, plain, require, resolve


@dataclass(kw_only=True)
class Extensions:
    algo: Literal["uhm", "td", "dtd", "mbtd", "ghm"] = "uhm"  # UHM, or a baseline of the paper
    chunk: int = 1  # past the paper: the actor plans this many actions at once
    heads: int = 1  # past the paper: the actor proposes this many, and Q chooses
    hide_joints: bool | None = False  # past the paper: ignore the joints of OGBench's arm
    landmarks: bool | None = False  # past the paper: see OGBench's objects from the gripper
    anchor_futures: bool = (
        False  # for 2 or 3 observations: value a future at the nearest real state
    )
    policy: str | Path | None = None  # value this saved agent or .onnx file, and learn no actor


@dataclass(kw_only=True)
class Data:
    dataset: str | Path | None = None  # your own data, in place of OGBench's
    data_source: Literal["auto", "official", "regenerated"] = "auto"  # auto prefers official
    time_limit: int | None = None  # steps in an episode (None: the environment's own limit)
    holdout_episodes: int = 0  # keep these out of training, and log the errors on them
    as_stated: bool = False  # your data is right as it is: infer nothing, and doubt nothing
    shards: bool = False  # read OGBench's large set, as the name NAME-100m-v0 also asks
    init_from: str | Path | None = None  # start from this run's weights, units and settings


@dataclass(kw_only=True)
class Services:
    track: bool = False  # also log to Weights & Biases
    eval_workers: int = 0  # processes that share an evaluation's episodes


@dataclass(kw_only=True)
class AllSettings(uhm.Settings, Extensions, Data, Services):
    """uhm.Settings, with the flags of the extras."""


DEFAULTS = vars(Extensions()) | vars(Data()) | vars(Services())
FREE = {"track", "eval_workers"}
FREE |= {"dataset", "data_source", "as_stated"}  # The data's fingerprint covers these.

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

# OGBench's default task and the paper's λ_f. α and γ are ReBRAC's, or the nearest set's.
COLUMNS = ("task", "lambda_final", "gamma", "alpha", "reward")
OTHER_SETS = {
    "pointmaze": (1, 0.8, 0.995, 0.004, "sparse"),
    "antmaze-giant": (1, 0.8, 0.995, 0.003, "sparse"),
    "antmaze": (1, 0.8, 0.99, 0.003, "sparse"),
    "humanoidmaze-giant": (1, 0.9, 0.995, 0.01, "sparse"),
    "humanoidmaze": (1, 0.8, 0.995, 0.01, "sparse"),
    "antsoccer": (4, 0.8, 0.995, 0.01, "sparse"),
    "scene": (2, 0.8, 0.99, 0.1, "sparse"),
    "cube-double": (2, 0.8, 0.99, 0.1, "dense"),
    "cube": (2, 0.9, 0.99, 0.1, "dense"),
    "puzzle-4x4": (4, 0.8, 0.99, 0.3, "dense"),
    "puzzle": (2, 0.9, 0.99, 0.3, "dense"),
}
CPU_PRESET: list[tuple[str, Row]] = [  # as uhm.CPU_PRESET
    ("pointmaze", {"waves": True, "anchor_futures": True, "activation": "relu", "width": 64}),
    ("pointmaze", {"total_steps": 6000, "learning_rate": 2e-3, "lambda_final": 0.9}),
    ("pointmaze", {"gamma": 0.997, "critics": 1}),
    ("antmaze", {"total_steps": 30_000, "learning_rate": 3e-3, "activation": "relu"}),
    ("antmaze", {"gamma": 0.995, "alpha": 0.015}),
]

# --preset chunked is the cpu preset with these changes. Each row that fits the name applies.
ARM = {"hide_joints": True, "goal_fraction": 0.02}
CHUNKED_PRESET: list[tuple[str, Row]] = [
    ("", {"chunk": 5, "heads": 4, "learning_rate": 3e-3, "policy_noise": 0.0}),
    ("", {"goal_fraction": 0.0, "flip_fraction": 0.0}),
    ("scene", ARM | {"alpha": 0.2, "gamma": 0.996, "total_steps": 20_000}),
    ("cube", ARM | {"landmarks": True, "alpha": 0.15, "gamma": 0.995, "total_steps": 12_000}),
    ("cube-single", {"alpha": 0.12, "gamma": 0.99}),
    # A small model gets most boards wrong, so a puzzle backs up one chunk, as --algo td does.
    ("puzzle", {"heads": 8, "lambda_final": 0.0, "goal_fraction": 0.02}),
    ("puzzle", {"alpha": 0.7, "gamma": 0.995, "total_steps": 100_000}),
    ("puzzle-3x3", ARM | {"landmarks": True, "alpha": 0.9, "gamma": 0.997, "total_steps": 9_000}),
]


def Args(env_id: str | None = None, **given: Any) -> AllSettings:
    """As uhm.Args, for any setting."""
    for name in given.keys() - AllSettings.__dataclass_fields__.keys():
        nearest = difflib.get_close_matches(name, AllSettings.__dataclass_fields__, 1, 0)
        raise uhm.InputError(f"there is no setting {name}; the nearest is {nearest[0]}")
    if env_id and "-100m" in env_id:
        name = env_id.replace("-100m", "")
        require(uhm.Args(name, device="cpu").task, f"{env_id} is not one of OGBench's large sets")
        env_id, given = name, given | {"shards": True}
    is_chunked = given.get("preset") == "chunked"
    own = {name: value for name, value in given.items() if name not in DEFAULTS}
    values = vars(uhm.Args(env_id, **own | ({"preset": "cpu"} if is_chunked else {})))
    for start, changes in CHUNKED_PRESET:
        if is_chunked and re.match(start, values["env_id"] if values["task"] else ""):
            values |= changes
    return completed(AllSettings(**values | given))


def other_set(values: Row, given: Row) -> AllSettings:
    """The settings for an OGBench set that uhm.py has no row for, from the preset's `values`."""
    check_name(name := values["env_id"])
    row = next(row for start, row in OTHER_SETS.items() if name.startswith(start))
    values = values | dict(zip(COLUMNS, row, strict=True))
    for start, changes in CPU_PRESET:
        if given.get("preset") != "paper" and name.startswith(start):
            values |= changes
    return completed(values | given)


def completed(args: uhm.Settings | Row) -> AllSettings:
    """A checked copy that has every setting. Attributes of a user's own are kept."""
    values = args if isinstance(args, dict) else vars(args)
    settings = AllSettings()
    for name, value in values.items():
        setattr(settings, name, value)
    resolve(settings)
    return settings


def not_deciding(settings: AllSettings) -> str:
    """For uhm.Run. A flag at its default makes the same run as uhm.py does without the flag."""
    unused = {name for name, default in DEFAULTS.items() if getattr(settings, name) == default}
    return " ".join(FREE | unused)


def deciding(settings: AllSettings) -> Row:
    free = f"{not_deciding(settings)} {uhm.FREE_SETTINGS}".split()
    return {name: value for name, value in plain(vars(settings)).items() if name not in free}


def check_source(settings: AllSettings, has_data: bool) -> None:
    """Without data of the user's own, the name must be one of OGBench's."""
    name = settings.env_id or ""
    require(name or has_data, "give --env-id (for example puzzle-3x3-play) or --dataset")
    require(not name.startswith("visual-"), f"{name} has image observations, not state vectors")
    require(not name.startswith("powderworld-"), f"{name} has discrete actions, not continuous")
    if has_data:
        usual = uhm.Args(settings.env_id, device="cpu").reward
        require(not settings.shards, "a -100m name reads OGBench's shards, and not your data")
        require(settings.reward == usual, "--reward relabels OGBench's data, and not yours")
    else:
        check_name(name)
    require(settings.task is None or name in OGBENCH, "--task needs an OGBench --env-id")


def check_name(name: str) -> None:
    nearest = difflib.get_close_matches(name.split("-singletask")[0], OGBENCH, cutoff=0)
    problem = f"{name} is not an OGBench dataset; the nearest are {', '.join(nearest)}"
    require(name in OGBENCH, f"{problem}. Other environments need --dataset")
