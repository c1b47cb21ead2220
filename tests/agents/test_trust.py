"""Values on bodies that fall, and the aids behind them."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch

import uhm
from experiments.bodies import BODIES
from helpers import TINY, Stub, episodes, make_agent, read_log, slow, standard_batch
from uhm import Args, Dataset
from uhm_extras.agents import given
from uhm_extras.agents.caution import cautious
from uhm_extras.agents.cliffs import Cliffs
from uhm_extras.reports.report import Report


@pytest.mark.parametrize(("rests_on_it", "is_cliff"), [(False, True), (True, False)])
def test_only_a_side_that_endings_have_passed_and_that_is_no_wall_is_a_cliff(rests_on_it, is_cliff):
    here = torch.tensor([[0.0, 0], [1.0 * rests_on_it, 0], [0, 0], [0, 0]])
    there = torch.tensor([[-1, -1], [1, 1], [1.2, 0], [0, 1.0]])
    cliffs = Cliffs(2)
    cliffs.observe(here, there, uhm.Batch(here, here, [0] * 4, there, [0, 0, 1, 1]))
    futures = torch.tensor([[1.11, 0], [1.09, 0], [-5, 0], [0, 5], [0, -5]])
    assert cliffs(futures).tolist() == [is_cliff, False, False, False, False]


@slow
def test_the_default_agent_finds_the_only_door_of_a_room():
    def move(s, a):
        there = s + 0.2 * a
        is_out = (there[:, 0] > 1) & (np.abs(there[:, 1] + 0.4) < 0.2)
        return np.where(is_out[:, None], there, there.clip(-1, 1)), is_out

    rng = np.random.default_rng(0)
    s, a = rng.uniform(-1, 1, (2, 30_000, 2))
    there, is_out = move(s, a)
    arrays = {"observations": s, "actions": a, "next_observations": there, "terminals": is_out}
    agent = uhm.train(
        Args(device="cpu", total_steps=1600, width=48), arrays | {"rewards": 0 * is_out - 1}
    )
    s, got_out = s[:50], np.zeros(50, bool)
    for _ in range(40):
        s, is_out = move(s, agent.act(s))
        got_out |= is_out
    assert got_out.mean() >= 0.9


@pytest.mark.parametrize(("step_pays", "has_fallen"), [(1, True), (-1, False)])
def test_an_actor_has_cliffs_only_where_going_on_pays(step_pays, has_fallen):
    arrays = episodes()
    dataset = Dataset(arrays | {"rewards": step_pays * arrays["rewards"]})
    agent = make_agent(dataset)
    agent.update(dataset.sample(agent))
    agent.cliffs.living.fill_(-20), agent.cliffs.ended.fill_(-10)  # Every state is over an edge.
    _, has_ended = agent.predict(arrays["observations"], arrays["actions"], 1)
    assert has_ended.all() == has_fallen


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
    assert low <= value <= high and low < high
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
