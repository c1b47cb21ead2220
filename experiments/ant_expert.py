"""Train the ant that regenerates antmaze data: SAC, paid for running in a commanded direction.

pip install stable-baselines3 .
python experiments/ant_expert.py uhm_extras/data/ant.npz
"""

import sys
from typing import Any

import gymnasium
import mujoco
import numpy as np
import torch
from ogbench.online_locomotion.wrappers import GymXYWrapper
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

from uhm_extras.data.ant import senses

STEPS = 400_000  # as many as OGBench's expert had


def commanded_ant() -> Any:
    """OGBench's task for its own expert, with the contacts of the MuJoCo that made its data."""
    env: Any = GymXYWrapper(gymnasium.make("online-ant-v0"))
    model, data = env.unwrapped.model, env.unwrapped.data
    if mujoco.mj_version() >= 350:
        model.geom_margin /= 2

    def sense(observation: np.ndarray) -> np.ndarray:
        return senses(data.qpos, data.qvel, heading=observation[-2:])

    space = gymnasium.spaces.Box(-np.inf, np.inf, sense(env.reset()[0]).shape, np.float64)
    return gymnasium.wrappers.TransformObservation(env, sense, space)


def main() -> None:
    torch.set_num_threads(1)
    envs = make_vec_env(commanded_ant, n_envs=8, seed=0)  # One update follows each eight steps.
    rates: dict[str, Any] = {"learning_rate": 1e-3, "tau": 0.02, "gamma": 0.97}
    rates |= {"ent_coef": "auto_0.02", "target_entropy": -4.0, "learning_starts": 10_000}
    sac = SAC("MlpPolicy", envs, policy_kwargs={"net_arch": [128, 128]}, verbose=1, seed=0, **rates)
    sac.learn(STEPS, log_interval=32)
    actor: Any = sac.actor
    linear = [*actor.latent_pi[::2], actor.mu]
    np.savez(sys.argv[1], *(torch.vstack([x.weight.T, x.bias]).numpy(force=True) for x in linear))


if __name__ == "__main__":
    main()
