"""Everything that knows of format 1: its checkpoints as format 2, and how its runs continue."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import uhm
from uhm import FORMAT_VERSION, Row, Run, Units, require
from uhm_extras.agents import agent_class
from uhm_extras.settings import DEFAULTS, FREE, AllSettings, Args, completed, deciding

# What a format 1 run did, for each setting that it may have been stored without.
UNSTATED = DEFAULTS | {"clip_futures": False, "clip_values": False, "flip_fraction": 0.0}
UNSTATED |= {"critics": 2, "alpha_unit": "return", "waves": False}
METRICS = "critic_loss actor_loss model_loss reward_loss q_mean q_min q_max lambda k_max"
METRICS += " terminal_rate"


def upgrade_settings(stored: Row) -> Row:
    settings = UNSTATED | stored
    settings["hide_joints"] = bool(settings["hide_joints"])
    settings["eval_workers"] = settings["eval_workers"] or 0
    if settings["eval_every"] == -(-settings["total_steps"] // 10):
        settings["eval_every"] = None
    derived = "observation_dim", "action_dim", "parts"
    return {name: value for name, value in settings.items() if name not in derived}


def upgrade(saved: Row) -> Row:
    version = saved["format_version"]
    require(version == 1, f"the checkpoint has format {version}, so it needs a newer uhm")
    args, units = upgrade_settings(saved["args"]), saved["units"]
    units = {"layout": {}, "reward_size": 1.0} | units  # The scale was the mean |r|.
    settings = completed(args | {"device": "cpu"})
    kind = agent_class(settings, Units(**units))
    parts = sorted([kind.__name__, *saved["args"].get("parts", "").split()])
    new = {"format_version": FORMAT_VERSION, "args": args, "parts": parts, "units": units}
    new["weights"] = upgrade_weights(saved["weights"], args)
    if "run" not in saved:
        return new

    run = saved["run"]
    identity = deciding(settings) | {"parts": parts, "device": args["device"].split(":")[0]}
    identity["data fingerprint"] = run["data"]["fingerprint"]
    has_model = args["algo"] not in ("td", "dtd")
    names = [name for name in METRICS.split() if has_model or name[:5] not in ("model", "rewar")]
    sums = dict(zip(names, run["sums"], strict=True)) if run.get("summed") else {}
    state = {"began_in": 1, "identity": identity, "code": None, "log": run["log"], "sums": sums}
    state |= {"summed": run.get("summed", 0), "seconds": run.get("seconds", 0.0)}
    state |= {key: run[key] for key in ("id", "pending") if key in run}
    for waiting in state.get("pending", []):
        if waiting["episodes"]:
            waiting["weights"] = upgrade_weights(waiting["weights"], args)
    optimizer = {"state": saved["optimizer"]["state"]}
    return new | {"run": state, "optimizer": optimizer, "rng": saved["rng"]}


def upgrade_weights(weights: Row, args: Row) -> Row:
    new = dict(weights)
    observations = new.pop("observation_range", torch.zeros(2, len(weights["rounded"]) - 1))
    rewards = new.pop("reward_range", torch.zeros(2))
    new["seen"] = torch.column_stack([observations, rewards, rewards])
    if args["flow_output"] == "velocity":
        return {name: x for name, x in new.items() if not name.endswith("flow.stride")}
    return new


def older_run(folder: str | Path | None) -> Row | None:
    """The checkpoint in a folder, if its run began in format 1."""
    if not folder or not Path(folder, "checkpoint.pt").expanduser().exists():
        return None
    saved = uhm.read_checkpoint(folder)
    return saved if "began_in" in saved.get("run", {}) else None


def settings_to_continue(args: uhm.Settings, saved: Row) -> AllSettings:
    """The stored settings stand in for today's defaults. The run refuses any other change."""
    return completed(with_stored_defaults(vars(completed(args)), saved["args"]))


def with_stored_defaults(asked: Row, stored: Row) -> Row:
    defaults = vars(Args(asked["env_id"], preset=asked["preset"], device="cpu"))
    defaults["preset"] = "cpu"
    own = {*FREE, *uhm.FREE_SETTINGS.split(), "env_id", "task", "seed", "algo", "device"}
    unset = {name for name in defaults.keys() - own if asked[name] == defaults[name]}
    return asked | {name: stored[name] for name in unset}


def log_pending_rows(run: Run, env: Any, on_row: Callable[[Row], None]) -> None:
    """Format 1 kept rows that waited for their evaluation, with the weights to evaluate."""
    for waiting in run.state.pop("pending", []):
        row = waiting["row"]
        if waiting["episodes"]:
            agent = copy.deepcopy(run.agent).cpu()
            agent.load_state_dict(waiting["weights"])
            row |= uhm.evaluate(agent, env, waiting["episodes"])
        on_row(row)
        run.state["log"].append(row)
