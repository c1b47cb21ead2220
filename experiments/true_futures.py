"""Is the model or the critic at fault? Train on an ant maze with the simulator for a model.

python experiments/true_futures.py --env-id antmaze-medium-explore [any flag of uhm.py]

All else is UHM's. But only the first step mixes in the data's action, since the data has none at
a simulated state.
"""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import torch
from torch import Tensor

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import uhm
from uhm import Batch, Noise, Pair, augment
from uhm_extras.agents.baselines import NO_MODEL
from uhm_extras.agents.extended import Extended
from uhm_extras.data import sources
from uhm_extras.runs import requests

GOAL_RADIUS = 0.5


def stepped(ant: Any, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """One true step from each row. An ant's observation is its whole state."""
    model, data, following = ant.model, ant.data, observations.copy()
    for row, action in zip(following, actions, strict=True):
        data.qpos, data.qvel, data.ctrl = row[: model.nq], row[model.nq :], action
        mujoco.mj_step(model, data, ant.frame_skip)
        row[: model.nq], row[model.nq :] = data.qpos, data.qvel
    return following


class Simulated(Extended):
    """The future is n - 1 true steps from s'."""

    has_model = False
    step_ant: Any
    goal: Tensor

    def aids(self, settings: Any, units: uhm.Units) -> uhm.Row:
        return super().aids(settings, units) | NO_MODEL

    def future(self, batch: Batch, noise: Noise, n: Tensor) -> Tensor:
        observation, has_ended = batch.next_observation.clone(), batch.terminal.clone()
        for k in range(1, int(n.max())):
            jitter = torch.randn_like(batch.action)
            action = self.ema.actor.act(observation, self.ema.critic, jitter)
            if k == 1:
                use_data = noise.coin[:, None] < self.settings.beta
                action = torch.where(use_data, batch.next_action, action)
            moves = (n > k) & ~has_ended
            here = self.observations.write(observation[moves])
            there = torch.from_numpy(self.step_ant(here, action[moves].numpy()))
            observation[moves] = self.observations(there)
            has_ended[moves] = (there[:, :2] - self.goal).norm(dim=-1) <= GOAL_RADIUS
        return augment(observation, has_ended)

    def worth(self, batch: Batch, noise: Noise, n: Tensor, x1: Tensor) -> Pair:
        return -1.0 * (x1[:, -1] == 0), super().worth(batch, noise, n, x1)[1]


def main() -> None:
    args = requests.parse([*sys.argv[1:], "--device", "cpu", "--no-compile"])
    uhm.require(str(args.env_id).startswith("antmaze"), "true futures need an ant maze")
    with uhm.isolated(args), uhm.make_env(args.env_id, args.task) as env:
        dataset = sources.read(args, None, env, None)
        env.reset(seed=0)
        agent, ant = Simulated(args, dataset.units), env.unwrapped
        agent.step_ant = lambda *rows: stepped(ant, *rows)  # A copy of the agent shares the ant.
        agent.goal = torch.tensor(ant.cur_goal_xy)
        uhm.fit(agent, dataset, f"{args.env_id}-true-futures", partial(uhm.evaluate, env=env))


if __name__ == "__main__":
    try:
        main()
    except (uhm.InputError, OSError) as error:
        sys.exit(f"error: {error}")
