import ast
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from pickle import dumps, loads
from unittest import mock

import numpy as np
import pytest
import torch
import tyro

import uhm
from test_uhm import (
    ROOT,
    TINY,
    episodes,
    make_agent,
    slow,
)
from uhm import Args, Dataset, InputError
from uhm_extras import checks, folders


@pytest.mark.parametrize(
    ("env_id", "task"),
    [("puzzle-3x3-play", 4), ("puzzle-3x3-play-v0", 4), ("puzzle-3x3-play-singletask-v0", 4)]
    + [("puzzle-3x3-play-singletask-task2-v0", 2), ("puzzle-3x3-play-v0.npz", 4)],
)
def test_every_spelling_names_the_same_dataset(env_id, task):
    args = uhm.resolve(Args(env_id=env_id))
    assert (args.env_id, args.task) == ("puzzle-3x3-play", task)


def test_explicit_settings_beat_presets_even_at_zero():
    zeros = {"alpha": 0, "lambda_final": 0, "policy_noise": 0, "goal_fraction": 0, "gamma": 0}
    args = uhm.resolve(Args(env_id="cube-triple-play", preset="cpu", **zeros))
    assert {key: getattr(args, key) for key in zeros} == zeros
    paper = uhm.resolve(Args(env_id="cube-triple-play", preset="paper", seed=np.int64(3)))
    assert (paper.total_steps, paper.width, paper.depth, paper.lambda_final, paper.seed) == (
        10**6,
        512,
        4,
        0.9,
        3,
    )
    assert uhm.resolve(paper) == paper


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_id": "puzzle-3x3-paly"}, "nearest are puzzle-3x3-play"),
        ({"env_id": "puzzle-3x3-play-singletask-task6-v0"}, "nearest are puzzle-3x3-play"),
        ({"env_id": "visual-cube-single-play"}, "image observations"),
        ({"env_id": "powderworld-easy-play"}, "discrete actions"),
        ({"env_id": "scene-play-singletask-task1-v0", "task": 2}, "contradicts"),
        ({"env_id": None}, "give --env-id"),
        ({"task": 0}, "--task must be from 1 to 5"),
        ({"gamma": 1}, "--gamma must be"),
        ({"beta": math.nan}, "--beta must be"),
        ({"tail_mass": 0}, "--tail-mass must be"),
        ({"total_steps": 1e3}, "--total-steps must be an integer"),
        ({"log_every": 0}, "--log-every must be at least 1"),
        ({"gamma": "0.9"}, "--gamma must be a number"),
        ({"chunk": 0}, "--chunk must be at least 1"),
        ({"env_id": "Pendulum-v1", "dataset": "a.npz", "task": 2}, "--task needs an OGBench"),
        ({"dataset": "mine.npz", "reward": "sparse"}, "--reward relabels OGBench's data"),
        ({"algo": "UHM"}, "--algo must be one of"),
        ({"device": "cuda:99"}, "cuda:99 is not available"),
    ],
)
def test_bad_settings_are_refused_before_any_work(settings, message):
    with (
        mock.patch("uhm_extras.envs.make_env", side_effect=AssertionError),
        pytest.raises(InputError, match=message),
    ):
        uhm.train(Args(**{"env_id": "scene-play"} | settings))
    assert not os.listdir()


@slow
def test_default_tasks_are_ogbenchs():
    import gymnasium

    uhm.make_env("pointmaze-medium-navigate")
    assert all(
        name.rsplit("-", 1)[0] + "-singletask-task5-v0" in gymnasium.registry
        for name in checks.OGBENCH
    )
    for name in [
        "antsoccer-arena-navigate",
        "antmaze-giant-navigate",
        "cube-triple-play",
        "puzzle-4x4-play",
    ]:
        env = uhm.make_env(name.rsplit("-", 1)[0] + "-singletask-v0")
        assert uhm.resolve(Args(env_id=name)).task == env.unwrapped._reward_task_id


