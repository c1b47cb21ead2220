"""Show how far value has spread: an agent's mean Q, by the presses that a board still needs.

python experiments/puzzle_values.py DATA.npz RUN [RUN ...]

DATA is OGBench's puzzle-3x3 file, and a RUN is a run folder or a checkpoint. A long task fails
until the critic has all nine distances in order, so this says more about a short run. The solver
is for diagnosis; training never sees it.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import uhm
from uhm_extras.data import formats
from uhm_extras.settings import all_settings

BITS = 2 ** np.arange(9)  # A board's number has one bit for each button.


def presses_left(boards: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """From each board, (N, 9), to the goal. A press flips a button and its four neighbours."""
    cells = np.argwhere(np.ones((3, 3)))
    flips = np.abs(cells[:, None] - cells).sum(-1) <= 1
    # Order is irrelevant, and on 3×3 each set of presses gives another board.
    chosen = np.arange(512)[:, None] // BITS % 2
    fewest = np.empty(512, int)
    fewest[(goal + chosen @ flips) % 2 @ BITS] = chosen.sum(1)
    return fewest[boards.astype(int) @ BITS]


def mean_values(agent: uhm.Agent, data: Path) -> dict[int, float]:
    """The mean Q(s, a) over the data's rows, for each number of presses that occurs in them."""
    uhm.require(
        str(agent.args.env_id).startswith("puzzle-3x3"),
        f"needs a puzzle-3x3 agent, not {agent.args.env_id}",
    )
    with uhm.make_env(str(agent.args.env_id), agent.args.task) as env:
        env.reset(seed=0)
        goal = env.get_wrapper_attr("_target_button_states")
    with formats.naming(data), formats.opened(data) as arrays:
        observations, actions = arrays["observations"], arrays["actions"]
        boards = np.asarray(arrays.get("button_states"))
        uhm.require(boards.shape == (len(actions), 9), "it needs nine 'button_states' a row")
    presses = presses_left(boards, goal)
    means = {}
    for count in np.unique(presses):
        rows = np.flatnonzero(presses == count)
        rows = rows[:: len(rows) // 5000 + 1]  # An even sample is enough, and spares memory.
        means[int(count)] = float(agent.value(observations[rows], actions[rows]).mean())
    return means


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    options = parser.parse_args()
    try:
        agents = [uhm.load(run) for run in options.runs]
        values = [mean_values(agent, options.data.expanduser()) for agent in agents]
    except uhm.InputError as error:
        sys.exit(f"error: {error}")
    print("| presses left | " + " | ".join(map(str, range(10))) + " |\n" + "|---" * 11 + "|")
    for agent, means in zip(agents, values, strict=True):
        cells = [f"{means[count]:z.0f}" if count in means else "" for count in range(10)]
        label = (
            f"{all_settings(agent.args).algo}, `{agent.args.preset}`, {int(agent.step):,} updates"
        )
        print("| " + " | ".join([label, *cells]) + " |")


if __name__ == "__main__":
    main()
