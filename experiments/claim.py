"""Compare UHM with the paper's four baselines, at equal networks, aids and numbers of updates.

python experiments/claim.py pointmaze-medium-navigate [--algos uhm td] [--device cuda]

Each algorithm takes the best of one grid of α and λ_f, on a seed that is never reported. All else
is the set's defaults. The scores go to scores.csv, as grid-* and claim-*. What is there already is
not run again, so delete a set's rows to reproduce them.
"""

import argparse
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import uhm
from experiments import publish
from uhm import Row
from uhm_extras.reports import tables
from uhm_extras.runs import together

SEEDS, TUNING_SEED = (0, 1, 2), 9


class Trial(NamedTuple):
    tasks: tuple[int, ...]
    episodes: int  # of data
    tuning_updates: int
    alphas: tuple[float, ...]
    lambdas: tuple[float, ...]
    eval_episodes: int = 30  # in each evaluation of each task
    tuning_tasks: tuple[int, ...] = ()  # if not all of them


TRIALS = {
    "puzzle-3x3-play": Trial((4,), 1000, 60_000, (0.05, 0.1), (0.5, 0.8)),
    "cube-single-play": Trial((2,), 400, 10_000, (0.3, 1.0), (0.5, 0.8)),
    "cube-single-noisy": Trial((2,), 150, 5000, (0.03, 0.1), (0.5, 0.8)),
    "antmaze-medium-explore": Trial((1,), 1000, 10_000, (0.001, 0.003), (0.3, 0.6)),
    "antmaze-large-navigate": Trial((1,), 1000, 20_000, (0.004, 0.01), (0.7, 0.93)),
    "pointmaze-medium-navigate": Trial((1, 2, 3, 4, 5), 1000, 3000, (0.001, 0.004), (0.8, 0.95), 6),
    "scene-noisy": Trial((1, 2, 3), 1000, 30_000, (0.005, 0.015), (0.5, 0.85), 50, (2,)),
}


def scores(kind: str, members: list[Row], out: Path, alone: bool, **shared: Any) -> list[Row]:
    """Some runs' rows of scores.csv. Those that it lacks are trained first."""
    stem = f"{kind}-{shared['env_id']}-{shared['algo']}"
    named = {"-".join([stem, *(f"{key}{x}" for key, x in own.items())]): own for own in members}
    kept = publish.read_scores()
    missing = [name for name in named if name not in kept]
    for team in filter(None, [[name] for name in missing] if alone else [missing]):
        runs = [uhm.Args(**shared, **named[name], run_dir=out / kind / name) for name in team]
        if alone:
            uhm.train(runs[0])
        elif errors := list(filter(None, together.train(runs))):
            raise errors[0]
        for name in team:
            publish.keep_score(tables.read_runs(out / kind / name)[0][0], name, len(team))
    kept = publish.read_scores()
    return [kept[name] for name in named]


def best_point(rows: list[Row]) -> Row:
    """The α and λ_f with the most success. The return breaks a tie."""

    def merit(point: tuple) -> list[float]:
        own = [row for row in rows if (row["alpha"], row["lambda_final"]) == point]
        return [round(fmean(float(row[key]) for row in own), 1) for key in ("score", "return")]

    alpha, lambda_final = max(((row["alpha"], row["lambda_final"]) for row in rows), key=merit)
    return {"alpha": float(alpha), "lambda_final": float(lambda_final)}


def compare(
    name: str, algo: str, tasks: Sequence[int] = (), seeds: Sequence[int] = SEEDS, **machine: Any
) -> None:
    trial = TRIALS[name]
    shared = {"env_id": name, "algo": algo, "dataset_episodes": trial.episodes, **machine}
    shared |= {"eval_episodes": trial.eval_episodes, "data_source": "regenerated", "threads": 1}
    # TD ignores λ_f, so a run alone would only repeat itself.
    lambdas = trial.lambdas[:1] if algo == "td" and machine["alone"] else trial.lambdas
    grid = itertools.product(trial.tuning_tasks or trial.tasks, trial.alphas, lambdas)
    members = [{"task": task, "alpha": alpha, "lambda_final": lam} for task, alpha, lam in grid]
    short: Row = {"total_steps": trial.tuning_updates, "eval_every": trial.tuning_updates}
    best = best_point(scores("grid", members, seed=TUNING_SEED, **shared, **short))
    members = [{"task": task, "seed": seed} for task in tasks or trial.tasks for seed in seeds]
    scores("claim", members, **shared, **best)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare UHM with the paper's baselines.")
    parser.add_argument("env", choices=TRIALS)
    parser.add_argument("--algos", nargs="+", choices=publish.ALGOS, default=publish.ALGOS)
    parser.add_argument("--tasks", type=int, nargs="+", default=(), help="default: the table's")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--out", type=Path, default=Path("runs"))
    parser.add_argument("--device", help="default: cuda if there is one")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction)
    parser.add_argument("--eval-workers", type=int)
    parser.add_argument("--alone", action="store_true", help="no stacks: quicker on a CPU, if wide")
    machine = vars(parser.parse_args())
    env, algos = machine.pop("env"), machine.pop("algos")
    try:
        for algo in algos:
            compare(env, algo, **machine)
    except (uhm.InputError, FloatingPointError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
