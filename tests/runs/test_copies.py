"""Copies of uhm.py: renamed, edited, pasted into a cell, or with only the top-level files."""

import os
import re
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import uhm
from helpers import ROOT, TINY, command, episodes, flags_for, same_weights, slow

SOURCE = (ROOT / "uhm.py").read_text(encoding="utf-8")
RUN = TINY | {"env_id": "pointmaze-medium-navigate", "dataset_dir": ".", "total_steps": 6}
RUN |= {"eval_episodes": 0}
EDIT = "total = model_loss + critic_loss", "total = 0 * model_loss + critic_loss"


@pytest.fixture(autouse=True)
def maze_file():
    places, pushes = np.random.default_rng(0).uniform(-1, 1, (2, 60, 2))
    arrays = {"observations": places, "qpos": places, "actions": pushes}
    np.savez("pointmaze-medium-navigate-v0.npz", **arrays, terminals=np.arange(60) == 59)


@pytest.fixture
def imported(monkeypatch):
    def run(name, source, is_a_file=True):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        if is_a_file:
            module.__file__ = f"{name}.py"
            Path(module.__file__).write_text(source, encoding="utf-8")
        exec(source, vars(module))
        return module

    return run


def trained(module):
    return module.train(module.Args(**RUN))


@pytest.mark.parametrize(("name", "is_a_file"), [("mine", True), ("__main__", False)])
def test_a_renamed_file_and_a_notebooks_cell_train_the_same_weights(imported, name, is_a_file):
    copy = imported(name, SOURCE, is_a_file)
    agent = trained(copy)
    assert type(agent) is copy.Agent and same_weights(agent, trained(uhm))
    assert same_weights(copy.load(agent.args.run_dir), agent)


def test_an_edited_copy_runs_its_edit_or_refuses(imported):
    copy = imported("mine", SOURCE.replace(*EDIT))
    usual, edited = trained(uhm), trained(copy)
    assert edited.args.run_dir != usual.args.run_dir and not same_weights(edited.flow, usual.flow)
    for request in [
        lambda: copy.train(copy.Args(**RUN), episodes()),
        lambda: copy.Args(**RUN, algo="td"),
        lambda: copy.Dataset(episodes()),
    ]:
        with pytest.raises(copy.InputError, match="would ignore this copy"):
            request()


def test_a_run_belongs_to_the_code_that_was_imported_and_not_to_a_later_edit(imported):
    before = imported("mine", SOURCE)
    Path("mine.py").write_text(SOURCE.replace(*EDIT), encoding="utf-8")
    assert trained(before).args.run_dir == trained(uhm).args.run_dir


@slow
def test_the_five_top_level_files_train_score_and_test_alone():
    for name in "uhm.py", "eval.py", "test_uhm.py", "requirements.txt", "README.md":
        shutil.copy(ROOT / name, name)
    alone = {"env": os.environ | {"PYTHONPATH": "", "PYTEST_ADDOPTS": ""}}
    assert command("import uhm_extras", script="-c", **alone).returncode == 1
    assert command(*flags_for(**RUN, run_dir="run"), script="uhm.py", **alone).returncode == 0
    scored = command("run", "--episodes", "1", script="eval.py", **alone)
    assert re.search("after 6 updates: .* success 0, return -1000, .* episodes 1", scored.stdout)
    quick = "operator or (on_the_puzzle and cpu)"
    tested = command("pytest", "test_uhm.py", "-k", quick, script="-m", **alone)
    assert tested.returncode == 0, tested.stdout
