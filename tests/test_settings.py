import itertools
import math
import os
import re
import sys
from dataclasses import dataclass, fields, replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import uhm
from helpers import ROOT, TINY, episodes, make_agent, slow
from uhm import Args, Dataset, InputError
from uhm_extras import agents
from uhm_extras.runs import requests
from uhm_extras.settings import all_settings, check_source


@pytest.mark.parametrize(
    ("env_id", "task"),
    [("puzzle-3x3-play", 4), ("puzzle-3x3-play-v0", 4), ("puzzle-3x3-play-singletask-v0", 4)]
    + [("puzzle-3x3-play-singletask-task2-v0", 2), ("puzzle-3x3-play-v0.npz", 4)],
)
def test_every_spelling_names_the_same_dataset(env_id, task):
    args = Args(env_id=env_id)
    assert (args.env_id, args.task) == ("puzzle-3x3-play", task)


def test_explicit_settings_beat_presets_even_at_zero():
    zeros = {"alpha": 0, "lambda_final": 0, "policy_noise": 0, "flip_fraction": 0, "gamma": 0}
    args = Args(env_id="cube-triple-play", preset="cpu", **zeros)
    assert {key: getattr(args, key) for key in zeros} == zeros
    paper = Args(env_id="cube-triple-play", preset="paper", seed=np.int64(3))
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
        ({"env_id": "puzzle-3x3-ply", "task": 2}, "nearest are puzzle-3x3-play"),
        ({"env_id": None}, "give --env-id"),
        ({"task": 0}, r"task must be from 1 to 5"),
        ({"gamma": 1}, "gamma must be from 0 to 0.999999"),
        ({"beta": math.nan}, "beta must be from 0 to 1"),
        ({"tail_mass": 0}, "tail_mass must be from 1e-30 to 1"),
        ({"total_steps": 1e3}, "total_steps is 1000.0, and must be of type .*int"),
        ({"log_every": 0}, "log_every must be from 1 to"),
        ({"gamma": "0.9"}, "gamma is '0.9', and must be of type .*float"),
        ({"terminal_flag": "False"}, "terminal_flag is 'False', and must be of type .*bool"),
        ({"clip_values": "no"}, "clip_values is 'no', and must be of type .*bool"),
        ({"preset": "fast"}, "preset is 'fast', and must be of type .*'chunked'"),
        ({"goal_fraction": 2}, "goal_fraction must be from 0 to 1"),
        ({"chunk": 0}, "chunk must be at least 1"),
        ({"env_id": "Pendulum-v1", "dataset": "a.npz", "task": 2}, "--task needs an OGBench"),
        ({"dataset": "mine.npz", "reward": "dense"}, "--reward relabels OGBench's data"),
        ({"algo": "UHM"}, "algo is 'UHM', and must be of type .*'uhm'"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"device": "cpu:0"}, "no device cpu:0"),
        ({"device": "meta"}, "no device meta"),
        ({"lambda_final": 0.99999999}, "from 0 to 0.999999"),
        ({"gama": 0.9}, "no setting gama; the nearest is gamma"),
    ],
)
def test_bad_settings_are_refused_before_any_work(settings, message):
    with (
        mock.patch("uhm_extras.data.regenerate.write_dataset", side_effect=AssertionError),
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
        for name in uhm.ENVIRONMENTS
    )
    for name in [
        "antsoccer-arena-navigate",
        "antmaze-giant-navigate",
        "cube-triple-play",
        "puzzle-4x4-play",
    ]:
        env = uhm.make_env(name.rsplit("-", 1)[0] + "-singletask-v0")
        assert Args(env_id=name).task == env.unwrapped._reward_task_id


def test_only_ogbench_is_oversampled_by_default():
    for env_id, share in [("cube-single-play", 0.03), ("Pendulum-v1", 0), (None, 0)]:
        assert Args(env_id).goal_fraction == share


