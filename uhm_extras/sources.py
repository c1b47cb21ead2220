"""The Dataset that a run's settings ask for: OGBench's, a file's, or the caller's own."""

from pathlib import Path
from typing import Any

from uhm import Dataset, Settings, read_ogbench, require
from uhm_extras import chunks, envs, fetch, formats


def read(settings: Settings, data: Any, env: Any) -> Dataset:
    return chunks.chunked(read_steps(settings, data, env), settings.chunk, settings.gamma)


def read_steps(settings: Settings, data: Any, env: Any) -> Dataset:
    if isinstance(data, Dataset):
        problem = "dataset_episodes cannot shorten a Dataset: pass train the arrays themselves"
        require(not settings.dataset_episodes, problem)
        return data
    data = settings.dataset if data is None else data
    if data is None:
        path = fetch.ogbench_file(settings)
        with formats.naming(path):
            return read_ogbench(path, settings, env)

    options = settings.time_limit or envs.own_time_limit(env), settings.dataset_episodes
    if isinstance(data, str | Path):
        path = Path(data).expanduser()
        flat = formats.read_file(path, *options)
        with formats.naming(path):
            dataset = Dataset(flat, origin=f"file {path.name}")
    else:
        dataset = Dataset(flat := formats.flat_arrays(data, *options))
    print(*flat.report, sep="\n")
    return dataset
