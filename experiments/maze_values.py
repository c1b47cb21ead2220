"""From a random walk in a maze, the five algorithms value a given policy, beside its true values.

python experiments/maze_values.py [--out maze.png]    the picture, in about two minutes
python experiments/maze_values.py --tune              each algorithm's error at each EMA rate
python experiments/maze_values.py --ablations         without each device of the paper's or ours
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.sparse.csgraph import shortest_path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import uhm
from uhm_extras.agents import given, make_agent
from uhm_extras.reports.pictures import new_figure
from uhm_extras.settings import GIVEN

PLAN = [
    "#########",
    "#...#...#",
    "#.#.#.#.#",
    "#.#...#.#",
    "#.#####.#",
    "#...#...#",
    "#########",
]
WALLS = np.array([[cell == "#" for cell in row] for row in PLAN])
CELLS = np.argwhere(~WALLS)
GOAL, STEP, GAMMA, UPDATES = (5, 5), 0.25, 0.98, 1200
RATES = {"uhm": 0.1, "td": 0.1, "dtd": 0.1, "mbtd": 0.1, "ghm": 0.03}  # the best of --tune
SMALL: dict[str, Any] = {"gamma": GAMMA, "width": 64, "total_steps": UPDATES}
ABLATIONS: dict[str, dict[str, Any]] = {
    "none": {},
    "no schedule": {"schedule_fraction": 0},
    "no terminal flag": {"terminal_flag": False},
    "no cap on n": {"tail_mass": 1e-8},
    "Adam": {"optimizer": "adam"},
    "no guide": {"flow_output": "chances"},
    "no walkers": {"walkers": 0},
    "half the updates": {"total_steps": UPDATES // 2},
    "Adam at 1e-3, no guide, no walkers": {
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "flow_output": "chances",
        "walkers": 0,
    },
}


def cell_of(s: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(np.clip(np.rint(s), 0, np.array(WALLS.shape) - 1).astype(int).T)


def move(s: np.ndarray, a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """s', and whether it is at the goal. A step into a wall goes nowhere."""
    after = s + STEP * a
    after = np.where(WALLS[cell_of(after)][:, None], s, after)
    return after, (np.rint(after) == GOAL).all(1)


def waypoints() -> np.ndarray:
    """For each cell, the next one on a shortest path. A wall's is the nearest free cell."""
    is_beside = np.abs(CELLS[:, None] - CELLS).sum(2) == 1
    goal = CELLS.tolist().index(list(GOAL))
    _, following = shortest_path(is_beside, indices=goal, return_predecessors=True)
    grid = np.moveaxis(np.indices(WALLS.shape), 0, -1)
    table = CELLS[np.abs(grid[..., None, :] - CELLS).sum(-1).argmin(-1)]
    table[tuple(CELLS.T)] = CELLS[np.where(following < 0, goal, following)]
    return table


def shortest_way(table: np.ndarray) -> Any:
    def policy(s: Any) -> np.ndarray:
        way = table[cell_of(np.asarray(s))] - np.asarray(s)
        return 0.9 * way / (np.linalg.norm(way, axis=1, keepdims=True) + 1e-6)

    return policy


def places(count: int, rng: np.random.Generator) -> np.ndarray:
    cells = CELLS[(CELLS != GOAL).any(1)]
    return cells[rng.integers(len(cells), size=count)] + rng.uniform(-0.5, 0.5, (count, 2))


def random_walks(seed: int) -> uhm.AugmentedDataset:
    rng, steps = np.random.default_rng(seed), []
    s, numbers = places(1000, rng), np.arange(1000)
    for t in range(60):
        after, ends = move(s, a := rng.uniform(-1, 1, s.shape))
        steps.append((s, a, -np.ones(len(s)), after, ends, ~ends & (t == 59), numbers))
        s, numbers = after[~ends], numbers[~ends]
    keys = "obs", "actions", "rewards", "next_obs", "terminals", "timeouts", "episode"
    return uhm.Dataset(dict(zip(keys, map(np.concatenate, zip(*steps, strict=True)), strict=True)))


def true_values(policy: Any, s: np.ndarray) -> np.ndarray:
    values, goes_on = np.zeros(len(s)), np.ones(len(s), bool)
    for t in range(400):
        values -= GAMMA**t * goes_on
        s, ends = move(s, policy(s))
        goes_on &= ~ends
    return values


