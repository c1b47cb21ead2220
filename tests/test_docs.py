"""The examples in the README and docs/ run as they are printed, and learn."""

import re
import shutil
import sys
import types
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import uhm
from helpers import (
    CHAIN,
    CHAIN_REWARDS,
    ROOT,
    SMALL,
    chain_arrays,
    check_chain_values,
    command,
    distance_from_the_chain,
    documented_code,
    flags_for,
    method_block,
    read_log,
)

pytestmark = pytest.mark.slow
STARTS = np.array([[-0.5], [0.0], [0.5]], np.float32)


def pushes():
    """Mostly leftward pushes along a line whose right end is the goal: cloning goes astray."""
    rng = np.random.default_rng(0)
    here, push = rng.uniform(-1, 1, 20_000), rng.triangular(-1, -1, 1, 20_000)
    there = np.maximum(here + 0.4 * push, -1)
    arrays = {"observations": here, "actions": push, "rewards": -np.ones_like(here)}
    return arrays | {"next_observations": there, "terminals": there > 1}


def run_example(index, **names):
    code = documented_code("docs/extending.md")[index]
    assert len(code.splitlines()) <= 20 and "._" not in code.replace("super().__init__", "")
    exec(code, names)
    return names


def test_readme_example_learns_its_task():
    exec(documented_code("README.md")[0], names := {})
    assert np.all(names["agent"].act(STARTS) > 0.5)


def test_the_pasted_method_learns_from_a_replay_buffer():
    exec(method_block(), pasted := {"__name__": __name__})
    arrays, rng = pushes(), np.random.default_rng(0)

    def sample(count):
        rows = rng.integers(20_000, size=count)
        return [array[rows] for array in arrays.values()]

    names, starts = run_example(0, **pasted), torch.tensor(STARTS)
    model = names["train_from"](types.SimpleNamespace(sample=sample), 1, 1, 2000)
    assert torch.all(model.actor.act(starts, model.critic) > 0.5)

    place = starts = torch.full((500, 1), -0.9)
    for n in range(1, 4):
        place = place + 0.4 * model.actor.act(place, model.critic).detach()
        futures, has_ended = names["where_the_policy_will_be"](model, starts, n)
        assert abs(futures.mean() - place.mean()) < 0.2 and has_ended.float().mean() < 0.1


def test_the_worked_edit_runs_and_is_drawn_beside_the_unedited_file():
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    shutil.copytree(ROOT / "uhm_extras", "uhm_extras")
    for path in "uhm.py", "eval.py", "tests/release-0.4/pointmaze-medium-navigate-v0.npz":
        shutil.copy(ROOT / path, ".")
    brief = flags_for(total_steps=4, eval_episodes=1, eval_every=4, dataset_dir=".", device="cpu")
    outputs = []
    for kind, text in re.findall(r"```(bash|diff)\n(.*?)```", page, re.DOTALL):
        for hunk in text.split("@@\n") if kind == "diff" else []:
            old, new = (re.sub(rf"(?m)^(?:{x}.*\n|.)", "", hunk) for x in (r"\+", "-"))
            source = Path("uhm.py").read_text(encoding="utf-8")
            assert source.count(old) == 1
            Path("uhm.py").write_text(source.replace(old, new), encoding="utf-8")
        for _, script, *words in map(str.split, text.splitlines() if kind == "bash" else []):
            done = command(*words, *brief * (script == "uhm.py"), script=script)
            assert done.returncode == 0, done.stderr
            outputs.append(done.stdout)

    plain, edited, scores, values = outputs
    assert "td_error" in edited and "td_error" not in plain
    copies = list(Path("runs/idea").glob("*/uhm-*.txt"))
    assert sorted("expectile" in path.read_text("utf-8") for path in copies) == [False, True]
    assert all(f"code {path.stem[4:]}" in scores for path in copies) and "expectile=0.7" in scores
    q_means = [read_log(f"runs/idea/{name}")[-1]["q_mean"] for name in ("plain", "edited")]
    assert q_means[0] != q_means[1] and all(f"q_mean {q:.1f}" in values for q in q_means)
    assert Path("success.png").read_bytes() != Path("q.png").read_bytes()


def test_a_gaussian_actor_learns():
    args = uhm.Args(**SMALL | {"alpha": 0.003}, gamma=0.9, total_steps=600)
    agent = run_example(1, uhm=uhm, torch=torch, args=args, arrays=pushes())["agent"]
    assert type(agent.actor).__name__ == "GaussianActor" and np.all(agent.act(STARTS) > 0.5)


