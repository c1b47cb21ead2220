import itertools
import re
from pathlib import Path

import pytest
import torch

import uhm
from experiments import speed
from helpers import ROOT, command


def test_counted_flops_equal_a_count_by_hand():
    dataset = uhm.Dataset(speed.synthetic_arrays(100))
    args = uhm.Args(
        algo="td",
        device="cpu",
        width=16,
        depth=1,
        batch_size=8,
        alpha_unit="return",
        critics=2,
        optimizer="adam",
    )
    actor, critics, actor_head, critic_heads = 55 * 16 + 16 * 5, 2 * (60 * 16 + 16), 16 * 5, 2 * 16
    target = actor + critics
    critic_loss = (
        2 * critics + critic_heads
    )  # forward, weight gradients, and input gradients above the first layer
    actor_loss = 2 * actor + actor_head + 2 * critics
    assert speed.Products(args, dataset).flops == 2 * 8 * (target + critic_loss + actor_loss)


def test_a_slow_spell_does_not_count(monkeypatch):
    times = itertools.chain([1], [1000] * 5, [2] * 5)
    monkeypatch.setattr(speed, "timed", lambda *_: next(times))
    assert speed.seconds_per_call({"ours": None}, "cpu", 1) == {"ours": 2}


@pytest.mark.slow
def test_benchmark_reports_each_path_and_size(capsys):
    common = ["--preset", "cpu", "--device", "cpu", "--seconds", "0.01"]
    speed.main([*common, "--algos", "td", "--no-compile"])
    speed.main([*common, "--scale", "--rows", "1000", "2000"])
    output = re.sub(" +", " ", capsys.readouterr().out)
    assert "| td | eager |" in output and "| 1,000 |" in output and "| 2,000 |" in output


@pytest.mark.slow
def test_the_gpu_check_writes_its_report():
    done = command("--out", "report.md", script=ROOT / "experiments/gpu_check.py")
    report = Path("report.md").read_text()
    assert done.returncode == 0 and "FAILED" not in report, done.stdout + done.stderr
    assert report.count(": passed\n") == 2 and " together " in report
    assert ("NO GPU" in report) != torch.cuda.is_available()
