"""Units for data that is more than vectors of float32: dicts, large offsets and chunks."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from uhm import Scaler, Units
from uhm_extras.data import dicts

HELD = 1e-9  # the scale of an action that never varies


@dataclass
class Layout:
    keys: dicts.Shapes = field(default_factory=dict)  # of dict observations, in their order
    origin: list[float] | None = None  # subtracted from observations, before float32 rounds them
    chunk: int = 1  # steps in a row
    gamma: float | None = None  # the discount with which a chunk's rewards were summed


@dataclass
class LaidOutUnits(Layout, Units):
    """Only the extras' agents take these."""


def layout_of(units: Units) -> Layout:
    return Layout(**{name: x for name, x in vars(units).items() if name in vars(Layout())})


def make_units(**values: Any) -> Units:
    """Plain ones, unless there is a layout to keep."""
    units = LaidOutUnits(**values)
    if layout_of(units) != Layout():
        return units
    return Units(**{name: x for name, x in values.items() if name not in vars(Layout())})


def vectors(observations: Any, units: Units) -> Any:
    """Observations as the data's reader made them, from dicts if the data had dicts."""
    layout = layout_of(units)
    if layout.keys:
        observations = dicts.joined(observations, layout.keys)
    # Another size is refused later.
    if layout.origin and np.shape(observations)[-1:] == (len(layout.origin),):
        return np.subtract(observations, layout.origin)
    return observations


class Forgiving(Scaler):
    """In an action that never varies, a rounding error would count as a huge one."""

    def forward(self, values: Tensor) -> Tensor:
        is_near = (values - self.centre).abs() < 1e-4 * self.centre.abs().clamp(min=1)
        return super().forward(values).masked_fill(is_near & (self.scale <= HELD), 0)


def holds_an_action(units: Units) -> bool:
    return bool((units.action_scale <= HELD).any())
