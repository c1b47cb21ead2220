"""Compilation and the CUDA graph may change nothing but the time."""

import contextlib
import itertools
import os
import shutil
from unittest import mock

import pytest
import torch
import torch._dynamo

import uhm
from helpers import (
    ALGOS,
    ROOT,
    TINY,
    changed,
    command,
    episodes,
    failing_save,
    make_agent,
    same_weights,
    slow,
)
from stand_ins import SyncDetector, run_for, stand_in_for_cuda, trainers_updates
from uhm import Args, Dataset


@pytest.mark.parametrize(
    "fault", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x + torch.tensor(1.0)]
)
def test_sync_detector_detects(fault):
    with pytest.raises(AssertionError, match="waits for the host"), SyncDetector():
        fault(torch.ones(3))


@pytest.mark.parametrize("preset", ["paper", "cpu"])
@pytest.mark.parametrize("algo", ALGOS)
def test_update_never_waits_for_the_host(algo, preset):
    dataset = Dataset(episodes())
    agent = make_agent(dataset, algo=algo, preset=preset)
    agent.update(dataset.sample(agent))
    with SyncDetector():
        agent.capturable_update(dataset.sample(agent))
    assert agent.step == 2


@pytest.mark.parametrize("algo", ALGOS)
def test_everything_is_made_on_the_agents_device(algo):
    dataset = Dataset(episodes()).to("meta")
    agent, generator = make_agent(dataset, algo=algo).to("meta"), torch.get_rng_state()
    loss, metrics = agent.losses(
        agent.standardise(dataset.sample(agent)), agent.draw_noise(32), agent.step / 10
    )
    loss.backward()
    assert all(value.is_meta for value in metrics.values())
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize("algo", ALGOS)
def test_replayed_graph_equals_eager_bit_for_bit(algo, capsys):
    dataset = Dataset(episodes())
    eager, eager_metrics = run_for(dataset, 8, algo=algo)
    with stand_in_for_cuda():
        replayed, metrics = run_for(dataset, 8, capture=True, algo=algo)
    assert capsys.readouterr().err == ""
    assert metrics == eager_metrics and same_weights(replayed, eager)


def test_every_update_up_to_the_capture_is_on_the_graphs_stream():
    """Autograd remembers a weight's first stream, and one on the default stream ends a capture."""
    active, seen = [], []

    @contextlib.contextmanager
    def on(stream):
        active.append(stream)
        try:
            yield
        finally:
            active.pop()

    with stand_in_for_cuda(), mock.patch.multiple(torch.cuda, Stream=object, stream=on):
        for _ in itertools.islice(uhm.replayed(lambda: seen.append(tuple(active))), 6):
            assert not active  # The caller's own work stays on its own stream.
    assert len(seen) == 4 and len(set(seen)) == 1 and len(seen[0]) == 1


def test_failed_speed_ups_fall_back_with_one_line_each(capsys):
    def broken(*_):
        raise torch._dynamo.exc.TorchDynamoException("no C++ compiler\nand a long story")

    dataset = Dataset(episodes())
    with (
        stand_in_for_cuda(),
        mock.patch.object(torch.cuda, "graph", side_effect=RuntimeError),
        mock.patch.object(torch, "compile", return_value=broken),
    ):
        agent, _ = run_for(dataset, 5, compile=True, capture=True)
    first, second = capsys.readouterr().err.splitlines()
    assert (
        "without compilation" in first
        and "no C++ compiler" in first
        and "without a CUDA graph" in second
    )
    assert same_weights(agent, run_for(dataset, 5)[0])


