"""What is learned equals what is known by other means."""

import itertools
import math

import numpy as np
import pytest

import uhm
from experiments import maze_values, true_values, worlds
from helpers import (
    ALGOS,
    SMALL,
    chain_arrays,
    check_chain_values,
    distance_from_the_chain,
    fitted,
    make_agent,
    slow,
)
from uhm import Args, Dataset
from uhm_extras import agents
from uhm_extras.runs import requests


@slow
@pytest.mark.parametrize("beta", [0, 1])
def test_model_learns_a_linear_gaussian_system(beta):
    """s' = 0.9 s + a + 0.4 ε. The policy is a = -0.3 s (β = 0), or the data's U(±0.5) (β = 1)."""
    rng = np.random.default_rng(0)
    actions, states = rng.uniform(-0.5, 0.5, (20_000, 3)), [rng.normal(0, 1.2, 20_000)]
    for action in actions.T[:2]:
        states.append(0.9 * states[-1] + action + rng.normal(0, 0.4, len(action)))
    arrays = {
        "observations": np.stack(states, 1),
        "actions": actions,
        "rewards": 0 * actions,
        "terminals": 0 * actions,
    }
    arrays["timeouts"] = np.tile([0, 0, 1], (len(actions), 1))
    dataset = Dataset({key: value.ravel() for key, value in arrays.items()})
    settings = {
        "beta": beta,
        "flow_output": "velocity",
        "flow_steps": 24,
        "total_steps": 1500,
        "learning_rate": 0.01,
    }
    settings |= {
        "gamma": 0.9,
        "lambda_final": 0.7,
        "schedule_fraction": 0,
        "policy_noise": 0,
        "activation": "gelu",
    }
    agent, (centre, scale) = (
        make_agent(dataset, **SMALL | {"width": 32, "batch_size": 256} | settings),
        (dataset.units.observation_centre, dataset.units.observation_scale),
    )
    agent.ema.actor.act = lambda state, *_: agent.actions(
        (-0.3 * (centre + scale * state)).clamp(-0.99, 0.99)
    )
    fitted(dataset, agent)
    gain, added_variance = (0.9, 0.16 + 1 / 12) if beta else (0.6, 0.16)
    assert agent.final_k_max == 4
    for s, a in [(1.0, 0.3), (-1.0, 0.0)]:
        mean, variance = 0.9 * s + a, 0.16
        for n in range(1, 5):
            samples, terminal = agent.predict(np.full((4000, 1), s), np.full((4000, 1), a), n)
            assert samples.mean() == pytest.approx(mean, abs=0.1)
            assert samples.std() == pytest.approx(math.sqrt(variance), rel=0.15)
            assert not terminal.any()
            mean, variance = gain * mean, gain**2 * variance + added_variance


@slow
def test_by_default_a_jump_goes_where_the_policy_goes_and_keeps_out_of_walls():
    """Without the guide, or with Adam, it falls short: docs/results.md has the figures."""
    s = maze_values.places(3000, np.random.default_rng(0))
    agent, errors = maze_values.learn(3, s, algo="uhm")
    reach, in_walls = maze_values.jumps(agent, s)
    assert 0.9 < reach < 1.1 and in_walls < 0.03 and errors[-1] < 3


@slow
def test_the_point_mazes_flow_keeps_its_jumps_inside_small_pens():
    """Random walks in 16 closed pens, each 1 wide, between walls as thick. None ever gets out."""
    rng = np.random.default_rng(0)
    pens, actions = 2 * rng.integers(0, 4, (400, 1, 2)), rng.uniform(-1, 1, (400, 100, 2))
    path = [rng.uniform(-0.5, 0.5, (400, 2))]
    for action in actions.swapaxes(0, 1)[:-1]:
        path.append((path[-1] + 0.2 * action).clip(-0.5, 0.5))
    states, actions = (pens + np.stack(path, 1)).reshape(-1, 2), actions.reshape(-1, 2)
    zeros, timeouts = np.zeros(len(states)), np.arange(len(states)) % 100 == 99
    arrays = {"observations": states, "actions": actions, "timeouts": timeouts}
    dataset = Dataset(arrays | {"rewards": zeros - 1, "terminals": zeros})
    args = Args("pointmaze-medium-navigate", total_steps=1500, device="cpu")
    with uhm.isolated(args.seed):
        fitted(dataset, agents.make_agent(args, dataset.units)).save("agent.pt")
        futures, _ = uhm.load("agent.pt").predict(states, actions, 20)
    from_centre = np.abs(futures - pens.repeat(100, 0)[:, 0]).max(1)
    moved = np.abs(futures - states).mean() / np.abs(np.stack(path[20:]) - path[:-20]).mean()
    assert np.mean(from_centre > 0.6) < 0.03  # The offset flow, with no sines, gives 0.39.
    assert 0.6 < moved < 1.1  # They do move, although three Euler steps lose some spread.


@pytest.fixture(scope="module")
def chain():
    return Dataset(chain_arrays())


