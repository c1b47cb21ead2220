"""A run inside someone's program, whose data, environment and networks may use any global."""

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

import uhm
from uhm import Agent, Row

TURN = threading.RLock()  # Threads share torch's generator, so their runs take turns.


@contextmanager
def seeded(seed: object) -> Iterator[None]:
    """Python's own generator, which nothing in uhm.py draws from."""
    state = random.getstate()
    random.seed(str(seed))
    try:
        yield
    finally:
        random.setstate(state)


@contextmanager
def isolated(args: uhm.Settings) -> Iterator[None]:
    with TURN, ExitStack() as undo, uhm.isolated(args), seeded(args.seed), torch.enable_grad():
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


def play(agent: Agent, env: Any, episode: int) -> Row:
    with seeded((agent.args.seed, int(agent.step), episode)):
        return uhm.play(agent, env, episode)


def evaluate(agent: Agent, env: Any, episodes: int) -> Row:
    return uhm.means([play(agent, env, k) for k in range(episodes)]) | {"episodes": episodes}
