"""Send a run's log rows to Weights & Biases."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uhm import Settings, optional, plain


class Tracker:
    def __init__(self) -> None:
        self.wandb = optional("wandb")

    @contextlib.contextmanager
    def following(self, folder: Path, run_id: str, settings: Settings) -> Iterator[None]:
        self.run = self.wandb.init(
            project=os.environ.get("WANDB_PROJECT", "uhm"),
            name=folder.name,
            id=run_id,
            config=plain(vars(settings)),
            dir=folder,
            resume="allow",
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
