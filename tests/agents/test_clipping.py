import numpy as np
import pytest
import torch

import uhm
from helpers import SMALL, episodes, fitted, make_agent, same_weights, slow
from stand_ins import SyncDetector, run_for, stand_in_for_cuda
from uhm import Dataset
from uhm_extras import agents
from uhm_extras.runs.stack import Stack


def walks_past_the_goal():
    """States 0 to 4, with the goal at 2. No row leaves 4, so nothing teaches its reward."""
    states = np.tile(np.arange(5), 500)
    arrays = {"observations": states, "terminals": states == 4}
    arrays["actions"] = np.random.default_rng(0).uniform(-1, 1, len(states))
    return Dataset(arrays | {"rewards": -1.0 * (states != 2), "masks": states != 2})


@slow
def test_no_value_is_lower_than_any_return_can_be():
    dataset, settings = walks_past_the_goal(), {"gamma": 0.9, "total_steps": 1500, "width": 64}
    torch.manual_seed(0)
    agent = agents.make_agent(uhm.Args(device="cpu", **settings), dataset.units)
    values = fitted(dataset, agent).value(np.arange(4)[:, None], np.zeros((4, 1)))
    np.testing.assert_allclose(values[:3], [-1.9, -1, 0], atol=0.19)
    assert -11 < values[3] < -1


@pytest.mark.parametrize(("push", "edge"), [(-1000, 1), (1000, 4)])
def test_a_wild_models_futures_stay_in_the_datas_range_also_when_loaded(push, edge):
    dataset = walks_past_the_goal()
    agent = make_agent(dataset, **SMALL | {"clip_futures": True, "total_steps": 3})
    fitted(dataset, agent).ema.flow.net.head.bias.fill_(push)
    agent.save("agent.pt")
    futures, _ = uhm.load("agent.pt").predict(np.full((500, 1), 2), np.zeros((500, 1)), 1)
    np.testing.assert_allclose(futures, edge, atol=1e-5)


def test_each_member_of_a_stack_learns_its_own_range():
    datasets = [walks_past_the_goal(), walks_past_the_goal()]
    datasets[1].rewards *= 3
    members = [make_agent(dataset, clip_futures=True) for dataset in datasets]
    next(Stack(members, datasets).updates(compile=False, capture=False))
    assert [member.seen[:, -1].tolist() for member in members] == [[-1, 0], [-3, 0]]


@pytest.mark.parametrize("algo", ["uhm", "dtd"])
def test_a_clipped_update_can_be_captured(algo, capsys):
    dataset, settings = Dataset(episodes()), {"algo": algo, "clip_futures": True}
    agent = make_agent(dataset, **settings)
    agent.update(dataset.sample(agent))
    with SyncDetector():
        agent.capturable_update(dataset.sample(agent))
    with stand_in_for_cuda():
        replayed, _ = run_for(dataset, 8, capture=True, **settings)
    assert same_weights(replayed, run_for(dataset, 8, **settings)[0])
    assert capsys.readouterr().err == ""
