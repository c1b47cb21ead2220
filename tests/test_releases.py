"""The two promises: programs and run folders of the first release keep working."""

import contextlib
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import uhm
from helpers import flags_for, read_log
from test_uhm import ALGOS, ROOT, TINY, command, episodes, fitted, slow
from uhm import Args
from uhm_extras import checks, machine, sweep, tables
from uhm_extras.folders import changes, first_release_args

FIRST_RELEASE = "ff4521519b1ec6e505bc713f35d8497915a9d5f6"
# That release wrote the folders in release-0.1/ with these settings, and was stopped after 15.
SETTINGS = {"device": "cpu", "precision": "fp32", "width": 8, "reward_width": 8, "depth": 2}
SETTINGS |= {"batch_size": 32, "total_steps": 40, "log_every": 10, "checkpoint_every": 15}
SETTINGS |= {"dataset": "data.npz"}
RUNS = [{"algo": algo, "preset": "cpu"} for algo in ALGOS] + [{"preset": "paper", "seed": 1}]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """That release's own code. Stored weights would not do: processors round differently."""
    source = machine.output_of("git", "-C", ROOT, "show", f"{FIRST_RELEASE}:uhm.py")
    if not source:
        pytest.skip("needs the repository's history")
    (path := tmp_path_factory.mktemp("release") / "old_uhm.py").write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("old_uhm", path)
    module = sys.modules["old_uhm"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def copy_folders(to="."):
    shutil.copytree(ROOT / "tests/release-0.1", to, dirs_exist_ok=True)


def assert_equal_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


@slow
@pytest.mark.parametrize("preset", ["paper", "cpu"])
@pytest.mark.parametrize("algo", ALGOS)
def test_200_updates_give_the_first_releases_weights(old, algo, preset):
    agents = []
    for module in (old, uhm):
        dataset = module.Dataset(episodes())
        args = module.Args("cube-single-play", algo=algo, preset=preset, total_steps=200, **TINY)
        if module is uhm:
            args = first_release_args(args)
        torch.manual_seed(0)
        agents.append(fitted(dataset, module.Agent(args, dataset.units)))
    assert_equal_weights(*agents)


def test_the_first_releases_names_and_settings_keep_their_places(old):
    assert set(old.__all__) <= set(uhm.__all__)
    settings = list(vars(old.Args()).items())
    assert list(vars(Args()).items())[: len(settings)] == settings


@pytest.mark.parametrize("preset", [None, "paper", "cpu"])
def test_every_old_command_is_recognised_by_the_settings_that_it_had(old, preset):
    for env_id in [*checks.OGBENCH, "Pendulum-v1"]:
        given = {"env_id": env_id, "preset": preset, "device": "cpu", "precision": "fp32"}
        theirs = vars(old.resolve(old.Args(**given)))
        ours = uhm.resolve(first_release_args(Args(**given)))
        assert changes(theirs, ours) == [], env_id


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_a_half_finished_run_ends_in_its_own_folder_as_it_would_have(old, run):
    copy_folders("theirs")
    with contextlib.chdir("theirs"):
        theirs = old.train(old.Args(**SETTINGS, **run))
    copy_folders()
    folders = sorted(os.listdir("runs"))
    assert uhm.load(theirs.args.run_dir).step == 15
    for _ in range(2):  # The second time finds it finished.
        ours = uhm.train(Args(**SETTINGS, **run))
        assert ours.args.run_dir == theirs.args.run_dir and sorted(os.listdir("runs")) == folders
        assert_equal_weights(ours, theirs)
    their_log = read_log(Path("theirs", theirs.args.run_dir))
    assert read_log(ours.args.run_dir) == [pytest.approx(row, rel=1e-5) for row in their_log]


def test_an_old_run_keeps_its_defaults_and_a_new_one_gets_todays():
    copy_folders()
    continued, new = (uhm.train(Args(**SETTINGS, preset="cpu", seed=seed)).args for seed in (0, 5))
    assert (continued.run_dir, continued.flip_fraction) == ("runs/own-data-uhm-seed0-da8ba98c", 0.4)
    assert new.flip_fraction == 0


def test_an_old_run_keeps_its_units_when_the_data_would_now_get_others(old):
    arrays = episodes() | {"actions": episodes()["actions"] / 100}
    theirs = old.train(old.Args(**TINY, total_steps=3, run_dir="run"), arrays)
    ours = uhm.train(Args(**TINY, total_steps=3, run_dir="run"), arrays)
    assert np.array_equal(ours.act(arrays["observations"]), theirs.act(arrays["observations"]))


@slow
def test_an_old_sweep_does_only_what_is_missing():
    copy_folders()
    words = ["--envs", "Pendulum-v1", "--seeds", "0", "1", "--"]
    words += flags_for(**SETTINGS, eval_episodes=1)
    done = command(*words, script=ROOT / "experiments/sweep.py")
    assert done.returncode == 0 and "2 jobs, 1 to do" in done.stdout, done.stdout + done.stderr
    assert "15 done" in Path("runs/sweep/uhm/Pendulum-v1-seed1/output.log").read_text()
    (group,), _ = tables.group_runs(tables.read_runs(Path("runs/sweep"))[0])
    assert list(group.seeds) == [0, 1]
    assert all(
        job.is_done() for job in sweep.expand(sweep.Sweep(["Pendulum-v1"], seeds=[0, 1]), words[6:])
    )
