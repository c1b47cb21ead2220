"""A run inside someone's program, on someone's cluster: it takes nothing, and leaves nothing."""

import errno
import itertools
import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch

import uhm
from helpers import (
    TINY,
    changed,
    episodes,
    from_file,
    pendulum_sized,
    posix,
    read_log,
    same_weights,
    save,
)
from uhm import Args, InputError
from uhm_extras.reports import tables

RUN = TINY | {"total_steps": 6, "eval_every": 3, "eval_episodes": 1, "time_limit": 2}


class Lottery(gymnasium.Env):
    """It draws from every global generator, and pays an array."""

    observation_space = gymnasium.spaces.Box(0, 100, (3,))
    action_space = gymnasium.spaces.Box(0, 4, (2,))

    def reset(self, seed=None, options=None):
        return np.ones(3), {}

    def step(self, action):
        prize = random.random() + np.random.rand(1) + torch.rand(()).item()
        return np.ones(3), prize, False, False, {}


def globals_now():
    generators = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    settings = torch.get_default_dtype(), torch.get_float32_matmul_precision()
    modes = torch.get_num_threads(), torch.is_grad_enabled()
    return generators, torch.get_rng_state().tolist(), settings, modes


def test_a_run_leaves_every_global_as_it_was_and_depends_on_none():
    usual = uhm.train(Args(**RUN, run_dir="usual"), episodes(), env=Lottery)
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("high")
    torch.set_num_threads(3)
    try:
        with torch.no_grad():
            before = globals_now()
            other = uhm.train(Args(**RUN, run_dir="other"), episodes(), env=Lottery)
            assert globals_now() == before
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
        torch.set_num_threads(1)
    assert same_weights(other, usual) and read_log("other") == read_log("usual")


def test_a_run_uses_its_own_number_of_threads():
    counts = []
    for threads in None, 2:
        args = Args(**RUN, threads=threads, run_dir=f"run{threads}")
        uhm.train(args, episodes(), callback=lambda _: counts.append(torch.get_num_threads()))
    assert counts == [1, 2] and torch.get_num_threads() == 1


def test_a_long_run_takes_more_threads_and_keeps_their_number_when_it_continues(monkeypatch):
    counts = []

    def stop(row):
        counts.append(torch.get_num_threads())
        raise KeyboardInterrupt

    for most, given in (3, None), (2, None), (4, 1):
        monkeypatch.setattr(uhm, "MOST_THREADS", most)
        args = Args(**TINY, total_steps=20_000, log_every=1, compile=False, threads=given)
        with pytest.raises(KeyboardInterrupt):
            uhm.train(changed(args, run_dir="run"), episodes(), callback=stop)
        assert json.loads(Path("run/config.json").read_text())["threads"] == counts[-1]
    assert counts == [3, 3, 1]


