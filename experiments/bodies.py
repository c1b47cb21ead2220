"""Five of Gymnasium's MuJoCo bodies, each with a noisy log and policies whose values are known."""

from collections.abc import Callable
from dataclasses import dataclass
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

    def rollout(self, policy: Policy, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Observations, and the discounted return from each."""
        env = gymnasium.make(self.env_id).unwrapped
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
}
TUNED_ON = "hopper", "swimmer"
