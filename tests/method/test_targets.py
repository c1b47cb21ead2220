"""Targets, losses and gradients equal their formulas."""

import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch

import uhm
from helpers import ALGOS, UNAIDED, Stub, episodes, make_agent, scrambled, standard_batch, targets
from uhm import Dataset
from uhm_extras.agents.extended import has_model
from uhm_extras.data.formats import flat_arrays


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

        def velocity(x0, tau, state, action, n):
            """One Euler step lands on a draw from the exact model."""
            cumulative = models[n.long() - 1, index(state), (action[:, 0] > 0).long()]
            drawn = (torch.special.ndtr(x0[:, :1]) > cumulative[:, :-1]).sum(1)
            position = (drawn - units.observation_centre) / units.observation_scale
            return torch.stack([position, uhm.FLAG * (drawn == self.goal)], 1) - x0

        q, reward = table(self.q), table(self.reward_net)
        actions = torch.tensor(self.policy - 0.5).float()
        actions = (actions - units.action_centre) / units.action_scale
        agent.ema.actor.act = lambda state, critic, noise: actions[index(state), None]
        agent.ema.critic = Stub(lambda *pair: torch.stack([q(*pair) - 1, q(*pair) + 1]))
        if has_model(agent):
            agent.ema.flow.forward = velocity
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
        "beta": beta,
        "flow_steps": 1,
        "flow_output": "velocity",
        "policy_noise": 0,
        "width": 1,
        "depth": 1,
    }
    agent = make_agent(world.dataset, algo=algo, gamma=gamma, lambda_final=0.8, **settings)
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
        return (agent.ema.actor(s[:-1]).tanh() + (args.policy_noise * eps).clip(-0.5, 0.5)).clip(
            -1, 1
        )

    def velocity(flow, x, tau, s, a, n):
        output = flow.net(x, torch.tensor([tau]), s, a, torch.tensor([math.log(n)]))
        return (output - x) / (1 - tau) if offset else output

    states = torch.cat([batch.observation, 4.0 * batch.absorbed[:, None]], 1)
    next_states = torch.cat([batch.next_observation, 4.0 * batch.terminal[:, None]], 1)
    rows = (
        states,
        batch.action,
        batch.reward,
        next_states,
        batch.next_action,
        batch.next_action.isfinite().all(1),
    )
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
                        + velocity(agent.ema.flow, x1, k / args.flow_steps, s1, mixed, n - 1)
                        / args.flow_steps
                    )
                x1 = s1 + units.stride * x1 if offset else x1
                x1[2] = math.copysign(3, x1[2]) if args.round_binary and offset else x1[2]
                x1[-1] = 4 if x1[-1] > 2 and args.terminal_flag else 0
            w_xi, w_nu = (0, 1) if n == k_max else (lam / (1 - decay), (1 - lam) / (1 - decay))
            a_e = policy(x1, noise.action[1, i])
            ahead = (
                w_xi * agent.reward(x1[:-1], a_e)[0] + w_nu * q(agent.ema.critic, x1, a_e).mean()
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
    action = agent.ema.actor(batch.next_observation).tanh()
    value = agent.ema.critic(batch.next_observation, action).mean(0)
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
    agent.ema.critic = Stub(lambda state, _: torch.ones(2, len(state)))
    target, _, n = targets(agent, standard_batch(agent, dataset, ending - 1), noise, 1.0)
    assert n.max() > 10 and 10 * target.mean() == pytest.approx(-1 + 0.9 * 10, rel=1e-3)


def test_alphas_unit_is_an_actions_effect_on_q():
    dataset = Dataset(episodes())
    agent = make_agent(dataset)
    batch, slopes = standard_batch(agent, dataset), []
    for stretch in (1, 100):
        agent.critic.forward = agent.ema.critic.forward = lambda _, a, k=stretch: k * a.T[:1]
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
    agent = make_agent(dataset, beta=0.3)
    batch = standard_batch(agent, dataset, torch.zeros(4000, dtype=torch.long))
    noise = agent.draw_noise(4000)
    assert targets(agent, batch, noise, 1.0)[2].unique().tolist() == [1, 2, 3, 4, 5, 6, 7]
    with mock.patch.object(agent, "generate", wraps=agent.generate) as spy:
        agent.future(batch, noise, torch.full((4000,), 2.0))
    from_data = (spy.call_args.args[2] == batch.next_action).all(1)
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


@pytest.mark.parametrize("whole", [0, 1])
def test_a_step_size_written_as_an_integer_still_decays(whole):
    dataset = Dataset(episodes())
    agent = make_agent(dataset, total_steps=2, decay_fraction=1, learning_rate=whole)
    for _ in range(2):
        agent.update(dataset.sample(agent))
    rate = agent.optimizer.param_groups[0]["lr"]
    assert rate.dtype == torch.float32 and rate == whole / 4