def learn(seed: int, s: np.ndarray, **settings: Any) -> tuple[uhm.Agent, list[float]]:
    """An agent, and the RMS error of its values at s after each hundred updates."""
    dataset, policy = random_walks(seed), shortest_way(waypoints())
    settings = SMALL | {"ema_rate": RATES[settings["algo"]]} | settings
    args = uhm.Args(policy=GIVEN, beta=0, device="cpu", **settings)
    torch.manual_seed(seed)
    agent, truth, errors = make_agent(args, dataset.units), true_values(policy, s), []
    given.follow(agent, given.checked(policy, dataset.units))
    for step in range(1, args.total_steps + 1):
        agent.update(dataset.sample(agent))
        if step % 100 == 0:
            values = agent.value(s, policy(s))
            errors.append(float(np.sqrt(np.mean((values - truth) ** 2))))
    return agent, errors


def jumps(agent: uhm.Agent, s: np.ndarray, n: int = 7) -> tuple[float, float]:
    """How much of the policy's true way a jump of n steps goes, and how often it ends in a wall."""
    policy, truth, has_ended = shortest_way(waypoints()), s, np.zeros(len(s), bool)
    for _ in range(n):
        truth, ends = move(truth, policy(truth))
        has_ended |= ends
    futures, seems_ended = agent.predict(s, policy(s), n)
    goes_on = ~has_ended & ~seems_ended
    jumped, way = (futures - s)[goes_on], (truth - s)[goes_on]
    return np.sum(jumped * way) / np.sum(way**2), WALLS[cell_of(futures[goes_on])].mean()


def picture(path: Path, s: np.ndarray, seed: int) -> None:
    figure = new_figure(path, figsize=(12, 4.6))
    panels = figure.subplot_mosaic(
        [["truth", "uhm", "td", "errors"], ["dtd", "mbtd", "ghm", "errors"]],
        width_ratios=[1, 1, 1, 1.5],
    )
    truth = true_values(shortest_way(waypoints()), s)

    def draw(name: str, title: str, values: np.ndarray) -> Any:
        panels[name].imshow(WALLS, "Greys", vmax=3)
        panels[name].plot(*GOAL[::-1], "k*", markersize=12)
        panels[name].set(title=title, xticks=[], yticks=[])
        return panels[name].scatter(*s.T[::-1], c=values, s=7, vmin=truth.min(), vmax=0)

    figure.colorbar(
        draw("truth", "true values", truth), ax=[panels["truth"], panels["dtd"]], location="left"
    )
    for algo in RATES:
        agent, errors = learn(seed, s, algo=algo)
        values = agent.value(s, agent.act(s))
        print(f"{algo}: the RMS error is {errors[-1]:.1f}", flush=True)
        draw(algo, f"{algo.upper()}: off by {errors[-1]:.1f}", values)
        panels["errors"].plot(range(100, UPDATES + 1, 100), errors, label=algo.upper())
    panels["errors"].set(xlabel="updates", ylabel="RMS error", ylim=0)
    panels["errors"].legend()
    figure.savefig(path, dpi=100)
    print(f"wrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Five algorithms value one policy in a maze.")
    parser.add_argument("--out", type=Path, default=Path("maze.png"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--ablations", action="store_true")
    torch.set_num_threads(1)
    options, s = parser.parse_args(), places(3000, np.random.default_rng(0))
    if options.tune:  # on a seed that is never reported
        for algo in RATES:
            errors = [learn(9, s, algo=algo, ema_rate=rate)[1][-1] for rate in (0.03, 0.1, 0.3)]
            print(f"{algo}, at the rates 0.03, 0.1 and 0.3: {np.round(errors, 1)}", flush=True)
    elif options.ablations:
        for name, change in ABLATIONS.items():
            start = time.process_time()
            agent, errors = learn(options.seed, s, algo="uhm", **change)
            seconds, (reach, in_walls) = time.process_time() - start, jumps(agent, s)
            figures = f"error {errors[-1]:.1f}, reach {reach:.0%}, in walls {in_walls:.0%}"
            print(f"{name}: {figures}, {seconds:.0f} s", flush=True)
    else:
        picture(options.out, s, options.seed)


if __name__ == "__main__":
    main()
