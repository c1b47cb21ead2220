"""Everything that knows of formats 1 to 3: their checkpoints and settings in today's form."""

import contextlib
import copy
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
    if version == 3:
        return stored | {"began_in": stored.get("began_in") or 3}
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
    if saved["format_version"] < 3:
        saved = from_second(from_first(saved) if saved["format_version"] == 1 else saved, path)
    return from_third(saved) if saved["format_version"] == 3 else saved


def from_third(saved: Row) -> Row:
    """Format 3 as format 4. It saved a step before that step's row, which may thus be due."""
    args = upgrade_settings(saved["args"], 3)
    new: Row = saved | {"format_version": FORMAT_VERSION, "args": args}
    if "run" not in saved:
        return new
    config, log, sums, summed, _, row_seconds = new.pop("run")
    since = {"began_in": args["began_in"]}
    config |= since | {"format_version": FORMAT_VERSION, "threads": config.get("threads") or 1}
    new |= {"identity": saved["identity"] | since, "config": config, "code": config["code"]["hash"]}
    new |= {"log": log, "sums": sums, "summed": summed, "row_seconds": row_seconds}
    return new | {"optimizer": saved["optimizer"]["state"]}


def finish_due_rows(run: uhm.Run, saved: Row) -> None:
    """Log the rows that an earlier release's checkpoint left waiting for their evaluations."""
    for waiting in saved.get("pending", []):
        row = waiting["row"]
        if waiting["episodes"] and run.score:
            then = copy.deepcopy(run.agent).cpu()
            then.load_state_dict(waiting["weights"])
            row |= run.score(then, episodes=waiting["episodes"])
        if run.callback:
            run.callback(row)
        run.log.append(row)
    if run.summed and run.row_is_due():
        run.add_row()


def from_second(saved: Row, path: Path) -> Row:
    """Format 2 as format 3."""
    version = saved["format_version"]
    args = upgrade_settings(saved["args"], version)
    settings = all_settings(args | {"device": "cpu"})
    layout = saved["units"].get("layout", {})
    units = make_units(
        **{x: value for x, value in saved["units"].items() if x != "layout"} | layout
    )
    is_ours = bool({"Agent", "Extended"} & set(saved["parts"]))  # and no subclass of a user's
    kind = agent_class(settings, units, is_ours and len(saved["parts"]) > 1)
    names = [kind.__name__ if name in ("Agent", "Extended") else name for name in saved["parts"]]
    new: Row = {"format_version": 3, "args": args, "parts": sorted(names)}
    new |= {"units": vars(units), "weights": upgrade_weights(saved["weights"], kind)}
    if "run" not in saved:
        return new

    run = saved["run"]
    fingerprint = run["identity"]["data fingerprint"]
    config: Row = {"data": {"fingerprint": fingerprint}}
    with contextlib.suppress(OSError, ValueError):  # Only it held the hardware and the versions.
        config = json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes())
    config = {name: value for name, value in config.items() if name not in GONE}
    config |= args | {"parts": new["parts"]}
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
