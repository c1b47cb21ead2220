"""`--eval-workers`: an evaluation's episodes, shared among processes."""

import contextlib
import functools
import math
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import uhm
from uhm import Agent, Row
from uhm_extras.processes import follow_parent
from uhm_extras.runs.envs import name_of

CHECKED = 2  # episodes that the run plays as well, to see that the workers' environment is its own
worker: dict[str, Any] = {}  # a worker's own agent and environment


def evaluator(env: Any, count: int, make_env: Callable[[], Any]) -> Callable[..., Row]:
    """Workers are forks, which inherit a script's set-up. Only on Linux are those safe."""

    def score(agent: Agent, episodes: int) -> Row:
        try:
            if count and sys.platform == "linux":
                scores = evaluate(agent, env, episodes, count, make_env)
            else:
                scores = uhm.evaluate(agent, env, episodes)
        except uhm.InputError as error:
            raise uhm.InputError(f"{name_of(env)} gave what cannot be used: {error}") from error
        uhm.require(math.isfinite(scores["return"]), f"{name_of(env)} gave a non-finite reward")
        return scores

    return score


def start(agent: Agent, make_env: Callable[[], Any]) -> None:
    follow_parent()
    worker.update(agent=agent, make_env=functools.cache(make_env))


def play(episode: int) -> Row:
    return uhm.play(worker["agent"], worker["make_env"](), episode)


def evaluate(agent: Agent, env: Any, episodes: int, count: int, make_env: Callable[[], Any]) -> Row:
    """As uhm.evaluate. If the workers fail or disagree, the run plays every episode itself."""
    theirs: list[Row] = []
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), start, (agent, make_env))
    others = set(multiprocessing.active_children())
    try:
        # In reverse, so that an environment whose episodes depend on earlier ones shows it.
        results = pool.map(play, reversed(range(episodes)))
        own = [uhm.play(agent, env, episode) for episode in range(min(CHECKED, episodes))]
        with contextlib.suppress(Exception):  # The run's own episodes will show a real fault.
            theirs = list(results)[::-1]
    finally:
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
        pool.shutdown(cancel_futures=True)
    if theirs[:CHECKED] != own:
        theirs = own + [uhm.play(agent, env, episode) for episode in range(len(own), episodes)]
    return uhm.means(theirs) | {"episodes": episodes}
