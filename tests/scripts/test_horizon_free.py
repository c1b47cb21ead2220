import itertools
import tracemalloc

import numpy as np
import pytest

from experiments import horizon_free
from experiments.horizon_free import TabularMDP, anchor_weights, evaluate, fit, fit_linear, plan


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def random_samples(rng, count=400):
    return (
        rng.integers(3, size=count),
        rng.integers(2, size=count),
        rng.random(count),
        rng.integers(3, size=count),
    )


def test_fit_counts_and_an_unvisited_pair_ends_the_episode():
    mdp = fit([0, 0, 0, 1], [0, 0, 1, 0], [1, 0, 0.25, 0.5], [0, 1, 1, 1], 2, 2)
    assert mdp.transitions.tolist() == [[[0.5, 0.5], [0, 1]], [[0, 1], [0, 0]]]
    assert (mdp.rewards.tolist(), mdp.coverage) == ([[0.5, 0.25], [0.5, 0]], 0)
    assert evaluate(mdp, [[0, 1], [0, 1]], 5).tolist() == [0.25, 0]
    assert fit([0] * 5, [0, 1, 1, 1, 1], [0] * 5, [0] * 5, 1, 2).coverage == 0.2


def test_narrow_integer_types_do_not_overflow():
    states = np.array([199], np.uint8)
    assert fit(states, np.array([1], np.uint8), [1], states, 200, 2).transitions[199, 1, 199] == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: fit([0, 2], [0, 0], [0, 0], [0, 0], 2, 1),
            "states must be integers from 0 to 1, but one is 2",
        ),
        (lambda: fit([0], [-1], [0], [0], 2, 1), "actions must be"),
        (lambda: fit([0], [0], [0], [0.5], 2, 1), "next_states must be"),
        (lambda: fit([0, 1], [0], [0], [0], 2, 1), r"unequal lengths.*states \(2,\)"),
        (lambda: fit([0], [0], [np.nan], [0], 2, 1), "finite"),
        (lambda: evaluate(fit([0], [0], [0], [0], 1, 2), [[0.5, 0.6]], 3), "sum to 1"),
        (lambda: evaluate(fit([0], [0], [0], [0], 1, 2), np.full((2, 1, 2), 0.5), 3), "shape"),
        (lambda: plan(fit([0], [0], [0], [0], 1, 2), 0), "horizon"),
        (
            lambda: anchor_weights([[[0.6e-9, 0.6e-9]]], 1e-9 * np.array([[0, 0], [1, 0], [0, 1]])),
            "outside",
        ),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_plan_matches_brute_force_over_all_policies():
    climbs = [
        [[0.9, 0.1, 0], [0.2, 0.8, 0]],
        [[0.7, 0.3, 0], [0, 0.3, 0.7]],
        [[0, 0.5, 0.5], [0.1, 0, 0.9]],
    ]
    mdp = TabularMDP(
        np.array(climbs), np.array([[0.1, 0], [0.2, 0], [1, 0.8]])
    )  # Investing pays only early on.
    best = np.zeros(3)
    for choices in itertools.product(range(2), repeat=9):
        occupancy, total = np.eye(3), np.zeros(3)
        for actions in np.reshape(choices, (3, 3)):
            total += occupancy @ mdp.rewards[range(3), actions]
            occupancy = occupancy @ mdp.transitions[range(3), actions]
        best = np.maximum(best, total)
    policy = plan(mdp, 3)
    assert not np.array_equal(
        policy[0], policy[-1]
    )  # Otherwise this MDP would not test the order of the steps.
    np.testing.assert_allclose(evaluate(mdp, policy, 3), best)


def test_evaluate_matches_monte_carlo(rng):
    mdp = TabularMDP(rng.dirichlet(np.ones(3), (3, 2)), rng.random((3, 2)))
    policy, states, total = rng.dirichlet([0.3, 0.3], (5, 3)), np.repeat(range(3), 40_000), 0
    for step in policy:
        actions = (rng.random(len(states)) < step[states, 1]).astype(int)
        total += mdp.rewards[states, actions]
        states = (rng.random((len(states), 1)) > mdp.transitions[states, actions].cumsum(1)).sum(1)
    np.testing.assert_allclose(evaluate(mdp, policy, 5), total.reshape(3, -1).mean(1), atol=0.012)


def test_plug_in_equals_marginalized_importance_sampling(rng):
    (states, actions, rewards, next_states), policy = random_samples(rng), rng.dirichlet([1, 1], 3)
    visits = ((states[:, None] == states) & (actions[:, None] == actions)).sum(1)
    reach, estimate = np.array([1.0, 0, 0]), 0
    for _ in range(6):
        ratios = reach[states] * policy[states, actions] / (visits / len(states))
        estimate += np.mean(ratios * rewards)
        reach = np.bincount(next_states, ratios) / len(states)
    assert evaluate(fit(states, actions, rewards, next_states, 3, 2), policy, 6)[
        0
    ] == pytest.approx(estimate)


def test_one_hot_features_reduce_the_linear_case_to_the_tabular_one(rng):
    states, actions, rewards, next_states = samples = random_samples(rng)
    weights = anchor_weights(np.eye(6).reshape(3, 2, 6), np.eye(6))
    linear, tabular = (
        fit_linear(weights, 2 * states + actions, rewards, next_states),
        fit(*samples, 3, 2),
    )
    assert linear.coverage == tabular.coverage and np.array_equal(
        policy := plan(linear, 7), plan(tabular, 7)
    )
    np.testing.assert_allclose(evaluate(linear, policy, 7), evaluate(tabular, policy, 7))


def test_weights_are_recovered_even_from_redundant_anchors(rng):
    weights, anchors = rng.dirichlet(np.ones(4), (5, 2)), rng.normal(size=(4, 4))
    np.testing.assert_allclose(anchor_weights(weights @ anchors, anchors), weights, atol=1e-8)
    square = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
    mixture = anchor_weights([[[0.02, 0.03]]], square)[0, 0]
    assert mixture.min() >= 0 and mixture @ square == pytest.approx([0.02, 0.03])


def test_linear_case_builds_no_table_of_all_pairs(rng):
    weights = rng.dirichlet(np.ones(3), (5000, 2))
    tracemalloc.start()
    mdp = fit_linear(
        weights, rng.integers(3, size=99), np.full(99, 0.25), rng.integers(5000, size=99)
    )
    np.testing.assert_allclose(evaluate(mdp, plan(mdp, 4), 4), 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * weights.nbytes


def test_experiments_samples_follow_its_mdp_and_pay_only_on_ending(rng):
    mdp, sources = horizon_free.hard_mdp(rng, False, 0.5, 10), np.arange(400_000) % 10
    rewards, next_states = horizon_free.draw(rng, mdp, sources)
    assert set(next_states[rewards > 0]) == {4} and not rewards[sources >= 8].any()
    fitted = fit_linear(mdp.weights, sources, rewards, next_states)
    np.testing.assert_allclose(fitted.transitions, mdp.transitions, atol=0.01)
    np.testing.assert_allclose(fitted.rewards, mdp.rewards, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("linear", [False, True])
def test_error_falls_with_episodes_and_not_with_horizon(linear):
    sizes = [(64, 10), (1024, 10), (64, 100)]
    base, more, longer = (
        horizon_free.mean_errors(60, linear, *size, False)["evaluation", "pooled"] for size in sizes
    )
    assert more / base == pytest.approx(1 / 4, rel=0.4) and longer / base == pytest.approx(
        1, rel=0.4
    )
