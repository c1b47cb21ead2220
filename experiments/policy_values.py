"""Value ten policies of mixed quality from one random log, and compare with their true values.

python experiments/policy_values.py [--world goal] [--methods uhm td fqe]    (fqe needs d3rlpy)

Every method gets the same time, and the target rate that is best on a policy that is not scored.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import uhm
from experiments.worlds import FIELDS, GAMMA, Policy, towards_goal
from uhm_extras.optional import optional

Log = dict[str, np.ndarray]
Q = Callable[[np.ndarray, np.ndarray], np.ndarray]
STYLES = [
    (0, 1),
    (0, 0.3),
    (0.3, 0.6),
    (0.5, 1),
    (0.6, 0.2),
    (1, 0.1),
    (1, 0.3),
    (1, 0.6),
    (1.5, 1),
]
POLICIES = [towards_goal(care, speed) for care, speed in [*STYLES, (1, -0.5)]]
RATES = 0.02, 0.1, 0.5


def ours(algo: str, log: Log, policy: Policy, rate: float, updates: int) -> Q:
    with tempfile.TemporaryDirectory() as folder:
        settings: uhm.Row = {"total_steps": updates, "ema_rate": rate, "run_dir": folder}
        return uhm.train(
            uhm.Args(algo=algo, width=64, device="cpu", **settings), log, policy=policy
        ).value


def peer(log: Log, policy: Policy, rate: float, updates: int) -> Q:
    """d3rlpy's FQE at our sizes and step size. It copies its target every 1 / rate updates."""
    d3rlpy = optional("d3rlpy")
    d3rlpy.seed(0)

    class Given:
        def predict_best_action(self, observations: torch.Tensor) -> torch.Tensor:
            return torch.as_tensor(policy(observations.numpy()), dtype=torch.float32)

    algo: Any = argparse.Namespace(impl=Given())
    keys = "observations", "actions", "rewards", "terminals", "timeouts"
    data = d3rlpy.dataset.MDPDataset(*(np.float32(log[key]) for key in keys))
    config = d3rlpy.ope.FQEConfig(
        learning_rate=1e-3,
        batch_size=256,
        gamma=GAMMA,
        encoder_factory=d3rlpy.models.VectorEncoderFactory([64] * 3),
        target_update_interval=round(1 / rate),
        reward_scaler=d3rlpy.preprocessing.MultiplyRewardScaler(1 / np.abs(log["rewards"]).max()),
    )
    fqe = d3rlpy.ope.FQE(algo=algo, config=config)
    fqe.build_with_dataset(data)
    for _ in range(updates):
        fqe.update(data.sample_transition_batch(256))
    return lambda s, a: (
        np.abs(log["rewards"]).max() * fqe.predict_value(np.float32(s), np.float32(a))
    )


def fit(method: str, log: Log, policy: Policy, rate: float, updates: int) -> tuple[Q, float]:
    """Q, and the processor time that it took."""
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        q = (
            peer(log, policy, rate, updates)
            if method == "fqe"
            else ours(method, log, policy, rate, updates)
        )
    return q, time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description="Value ten policies, and compare with the truth.")
    parser.add_argument("--world", choices=FIELDS, default="goal")
    parser.add_argument(
        "--methods", nargs="+", choices=["uhm", "td", "fqe"], default=["uhm", "td", "fqe"]
    )
    parser.add_argument("--seconds", type=float, default=15, help="for each policy")
    options = parser.parse_args()
    field = FIELDS[options.world]
    log = field.log(seed=0)
    s, a = log["observations"][::300], log["actions"][::300]
    starts, tuner = field.starts(300, np.random.default_rng(1)), towards_goal(0.8, 0.5)
    truths = [field.values(policy, s, a) for policy in POLICIES]
    worths = [field.values(policy, starts, policy(starts)).mean() for policy in POLICIES]
    width = np.ptp(truths)
    print(
        "| method | updates | rate | seconds | mean error | worst error | Spearman |\n"
        + "|---" * 7
        + "|"
    )
    for method in options.methods:
        _, short, long = (fit(method, log, tuner, 0.1, count)[1] for count in (1, 100, 500))
        updates = int(options.seconds * 400 / (long - short))
        truth = field.values(tuner, s, a)
        rate = min(
            RATES,
            key=lambda x: np.mean((fit(method, log, tuner, x, updates)[0](s, a) - truth) ** 2),
        )
        qs, seconds = zip(
            *(fit(method, log, policy, rate, updates) for policy in POLICIES), strict=True
        )
        errors = np.sqrt(np.mean((np.array([q(s, a) for q in qs]) - truths) ** 2, axis=1)) / width
        guesses = [q(starts, policy(starts)).mean() for q, policy in zip(qs, POLICIES, strict=True)]
        cells = [
            method,
            updates,
            rate,
            f"{np.mean(seconds):.0f}",
            f"{errors.mean():.1%}",
            f"{errors.max():.1%}",
        ]
        cells.append(f"{stats.spearmanr(guesses, worths).statistic:.2f}")
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
