"""The examples in the README and docs/ run as they are printed, and learn."""

import types

import numpy as np
import pytest
import torch

import uhm
from helpers import documented_code
from test_uhm import SMALL, chain_arrays, check_chain_values, distance_from_the_chain, method_block

pytestmark = pytest.mark.slow
STARTS = np.array([[-0.5], [0.0], [0.5]], np.float32)


def pushes():
    """Mostly leftward pushes along a line whose right end is the goal: cloning goes astray."""
    rng = np.random.default_rng(0)
    here, push = rng.uniform(-1, 1, 20_000), rng.triangular(-1, -1, 1, 20_000)
    there = np.maximum(here + 0.4 * push, -1)
    arrays = {"observations": here, "actions": push, "rewards": -np.ones_like(here)}
    return arrays | {"next_observations": there, "terminals": there > 1}


def run_example(index, **names):
    code = documented_code("docs/extending.md")[index]
    assert len(code.splitlines()) <= 20 and "._" not in code.replace("super().__init__", "")
    exec(code, names)
    return names


def test_readme_example_learns_its_task():
    exec(documented_code("README.md")[0], names := {})
    assert np.all(names["agent"].act(STARTS) > 0.5)


def test_the_pasted_method_learns_from_a_replay_buffer():
    exec(method_block(), pasted := {"__name__": __name__})
    arrays, rng = pushes(), np.random.default_rng(0)

    def sample(count):
        rows = rng.integers(20_000, size=count)
        return [array[rows] for array in arrays.values()]

    policy = run_example(0, **pasted)["train_from"](types.SimpleNamespace(sample=sample), 1, 1, 800)
    assert torch.all(policy(torch.tensor(STARTS)) > 0.5)


def test_a_gaussian_actor_learns():
    args = uhm.Args(**SMALL, gamma=0.9, alpha=0.003, total_steps=600)
    agent = run_example(1, uhm=uhm, torch=torch, args=args, arrays=pushes())["agent"]
    assert type(agent.actor).__name__ == "GaussianActor" and np.all(agent.act(STARTS) > 0.5)


def test_n_step_td_learns_the_chains_values_and_its_longest_future():
    settings = {"gamma": 0.9, "total_steps": 2500, "flow_steps": 8, "alpha": 1, "width": 40}
    args = uhm.Args(**SMALL | settings | {"learning_rate": 0.01, "depth": 3, "batch_size": 256})
    agent = run_example(2, uhm=uhm, torch=torch, args=args, arrays=chain_arrays())["agent"]
    check_chain_values(agent, 0.9)
    futures = agent.predict(np.eye(4)[[0] * 2000], np.zeros((2000, 1)), 5)
    assert distance_from_the_chain(*futures, 0, 5) <= 0.15