def test_n_step_td_learns_the_chains_values_and_its_longest_future():
    settings = {"gamma": 0.9, "total_steps": 2500, "flow_steps": 8, "alpha": 1, "width": 40}
    args = uhm.Args(**SMALL | settings | {"learning_rate": 0.01, "depth": 3, "batch_size": 256})
    agent = run_example(2, uhm=uhm, torch=torch, args=args, arrays=chain_arrays())["agent"]
    check_chain_values(agent, 0.9)
    futures = agent.predict(np.eye(4)[[0] * 2000], np.zeros((2000, 1)), 5)
    assert distance_from_the_chain(*futures, 0, 5) <= 0.15


def test_a_lone_copy_learns_from_rows_that_the_user_links(monkeypatch):
    monkeypatch.setitem(sys.modules, "uhm_extras", None)
    rng, path = np.random.default_rng(0), [0]
    while len(path) < 20_000:  # One long walk, which begins anew after the terminal state 4.
        path.append(rng.integers(4) if path[-1] == 4 else rng.choice(5, p=CHAIN[path[-1]]))
    path, places = torch.tensor(path), torch.cat([torch.eye(4), torch.ones(1, 4)])
    rewards = torch.tensor([*CHAIN_REWARDS, 0]).float()[path]
    rows = places[path], 2 * torch.rand(20_000, 1) - 1, rewards, path == 4
    settings = {"gamma": 0.9, "total_steps": 800, "learning_rate": 0.01, "ema_rate": 0.1}
    settings |= {"width": 32, "reward_width": 16, "depth": 2, "decay_fraction": 0.6}
    train_alone = run_example(4, uhm=uhm, torch=torch)["train_alone"]
    check_chain_values(train_alone(*rows, torch.arange(20_000) == 19_999, **settings), 0.9)


def pay(position):
    """The left end pays a little, and the right end much."""
    return np.maximum(position, -0.2 * position)


class Line(gymnasium.Env):
    """A push moves the position, which starts between `low` and `high`."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, low, high):
        self.starts = low, high

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.uniform(*self.starts, 1), 0
        return self.position, {}

    def step(self, action):
        self.position, self.steps = np.clip(self.position + 0.2 * action, -1, 1), self.steps + 1
        return self.position, pay(self.position[0]), False, self.steps == 20, {}


def line_log(reward, highest=1):
    rng = np.random.default_rng(0)
    s, a = rng.uniform(-1, highest, (2000, 1)), rng.uniform(-1, 1, (2000, 1))
    following = np.clip(s + 0.2 * a, -1, 1)
    arrays = {"observations": s, "actions": a, "rewards": reward(following[:, 0])}
    return arrays | {"next_observations": following, "terminals": np.zeros(2000)}


LINE = {"device": "cpu", "total_steps": 400, "width": 32, "gamma": 0.8, "learning_rate": 3e-3}


def test_the_online_loop_improves_on_its_offline_start():
    """The log covers only the left half. From 0.4, left earns 3.4 and right earns 19.4."""
    arrays = line_log(pay, highest=-0.2)
    agent = uhm.load(uhm.train(uhm.Args(**LINE), arrays).args.run_dir)
    before = uhm.evaluate(agent, Line(0.4, 0.4), 1)["return"]
    run_example(3, uhm=uhm, np=np)["learn_online"](agent, Line(-1, 1), arrays, 800)
    assert before < 4 and uhm.evaluate(agent, Line(0.4, 0.4), 1)["return"] > 12


def test_the_examples_without_a_simulator_value_a_policy_and_plan():
    _, valuing, planning = documented_code("docs/no-simulator.md")
    arrays = line_log(reward=lambda position: position)
    exec(valuing, names := {"uhm": uhm, "np": np, "args": uhm.Args(**LINE), "arrays": arrays})
    agent = names["agent"]  # Its policy keeps 0.8 of the position at each step.
    truth = STARTS[:, 0] * 0.8 / (1 - 0.8 * 0.8)
    np.testing.assert_allclose(agent.value(STARTS, -STARTS), truth, atol=0.2)
    exec(planning, names)
    assert names["best_action"](agent, [0.0], np.array([[-1.0], [1.0], [0.0]])) == 1


def test_the_example_that_ranks_policies_orders_them_as_rollouts_do():
    exec(documented_code("docs/no-simulator.md")[0], names := {})
    truths = {name: names["hopper"].value(policy, 8) for name, policy in names["policies"].items()}
    assert list(names["found"]) == sorted(truths, key=truths.get, reverse=True)
    assert all(x.low < truths[name] < x.high for name, x in names["found"].items())
