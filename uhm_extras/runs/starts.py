"""`--init-from`: a new run that starts from a saved agent."""

import torch

import uhm
from uhm import Agent, InputError, Row, Units, require
from uhm_extras.agents.audit import spread_over
from uhm_extras.data.doubts import trust
from uhm_extras.data.linking import Episodes
from uhm_extras.data.units import layout_of
from uhm_extras.runs import stored
from uhm_extras.settings import Extensions, all_settings

INHERITED = uhm.Hyperparameters.__dataclass_fields__.keys() | vars(Extensions()).keys()
INHERITED |= {"batch_size", "flow_output", "round_binary", "decay_fraction"}
INHERITED |= {"goal_fraction", "flip_fraction", "optimizer"}
INHERITED -= {"observation_dim", "action_dim", "total_steps", "device", "policy"}
# With another of these, the weights would load, and mean another thing.
FIXED = "algo", "activation", "flow_output", "hide_joints", "chunk"


def inherited(parent: Row) -> Row:
    """The parent's settings stand in for the defaults, and λ stays where the parent left it."""
    theirs = stored.settings_of(parent)
    progress = (parent["weights"]["step"] / theirs.total_steps).clamp(max=1)
    theirs.lambda_final = round(float(uhm.Measure(theirs).schedule(progress)[0]), 6)
    theirs.schedule_fraction = 0.0
    return {name: getattr(theirs, name) for name in INHERITED}


def same_shapes(units: Units, own: Units) -> Units:
    """A saved agent's units, if they fit data whose own are `own`."""
    theirs, ours = (
        (len(x.observation_centre), len(x.action_centre), layout_of(x)) for x in (units, own)
    )
    problem = f"the saved agent's (observation size, action size, layout) is {theirs}"
    require(theirs == ours, f"{problem}, and the data's {ours}")
    return units


def check_reach(units: Units, own: Units) -> None:
    """The parent's actor stays within its own data's actions, whatever the new data holds."""
    reach = (
        (own.action_centre - units.action_centre).abs() + own.action_scale
    ) / units.action_scale
    problem = f"action {int(reach.argmax())} reaches {float(reach.max()):.3g} times as far as the"
    require(reach.max() < 1.25, f"{problem} parent's actor can: train without --init-from")


def check_units(units: Units, dataset: Episodes, rounds: bool) -> None:
    """The parent's networks go on seeing rows in the parent's units."""
    batch = dataset.batch(spread_over(dataset.rows, 10_000))
    seen = (batch.observation - units.observation_centre) / units.observation_scale
    is_unlike = seen.abs().median(0).values > 10
    is_unlike |= (seen.std(0) < 0.01) & (units.stride[:-1] > 0.02) & (seen.std(0) > 0)
    problem = f"column {int(is_unlike.int().argmax())} of the observations"
    trust(not is_unlike.any(), f"{problem} has other units than the parent's: undo any scaling")
    is_between = units.binary[:-1] & ((seen.abs() - uhm.BIT).abs() > 0.01).any(0)
    problem = f"column {int(is_between.int().argmax())} of the observations"
    problem += " had two values in the parent's data, and has others here"
    trust(not (rounds and is_between.any()), f"{problem}: pass --no-round-binary")
    ratio = dataset.units.reward_scale / units.reward_scale
    problem = f"the rewards are {ratio:.3g} times as large as the parent's"
    trust(0.01 < ratio < 20, f"{problem}: undo any scaling, or train without --init-from")


def start_from(parent: Row, agent: Agent) -> None:
    """Take over the weights, at step 0."""
    theirs, ours = stored.settings_of(parent), all_settings(agent.args)
    for name in FIXED:
        was, asked = getattr(theirs, name), getattr(ours, name)
        require(was == asked, f"{ours.init_from} has {name} {was}, which cannot become {asked}")
    # Whether the extras' class is needed may change with a flag, such as --clip-futures.
    own = [set(parts) - {"Agent", "Extended"} for parts in (parent["parts"], agent.parts)]
    require(own[0] == own[1], f"the parent has the classes {parent['parts']}, not {agent.parts}")
    # An aid's state, and an actor where one of the two runs has a given policy, may come and go.
    optional: tuple[str, ...] = ("seen", "cliffs.", "walkers.")
    if theirs.policy or ours.policy:
        optional += "actor.", "ema.actor."
    fresh = agent.state_dict()
    weights = {name: x for name, x in fresh.items() if name.startswith(optional)}
    for name, weight in parent["weights"].items():
        if name in fresh or not name.startswith(optional):
            weights[name] = weight
    try:
        agent.load_state_dict(weights | {"step": torch.tensor(0)})
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()
        raise InputError(f"the parent's networks have other sizes than these: {cause}") from error
