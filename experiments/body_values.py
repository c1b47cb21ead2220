"""Value six policies on each of five MuJoCo bodies, from one noisy log, and compare with rollouts.

python experiments/body_values.py --bodies hopper --methods uhm td fqe    (fqe needs d3rlpy)
python experiments/body_values.py --tune --methods td fqe     the error at each target rate
python experiments/body_values.py --methods                   only the table, from bodies.csv
"""

import argparse
import contextlib
import csv
import io
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import uhm
from experiments.bodies import BODIES, GAMMA, TUNED_ON, Policy
from uhm_extras.optional import optional
from uhm_extras.reports.tables import markdown

Log = dict[str, np.ndarray]
RESULTS = Path(__file__).parent / "results" / "bodies.csv"
COLUMNS = "body", "gain", "push", "method", "truth", "value", "low", "high", "seconds"
UPDATES = {"uhm": 2000, "td": 7000, "fqe": 6000}  # These take about the same time.
RATES = {"uhm": 0.1, "td": 0.03, "fqe": 0.1}  # of the target networks; the best of --tune


def ours(algo: str, log: Log, policy: Policy, rate: float) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        settings: uhm.Row = {"total_steps": UPDATES[algo], "log_every": UPDATES[algo]}
        args = uhm.Args(algo=algo, ema_rate=rate, device="cpu", run_dir=folder, **settings)
        uhm.train(args, log, policy=policy)
        row = json.loads(Path(folder, "metrics.jsonl").read_bytes())
    return [row[f"policy_value{end}"] for end in ("", "_low", "_high")]


def fitted_q_evaluation(log: Log, policy: Policy, rate: float) -> list[float]:
    """d3rlpy's, at our sizes and in standard units. It copies its target every 1 / rate updates."""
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
        target_update_interval=round(1 / rate),
    )
    algo: Any = argparse.Namespace(impl=argparse.Namespace(predict_best_action=act))
    fqe = d3rlpy.ope.FQE(algo=algo, config=config)
    fqe.build_with_dataset(data)
    for _ in range(UPDATES["fqe"]):
        fqe.update(data.sample_transition_batch(256))
    firsts = observations[np.roll(log["terminals"] | log["timeouts"], 1)]
    q = fqe.predict_value(firsts, act(torch.from_numpy(firsts)).numpy())
    return [reward_scale * q.mean(), np.nan, np.nan]


def estimate(method: str, log: Log, policy: Policy, rate: float) -> list[float]:
    """The value, its range, and the processor's seconds."""
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        if method == "fqe":
            found = fitted_q_evaluation(log, policy, rate)
        else:
            found = ours(method, log, policy, rate)
    return [*found, time.process_time() - start]


def tune(method: str) -> None:
    """On the tuning bodies, with a log and a policy that are not scored."""
    for name in TUNED_ON:
        body = BODIES[name]
        log, policy = body.log(seed=9), body.policy(0.8, 0.1)
        truth = body.value(policy, episodes=10)
        for rate in 0.03, 0.1, 0.3:
            value, *_, seconds = estimate(method, log, policy, rate)
            print(f"{method}, {name}, rate {rate}: {value:.1f} for {truth:.1f}, {seconds:.0f} s")


def measure(name: str, methods: list[str], path: Path) -> None:
    body = BODIES[name]
    log = body.log()
    for style in body.styles:
        truth = body.value(policy := body.policy(*style))
        for method in methods:
            figures = truth, *estimate(method, log, policy, RATES[method])
            with path.open("a") as file:
                print(name, *style, method, *(f"{x:.4g}" for x in figures), sep=",", file=file)


def table(path: Path) -> str:
    """Errors and widths are in % of the range of a body's six true values."""
    with path.open() as file:
        latest = {tuple(row[:4]): row[4:] for row in csv.reader(file)}
    rows = [["body", "true values", "mean error: UHM, TD, FQE", "Spearman: UHM, TD, FQE"]]
    rows[0] += ["UHM's range holds", "its width: first policy, last, median", "seconds"]
    for name, body in BODIES.items():
        found = {
            method: np.array([latest[name, *map(str, x), method] for x in body.styles], float).T
            for method in UPDATES
        }
        truth, _, low, high, _ = found["uhm"]
        errors = [100 * np.abs(x[1] - truth).mean() / np.ptp(truth) for x in found.values()]
        ranks = [stats.spearmanr(x[1], truth).statistic for x in found.values()]
        widths = 100 * (high - low) / np.ptp(truth)
        rows.append(
            [
                body.env_id + " (tuned on)" * (name in TUNED_ON),
                f"{truth.min():.0f} to {truth.max():.0f}",
                ", ".join(f"{x:.0f}" for x in errors),
                ", ".join(f"{x:.2f}" for x in ranks),
                f"{np.sum((low <= truth) & (truth <= high))} of {len(truth)}",
                ", ".join(f"{x:.0f}" for x in (widths[0], widths[-1], np.median(widths))),
                ", ".join(f"{x[4].mean():.0f}" for x in found.values()),
            ]
        )
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Value policies on MuJoCo's bodies.")
    parser.add_argument("--bodies", nargs="+", choices=BODIES, default=list(BODIES))
    parser.add_argument("--methods", nargs="*", choices=UPDATES, default=list(UPDATES))
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--csv", type=Path, default=RESULTS, help="gains a row for each estimate")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.tune:
        for method in options.methods:
            tune(method)
        return
    if not options.csv.exists():
        options.csv.write_text(",".join(COLUMNS) + "\n")
    for name in options.bodies if options.methods else []:
        measure(name, options.methods, options.csv)
    with contextlib.suppress(KeyError):  # The table needs every row.
        print(table(options.csv))


if __name__ == "__main__":
    main()
