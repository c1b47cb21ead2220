"""Write mixed-quality Pendulum episodes in D4RL's layout, as an example for --dataset.

python experiments/pendulum.py pendulum.npz
"""

import argparse
import math
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np


def swing_up(observation: np.ndarray) -> float:
    """Pump energy in until the pendulum is near the top, then balance it."""
    cosine, sine, speed = observation
    if cosine > 0.85:
        return -10 * math.atan2(sine, cosine) - 2 * speed
    return speed * (15 * (1 - cosine) - speed**2 / 2)


def record(episodes: int) -> dict[str, Any]:
    """Each episode acts at random on its own share of the steps, from none to all."""
    env, rng, rows = gymnasium.make("Pendulum-v1"), np.random.default_rng(0), []
    for seed, carelessness in enumerate(np.linspace(0, 1, episodes)):
        (observation, _), timeout = env.reset(seed=seed), False
        while not timeout:
            action = np.clip(
                [rng.uniform(-2, 2) if rng.random() < carelessness else swing_up(observation)],
                -2,
                2,
            )
            following, reward, terminal, timeout, _ = env.step(action)
            rows.append((observation, action, reward, following, terminal, timeout))
            observation = following
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    return dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description="Write 200 mixed-quality Pendulum episodes.")
    parser.add_argument("output", type=Path)
    np.savez(parser.parse_args().output, **(arrays := record(200)))
    print(f"the data's mean return is {arrays['rewards'].sum() / arrays['timeouts'].sum():.1f}")


if __name__ == "__main__":
    main()
