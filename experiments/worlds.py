"""Small worlds whose true values are known by simulation, for tests and experiments."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Policy = Callable[[np.ndarray], np.ndarray]
GAMMA = 0.99
GOAL = np.array([0.8, 0.8])
KEYS = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"


@dataclass(frozen=True)
class Field:
    """A walk on a gusty square. A pit in the middle ends it, and so does a goal in a corner."""

    goal: float = 1.0  # what reaching it pays
    pit: float = 0.0
    step: float = 0.0  # what any other step pays, plus `slope` times x
    slope: float = 0.0
    hazard: float = 0.0  # the chance that any step ends the walk

    def move(
        self, s: np.ndarray, a: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, ...]:
        """s', r, and whether s' is terminal."""
        after = np.clip(s + 0.1 * np.clip(a, -1, 1) + rng.normal(0, 0.04, s.shape), -1, 1)
        in_goal, in_pit = self.places(after)
        reward = np.select(
            [in_goal, in_pit], [self.goal, self.pit], self.step + self.slope * s[:, 0]
        )
        return after, reward, in_goal | in_pit | (rng.random(len(s)) < self.hazard)

    def places(self, s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.linalg.norm(s - GOAL, axis=1) < 0.15, np.linalg.norm(s, axis=1) < 0.3

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        s = rng.uniform(-1, 1, (2 * count + 10, 2))
        return s[~np.logical_or(*self.places(s))][:count]

    def log(self, seed: int, episodes: int = 1200) -> dict[str, np.ndarray]:
        """Random walks of up to 100 steps, in D4RL's layout."""
        rng, steps = np.random.default_rng(seed), []
        s, numbers = self.starts(episodes, rng), np.arange(episodes)
        for t in range(100):
            a = rng.uniform(-1, 1, s.shape)
            after, reward, ends = self.move(s, a, rng)
            steps.append((s, a, reward, after, ends, ~ends & (t == 99), numbers))
            s, numbers = after[~ends], numbers[~ends]
        *columns, numbers = map(np.concatenate, zip(*steps, strict=True))
        order = np.argsort(numbers, kind="stable")
        return {key: column[order] for key, column in zip(KEYS, columns, strict=True)}

    def values(self, policy: Policy, s: np.ndarray, a: np.ndarray, tries: int = 40) -> np.ndarray:
        """The policy's Q, by rollouts."""
        rng, s, a = np.random.default_rng(0), s.repeat(tries, 0), a.repeat(tries, 0)
        total, rows = np.zeros(len(s)), np.arange(len(s))
        for t in range(500):
            s, reward, ends = self.move(s, a, rng)
            total[rows] += GAMMA**t * reward
            s, rows = s[~ends], rows[~ends]
            if not len(rows):
                break
            a = np.asarray(policy(s.astype(np.float32)))
        return total.reshape(-1, tries).mean(1)

    def ending_chances(self, policy: Policy, s: np.ndarray, a: np.ndarray, n: int) -> np.ndarray:
        """The share of these rows that has ended after 1 to n steps."""
        rng, has_ended, shares = np.random.default_rng(0), np.zeros(len(s), bool), []
        for _ in range(n):
            s, _, ends = self.move(s, a, rng)
            has_ended |= ends
            shares.append(has_ended.mean())
            a = np.asarray(policy(s.astype(np.float32)))
        return np.array(shares)

    def feasible_returns(self) -> tuple[float, float]:
        going = np.array([self.step - self.slope, self.step + self.slope]) / (1 - GAMMA)
        returns = [*going, self.goal, self.pit]
        return min(returns), max(returns)

    def best_values(self, s: np.ndarray) -> np.ndarray:
        """The optimal V, by value iteration on a grid."""
        axis, rng = np.linspace(-1, 1, 51), np.random.default_rng(0)
        cells = np.stack(np.meshgrid(axis, axis, indexing="ij"), -1).reshape(-1, 2)
        pushes = np.stack(np.meshgrid([-1, 0, 1], [-1, 0, 1]), -1).reshape(-1, 2)

        def cell_of(s: np.ndarray) -> np.ndarray:
            return np.rint((s + 1) * 25).astype(int) @ [51, 1]

        rows = cells.repeat(9 * 60, 0), np.tile(pushes.repeat(60, 0), (len(cells), 1))
        after, reward, ends = self.move(*rows, rng)
        following, values = cell_of(after), np.zeros(len(cells))
        for _ in range(400 if self.slope else 60):
            values = (reward + GAMMA * ~ends * values[following]).reshape(-1, 9, 60).mean(2).max(1)
        return values[cell_of(s)]


FIELDS = {
    "goal": Field(),
    "rare prize": Field(goal=1000, step=-1, pit=-100),
    "penalty": Field(goal=0, step=-0.01, pit=-5),
    "dense": Field(goal=0, slope=3),
    "hazard": Field(goal=20, step=-1, pit=-20, hazard=0.03),
}


def towards_goal(care: float, speed: float = 1.0) -> Policy:
    """With no care it walks into the pit, and with 1 or more round it."""

    def policy(s: np.ndarray) -> np.ndarray:
        s = np.asarray(s)
        distance = np.linalg.norm(s, axis=1, keepdims=True) + 1e-6
        way = (GOAL - s) / (np.linalg.norm(GOAL - s, axis=1, keepdims=True) + 1e-6)
        way += care * s / distance * np.clip((0.75 - distance) / 0.25, 0, 2)
        return speed * way / (np.abs(way).max(1, keepdims=True) + 1e-6)

    return policy
