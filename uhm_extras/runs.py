"""The run that `uhm.train` makes when the extras are installed: uhm.Run, made safe and recorded."""

import contextlib
import copy
import importlib.metadata
import json
import os
import signal
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import uhm
from uhm import FORMAT_VERSION, Args, Dataset, optional, plain, write_whole
from uhm_extras import checks, fetch, folders, formats

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM") if hasattr(signal, name)]


class FullRun(uhm.Run):
    """Adds checks, more sources of data, config.json and result.json, mean metrics, and signals."""

    def open(self, args: Args, data: Any, env: Any = None, **parts: type) -> None:
        settings = uhm.resolve(args)
        checks.check_source(settings, data is not None or settings.dataset is not None)
        self.tracker = optional(".tracking").Tracker() if settings.track else None
        self.step = self.saved_step = -1
        self.catch_signals()
        super().open(args, data, env, **parts)
        if self.env:
            checks.check_fit(self.env, self.agent)
        self.state = self.new_state() | self.state
        self.describe()
        self.saved_step = self.step
        if self.step < self.args.total_steps or self.state["pending"]:
            self.start()

    def new_state(self) -> dict[str, Any]:
        """Sums of the metrics since the last row, and rows that wait for their evaluation."""
        sums = {"sums": torch.zeros(1), "summed": 0, "seconds": 0.0}
        return sums | {"pending": [], "id": os.urandom(8).hex()}

    def read_data(self, arrays: Any) -> Dataset:
        if arrays is not None:
            return Dataset(arrays)
        if self.args.dataset is not None:
            return formats.read_file(Path(self.args.dataset).expanduser())
        path = fetch.ogbench_file(self.args)
        with formats.naming(path):
            return uhm.read_ogbench(path, self.args, self.env)

    def find_folder(self, args: Args, parts: dict[str, type]) -> Path:
        names = " ".join(sorted(part.__name__ for part in parts.values()))
        args, folder = folders.locate(args, self.dataset.summary["fingerprint"], names)
        self.args = uhm.resolve(args)
        return folder

    def describe(self) -> None:
        args, data = self.args, self.dataset.summary
        task = checks.env_name(self.env) if self.env else "no simulator"
        rows = f"{data['rows']:,} rows, {data['terminal_rows']:,} success or terminal rows"
        print(f"task    {task}; {args.algo}, seed {args.seed}")
        print(f"data    {data['origin']}; {rows}")
        print(f"device  {args.device}, {args.precision}")
        print(f"preset  {args.preset}; {args.total_steps:,} updates, {self.step:,} done")
        print(f"folder  {self.folder}", flush=True)

    def start(self) -> None:
        for leftover in [*self.folder.glob(".*.tmp"), *self.folder.glob("result.json")]:
            leftover.unlink()  # of a run that was killed, or whose checkpoint was deleted
        versions = {package.name: package.version for package in importlib.metadata.distributions()}
        about = {"data": self.state["data"], "versions": versions, "format_version": FORMAT_VERSION}
        self.write("config.json", vars(self.args) | about)
        self.state["sums"] = self.state["sums"].to(self.args.device, torch.float64)
        total = self.args.total_steps
        bar = tqdm(total=total, initial=self.step, unit="update", mininterval=1, disable=None)
        self.bar = self.enter_context(bar)
        self.timed_step = -1
        if self.tracker:
            self.enter_context(self.tracker.following(self.folder, self.state["id"], self.args))
        self.save()
        self.flush()

    def write(self, name: str, content: object) -> None:
        write_whole(self.folder / name, (json.dumps(plain(content), indent=2) + "\n").encode())

    def catch_signals(self) -> None:
        """A signal takes effect once all updates are saved: at once, or after the next update."""
        self.signals: list[int] = []
        self.handlers: dict[int, Any] = {}

        def note(number: int, _: object) -> None:
            self.signals.append(number)
            if self.saved_step == self.step:
                self.pass_on_signals()

        with contextlib.suppress(ValueError):  # Only the main thread may set handlers.
            for number in SIGNALS:
                self.handlers[number] = signal.signal(number, note)
                self.callback(signal.signal, number, self.handlers[number] or signal.SIG_DFL)

    def pass_on_signals(self) -> None:
        while self.signals:
            self.signals.pop()
            raise KeyboardInterrupt

    def save(self) -> None:
        super().save()
        self.saved_step = self.step
        self.pass_on_signals()

    def record(self, metrics: dict[str, Tensor]) -> None:
        state = self.state
        if self.timed_step < 0:  # The clock starts after the first update, which compiles.
            self.timed_at, self.timed_step = time.monotonic(), self.step
        state["sums"] = state["sums"] + torch.stack(list(metrics.values()))  # on the device
        state["summed"] += 1
        self.bar.update()
        super().record(metrics)
        if self.signals:
            self.save()

    def report(self, row: dict[str, Any], episodes: int) -> None:
        state, seconds = self.state, time.monotonic() - self.timed_at
        means = dict(zip(list(row)[1:], (state["sums"] / state["summed"]).tolist(), strict=True))
        row |= means | {"lambda": row["lambda"], "k_max": row["k_max"]}  # now, not on average
        row["updates_per_second"] = (self.step - self.timed_step) / max(seconds, 1e-9)
        state |= {"sums": 0 * state["sums"], "summed": 0, "seconds": state["seconds"] + seconds}
        waiting = {"row": row, "episodes": episodes}
        state["pending"].append(waiting)
        if episodes:  # Saved first, so that a signal can end the evaluation and lose nothing.
            weights = self.agent.state_dict()
            waiting["weights"] = {name: x.to("cpu", copy=True) for name, x in weights.items()}
            self.save()
        self.flush()
        self.timed_at, self.timed_step = time.monotonic(), self.step

    def flush(self) -> None:
        """Evaluate and log the rows that wait, in order."""
        pending = self.state["pending"]
        while pending:
            row, episodes = pending[0]["row"], pending[0]["episodes"]
            if episodes:
                agent = copy.deepcopy(self.agent).cpu()
                agent.load_state_dict(pending[0]["weights"])
                row |= uhm.evaluate(agent, self.env, episodes)
            del pending[0]
            with tqdm.external_write_mode():
                super().report(row, 0)
            if self.tracker:
                self.tracker.log(row)

    def finish(self) -> dict[str, Any]:
        if hasattr(self, "bar"):
            self.save()
            self.bar.close()
        result = {"format_version": FORMAT_VERSION, "step": self.step} | super().finish()
        result |= {"data": self.state["data"], "training_seconds": self.state["seconds"]}
        self.write("result.json", result)
        print(f"agent   {self.checkpoint}")
        return result
