"""`--hide-joints`: on OGBench's arm, no network sees the joints' angles or speeds.

They give away where the arm is already going. So a small actor copies that motion and never looks
at the cube, and grasps the air. The gripper's pose stays in view, and actions command only that.
"""

import math
import re
from dataclasses import replace

from uhm import Units, require

JOINTS = slice(0, 12)  # six angles, then six speeds


def has_arm(env_id: str) -> bool:
    return bool(re.match("(cube|scene|puzzle)-", env_id))


def hidden(units: Units, env_id: str) -> Units:
    """An infinite scale standardises the joints to 0, in training, acting and exports alike."""
    require(has_arm(env_id), "--hide-joints needs a cube, scene or puzzle --env-id of OGBench's")
    scale, stride = units.observation_scale.clone(), units.stride.clone()
    scale[JOINTS], stride[JOINTS] = math.inf, 0.02  # the stride of what never moves
    return replace(units, observation_scale=scale, stride=stride)