@slow
@pytest.mark.parametrize("algo", ALGOS)
def test_compiled_equals_eager_and_never_recompiles(algo, capsys, monkeypatch):
    if algo != "uhm" or not shutil.which("g++"):  # Generating code takes a minute: only trace.
        compile = torch.compile
        monkeypatch.setattr(
            torch, "compile", lambda *args, **kwargs: compile(*args, **kwargs, backend="eager")
        )
    # SOAP's first moments lack rank, so rounding picks their basis, and the two would part.
    dataset, settings = Dataset(episodes()), {"optimizer": "adam", "learning_rate": 1e-3}
    settings |= {"depth": 1} if algo == "uhm" else {}
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled, metrics = run_for(dataset, 6, compile=True, algo=algo, **settings)
    assert "warning: training without" not in capsys.readouterr().err
    eager, eager_metrics = run_for(dataset, 6, algo=algo, **settings)
    assert len({row["lambda"] for row in metrics}) == 6
    assert metrics == [pytest.approx(row, rel=1e-4) for row in eager_metrics]
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("steps", "allowed", "expected"), [(3, True, False), (10**6, True, True), (10**6, False, False)]
)
def test_only_long_runs_compile(steps, allowed, expected):
    with (
        mock.patch.object(uhm, "updates", side_effect=KeyboardInterrupt) as spy,
        pytest.raises(KeyboardInterrupt),
    ):
        uhm.train(Args(**TINY, total_steps=steps, compile=allowed), episodes())
    assert spy.call_args.args[2] == expected


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
class TestOnCuda:
    @pytest.mark.parametrize("algo", ALGOS)
    def test_graph_equals_eager(self, algo, capsys):
        dataset = Dataset(episodes())
        agent, metrics = run_for(dataset, 100, capture=True, algo=algo, device="cuda")
        eager, eager_metrics = run_for(dataset, 100, algo=algo, device="cuda")
        assert "warning: training without" not in capsys.readouterr().err
        assert metrics == [pytest.approx(row, rel=1e-3, abs=1e-4) for row in eager_metrics]
        torch.testing.assert_close(agent.state_dict(), eager.state_dict(), atol=1e-3, rtol=0)

    @pytest.mark.parametrize("algo", ALGOS)
    def test_compiled_graph_never_syncs_and_keeps_drawing(self, algo, capsys):
        dataset = Dataset(episodes())
        agent = make_agent(dataset, algo=algo, device="cuda", total_steps=10, learning_rate=0)
        results = trainers_updates(agent, dataset, True, True)
        for _ in range(5):  # compilation, warm-up and capture
            next(results)
        assert "warning: training without" not in capsys.readouterr().err
        torch.cuda.set_sync_debug_mode("error")
        try:
            first, second = (
                {name: value.clone() for name, value in next(results).items()} for _ in range(2)
            )
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert first["q_mean"] != second["q_mean"] and 0 < first["lambda"] < second["lambda"]

    def test_a_failed_capture_leaves_a_working_update(self):
        code = "import helpers as h, stand_ins, uhm; kind = uhm.AugmentedDataset\n"
        code += "sample = kind.sample\n"  # In a process of its own, since it may spoil one.
        code += "kind.sample = lambda d, agent: (agent.step.item(), sample(d, agent))[1]\n"
        code += "stand_ins.run_for(h.Dataset(h.episodes()), 6, capture=True, device='cuda')"
        paths = os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))
        run = command(code, script="-c", env=os.environ | {"PYTHONPATH": paths})
        assert run.returncode == 0 and "without a CUDA graph" in run.stderr, run.stderr

    def test_resumed_run_matches_and_loads_on_a_cpu(self):
        args = Args(**TINY | {"device": "cuda"}, total_steps=40, log_every=10, checkpoint_every=15)
        whole = uhm.train(changed(args, run_dir="whole"), episodes())
        with failing_save(30, OSError()), pytest.raises(OSError):
            uhm.train(changed(args, run_dir="parts"), episodes())
        uhm.train(changed(args, run_dir="parts"), episodes())
        assert not torch.load("parts/checkpoint.pt", weights_only=True)["weights"]["step"].is_cuda
        torch.testing.assert_close(
            uhm.load("parts").state_dict(), whole.cpu().state_dict(), atol=1e-4, rtol=0
        )
