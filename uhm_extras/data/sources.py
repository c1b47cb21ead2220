"""The dataset that a run's settings ask for: OGBench's, a file's, or the caller's own."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

import uhm
from uhm import AugmentedDataset, require
from uhm_extras import chunks
from uhm_extras.data import fetch, formats
from uhm_extras.data.linking import Episodes, WithEnds, link
from uhm_extras.settings import AllSettings


def read(settings: AllSettings, data: Any, env: Any, time_limit: int | None) -> Episodes:
    steps = read_steps(settings, data, env, time_limit)
    return chunks.chunked(steps, settings.chunk, settings.gamma)


def read_steps(settings: AllSettings, data: Any, env: Any, time_limit: int | None) -> Episodes:
    if isinstance(data, AugmentedDataset):
        problem = "dataset_episodes cannot shorten a Dataset: pass train the arrays themselves"
        require(not settings.dataset_episodes, problem)
        return WithEnds(data)
    data = settings.dataset if data is None else data
    if data is None and settings.shards:
        with fetch.joined_shards(settings) as path:
            return read_ogbench(path, settings, env)
    if data is None:
        return read_ogbench(fetch.any_file(settings), settings, env)
    options = time_limit, settings.dataset_episodes, settings.as_stated
    if isinstance(data, str | Path):
        path = Path(data).expanduser()
        flat = formats.read_file(path, *options)
        with formats.naming(path):
            dataset = link(flat)
        dataset.summary["origin"] = f"file {path.name}"
    else:
        flat = formats.flat_arrays(data, *options)
        dataset = link(flat)
    print(*flat.report, sep="\n")
    return dataset


def read_ogbench(path: Path, settings: AllSettings, env: Any) -> Episodes:
    dataset = uhm.read_ogbench(path, settings, env)
    if "-regenerated-" in path.name:
        dataset.summary["origin"] = "regenerated"
    is_as_asked = settings.data_source != "official" or dataset.summary["origin"] == "official"
    require(is_as_asked, f"{path} is {dataset.summary['origin']} data: move it, to fetch OGBench's")
    with np.load(path) as file:
        return WithEnds(dataset, torch.from_numpy(file["terminals"][: len(dataset.states)] != 0))
