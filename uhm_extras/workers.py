"""Evaluate snapshots of an agent in other processes, while its training goes on."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import uhm
from uhm_extras import envs
from uhm_extras.machine import usable_cores

STEPS_TO_REPAY_WORKERS = 20_000  # A worker takes some seconds to start.


def worker_count(settings: uhm.Settings) -> int:
    if settings.eval_workers is not None:
        return settings.eval_workers
    busy = torch.get_num_threads() if settings.device == "cpu" else 1
    spare = min(max(usable_cores() - busy, 0), 3)
    return spare if settings.total_steps >= STEPS_TO_REPAY_WORKERS else 0


class Workers(contextlib.ExitStack):
    """A process for each evaluation. Unlike multiprocessing's, it never runs the user's script."""

    def __init__(self, count: int, factory: Any, parts: dict[str, type]):
        super().__init__()
        self.count, self.own_code = count, (factory, parts)
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.processes: dict[int, subprocess.Popen[bytes]] = {}

    def has_room_for(self, step: int) -> bool:
        running = sum(process.poll() is None for process in self.processes.values())
        return step not in self.processes and running < self.count

    def start(self, agent: uhm.Agent, episodes: int) -> None:
        path = self.folder / f"{int(agent.step)}.pt"
        agent.save(path)
        with contextlib.suppress(TypeError, pickle.PicklingError):  # The worker then fails.
            path.with_suffix(".code").write_bytes(uhm.optional("cloudpickle").dumps(self.own_code))
        words = [sys.executable, "-m", __name__, str(path), str(episodes)]
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        silent = subprocess.DEVNULL
        process = subprocess.Popen(words, stdout=silent, stderr=silent, env=os.environ | settings)
        self.processes[int(agent.step)] = self.enter_context(process)
        self.callback(process.kill)

    def is_busy_with(self, step: int) -> bool:
        return step not in self.processes or self.processes[step].poll() is None

    def scores(self, step: int) -> dict[str, float] | None:
        """None if the worker failed. The run then evaluates by itself, which shows any error."""
        if self.processes[step].wait():
            return None
        return json.loads((self.folder / f"{step}.json").read_bytes())


def main() -> None:
    path, episodes = Path(sys.argv[1]), int(sys.argv[2])
    # The run itself has just written this, into a folder that no other user can.
    factory, parts = pickle.loads(path.with_suffix(".code").read_bytes())
    agent = uhm.load(path, **parts)
    scores = uhm.evaluate(agent, envs.open_env(agent.args, factory), episodes)
    path.with_suffix(".json").write_text(json.dumps(scores))


if __name__ == "__main__":
    main()
