"""A policy's value and its range, against series and rollouts; and policies as people have them."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import eval as cli
import uhm
from experiments import worlds
from experiments.bodies import first_states
from helpers import TINY, episodes, slow
from uhm import Args, Dataset, InputError
from uhm_extras.reports.ranking import rank
from uhm_extras.runs.stored import usable_policy


@pytest.fixture
def quicker(monkeypatch):
    monkeypatch.setattr("uhm_extras.agents.ensemble.UPDATES", 800)


def constant(push):
    return lambda observations: torch.full((len(observations), 1), push)


def drifting(reach=1.0):
    """s' = 0.5 s + 0.5 a and r = s, from 0. A tenth of the steps end by chance, and pay 3."""
    rng = np.random.default_rng(0)
    s, a, ends = *rng.uniform(-1, 1, (2, 20_000)), rng.random(20_000) < 0.1
    arrays = {"observations": s, "actions": reach * a, "rewards": np.where(ends, 3, s)}
    return arrays | {"next_observations": 0.5 * s + 0.5 * reach * a, "terminals": ends}


def drift_value(push, start):
    keep = 0.9 * 0.9
    return (0.3 + 0.9 * push) / (1 - keep) + 0.9 * (start - push) / (1 - keep / 2)


@slow
@pytest.mark.parametrize("is_marked", [True, False])
def test_values_are_geometric_series_with_endings_by_chance_that_pay(is_marked, quicker, capsys):
    arrays = drifting()
    marks = {"is_first": arrays["observations"] < -0.8} if is_marked else {}
    policies = {push: constant(push) for push in (-0.6, 0.5, 0.0)}
    found = rank(arrays | marks, policies, "ranges.png", gamma=0.9)
    assert list(found) == [0.5, 0.0, -0.6] and Path("ranges.png").stat().st_size > 5000
    for push, estimate in found.items():
        truth = drift_value(push, start=-0.9 * is_marked)
        assert estimate.value == pytest.approx(truth, abs=0.25)
        assert estimate.low < truth < estimate.high < estimate.low + 1.5
    assert ("marks no first states" in capsys.readouterr().out) != is_marked


@slow
def test_an_action_past_the_logs_is_valued_as_clipped_and_widens_the_range(quicker):
    found = rank(drifting(0.5), {"within": constant(0.5), "past": constant(5.0)}, gamma=0.9)
    assert found["past"].value == pytest.approx(drift_value(0.5, 0), abs=0.25)
    widths = {name: x.high - x.low for name, x in found.items()}
    assert found["past"].unknown > 0.15 and widths["past"] > 2 * widths["within"]


def pole_log():
    """A pole that falls under random pushes, and a step counter on which nothing depends."""
    rng, steps, s = np.random.default_rng(0), [], np.zeros(2)
    for _ in range(10_000):
        push = rng.uniform(-1, 1)
        there = np.array([1.1 * s[0] + 0.2 * push, s[1] + 1])
        steps.append((s, push, 1.0, there, falls := abs(there[0]) > 1, False))
        s = np.array([rng.uniform(-0.2, 0.2), 0]) if falls else there
    return dict(zip(worlds.KEYS, map(np.array, zip(*steps, strict=True)), strict=True))


@slow
def test_a_policy_that_outlives_every_logged_episode_is_not_ended_by_the_counter():
    found = rank(pole_log(), {"steady": lambda s: -3 * s[:, 0], "shove": constant(0.9)})
    assert found["steady"].value == pytest.approx(100, abs=5)
    assert found["shove"].value == pytest.approx(5, abs=0.5)  # 0.18 (1.1^5 - 1) / 0.1 passes 1.


