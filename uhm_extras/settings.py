"""The settings that uhm.py lacks, the defaults for a user's own data, and the chunked preset."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, cast

import uhm
from uhm import Row, require

GIVEN = "a function"  # the `policy` setting, where no file is named


@dataclass(kw_only=True)
class Extensions:
    """What needs an agent of the extras."""

    algo: Literal["uhm", "td", "dtd", "mbtd", "ghm"] = "uhm"  # UHM, or a baseline of the paper
    chunk: int = 1  # past the paper: the actor plans this many actions at once
    heads: int = 1  # past the paper: the actor proposes this many, and Q chooses
    hide_joints: bool | None = False  # past the paper: ignore the joints of OGBench's arm
    landmarks: bool | None = False  # past the paper: see OGBench's objects from the gripper
    alpha_unit: Literal["return", "effect"] = "return"  # a typical return, or an action's effect
    waves: bool = False  # with up to 4 observations, actor and critic also see random sines of them
    clip_futures: bool = False  # keep generated states and their rewards in the data's range
    clip_values: bool = False  # keep their values within the returns that the rewards allow
    cliffs: bool = False  # a future ends past a side of the data beyond which only endings lie
    walkers: int = 0  # the critic also learns on so many states of the policy's imagined path
    caution: bool = False  # for the agent's own actor, a future far from the data is worth less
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
class AllSettings(Services, Data, Extensions, uhm.Settings):
    """Every flag. A set and a preset choose the defaults; these are puzzle-3x3-play's."""

    preset: Literal["cpu", "paper", "chunked"] = "cpu"  # With --env-id, it sets the other defaults.
    # what the flow predicts, and how
    flow_output: Literal["velocity", "offset", "sines", "chances", "guided"] = "velocity"
    began_in: int | None = field(default=None, init=False)  # the format of an older run
    inputs: dict | None = field(default=None, init=False)  # hashes of a parent, policy and parts

    @property
    def is_extended(self) -> bool:
        """Do these settings ask for more than uhm.Agent has?"""
        has_extension = not vars(Extensions()).items() <= vars(self).items()
        is_rounded_velocity = self.rounds and self.flow_output == "velocity"
        return has_extension or is_rounded_velocity or self.flow_output in ("chances", "guided")

    @property
    def rounds(self) -> bool:
        """Before format 3, the paper's flow rounded switches too."""
        return self.round_binary and (self.began_in in (1, 2) or self.flow_output != "velocity")

    def deciding(self) -> Row:
        """No path, and no flag at its default: that makes the run that uhm.py makes without it."""
        values = super().deciding() | {"policy": self.policy and GIVEN}
        unused = FREE | {name for name in DEFAULTS if values.get(name) == DEFAULTS[name]}
        return {name: value for name, value in values.items() if name not in unused}


DEFAULTS = vars(Extensions()) | vars(Data()) | vars(Services()) | {"began_in": None, "inputs": None}
FREE = {"track", "eval_workers"}
FREE |= {"dataset", "data_source", "as_stated", "init_from"}  # Hashes of their content cover these.
PLAIN = uhm.Settings()  # type: ignore[call-arg]  # mypy takes the data's sizes for arguments.
FREE |= vars(PLAIN).keys() - PLAIN.deciding().keys()

# What the cpu preset changes for data that is not OGBench's. docs/method.md has the reasons.
OWN_DATA: Row = {"flow_output": "guided", "flow_steps": 4, "goal_fraction": 0.0, "waves": True}
OWN_DATA |= {"clip_futures": True, "clip_values": True, "alpha_unit": "effect", "alpha": 0.5}
OWN_DATA |= {"cliffs": True, "walkers": 64, "caution": True}
OWN_DATA |= {"beta": 0.0, "ema_rate": 0.1, "critics": 1}
OWN_DATA |= {"optimizer": "soap", "learning_rate": 6e-3, "width": 96, "total_steps": 15_000}

