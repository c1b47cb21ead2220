"""`--eval-workers`: an evaluation's episodes, shared among processes."""

import contextlib
import functools
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import uhm
from uhm import Agent, Row
from uhm_extras.processes import follow_parent

CHECKED = 2  # episodes that the run plays as well, to see that the workers' environment is its own
worker: dict[str, Any] = {}  # a worker's own agent and environment


def evaluator(env: Any, count: int, make_env: Callable[[], Any]) -> Callable[..., Row]:
    """Workers are forks, which inherit a script's set-up. Only on Linux are those safe."""
    if count and sys.platform == "linux":
        return functools.partial(evaluate, env=env, count=count, make_env=make_env)
    return functools.partial(uhm.evaluate, env=env)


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
