"""Checks the method against answers known by other means. docs/method.md lists them.

pytest test_uhm.py -m "not slow"    the quick checks
pytest test_uhm.py -m gpu           the checks that need a CUDA device (and no simulator)

tests/ has those of data, runs, files and the extras.
"""

import contextlib
import copy
import functools
import itertools
import math
import os
import pickle
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import uhm
from experiments import true_values, worlds
from uhm import Agent, Args, Dataset
from uhm_extras import agents
from uhm_extras.data.formats import flat_arrays

ROOT = Path(__file__).parent
ALGOS = ["uhm", "td", "dtd", "mbtd", "ghm"]
TINY = {
    "device": "cpu",
    "precision": "fp32",
    "width": 16,
    "reward_width": 16,
    "depth": 2,
    "batch_size": 32,
}
TINY |= {"schedule_fraction": 1}
SMALL = TINY | {
    "width": 48,
    "batch_size": 128,
    "learning_rate": 3e-3,
    "ema_rate": 0.1,
    "activation": "gelu",
}
UNAIDED = {"flow_output": "offset", "clip_futures": False, "clip_values": False}
UNAIDED |= {"alpha_unit": "return", "alpha": 0.03, "waves": False}
SMALL |= UNAIDED | {"goal_fraction": 0, "round_binary": False}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)  # Bit-for-bit comparisons need equal thread counts.
    torch.manual_seed(0)


def episodes(lengths=(5, 1, 7, 4, 6, 3) * 4):
    """D4RL-style arrays of values that every number type holds exactly.

    Every other episode terminates. An observation is two numbers and a switch.
    """
    rng, rows = np.random.default_rng(0), []
    for index, length in enumerate(lengths):
        path = rng.integers(0, [100, 100, 2], (length + 1, 3))
        for t in range(length):
            ends = t == length - 1
            rows.append(
                (
                    path[t],
                    rng.integers(0, 5, 2),
                    rng.integers(1, 9),
                    path[t + 1],
                    ends > index % 2,
                    ends & index,
                )
            )
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    return {
        key: np.array(column, np.float32)
        for key, column in zip(keys, zip(*rows, strict=True), strict=True)
    }


@contextlib.contextmanager
def failing_save(step, error):
    """Raise in the middle of writing the checkpoint of this step."""
    save = Agent.save

    def failing(agent, *args, **kwargs):
        with mock.patch.object(os, "fsync", side_effect=error if agent.step == step else None):
            save(agent, *args, **kwargs)

    with mock.patch.object(Agent, "save", failing):
        yield


def make_agent(dataset, **settings):
    torch.manual_seed(0)
    return agents.make_agent(Args(**TINY | settings), dataset.units)


def changed(args, **settings):
    return Args(**vars(args) | settings)


def fitted(dataset, agent):
    for _ in range(agent.args.total_steps):
        agent.update(dataset.sample(agent))
    return agent


