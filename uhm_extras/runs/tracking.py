"""Send a run's log rows to Weights & Biases."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from uhm import Agent, Row, as_json, write_whole
from uhm_extras.optional import optional
from uhm_extras.runs import stored


@contextlib.contextmanager
def following(agent: Agent) -> Iterator[Callable[[Row], None]]:
    """A function for rows. It connects at the first, when the run's folder is known."""
    run: Any = None

    def log(row: Row) -> None:
        nonlocal run
        run = run or connect(agent)
        run.log(row)

    exit_code = 0  # Ctrl-C stops a run that is to be continued, which is no failure.
    try:
        yield log
    except Exception:
        exit_code = 1
        raise
    finally:
        if run:
            run.finish(exit_code=exit_code)


def connect(agent: Agent) -> Any:
    folder = Path(str(agent.args.run_dir))
    path = folder / "wandb-id"
    if not path.exists():
        older = stored.read(folder)["config"].get("wandb_id")
        write_whole(path, (older or os.urandom(8).hex()).encode())
    run = optional("wandb").init(
        project=os.environ.get("WANDB_PROJECT", "uhm"),
        name=folder.name,
        id=path.read_text(),
        config=as_json(vars(agent.args)),
        dir=folder,
        resume="allow",
        reinit="create_new",  # Each member of a stack has a run of its own.
    )
    # wandb's own step cannot go back to a checkpoint, and it holds each row until the next.
    run.define_metric("*", step_metric="step")
    return run