# --preset chunked is the cpu preset with these changes. Each row that fits the name applies.
ARM = {"hide_joints": True, "goal_fraction": 0.02}
CHUNKED_PRESET: list[tuple[str, Row]] = [
    ("", {"chunk": 5, "heads": 4, "learning_rate": 3e-3, "policy_noise": 0.0}),
    ("", {"goal_fraction": 0.0, "flip_fraction": 0.0}),
    ("scene", {"optimizer": "adam", "width": 160, "reward_width": 32, "critics": 2}),
    ("scene", {"lambda_final": 0.8, "ema_rate": 0.05, "reward": "sparse", "action_noise": None}),
    ("scene", ARM | {"alpha": 0.2, "gamma": 0.996, "total_steps": 20_000}),
    ("cube", ARM | {"landmarks": True, "alpha": 0.15, "gamma": 0.995, "total_steps": 12_000}),
    ("cube-single", {"alpha": 0.12, "gamma": 0.99, "lambda_final": 0.8}),
    ("cube-single", {"optimizer": "adam", "width": 160, "critics": 2}),
    # A small model gets most boards wrong, so a puzzle backs up one chunk, as --algo td does.
    ("puzzle", {"heads": 8, "lambda_final": 0.0, "goal_fraction": 0.02}),
    ("puzzle", {"alpha": 0.7, "gamma": 0.995, "total_steps": 100_000}),
    ("puzzle-3x3", ARM | {"landmarks": True, "alpha": 0.9, "gamma": 0.997, "total_steps": 9_000}),
]


def all_settings(args: uhm.Settings | Row) -> AllSettings:
    """A checked copy that has every setting. Attributes of a user's own are kept."""
    settings = AllSettings()  # type: ignore[call-arg]
    vars(settings).update(args if isinstance(args, dict) else vars(args))
    settings = cast(AllSettings, uhm.resolve(settings))
    for name in "chunk", "heads", "time_limit":
        value = getattr(settings, name)
        require(value is None or value >= 1, f"{name} must be at least 1")
    for name in "holdout_episodes", "eval_workers", "walkers":
        require(getattr(settings, name) >= 0, f"{name} must be at least 0")
    return settings


def defaults(env_id: str | None, given: Row) -> Row:
    """uhm.defaults, for any data and preset."""
    values = uhm.defaults(env_id, given)
    name = values["env_id"] if "task" in values else ""
    if not name:
        is_paper = given.get("preset") == "paper"
        values |= {"alpha": 0.03} if is_paper else uhm.SMALL | OWN_DATA
    for start, changes in CHUNKED_PRESET:
        if given.get("preset") == "chunked" and name.startswith(start):
            values |= changes
    return values


def check_source(settings: AllSettings, has_data: bool) -> None:
    """Without data of the user's own, the name must be one of OGBench's."""
    name = settings.env_id or ""
    require(name or has_data, "give --env-id (for example puzzle-3x3-play) or --dataset")
    check_kind(name)
    if has_data:
        usual = defaults(name, {"preset": settings.preset}).get("reward", AllSettings.reward)
        require(not settings.shards, "a -100m name reads OGBench's shards, and not your data")
        require(settings.reward == usual, "--reward relabels OGBench's data, and not yours")
    else:
        check_name(name, likeness=0)
    require(settings.task is None or name in uhm.ENVIRONMENTS, "--task needs an OGBench --env-id")


def check_kind(name: str) -> None:
    require(not name.startswith("visual-"), f"{name} has image observations, not state vectors")
    require(not name.startswith("powderworld-"), f"{name} has discrete actions, not continuous")


def check_name(name: str, likeness: float) -> None:
    """Refuse a name that is this much like a set's, and is none."""
    stem = name.split("-singletask")[0].removesuffix("-v0")
    nearest = uhm.nearest_sets(stem, likeness)
    problem = f"{name} is not an OGBench dataset; the nearest are {nearest}"
    advice = "" if likeness else ". Other environments need --dataset"
    require(name in uhm.ENVIRONMENTS or not nearest, problem + advice)
