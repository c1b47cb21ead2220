"""Is the model or the critic at fault? Train on the point maze with the simulator for a model.

python experiments/true_futures.py [--seeds 0 1 2] [--updates 6000] [--no-anchors]

All else is UHM's, with the maze's default settings. But only the first step mixes in the data's
action, since the data has none at a simulated place.
"""

import argparse
import itertools
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import uhm
from uhm import Batch, Noise, augment
from uhm_extras.agents.baselines import NO_MODEL
from uhm_extras.agents.extended import Extended
from uhm_extras.data import sources
from uhm_extras.runs.stack import Stack
from uhm_extras.settings import all_settings

MAZE, TASKS = "pointmaze-medium-navigate", range(1, 6)
WITH_ADAM: dict[str, Any] = {"optimizer": "adam", "learning_rate": 2e-3, "ema_rate": 0.05}
WITH_ADAM |= {"beta": 0.3, "lambda_final": 0.9, "activation": "relu", "waves": True}
WITH_ADAM |= {"clip_futures": True, "clip_values": True}
LOW, HIGH, GRAIN = -3.0, 23.0, 0.05  # of the grid of places, which covers the maze


class Walls:
    """The simulator as a table. A step adds 0.2 a to the place, and then the walls push back."""

    def __init__(self, env: Any):
        simulator, axis = env.unwrapped, np.arange(LOW, HIGH + GRAIN, GRAIN)
        env.reset(seed=0)
        self.pushes = torch.zeros(len(axis), len(axis), 2)
        for (i, x), (j, y) in itertools.product(enumerate(axis), repeat=2):
            simulator.data.qpos[:] = x, y
            self.pushes[i, j] = torch.tensor(simulator.step(np.zeros(2))[0] - (x, y))

    def move(self, places: Tensor, actions: Tensor) -> Tensor:
        places = places + 0.2 * actions
        cells = ((places - LOW) / GRAIN).round().long().clamp(0, len(self.pushes) - 1)
        return places + self.pushes[cells[:, 0], cells[:, 1]]


class Simulated(Extended):
    """The future is n - 1 true steps from s'."""

    has_model = False

    def __init__(self, args: uhm.Settings, units: uhm.Units, walls: Walls, goal: Any):
        super().__init__(args, units)
        self.walls, self.goal = walls, nn.Buffer(torch.tensor(goal, dtype=torch.float32))

    def aids(self, settings: Any, units: uhm.Units) -> uhm.Row:
        return super().aids(settings, units) | NO_MODEL

    def future(self, batch: Batch, noise: Noise, n: Tensor) -> Tensor:
        observation, has_ended = batch.next_observation, batch.terminal > 0
        for k in range(1, self.final_k_max):
            action = self.ema.actor.act(observation, self.ema.critic, noise.action[0])
            if k == 1:
                use_data = noise.coin[:, None] < self.settings.beta
                action = torch.where(use_data, batch.next_action, action)
            place = self.observations.centre + self.observations.scale * observation
            place, moves = self.walls.move(place, action), (n > k) & ~has_ended
            observation = torch.where(moves[:, None], self.observations(place), observation)
            has_ended = has_ended | moves & ((place - self.goal).norm(dim=-1) <= 1)
        return augment(observation, has_ended)

    def worth(self, batch: Batch, noise: Noise, n: Tensor, x1: Tensor) -> tuple[Tensor, Tensor]:
        return -1.0 * (x1[:, -1] == 0), super().worth(batch, noise, n, x1)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on the point maze with true futures.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--updates", type=int, default=6000)
    parser.add_argument("--no-anchors", action="store_true")
    options = parser.parse_args()
    shared = WITH_ADAM | {"total_steps": options.updates, "anchor_futures": not options.no_anchors}
    envs = {task: uhm.make_env(MAZE, task) for task in TASKS}
    walls, agents, datasets = Walls(envs[1]), [], []
    for task, env in envs.items():
        env.reset(seed=0)
        for seed in options.seeds:
            args = uhm.Args(MAZE, task=task, seed=seed, device="cpu", **shared)
            datasets.append(sources.read(all_settings(args), None, env, None))
            torch.manual_seed(seed)
            agents.append(Simulated(args, datasets[-1].units, walls, env.unwrapped.cur_goal_xy))
    Stack(list(agents), datasets).train()
    scores = [uhm.evaluate(x, envs[x.args.task or 1], 10)["success"] for x in agents]
    print("success in %, by task and seed:", 100 * np.reshape(scores, (len(TASKS), -1)), sep="\n")
    print(f"mean {100 * np.mean(scores):.1f}")


if __name__ == "__main__":
    main()
