"""Without a simulator: value a given policy, judge a run, and start from one."""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import eval as cli
import uhm
from experiments import worlds
from helpers import ALGOS, TINY, changed, episodes, same_weights, slow
from uhm import Args, Dataset, InputError
from uhm_extras.agents import audit, ensemble
from uhm_extras.export import export
from uhm_extras.reports.report import Report
from uhm_extras.runs import inputs


def pushes(low=-1.0, high=1.0, rows=8000):
    """s' = 0.5 s + 0.5 a + noise, and r = s. A constant push c is worth a geometric series."""
    rng = np.random.default_rng(0)
    s, a = rng.uniform(-1, 1, rows), rng.uniform(low, high, rows)
    arrays = {"observations": s, "actions": a, "rewards": s, "terminals": rng.random(rows) < 0.1}
    return arrays | {"next_observations": 0.5 * s + 0.5 * a + rng.normal(0, 0.1, rows)}


def constant(push):
    return lambda observations: torch.full((len(observations), 1), push)


@slow
@pytest.mark.parametrize("algo", ["uhm", "td", "mbtd", "ghm"])
def test_a_given_policys_value_is_its_geometric_series(algo, capsys):
    args = Args(device="cpu", algo=algo, total_steps=700, width=32, gamma=0.8, learning_rate=3e-3)
    arrays = pushes(rows=80_000)  # In fewer, the share of endings near the policy's path is off.
    agent = uhm.train(changed(args, lambda_final=0.6, flow_steps=4), arrays, policy=constant(-0.6))
    s, keep = np.array([[-0.5], [0.5]]), 0.8 * 0.9
    truth = -0.6 / (1 - keep) + (s[:, 0] + 0.6) / (1 - keep / 2)
    np.testing.assert_allclose(agent.value(s, agent.act(s)), truth, atol=0.2)
    *_, line = capsys.readouterr().out.splitlines()
    assert float(line.split()[1]) == pytest.approx(truth.mean(), abs=0.2)


@slow
@pytest.mark.parametrize("care", [0, 1.5])
def test_good_and_bad_policies_are_valued_truly_beside_a_pit(care):
    field, policy = worlds.FIELDS["goal"], worlds.towards_goal(care)
    log = field.log(seed=0)
    agent = uhm.train(Args(device="cpu", total_steps=2500, width=64), log, policy=policy)
    s, a = log["observations"][::300], log["actions"][::300]
    assert np.sqrt(np.mean((agent.value(s, a) - field.values(policy, s, a)) ** 2)) <= 0.1

    # A second world for the jumps: their mean against that of true futures that go on.
    rng = np.random.default_rng(0)
    starts = field.starts(100, rng).repeat(200, 0)
    truth, has_ended = starts, np.zeros(len(starts), bool)
    for _ in range(7):
        truth, _, ends = field.move(truth, policy(truth), rng)
        has_ended |= ends
    jumped, seems_ended = agent.predict(starts, policy(starts), 7)
    lasts = has_ended.reshape(100, -1).mean(1) < 0.5
    ways = [
        np.ma.array(x - starts, mask=np.c_[ended, ended]).reshape(100, -1, 2).mean(1)[lasts]
        for x, ended in [(jumped, seems_ended), (truth, has_ended)]
    ]
    miss = np.sqrt(np.sum((ways[0] - ways[1]) ** 2) / np.sum(ways[1] ** 2))
    print(f"jumps miss by {miss:.1%} of their length")
    assert miss < 0.15


@pytest.mark.parametrize("algo", ALGOS)
def test_the_policy_gets_raw_float32_and_is_followed_alone(algo):
    def policy(observations):
        assert observations.dtype == torch.float32
        return observations[:, :2] / 25

    agent = uhm.train(Args(**TINY, algo=algo, total_steps=2), episodes(), policy=policy)
    assert (agent.args.beta, agent.args.policy_noise) == (0, 0)
    loaded = uhm.load(agent.args.run_dir, policy=policy)
    np.testing.assert_allclose(loaded.act([50, 25, 1]), [2, 1], atol=1e-5)
    with pytest.raises(InputError, match="holds no policy"):
        uhm.load(agent.args.run_dir).act([50, 25, 1])
    with pytest.raises(InputError, match=r"actions of shape \(5, 2\), not \(5, 1\)"):
        uhm.train(Args(**TINY), episodes(), policy=constant(0.0))


