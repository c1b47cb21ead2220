"""SOAP is Adam in a turning basis, and survives what such optimizers are known to trip on."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import uhm
from helpers import (
    TINY,
    changed,
    episodes,
    failing_save,
    fitted,
    make_agent,
    read_log,
    same_weights,
)
from stand_ins import SyncDetector, run_for, stand_in_for_cuda
from uhm import Args, Dataset
from uhm_extras.runs import together

RUN = TINY | {"optimizer": "soap", "total_steps": 50, "log_every": 10, "checkpoint_every": 15}


def lone_matrix(rows, columns):
    weight = torch.zeros(rows, columns, requires_grad=True)
    optimizer = uhm.Soap([weight], torch.tensor(0.01), fused=True)
    return SimpleNamespace(weight=weight, optimizer=optimizer)


def descend(matrix, gradients, first=1):
    for step, gradient in enumerate(gradients, first):
        matrix.weight.grad = gradient.clone()
        matrix.optimizer.step()
        matrix.optimizer.refresh(step)
    return matrix.optimizer.state[matrix.weight]


def test_the_basis_is_the_eigenbasis_of_the_gradients_running_moment():
    gradients = torch.randn(81, 6, 4) @ torch.randn(4, 4)
    moment = np.zeros((4, 4))
    for gradient in gradients[::4].numpy():
        moment = 0.9 * moment + 0.1 * gradient.T @ gradient
    basis = descend(lone_matrix(6, 4), gradients)["basis"].numpy()
    np.testing.assert_allclose(np.abs(basis.T @ np.linalg.eigh(moment)[1]), np.eye(4), atol=1e-3)


def test_between_turns_it_is_adam_on_the_turned_gradients():
    matrix, gradients = lone_matrix(6, 4), torch.randn(10, 6, 4)
    state = descend(matrix, gradients[:1])
    turned = (matrix.weight @ state["basis"]).detach().requires_grad_()
    adam = torch.optim.Adam([turned], 0.01)
    adam.state[turned] = copy.deepcopy(state)
    for gradient in gradients[1:]:
        turned.grad = gradient @ state["basis"]
        adam.step()
    descend(matrix, gradients[1:], first=2)
    torch.testing.assert_close(matrix.weight, turned @ state["basis"].T)


def test_the_order_and_signs_of_a_basis_change_no_step(monkeypatch):
    gradients = torch.randn(45, 8, 5)
    usual, shuffled, eigh = lone_matrix(8, 5), lone_matrix(8, 5), torch.linalg.eigh
    descend(usual, gradients)
    mix = torch.eye(5).double()[[3, 0, 4, 1, 2]] * torch.tensor([1, -1, -1, 1, -1])
    monkeypatch.setattr(
        torch.linalg, "eigh", lambda x: SimpleNamespace(eigenvectors=eigh(x)[1] @ mix)
    )
    descend(shuffled, gradients)
    torch.testing.assert_close(shuffled.weight, usual.weight)


@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e8])
def test_moments_of_rank_zero_or_one_give_a_basis_at_the_papers_width(size):
    matrix, gradient = lone_matrix(4, 512), size * torch.randn(4, 1) * torch.randn(512)
    basis = descend(matrix, [gradient] * 42)["basis"]
    torch.testing.assert_close(basis.T @ basis, torch.eye(512))
    assert matrix.weight.isfinite().all()


def test_a_replayed_graph_equals_eager_updates_across_turns(capsys):
    dataset = Dataset(episodes())
    eager, eager_metrics = run_for(dataset, 45, optimizer="soap")
    with stand_in_for_cuda():
        replayed, metrics = run_for(dataset, 45, capture=True, optimizer="soap")
    assert capsys.readouterr().err == ""
    assert metrics == eager_metrics and same_weights(replayed, eager)
    assert same_weights(eager, fitted(dataset, make_agent(dataset, **RUN | {"total_steps": 45})))
    assert not same_weights(eager, run_for(dataset, 45, optimizer="adam")[0])
    with SyncDetector():
        eager.capturable_update(dataset.sample(eager))


def test_an_update_with_given_losses_is_still_soap():
    dataset = Dataset(episodes())
    usual = fitted(dataset, make_agent(dataset, **RUN))
    agent = make_agent(dataset, **RUN)
    for _ in range(50):
        agent.update(dataset.sample(agent), agent.losses)
    assert same_weights(agent, usual)


def test_a_run_that_stops_between_turns_continues_bit_for_bit():
    args = Args(**RUN)
    whole = uhm.train(changed(args, run_dir="whole"), episodes())
    with failing_save(30, OSError()), pytest.raises(OSError):
        uhm.train(changed(args, run_dir="parts"), episodes())
    assert uhm.load("parts").step == 15
    assert same_weights(uhm.train(changed(args, run_dir="parts"), episodes()), whole)
    assert read_log("parts") == read_log("whole")


@pytest.mark.slow
def test_a_stack_continues_bit_for_bit_and_a_diverging_member_stops_no_other():
    def train(name, rate):
        members = [Args(**RUN, run_dir=name), Args(**RUN, learning_rate=rate, run_dir=f"{name}2")]
        return together.train(members, episodes())

    assert train("whole", 1e-3) == [None, None]
    with failing_save(30, KeyboardInterrupt()), pytest.raises(KeyboardInterrupt):
        train("parts", 1e-3)
    train("parts", 1e-3)
    none, error = train("beside", 1e18)
    assert none is None and isinstance(error, FloatingPointError)
    assert all(same_weights(uhm.load(name), uhm.load("whole")) for name in ("parts", "beside"))
    assert "basis" in uhm.read_checkpoint("whole")["optimizer"][0]


def test_divergence_gives_one_line_and_keeps_the_last_good_checkpoint():
    with pytest.raises(FloatingPointError, match="^the loss became non-finite; lower --learning"):
        uhm.train(Args(**RUN, learning_rate=1e18, run_dir="wild"), episodes())
    assert all(weight.isfinite().all() for weight in uhm.load("wild").parameters())