def test_only_ogbench_is_oversampled_by_default():
    for env_id, shares in [("scene-play", (0.03, 0)), ("Pendulum-v1", (0, 0)), (None, (0, 0))]:
        settings = uhm.resolve(Args(env_id, preset="cpu"))
        assert (settings.goal_fraction, settings.flip_fraction) == shares


@pytest.mark.parametrize("passed", [lambda args: args, replace, lambda x: loads(dumps(x))])
def test_a_recipe_replaces_beta_only_if_it_was_left_alone(passed):
    def beta(*flags):
        args = tyro.cli(Args, args=["--env-id", "pointmaze-medium-navigate", *flags])
        return uhm.resolve(uhm.resolve(passed(args))).beta

    assert beta("--preset", "cpu") == 1
    assert beta("--preset", "cpu", "--beta", "0.3") == beta("--preset", "paper") == 0.3


def test_another_benchmarks_maze_gets_no_recipe_of_ogbenchs():
    other, none = (vars(uhm.resolve(Args(name, preset="cpu"))) for name in ("antmaze-umaze", None))
    assert other | {"env_id": None} == none


def test_on_cuda_the_default_is_the_paper_preset_except_where_it_did_not_learn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert uhm.resolve(Args("cube-single-play")).preset == "paper"
    assert uhm.resolve(Args("puzzle-3x3-play")).preset == "cpu"
    assert uhm.resolve(Args("puzzle-3x3-play", preset="paper")).width == 512
    assert folders.first_release_args(Args("puzzle-3x3-play")).preset == "paper"


def test_on_the_small_puzzle_each_preset_has_its_own_gamma_and_alpha():
    def column(env_id, **settings):
        resolved = uhm.resolve(Args(env_id, **settings))
        return resolved.gamma, resolved.alpha

    assert column("puzzle-3x3-play", preset="cpu") == (0.999, 0.08)
    assert column("puzzle-3x3-play", preset="paper") == (0.99, 0.1)
    assert column("puzzle-3x3-play", preset="paper", gamma=0.999) == (0.999, 0.1)
    assert column("puzzle-4x4-play", preset="paper") == column("puzzle-4x4-play", preset="cpu")


def test_chance_events_in_own_data_are_drawn_as_often_as_they_happen():
    rng = np.random.default_rng(0)
    switch, ends = np.cumsum(rng.random(100_000) < 0.01) % 2, rng.random(100_000) < 0.001
    dataset = Dataset(
        {
            "observations": switch,
            "actions": rng.uniform(-1, 1, 100_000),
            "rewards": -np.ones(100_000),
            "terminals": ends,
        }
    )
    batch = dataset.sample(make_agent(dataset, preset="cpu", batch_size=200_000))
    flips = batch.observation != batch.next_observation
    assert flips.float().mean() == pytest.approx(0.01, rel=0.15)
    assert batch.terminal.float().mean() == pytest.approx(ends.mean(), rel=0.25)


@dataclass
class MyArgs(Args):
    temperature: float = 1.0
    notes: Path | None = None


def test_a_subclass_of_args_keeps_its_fields_and_they_tell_runs_apart():
    def train(kind, **own):
        return uhm.train(kind(**TINY, total_steps=2, **own), episodes()).args

    plain, default, hot = train(Args), train(MyArgs), train(MyArgs, temperature=2, notes=Path("a"))
    assert plain.run_dir == default.run_dir != hot.run_dir
    assert (hot.temperature, hot.notes) == (2, Path("a"))
    assert uhm.load(hot.run_dir).args.temperature == 2
    with pytest.raises(InputError, match="temperature was 2, not 3"):
        train(MyArgs, temperature=3, notes=Path("a"), run_dir=hot.run_dir)


def test_the_extras_use_only_public_names():
    used = set()
    for path in (ROOT / "uhm_extras").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module == "uhm":
                used |= {alias.name for alias in node.names}
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "uhm":
                used.add(node.attr)
    assert used - set(uhm.__all__) == {"__file__", "__version__"}
    assert all(hasattr(uhm, name) for name in uhm.__all__)
