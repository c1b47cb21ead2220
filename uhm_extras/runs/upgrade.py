"""Everything that knows of formats 1 and 2: their checkpoints and settings in today's form."""

import contextlib
import json
import re
from pathlib import Path

import torch

import uhm
from uhm import FORMAT_VERSION, Row
from uhm_extras.agents import agent_class
from uhm_extras.agents.extended import Extended
from uhm_extras.data.units import make_units
from uhm_extras.settings import DEFAULTS, all_settings

# What an older run did, for each setting that it may have been stored without.
UNSTATED = DEFAULTS | {"flip_fraction": 0.0, "critics": 2, "optimizer": "adam"}
GONE = "observation_dim", "action_dim", "parts", "precision"
METRICS = "critic_loss actor_loss model_loss reward_loss q_mean q_min q_max lambda k_max"
METRICS += " terminal_rate"


def upgrade_settings(stored: Row, version: int) -> Row:
    """From a checkpoint's `args`, or a config.json, whose other entries are kept."""
    if version == FORMAT_VERSION:
        return stored
    settings: Row = UNSTATED | stored | {"began_in": version}
    for name in "hide_joints", "landmarks", "round_binary":
        settings[name] = bool(settings[name])
    for name in "eval_workers", "checkpoint_every", "reward":
        settings[name] = settings[name] or getattr(all_settings({}), name)
    if not settings.get("anchor_futures"):  # The aid is gone. A run that had it keeps the record.
        settings.pop("anchor_futures", None)
    if version == 1 and settings["eval_every"] == -(-settings["total_steps"] // 10):
        settings["eval_every"] = None
    return {name: value for name, value in settings.items() if name not in GONE}


def upgrade(saved: Row, path: Path) -> Row:
    """`path` is the checkpoint's, or its folder's."""
    version = saved["format_version"]
    if version == FORMAT_VERSION:
        return saved
    if version == 1:
        saved = from_first(saved)
    args = upgrade_settings(saved["args"], version)
    settings = all_settings(args | {"device": "cpu"})
    layout = saved["units"].get("layout", {})
    units = make_units(
        **{x: value for x, value in saved["units"].items() if x != "layout"} | layout
    )
    is_ours = bool({"Agent", "Extended"} & set(saved["parts"]))  # and no subclass of a user's
    kind = agent_class(settings, units, is_ours and len(saved["parts"]) > 1)
    names = [kind.__name__ if name in ("Agent", "Extended") else name for name in saved["parts"]]
    new: Row = {"format_version": FORMAT_VERSION, "args": args, "parts": sorted(names)}
    new |= {"units": vars(units), "weights": upgrade_weights(saved["weights"], kind)}
    if "run" not in saved:
        return new

    run = saved["run"]
    fingerprint = run["identity"]["data fingerprint"]
    config: Row = {"data": {"fingerprint": fingerprint}}
    with contextlib.suppress(OSError, ValueError):  # Only it held the hardware and the versions.
        config = json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes())
    config = {name: value for name, value in config.items() if name not in GONE}
    config |= args | {"parts": new["parts"], "format_version": FORMAT_VERSION}
    config["code"] = {"version": f"format {version}", "hash": run["code"] or "unknown"}
    config["wandb_id"] = run.get("id")
    new["identity"] = settings.deciding() | {"on a GPU": args["device"] != "cpu"}
    new["identity"] |= {"parts": new["parts"], "data fingerprint": fingerprint}
    speeds = [row["updates_per_second"] for row in run["log"] if row.get("updates_per_second")]
    lap = run["summed"] / speeds[-1] if speeds else 0.0  # They kept no time since the last row.
    new["run"] = [config, run["log"], run["sums"], run["summed"], run["seconds"], lap]
    new["pending"] = [  # rows of format 1 that waited for an evaluation, with its weights
        x | {"weights": upgrade_weights(x["weights"], kind)} if x["episodes"] else x
        for x in run.get("pending", [])
    ]
    return new | {"optimizer": {"state": saved["optimizer"]["state"]}, "rng": saved["rng"]}


def upgrade_weights(weights: Row, kind: type[uhm.Agent]) -> Row:
    """Features were once part of the first layer, and every agent kept the ranges `seen`."""
    new = {}
    for name, tensor in weights.items():
        name = re.sub(r"layers\.0\.0\.0\.", "features.", name)
        new[re.sub(r"layers\.0\.0\.1\.", "layers.0.0.", name)] = tensor
    gone = ["rounded"] if issubclass(kind, Extended) else ["rounded", "seen"]
    return {name: tensor for name, tensor in new.items() if name not in gone}


def from_first(saved: Row) -> Row:
    """Format 1 as format 2."""
    args = saved["args"]
    algo = {"uhm": "Agent"}.get(args["algo"], args["algo"].upper())
    new = saved | {"parts": [algo, *args.get("parts", "").split()]}
    new["units"] = {"reward_size": 1.0} | saved["units"]  # The scale was the mean |r|.
    new["weights"] = from_first_weights(saved["weights"], args)
    if "run" not in saved:
        return new

    run = {"summed": 0, "seconds": 0.0, "pending": []} | saved["run"]
    has_model = args["algo"] not in ("td", "dtd")
    names = [name for name in METRICS.split() if has_model or name[:5] not in ("model", "rewar")]
    run["sums"] = dict(zip(names, run["sums"], strict=True)) if run["summed"] else {}
    run |= {"identity": {"data fingerprint": run["data"]["fingerprint"]}, "code": None}
    for waiting in run["pending"]:
        if waiting["episodes"]:
            waiting["weights"] = from_first_weights(waiting["weights"], args)
    return new | {"run": run}


def from_first_weights(weights: Row, args: Row) -> Row:
    new = dict(weights)
    observations = new.pop("observation_range", torch.zeros(2, len(weights["rounded"]) - 1))
    rewards = new.pop("reward_range", torch.zeros(2))
    new["seen"] = torch.column_stack([observations, rewards, rewards])
    if args["flow_output"] == "velocity":
        return {name: x for name, x in new.items() if not name.endswith("flow.stride")}
    return new
