"""What uhm.py hands over to."""

import uhm
from uhm_extras.agents import check_class, load
from uhm_extras.agents.chances import ChanceFlow
from uhm_extras.agents.queries import predict, predict_reward, value
from uhm_extras.agents.waves import add_waves
from uhm_extras.data.fetch import ogbench_file
from uhm_extras.data.linking import link
from uhm_extras.runs.envs import with_old_margins
from uhm_extras.runs.training import train
from uhm_extras.runs.upgrade import upgrade
from uhm_extras.settings import Args, Data, Extensions, Services, other_set

__all__ = ["Args", "ChanceFlow", "check_class", "link", "load", "ogbench_file", "parse", "predict"]
__all__ += ["predict_reward", "train", "other_set", "upgrade", "value"]
__all__ += ["add_waves", "with_old_margins"]


def parse(words: list[str]) -> uhm.Settings:
    words = ["--help" if word == "--help-all" else word for word in words]
    return uhm.parse(words, Extensions, Data, Services)
