"""The agent that some settings ask for: uhm's own, the extended one, or a baseline."""

import uhm
from uhm import Agent, Units
from uhm_extras.agents.baselines import BASELINES
from uhm_extras.agents.extended import Extended
from uhm_extras.data.units import holds_an_action
from uhm_extras.settings import all_settings


def agent_class(args: uhm.Settings, units: Units, has_own_parts: bool = False) -> type[Agent]:
    settings = all_settings(args)
    if settings.algo != "uhm":
        return BASELINES[settings.algo]
    is_plain = not settings.is_extended and type(units) is Units and not has_own_parts
    is_plain = is_plain and not holds_an_action(units)
    return Agent if is_plain else Extended


def make_agent(args: uhm.Settings, units: Units, **parts: type) -> Agent:
    """As uhm.Agent(args, units, **parts), for any data, --algo and extension."""
    return agent_class(args, units, bool(parts))(args, units, **parts)
