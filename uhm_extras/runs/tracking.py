"""Send a run's log rows to Weights & Biases."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from uhm import Run, plain
from uhm_extras.optional import optional


class Tracker:
    def __init__(self) -> None:
        self.wandb = optional("wandb")

    @contextlib.contextmanager
    def following(self, run: Run) -> Iterator[None]:
        self.run = self.wandb.init(
            project=os.environ.get("WANDB_PROJECT", "uhm"),
            name=run.folder.name,
            id=run.state.setdefault("id", os.urandom(8).hex()),
            config=plain(vars(run.agent.args)),
            dir=run.folder,
            resume="allow",
            reinit="create_new",  # Each member of a stack has a run of its own.
        )
        # wandb's own step cannot go back to a checkpoint, and it holds each row until the next.
        self.run.define_metric("*", step_metric="step")
        exit_code = 1
        try:
            yield
            exit_code = 0
        except (KeyboardInterrupt, SystemExit):  # Stopped, to be continued: that is no failure.
            exit_code = 0
            raise
        finally:
            self.run.finish(exit_code=exit_code)

    def log(self, row: dict[str, Any]) -> None:
        self.run.log(row)
