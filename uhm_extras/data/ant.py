"""Our stand-in for the expert behind OGBench's ant data, which the package lacks.

It runs in a commanded direction. experiments/ant_expert.py trained it, and wrote ant.npz.
"""

import functools
from pathlib import Path

import mujoco
import numpy as np

WEIGHTS = Path(__file__).with_name("ant.npz")


def senses(qpos: np.ndarray, qvel: np.ndarray, heading: np.ndarray) -> np.ndarray:
    """The state and the command in the torso's frame, so that one gait serves every direction."""
    mujoco.mju_quat2Mat(rotation := np.empty(9), qpos[3:7])
    up, velocity, command = np.array([[0, 0, 1], qvel[:3], [*heading, 0]]) @ rotation.reshape(3, 3)
    return np.concatenate([qpos[2:3], up, qpos[7:], velocity, qvel[3:] / 3, command])


@functools.cache
def layers() -> list[np.ndarray]:
    """Each layer's weights, with its bias as the last row."""
    with np.load(WEIGHTS, allow_pickle=False) as file:
        return [file[name] for name in file.files]


def act(qpos: np.ndarray, qvel: np.ndarray, heading: np.ndarray) -> np.ndarray:
    x = senses(qpos, qvel, heading)
    *hidden, last = layers()
    for layer in hidden:
        x = np.maximum(x @ layer[:-1] + layer[-1], 0)
    return np.tanh(x @ last[:-1] + last[-1])
