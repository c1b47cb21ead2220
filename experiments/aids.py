"""Take each aid for your own data away in turn, in three cases whose true values are known.

python experiments/aids.py [--seed 0] [--without waves cliffs]
"""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import uhm
from experiments import true_values
from experiments.bodies import BODIES, first_states
from experiments.worlds import FIELDS
from uhm import Row
from uhm_extras.reports.tables import markdown

UPDATES = 2000
FIELD, HOPPER = FIELDS["rare prize"], BODIES["hopper"]
WITHOUT: dict[str, Row] = {
    "nothing": {},
    "waves": {"waves": False},
    "clip_futures": {"clip_futures": False},
    "clip_values": {"clip_values": False},
    "cliffs": {"cliffs": False},
    "caution": {"caution": False},
    "walkers": {"walkers": 0},
    "alpha_unit": {"alpha_unit": "return", "alpha": 0.03},
    "activation": {"activation": "relu"},
    "decay_fraction": {"decay_fraction": 0},
}
HEADER = ["without", "gusty world: regret, %", "Q's error, %"]
HEADER += ["Hopper's agent: true value", "its Q", "a Hopper that falls: Q"]


def trained(log: Row, settings: Row, **options: Any) -> uhm.Agent:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        args = uhm.Args(total_steps=UPDATES, device="cpu", run_dir=folder, **settings)
        return uhm.train(args, log, **options)


def first_value(agent: uhm.Agent, log: Row) -> float:
    firsts = first_states(log)
    return float(agent.value(firsts, agent.act(firsts)).mean())


def figures(settings: Row, field_log: Row, hopper_log: Row) -> list[str]:
    found = true_values.measure(trained(field_log, settings | {"width": 64}), FIELD, field_log)
    shares = [100 * found[key] for key in ("regret", "Q's error")]
    own = trained(hopper_log, settings)
    falling = trained(hopper_log, settings, policy=HOPPER.policy(1, 0.15))
    values = HOPPER.value(own.act, 20), *(first_value(x, hopper_log) for x in (own, falling))
    return [f"{x:.1f}" for x in shares] + [f"{x:.0f}" for x in values]


def main() -> None:
    parser = argparse.ArgumentParser(description="Take each aid away in turn.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--without", nargs="+", choices=WITHOUT, default=list(WITHOUT))
    options = parser.parse_args()
    logs, rows = (FIELD.log(options.seed), HOPPER.log(options.seed)), [HEADER]
    for aid in options.without:
        rows.append([aid, *figures(WITHOUT[aid] | {"seed": options.seed}, *logs)])
        print(*rows[-1], file=sys.stderr)
    print(markdown(rows))


if __name__ == "__main__":
    main()
