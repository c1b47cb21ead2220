"""The harness: the horizon measure's maths, and short training runs under both presets.

It needs only uhm.py. tests/ has the checks of the loss, the data, runs and the extras.
"""

import itertools
import json
import math
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import uhm

PRESETS = ["cpu", "paper"]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("urllib.request.urlopen", mock.Mock(side_effect=ConnectionError))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)  # Bit-for-bit comparisons need equal thread counts.
    torch.manual_seed(0)


def same_weights(first, second):
    return all(
        torch.equal(a, b)
        for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


# ===== The horizon measure ========================================================================

EDGES = [
    (0, 0.99, 0.2),
    (0.8, 0.99, 0.2),
    (0.9, 0.999, 1e-8),
    (0.5, 0.5, 1 / 16),
    (0.8, 0, 0.2),
    (0.99, 0.999, 1),
]
SWEEP = EDGES + np.random.default_rng(0).uniform([0, 0.5, 0.01], [0.95, 1, 0.6], (20, 3)).tolist()


def double(value):
    return torch.tensor(value, dtype=torch.float64)


def least_horizon(lam, gamma, q):
    return next(k for k in itertools.count(1) if (lam * gamma) ** k <= q)


def winsorized_nu(lam, gamma, k_max):
    return np.array(
        [(lam * gamma) ** (k - 1) * (1 - lam if k < k_max else 1) for k in range(1, k_max + 1)]
    )


def xi_by_definition(nu, gamma):
    return np.array(
        [gamma**k - nu[: k + 1] @ gamma ** np.arange(k, -1.0, -1) for k in range(len(nu))]
    )


@pytest.mark.parametrize(("lam", "gamma", "q"), SWEEP)
def test_measure_and_weights_follow_their_definitions(lam, gamma, q):
    k_max = uhm.max_horizon(double(lam), gamma, q)
    assert (
        k_max == uhm.max_horizon(torch.tensor(float(lam)), gamma, q) == least_horizon(lam, gamma, q)
    )
    k = torch.arange(1, k_max + 4, dtype=torch.float64)
    xi, nu, chance = (part.numpy() for part in uhm.horizon_measure(k, double(lam), gamma, k_max))
    assert nu.min() >= 0 and nu.sum() <= 1 + 1e-12
    assert chance.sum() == pytest.approx(1)
    np.testing.assert_allclose(nu, [*winsorized_nu(lam, gamma, int(k_max)), 0, 0, 0], atol=1e-12)
    np.testing.assert_allclose(xi, xi_by_definition(nu, gamma), atol=1e-12)


@pytest.mark.parametrize(("lam", "gamma", "q"), SWEEP)
def test_sampled_horizons_fit_their_distribution(lam, gamma, q):
    lam, count = torch.tensor(float(lam)), 50_000
    k_max = uhm.max_horizon(lam, gamma, q)
    quantiles = torch.cat([torch.arange(count) / count, torch.tensor([1 - 2**-24])])  # rand's ends
    n = uhm.sample_horizon(quantiles, lam, gamma, k_max)
    assert n.min() == 1 and n.max() <= k_max
    chance = uhm.horizon_measure(torch.arange(1, k_max + 1), lam, gamma, k_max)[2]
    np.testing.assert_allclose(
        n.long().bincount(minlength=int(k_max) + 1)[1:] / count, chance, atol=3 / count
    )


@pytest.mark.parametrize("final", [0, 0.5, 0.8, 0.9, 0.99])
def test_schedule_grows_the_effective_horizon_linearly(final):
    lam = uhm.scheduled_lambda(torch.linspace(0, 1, 11, dtype=torch.float64), final)
    assert (lam[0], lam[-1]) == (0, final)
    np.testing.assert_allclose(1 / (1 - lam), np.linspace(1, 1 / (1 - final), 11))


# ===== The ν-Bellman operator =====================================================================


def random_chain(rng, states=6, actions=3):
    """A random MDP under a random policy: the matrix from (s, a) to (s', a'), and the rewards."""
    moves = rng.dirichlet(np.full(states, 0.3), states * actions)
    policy = rng.dirichlet(np.ones(actions), states)
    return (moves[:, :, None] * policy).reshape(len(moves), -1), rng.normal(size=len(moves))


def backup(step, rewards, q, nu, gamma, xi=None):
    """The operator for a ν of finite support. Beyond it ξ decays by γ: a geometric series."""
    xi = xi_by_definition(nu, gamma) if xi is None else xi
    total, power = 0, np.eye(len(step))
    for reward_weight, value_weight in zip(xi, nu, strict=True):
        power = power @ step
        total = total + power @ (reward_weight * rewards + value_weight * q)
    tail = (
        xi[-1] * gamma * power @ step @ np.linalg.solve(np.eye(len(step)) - gamma * step, rewards)
    )
    return rewards + gamma * (total + tail)


@pytest.mark.parametrize("kind", ["winsorized", "n-step", "td-lambda", "random"])
@pytest.mark.parametrize("seed", range(3))
def test_operator_contracts_to_the_policys_q(kind, seed):
    rng, gamma, lam, xi = np.random.default_rng(seed), 0.95, 0.8, None
    step, rewards = random_chain(rng)
    if kind == "winsorized":
        xi, nu, _ = map(
            np.asarray, uhm.horizon_measure(double(range(1, 9)), double(lam), gamma, double(6))
        )
    elif kind == "n-step":
        nu = np.array([0, 0, 0, gamma**3])
    elif kind == "td-lambda":
        nu = (1 - lam) * (lam * gamma) ** np.arange(150)
    else:
        nu = rng.dirichlet(np.ones(7))[:-1]
    truth = np.linalg.solve(np.eye(len(step)) - gamma * step, rewards)
    np.testing.assert_allclose(backup(step, rewards, truth, nu, gamma, xi), truth, atol=1e-9)
    for error in [
        rng.normal(size=len(step)),
        np.ones(len(step)),
    ]:  # A constant error attains the bound.
        remaining = np.abs(backup(step, rewards, truth + error, nu, gamma, xi) - truth).max()
        assert remaining <= gamma * nu.sum() * np.abs(error).max() + 1e-9
    assert remaining == pytest.approx(gamma * nu.sum())


def test_gamma_mve_is_td_lambda():
    rng, gamma, model_gamma = np.random.default_rng(0), 0.95, 0.7
    step, rewards = random_chain(rng)
    q = rng.normal(size=len(step))
    geometric_model = (
        (1 - model_gamma) * step @ np.linalg.inv(np.eye(len(step)) - model_gamma * step)
    )
    mve = rewards + geometric_model @ (model_gamma * rewards + (gamma - model_gamma) * q) / (
        1 - model_gamma
    )
    xi, nu, _ = uhm.horizon_measure(
        double(range(1, 150)), double(model_gamma / gamma), gamma, double(math.inf)
    )
    np.testing.assert_allclose(
        backup(step, rewards, q, nu.numpy(), gamma, xi.numpy()), mve, atol=1e-9
    )


# ===== Short runs on a chain whose values are known ===============================================

CHAIN = np.array(
    [
        [0, 0.7, 0.3, 0, 0],
        [0, 0, 0, 1, 0],
        [0.5, 0, 0, 0, 0.5],
        [0.8, 0, 0, 0, 0.2],
        [0, 0, 0, 0, 1],
    ]
)
CHAIN_REWARDS = np.array([-1, -2, -0.5, -1.5])


def chain_dataset():
    """One long walk, which begins anew whenever it has reached the terminal state 4."""
    rng, path = np.random.default_rng(0), [0]
    while len(path) < 20_000:
        path.append(rng.integers(4) if path[-1] == 4 else rng.choice(5, p=CHAIN[path[-1]]))
    path = torch.tensor(path)
    successors = (torch.arange(20_000) + (path != 4)).clamp(max=19_999)
    states = uhm.augment(torch.cat([torch.eye(4), torch.ones(1, 4)])[path], path == 4)
    rewards = torch.tensor([*CHAIN_REWARDS, 0]).float()[path]
    return uhm.AugmentedDataset(states, successors, 2 * torch.rand(20_000, 1) - 1, rewards)


def check_chain_values(agent, gamma):
    truth = np.linalg.solve(np.eye(4) - gamma * CHAIN[:4, :4], CHAIN_REWARDS)
    np.testing.assert_allclose(agent.value(np.eye(4), np.zeros((4, 1))), truth, rtol=0.1)


@pytest.mark.parametrize(("preset", "optimizer"), [("cpu", "soap"), ("paper", "adam")])
def test_a_short_run_learns_the_chains_values_rewards_and_endings(preset, optimizer):
    small = {"width": 32, "reward_width": 16, "depth": 3, "batch_size": 128, "flow_steps": 6}
    quick = {"total_steps": 700, "learning_rate": 0.01, "ema_rate": 0.1, "decay_fraction": 0.6}
    args = uhm.Args("scene-play", preset=preset, device="cpu", gamma=0.9, alpha=1, **small, **quick)
    args.optimizer = optimizer  # With Adam, so short a run leaves the offset flow underfit.
    args.goal_fraction = 0.0  # Extra rows would make an ending by chance look likelier.
    dataset = chain_dataset()
    agent = uhm.Agent(args, dataset.units)
    for _ in range(args.total_steps):
        agent.update(dataset.sample(agent))

    check_chain_values(agent, 0.9)
    rewards = agent.predict_reward(np.eye(4), np.zeros((4, 1)))
    np.testing.assert_allclose(rewards, CHAIN_REWARDS, atol=0.05)
    _, has_ended = agent.predict(np.eye(4)[[1, 2] * 1000], np.zeros((2000, 1)), 1)
    np.testing.assert_allclose(has_ended.reshape(-1, 2).mean(0), CHAIN[1:3, 4], atol=0.15)


# ===== Short runs on the real puzzle ==============================================================


@pytest.fixture(scope="module")
def puzzle_folder(tmp_path_factory):
    """Two episodes of random actions, in the form of OGBench's file."""
    env, rng, rows = uhm.make_env("puzzle-3x3-play", 4), np.random.default_rng(0), []
    for seed in range(2):
        observation, _ = env.reset(seed=seed)
        for step in range(50):
            action = rng.uniform(-1, 1, 5)
            following, *_, info = env.step(action)
            physics = info["prev_qpos"], info["prev_button_states"]
            rows.append((observation, action, step == 49, *physics))
            observation = following
    keys = "observations", "actions", "terminals", "qpos", "button_states"
    folder = tmp_path_factory.mktemp("data")
    np.savez(
        folder / "puzzle-3x3-play-v0.npz", **dict(zip(keys, zip(*rows, strict=True), strict=True))
    )
    return folder


@pytest.mark.parametrize("preset", PRESETS)
def test_a_run_on_the_puzzle_is_scored_stopped_continued_and_loaded(preset, puzzle_folder, capsys):
    settings = {"total_steps": 20, "width": 16, "reward_width": 16, "batch_size": 32}
    settings |= {"eval_every": 20, "eval_episodes": 1, "log_every": 5, "device": "cpu"}
    settings |= {"checkpoint_every": 4}
    args = uhm.Args("puzzle-3x3-play", preset=preset, dataset_dir=puzzle_folder, **settings)
    update = uhm.Agent.update

    def interrupted(agent, *inputs):
        if agent.step == 14:
            raise KeyboardInterrupt
        return update(agent, *inputs)

    with mock.patch.object(uhm.Agent, "update", interrupted), pytest.raises(KeyboardInterrupt):
        uhm.train(args)
    (folder,) = Path("runs").iterdir()
    assert uhm.load(folder).step == 12
    capsys.readouterr()
    continued = uhm.train(args)
    lines = capsys.readouterr().out.splitlines()
    assert "puzzle-3x3-play-task4" in lines[0] and f"{preset} preset" in lines[0]
    assert lines[1:3] == ["data    unofficial; 100 rows", "updates 20 on cpu, 12 done"]
    assert lines[-1].startswith("score   success") and lines[-1].endswith(str(folder))

    # Twenty updates solve nothing, and each of the 500 steps costs the buttons that are wrong.
    result = json.loads((folder / "result.json").read_text())
    assert result["success"] == 0 and -9 * 500 <= result["return"] <= -500
    args.run_dir, args.eval_episodes = "unbroken", 0
    assert same_weights(uhm.train(args), continued) and same_weights(uhm.load(folder), continued)
