import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import uhm
from helpers import ROOT
from uhm_extras.commands import sweep
from uhm_extras.data import fetch
from uhm_extras.reports import tables

TINY = "--device cpu --width 8 --reward-width 8 --depth 1 --batch-size 8"
TINY += " --eval-episodes 1 --dataset data.npz"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    arrays = {
        "observations": rng.normal(0, 0.03, (50, 3)).cumsum(0),
        "actions": rng.random(50),
        "rewards": rng.random(50),
    }
    np.savez("data.npz", **arrays, terminals=np.zeros(50))


def test_suites_expand_to_the_papers_100_tasks():
    jobs = sweep.expand(
        sweep.Sweep(["standard", "noisy", "long-horizon", "scene-play-v0"]), ["--beta", "0"]
    )
    assert len(jobs) == len({job.folder for job in jobs}) == 100
    last = jobs[-1].args()
    assert (last.env_id, last.task, last.beta) == ("humanoidmaze-giant-navigate", 5, 0)


def test_every_named_variant_is_a_different_setting():
    jobs = sweep.expand(
        sweep.Sweep(["scene-play"], [0], variants=list(sweep.VARIANTS)), ["--preset", "cpu"]
    )
    assert len({tables.variant_label(vars(job.settings)) for job in jobs}) == len(sweep.VARIANTS)


@pytest.mark.parametrize(
    ("words", "message"),
    [("--envs standrd", "not an OGBench"), ("--envs noisy --variants sac", "not one of")]
    + [("--envs noisy -- --gamma 2", "gamma must be from")]
    + [("--envs noisy --variants a=--beta=0 A=--beta=1", "two different jobs would share")]
    + [("--envs noisy --variants ../a=--beta=0", "cannot name a folder")],
)
def test_a_bad_sweep_starts_nothing(words, message):
    with pytest.raises(SystemExit, match=message):
        sweep.main(words.split())
    assert not Path("runs").exists()


def test_each_dataset_is_fetched_once_and_a_missing_one_stops_no_other():
    jobs = sweep.expand(sweep.Sweep(["antmaze-large-navigate", "scene-play"], seeds=[0, 1]), [])
    with mock.patch.object(fetch, "any_file", side_effect=[uhm.InputError("no"), "file"]) as find:
        assert sweep.with_data(jobs) == jobs[10:]
    assert find.call_count == 2
    assert [note.split(":")[0] for note in tables.read_runs(Path("runs"))[1]] == [
        "never started"
    ] * 20


@pytest.mark.slow
def test_a_failed_job_stops_no_other_and_only_it_is_tried_again(capsys):
    grid = [
        "--envs",
        "Pendulum-v1",
        "--tasks",
        "0",
        "--variants",
        "bad=--dataset lost.npz",
        "td",
        "--",
        *TINY.split(),
    ]
    with pytest.raises(SystemExit, match="1 of 2 jobs failed"):
        sweep.main([*grid, "--total-steps", "2"])
    assert "lost.npz: No such file" in capsys.readouterr().out
    assert [run.config["algo"] for run in tables.read_runs(Path("runs"))[0]] == ["td"]
    for change, listed in [
        ([], 1),
        (["--beta", "0.5"], 2),
        (["--dataset", "other.npz"], 2),
    ]:  # These are not done.
        sweep.main(["--dry-run", *grid, "--total-steps", "2", *change])
        assert capsys.readouterr().out.count("python uhm.py") == listed


def test_own_data_needs_no_environment():
    for options, common in [({"dataset": Path("data.npz")}, []), ({}, ["--dataset", "data.npz"])]:
        jobs = sweep.expand(sweep.Sweep(seeds=[0, 1], **options), common)
        assert [job.folder.name for job in jobs] == ["own-data-seed0", "own-data-seed1"]
        assert (jobs[1].settings.env_id, jobs[1].settings.dataset) == (None, "data.npz")
    with pytest.raises(SystemExit, match="give --envs or --dataset"):
        sweep.main([])


def test_a_job_is_not_done_once_another_file_takes_its_datas_place():
    def job():
        return sweep.expand(sweep.Sweep(), [*TINY.split(), "--total-steps", "1"])[0]

    uhm.train(job().args())
    assert job().is_done()
    arrays = dict(np.load("data.npz"))
    np.savez("data.npz", **arrays | {"rewards": -arrays["rewards"]})
    assert not job().is_done()


def test_a_large_sweep_goes_to_slurm_in_slices(monkeypatch):
    submitit = pytest.importorskip("submitit")
    jobs = sweep.expand(sweep.Sweep(seeds=list(range(5))), TINY.split())
    executor = mock.Mock()
    executor.submit_array.side_effect = lambda teams: [mock.Mock(job_id="1")] * len(teams)
    monkeypatch.setattr(sweep, "LARGEST_ARRAY", 2)
    monkeypatch.setattr(submitit, "AutoExecutor", lambda *_, **__: executor)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: mock.Mock(stdout=""))
    sweep.submit(sweep.with_data(jobs), sweep.Sweep())
    assert [len(call.args[0]) for call in executor.submit_array.call_args_list] == [2, 2, 1]


def has_slurm():
    return (
        shutil.which("sbatch")
        and subprocess.run(["scontrol", "ping"], capture_output=True).returncode == 0
    )


def wait_for(condition):
    deadline = time.monotonic() + 400
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.mark.slow
def test_slurm_array_survives_a_requeue():
    """On a cluster, pass pytest a --basetemp that the nodes share."""
    if not has_slurm():
        pytest.skip("needs a running Slurm")
    flags = [
        *TINY.split(),
        "--total-steps",
        "3000",
        "--log-every",
        "100",
        "--checkpoint-every",
        "250",
    ]
    grid = shlex.split("--envs Pendulum-v1 --seeds 0 1 --slurm --gpus 0 --cpus 1 --memory-gb 2")
    words = [sys.executable, ROOT / "experiments/sweep.py", *grid, "--", *flags]
    assert "submitted 2 jobs" in subprocess.check_output(words, text=True)
    assert "submitted 0 jobs" in subprocess.check_output(words, text=True)

    folders = sorted(Path("runs/sweep/uhm").iterdir())
    log, job = folders[0] / "metrics.jsonl", (folders[0] / "slurm-id").read_text()
    wait_for(lambda: log.exists() and log.read_text().count("\n") >= 4)
    subprocess.run(["scontrol", "requeue", job], check=True)
    state = ["squeue", "--noheader", "--format=%T", "--jobs", job]
    wait_for(lambda: "PENDING" in subprocess.check_output(state, text=True))
    assert 250 <= uhm.load(folders[0]).step < 3000
    subprocess.run(
        ["scontrol", "update", f"JobId={job}", "StartTime=now"], check=True
    )  # Skip Slurm's waiting time.
    wait_for(lambda: all((folder / "result.json").exists() for folder in folders))

    assert [json.loads(line)["step"] for line in log.read_text().splitlines()] == list(
        range(100, 3001, 100)
    )
    torch.set_num_threads(1)
    straight = uhm.train(
        sweep.Job(Path(), [*flags, "--env-id", "Pendulum-v1", "--run-dir", "straight"]).args()
    )
    torch.testing.assert_close(uhm.load(folders[0]).state_dict(), straight.state_dict())