def same_weights(first, second):
    return all(
        torch.equal(a, b)
        for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


def command(*words, script=ROOT / "uhm.py", **options):
    return subprocess.run(
        [sys.executable, script, *map(str, words)], capture_output=True, text=True, **options
    )


class Stub(nn.Module):
    """A known function in a network's place."""

    def __init__(self, function):
        super().__init__()
        self.forward = function


def standard_batch(agent, dataset, rows=None):
    return agent.standardise(dataset.batch(dataset.rows if rows is None else rows))


def targets(agent, batch, noise, progress):
    """G for each row, from the critic loss's gradient, and the future x1 and the n behind it."""
    q = torch.zeros(2, len(batch.reward), requires_grad=True)
    with (
        mock.patch.object(agent.critic, "forward", lambda *_: q),
        mock.patch.object(agent.actor, "loss", lambda *_: torch.zeros(())),
        mock.patch.object(agent, "flow_error", wraps=agent.flow_error) as spy,
    ):
        loss, _ = agent.losses(batch, noise, torch.tensor(progress))
    return -torch.autograd.grad(loss, q)[0][0] * q.shape[1], *spy.call_args.args[2:]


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
    weights = uhm.horizon_weights(k[:-3], double(lam), gamma, k_max)
    np.testing.assert_allclose(
        torch.stack(weights), np.stack([xi, nu])[:, :-3] / chance[:-3], atol=1e-12
    )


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


class TableWorld:
    """Four states and a goal, two actions, and episodes of five steps from a random policy."""

    goal, length = 4, 5

    def __init__(self, layout):
        rng, count = np.random.default_rng(1), 60_000
        self.moves = rng.dirichlet([0.6, 0.6, 0.6, 0.6, 0.4], (5, 2))
        self.rewards, self.policy = rng.uniform(-3, -0.5, (5, 2)), np.array([0, 1, 1, 0, 1])
        # These two are wrong at the goal, where they must never be used.
        self.reward_net, self.q = self.rewards + rng.normal(size=(5, 2)), rng.normal(-4, 4, (5, 2))
        actions, states = (
            rng.integers(2, size=(count, self.length + 1)),
            [rng.integers(4, size=count)],
        )
        for action in actions.T[:-1]:  # The data walks out of the goal again, as OGBench's does.
            states.append(
                (rng.random((count, 1)) > self.moves[states[-1], action].cumsum(1)).sum(1)
            )
        states, times = np.stack(states, 1), np.tile(np.arange(self.length + 1), (count, 1))
        arrays = {
            "observations": states,
            "actions": actions - 0.5,
            "rewards": self.rewards[states, actions],
        }
        if layout == "ogbench":
            keep = times >= 0
            arrays |= {"masks": states != self.goal, "terminals": times == self.length}
            arrays["rewards"] = arrays["rewards"] * arrays["masks"]
        else:
            keep, following = (
                (np.cumsum(states == self.goal, 1) == 0) & (times < self.length),
                np.roll(states, -1, 1),
            )
            arrays |= {"next_observations": following, "terminals": following == self.goal}
            arrays["timeouts"] = times == self.length - 1
        kept = {key: value[keep] for key, value in arrays.items()}
        self.dataset = Dataset(flat_arrays(kept, as_stated=True))  # It mixes like shuffled rows.
        self.states, self.actions, self.times = states[keep], actions[keep], times[keep]
        self.moves[self.goal] = np.eye(5)[self.goal]
        self.on_policy, self.on_data = self.moves[range(5), self.policy], self.moves.mean(1)

    def model(self, n):
        return self.moves @ np.linalg.matrix_power(self.on_policy, n - 1)

    def stand_in(self, agent, lam):
        units, decay = self.dataset.units, lam * agent.args.gamma
        models = [self.model(n) for n in range(1, 20)]
        if getattr(agent.args, "algo", "uhm") == "ghm":
            models = [(1 - decay) * self.moves @ np.linalg.inv(np.eye(5) - decay * self.on_policy)]
        models = torch.tensor(np.array(models)).cumsum(-1)

        def index(state):
            return (state[:, 0] * units.observation_scale + units.observation_centre).round().long()

        def table(values):
            values = torch.tensor(values / units.reward_scale).float()
            return lambda state, action: values[index(state), (action[:, 0] > 0).long()]

        def velocity(
            x0, tau, state, action, n
        ):  # One Euler step lands on a draw from the exact model.
            cumulative = models[n.long() - 1, index(state), (action[:, 0] > 0).long()]
            drawn = (torch.special.ndtr(x0[:, :1]) > cumulative[:, :-1]).sum(1)
            position = (drawn - units.observation_centre) / units.observation_scale
            return torch.stack([position, uhm.FLAG * (drawn == self.goal)], 1) - x0

        q, reward = table(self.q), table(self.reward_net)
        actions = torch.tensor(self.policy - 0.5).float()
        actions = (actions - units.action_centre) / units.action_scale
        agent.ema["actor"].act = lambda state, critic, noise: actions[index(state), None]
        agent.ema["critic"] = Stub(lambda *pair: torch.stack([q(*pair) - 1, q(*pair) + 1]))
        if "flow" in agent.ema:
            agent.ema["flow"].forward = velocity
            agent.reward = Stub(lambda *pair: reward(*pair)[:, None])

    def exact_backup(self, algo, lam, gamma, k_max, beta, steps_left):
        """(T Q)(s, a), for a row that is `steps_left` steps from its timeout."""
        cap = {"td": 1, "dtd": min(k_max, steps_left), "ghm": 100}.get(algo, k_max)
        nu, alive = winsorized_nu(lam, gamma, cap), np.arange(5) != self.goal
        reward = self.rewards.mean(1) if algo == "dtd" else self.reward_net[range(5), self.policy]
        total, reached = 0, self.moves
        for k, (xi_k, nu_k) in enumerate(zip(xi_by_definition(nu, gamma), nu, strict=True)):
            total = total + reached @ (
                alive * (xi_k * reward + nu_k * self.q[range(5), self.policy])
            )
            data_share = 1 if algo == "dtd" else beta * (k == 0)
            reached = reached @ (data_share * self.on_data + (1 - data_share) * self.on_policy)
        return alive[:, None] * (self.rewards + gamma * total)


@pytest.fixture(scope="module", params=["d4rl", "ogbench"])
def world(request):
    return request.param, TableWorld(request.param)


@pytest.mark.parametrize("beta", [0, 0.7])
@pytest.mark.parametrize("algo", ALGOS)
def test_mean_target_is_the_exact_backup(world, algo, beta):
    layout, world = world
    gamma, progress, lam = 0.9, 0.5, 2 / 3  # 1 / (1 - λ) is halfway from 1 to 5.
    settings = UNAIDED | {
        "flow_steps": 1,
        "flow_output": "velocity",
        "policy_noise": 0,
        "width": 1,
        "depth": 1,
    }
    agent = make_agent(
        world.dataset, algo=algo, gamma=gamma, lambda_final=0.8, beta=beta, **settings
    )
    world.stand_in(agent, lam)
    rows = world.dataset.rows
    batch = standard_batch(agent, world.dataset)
    sampled = (
        targets(agent, batch, agent.draw_noise(len(rows)), progress)[0].numpy()
        * agent.units.reward_scale
    )
    states, actions, left = (
        world.states[rows],
        world.actions[rows],
        world.length - world.times[rows],
    )
    assert np.all(sampled[states == world.goal] == 0)
    for steps_left in range(1, world.length + 1):
        mixing = (
            0 if (layout, steps_left) == ("d4rl", 1) else beta
        )  # No a' was recorded before a timeout.
        exact = world.exact_backup(
            algo, lam, gamma, least_horizon(lam, gamma, 0.2), mixing, steps_left
        )
        for pair in itertools.product(range(4), range(2)):
            group = sampled[(states == pair[0]) & (actions == pair[1]) & (left == steps_left)]
            assert abs(group.mean() - exact[pair]) < 4.5 * group.std() / math.sqrt(len(group))


# ===== Wiring =====================================================================================


def scrambled(agent):
    """Make every network differ from its EMA, and give outputs large enough for faults to show."""
    with torch.no_grad():
        for weight in agent.parameters():
            weight += 0.3 * torch.randn_like(weight)
        if "flow" in agent.ema:
            agent.ema["flow"].net.head.bias[-1] += 1.5  # so that some generated states are terminal
    return agent


def losses_row_by_row(agent, batch, noise, progress):
    """UHM's four losses, from the formulas alone, calling nothing of uhm.py but its plain MLPs."""
    args, units, totals = agent.args, agent.units, {"flow": 0, "critic": 0, "reward": 0, "actor": 0}
    lam = progress * args.lambda_final / (1 - (1 - progress) * args.lambda_final)
    decay, k_max = lam * args.gamma, least_horizon(lam, args.gamma, args.tail_mass)
    steps, offset = 1 / (1 - args.gamma * (1 - units.terminal_rate)), args.flow_output == "offset"
    scale = max(units.reward_size * steps, 4)

    def q(critic, s, a):
        return torch.cat(
            [steps * units.mean_reward + 0.05 * scale * twin(s[:-1], a) for twin in critic.twins]
        )

    def policy(s, eps):
        return (agent.ema["actor"](s[:-1]).tanh() + (args.policy_noise * eps).clip(-0.5, 0.5)).clip(
            -1, 1
        )

    def velocity(flow, x, tau, s, a, n):
        output = flow.net(x, torch.tensor([tau]), s, a, torch.tensor([math.log(n)]))
        return (output - x) / (1 - tau) if offset else output

    states = torch.cat([batch.observation, 4.0 * batch.absorbed[:, None]], 1)
    next_states = torch.cat([batch.next_observation, 4.0 * batch.terminal[:, None]], 1)
    rows = states, batch.action, batch.reward, next_states, batch.next_action, batch.has_next_action
    for i, (s, a, r, s1, a1, has_a1) in enumerate(zip(*rows, strict=True)):
        n, x0, tau = 1, noise.x0[i], float(noise.tau[i])
        while n < k_max and noise.horizon[i] >= 1 - decay**n:
            n += 1
        with torch.no_grad():
            x1 = s1
            if n > 1 and s1[-1] == 0:
                mixed, x1 = (
                    a1 if has_a1 and noise.coin[i] < args.beta else policy(s1, noise.action[0, i]),
                    x0,
                )
                for k in range(args.flow_steps):
                    x1 = (
                        x1
                        + velocity(agent.ema["flow"], x1, k / args.flow_steps, s1, mixed, n - 1)
                        / args.flow_steps
                    )
                x1 = s1 + units.stride * x1 if offset else x1
                x1[2] = math.copysign(3, x1[2]) if args.round_binary else x1[2]
                x1[-1] = 4 if x1[-1] > 2 and args.terminal_flag else 0
            w_xi, w_nu = (0, 1) if n == k_max else (lam / (1 - decay), (1 - lam) / (1 - decay))
            a_e = policy(x1, noise.action[1, i])
            ahead = (
                w_xi * agent.reward(x1[:-1], a_e)[0] + w_nu * q(agent.ema["critic"], x1, a_e).mean()
            )
            target = r if x1[-1] else r + args.gamma * ahead
        end = (x1 - s) / units.stride if offset else x1
        error = velocity(agent.flow, (1 - tau) * x0 + tau * end, tau, s, a, n) - (end - x0)
        mu = agent.actor(s[:-1]).tanh()
        totals["flow"] += (error**2).sum() * ((1 - tau) ** 2 if offset else 1)
        totals["critic"] += ((q(agent.critic, s, a) - target) ** 2).mean()
        totals["reward"] += (agent.reward(s[:-1], a)[0] - r) ** 2
        totals["actor"] += (
            args.alpha * ((mu - a) ** 2).sum() - q(agent.critic, s, mu).mean() / scale
        )
    return {name: total / len(batch.reward) for name, total in totals.items()}


@pytest.mark.parametrize(
    "settings",
    [
        {"preset": "paper", "flow_output": "velocity"},
        {"preset": "cpu"},
        {"beta": 0},
        {"beta": 1},
        {"tail_mass": 1e-8},
        {"lambda_final": 0},
    ]
    + [
        {"terminal_flag": False},
        {"schedule_fraction": 0},
        {"schedule_fraction": 0.9},
        {"schedule_fraction": 0.5},
    ],
    ids=str,
)
def test_loss_and_gradients_equal_the_formulas_row_by_row(settings):
    dataset = Dataset(episodes())
    agent = scrambled(make_agent(dataset, gamma=0.9, policy_noise=0.4, **UNAIDED | settings))
    batch, noise = standard_batch(agent, dataset), agent.draw_noise(len(dataset.rows))
    total, metrics = agent.losses(batch, noise, torch.tensor(0.7))
    total.backward()
    expected = losses_row_by_row(
        agent, batch, noise, min(0.7 / max(agent.args.schedule_fraction, 1e-9), 1)
    )
    assert total.item() == pytest.approx(sum(expected.values()).item(), rel=1e-4)
    for name, loss in expected.items():
        assert metrics[name.replace("flow", "model") + "_loss"] == pytest.approx(
            loss.item(), rel=1e-4
        )
        weights = list(getattr(agent, name).parameters())  # Each gets its own loss's gradient.
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            torch.testing.assert_close(
                weight.grad, gradient, rtol=0, atol=1e-4 * gradient.abs().max().item()
            )
    assert all(weight.grad is None for weight in agent.ema.parameters())


@pytest.mark.parametrize("algo", ALGOS)
def test_lambda_zero_gives_the_one_step_target(algo):
    dataset = Dataset(episodes())
    agent = scrambled(make_agent(dataset, algo=algo, lambda_final=0, policy_noise=0, **UNAIDED))
    batch = agent.standardise(dataset.sample(agent))
    action = agent.ema["actor"](batch.next_observation).tanh()
    value = agent.ema["critic"](batch.next_observation, action).mean(0)
    expected = batch.reward + agent.args.gamma * value * ~batch.terminal
    torch.testing.assert_close(targets(agent, batch, agent.draw_noise(32), 1.0)[0], expected)


@pytest.mark.parametrize("algo", ["uhm", "mbtd", "ghm"])
def test_each_model_is_taught_its_own_target(algo):
    dataset = Dataset(episodes())
    agent = scrambled(make_agent(dataset, algo=algo))
    batch = agent.standardise(dataset.sample(agent))
    next_state = uhm.augment(batch.next_observation, batch.terminal)
    with mock.patch.object(agent.flow, "error", wraps=agent.flow.error) as spy:
        _, x1, _ = targets(agent, batch, agent.draw_noise(32), 1.0)
    taught, *_, n = spy.call_args.args
    assert not torch.equal(x1, next_state)
    assert torch.equal(taught, next_state if algo == "mbtd" else x1)
    assert n.max() == (7 if algo == "uhm" else 1)


def test_an_endings_payoff_is_worth_the_same_at_every_n():
    """Steps pay -1, and the ending 10. Ending k steps on is worth γ^k 11 more than it seems."""
    arrays = episodes()
    dataset = Dataset(arrays | {"rewards": np.where(arrays["terminals"], 10, -1)})
    agent = make_agent(dataset, gamma=0.9, schedule_fraction=0, tail_mass=0.01)
    ending = dataset.rewards.argmax().repeat(20_000)
    agent.prepare(dataset.batch(dataset.rows))
    noise = agent.draw_noise(20_000)._replace(horizon=torch.arange(20_000) / 20_000)
    batch = standard_batch(agent, dataset, ending)
    assert 10 * targets(agent, batch, noise, 1.0)[0].mean() == pytest.approx(10, rel=1e-3)
    # From a step before, with R = -1 and Q = 10 at s', G has the mean -1 + γ 10.
    agent.generate = lambda x0, state, *_: uhm.augment(state[:, :-1], batch.terminal)
    agent.reward = Stub(lambda state, _: torch.zeros(len(state), 1))
    agent.ema["critic"] = Stub(lambda state, _: torch.ones(2, len(state)))
    target, _, n = targets(agent, standard_batch(agent, dataset, ending - 1), noise, 1.0)
    assert n.max() > 10 and 10 * target.mean() == pytest.approx(-1 + 0.9 * 10, rel=1e-3)


def test_alphas_unit_is_an_actions_effect_on_q():
    dataset = Dataset(episodes())
    agent = make_agent(dataset)
    batch, slopes = standard_batch(agent, dataset), []
    for stretch in (1, 100):
        agent.critic.forward = agent.ema["critic"].forward = lambda _, a, k=stretch: k * a.T[:1]
        action = batch.action.clone().requires_grad_()
        slopes.append(torch.autograd.grad(agent.frozen_q(batch, action).sum(), action)[0][0, 0])
    effect = (batch.action[:64, 0] - batch.action[:64, 0].roll(1)).abs().mean()
    floor = 1e-4 * agent.critic.scale  # for a Q that no action moves
    np.testing.assert_allclose(slopes, [1 / (effect + floor / k) for k in (1, 100)], rtol=1e-5)


def test_identical_rows_draw_independent_noise():
    dataset = Dataset(episodes())
    agent = make_agent(dataset, algo="mbtd")
    noise = agent.draw_noise(4000)
    columns = torch.cat(
        [noise.horizon[None], noise.coin[None], noise.tau.T, *noise.x0.mT, *noise.action.mT]
    )
    assert (columns.corrcoef() - torch.eye(len(columns))).abs().max() < 0.08
    np.testing.assert_allclose(columns.std(1), [12**-0.5] * 3 + [1] * (len(columns) - 3), rtol=0.06)
    agent = make_agent(dataset)
    batch = standard_batch(agent, dataset, torch.zeros(4000, dtype=torch.long))
    noise = agent.draw_noise(4000)
    assert targets(agent, batch, noise, 1.0)[2].unique().tolist() == [1, 2, 3, 4, 5, 6, 7]
    from_data = (agent.mix(batch, noise) == batch.next_action).all(1)
    assert from_data.float().mean() == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("algo", ALGOS)
def test_update_trains_every_network_and_moves_the_ema_and_schedules(algo):
    dataset = Dataset(episodes())
    agent = scrambled(
        make_agent(
            dataset, algo=algo, total_steps=4, decay_fraction=0.5, ema_rate=0.25, learning_rate=0.01
        )
    )
    built = {"critic", "actor"} | (set() if algo in ("td", "dtd") else {"flow", "reward"})
    assert {name.split(".")[0] for name, _ in agent.named_parameters()} == built | {"ema"}
    for lam, rate in [(0, 0.01), (1 / 2, 0.01), (2 / 3, 0.01), (3 / 4, 0.0025)]:
        before = {name: weight.clone() for name, weight in agent.named_parameters()}
        assert agent.update(dataset.sample(agent))["lambda"] == pytest.approx(lam)
        assert agent.optimizer.param_groups[0]["lr"] == pytest.approx(rate)
        for name, weight in agent.named_parameters():
            assert not torch.equal(weight, before[name])
            if name.startswith("ema."):
                torch.testing.assert_close(
                    weight, 0.75 * before[name] + 0.25 * agent.get_parameter(name[4:])
                )


# ===== Learning ===================================================================================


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
        dataset.units[:2],
    )
    agent.ema["actor"].act = lambda state, *_: agent.actions(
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


@functools.cache
def chain_arrays():
    """It branches, and ends in state 4. Taken for ends, its timeouts would halve Q."""
    rng, rows = np.random.default_rng(0), []
    for state in rng.integers(4, size=6000):
        for t in range(4):
            following = rng.choice(5, p=CHAIN[state])
            seen = np.eye(5)[[state, following], :4]
            rows.append(
                (*seen, rng.uniform(-1, 1, 1), CHAIN_REWARDS[state], following == 4, t == 3)
            )
            if (state := following) == 4:
                break
    keys = "observations", "next_observations", "actions", "rewards", "terminals", "timeouts"
    return dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))