@pytest.mark.parametrize("preset", ["cpu", "paper", "chunked"])
def test_the_command_line_and_python_give_the_same_settings(preset):
    for env_id in ["puzzle-3x3-play-singletask-task2-v0", "humanoidmaze-giant-stitch", "Ant-v5"]:
        words = ["--env-id", env_id, "--preset", preset]
        assert requests.parse(words) == requests.Args(env_id, preset=preset)
        assert requests.parse(words).deciding() == Args(env_id, preset=preset).deciding()
        given = requests.parse([*words, "--gamma", "0.99", "--algo", "td", "--no-terminal-flag"])
        assert given == Args(env_id, preset=preset, gamma=0.99, algo="td", terminal_flag=False)


def test_a_lone_copy_gives_every_set_the_checkouts_settings(monkeypatch):
    pairs = list(itertools.product(uhm.ENVIRONMENTS, ["cpu", "paper"]))
    expected = {pair: requests.Args(pair[0], preset=pair[1]).deciding() for pair in pairs}
    monkeypatch.setitem(sys.modules, "uhm_extras", None)
    assert len(pairs) == 2 * 47
    assert {pair: Args(pair[0], preset=pair[1]).deciding() for pair in pairs} == expected
    with pytest.raises(InputError, match="the nearest are puzzle-3x3-play"):
        Args("puzle-3x3-play")


def test_a_misspelt_set_never_takes_the_defaults_for_own_data():
    with pytest.raises(InputError, match="nearest are puzzle-3x3-play"):
        Args("puzle-3x3-play")


def test_a_new_row_without_a_task_gets_the_first(monkeypatch):
    monkeypatch.setitem(uhm.ENVIRONMENTS, "cube-octuple-play", {"alpha": 0.2})
    args = Args("cube-octuple-play")
    assert (args.task, args.alpha, args.width) == (1, 0.2, 512)


@pytest.mark.parametrize("preset", ["cpu", "paper", "chunked"])
def test_a_presets_own_reward_goes_with_your_data(preset):
    check_source(all_settings(Args("scene-noisy", preset=preset)), has_data=True)
    other = "sparse" if preset == "cpu" else "dense"
    with pytest.raises(InputError, match="--reward relabels"):
        check_source(all_settings(Args("scene-noisy", preset=preset, reward=other)), has_data=True)


def test_every_number_has_limits():
    kinds = int, float, int | None, float | None
    numbers = [x.name for x in fields(uhm.Settings) if x.init and x.type in kinds]
    assert len(numbers) > 20
    for name in numbers:
        with pytest.raises(InputError, match=f"{name} must be from"):
            Args("scene-play", **{name: -1})


@pytest.mark.parametrize(
    ("env_id", "preset"),
    [("puzzle-3x3-noisy", "cpu"), ("pointmaze-giant-stitch", "cpu"), ("cube-single-play", "cpu")]
    + [("cube-double-play", "paper"), ("puzzle-4x4-play", "paper"), ("scene-play", "paper")]
    + [("scene-noisy", "cpu"), ("cube-double-noisy", "paper")]
    + [("humanoidmaze-medium-navigate", "paper"), ("antsoccer-arena-navigate", "paper")],
)
def test_only_a_family_that_has_been_seen_to_learn_defaults_to_small_networks(
    env_id, preset, capsys
):
    assert Args(env_id) == Args(env_id, preset=preset)
    assert Args(env_id, preset="cpu").width < Args(env_id, preset="paper").width == 512
    with mock.patch.object(uhm, "ogbench_file", side_effect=EOFError), pytest.raises(EOFError):
        uhm.train(Args(env_id))
    assert ("--preset cpu" in capsys.readouterr().out) == (preset == "paper")


def test_a_switch_may_have_a_value_and_other_text_stays_text():
    words = ["--compile=False", "--round_binary=true", "--run-dir=false", "--clip_values=True"]
    args = requests.parse(["--env-id=scene-play", "--hide-joints=True", *words])
    assert (args.compile, args.round_binary, args.run_dir) == (False, True, "false")
    assert args.clip_values and args.hide_joints
    assert requests.parse(["--env-id=scene-play", "--hide-joints", "True"]).hide_joints


