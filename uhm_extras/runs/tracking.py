"""Send a run's log rows to Weights & Biases."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from uhm import Agent, Row, plain, write_whole
from uhm_extras.optional import optional
from uhm_extras.runs import stored


class Tracker:
    def __init__(self) -> None:
        self.wandb = optional("wandb")
        self.run: Any = None

    @contextlib.contextmanager
    def following(self, agent: Agent) -> Iterator[Callable[[Row], None]]:
        """A function for rows. It connects at the first, when the run's folder is known."""

        def log(row: Row) -> None:
            self.run = self.run or self.connect(agent)
            self.run.log(row)

        exit_code = 1
        try:
            yield log
            exit_code = 0
        except (KeyboardInterrupt, SystemExit):  # Stopped, to be continued: that is no failure.
            exit_code = 0
            raise
        finally:
            if self.run:
                self.run.finish(exit_code=exit_code)

    def connect(self, agent: Agent) -> Any:
        folder = Path(str(agent.args.run_dir))
        path = folder / "wandb-id"
        if not path.exists():
            older = stored.config_of(stored.read(folder)).get("wandb_id")
            write_whole(path, (older or os.urandom(8).hex()).encode())
        run = self.wandb.init(
            project=os.environ.get("WANDB_PROJECT", "uhm"),
            name=folder.name,
            id=path.read_text(),
            config=plain(vars(agent.args)),
            dir=folder,
            resume="allow",
            reinit="create_new",  # Each member of a stack has a run of its own.
        )
        # wandb's own step cannot go back to a checkpoint, and it holds each row until the next.
        run.define_metric("*", step_metric="step")
        return run
