"""Draw each algorithm's Q beside its policy's true return, from the same first states.

python experiments/claim_values.py scene-noisy docs/values.png

The figures are those of the set's claim-* rows in scores.csv: means over a run's scored episodes.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import uhm
from experiments import publish
from uhm import Row
from uhm_extras.reports.pictures import new_figure


def picture(rows: list[Row], path: Path) -> Any:
    """A panel for each task that a baseline has run, and a pair of points for each run."""
    tasks = sorted({row["task"] for row in rows if row["algo"] != "uhm"})
    algos = [algo for algo in publish.ALGOS if any(row["algo"] == algo for row in rows)]
    figure = new_figure(path, figsize=(1 + 3 * len(tasks), 3.2))
    for task, axes in zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True):
        own = [row for algo in algos for row in rows if (row["task"], row["algo"]) == (task, algo)]
        places = [algos.index(row["algo"]) + 0.15 * int(row["seed"]) for row in own]
        q, earned = ([float(row[key]) for row in own] for key in publish.VALUES)
        axes.vlines(places, q, earned, color="0.7", zorder=0)
        axes.scatter(places, q, label="Q", marker="^")
        axes.scatter(places, earned, label="true return")
        axes.set_xticks(range(len(algos)), [algo.upper() for algo in algos])
        axes.set(title=f"task {task}", xlim=(-0.5, len(algos) - 0.3))
    figure.axes[0].set(ylabel="discounted return")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=100)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw Q beside the true return.")
    parser.add_argument("env")
    parser.add_argument("path", type=Path)
    options = parser.parse_args()
    scores = publish.read_scores().values()
    rows = [x for x in scores if x["name"].startswith(f"claim-{options.env}-") and x["first_q"]]
    try:
        has_baseline = any(row["algo"] != "uhm" for row in rows)
        uhm.require(has_baseline, f"{publish.SCORES.name} has no baseline values for {options.env}")
        picture(rows, options.path)
    except (uhm.InputError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
