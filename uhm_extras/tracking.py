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
        with self.run:
            yield

    def log(self, row: dict[str, Any]) -> None:
        self.run.log(row, step=row["step"])
