import csv
import io
import json
import math
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import eval as cli
import uhm
from experiments import pictures

TINY = {"device": "cpu", "width": 8, "reward_width": 8, "depth": 1, "batch_size": 8, "total_steps": 4}


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_eval(monkeypatch, capsys):
    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["eval.py", *words])
        cli.main()
        return capsys.readouterr()

    return run


def train(env_id, size, action_size, **settings):
    rng = np.random.default_rng(0)
    arrays = {"observations": rng.normal(size=(50, size)), "actions": rng.uniform(-1, 1, (50, action_size))}
    arrays |= {"rewards": -np.ones(50), "terminals": np.zeros(50)}
    return uhm.train(uhm.Args(env_id, **TINY | {"run_dir": "run", "eval_episodes": 0} | settings), arrays)


def fake_run(success, seed=0, task=1, origin="official", finished=True, **settings):
    folder = Path("runs", str(len(list(Path().glob("runs/*")))))
    folder.mkdir(parents=True)
    config = asdict(uhm.resolve(uhm.Args("scene-play", task, seed=seed, device="cpu", run_dir=folder, **settings)))
    config["data"] = {"origin": origin, "rows": 1000, "fingerprint": f"task{task}"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "metrics.jsonl").write_text("".join(json.dumps({"step": s, "success": success}) + "\n" for s in (1, 2)))
    if finished:
        (folder / "result.json").write_text(json.dumps({"format_version": 1, "evaluations": 3, "success": success}))
    return folder


def csv_rows(run_eval, *words):
    output = run_eval("runs", "--format", "csv", *words)
    return list(csv.DictReader(io.StringIO(output.out))), output.err


def test_eval_reproduces_the_last_logged_score(run_eval):
    train("Pendulum-v1", 3, 1, eval_episodes=2, eval_every=2)
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert run_eval("run").out == f"Pendulum-v1 after 4 updates, 2 episodes: return {last['return']:.1f}\n"


def test_an_agent_without_a_simulator_needs_one_named(run_eval):
    train(None, 3, 1)
    with pytest.raises(SystemExit, match="name one with --env-id"):
        run_eval("run")
    assert "1 episodes: return -" in run_eval("run/checkpoint.pt", "--env-id", "Pendulum-v1", "--episodes", "1").out


def test_a_checkpoint_cannot_name_a_module_to_import(run_eval):
    train(None, 3, 1)
    saved = torch.load("run/checkpoint.pt", weights_only=True)
    saved["args"]["env_id"] = "tabnanny:Pendulum-v1"
    torch.save(saved, "run/checkpoint.pt")
    with pytest.raises(SystemExit, match="imports a module"):
        run_eval("run")
    assert "tabnanny" not in sys.modules


def test_table_averages_tasks_within_a_seed_and_then_seeds(run_eval):
    for seed, scores in enumerate([(0.2, 0.4), (0.5, 0.5), (0.4, 1.0)]):
        for task, score in enumerate(scores, 1):
            fake_run(score, seed, task)
    (row,), notes = csv_rows(run_eval)
    assert (row["tasks"], row["seeds"], row["mean"], row["paper"], notes) == ("1 2", "0 1 2", "50.0", "43", "")
    assert float(row["t95_half_width"]) == pytest.approx(4.303 * 20 / math.sqrt(3), abs=0.05)
    assert [row["mean"] for row in csv_rows(run_eval, "--by-task")[0]] == ["36.7", "63.3"]
    assert "| 50.0 ± 49.7 | 43 |" in run_eval("runs", "--curves", "plots/curves.png").out
    assert r"50.0 $\pm$ 49.7 & 43 \\" in run_eval("runs", "--format", "latex").out
    assert np.array(Image.open("plots/curves.png")).std() > 10


def test_table_keeps_unlike_runs_apart_and_reports_gaps(run_eval):
    fake_run(0.1, task=1), fake_run(0.3, task=2), fake_run(0.9, task=2), fake_run(0.4, seed=1)
    fake_run(0.5, origin="regenerated"), fake_run(0.6, tail_mass=0.1), fake_run(0.7, algo="td")
    unfinished, damaged = fake_run(1, seed=1, task=2, finished=False), fake_run(1, seed=2)
    (damaged / "result.json").write_text("{")
    rows, notes = csv_rows(run_eval)
    assert sorted(row["mean"] for row in rows) == ["20.0", "40.0", "50.0", "60.0", "70.0"]
    assert {row["paper"] for row in rows if row["mean"] == "70.0"} == {"40"}
    for note in [f"unfinished: {unfinished}", f"unreadable: {damaged}", "seed 1, tasks [2]", "counted once"]:
        assert note in notes
    assert r"tail\_mass=0.1" in run_eval("runs", "--format", "latex").out


def test_prediction_errors_compare_with_the_state_n_steps_on(monkeypatch):
    monkeypatch.setattr(uhm, "rollout", lambda *_: [(np.array([float(t)]), np.zeros(1), 0, {}) for t in range(9)])
    agent = SimpleNamespace(final_k_max=3, units=SimpleNamespace(observation_scale=torch.tensor([2.0])))
    agent.predict = lambda observations, actions, n: (observations + n + 1, None)
    assert pictures.prediction_errors(agent, None) == {1: (0.5, 0.5), 2: (0.5, 1), 3: (0.5, 1.5)}


@pytest.mark.slow
def test_pictures_of_a_maze_model(run_eval):
    train("pointmaze-medium-navigate", 2, 2)
    run_eval("run", "--futures", "f.png", "--errors", "e.png")
    assert all(np.array(Image.open(name)).std() > 10 for name in ("f.png", "e.png"))


@pytest.mark.slow
def test_video_on_a_headless_machine():
    train("cube-single-play", 28, 5)
    words = [sys.executable, cli.__file__, "run", "--video", "v.gif"]
    headless = {name: value for name, value in os.environ.items() if name not in ("DISPLAY", "MUJOCO_GL")}
    done = subprocess.run(words, capture_output=True, text=True, env=headless)
    if "cannot render" in done.stderr and not os.environ.get("CI"):
        pytest.skip("this machine has no EGL")
    assert done.returncode == 0, done.stderr
    assert Image.open("v.gif").n_frames > 1
