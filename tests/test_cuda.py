"""The speed-ups of a GPU change no answer. A CPU checks them here."""

import copy
import functools
import itertools
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import test_uhm
import uhm
from test_uhm import (
    SyncDetector,
    chain_arrays,
    episodes,
    make_agent,
    same_weights,
    slow,
    stand_in_for_cuda,
    trainers_updates,
)
from uhm import Dataset
from uhm_extras import chunks, cuda, together

aten = torch.ops.aten
PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default}


def trained(batched, steps=6, members=1, compile=False, capture=False, **settings):
    dataset = chunks.chunked(Dataset(episodes()), settings.get("chunk", 1), 0.99)
    agents = [make_agent(dataset, total_steps=10, **settings) for _ in range(members)]
    for agent in agents * batched:
        cuda.batch_twins(agent)
    results = trainers_updates(agents[0], dataset, compile, capture)
    if members > 1:
        results = together.Stack(members=agents).updates([dataset] * members, compile, capture)
    list(itertools.islice(results, steps))
    return agents[-1]


def assert_close_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings", [{}, {"preset": "paper"}, {"chunk": 2, "heads": 3}, {"members": 2}], ids=str
)
def test_batched_twins_learn_what_separate_ones_do(settings):
    assert_close_weights(trained(True, **settings), trained(False, **settings))


def test_batched_twins_make_one_product_a_layer():
    products = []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            products.extend({function} & PRODUCTS)
            return function(*args, **kwargs or {})

    agent = trained(True, steps=1, depth=3)
    with Counter():
        agent.critic(torch.zeros(5, 3), torch.zeros(5, 2))
    assert len(products) == 4


def test_batched_twins_are_saved_and_copied_as_ordinary_ones():
    agent = trained(True)
    agent.save("agent.pt")
    pair = episodes()["observations"], episodes()["actions"]
    for other in (uhm.load("agent.pt"), copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))):
        assert other.value(*pair) == pytest.approx(agent.value(*pair), rel=1e-5)


def test_batched_twins_never_wait_and_replay_bit_for_bit(capsys):
    eager = trained(True, precision="bf16")
    with stand_in_for_cuda():
        assert same_weights(trained(True, capture=True, precision="bf16"), eager)
    assert capsys.readouterr().err == ""
    batch = Dataset(episodes()).sample(eager)
    with SyncDetector():
        eager.update(batch)


@slow
@pytest.mark.parametrize("members", [1, 2])
def test_batched_twins_compile_as_one_graph(members, capsys, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled = trained(True, members=members, compile=True)
    assert "warning: training without" not in capsys.readouterr().err
    assert_close_weights(compiled, trained(False, members=members))


class Tf32(TorchDispatchMode):
    """Cuts each fp32 factor to 10 stored bits, forwards and backwards. A GPU loses no more."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in PRODUCTS and args[-1].dtype == torch.float32:
            cut = [(x.view(torch.int32) & -(2**13)).view(torch.float32) for x in args[-2:]]
            args = (*args[:-2], *cut)
        return function(*args, **kwargs or {})


def test_the_stand_in_for_tf32_rounds():
    with Tf32():
        assert torch.tensor([[1 + 2**-10 + 2**-11]]) @ torch.ones(1, 1) == 1 + 2**-10


@slow
def test_the_exact_values_hold_in_tf32():
    with Tf32():
        test_uhm.test_critic_resolves_small_differences_near_minus_1000("bf16")
        test_uhm.test_critic_learns_the_chains_values(Dataset(chain_arrays()), "uhm", "bf16")


def test_tf32_ends_with_the_run():
    with cuda.tf32(True):
        assert torch.backends.cuda.matmul.allow_tf32
    with cuda.tf32(False):
        assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_run_on_cuda_takes_both_speed_ups():
    allowed = []
    args = uhm.Args(device="cuda", precision="bf16", width=16, total_steps=5)
    agent = uhm.train(
        args, episodes(), callback=lambda _: allowed.append(torch.backends.cuda.matmul.allow_tf32)
    )
    assert allowed == [True] and isinstance(agent.critic, cuda.BatchedTwins)
