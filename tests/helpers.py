"""What several files of tests share."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from uhm import Agent, Args, Dataset
from uhm_extras import agents
from uhm_extras.agents.extended import has_model
from uhm_extras.data import formats

ROOT = Path(__file__).parents[1]
ALGOS = ["uhm", "td", "dtd", "mbtd", "ghm"]
TINY = {
    "device": "cpu",
    "width": 16,
    "reward_width": 16,
    "depth": 2,
    "batch_size": 32,
}
TINY |= {"schedule_fraction": 1}
SMALL = TINY | {
    "width": 48,
    "batch_size": 128,
    "learning_rate": 3e-3,
    "ema_rate": 0.1,
    "activation": "gelu",
}
UNAIDED = {"flow_output": "offset", "clip_futures": False, "clip_values": False}
UNAIDED |= {"alpha_unit": "return", "alpha": 0.03, "waves": False}
UNAIDED |= {"cliffs": False, "walkers": 0, "caution": False, "optimizer": "adam"}
UNAIDED |= {"beta": 0.3, "critics": 2, "flow_steps": 8}
SMALL |= UNAIDED | {"round_binary": False}
slow = pytest.mark.slow


def same_weights(first, second):
    return all(
        torch.equal(a, b)
        for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


CHAIN = np.array(
    [
        [0, 0.7, 0.3, 0, 0],
        [0, 0, 0, 1, 0],
        [0.5, 0, 0, 0, 0.5],
        [0.8, 0, 0, 0, 0.2],
        [0, 0, 0, 0, 1],
    ]
)


CHAIN_REWARDS = np.array([-1, -2, -0.5, -1.5])


def check_chain_values(agent, gamma):
    truth = np.linalg.solve(np.eye(4) - gamma * CHAIN[:4, :4], CHAIN_REWARDS)
    np.testing.assert_allclose(agent.value(np.eye(4), np.zeros((4, 1))), truth, rtol=0.1)


def episodes(lengths=(5, 1, 7, 4, 6, 3) * 4):
    """D4RL-style arrays of values that every number type holds exactly.

    Every other episode terminates. An observation is two numbers and a switch.
    """
    rng, rows = np.random.default_rng(0), []
    for index, length in enumerate(lengths):
        path = rng.integers(0, [100, 100, 2], (length + 1, 3))
        for t in range(length):
            ends = t == length - 1
            rows.append(
                (
                    path[t],
                    rng.integers(0, 5, 2),
                    rng.integers(1, 9),
                    path[t + 1],
                    ends > index % 2,
                    ends & index,
                )
            )
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    return {
        key: np.array(column, np.float32)
        for key, column in zip(keys, zip(*rows, strict=True), strict=True)
    }


@contextlib.contextmanager
def failing_save(step, error):
    """Raise in the middle of writing the checkpoint of this step."""
    save = Agent.save

    def failing(agent, *args, **kwargs):
        with mock.patch.object(os, "fsync", side_effect=error if agent.step == step else None):
            save(agent, *args, **kwargs)

    with mock.patch.object(Agent, "save", failing):
        yield


def make_agent(dataset, **settings):
    torch.manual_seed(0)
    return agents.make_agent(Args(**TINY | settings), dataset.units)


def changed(args, **settings):
    return Args(**vars(args) | settings)


def fitted(dataset, agent):
    for _ in range(agent.args.total_steps):
        agent.update(dataset.sample(agent))
    return agent


def command(*words, script=ROOT / "uhm.py", **options):
    return subprocess.run(
        [sys.executable, script, *map(str, words)], capture_output=True, text=True, **options
    )


class Stub(nn.Module):
    """A known function in a network's place."""

    def __init__(self, function):
        super().__init__()
        self.forward = function


def standard_batch(agent, dataset, rows=None):
    return agent.standardise(dataset.batch(dataset.rows if rows is None else rows))


