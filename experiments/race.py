"""The training time that UHM and d3rlpy each need for a given score, on one thread.

python experiments/race.py pendulum [--sides uhm d3rlpy]    (d3rlpy must be installed)

Each side tries three settings on a seed that is not reported, and runs its quickest on another.
A run is scored at lengths that double. UHM's schedules depend on the length, so it starts anew.
"""

import argparse
import contextlib
import io
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import uhm
from experiments import pendulum
from uhm_extras.agents import make_agent
from uhm_extras.data import sources
from uhm_extras.data.linking import Episodes
from uhm_extras.optional import optional
from uhm_extras.settings import all_settings

TUNING_SEED, SEED, EPISODES = 9, 0, 10
Rungs = Iterator[tuple[float, Any]]  # seconds of training so far, and an agent to score


class Race(NamedTuple):
    settings: uhm.Row
    measure: str
    goal: float
    patience: float  # seconds after which a run gets no longer rung
    first_rung: int
    alphas: tuple[float, ...]  # UHM's three
    penalties: tuple[float, ...]  # ReBRAC's two. The third setting is IQL.


RACES = {
    "pendulum": Race(
        {"env_id": "Pendulum-v1"}, "return", -200, 20, 125, (0.1, 0.5, 2), (0.01, 0.1)
    ),
    "maze": Race(
        {"env_id": "pointmaze-medium-navigate"},
        *("success", 0.8, 45, 1250, (0.001, 0.004, 0.01), (0.004, 0.03)),
    ),
    "arm": Race(
        {"env_id": "cube-single-noisy", "dataset_episodes": 150},
        *("success", 0.7, 100, 1000, (0.01, 0.03, 0.1), (0.03, 0.1)),
    ),
}


def ours(race: Race, dataset: Episodes, seed: int, alpha: float) -> Rungs:
    for doublings in range(20):
        length = race.first_rung * 2**doublings
        args = uhm.Args(**race.settings, alpha=alpha, seed=seed, total_steps=length, device="cpu")
        with uhm.isolated(seed):
            start, agent = time.process_time(), make_agent(args, dataset.units)
            for _ in range(length):
                agent.update(dataset.sample(agent))
        yield time.process_time() - start, agent


def theirs(race: Race, dataset: Episodes, seed: int, penalty: float | None) -> Rungs:
    """With our sizes, discount, standard units, and rates as quick as our general preset's."""
    d3rlpy, args = optional("d3rlpy"), uhm.Args(**race.settings, seed=seed, device="cpu")
    units = make_agent(args, dataset.units)
    rows = dataset.rows[dataset.successors[dataset.rows] != dataset.rows].sort().values
    batch = uhm.Agent.standardise(units, dataset.batch(rows))
    is_last = dataset.successors[rows] != rows.roll(-1)
    columns = batch.observation, batch.action, batch.reward, batch.terminal
    arrays = [x.float().numpy() for x in (*columns, is_last & ~batch.terminal)]
    layers = d3rlpy.models.VectorEncoderFactory([args.width] * args.depth, use_layer_norm=True)
    shared = {"batch_size": args.batch_size, "gamma": args.gamma, "tau": 0.05}
    shared |= {"actor_learning_rate": 1e-3, "critic_learning_rate": 1e-3}
    shared |= {"actor_encoder_factory": layers, "critic_encoder_factory": layers}
    if penalty is None:
        config = d3rlpy.algos.IQLConfig(**shared, value_encoder_factory=layers, expectile=0.9)
    else:
        config = d3rlpy.algos.ReBRACConfig(**shared, actor_beta=penalty, critic_beta=0)
    with contextlib.redirect_stdout(io.StringIO()):  # its log
        d3rlpy.seed(seed)
        data, peer = d3rlpy.dataset.MDPDataset(*arrays), config.create(False)
        peer.build_with_dataset(data)

    def plan(observation: np.ndarray) -> np.ndarray:
        action = peer.predict(units.observations.read(observation)[None].numpy())
        return units.actions.centre.numpy() + units.actions.scale.numpy() * action

    seconds, done = 0.0, 0
    for doublings in range(20):
        length = race.first_rung * 2**doublings
        with uhm.isolated(seed):
            np.random.seed(seed + length)  # Its batches come from numpy's generator.
            start = time.process_time()
            for _ in range(length - done):
                peer.update(data.sample_transition_batch(args.batch_size))
        seconds, done = seconds + time.process_time() - start, length
        yield seconds, SimpleNamespace(args=args, step=length, plan=plan, value=units.value)


def finish(race: Race, rungs: Rungs, env: Any) -> tuple[float, float, float]:
    """The seconds to the goal, or infinity; the last score; and the last rung's seconds."""
    while True:
        seconds, agent = next(rungs)
        score = uhm.evaluate(agent, env, EPISODES)[race.measure]
        if score >= race.goal or seconds > race.patience:
            return seconds if score >= race.goal else math.inf, score, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description="Time UHM and d3rlpy to a given score.")
    parser.add_argument("race", choices=RACES)
    parser.add_argument("--sides", nargs="+", choices=["uhm", "d3rlpy"], default=["uhm", "d3rlpy"])
    parser.add_argument("--data-source", default="auto")
    options = parser.parse_args()
    race = RACES[options.race]
    args = all_settings(uhm.Args(**race.settings, data_source=options.data_source))
    env = uhm.make_env(race.settings["env_id"], args.task)
    dataset = sources.read(args, None if args.task else pendulum.record(200), env, None)
    sides: uhm.Row = {"uhm": (ours, race.alphas), "d3rlpy": (theirs, (*race.penalties, None))}
    for side in options.sides:
        learn, grid = sides[side]
        trials = {x: finish(race, learn(race, dataset, TUNING_SEED, x), env) for x in grid}
        best = min(grid, key=lambda x: (trials[x][0], -trials[x][1]))  # noqa: B023
        print(f"{side}, tuning: {trials}")
        _, score, seconds = finish(race, learn(race, dataset, SEED, best), env)
        print(
            f"{side}, at {best or 'IQL'}: {race.measure} {score:.3g} in {seconds:.1f} s", flush=True
        )


if __name__ == "__main__":
    main()
