"""Seeded logs that are right as they are, and the same logs with a planted defect.

python experiments/honest_logs.py [--first 0] [--count 300]    how many of each the reader refuses
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import uhm

Log = dict[str, np.ndarray]
KEYS = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
BODIES = ["Pendulum-v1", "MountainCarContinuous-v0", "InvertedPendulum-v5", "Hopper-v5"]
BODIES += ["Reacher-v5", "Walker2d-v5", "InvertedDoublePendulum-v5", "Swimmer-v5"]


class Process(gymnasium.Env):
    """A small system: `kind` is one of KINDS."""

    KINDS = "linear", "chase", "tank", "rebound", "deadline", "lots"

    def __init__(self, kind: str, rng: np.random.Generator):
        self.kind, self.rng, self.size = kind, rng, int(rng.integers(1, 4))
        self.wind, self.prize = rng.choice([0, 0.01, 0.1]), rng.choice([1, 100, 10_000])
        self.action_space = gymnasium.spaces.Box(-1, 1, (self.size,))

    def observe(self) -> np.ndarray:
        clock: Any = {"deadline": [self.steps / 30], "tank": [self.steps % 24]}.get(self.kind, [])
        return np.array([*self.x, *clock])

    def reset(self, **_: Any) -> tuple[np.ndarray, dict]:
        self.x, self.steps = self.rng.uniform(-2, 2, self.size), 0
        return self.observe(), {}

    def step(self, action: Any) -> tuple:
        keep = {"linear": 0.95, "rebound": -0.95, "lots": 0}.get(self.kind, 1)
        wind = self.rng.normal(size=self.size) * (1 if self.kind == "lots" else self.wind)
        self.x, self.steps = keep * self.x + 0.2 * action + wind, self.steps + 1
        reward = -0.01 * float(action @ action)
        if self.kind == "chase" and np.abs(self.x).max() < 0.2:  # The goal is drawn anew.
            self.x, reward = self.rng.uniform(-2, 2, self.size), reward + self.prize
        if self.kind == "tank" and self.rng.random() < 0.003:  # a cloudburst
            self.x = self.x + 50
        return self.observe(), reward, self.kind == "deadline" and self.steps == 30, False, {}


def controller(name: str, size: int, inputs: int, rng: np.random.Generator) -> Callable:
    """From the last two observations and the last action to an action, all of about unit size."""
    gain = np.eye(size, inputs) if rng.random() < 0.7 else rng.normal(0, 0.5, (size, inputs))
    noise = rng.choice([0, 0.05, 0.3])
    laws: dict[str, Callable] = {
        "random": lambda s, last, a: rng.uniform(-1, 1, size),
        "smooth": lambda s, last, a: 0.9 * a + 0.3 * rng.normal(size=size),
        "held": lambda s, last, a: rng.uniform(-1, 1, size) if rng.random() < 0.2 else a,
        "feedback": lambda s, last, a: -gain @ s,
        "late": lambda s, last, a: -0.5 * gain @ last,
        "derivative": lambda s, last, a: -gain @ (0.3 * s + 0.8 * (s - last)),
        "integral": lambda s, last, a: a - gain @ (0.05 * s + 0.5 * (s - last)),
    }
    if name == "on-off":
        return lambda s, last, a: 1.0 * (gain @ s + noise * rng.normal(size=size) < 0)
    if name == "rare":
        return lambda s, last, a: rng.uniform(0.5, 1, size) * (rng.random() < 0.02)
    return lambda *given: np.clip(laws[name](*given) + noise * rng.normal(size=size), -1, 1)


CONTROLLERS = ["random", "smooth", "held", "feedback", "late", "derivative", "integral"]
CONTROLLERS += ["on-off", "rare"]


def record(seed: int) -> tuple[str, Log]:
    """A description, and a log that has every key."""
    rng = np.random.default_rng(seed)
    world, law = str(rng.choice([*BODIES, *Process.KINDS * 2])), str(rng.choice(CONTROLLERS))
    env: Any = gymnasium.make(world).unwrapped if world in BODIES else Process(world, rng)
    limit, high = rng.choice([50, 100, 250]), env.action_space.high
    s, rows = env.reset(seed=seed)[0], []
    act, last, a, steps = controller(law, len(high), len(s), rng), s, 0 * high, 0
    for _ in range(1500):
        a, steps = act(s, last, a), steps + 1
        following, reward, ends, *_ = env.step(a * high)
        rows.append((s, a * high, reward, following, ends, steps == limit and not ends))
        last, s = s, following
        if ends or steps == limit:
            last = s = env.reset()[0]
            a, steps = 0 * a, 0
    log = dict(zip(KEYS, map(np.array, zip(*rows, strict=True)), strict=True))
    if rng.random() < 0.5:  # other units
        scale, offset = 10 ** rng.uniform(-2, 2, len(s)), rng.normal(0, 5, len(s))
        log |= {key: (log[key] + offset) * scale for key in KEYS if "obs" in key}
        log |= {key: log[key] * 10 ** rng.uniform(-2, 2) for key in ("actions", "rewards")}
    return f"{seed}: {world}, {law}", log


def laid_out(log: Log, seed: int) -> tuple[Any, int]:
    """The log in one of the layouts of docs/data.md, and how many moves that holds."""
    rng, ends = np.random.default_rng(seed), log["terminals"] | log["timeouts"]
    count = len(ends)
    numbers: np.ndarray = np.cumsum(ends) - ends
    bare = {key: column for key, column in log.items() if key != "next_observations"}
    linked = int(np.sum(~log["timeouts"][:-1]) + log["terminals"][-1])
    # Three environments report in bursts of any length.
    times = np.cumsum(rng.exponential(size=count) * (rng.random(count) < 0.3))
    turns = np.argsort(
        times - times[np.searchsorted(numbers, numbers)] + numbers // 3 * 1e4, kind="stable"
    )
    episodes = [{key: log[key][numbers == n] for key in log} for n in range(numbers[-1] + 1)]
    order = rng.permutation(count)
    layouts = [
        (log, count),
        (bare, linked),
        (episodes, count),
        ({key: column[turns] for key, column in (bare | {"episode": numbers}).items()}, linked),
        ({key: column[order] for key, column in log.items()}, count),
        ({key: column.astype(np.float32) for key, column in bare.items()}, linked),
    ]
    return layouts[seed % len(layouts)]


def planted(log: Log) -> dict[str, Log]:
    count = len(log["rewards"])
    bare = {key: column for key, column in log.items() if key != "next_observations"}
    spoilt = log["observations"].copy()
    spoilt[count // 3 :: 200, 0] = -9999
    defects = {
        "a shift": bare | {key: np.roll(log[key], 1, 0) for key in ("actions", "rewards")},
        "a sentinel": bare | {"observations": spoilt},
        "unfilled rows": {key: np.insert(x, [count // 2] * 40, 0, 0) for key, x in log.items()},
    }
    if log["timeouts"][:-1].sum() > 1:
        defects["unmarked resets"] = {key: x for key, x in bare.items() if key != "timeouts"}
    return defects


def moves_read(data: Any) -> int | str:
    """Or the reader's objection."""
    with warnings.catch_warnings(action="error", category=UserWarning):
        try:
            return len(uhm.Dataset(data).rows)
        except (uhm.InputError, UserWarning) as objection:
            return str(objection)


def survey(seeds: range) -> tuple[list[str], dict[str, list[bool]]]:
    """The honest logs that were not read whole, and for each defect whether it was caught."""
    wronged: list[str] = []
    caught: dict[str, list[bool]] = {}
    for seed in seeds:
        about, log = record(seed)
        data, moves = laid_out(log, seed)
        if (read := moves_read(data)) != moves:
            wronged.append(f"{about}: {read}, for {moves} moves")
        for name, spoilt in planted(log).items():
            caught.setdefault(name, []).append(isinstance(moves_read(spoilt), str))
    return wronged, caught


def main() -> None:
    parser = argparse.ArgumentParser(description="Try the reader's checks on seeded logs.")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=300)
    options = parser.parse_args()
    wronged, caught = survey(range(options.first, options.first + options.count))
    print(
        f"{len(wronged)} of {options.count} honest logs were refused or altered", *wronged, sep="\n"
    )
    for name, outcomes in caught.items():
        print(f"{name}: {sum(outcomes)} of {len(outcomes)} caught")


if __name__ == "__main__":
    main()