@pytest.mark.parametrize(("cores_had", "threads"), [(1.95, 2), (1.3, 1)])
def test_threads_give_way_only_on_busy_cores(cores_had, threads, monkeypatch):
    clock = [0]
    monkeypatch.setattr(uhm.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(uhm.time, "process_time", lambda: cores_had * clock[0])

    def one_second_each():
        for index in itertools.count():
            clock[0] += 1
            yield index

    torch.set_num_threads(2)
    assert list(itertools.islice(uhm.with_thread_fallback(one_second_each()), 20)) == list(
        range(20)
    )
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("backend", ["cuda", "mkldnn"])
def test_a_precision_set_in_torchs_newer_way_is_put_back(backend):
    torch.set_float32_matmul_precision("highest")
    matmul = getattr(torch.backends, backend).matmul
    matmul.fp32_precision = "tf32"
    uhm.train(Args(**RUN), episodes())
    assert matmul.fp32_precision == "tf32"


@pytest.mark.parametrize("preset", ["cpu", "paper"])
def test_an_agent_answers_and_learns_alike_when_torch_defaults_to_float64(preset):
    arrays = episodes()
    rows = arrays["observations"], arrays["actions"]
    usual = uhm.train(Args(**RUN, preset=preset, run_dir="run"), arrays)
    torch.set_default_dtype(torch.float64)
    agent, dataset = uhm.load("run"), uhm.Dataset(arrays)
    assert np.array_equal(agent.act(rows[0]), usual.act(rows[0]))
    assert np.array_equal(agent.value(*rows), usual.value(*rows))
    assert agent.predict(*rows, 2)[0].dtype == np.float32
    assert agent.update(dataset.sample(agent))["critic_loss"].isfinite()


def test_evaluate_gives_one_score_and_leaves_every_global_as_it_was():
    agent, scores = uhm.train(Args(**RUN), episodes()), []
    for seed in 0, 1:
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        before = globals_now()
        scores.append(uhm.evaluate(agent, gymnasium.wrappers.TimeLimit(Lottery(), 2), 2))
        assert globals_now() == before
    assert scores[0] == scores[1]


def test_a_path_given_as_data_is_recorded_as_the_flag_would_be():
    np.savez("data.npz", **episodes())
    assert uhm.train(Args(**RUN), Path("data.npz")).args.dataset == "data.npz"


def test_evaluation_changes_no_training_whichever_generator_the_environment_draws_from():
    def train(count):
        def policy(observations):
            return torch.full((len(observations), 2), random.random() + np.random.rand())

        args = Args(**RUN | {"eval_episodes": count})
        return uhm.train(args, episodes(), env=Lottery, policy=policy)

    assert same_weights(train(1), train(3))


def test_runs_in_threads_give_what_their_seeds_give_alone():
    def train(seed, place):
        return uhm.train(Args(**RUN, seed=seed, run_dir=f"{place}{seed}"), episodes())

    with ThreadPoolExecutor(2) as pool:
        threaded = list(pool.map(train, [0, 1], ["thread"] * 2))
    assert all(same_weights(threaded[seed], train(seed, "alone")) for seed in (0, 1))


def test_a_saved_agent_holds_none_of_its_machines_folders(tmp_path):
    np.savez("data.npz", **episodes())
    uhm.train(Args(**RUN, dataset=tmp_path / "data.npz", run_dir=tmp_path / "parent"))
    places = {"dataset": tmp_path / "data.npz", "dataset_dir": tmp_path}
    uhm.train(Args(**RUN, **places, init_from=tmp_path / "parent")).save("agent.pt")
    assert tmp_path.name.encode() not in Path("agent.pt").read_bytes()
    assert uhm.load("agent.pt", torch.device("cpu")).step == 6


def test_a_parent_is_its_content_and_not_its_path():
    for seed in 0, 1:
        uhm.train(Args(**RUN, seed=seed), episodes()).save(f"parent{seed}.pt")
    args = Args(**RUN, init_from="parent0.pt", run_dir="child")
    child = uhm.train(args, episodes())
    os.replace("parent0.pt", "moved.pt"), os.replace("parent1.pt", "parent0.pt")
    assert same_weights(uhm.train(changed(args, init_from="moved.pt"), episodes()), child)
    with pytest.raises(InputError, match="holds another run: inputs"):
        uhm.train(args, episodes())


def test_a_table_keeps_a_users_parts_and_other_code_apart(monkeypatch):
    class Mine(uhm.Measure):
        pass

    def labels_after(seed, **parts):
        uhm.train(Args("Pendulum-v1", **RUN, seed=seed, preset="paper"), pendulum_sized(), **parts)
        groups, _ = tables.group_runs(tables.read_runs(Path("runs"))[0])
        return sorted(group.variant.partition("batch_size=32, ")[2] for group in groups)

    labels_after(0)
    usual, own = labels_after(1, measure=Mine)
    assert "Mine" in own and "code" not in usual + own
    monkeypatch.setattr(uhm.Agent, "code", "edited")
    labels = labels_after(2)
    assert len(labels) == 3 and sum(label.endswith("code edited") for label in labels) == 1


def test_the_stated_versions_are_those_that_were_imported(monkeypatch):
    Path("system/numpy-1.0.dist-info").mkdir(parents=True)
    Path("system/numpy-1.0.dist-info/METADATA").write_text("Name: numpy\nVersion: 1.0\n")
    monkeypatch.setattr(sys, "path", [*sys.path, os.path.abspath("system")])
    uhm.train(Args(**RUN, run_dir="run"), episodes())
    assert json.loads(Path("run/config.json").read_text())["versions"]["numpy"] == np.__version__


@posix
def test_a_run_needs_no_locks_rebuilds_its_side_files_and_leaves_no_litter():
    args = Args(**RUN, run_dir="run")
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available")):
        uhm.train(args, episodes())
        whole = {path: path.read_bytes() for path in Path("run").glob("*.json*")}
        for path in [*whole, Path("run/checkpoint.pt.0123abcd.partial")]:
            path.write_text("{")
        uhm.train(args, episodes())
    assert len(whole) == 3 and {path: path.read_bytes() for path in whole} == whole
    assert not list(Path("run").glob("*.partial"))


@posix
def test_a_file_that_another_program_is_writing_is_called_locked():
    import fcntl

    save("data.hdf5", episodes())
    with open("data.hdf5") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(InputError, match="is locked"):
            from_file("data.hdf5")


def test_everyday_slips_get_their_true_cause():
    with pytest.raises(InputError, match=r"hopper-medium` doesn't exist\. Name an installed"):
        uhm.train(Args("hopper-medium-v2", **RUN), episodes())
    with pytest.raises(InputError, match=r"3 finite numbers, unlike this <class 'tuple'>"):
        uhm.train(Args(**RUN), episodes()).act(Lottery().reset())
