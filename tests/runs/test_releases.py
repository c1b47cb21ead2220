"""What earlier releases stored opens whole. Their own code gave the answers in answers.json."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import uhm
from helpers import ROOT, command, flags_for, read_log, slow
from uhm import Args, InputError
from uhm_extras.commands import sweep
from uhm_extras.reports import tables
from uhm_extras.runs.upgrade import upgrade_settings

# Each run was stopped on its way, with these settings and its own.
SETTINGS = {"device": "cpu", "width": 8, "reward_width": 8, "depth": 2}
SETTINGS |= {"batch_size": 32, "total_steps": 40, "log_every": 10, "checkpoint_every": 15}
FIRST = {"dataset": "data.npz"}
SECOND = {"dataset": "flat.npz", "eval_episodes": 0}
CUBE = {"env_id": "cube-single-play", "dataset_dir": ".", "eval_episodes": 0}
RUNS = {
    "0.1/runs/own-data-uhm-seed0-da8ba98c": FIRST,
    "0.1/runs/own-data-uhm-seed1-b78764d2": FIRST | {"preset": "paper", "seed": 1},
    "0.1/runs/own-data-td-seed0-07326e24": FIRST | {"algo": "td"},
    "0.1/runs/own-data-dtd-seed0-e01901ab": FIRST | {"algo": "dtd"},
    "0.1/runs/own-data-mbtd-seed0-6c228531": FIRST | {"algo": "mbtd"},
    "0.1/runs/own-data-ghm-seed0-2473e2fc": FIRST | {"algo": "ghm"},
    "0.2/landmarks": {"env_id": "cube-single-play", "preset": "chunked", "dataset": "arm.npz"},
    "0.2/keyed": SECOND | {"dataset": "keyed.npz"},
    "0.2/clipped": SECOND | {"clip_futures": True},
    "0.2/pending": SECOND | {"env_id": "Pendulum-v1", "eval_episodes": 1, "eval_every": 10},
    "0.3/own": SECOND,
    "0.3/dtd": SECOND | {"algo": "dtd"},
    "0.3/mbtd": SECOND | {"algo": "mbtd"},
    "0.3/cube": CUBE,
    "0.3/bf16": CUBE,  # Its answer is that of continuing in fp32.
    "0.3/paper": CUBE | {"preset": "paper"},
    "0.3/chunked": CUBE | {"preset": "chunked"},
    # It had anchors. Its answer is that of continuing without them.
    "0.3/maze": CUBE | {"env_id": "pointmaze-medium-navigate"},
    "0.4/own": SECOND,
    "0.4/dtd": SECOND | {"algo": "dtd"},
    "0.4/valued": SECOND | {"policy": "dtd"},
    "0.4/pending": SECOND
    | {"env_id": "Pendulum-v1", "algo": "td", "eval_episodes": 1, "eval_every": 20},
    "0.4/cube": CUBE | {"env_id": "cube-double-play"},  # Its default preset is another now.
    "0.4/maze": CUBE | {"env_id": "pointmaze-medium-navigate"},
}


def unpack(run):
    """The run's folder, its release's answers, and the observations that those are about."""
    release, folder = run.split("/", 1)
    shutil.copytree(ROOT / f"tests/release-{release}", ".", dirs_exist_ok=True)
    answers = json.loads(Path("answers.json").read_bytes())[Path(folder).name]
    data = RUNS[run].get("dataset", f"{RUNS[run].get('env_id')}-v0.npz").replace("keyed", "flat")
    return folder, answers, np.load(data)["observations"][:4]


@pytest.mark.parametrize("run", RUNS)
def test_an_old_agent_gives_the_answers_that_it_gave(run):
    folder, answers, observations = unpack(run)
    uhm.load(folder).save("again.pt")
    for path in folder, "again.pt":
        agent = uhm.load(path, **{key: RUNS[run][key] for key in RUNS[run].keys() & {"policy"}})
        plans = agent.plan(observations)
        np.testing.assert_allclose(plans, answers["plan"], atol=1e-5)
        actions = plans.reshape(4, -1)
        np.testing.assert_allclose(agent.value(observations, actions), answers["value"], rtol=1e-5)
        if "reward" in answers:
            rewards = agent.predict_reward(observations, actions)
            np.testing.assert_allclose(rewards, answers["reward"], rtol=1e-4, atol=1e-6)
        if "predict" in answers:
            torch.manual_seed(0)
            futures = np.nan_to_num(agent.predict(observations, actions, 2)[0])
            np.testing.assert_allclose(futures, answers["predict"], atol=1e-4)


@pytest.mark.parametrize("run", [pytest.param(x, marks=slow if x < "0.3" else ()) for x in RUNS])
def test_a_half_finished_run_that_is_named_ends_as_it_would_have(run):
    folder, answers, observations = unpack(run)
    for _ in range(2):  # The second time finds it finished.
        agent = uhm.train(Args(**SETTINGS | RUNS[run], run_dir=folder))
        values = agent.value(observations, np.reshape(answers["plan"], (4, -1)))
        np.testing.assert_allclose(values, answers["final value"], rtol=1e-4)
    log = read_log(folder)
    assert [row["step"] for row in log] == [10, 20, 30, 40]
    returns = [row["return"] for row in log if "return" in row]
    np.testing.assert_allclose(returns, answers.get("returns", []), rtol=1e-3)


def test_anchors_are_no_flag_any_more_but_stay_in_the_label_of_a_run_that_had_them():
    unpack("0.3/maze")
    configs = {
        name: json.loads(Path(name, "config.json").read_bytes()) for name in ("maze", "cube")
    }
    labels = {name: tables.variant_label(upgrade_settings(x, 2)) for name, x in configs.items()}
    assert "anchor_futures=True" in labels["maze"] and "anchor" not in labels["cube"]
    with pytest.raises(InputError, match="no setting anchor_futures"):
        Args("pointmaze-medium-navigate", anchor_futures=True)


def test_an_old_run_refuses_other_settings_and_is_not_found_by_its_hash():
    folder, *_ = unpack("0.1/runs/own-data-uhm-seed0-da8ba98c")
    with pytest.raises(InputError, match=r"beta was 0\.3, not 0\.5"):
        uhm.train(Args(**SETTINGS | FIRST, run_dir=folder, beta=0.5))
    new = uhm.train(Args(**SETTINGS | FIRST)).args
    assert new.run_dir != folder and uhm.load(folder).step == 15


@slow
def test_an_old_sweep_does_only_what_is_missing():
    unpack("0.1/runs/own-data-uhm-seed0-da8ba98c")
    words = ["--envs", "Pendulum-v1", "--seeds", "0", "1", "--"]
    words += flags_for(**SETTINGS | FIRST, eval_episodes=1)
    done = command(*words, script=ROOT / "experiments/sweep.py")
    assert done.returncode == 0 and "2 jobs, 1 to do" in done.stdout, done.stdout + done.stderr
    assert "15 done" in Path("runs/sweep/uhm/Pendulum-v1-seed1/output.log").read_text()
    assert "other code trained 1 of the jobs" in done.stderr
    groups, _ = tables.group_runs(tables.read_runs(Path("runs/sweep"))[0])
    assert [list(group.seeds) for group in groups] == [[0], [1]] and len(
        os.listdir("runs/sweep/uhm")
    ) == 2
    jobs = sweep.expand(sweep.Sweep(["Pendulum-v1"], seeds=[0, 1]), words[6:])
    assert all(job.is_done() for job in jobs)
