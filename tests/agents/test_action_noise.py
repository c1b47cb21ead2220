"""`action_noise` is part of a trained agent wherever it acts, and no part of its training."""

import numpy as np
import pytest
import torch

import uhm
from helpers import TINY, episodes, same_weights, slow
from uhm import Args
from uhm_extras.agents.given import policy_of
from uhm_extras.export import export

ROWS = np.tile(episodes()["observations"][:1], (4000, 1)).astype(np.float32)
HALF_RANGE = 2  # The log's actions run from 0 to 4.


def trained(noise, **options):
    return uhm.train(Args(**TINY, total_steps=3, action_noise=noise), episodes(), **options)


def through_onnx(agent):
    runtime = pytest.importorskip("onnxruntime")
    runtime.set_seed(0)
    export(agent, "policy.onnx")
    return runtime.InferenceSession("policy.onnx").run(None, {"observations": ROWS})[0]


def through_pt2(agent):
    export(agent, "policy.pt2")
    return torch.export.load("policy.pt2").module()(torch.tensor(ROWS)).numpy()


@pytest.mark.parametrize(
    "actions_of",
    [
        lambda agent: agent.act(ROWS),
        lambda agent: agent.plan(ROWS)[:, 0],
        lambda agent: uhm.load(agent.args.run_dir).act(ROWS),
        lambda agent: policy_of(agent)(torch.tensor(ROWS)).detach().numpy(),
        pytest.param(through_pt2, marks=slow),
        pytest.param(through_onnx, marks=slow),
    ],
)
def test_actions_spread_around_those_of_the_same_agent_without_noise(actions_of):
    noisy, quiet = trained(0.1), trained(None)
    torch.manual_seed(0)
    actions = actions_of(noisy)
    assert same_weights(noisy, quiet) and np.ptp(actions_of(quiet), axis=0).max() < 1e-5
    np.testing.assert_allclose(actions.mean(0), quiet.act(ROWS[0]), atol=0.02)
    np.testing.assert_allclose(actions.std(0), 0.1 * HALF_RANGE, rtol=0.1)


def test_noisy_actions_stay_in_the_datas_range():
    torch.manual_seed(0)
    actions = trained(10).act(ROWS)
    assert (actions.min(), actions.max()) == (0, 4)


def test_a_given_policy_gets_no_noise():
    agent = trained(0.5, policy=lambda rows: torch.ones(len(rows), 2))
    np.testing.assert_allclose(agent.act(ROWS), 1, atol=1e-6)


def test_an_evaluation_has_the_noise_and_repeats():
    arrays = episodes()
    arrays["actions"] = arrays["actions"][:, 0] - 2  # as Pendulum's
    agent = uhm.train(Args(**TINY, total_steps=1, action_noise=0.5), arrays)
    env = uhm.make_env("Pendulum-v1")
    first, second = (uhm.evaluate(agent, env, 1) for _ in range(2))
    agent.settings.action_noise = None
    assert first == second != uhm.evaluate(agent, env, 1)
