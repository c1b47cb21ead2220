"""What uhm.py hands over to."""

from uhm_extras.data.linking import link
from uhm_extras.runs.requests import Args, parse
from uhm_extras.runs.stored import load
from uhm_extras.runs.training import train, train_regenerated

__all__ = ["Args", "link", "load", "parse", "train", "train_regenerated"]
