"""`--init-from`: a new run that starts from a saved agent."""

from hashlib import sha256

import torch

import uhm
from uhm import Agent, InputError, Row, Units, require
from uhm_extras.settings import AllSettings, Args, Extensions, completed

INHERITED = uhm.Method.__dataclass_fields__.keys() | Extensions.__dataclass_fields__.keys()
INHERITED -= {"observation_dim", "action_dim", "total_steps", "device", "policy"}
FIXED = (
    "algo activation flow_output hide_joints chunk"  # Weights would load, and mean another thing.
)


def inherited(settings: AllSettings, parent: Row) -> AllSettings:
    """The parent's settings stand in for the defaults, and λ stays where the parent left it."""
    theirs = completed(parent["args"] | {"device": "cpu"})
    progress = (parent["weights"]["step"] / theirs.total_steps).clamp(max=1)
    theirs.lambda_final = round(float(uhm.Measure(theirs).schedule(progress)[0]), 6)
    theirs.schedule_fraction = 0.0
    usual = Args(settings.env_id, preset=settings.preset, device="cpu")
    unset = [name for name in INHERITED if getattr(settings, name) == getattr(usual, name)]
    settings = completed(vars(settings) | {name: getattr(theirs, name) for name in unset})
    for name in FIXED.split():
        was, asked = getattr(theirs, name), getattr(settings, name)
        require(was == asked, f"{settings.init_from} has {name} {was}, which cannot become {asked}")
    return settings


def same_shapes(units: Units, own: Units) -> Units:
    """A saved agent's units, if they fit data whose own are `own`."""
    theirs, ours = (
        (len(x.observation_centre), len(x.action_centre), x.layout) for x in (units, own)
    )
    problem = f"the saved agent's (observation size, action size, layout) is {theirs}"
    require(theirs == ours, f"{problem}, and the data's {ours}")
    return units


def start_from(parent: Row, agent: Agent) -> str:
    """Take over the weights, at step 0. Returns their hash, which names the parent for good."""
    problem = f"the parent has the classes {parent['parts']}, not {agent.parts}"
    require(parent["parts"] == agent.parts, problem)
    try:
        agent.load_state_dict(parent["weights"] | {"step": torch.tensor(0)})
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()
        raise InputError(f"the parent's networks have other sizes than these: {cause}") from error
    weights = b"".join(tensor.numpy().tobytes() for tensor in parent["weights"].values())
    return sha256(weights).hexdigest()[:16]
