"""Train on the small worlds with default settings, and compare with the truth.

python experiments/true_values.py [--seeds 0 1 2] [--worlds goal dense] [-- FLAGS OF uhm.py]
"""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np
import torch

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import uhm
from experiments.worlds import FIELDS, Field
from uhm_extras.agents import make_agent
from uhm_extras.runs import requests
from uhm_extras.runs.stack import Stack

SIZE = ["--total-steps", "2000", "--width", "64"]


def measure(agent: uhm.Agent, field: Field, log: dict[str, np.ndarray]) -> dict[str, float]:
    """Returns are shares of the range from the world's worst true value to its best."""
    s, a = log["observations"][::300], log["actions"][::300]
    q, true, best = agent.value(s, a), field.values(agent.act, s, a), field.best_values(s)
    earned = field.values(agent.act, s, agent.act(s))
    width = max(best.max(), field.goal) - min(true.min(), field.pit)
    low, high = field.feasible_returns()

    edge, push = np.full((4000, 2), -0.32), np.ones((4000, 2))
    real = field.ending_chances(agent.act, edge, push, agent.final_k_max)
    chances = [agent.predict(edge, push, n + 1)[1].mean() for n in range(len(real))]
    ring = np.exp(1j * np.linspace(0, 2 * np.pi, 4000)).view(float).reshape(-1, 2)
    around = field.ending_chances(agent.act, 0.42 * ring, -ring, agent.final_k_max)
    guesses = [agent.predict(0.42 * ring, -ring, n + 1)[1].mean() for n in range(len(around))]
    return {
        "return": earned.mean(),
        "best return": best.mean(),
        "regret": (best - earned).mean() / width,
        "Q's error": np.sqrt(np.mean((q - true) ** 2)) / width,
        "past feasible": max(q.max() - high, low - q.min(), 0) / (high - low),
        "ending's error": np.abs(chances - real).max(),
        "round the pit": np.abs(guesses - around).max(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare default runs with true values.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--worlds", nargs="+", choices=FIELDS, default=list(FIELDS))
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    torch.set_num_threads(1)
    args = requests.parse(SIZE + options.flags)
    runs = list(itertools.product(options.worlds, options.seeds))
    logs = [FIELDS[world].log(seed) for world, seed in runs]
    datasets = [uhm.Dataset(log).to(args.device) for log in logs]
    torch.manual_seed(0)
    agents = [make_agent(args, dataset.units) for dataset in datasets]
    results = Stack(agents, datasets).updates(compile=len(runs) > 5, capture=False)
    for _ in range(args.total_steps):
        next(results)
    for (world, seed), agent, log in zip(runs, agents, logs, strict=True):
        figures = measure(agent, FIELDS[world], log)
        text = ", ".join(f"{name} {figure:.3g}" for name, figure in figures.items())
        print(f"{world}, seed {seed}: {text}", flush=True)


if __name__ == "__main__":
    main()
