"""--eval-workers changes only the time that an evaluation takes."""

import itertools
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import uhm
from helpers import ROOT, TINY, pendulum_sized, read_log, slow

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux's fork")


class Pays(gymnasium.Env):
    """One step, which notes the process that took it."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gymnasium.spaces.Box(-2, 2, (1,))

    def __init__(self, pay):
        self.pay = pay

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=3), {}

    def step(self, action):
        with open("steps", "a") as file:
            print(os.getpid(), file=file)
        return np.zeros(3), self.pay() + action[0], True, False, {}


def score(workers, make_env):
    """The return, and how many of the eight episodes this process played."""
    settings = {"total_steps": 1, "eval_episodes": 8, "time_limit": 5, "eval_workers": workers}
    agent = uhm.train(uhm.Args(**TINY, **settings), pendulum_sized(), env=make_env)
    played = Path("steps").read_text().split().count(str(os.getpid()))
    os.remove("steps")
    return read_log(agent.args.run_dir)[-1]["return"], played


def test_workers_give_the_serial_score_also_for_a_factory_that_cannot_be_pickled():
    lock = multiprocessing.Lock()

    def make_env():
        with lock:
            return Pays(lambda: -5)

    assert score(2, make_env) == (score(0, make_env)[0], 2)


@pytest.mark.parametrize("kind", ["another there", "broken there", "remembers"])
def test_an_environment_that_is_not_the_same_in_a_worker_is_evaluated_by_the_run(kind):
    run = os.getpid()

    def make_env():
        if kind == "remembers":
            return Pays(itertools.count().__next__)
        return Pays(
            lambda: os.getpid() == run if kind == "another there" else 1 / (os.getpid() == run)
        )

    assert score(2, make_env) == (score(0, make_env)[0], 8)


KILLED = """
import os, signal, time, test_workers as t
run = os.getpid()
def pay():
    if os.getpid() != run:
        os.kill(run, signal.SIGKILL)
    time.sleep(600)
t.score(1, lambda: t.Pays(pay))
"""


@slow
def test_workers_die_with_the_run():
    paths = os.pathsep.join(map(str, [ROOT, ROOT / "tests", Path(__file__).parent]))
    words, environment = [sys.executable, "-c", KILLED], os.environ | {"PYTHONPATH": paths}
    # The pipes close only when the worker has ended too.
    assert subprocess.run(words, env=environment, capture_output=True, timeout=120).returncode == -9
