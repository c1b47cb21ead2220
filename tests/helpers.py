"""What several files of tests share."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

from test_uhm import ROOT, episodes
from uhm import Dataset
from uhm_extras.data import formats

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
    next_actions = zip(batch.next_action, batch.has_next_action, strict=True)
    following = [round(10 * action.item()) if known else None for action, known in next_actions]
    columns = batch.observation[:, 0], batch.reward, batch.next_observation[:, 0], batch.terminal
    return list(zip(*(column.tolist() for column in columns), following, strict=True))


def documented_code(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