def targets(agent, batch, noise, progress):
    """G for each row, from the critic loss's gradient, and the future x1 and the n behind it."""
    q = torch.zeros(2, len(batch.reward), requires_grad=True)
    with (
        mock.patch.object(agent.critic, "forward", lambda *_: q),
        mock.patch.object(agent.actor, "loss", lambda *_: torch.zeros(())),
        mock.patch.object(agent, "flow_error", wraps=agent.flow_error) as spy,
    ):
        loss, _ = agent.losses(batch, noise, torch.tensor(progress))
    n, x1 = spy.call_args.args[2:]
    return -torch.autograd.grad(loss, q)[0][0] * q.shape[1], x1, n


posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


def flags_for(**settings):
    return [
        word
        for key, value in settings.items()
        for word in ("--" + key.replace("_", "-"), str(value))
    ]


def read_log(folder):
    rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return [
        {key: value for key, value in row.items() if key != "updates_per_second"} for row in rows
    ]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def renamed(arrays, **names):
    return {names.get(key, key): value for key, value in arrays.items()}


def from_file(path):
    flat = formats.read_file(Path(path))
    with formats.naming(path):
        return Dataset(flat)


def save(path, arrays):
    if path.endswith(".npz"):
        return np.savez_compressed(path, **arrays)
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.update(
            {key: value for key, value in arrays.items() if value.dtype != object}
            | {"infos/goal": [1]}
        )
        file["dangling"] = pytest.importorskip("h5py").SoftLink("/nowhere")


def pendulum_sized():
    arrays = episodes()
    within = {key: arrays[key] / [100, 100, 1] for key in ("observations", "next_observations")}
    return arrays | within | {"actions": arrays["actions"][:, :1] - 2}


def transitions(dataset):
    """Each row as (s, r, s', is s' terminal, 10 a' or None), for one-number states and actions."""
    batch = dataset.batch(dataset.rows.sort().values)
    next_actions = zip(batch.next_action, batch.next_action.isfinite().all(1), strict=True)
    following = [round(10 * action.item()) if known else None for action, known in next_actions]
    columns = batch.observation[:, 0], batch.reward, batch.next_observation[:, 0], batch.terminal
    return list(zip(*(column.tolist() for column in columns), following, strict=True))


def documented_code(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def scrambled(agent):
    """Make every network differ from its EMA, and give outputs large enough for faults to show."""
    with torch.no_grad():
        for weight in agent.parameters():
            weight += 0.3 * torch.randn_like(weight)
        if has_model(agent):
            agent.ema.flow.net.head.bias[-1] += 1.5  # so that some generated states are terminal
    return agent


@functools.cache
def chain_arrays():
    """It branches, and ends in state 4. Taken for ends, its timeouts would halve Q."""
    rng, rows = np.random.default_rng(0), []
    for state in rng.integers(4, size=6000):
        for t in range(4):
            following = rng.choice(5, p=CHAIN[state])
            seen = np.eye(5)[[state, following], :4]
            rows.append(
                (*seen, rng.uniform(-1, 1, 1), CHAIN_REWARDS[state], following == 4, t == 3)
            )
            if (state := following) == 4:
                break
    keys = "observations", "next_observations", "actions", "rewards", "terminals", "timeouts"
    return dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))


def distance_from_the_chain(states, terminal, start, n):
    """The total variation between samples and the state n steps on. One off every mode is wrong."""
    on_a_mode = np.abs(states - np.eye(4)[states.argmax(1)]).max(1) < 0.5
    outcomes = np.where(terminal, 4, np.where(on_a_mode, states.argmax(1), 5))
    truth = [*np.linalg.matrix_power(CHAIN, n)[start], 0]
    return np.abs(np.bincount(outcomes, minlength=6) / len(states) - truth).sum() / 2


def method_block():
    source = (ROOT / "uhm.py").read_text(encoding="utf-8")
    return source[source.index("# ===== method begins") : source.index("# ===== method ends")]