@pytest.fixture(scope="module")
def chain():
    return Dataset(chain_arrays())


def distance_from_the_chain(states, terminal, start, n):
    """The total variation between samples and the state n steps on. One off every mode is wrong."""
    on_a_mode = np.abs(states - np.eye(4)[states.argmax(1)]).max(1) < 0.5
    outcomes = np.where(terminal, 4, np.where(on_a_mode, states.argmax(1), 5))
    truth = [*np.linalg.matrix_power(CHAIN, n)[start], 0]
    return np.abs(np.bincount(outcomes, minlength=6) / len(states) - truth).sum() / 2


def check_chain_values(agent, gamma):
    truth = np.linalg.solve(np.eye(4) - gamma * CHAIN[:4, :4], CHAIN_REWARDS)
    np.testing.assert_allclose(agent.value(np.eye(4), np.zeros((4, 1))), truth, rtol=0.1)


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
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("algo", ALGOS)
def test_critic_learns_the_chains_values(chain, algo, precision):
    if precision == "bf16" and algo != "uhm" and not torch.cpu._is_avx512_bf16_supported():
        pytest.skip("emulated bf16 is too slow for all five")
    settings = {
        "algo": algo,
        "precision": precision,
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
    check_chain_values(fitted(chain, Agent(args, chain.units)), 0.9)


@slow
@pytest.mark.parametrize("name", worlds.FIELDS)
def test_default_settings_give_true_values_and_a_good_policy(name):
    log = worlds.FIELDS[name].log(seed=0)
    agent = uhm.train(uhm.parse([*true_values.SIZE, "--device", "cpu"]), log)
    figures = true_values.measure(agent, worlds.FIELDS[name], log)
    # By chance endings, β's random steps cost the most, and the critic's fixed point has them.
    assert figures["Q's error"] <= (0.2 if name == "hazard" else 0.15), figures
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
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_critic_resolves_small_differences_near_minus_1000(precision):
    """Two states alternate. Their values differ by a quarter, and bf16's numbers there by 4."""
    states = np.arange(2001) % 2
    arrays = {"observations": states, "rewards": -0.75 - 0.5 * states, "terminals": 0 * states}
    dataset = Dataset(arrays | {"actions": np.random.default_rng(0).uniform(-1, 1, len(states))})
    settings = {
        "precision": precision,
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


# ===== The method block, pasted alone =============================================================


@pytest.fixture(scope="module")
def pasted():
    """The block as a module of its own, which may import only torch and the standard library."""
    module = sys.modules["pasted"] = types.ModuleType("pasted")
    exec(method_block(), vars(module))
    return module


def method_block():
    source = (ROOT / "uhm.py").read_text(encoding="utf-8")
    return source[source.index("# ===== method begins") : source.index("# ===== method ends")]


def test_the_file_and_the_block_keep_their_sizes():
    assert len((ROOT / "uhm.py").read_text(encoding="utf-8").splitlines()) <= 1100
    assert len(method_block().splitlines()) <= 350 and not re.search(r"\bAny\b", method_block())
    imported = set(re.findall(r"(?m)^(?:from|import) (\w+)", method_block()))
    assert imported - sys.stdlib_module_names == {"torch"}


def test_a_batch_takes_plain_arrays_and_any_kind_of_flag(pasted):
    for terminals in [[False, True], [0, 1], np.array([[0.0], [1.0]]), torch.tensor([0, 4])]:
        batch = pasted.Batch([1, 2], np.zeros((2, 3)), np.array([[5], [6]]), [2, 3], terminals)
        assert batch.terminal.tolist() == [False, True] and not batch.has_next_action.any()
        assert batch.observation.tolist() == [[1], [2]] and batch.reward.tolist() == [5, 6]
    batch = pasted.Batch([1, 2], [0, 0], [5, 6], [2, 3], [0, 0], next_actions=[0.5, math.nan])
    model = pasted.UHM(pasted.Hyperparameters(1, 1, width=8, reward_width=8, beta=1))
    mixed = model.mix(batch, model.draw_noise(2))
    assert mixed[0] == 0.5 and mixed[1].abs() <= 1


@slow
def test_the_pasted_method_learns_the_chains_values_and_futures(pasted):
    """With none of our aids: no scaling, no offset, no rounding and no extra rows."""
    arrays, rng = chain_arrays(), np.random.default_rng(0)
    settings = {"gamma": 0.9, "lambda_final": 0.7, "schedule_fraction": 0.2, "flow_steps": 12}
    settings |= {"width": 48, "reward_width": 16, "depth": 3, "ema_rate": 0.05}
    model = pasted.UHM(pasted.Hyperparameters(4, 1, 4000, learning_rate=0.01, **settings))
    decay = torch.optim.lr_scheduler.LinearLR(model.optimizer, 1, 0, total_iters=4000)
    keys = "observations", "actions", "rewards", "next_observations", "terminals"
    for _ in range(4000):
        rows = rng.integers(len(arrays["rewards"]), size=256)
        model.update(pasted.Batch(*(arrays[key][rows] for key in keys)))
        decay.step()

    truth = np.linalg.solve(np.eye(4) - 0.9 * CHAIN[:4, :4], CHAIN_REWARDS)
    q = model.critic(torch.eye(4), torch.zeros(4, 1)).mean(0).detach()
    np.testing.assert_allclose(q, truth, rtol=0.1)
    for start, n in itertools.product(range(4), range(1, 5)):
        state, action = torch.eye(5)[[start] * 2000], torch.zeros(2000, 1)
        x1 = model.generate(torch.randn(2000, 5), state, action, torch.full((2000,), float(n)))
        assert distance_from_the_chain(x1[:, :-1].numpy(), x1[:, -1] > 0, start, n) <= 0.15


# ===== The seams ==================================================================================


class Cloner(uhm.Actor):
    def loss(self, batch, q):
        return (self(batch.observation).tanh() - 0.5).square().mean()


class TenSteps(uhm.Measure):
    """ν(10) = γ^9, with n drawn evenly."""

    def schedule(self, progress):
        return torch.ones_like(progress), torch.full_like(progress, 10)

    def draw(self, uniform, lam, k_max):
        n = 1 + (uniform * k_max).floor()
        weight = k_max * self.settings.gamma ** (n - 1)
        return n, weight * (n < k_max), weight * (n == k_max)


def test_an_actor_that_is_passed_in_is_trained_followed_and_stored():
    dataset = Dataset(episodes())
    args = Args(**TINY, total_steps=150, learning_rate=0.01, ema_rate=0.2)
    agent = fitted(dataset, Agent(args, dataset.units, actor=Cloner))
    observations = episodes()["observations"]
    np.testing.assert_allclose(agent.act(observations), 3, atol=0.1)  # 0.5, where 0 to 4 is ±1
    torch.testing.assert_close(
        agent.ema["actor"].head.bias, agent.actor.head.bias, atol=1e-3, rtol=0
    )
    agent.save("agent.pt")
    assert same_weights(uhm.load("agent.pt", actor=Cloner), agent)
    with pytest.raises(uhm.InputError, match=r"trained with the classes \['Agent', 'Cloner'\]"):
        uhm.load("agent.pt")


@pytest.mark.parametrize("algo", ["uhm", "dtd", "mbtd"])
def test_the_measure_decides_n_the_weights_and_k_max(algo):
    """On a line that pays -1 a step, with R = -1 and Q = -3, G is known for each n."""
    rows = np.arange(3000)
    arrays = {"observations": rows, "actions": np.sin(rows), "rewards": -np.ones(3000)}
    dataset = Dataset(arrays | {"terminals": 0 * rows, "timeouts": rows % 30 == 29})
    args = Args(**TINY, **UNAIDED, algo=algo, gamma=0.9, terminal_flag=False)
    agent = agents.make_agent(args, dataset.units, measure=TenSteps)
    agent.ema["critic"] = Stub(lambda state, _: torch.full((2, len(state)), -3.0))
    agent.reward = Stub(lambda state, _: -torch.ones(len(state), 1))
    batch, noise = standard_batch(agent, dataset), agent.draw_noise(len(dataset.rows))
    target, _, n = targets(agent, batch, noise, 0.0)
    expected = -1 + 0.9**n * 10 * torch.where(n < 10, -1, -3)
    is_cut = (dataset.rows % 30 > 19) & (algo == "dtd")  # The data ends within ten steps.
    torch.testing.assert_close(target, torch.where(is_cut, -1 - 0.9 * 3, expected))
    assert n.unique().tolist() == list(range(1, 11)) and agent.final_k_max == 10
    if algo == "uhm":
        assert agent.predict([5], [0], 10)[0].shape == (1,)


@pytest.mark.parametrize("name", ["actor", "critic", "reward", "flow"])
def test_a_network_that_is_assigned_later_is_refused_since_nothing_would_train_it(name):
    dataset = Dataset(episodes())
    agent = make_agent(dataset)
    setattr(agent, name, copy.deepcopy(getattr(agent, name)))
    with pytest.raises(ValueError, match="an assigned network would not learn"):
        agent.update(dataset.sample(agent))


@pytest.mark.parametrize("algo", ALGOS)
def test_a_pickled_or_copied_agent_trains_on_as_the_original_does(algo):
    dataset = Dataset(episodes())
    agent = make_agent(dataset, algo=algo)
    agent.update(dataset.sample(agent))
    copies = [pickle.loads(pickle.dumps(agent)), copy.deepcopy(agent), agent]
    for one in copies:
        torch.manual_seed(1)
        one.update(dataset.sample(one))
    assert same_weights(copies[0], agent) and same_weights(copies[1], agent)


# ===== Speed: nothing may change but the time =====================================================


class SyncDetector(TorchDispatchMode):
    """Fails on what makes a GPU wait: scalar reads, data-dependent shapes and tensor literals."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        if op.__name__.startswith(("index.", "index_put")):
            tags = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not tags and not op.__name__.startswith(("lift_fresh", "geometric")), (
            f"{op} waits for the host"
        )
        return op(*args, **kwargs or {})


class RecordedGraph(TorchDispatchMode):
    """Stands in for a CUDA graph. Recording changes nothing, and a replay runs no Python."""

    def __init__(self):
        super().__init__()
        self.kernels, self.before = [], []

    @torch.no_grad()
    def __exit__(self, *error):
        super().__exit__(*error)
        torch.set_rng_state(self.random_state)
        for tensor, value in reversed(self.before):
            tensor.copy_(value)

    def __enter__(self):
        self.random_state = torch.get_rng_state()
        return super().__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._schema.is_mutable:
            self.before += [
                (x, x.detach().clone()) for x in tree_leaves(args) if torch.is_tensor(x)
            ]
        result = op(*args, **kwargs or {})
        if op.namespace == "aten" and not op.is_view:
            self.kernels.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.kernels:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if old is not None:
                    old.copy_(new)


def stand_in_for_cuda():
    calls = dict.fromkeys(["Stream", "stream", "synchronize"], mock.MagicMock())
    return mock.patch.multiple(
        torch.cuda, CUDAGraph=RecordedGraph, graph=lambda graph, stream: graph, **calls
    )


def trainers_updates(agent, dataset, compile=False, capture=False):
    dataset.to(agent.args.device)
    return uhm.updates(
        lambda losses: agent.update(dataset.sample(agent), losses), agent.losses, compile, capture
    )


def run_for(dataset, steps, compile=False, capture=False, **settings):
    """An agent after some updates, and the metrics of each."""
    agent = make_agent(dataset, total_steps=steps, **settings)
    results = itertools.islice(trainers_updates(agent, dataset, compile, capture), steps)
    return agent, [{name: value.item() for name, value in row.items()} for row in results]


@pytest.mark.parametrize(
    "fault", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x + torch.tensor(1.0)]
)
def test_sync_detector_detects(fault):
    with pytest.raises(AssertionError, match="waits for the host"), SyncDetector():
        fault(torch.ones(3))


@pytest.mark.parametrize("preset", ["paper", "cpu"])
@pytest.mark.parametrize("algo", ALGOS)
def test_update_never_waits_for_the_host(algo, preset):
    dataset = Dataset(episodes())
    agent = make_agent(dataset, algo=algo, preset=preset, precision="bf16")
    agent.update(dataset.sample(agent))
    with SyncDetector():
        agent.update(dataset.sample(agent))
    assert agent.step == 2


@pytest.mark.parametrize("algo", ALGOS)
def test_everything_is_made_on_the_agents_device(algo):
    dataset = Dataset(episodes()).to("meta")
    agent, generator = make_agent(dataset, algo=algo).to("meta"), torch.get_rng_state()
    loss, metrics = agent.losses(
        agent.standardise(dataset.sample(agent)), agent.draw_noise(32), agent.step / 10
    )
    loss.backward()
    assert all(value.is_meta for value in metrics.values())
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize("algo", ALGOS)
def test_replayed_graph_equals_eager_bit_for_bit(algo, capsys):
    dataset = Dataset(episodes())
    eager, eager_metrics = run_for(dataset, 8, algo=algo)
    with stand_in_for_cuda():
        replayed, metrics = run_for(dataset, 8, capture=True, algo=algo)
    assert capsys.readouterr().err == ""
    assert metrics == eager_metrics and same_weights(replayed, eager)


def test_every_update_up_to_the_capture_is_on_the_graphs_stream():
    """Autograd remembers a weight's first stream, and one on the default stream ends a capture."""
    active, seen = [], []

    @contextlib.contextmanager
    def on(stream):
        active.append(stream)
        yield
        active.pop()

    with (
        stand_in_for_cuda(),
        mock.patch.multiple(torch.cuda, Stream=object, stream=on),
        mock.patch.object(torch, "compile"),
    ):
        results = uhm.updates(lambda _: seen.append(tuple(active)), None, True, True)
        assert len(list(itertools.islice(results, 6))) == 6 and not active
    assert len(seen) == 5 and len(set(seen)) == 1 and len(seen[0]) == 1


def test_failed_speed_ups_fall_back_with_one_line_each(capsys):
    def broken(*_):
        torch.rand(1)
        raise RuntimeError("no C++ compiler\nand a long story")

    dataset = Dataset(episodes())
    with (
        stand_in_for_cuda(),
        mock.patch.object(torch.cuda, "graph", side_effect=RuntimeError),
        mock.patch.object(torch, "compile", return_value=broken),
    ):
        agent, _ = run_for(dataset, 5, compile=True, capture=True)
    first, second = capsys.readouterr().err.splitlines()
    assert (
        "without compilation" in first
        and "no C++ compiler" in first
        and "without a CUDA graph" in second
    )
    assert same_weights(agent, run_for(dataset, 5)[0])


@slow
@pytest.mark.parametrize("algo", ALGOS)
def test_compiled_equals_eager_and_never_recompiles(algo, capsys, monkeypatch):
    if algo != "uhm" or not shutil.which("g++"):  # Generating code takes a minute: only trace.
        compile = torch.compile
        monkeypatch.setattr(
            torch, "compile", lambda *args, **kwargs: compile(*args, **kwargs, backend="eager")
        )
    dataset, settings = (
        Dataset(episodes()),
        {"depth": 1} if algo == "uhm" else {"precision": "bf16"},
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled, metrics = run_for(dataset, 6, compile=True, algo=algo, **settings)
    assert "warning: training without" not in capsys.readouterr().err
    eager, eager_metrics = run_for(dataset, 6, algo=algo, **settings)
    assert len({row["lambda"] for row in metrics}) == 6
    assert metrics == [pytest.approx(row, rel=1e-4) for row in eager_metrics]
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("steps", "allowed", "expected"), [(3, True, False), (10**6, True, True), (10**6, False, False)]
)
def test_only_long_runs_compile(steps, allowed, expected):
    with (
        mock.patch.object(uhm, "updates", side_effect=KeyboardInterrupt) as spy,
        pytest.raises(KeyboardInterrupt),
    ):
        uhm.train(Args(**TINY, total_steps=steps, compile=allowed), episodes())
    assert spy.call_args.args[2] == expected


@pytest.mark.parametrize("algo", ALGOS)
def test_bf16_leaves_horizons_and_targets_in_fp32(algo):
    dataset = Dataset(episodes() | {"rewards": -np.ones(104), "terminals": np.zeros(104)})
    agent = make_agent(dataset, algo=algo, gamma=0.999)
    batch, noise = agent.prepare(dataset.sample(agent)), agent.draw_noise(32)
    exact = targets(agent, batch, noise, 0.9)[0]
    agent.args.precision = "bf16"
    rounded = targets(agent, batch, noise, 0.9)[0]
    assert exact.max() < -900 and not torch.equal(rounded, exact)
    torch.testing.assert_close(rounded, exact, atol=0.1, rtol=0)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
class TestOnCuda:
    @pytest.mark.parametrize("algo", ALGOS)
    def test_graph_equals_eager(self, algo, capsys):
        dataset = Dataset(episodes())
        agent, metrics = run_for(dataset, 100, capture=True, algo=algo, device="cuda")
        eager, eager_metrics = run_for(dataset, 100, algo=algo, device="cuda")
        assert "warning: training without" not in capsys.readouterr().err
        assert metrics == [pytest.approx(row, rel=1e-3, abs=1e-4) for row in eager_metrics]
        torch.testing.assert_close(agent.state_dict(), eager.state_dict(), atol=1e-3, rtol=0)

    @pytest.mark.parametrize("algo", ALGOS)
    def test_compiled_graph_never_syncs_and_keeps_drawing(self, algo, capsys):
        dataset = Dataset(episodes())
        agent = make_agent(
            dataset, algo=algo, device="cuda", precision="bf16", total_steps=10, learning_rate=0
        )
        results = trainers_updates(agent, dataset, True, True)
        for _ in range(5):  # compilation, warm-up and capture
            next(results)
        assert "warning: training without" not in capsys.readouterr().err
        torch.cuda.set_sync_debug_mode("error")
        try:
            first, second = (
                {name: value.clone() for name, value in next(results).items()} for _ in range(2)
            )
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert first["q_mean"] != second["q_mean"] and 0 < first["lambda"] < second["lambda"]

    def test_a_failed_capture_leaves_a_working_update(self):
        code = "import test_uhm as t; sample = t.Dataset.sample\n"  # It may spoil its process.
        code += "t.Dataset.sample = lambda d, agent: (agent.step.item(), sample(d, agent))[1]\n"
        run = command(
            code + "t.run_for(t.Dataset(t.episodes()), 6, capture=True, device='cuda')",
            script="-c",
            cwd=ROOT,
        )
        assert run.returncode == 0 and "without a CUDA graph" in run.stderr, run.stderr

    def test_resumed_run_matches_and_loads_on_a_cpu(self):
        args = Args(**TINY | {"device": "cuda"}, total_steps=40, log_every=10, checkpoint_every=15)
        whole = uhm.train(changed(args, run_dir="whole"), episodes())
        with failing_save(30, OSError()), pytest.raises(OSError):
            uhm.train(changed(args, run_dir="parts"), episodes())
        uhm.train(changed(args, run_dir="parts"), episodes())
        assert not torch.load("parts/checkpoint.pt", weights_only=True)["weights"]["step"].is_cuda
        torch.testing.assert_close(
            uhm.load("parts").state_dict(), whole.cpu().state_dict(), atol=1e-4, rtol=0
        )