@slow
def test_model_learns_the_chains_modes_and_absorbed_mass(chain):
    settings = {
        "gamma": 0.9,
        "lambda_final": 0.7,
        "schedule_fraction": 0,
        "flow_steps": 16,
        "total_steps": 2500,
    }
    settings |= {"learning_rate": 0.01, "batch_size": 256, "depth": 3, "width": 40}
    agent = fitted(chain, make_agent(chain, **SMALL | settings))
    for start, n in itertools.product(range(4), range(1, agent.final_k_max + 1)):
        states, terminal = agent.predict(
            np.tile(np.eye(4)[start], (2000, 1)), np.zeros((2000, 1)), n
        )
        assert distance_from_the_chain(states, terminal, start, n) <= 0.15, (start, n)


@slow
@pytest.mark.parametrize("algo", ALGOS)
def test_critic_learns_the_chains_values(chain, algo):
    settings = {
        "algo": algo,
        "gamma": 0.9,
        "total_steps": 1500,
        "flow_steps": 4,
        "alpha": 1,
    }
    settings |= {"learning_rate": 0.01, "width": 32}
    check_chain_values(fitted(chain, make_agent(chain, **SMALL | settings)), 0.9)


@slow
def test_cpu_preset_learns_the_chains_values(chain):
    args = Args(device="cpu", gamma=0.9, total_steps=1200, width=64)
    check_chain_values(fitted(chain, agents.make_agent(args, chain.units)), 0.9)


@slow
@pytest.mark.parametrize("name", worlds.FIELDS)
def test_default_settings_give_true_values_and_a_good_policy(name):
    log = worlds.FIELDS[name].log(seed=0)
    agent = uhm.train(requests.parse([*true_values.SIZE, "--device", "cpu"]), log)
    figures = true_values.measure(agent, worlds.FIELDS[name], log)
    assert figures["Q's error"] <= 0.08, figures
    assert figures["regret"] <= 0.2, figures
    assert figures["past feasible"] <= 0.05 and figures["round the pit"] <= 0.1, figures


@slow
def test_default_settings_give_a_step_its_true_spread():
    rng = np.random.default_rng(0)
    s, a = rng.uniform(-1, 1, (2, 20_000))
    arrays = {"observations": s, "actions": a, "rewards": -np.ones_like(s), "terminals": 0 * s}
    arrays["next_observations"] = 0.8 * s + 0.3 * a + rng.normal(0, 0.2, len(s))
    agent = uhm.train(Args(device="cpu", total_steps=1200, width=32), arrays)
    futures, ends = agent.predict(np.full((5000, 1), 0.5), np.zeros((5000, 1)), 1)
    assert futures.std() == pytest.approx(0.2, rel=0.15) and ends.mean() < 0.01
    assert futures.mean() == pytest.approx(0.4, abs=0.03)


@slow
def test_critic_resolves_small_differences_near_minus_1000():
    """Two states alternate. Their values differ by a quarter."""
    states = np.arange(2001) % 2
    arrays = {"observations": states, "rewards": -0.75 - 0.5 * states, "terminals": 0 * states}
    dataset = Dataset(arrays | {"actions": np.random.default_rng(0).uniform(-1, 1, len(states))})
    settings = {
        "gamma": 0.999,
        "total_steps": 600,
        "width": 24,
        "batch_size": 512,
        "flow_steps": 2,
    }
    settings["round_binary"] = True  # This γ would magnify the flow's blur 1000 times.
    values = fitted(dataset, make_agent(dataset, **SMALL | settings)).value(
        np.array([[0], [1]]), np.zeros((2, 1))
    )
    np.testing.assert_allclose(
        values, np.linalg.solve([[1, -0.999], [-0.999, 1]], [-0.75, -1.25]), rtol=0.02
    )
    assert values[0] - values[1] == pytest.approx(0.5 / 1.999, rel=0.25)


@slow
@pytest.mark.parametrize(("alpha", "arrives"), [(0.01, True), (1000, False)])
def test_actor_reaches_a_goal_that_cloning_walks_away_from(alpha, arrives):
    rng = np.random.default_rng(0)
    here, push = rng.uniform(-1, 1, 20_000), rng.uniform(-50, 30, 20_000)  # mostly leftwards
    there = np.maximum(here + push / 100, -1)
    arrays = {
        "observations": here,
        "actions": push,
        "rewards": -np.ones_like(here),
        "next_observations": there,
    }
    dataset = Dataset(arrays | {"terminals": there > 1})
    agent = fitted(
        dataset, make_agent(dataset, **SMALL | {"alpha": alpha, "gamma": 0.9, "total_steps": 600})
    )
    position = np.linspace(-0.9, 0.8, 10)[:, None]
    for _ in range(10):  # Seven full pushes cross the whole line.
        position = np.where(
            position > 1, position, np.maximum(position + agent.act(position) / 100, -1)
        )
    assert np.all((position > 1) == arrives)
