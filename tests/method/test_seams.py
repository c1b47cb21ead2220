"""The method block works alone, and takes parts of a user's own."""

import ast
import copy
import functools
import itertools
import math
import pickle
import re
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch

import uhm
from helpers import (
    ALGOS,
    CHAIN,
    CHAIN_REWARDS,
    TINY,
    UNAIDED,
    Stub,
    chain_arrays,
    distance_from_the_chain,
    episodes,
    fitted,
    make_agent,
    method_block,
    same_weights,
    slow,
    standard_batch,
    targets,
)
from uhm import Args, Dataset
from uhm_extras import agents


@pytest.fixture(scope="module")
def pasted():
    """The block as a module of its own, which may import only torch and the standard library."""
    module = sys.modules["pasted"] = types.ModuleType("pasted")
    exec(method_block(), vars(module))
    return module


def test_the_block_imports_only_torch_and_no_function_in_the_file_is_long():
    imported = set(re.findall(r"(?m)^(?:from|import) (\w+)", method_block()))
    assert imported - sys.stdlib_module_names == {"torch"}
    assert not re.search(r"\bAny\b", method_block())
    functions = [x for x in ast.walk(ast.parse(uhm.SOURCE)) if isinstance(x, ast.FunctionDef)]
    assert max(function.end_lineno - function.lineno for function in functions) < 60


def test_a_batch_takes_plain_arrays_and_any_kind_of_flag(pasted):
    for terminals in [[False, True], [0, 1], np.array([[0.0], [1.0]]), torch.tensor([0, 4])]:
        batch = pasted.Batch([1, 2], np.zeros((2, 3)), np.array([[5], [6]]), [2, 3], terminals)
        assert (
            batch.terminal.tolist() == [False, True]
            and not batch.next_action.isfinite().all(1).any()
        )
        assert batch.observation.tolist() == [[1], [2]] and batch.reward.tolist() == [5, 6]
    batch = pasted.Batch([1, 2], [0, 0], [5, 6], [2, 3], [0, 0], next_actions=[0.5, math.nan])
    model = pasted.UHM(pasted.Hyperparameters(1, 1, width=8, reward_width=8, beta=1))
    with mock.patch.object(model, "generate", wraps=model.generate) as spy:
        model.future(batch, model.draw_noise(2), torch.full((2,), 2.0))
    mixed = spy.call_args.args[2]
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
    agent = fitted(dataset, agents.make_agent(args, dataset.units, actor=Cloner))
    observations = episodes()["observations"]
    np.testing.assert_allclose(agent.act(observations), 3, atol=0.1)  # 0.5, where 0 to 4 is ±1
    torch.testing.assert_close(agent.ema.actor.head.bias, agent.actor.head.bias, atol=1e-3, rtol=0)
    agent.save("agent.pt")
    assert same_weights(uhm.load("agent.pt", actor=Cloner), agent)
    with pytest.raises(uhm.InputError, match=r"trained with the classes \['Cloner', 'Extended'\]"):
        uhm.load("agent.pt")


@pytest.mark.parametrize("algo", ["uhm", "dtd", "mbtd"])
def test_the_measure_decides_n_the_weights_and_k_max(algo):
    """On a line that pays -1 a step, with R = -1 and Q = -3, G is known for each n."""
    rows = np.arange(3000)
    arrays = {"observations": rows, "actions": np.sin(rows), "rewards": -np.ones(3000)}
    dataset = Dataset(arrays | {"terminals": 0 * rows, "timeouts": rows % 30 == 29})
    args = Args(**TINY, **UNAIDED, algo=algo, gamma=0.9, terminal_flag=False)
    agent = agents.make_agent(args, dataset.units, measure=TenSteps)
    agent.ema.critic = Stub(lambda state, _: torch.full((2, len(state)), -3.0))
    agent.reward = Stub(lambda state, _: -torch.ones(len(state), 1))
    batch, noise = standard_batch(agent, dataset), agent.draw_noise(len(dataset.rows))
    target, _, n = targets(agent, batch, noise, 0.0)
    expected = -1 + 0.9**n * 10 * torch.where(n < 10, -1, -3)
    if algo == "dtd":  # Past its trajectory's end, the last state pays (1 - γ) Q for ever.
        is_past_the_end = (n >= 29 - dataset.rows % 30) & (n < 10)
        expected = torch.where(is_past_the_end, -1 + 0.9**n * 10 * 0.1 * -3, expected)
    torch.testing.assert_close(target, expected)
    assert n.unique().tolist() == list(range(1, 11)) and agent.final_k_max == 10
    if algo == "uhm":
        assert agent.predict([5], [0], 10)[0].shape == (1,)


