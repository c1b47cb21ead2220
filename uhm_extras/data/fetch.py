"""What stands in for one of OGBench's files: a regenerated set, or a large set's shards."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import uhm
from uhm import require
from uhm_extras.data import formats, regenerate
from uhm_extras.settings import AllSettings


def any_file(settings: AllSettings) -> Path:
    """The file of the kind that --data-source asks for."""
    if settings.shards:
        return shards(settings)[0]
    if settings.data_source != "regenerated":
        official = uhm.ogbench_file(settings)
        if official.exists():
            return official
        require(settings.data_source == "auto", f"no host gave the file: put it at {official}")
    return regenerated_file(settings)


def regenerated_sets(settings: AllSettings) -> dict[int, Path]:
    paths = Path(settings.dataset_dir).expanduser().glob(f"{settings.env_id}-regenerated-*.npz")
    sizes = {path: path.name.split("-")[-2] for path in paths}
    return {int(size): path for path, size in sizes.items() if size.isdigit()}


def long_enough(settings: AllSettings) -> Path | None:
    """An episode depends on its number alone, so a set begins with every shorter one."""
    sets, wanted = regenerated_sets(settings), settings.dataset_episodes
    if wanted:
        return next((sets[size] for size in sorted(sets) if size >= wanted), None)
    return sets.get(regenerate.full_size(str(settings.env_id))[0])


def regenerated_file(settings: AllSettings) -> Path:
    if path := long_enough(settings):
        return path
    name = str(settings.env_id)
    episodes = settings.dataset_episodes or regenerate.full_size(name)[0]
    path = Path(settings.dataset_dir, f"{name}-regenerated-{episodes}-episodes.npz").expanduser()
    remedy = f"put OGBench's {name}-v0.npz in {path.parent}"
    require(regenerate.has_recipe(name), f"no script makes {name}: {remedy}")
    print(f"Making {episodes} episodes by OGBench's recipe: not the official data.", flush=True)
    regenerate.write_dataset(name, episodes, path)
    return path


def shards(settings: AllSettings) -> list[Path]:
    folder = Path(settings.dataset_dir, f"{settings.env_id}-100m-v0").expanduser()
    paths = sorted(path for path in folder.glob("*.npz") if not path.stem.endswith("-val"))
    require(paths, f"there are no shards in {folder}: download the first few from OGBench's host")
    require(settings.dataset_episodes, f"say how much of {folder.name} to read: --dataset-episodes")
    return paths


@contextlib.contextmanager
def joined_shards(settings: AllSettings) -> Iterator[Path]:
    """One file of the first shards, as many as hold the episodes that are asked for."""
    parts, missing = [], settings.dataset_episodes or 0
    for path in shards(settings):
        with formats.naming(path), formats.opened(path) as file:
            parts.append({key: file[key] for key in file if key != "qvel"})
            missing -= int(np.count_nonzero(parts[-1]["terminals"]))
        if missing <= 0:
            break
    require(missing <= 0, f"the shards in {path.parent} hold {missing:,} episodes too few")
    arrays: Any = {key: np.concatenate([x.pop(key) for x in parts]) for key in list(parts[0])}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(joined := Path(folder, "shards.npz"), **arrays)
        del arrays
        yield joined
