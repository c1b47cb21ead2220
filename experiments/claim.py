"""Compare UHM with the paper's four baselines, at equal networks, aids and numbers of updates.

python experiments/claim.py pointmaze-medium-navigate [--algos uhm td] [--device cuda]

Each algorithm takes the best of one grid of α and EMA rates, in shorter runs on a seed that is
never reported. Its scores then go to scores.csv, as claim-*. The same command continues.
"""

import argparse
import itertools
import sys
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import uhm
from experiments import publish
from uhm_extras.reports import tables
from uhm_extras.runs import together

SEEDS, TUNING_SEED = (0, 1, 2), 9
RATES = 0.05, 0.25


class Trial(NamedTuple):
    tasks: tuple[int, ...]
    episodes: int  # of data
    updates: int
    tuning_updates: int
    alphas: tuple[float, float]


TRIALS = {
    "pointmaze-medium-navigate": Trial((1, 2, 3, 4, 5), 1000, 6000, 3000, (0.004, 0.012)),
    "antmaze-medium-explore": Trial((1,), 1000, 24_000, 7000, (0.003, 0.015)),
    "cube-single-noisy": Trial((2,), 150, 4000, 2500, (0.03, 0.1)),
    "puzzle-3x3-play": Trial((4,), 1000, 40_000, 20_000, (0.05, 0.1)),
}


def trained(folder: Path, members: list[dict[str, Any]], **shared: Any) -> list[tables.Run]:
    """One stack's runs, each evaluated once, at its end."""
    shared["eval_every"] = shared["total_steps"]
    folders = [folder / "-".join(f"{key}{x}" for key, x in own.items()) for own in members]
    pairs = zip(members, folders, strict=True)
    errors = together.train([uhm.Args(**shared, **own, run_dir=path) for own, path in pairs])
    uhm.require(not any(errors), f"a run in {folder} failed: {next(filter(None, errors), '')}")
    return [tables.read_runs(path)[0][0] for path in folders]


def cells_left(run: tables.Run, episodes: int = 20) -> float:
    """How far from a maze's goal the agent ends, along the way. Short runs may all fail alike."""
    agent, counts = uhm.load(run.config["run_dir"]), []
    with uhm.make_env(run.config["env_id"], run.config["task"]) as env:
        for episode in range(episodes):
            uhm.play(agent, env, episode)
            maze = env.unwrapped
            _, distances = maze.get_oracle_subgoal(maze.get_xy(), maze.cur_goal_xy)
            cell = distances[maze.xy_to_ij(maze.get_xy())]
            counts.append(cell if cell >= 0 else distances.max())  # A wall's cell holds -1.
    return fmean(counts)


def best_point(runs: list[tables.Run]) -> dict[str, float]:
    """The α and EMA rate with the most success. The return, then a maze's way, breaks a tie."""
    points: dict[tuple[float, float], list[tables.Run]] = {}
    for run in runs:
        points.setdefault((run.config["alpha"], run.config["ema_rate"]), []).append(run)
    merits = {
        point: (fmean(run.score for run in own), fmean(run.result["return"] for run in own))
        for point, own in points.items()
    }
    print("success and return at each (alpha, rate):", merits, flush=True)
    best = [point for point in merits if merits[point] == max(merits.values())]
    if len(best) > 1 and "maze" in runs[0].config["env_id"]:
        left = {point: fmean(map(cells_left, points[point])) for point in best}
        print("cells left at each:", left, flush=True)
        best.sort(key=left.__getitem__)
    alpha, rate = best[0]
    return {"alpha": alpha, "ema_rate": rate}


def compare(name: str, algo: str, out: Path, device: str | None = None) -> None:
    trial, folder = TRIALS[name], out / name / algo
    shared = {"env_id": name, "algo": algo, "dataset_episodes": trial.episodes, "device": device}
    grid = itertools.product(trial.tasks, trial.alphas, RATES)
    members = [{"task": task, "alpha": alpha, "ema_rate": rate} for task, alpha, rate in grid]
    short = {"total_steps": trial.tuning_updates, "eval_episodes": 20 // len(trial.tasks)}
    best = best_point(trained(folder / "grid", members, seed=TUNING_SEED, **shared, **short))
    members = [{"task": task, "seed": seed} for task in trial.tasks for seed in SEEDS]
    long = {"total_steps": trial.updates, "eval_episodes": 50 // len(trial.tasks)}
    for run in trained(folder / "final", members, **shared, **best, **long):
        label = f"claim-{name}-{algo}-task{run.config['task']}-seed{run.config['seed']}"
        if label not in publish.read_scores():
            publish.keep_score(Path(run.config["run_dir"]), label, together=len(members))


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare UHM with the paper's baselines.")
    parser.add_argument("env", choices=TRIALS)
    parser.add_argument("--algos", nargs="+", choices=publish.ALGOS, default=publish.ALGOS)
    parser.add_argument("--out", type=Path, default=Path("runs/claim"))
    parser.add_argument("--device", help="default: cuda if there is one")
    options = parser.parse_args()
    try:
        for algo in options.algos:
            compare(options.env, algo, options.out, options.device)
    except (uhm.InputError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