@slow
def test_walks_that_leave_the_data_get_a_range_that_holds_what_the_log_cannot_show(quicker):
    """The log stays near 0, where a step pays its place. Past 2 it pays nothing."""
    rng = np.random.default_rng(0)
    s, a = rng.uniform(0, 1, 10_000), rng.uniform(-1, 1, 10_000)
    arrays = {"observations": s, "actions": a, "rewards": s, "next_observations": s + 0.1 * a}
    found = rank(arrays | {"terminals": 0 * s}, {"away": constant(1.0), "still": constant(0.0)})
    assert found["away"].low < 19 and found["away"].unknown > 0.5  # It earns under 2 × 20 steps.
    assert found["still"].low < 50 < found["still"].high < found["still"].low + 40


@slow
@pytest.mark.parametrize("name", ["rare prize", "penalty"])
def test_values_in_a_gusty_world_are_within_8_percent_of_the_range(name):
    field = worlds.FIELDS[name]
    log, policies = field.log(seed=0), {care: worlds.towards_goal(care) for care in (0, 1.5)}
    s = first_states(log)[::4]
    for care, found in rank(log, policies).items():
        truth = field.values(policies[care], s, policies[care](s), 4).mean()
        assert abs(found.value - truth) <= 0.08 * (field.goal - field.pit)


class Controller:
    def predict(self, observations):
        return observations.astype(np.float64)[:, :2] / 25, "a hidden state"


def doubled_network():
    network = torch.nn.Linear(3, 2, bias=False, dtype=torch.float64)
    network.weight.data = torch.eye(2, 3, dtype=torch.float64) / 25
    return network


@pytest.mark.parametrize(
    "policy",
    [lambda s: s.div_(25)[:, :2], lambda s: (s[:, :2] / 25).tolist(), Controller().predict]
    + [doubled_network(), doubled_network().forward],
)
def test_policies_are_taken_as_people_have_them(policy):
    rows = torch.tensor([[50.0, 25, 1]])
    assert usable_policy(policy, Dataset(episodes()).units)(rows).tolist() == [[2, 1]]
    assert rows.tolist() == [[50, 25, 1]]


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (lambda s: s[:2], r"shape \(5, 2\), not \(2, 3\)"),
        (lambda s: s[:, :2] * np.nan, "NaN"),
        (lambda s: s["position"], "it raised"),
        (torch.nn.Linear(9, 2), "it raised RuntimeError"),
        (3, "must be a function"),
        ("lost.onnx", "not an ONNX policy|pip install"),
    ],
)
def test_a_policy_that_cannot_be_used_gets_one_line_with_its_name(policy, cause):
    with pytest.raises(InputError, match=f"^mine: .*({cause})") as refusal:
        rank(episodes(), {"fine": lambda s: s[:, :2], "mine": policy})
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 300


@pytest.mark.parametrize(("name", "is_found"), [("actions", True), ("mean", False)])
def test_of_several_onnx_outputs_the_actions_are_taken_or_the_file_is_refused(name, is_found):
    onnx, _ = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    text = '<ir_version: 8, opset_import: ["": 18]> policy (float[N, 1] s) => '
    text += f"(float[N, 1] value, float[N, 1] {name}) {{ value = Exp(s) {name} = Neg(s) }}"
    onnx.save(onnx.parser.parse_model(text), "policy.onnx")
    units = Dataset(drifting()).units
    if is_found:
        assert usable_policy("policy.onnx", units)(torch.ones(1, 1)) == -1
    else:
        with pytest.raises(InputError, match="has the outputs value, mean"):
            usable_policy("policy.onnx", units)


def test_the_command_and_the_call_rank_saved_agents_alike(monkeypatch, capsys):
    np.savez("log.npz", **episodes())
    agents = {
        x: uhm.train(Args(**TINY, total_steps=1, seed=x, run_dir=f"{x}"), "log.npz") for x in (0, 1)
    }
    capsys.readouterr()
    rank("log.npz", agents, gamma=0.9)
    table = capsys.readouterr().out
    words = ["log.npz", "--rank", "1", "0", "--gamma", "0.9", "--ranges", "ranges.png"]
    monkeypatch.setattr(sys, "argv", ["eval.py", *words])
    cli.main()
    assert capsys.readouterr().out == table and "| policy" in table and Path("ranges.png").exists()
