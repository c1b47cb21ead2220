"""Make an OGBench dataset again, with the package's scripted policies or our ant."""

import contextlib
import functools
import importlib
import io
import itertools
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from uhm import make_env, write_whole
from uhm_extras.processes import follow_parent, usable_cores

# A script yields (observation, action), and is sent the (observation, info) that follows.
Script = Generator[tuple[np.ndarray, np.ndarray], Any, None]
Cell = tuple[int, ...]
SIZES = {  # The first pattern that is found applies.
    "stitch": (5000, 201),
    "explore": (10_000, 501),
    "giant": (500, 2001),
    "triple|4x5": (3000, 1001),
    "quadruple|4x6": (5000, 1001),
    "": (1000, 1001),
}
STACKING = {
    "cube-single": (0, 0),
    "cube-double": (0, 0.25),
    "cube-triple": (0.05, 0.35),
    "cube-quadruple": (0.1, 0.5),
}


@functools.cache  # one for each worker
def collection_env(name: str, **options: Any) -> Any:
    env = make_env(name, **options)
    if "maze" not in name:
        observe_once(env.unwrapped)
    return env


def observe_once(arm: Any) -> None:
    """OGBench describes the arm before each step and twice after it. Once gives the same rows."""
    describe, step = arm.compute_ob_info, arm.step
    known: dict[float, Any] = {}  # by the simulator's time

    def described() -> Any:
        if arm.data.time not in known:
            known.clear()
            known[arm.data.time] = describe()
        return known[arm.data.time]

    def quick_step(action: np.ndarray) -> Any:
        arm.compute_ob_info = described  # Only within a step does the time identify it.
        outcome = step(action)
        arm.compute_ob_info = describe
        return outcome

    arm.step = quick_step


def has_recipe(name: str) -> bool:
    return bool(re.match("cube|scene|puzzle|pointmaze.*(navigate|stitch)|antmaze", name))


def full_size(name: str) -> tuple[int, int]:
    """The number of episodes in OGBench's set, and of rows in each."""
    return next(size for pattern, size in SIZES.items() if re.search(pattern, name))


@functools.cache
def route(maze: Any, start: Cell, goal: Cell) -> tuple[np.ndarray, np.ndarray]:
    """The next cell's centre, and each cell's distance to the goal. Searching costs half a step."""
    return maze.get_oracle_subgoal(maze.ij_to_xy(start), maze.ij_to_xy(goal))


def maze_script(env: Any, seed: int, is_ant: bool, kind: str) -> Script:
    """OGBench's maze recipes, in which a noisy walker follows a heading.

    `navigate` heads for one random goal after another, `stitch` for a single one four cells away,
    and `explore` in a new random direction every ten steps.
    """
    from uhm_extras.data import ant  # It needs MuJoCo, which training on a file does not.

    maze, free = env.unwrapped, env.unwrapped.maze_map == 0
    up, down, left, right = (np.roll(free, shift, axis) for axis in (0, 1) for shift in (1, -1))
    is_corridor = (up == down) & (left == right) & (up != left)
    goals = np.argwhere(free & ~is_corridor)

    def any_of(cells: np.ndarray) -> Cell:
        return tuple(cells[np.random.randint(len(cells))])

    start = any_of(np.argwhere(free))
    if kind == "stitch":
        nearby = np.argwhere(route(maze, start, start)[1] == 4)
        goals = nearby if len(nearby) else np.array([start])
    task = {"init_ij": start, "goal_ij": any_of(goals)}
    observation, _ = env.reset(seed=seed, options={"task_info": task})
    noise = 1.0 if kind == "explore" else 0.2 if is_ant else 0.5
    for step in itertools.count():
        if kind != "explore":
            cells = maze.xy_to_ij(maze.get_xy()), maze.xy_to_ij(maze.cur_goal_xy)
            way = route(maze, *cells)[0] - maze.get_xy()
        elif step % 10 == 0:
            way = np.random.randn(2)
        heading = way / (np.linalg.norm(way) + 1e-6)
        action = ant.act(maze.data.qpos, maze.data.qvel, heading) if is_ant else heading
        observation, info = yield observation, action + np.random.normal(0, noise, len(action))
        if info["success"] and kind == "navigate":
            maze.set_goal(any_of(goals))


def make_oracle(env: Any, world: str, part: str, noisy: bool) -> Any:
    options: dict[str, float] = {"noise": 0.1, "noise_smoothing": 0.5}
    if noisy:
        options = {"min_norm": 0.4}
    if "puzzle" in world:
        options["gripper_always_closed"] = True
    if noisy and (world, part) == ("scene", "cube"):
        options["max_step"] = 100
    style = "markov" if noisy else "plan"
    module = importlib.import_module(f"ogbench.manipspace.oracles.{style}.{part}_{style}")
    return getattr(module, f"{part.title()}{style.title()}Oracle")(env=env, **options)


