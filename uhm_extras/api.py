"""What uhm.py hands over to."""

import uhm
from uhm_extras.agents import check_class, load
from uhm_extras.agents.queries import predict, value
from uhm_extras.data.fetch import ogbench_file
from uhm_extras.data.linking import link
from uhm_extras.runs.training import train
from uhm_extras.runs.upgrade import upgrade
from uhm_extras.settings import Args, Data, Extensions, Services, untried_row

__all__ = ["Args", "check_class", "link", "load", "ogbench_file", "parse", "predict", "train"]
__all__ += ["untried_row", "upgrade", "value"]


def parse(words: list[str]) -> uhm.Settings:
    words = ["--help" if word == "--help-all" else word for word in words]
    return uhm.parse(words, Extensions, Data, Services)