@pytest.mark.parametrize(("push", "is_outside"), [(-0.5, False), (0.7, True)])
def test_a_value_outside_the_datas_actions_is_called_a_guess(push, is_outside, capsys):
    arrays = pushes(-1, 0)
    arrays["actions"][:5] = 1  # within the range, and still unsupported
    uhm.train(Args(**TINY, total_steps=1), arrays, policy=constant(push))
    *_, line = capsys.readouterr().out.splitlines()
    share = int(line.split("%")[0].split()[-1])
    assert ("a guess" in line) == is_outside and (share > 90 if is_outside else share < 5)


@pytest.mark.parametrize("name", ["first", pytest.param("first.onnx", marks=slow)])
def test_a_saved_or_exported_policy_is_valued(name):
    first = uhm.train(Args(**TINY, total_steps=20, run_dir="first"), episodes())
    if name.endswith("onnx"):
        pytest.importorskip("onnxruntime")
        export(first, name)
    other = episodes([9, 4, 7, 8])  # in other units
    valued = uhm.train(Args(**TINY, total_steps=2, policy=name), other)
    observations = other["observations"]
    np.testing.assert_allclose(valued.act(observations), first.act(observations), atol=1e-4)
    with pytest.raises(InputError, match="could run code"):
        uhm.train(Args(**TINY, policy="first.pt2"), other)


class Stateful(torch.nn.Module):
    def __init__(self, inputs=3, outputs=2):
        super().__init__()
        layers = torch.nn.Linear(inputs, outputs), torch.nn.BatchNorm1d(outputs)
        self.layers = torch.nn.Sequential(*layers, torch.nn.Dropout(0.5))
        self.calls = torch.nn.Buffer(torch.zeros(()))

    def forward(self, observations):
        self.calls += 1
        return self.layers(observations).tanh()


@pytest.mark.parametrize(
    "wrap", [lambda net: net, lambda net: net.forward, lambda net: lambda s: net(s)]
)
def test_a_network_in_training_mode_is_valued_as_deployed_and_left_as_it_was(wrap):
    net, observations = Stateful(), episodes()["observations"]
    before = copy.deepcopy(net)
    agent = uhm.train(Args(**TINY, total_steps=3), episodes(), policy=wrap(net))
    actions = agent.act(observations)
    assert same_weights(net, before) and all(module.training for module in net.modules())
    np.testing.assert_allclose(
        actions, before.eval()(torch.tensor(observations)).detach(), atol=1e-5
    )


@pytest.mark.parametrize("preset", ["cpu", "paper"])
def test_an_actor_with_batch_norm_and_dropout_uses_them_in_its_loss_alone(preset):
    class Noisy(uhm.Actor):
        def __init__(self, settings):
            super().__init__(settings)
            self.extra = Stateful(2, 2).layers

        def forward(self, *inputs):
            return self.extra(super().forward(*inputs))

    args, observations = Args(**TINY, total_steps=3, preset=preset), episodes()["observations"]
    agent = uhm.train(args, episodes(), actor=Noisy)
    assert agent.actor.extra[1].num_batches_tracked == 3
    assert torch.equal(agent.ema.actor.extra[1].running_mean, agent.actor.extra[1].running_mean)
    loaded = uhm.load(agent.args.run_dir, actor=Noisy)
    np.testing.assert_allclose(loaded.act(observations[0]), agent.act(observations)[0], atol=1e-5)


@pytest.mark.parametrize("batch", [1, 5])
def test_an_onnx_file_with_a_fixed_batch_size_is_valued(batch):
    pytest.importorskip("onnxruntime")
    text = '<ir_version: 8, opset_import: ["": 18]> '
    text += f"policy (float[{batch}, 1] s) => (float[{batch}, 1] a) {{ a = Neg(s) }}"
    onnx = pytest.importorskip("onnx")
    onnx.save(onnx.parser.parse_model(text), "fixed.onnx")
    agent = uhm.train(Args(**TINY, total_steps=1, policy="fixed.onnx"), pushes())
    s = np.linspace(-1, 1, 7)[:, None]
    np.testing.assert_allclose(agent.act(s), -s, atol=1e-5)


