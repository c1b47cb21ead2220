"""Evaluate a saved agent, look at it, export it, or tabulate a folder of runs.

python eval.py RUN                        the score, with no dataset and no repeated flags

With uhm_extras, which a checkout has:

python eval.py RUN --video policy.gif     also --futures and --errors, which picture the model
python eval.py RUN --export policy.onnx   the policy alone; also .pt2
python eval.py runs --format latex        a table of all runs below a folder; --curves draws them
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import tyro

import uhm


def score(path: Path, /, episodes: int | None = None, device: str = "cpu") -> None:
    """Score the agent in a run's folder or a checkpoint, on its OGBench task.

    Args:
        path: a run's folder, or a checkpoint file
        episodes: how many to play (None: as in training)
        device: cpu, cuda or cuda:N
    """
    uhm.require(episodes is None or episodes > 0, "--episodes must be at least 1")
    agent = uhm.load(path, device)
    args = agent.args
    uhm.require(args.env_id in uhm.ENVIRONMENTS, f"{path} names no OGBench task")
    with uhm.make_env(f"{args.env_id}", args.task) as env:
        print(uhm.score_line(agent, env, episodes))


def main() -> None:
    if find_spec("uhm_extras"):
        from uhm_extras.commands import evaluate

        return evaluate.main()
    try:
        tyro.cli(score)
    except uhm.InputError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
