"""Values on bodies that fall, the aids behind them, and the range that comes with a value."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch

import uhm
from experiments.bodies import BODIES
from helpers import TINY, Stub, episodes, make_agent, read_log, slow, standard_batch
from uhm import Args, Dataset
from uhm_extras.agents import given, trust
from uhm_extras.agents.caution import cautious
from uhm_extras.agents.cliffs import Cliffs
from uhm_extras.reports.report import Report


def test_only_a_side_that_endings_have_passed_is_a_cliff():
    cliffs = Cliffs(2)
    states = torch.tensor([[-1, -1], [1, 1], [1.2, 0], [0, 1.0]])
    cliffs.observe(states, torch.tensor([False, False, True, True]))
    futures = torch.tensor([[1.11, 0], [1.09, 0], [-5, 0], [0, 5], [0, -5]])
    assert cliffs(futures).tolist() == [True, False, False, False, False]


def test_caution_lowers_only_living_futures_that_are_lonelier_than_the_real_states():
    real = torch.arange(0, 9, 0.9)[:, None]  # Each has a neighbour at 0.9, so the limit is 1.
    futures = torch.tensor([[4.0, 0], [-1, 0], [-2, 0], [-9, 0], [-9, uhm.FLAG], [4, 0]])
    q = cautious(torch.tensor([10.0, 10, 10, 10, 10, 2]), futures, real)
    assert q.tolist() == pytest.approx([10, 10, 6, 2, 10, 2], abs=1e-3)


def conveyor(rows=3000):
    """From 0, each step goes 0.1 and pays 1. The tenth ends the episode. Actions do nothing."""
    rng, t = np.random.default_rng(0), np.arange(rows) % 10
    arrays = {"observations": t / 10, "next_observations": (t + 1) / 10, "terminals": t == 9}
    return Dataset(arrays | {"actions": rng.uniform(-1, 0, rows), "rewards": np.ones(rows)})


def exact_agent(dataset, push=-0.5, **settings):
    """Its model, reward net and critic are the conveyor's own, at γ = 0.9."""
    agent = make_agent(dataset, gamma=0.9, policy="a function", schedule_fraction=0, **settings)
    given.follow(agent, lambda s: torch.full_like(s, push))
    agent.prepare(dataset.batch(dataset.rows))
    centre, scale = agent.observations.centre, agent.observations.scale

    def jump(x0, state, action, n):
        there = centre + scale * state[..., :1] + n[..., None] / 10
        return uhm.augment(agent.observations(there), there[..., 0] > 0.95)

    def q(observation, action):
        return ((1 - 0.9 ** (10 - 10 * (centre + scale * observation))) / 0.1).mT

    agent.ema.flow.sample = jump
    agent.reward = Stub(lambda observation, action: torch.ones_like(observation))
    agent.critic = agent.ema.critic = Stub(q)
    return agent


TRUTH = (1 - 0.9**10) / 0.1


def test_with_an_exact_model_the_walks_give_the_true_value_and_a_narrow_range():
    found = trust.estimate(exact_agent(dataset := conveyor()), dataset)
    assert found.value == pytest.approx(TRUTH, abs=1e-4) and found.off_data == 0
    assert found.walked[0] == pytest.approx(TRUTH, abs=1e-4)
    assert found.walked[1] == pytest.approx(TRUTH, abs=0.1)  # One step stands for each jump's.
    assert found.low < TRUTH < found.high < found.low + 0.1 * TRUTH


def test_the_range_holds_the_truth_when_the_critic_is_wrong_and_is_wide_off_the_data():
    agent = exact_agent(dataset := conveyor())
    agent.critic = Stub(lambda observation, action: torch.full_like(observation.mT, 9.5))
    wrong = trust.estimate(agent, dataset)
    assert wrong.low < TRUTH < wrong.value == 9.5 < wrong.high

    far = trust.estimate(exact_agent(dataset, push=0.8), dataset)
    steps = np.arange(10)
    assert far.off_data == pytest.approx(np.sum(0.05 * (0.9 * 0.95) ** steps), rel=0.25)
    assert far.high - far.low > 0.2 * TRUTH


def test_with_no_model_the_range_is_all_that_is_feasible_and_the_critic_is_not_called_fine():
    agent = make_agent(dataset := conveyor(), algo="td", gamma=0.9)
    found = trust.estimate(agent, dataset)
    assert (found.low, found.high) == pytest.approx((1, 10))
    findings = Report(agent, dataset, dataset.rows, Path("report.png")).findings
    assert next(finding for finding in findings if finding.name == "critic").fault


def test_walkers_follow_the_policy_and_their_targets_are_its_values():
    agent = exact_agent(dataset := conveyor(), walkers=4000)
    for step in range(3):
        agent.step.fill_(step)
        batch = standard_batch(agent, dataset)
        agent.walkers.advance(agent, batch)
    errors = batch.walker_target - agent.critic(batch.walker_observation, None)[0]
    assert abs(errors.mean()) < 4 * errors.std() / 4000**0.5
    assert torch.all(batch.walker_action == agent.actions(torch.tensor([-0.5])))
    places = agent.observations.write(batch.walker_observation)
    assert places.mean() > 0.5 and places.max() < 0.95  # The log's mean is 0.45, and it ends at 1.


def test_an_evaluation_shows_q_beside_the_discounted_return():
    agent = make_agent(Dataset(BODIES["pendulum"].log(rows=300)))
    scores = uhm.play(agent, env := uhm.make_env("InvertedPendulum-v5"), 0)
    assert scores["return"] > 1  # It earns 1 for each step before its fall.
    assert scores["discounted_return"] == pytest.approx((1 - 0.99 ** scores["return"]) / 0.01)
    first = env.reset(seed=env.unwrapped.np_random_seed)[0]
    assert scores["first_q"] == pytest.approx(agent.value(first, agent.act(first)))


def test_the_range_is_logged_and_printed(capsys):
    args = Args(**TINY, total_steps=2, gamma=0.9, run_dir="run")
    uhm.train(args, episodes(), policy=lambda s: s[:, :2] / 25)
    low, value, high = (read_log("run")[-1][f"policy_value{x}"] for x in ("_low", "", "_high"))
    assert low < value < high
    assert f"{value:.4g} (from {low:.4g} to {high:.4g})" in capsys.readouterr().out


@slow
def test_a_hopper_that_leans_until_it_falls_gets_its_true_value():
    """It falls forwards, as two of the log's 257 falls do."""
    body = BODIES["hopper"]
    log, policy = body.log(), body.policy(1, 0.15)
    agent = uhm.train(Args(device="cpu", total_steps=2000, run_dir="run"), log, policy=policy)
    paths, returns = zip(*(body.rollout(policy, seed) for seed in range(8)), strict=True)
    for step in 0, -10:
        s, truth = np.array([x[step] for x in paths]), np.mean([x[step] for x in returns])
        assert agent.value(s, policy(s)).mean() == pytest.approx(truth, abs=10)
    row, truth = read_log("run")[-1], np.mean([x[0] for x in returns])
    assert row["policy_value_low"] < truth < row["policy_value_high"] < row["policy_value_low"] + 40

    # Too high by half, and still within the feasible returns.
    planted, dataset = copy.deepcopy(agent), Dataset(log)
    planted.critic.mean += 30 / agent.units.reward_scale
    findings = Report(planted, dataset, dataset.rows, Path("report.png")).findings
    assert "overestimates" in next(x.fault for x in findings if x.name == "critic")
