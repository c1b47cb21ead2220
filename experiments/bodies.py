"""Nine of Gymnasium's bodies, each with a noisy log and policies whose values are known."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np

Policy = Callable[[Any], np.ndarray]
GAMMA = 0.99
HORIZON = 600  # Later rewards weigh 0.2% of the whole.
KEYS = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"


@dataclass(frozen=True)
class Body:
    """A policy is the log's controller times a gain, plus a steady push on the last joint."""

    env_id: str
    controller: Policy
    styles: tuple[tuple[float, float], ...]  # gains and pushes, from the log's own to far ones
    noise: float = 0.4  # on the log's actions
    time_limit: int = 200

    def policy(self, gain: float = 1.0, push: float = 0.0) -> Policy:
        def act(observations: Any) -> np.ndarray:
            actions = gain * self.controller(np.asarray(observations, np.float32))
            actions[..., -1] += push
            return actions.clip(-1, 1)

        return act

    def log(self, seed: int = 0, rows: int = 30_000) -> dict[str, np.ndarray]:
        env = gymnasium.make(self.env_id, max_episode_steps=self.time_limit)
        rng, policy = np.random.default_rng(seed), self.policy()
        steps: list[tuple] = []
        while len(steps) < rows:
            s, _ = env.reset(seed=int(rng.integers(2**30)))
            falls = is_cut = False
            while not (falls or is_cut):
                a = np.float32(rng.normal(policy(s), self.noise).clip(-1, 1))
                after, reward, falls, is_cut, _ = env.step(a)
                steps.append((s, a, reward, after, falls, is_cut and not falls))
                s = after
        return dict(zip(KEYS, map(np.array, zip(*steps, strict=True)), strict=True))

    @cached_property
    def endless_env(self) -> Any:
        return gymnasium.make(self.env_id).unwrapped

    def rollout(self, policy: Policy, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Observations, and the discounted return from each."""
        env = self.endless_env
        observations, falls = [env.reset(seed=seed)[0]], False
        rewards: list[Any] = []
        while len(rewards) < HORIZON and not falls:
            after, reward, falls, *_ = env.step(policy(observations[-1]))
            observations.append(after)
            rewards.append(reward)
        discounts = GAMMA ** np.arange(len(rewards))
        returns = np.cumsum((discounts * rewards)[::-1])[::-1] / discounts
        return np.array(observations[:-1]), returns

    def value(self, policy: Policy, episodes: int = 40) -> float:
        return float(np.mean([self.rollout(policy, seed)[1][0] for seed in range(episodes)]))


def first_states(log: dict[str, np.ndarray]) -> np.ndarray:
    return log["observations"][np.roll(log["terminals"] | log["timeouts"], 1)]


def stand(joints: int) -> Policy:
    """Hold each joint straight."""
    return lambda s: -s[..., 2 : 2 + joints] - 0.1 * s[..., -joints:]


def balance(s: np.ndarray) -> np.ndarray:
    return s @ np.array([[0.1], [3.0], [0.2], [0.3]], np.float32)


def wriggle(s: np.ndarray) -> np.ndarray:
    """Each joint follows the other, so that a wave runs along the body."""
    return np.tanh(s[..., 1:3] @ np.array([[-1, 3], [-3, -1]], np.float32))


def reach(s: np.ndarray) -> np.ndarray:
    """Pull the fingertip to the target, as a damped spring would."""
    tip, elbow = s[..., 4:6] + s[..., 8:10], 0.1 * s[..., [0, 2]]
    levers = np.stack([tip, tip - elbow], -2)
    torques = levers[..., 1] * s[..., 8:9] - levers[..., 0] * s[..., 9:10]
    return 20 * torques - 0.03 * s[..., 6:8]


def run(s: np.ndarray) -> np.ndarray:
    return np.tanh(s @ GAIT)


def balance_two(s: np.ndarray) -> np.ndarray:
    """The linear-quadratic regulator of the upright poles."""
    return (
        s[..., [0, 1, 2, 5, 6, 7]]
        @ np.array([[-0.06, -0.62, -3.66, -0.13, -0.46, -0.54]], np.float32).T
    )


def sweep_table(s: np.ndarray) -> np.ndarray:
    """Bring the arm down to one pose, near the puck."""
    pose = np.array([0.4, 0.5, 0, -0.5, 0, 0, 0], np.float32)
    return 1.5 * (pose - s[..., :7]) - 0.5 * s[..., 7:14]


def rock(s: np.ndarray) -> np.ndarray:
    """Push the way that the car is going."""
    return np.tanh(200 * s[..., 1:])


# The cheetah's controller, from a random search: a row for each observation.
GAIT = np.array([
    [6.70, -3.26, 5.65, -8.78, -1.80, -1.71],
    [-0.96, -0.74, 0.59, 0.09, 1.60, 0.93],
    [-1.37, -1.25, -0.32, 0.61, 2.00, 2.08],
    [1.81, 0.23, -0.21, -1.12, -0.51, -0.78],
    [-0.12, -0.03, 0.32, -1.26, 1.84, -0.56],
    [0.52, -0.05, 0.24, -1.32, 2.17, 0.09],
    [0.45, 1.18, -1.38, 0.29, 1.56, -0.99],
    [-0.10, 1.11, -0.68, 1.05, -1.64, 1.17],
    [0.09, 0.78, 0.55, -0.06, -0.20, 0.10],
    [-1.00, 0.25, -0.72, 0.35, 0.34, -0.05],
    [-0.07, 0.09, -0.00, -0.31, -0.26, 0.15],
    [0.09, -0.12, 0.07, 0.01, -0.00, 0.02],
    [0.02, -0.04, 0.03, 0.05, -0.06, 0.02],
    [-0.10, -0.02, 0.12, 0.01, 0.10, 0.06],
    [-0.01, 0.01, -0.10, -0.03, 0.05, 0.05],
    [0.00, 0.06, -0.04, -0.01, 0.03, 0.09],
    [-0.07, -0.01, 0.00, 0.04, 0.08, -0.10],
], np.float32)  # fmt: skip
BODIES = {
    "hopper": Body(
        "Hopper-v5", stand(3), ((1, 0), (1, 0.05), (1, 0.15), (1, -0.1), (0.3, 0), (1, 0.6))
    ),
    "swimmer": Body(
        "Swimmer-v5", wriggle, ((1, 0), (0.7, 0), (1.5, 0), (1, 0.3), (0.4, 0), (0.1, 0.5))
    ),
    "walker": Body(
        "Walker2d-v5", stand(6), ((1, 0), (1, 0.1), (1, -0.1), (0.5, 0), (1, 0.5), (0.1, 0))
    ),
    "pendulum": Body(
        "InvertedPendulum-v5",
        balance,
        ((1, 0), (1, 0.05), (1, 0.15), (0.5, 0), (0.2, 0), (1, 0.6)),
        0.6,
    ),
    "reacher": Body(
        "Reacher-v5", reach, ((1, 0), (0.5, 0), (1, 0.05), (0.1, 0), (1, 0.2), (0, 0)), 0.15, 50
    ),
    "cheetah": Body(
        "HalfCheetah-v5", run, ((1, 0), (0.8, 0), (1, 0.3), (0.6, 0), (1.3, 0), (0.3, 0)), 0.2
    ),
    "two poles": Body(
        "InvertedDoublePendulum-v5",
        balance_two,
        ((1, 0), (1, 0.01), (0.8, 0), (1, 0.05), (0.5, 0), (1, 0.3)),
        0.15,
    ),
    "pusher": Body(
        "Pusher-v5",
        sweep_table,
        ((1, 0), (2, 0), (0.3, 0), (0.1, 0.3), (0.03, 0), (0, 0.8)),
        0.4,
        100,
    ),
    "car": Body(
        "MountainCarContinuous-v0",
        rock,
        ((1, 0), (0.7, 0), (1, 0.2), (1, -0.2), (0.4, 0), (0.1, 0)),
        0.5,
        300,
    ),
}
TUNED_ON = "hopper", "swimmer", "walker"