@pytest.mark.parametrize("name", ["actor", "critic", "reward", "flow"])
def test_a_network_that_is_assigned_later_is_refused_since_nothing_would_train_it(name):
    dataset = Dataset(episodes())
    agent = make_agent(dataset)
    if name == "reward":  # It has no EMA, so until the first update another would learn.
        agent.update(dataset.sample(agent))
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


def test_a_network_that_a_subclass_adds_learns_also_after_a_copy(pasted):
    class WithValueNet(pasted.UHM):
        def __init__(self, settings):
            super().__init__(settings)
            self.v = pasted.MLP(1, 1, 16, 2)

        def losses(self, batch, noise, progress):
            loss, metrics = super().losses(batch, noise, progress)
            return loss + (self.v(batch.observation) - 3).square().mean(), metrics

    settings = pasted.Hyperparameters(1, 1, width=8, reward_width=8, depth=1, learning_rate=0.03)
    model = copy.deepcopy(WithValueNet(settings))
    batch = pasted.Batch([1, 2], [0, 0], [5, 6], [2, 3], [0, 0])
    for _ in range(150):
        model.update(batch)
    np.testing.assert_allclose(model.v(batch.observation).detach(), 3, atol=0.05)
    model.late = pasted.MLP(1, 1, 16, 2)
    with pytest.raises(ValueError, match="would not learn"):
        model.update(batch)


def test_a_plain_agent_with_an_actor_of_ones_own_loads_with_that_actor():
    agent = uhm.Agent(Args(**TINY, preset="paper"), Dataset(episodes()).units, actor=Cloner)
    agent.save("agent.pt")
    loaded = uhm.load("agent.pt", actor=Cloner)
    assert (type(loaded), type(loaded.actor)) == (uhm.Agent, Cloner) and same_weights(loaded, agent)


def plain_agent(**parts):
    dataset = Dataset(episodes())
    return uhm.Agent(uhm.Settings(**TINY), dataset.units, **parts), dataset


def test_a_part_may_be_a_partial():
    actor = functools.partial(uhm.Actor, outputs=2)
    agent, _ = plain_agent(actor=actor)
    agent.save("agent.pt")
    assert same_weights(uhm.load("agent.pt", actor=actor), agent)


def test_the_trainer_also_refuses_a_network_that_was_assigned_later():
    agent, dataset = plain_agent()
    agent.actor = uhm.Actor(agent.settings)
    with pytest.raises(ValueError, match="would not learn"):
        next(uhm.updates(agent, dataset, compile=False, capture=False))


def test_one_n_in_a_list_serves_one_row_or_many():
    agent, _ = plain_agent()
    for shape in (), (4,):
        futures, has_ended = agent.predict(np.zeros((*shape, 3)), np.zeros((*shape, 2)), [2])
        assert (futures.shape, has_ended.shape) == ((*shape, 3), shape)


def test_a_misspelt_flow_is_not_taken_for_another():
    with pytest.raises(uhm.InputError, match="flow_output must be in"):
        uhm.Agent(uhm.Settings(flow_output="velocty"), Dataset(episodes()).units)
