"""Value six policies on each of nine bodies, from noisy logs, and compare with rollouts.

python experiments/body_values.py --bodies hopper --methods ensemble fqe    (fqe needs d3rlpy)
python experiments/body_values.py --methods                  only the table, from bodies.csv
"""

import argparse
import contextlib
import csv
import io
import itertools
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from experiments.bodies import BODIES, GAMMA, TUNED_ON, Policy, first_states
from uhm_extras.optional import optional
from uhm_extras.reports.ranking import rank
from uhm_extras.reports.tables import markdown

Log = dict[str, np.ndarray]
RESULTS = Path(__file__).parent / "results" / "bodies.csv"
METHODS = "ensemble", "fqe"
COLUMNS = "body", "method", "log", "gain", "push", "truth", "value", "low", "high", "seconds"


def ensemble(log: Log, policies: list[Policy]) -> list[list[float]]:
    found = rank(log, {str(place): policy for place, policy in enumerate(policies)})
    return [[x.value, x.low, x.high] for _, x in sorted(found.items())]


def fitted_q_evaluation(log: Log, policy: Policy) -> list[float]:
    """d3rlpy's, in standard units, with the best of three target intervals on the tuning bodies."""
    d3rlpy = optional("d3rlpy")
    d3rlpy.seed(0)
    centre, scale = log["observations"].mean(0), log["observations"].std(0) + 1e-6
    reward_scale = np.abs(log["rewards"]).max()

    def act(observations: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(policy(centre + scale * observations.numpy()))

    observations = ((log["observations"] - centre) / scale).astype(np.float32)
    columns = log["actions"], log["rewards"] / reward_scale, log["terminals"], log["timeouts"]
    data = d3rlpy.dataset.MDPDataset(observations, *(x.astype(np.float32) for x in columns))
    config = d3rlpy.ope.FQEConfig(
        learning_rate=1e-3,
        batch_size=256,
        gamma=GAMMA,
        encoder_factory=d3rlpy.models.VectorEncoderFactory([96] * 3, use_layer_norm=True),
        target_update_interval=10,
    )
    algo: Any = argparse.Namespace(impl=argparse.Namespace(predict_best_action=act))
    fqe = d3rlpy.ope.FQE(algo=algo, config=config)
    fqe.build_with_dataset(data)
    for _ in range(6000):
        fqe.update(data.sample_transition_batch(256))
    firsts = first_states(log | {"observations": observations})
    q = fqe.predict_value(firsts, act(torch.from_numpy(firsts)).numpy())
    return [reward_scale * q.mean(), np.nan, np.nan]


def measure(name: str, method: str, seeds: list[int], path: Path) -> None:
    body = BODIES[name]
    policies = [body.policy(*style) for style in body.styles]
    truths = [body.value(policy) for policy in policies]
    for seed in seeds:
        log, start = body.log(seed), time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            if method == "fqe":
                found = [fitted_q_evaluation(log, policy) for policy in policies]
            else:
                found = ensemble(log, policies)
        seconds = (time.process_time() - start) / len(policies)
        with path.open("a") as file:
            for style, truth, estimate in zip(body.styles, truths, found, strict=True):
                figures = (f"{x:.4g}" for x in (truth, *estimate, seconds))
                print(name, method, seed, *style, *figures, sep=",", file=file)


def table(path: Path) -> str:
    """Errors and widths are in % of the range of a body's six true values."""
    with path.open() as file:
        latest = {tuple(row[:5]): row[5:] for row in csv.reader(file)}

    def shares(name: str, method: str) -> np.ndarray:
        """The errors of the value and of its two bounds, (3, estimates)."""
        truth, *found, _ = np.array([latest[x] for x in latest if x[:2] == (name, method)], float).T
        return 100 * (found - truth) / np.ptp(truth)

    rows = [["body", "mean error", "FQE's", "the range holds", "its median width"]]
    groups = {BODIES[name].env_id + " (tuned on)" * (name in TUNED_ON): [name] for name in BODIES}
    groups["all that are not tuned on"] = [name for name in BODIES if name not in TUNED_ON]
    for label, names in groups.items():
        if not set(itertools.product(names, METHODS)) <= {key[:2] for key in latest}:
            continue
        error, low, high = np.hstack([shares(name, "ensemble") for name in names])
        theirs = np.hstack([shares(name, "fqe")[0] for name in names])
        holds = f"{np.sum((low <= 0) & (high >= 0))} of {len(error)}"
        errors = (f"{np.abs(x).mean():.0f}" for x in (error, theirs))
        rows.append([label, *errors, holds, f"{np.median(high - low):.0f}"])
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Value policies on simulated bodies.")
    parser.add_argument("--bodies", nargs="+", choices=BODIES, default=list(BODIES))
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=["ensemble"])
    parser.add_argument("--logs", nargs="+", type=int, default=[0, 1, 2], help="their seeds")
    parser.add_argument("--csv", type=Path, default=RESULTS, help="gains a row for each estimate")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if not options.csv.exists():
        options.csv.write_text(",".join(COLUMNS) + "\n")
    for name, method in itertools.product(options.bodies, options.methods):
        measure(name, method, options.logs, options.csv)
    print(table(options.csv))


if __name__ == "__main__":
    main()