def test_a_function_is_never_assumed_to_be_the_same_and_nor_are_other_first_states():
    args = Args(**TINY, total_steps=1, run_dir="run")
    uhm.train(args, pushes(), policy=constant(0.5))
    with pytest.raises(InputError, match="your own code, which may have changed"):
        uhm.train(args, pushes(), policy=constant(0.6))
    args = changed(args, policy=uhm.train(Args(**TINY, total_steps=1), pushes()).args.run_dir)
    args.run_dir, places = "marked", pushes()["observations"]
    for _ in range(2):
        uhm.train(args, pushes() | {"is_first": places < -0.9})
    with pytest.raises(InputError, match="holds another run: inputs"):
        uhm.train(args, pushes() | {"is_first": places > 0.9})


def test_an_onnx_files_identity_includes_the_weights_beside_it():
    Path("policy.onnx").write_bytes(b"... location policy.onnx.data ...")
    hashes = set()
    for weights in b"1", b"2":
        Path("policy.onnx.data").write_bytes(weights)
        hashes.add(inputs.file_hash("policy.onnx"))
    assert len(hashes) == 2


def test_a_run_can_start_from_the_agent_that_it_values():
    parent = uhm.train(Args(**TINY, total_steps=5, run_dir="run"), pushes())
    settings = {"device": "cpu", "total_steps": 1, "learning_rate": 0}
    child = uhm.train(Args(**settings, init_from="run", policy="run"), pushes())
    assert same_weights(child.critic, parent.critic)
    np.testing.assert_allclose(child.act([0.3]), parent.act([0.3]), atol=1e-5)


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        (
            "observations",
            lambda x: x + [1000, 0, 0],
            "column 0 of the observations has other units",
        ),
        (
            "observations",
            lambda x: x / [1, 1000, 1],
            "column 1 of the observations has other units",
        ),
        ("observations", lambda x: x * [1, 1, 0.5], "column 2 of the observations had two values"),
        ("rewards", lambda x: 100 * x, "rewards are 100 times as large"),
    ],
)
def test_rows_that_do_not_fit_the_parents_units_are_refused(key, change, cause):
    uhm.train(Args(**TINY, total_steps=1, run_dir="parent"), arrays := episodes())
    arrays |= {name: change(arrays[name]) for name in arrays if name.endswith(key)}
    with pytest.raises(InputError, match=cause):
        uhm.train(Args(device="cpu", total_steps=1, init_from="parent"), arrays)


@pytest.mark.parametrize("held_at", [1, 0, -300])
def test_a_rounding_error_in_an_action_that_never_varies_changes_no_value(held_at):
    arrays = pushes()
    arrays["actions"] = np.c_[arrays["actions"], np.full(8000, held_at)]
    agent = uhm.train(Args(**TINY, total_steps=5), arrays)
    exact, rounded = (agent.value([0.0], [0.5, x]) for x in (held_at, held_at * 0.999999 + 1e-7))
    assert rounded == pytest.approx(exact, abs=0.01)
    assert agent.act([0.0])[1] == pytest.approx(held_at, abs=1e-6)


def test_a_parent_whose_actor_cannot_reach_the_new_actions_is_refused():
    uhm.train(Args(**TINY, total_steps=1, run_dir="parent"), pushes(-0.1, 0.1))
    with pytest.raises(InputError, match="action 0 reaches 10 times as far"):
        uhm.train(Args(device="cpu", total_steps=1, init_from="parent"), pushes())