def arm_script(env: Any, seed: int, world: str, noisy: bool) -> Script:
    """OGBench's `play` and `noisy` recipes: its oracles work on one random part after another."""
    observation, info = target = env.reset(seed=seed)
    p_stack = np.random.uniform(*STACKING.get(world, (0.5, 0.5)))
    spread = np.random.uniform(0, 0.1) * np.array([1, 1, 1, 3, 10])
    while True:
        oracle = make_oracle(env, world, target[1]["privileged/target_task"], noisy)
        oracle.reset(*target)
        while not oracle.done:
            if not noisy:
                action = oracle.select_action(observation, info)
            elif np.random.rand() < (0.2 if "puzzle" in world else 0.1):
                action = np.random.uniform(-1, 1, 5)
            else:
                action = oracle.select_action(observation, info) + np.random.normal(0, spread)
            observation, info = yield observation, action
        target = env.unwrapped.set_new_target(p_stack=p_stack)


def record_episode(name: str, seed: int) -> dict[str, np.ndarray]:
    """One episode in the format of OGBench's files. It depends on the seed, not on the worker."""
    world, kind = name.rsplit("-", 1)
    options = {"terminate_at_goal": False, "max_episode_steps": full_size(name)[1]}
    if "maze" in world:
        env = collection_env(name, **options)
        script = maze_script(env, seed, world.startswith("ant"), kind)
    else:
        env = collection_env(name, mode="data_collection", **options)
        script = arm_script(env, seed, world, kind == "noisy")
    np.random.seed(seed)  # The oracles draw from the global generator.
    rows, outcome, done = [], None, False
    while not done:
        observation, action = script.send(outcome)
        action = np.clip(action, -1, 1)
        next_observation, _, _, done, info = env.step(action)
        row = {"observations": observation, "actions": action, "terminals": done}
        physics = [key for key in ("qpos", "qvel", "button_states") if f"prev_{key}" in info]
        rows.append(row | {key: info[f"prev_{key}"] for key in physics})
        outcome = next_observation, info
    types = {"terminals": bool, "button_states": np.int64}
    episode = {
        key: np.array([row[key] for row in rows], types.get(key, np.float32)) for key in rows[0]
    }
    if world == "scene":  # OGBench discards an episode in which the cube leaves the camera's view.
        y, z = episode["qpos"][:, 15:17].T
        if np.any((y >= 0.29) | (y <= -0.3) & ((z < 0.06) | (z > 0.08))):
            return record_episode(name, seed + 1_000_000)
    return episode


def kept_episode(name: str, folder: str, seed: int) -> dict[str, np.ndarray]:
    """Another job that makes the same set may delete the folder at any time."""
    with contextlib.suppress(FileNotFoundError), np.load(f"{folder}/{seed}.npz") as file:
        return dict(file)
    episode: Any = record_episode(name, seed)
    np.savez(content := io.BytesIO(), **episode)
    with contextlib.suppress(FileNotFoundError):
        write_whole(f"{folder}/{seed}.npz", content.getvalue())
    return episode


def write_dataset(name: str, episodes: int, path: Path) -> None:
    """Until it is whole, a folder beside it keeps the episodes, so that a stop loses none."""
    folder = f"{path}.episodes"
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()  # An unwritable folder fails before the work.
    workers = min(usable_cores(), episodes, 61)  # Windows allows no more.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), follow_parent)
    try:
        results = pool.map(functools.partial(kept_episode, name, folder), range(episodes))
        recorded = []
        for episode in (bar := tqdm(results, total=episodes, unit="episode", disable=None)):
            recorded.append(episode)
            if bar.disable and len(recorded) % 50 == 1:  # A bar would flood a redirected log.
                print(f"episode {len(recorded)}/{episodes}", file=sys.stderr, flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    arrays: Any = {
        key: np.concatenate([episode.pop(key) for episode in recorded]) for key in list(recorded[0])
    }
    np.savez_compressed(content := io.BytesIO(), **arrays, format_version=1)
    try:
        write_whole(whole := f"{folder}/{uuid.uuid4()}", content.getvalue())
        os.replace(whole, path)
    except FileNotFoundError:
        if not path.exists():  # Otherwise another job was first, and has cleared the folder.
            raise
    shutil.rmtree(folder, ignore_errors=True)