def test_settings_with_no_task_get_the_sets_own():
    assert uhm.resolve(uhm.Settings(env_id="puzzle-3x3-play")).task == 4


def test_help_opens_with_the_basic_flags_and_offers_none_that_the_data_decides(capsys):
    with pytest.raises(SystemExit):
        uhm.parse(["--help"], Args("puzzle-3x3-play"))
    flags = re.findall(r"(?m)^\W*--([a-z][a-z-]+)", capsys.readouterr().out)
    assert flags[:5] == ["env-id", "task", "preset", "seed", "run-dir"]
    assert not {"observation-dim", "action-dim"} & set(flags)


def test_only_flags_count_as_typed():
    given, rest = uhm.parse(["--run-dir", "alpha", "--no-compile", "--seed=0"], Args("scene-play"))
    assert (given, rest) == ({"run_dir": "alpha", "compile": False, "seed": 0}, [])


def test_editing_an_agents_settings_changes_nothing_that_it_runs_or_saves():
    args = Args(**TINY, gamma=0.9)
    agent = agents.make_agent(args, Dataset(episodes()).units)
    for edited in args, agent.args:
        edited.gamma, edited.width = 0.5, 99
    agent.save("agent.pt")
    for one in agent, uhm.load("agent.pt"):
        assert (one.args.gamma, one.settings.gamma, one.args.width) == (0.9, 0.9, 16)


def test_another_benchmarks_maze_gets_no_recipe_of_ogbenchs():
    other, none = (vars(Args(name, preset="cpu")) for name in ("antmaze-umaze", None))
    assert other | {"env_id": None} == none


def test_cuda_changes_only_the_device(monkeypatch):
    on_a_cpu = Args("cube-single-play", device="cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert Args("cube-single-play") == replace(on_a_cpu, device="cuda")


def test_on_the_small_puzzle_each_preset_has_its_own_gamma_and_alpha():
    def column(env_id, **settings):
        resolved = Args(env_id, **settings)
        return resolved.gamma, resolved.alpha

    assert column("puzzle-3x3-play", preset="cpu") == (0.999, 0.1)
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
class MySettings(uhm.Settings):
    temperature: float = 1.0


def test_settings_of_ones_own_are_kept_and_tell_runs_apart():
    def train(temperature, **more):
        args = MySettings(**TINY, total_steps=2, **more, temperature=temperature)
        args.notes = Path("a")
        return uhm.train(args, episodes()).args

    cool, hot = train(1), train(2)
    assert cool.run_dir != hot.run_dir and (hot.temperature, hot.notes) == (2, Path("a"))
    assert uhm.load(hot.run_dir).args.temperature == 2
    with pytest.raises(InputError, match="temperature was 2, not 3"):
        train(3, run_dir=hot.run_dir)


def test_a_flag_of_the_extras_counts_also_when_it_is_assigned():
    args = Args(**TINY, total_steps=1)
    args.algo = "td"
    assert uhm.train(args, episodes()).parts == ["TD"]
    with pytest.raises(InputError, match="need uhm_extras.agents.make_agent"):
        uhm.Agent(args, Dataset(episodes()).units)


def test_imports_run_one_way_and_no_class_is_made_or_swapped_at_run_time():
    layers = ["data", "agents", "runs", "reports", "commands"]
    for path in [ROOT / "uhm.py", *(ROOT / "uhm_extras").rglob("*.py")]:
        source = path.read_text(encoding="utf-8")
        assert not re.search(r"__new__|__class__ =|\btype\(\w+, ", source)
        if path.parent.name in layers:
            used = set(re.findall(r"from uhm_extras\.(\w+)", source))
            assert not used & set(layers[layers.index(path.parent.name) + 1 :]), path