def test_a_run_starts_from_its_parents_weights_units_and_lambda():
    parent = uhm.train(Args(**TINY, total_steps=20, gamma=0.9, run_dir="parent"), episodes())
    other, rows = episodes([9, 4, 7, 8]), []
    other |= {key: other[key] * [3, 2, 1] for key in ("observations", "next_observations")}
    other["rewards"] = 3 * other["rewards"] + 7
    settings = {"device": "cpu", "init_from": "parent", "total_steps": 5, "log_every": 1}
    still = uhm.train(Args(**settings, learning_rate=0), other, callback=rows.append)
    observations, actions = other["observations"], other["actions"]
    assert np.array_equal(still.act(observations), parent.act(observations))
    assert np.array_equal(still.value(observations, actions), parent.value(observations, actions))
    assert [row["lambda"] for row in rows] == pytest.approx([0.8] * 5) and still.args.gamma == 0.9

    child = uhm.train(Args(**settings), other)
    assert not np.allclose(child.act(observations), parent.act(observations))
    assert same_weights(uhm.train(Args(**settings), other), child)
    config = json.loads(Path(child.args.run_dir, "config.json").read_bytes())
    assert config["init_from"] == "parent" and len(config["data"]["parent"]) == 16
    for change, cause in [
        ({"width": 9}, "other sizes"),
        ({"activation": "relu"}, "has activation"),
    ]:
        with pytest.raises(InputError, match=cause):
            uhm.train(Args(**settings | change), other)
    with pytest.raises(InputError, match="observation size, action size"):
        uhm.train(Args(**settings), pushes())


def test_predict_takes_an_n_for_each_row():
    agent = uhm.train(Args(**TINY, total_steps=5), episodes())
    s, a = episodes()["observations"][:2], episodes()["actions"][:2]
    near, far, both = (torch.manual_seed(0) and agent.predict(s, a, n)[0] for n in (1, 7, [1, 7]))
    assert np.array_equal(both, [near[0], far[1]]) and not np.array_equal(near[1], far[1])


@slow
def test_the_report_names_each_planted_fault_and_no_other(monkeypatch, capsys):
    arrays = pushes(-1, 0)
    arrays["actions"][:5] = 1
    np.savez("data.npz", **arrays)
    settings = {"total_steps": 1000, "width": 32, "gamma": 0.8, "learning_rate": 3e-3, "alpha": 5}
    agent = uhm.train(Args(device="cpu", dataset="data.npz", holdout_episodes=2000, **settings))
    monkeypatch.setattr(sys, "argv", ["eval.py", agent.args.run_dir, "--report", "report.png"])
    capsys.readouterr()
    cli.main()
    about, *lines, _ = capsys.readouterr().out.splitlines()[3:]
    assert (
        about == "judged on 2000 held-out episodes" and Path("report.png").stat().st_size > 10_000
    )
    assert [line.rpartition(": ")[2] for line in lines] == ["fine"] * 7, lines

    found = ensemble.estimate_for(agent, Dataset(arrays))  # Fitting it for each fault is slow.
    monkeypatch.setattr(ensemble, "estimate_for", lambda *_: found)

    def faults(path, shift):
        planted, dataset = copy.deepcopy(agent), Dataset(arrays)
        planted.state_dict()[path] += shift
        findings = Report(planted, dataset, dataset.rows, Path("planted.png")).findings
        return {finding.name: finding.fault for finding in findings if finding.fault}

    model = faults("ema.flow.guide.head.bias", torch.tensor([2, 0, 0, 0]))
    assert "not learned the moves" in model["model"] and "policy" not in model
    assert faults("critic.mean", 5) == {"critic": "it overestimates; try a higher --alpha"}
    assert faults("critic.mean", -5) == {"critic": "it underestimates; try more --total-steps"}
    assert "too narrow" in faults("ema.flow.guide.head.bias", torch.tensor([0, 0, -2, 0]))["spread"]
    assert "too wide" in faults("ema.flow.guide.head.bias", torch.tensor([0, 0, 1.5, 0]))["spread"]
    astray = torch.zeros_like(agent.flow.guide.layers[0][0].weight)
    astray[:, 3] = 3  # the weights of log n, which a single step does not use
    jumps = faults("ema.flow.guide.layers.0.0.weight", astray)
    assert "disagree" in jumps["jumps"] and "model" not in jumps
    assert "left the data" in faults("actor.head.bias", 5)["policy"]
    endings = faults("ema.flow.head.head.bias", torch.tensor([1, 0, 0]))
    assert endings.keys() == {"endings"}
    assert faults("reward.head.bias", 1).keys() == {"reward"}
    dataset = Dataset(arrays)
    assert audit.held_out_errors(agent, dataset, dataset.rows)["holdout_model_error"] < 0.4
