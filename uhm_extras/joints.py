"""`--hide-joints`: on OGBench's arm, no network sees the joints' angles or speeds.

They give away where the arm is already going. So a small actor copies that motion and never looks
at the cube, and grasps the air. The gripper's pose stays in view, and actions command only that.
"""

import math
import re
from typing import Any

import numpy as np

from uhm import Agent, Args, Units, require, resolve

JOINTS = slice(0, 12)  # six angles, then six speeds


def has_arm(env_id: str) -> bool:
    return bool(re.match("(cube|scene|puzzle)-", env_id))


class HiddenJoints(Agent):
    """An infinite scale standardises the joints to 0, in training, acting and exports alike."""

    def __init__(self, args: Args, units: Units, **parts: Any):
        name = resolve(args).env_id or ""
        require(has_arm(name), "--hide-joints needs a cube, scene or puzzle --env-id of OGBench's")
        scale, stride = units.observation_scale.clone(), units.stride.clone()
        scale[JOINTS], stride[JOINTS] = math.inf, 0.02  # the stride of what never moves
        super().__init__(args, units._replace(observation_scale=scale, stride=stride), **parts)

    def predict(self, observations: Any, actions: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
        """The model knows nothing of the joints, so they are NaN."""
        futures, is_terminal = super().predict(observations, actions, n)
        futures[..., JOINTS] = math.nan
        return futures, is_terminal
