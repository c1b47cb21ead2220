import numpy as np
import pytest

import uhm
from experiments import true_futures


@pytest.mark.slow
def test_a_true_step_from_any_row_is_the_environments_own():
    env = uhm.make_env("antmaze-medium-explore", 1)
    env.action_space.seed(0)
    actions = np.random.default_rng(0).uniform(-1, 1, (12, 8))
    path = np.array([env.reset(seed=0)[0], *(env.step(action)[0] for action in actions)])
    backwards = true_futures.stepped(env.unwrapped, path[-2::-1], actions[::-1])
    np.testing.assert_allclose(backwards, path[:0:-1], atol=1e-4)
    assert env.unwrapped._goal_tol == true_futures.GOAL_RADIUS
