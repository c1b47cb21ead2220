"""The agent that some settings ask for: uhm's own, the extended one, or a baseline."""

import uhm
from uhm import Agent, Row, Units, require
from uhm_extras.agents import given
from uhm_extras.agents.baselines import BASELINES
from uhm_extras.agents.extended import Extended
from uhm_extras.settings import Extensions, completed


def agent_class(args: uhm.Settings, units: Units) -> type[Agent]:
    settings = completed(args)
    if settings.algo != "uhm":
        return BASELINES[settings.algo]
    is_plain = vars(Extensions()).items() <= vars(settings).items() and not units.layout
    return Agent if is_plain else Extended


def make_agent(args: uhm.Settings, units: Units, **parts: type) -> Agent:
    """As uhm.Agent(args, units, **parts), for any --algo, extension and kind of observation."""
    return agent_class(args, units)(args, units, **parts)


def check_class(kind: type, args: uhm.Settings, units: Units) -> None:
    wanted = agent_class(args, units)
    problem = f"these settings and data need the class {wanted.__name__}, not {kind.__name__}"
    require(issubclass(kind, wanted), f"{problem}: use uhm_extras.agents.make_agent(args, units)")


def load(
    saved: Row,
    device: str,
    agent: type | None = None,
    policy: given.Policy | None = None,
    **parts: type,
) -> Agent:
    settings, units = completed(saved["args"] | {"device": device}), Units(**saved["units"])
    kind = agent or agent_class(settings, units)
    names = sorted(part.__name__ for part in [kind, *parts.values()])
    problem = f"it was trained with the classes {saved['parts']}, not {names}"
    require(names == saved["parts"], f"{problem}: pass yours as agent=, actor= or measure=")
    loaded = kind(settings, units, **parts)
    loaded.load_state_dict(saved["weights"])
    if policy is not None:
        given.follow(loaded, policy)
    return loaded
