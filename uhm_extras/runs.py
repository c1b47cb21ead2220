"""The run that `uhm.train` makes when the extras are installed: uhm.Run, made safe and recorded."""

import contextlib
import copy
import importlib.metadata
import json
import os
import re
import signal
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import uhm
from uhm import FORMAT_VERSION, Args, optional, plain, require, write_whole
from uhm_extras import checks, cuda, envs, folders, holdout, machine, sources, workers

Row = dict[str, Any]
SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGUSR2")]


class FullRun(uhm.Run):
    """Adds checks, more kinds of data, a lock, signals, mean metrics, and the folder's reports."""

    def open(self, args: Args, data: Any, env: Any = None, **options: Any) -> None:
        settings = uhm.resolve(args)
        checks.check_source(args, data is not None or settings.dataset is not None)
        if args.device is None:
            machine.warn_of_an_unusable_gpu()
        self.on_row = [options.pop("callback", None) or (lambda row: None)]
        for name, part in options.items():
            require(name in ("actor", "measure"), f"train has no option '{name}'")
            require(isinstance(part, type), f"the {name} must be a class, not {part!r}")
        self.tracker = optional(".tracking").Tracker() if settings.track else None
        self.step = self.saved_step = -1
        self.catch_signals()

        count = workers.worker_count(settings)
        self.workers = self.enter_context(workers.Workers(count, env, options)) if count else None
        env = envs.open_env(settings, env)
        if env is not None:
            self.callback(env.close)
        dataset = sources.read(settings, data, env)
        if env is not None:
            envs.check_fit(env, dataset.units)
        dataset, self.held_out = holdout.split(dataset, settings.holdout_episodes)
        names = " ".join(sorted(part.__name__ for part in options.values()))
        args = folders.locate(args, str(dataset.summary["fingerprint"]), names)
        self.enter_context(folders.locked(Path(str(args.run_dir))))
        super().open(args, dataset, env and (lambda: contextlib.nullcontext(env)), **options)

        self.state = self.new_state() | self.state
        self.saved_step = self.step
        self.has_work = self.step < self.args.total_steps or bool(self.state["pending"])
        self.describe()
        if self.has_work:
            self.start()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        suppressed = super().__exit__(kind, error, traceback)
        if isinstance(error, RuntimeError) and re.search("allocate|bad_alloc", str(error)):
            problem = "the data or the networks are too large for memory"
            raise MemoryError(f"{problem}: {str(error).splitlines()[0]}") from error
        return suppressed

    def new_state(self) -> dict[str, Any]:
        """Sums of the metrics since the last row, and rows that wait for their evaluation."""
        sums = {"sums": torch.zeros(1), "summed": 0, "seconds": 0.0}
        return sums | {"pending": [], "id": os.urandom(8).hex()}

    def check_same_run(self, settings: dict[str, Any], data: dict[str, Any]) -> None:
        changes = folders.changes(settings, self.agent.args)
        if data["fingerprint"] != (fingerprint := self.dataset.summary["fingerprint"]):
            changes.append(f"data fingerprint was {data['fingerprint']}, not {fingerprint}")
        if torch.device(settings["device"]).type != torch.device(self.args.device).type:
            changes.append(f"device was {settings['device']}, not {self.args.device}")
        problem = f"{self.folder} holds another run ({'; '.join(changes)})"
        require(not changes, f"{problem}; use another --run-dir")

    def describe(self) -> None:
        args, data = self.args, self.dataset.summary
        task = envs.name_of(self.env) if self.env else "no simulator"
        rows = f"{data['rows']:,} rows, {data['terminal_rows']:,} success or terminal rows"
        print(f"task    {task}; {args.algo}, seed {args.seed}")
        print(f"data    {data['origin']}; {rows}")
        print(f"device  {args.device}, {args.precision}")
        print(f"preset  {args.preset}; {args.total_steps:,} updates, {self.step:,} done")
        plans = f"; chunks of {args.chunk}, {args.heads} heads" * (args.chunk * args.heads > 1)
        plans += "; joints hidden" * bool(args.hide_joints) + "; landmarks" * args.landmarks
        weights = f"alpha {args.alpha}, gamma {args.gamma}, lambda_f {args.lambda_final}"
        print(f"method  {weights}{plans}")
        if self.env and args.eval_episodes:
            protocol = f"the mean of the last 3 evaluations, of {args.eval_episodes} episodes each"
            print(f"scoring {protocol}; one every {args.eval_every:,} updates")
        print(f"folder  {self.folder}", flush=True)

    def start(self) -> None:
        for leftover in [*self.folder.glob(".*.tmp"), *self.folder.glob("result.json")]:
            leftover.unlink()  # of a run that was killed, or whose checkpoint was deleted
        versions = {package.name: package.version for package in importlib.metadata.distributions()}
        about = {"data": self.state["data"], "versions": versions, "format_version": FORMAT_VERSION}
        about["code"] = {"version": uhm.__version__, "commit": machine.commit()}
        about["hardware"] = machine.hardware(self.args.device)
        self.write("config.json", vars(self.agent.args) | about)
        if self.agent.step.is_cuda:
            cuda.batch_twins(self.agent)
            self.enter_context(cuda.tf32(self.args.precision == "bf16"))
        self.state["sums"] = self.state["sums"].to(self.args.device, torch.float64)
        total = self.args.total_steps
        bar = tqdm(total=total, initial=self.step, unit="update", mininterval=1, disable=None)
        self.bar = self.enter_context(bar)
        self.timed_at, self.timed_step = 0.0, -1
        if self.tracker:
            self.enter_context(self.tracker.following(self.folder, self.state["id"], self.args))
            self.on_row.append(self.tracker.log)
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
            number = self.signals.pop(0)
            if not callable(self.handlers[number]):
                raise KeyboardInterrupt
            self.handlers[number](number, None)  # Python's own, or one such as submitit's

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

    def report(self, row: Row, episodes: int) -> None:
        state, seconds = self.state, time.monotonic() - self.timed_at
        means = dict(zip(list(row)[1:], (state["sums"] / state["summed"]).tolist(), strict=True))
        row |= means | {"lambda": row["lambda"], "k_max": row["k_max"]}  # now, not on average
        row["updates_per_second"] = (self.step - self.timed_step) / max(seconds, 1e-9)
        state |= {"sums": 0 * state["sums"], "summed": 0, "seconds": state["seconds"] + seconds}
        if self.held_out is not None:
            row |= holdout.errors(self.agent, self.dataset, self.held_out)
        waiting: dict[str, Any] = {"row": row, "episodes": episodes}
        state["pending"].append(waiting)
        if episodes:
            weights = self.agent.state_dict()
            waiting["weights"] = {name: x.to("cpu", copy=True) for name, x in weights.items()}
        self.flush()
        self.timed_at, self.timed_step = time.monotonic(), self.step

    def snapshot(self, waiting: dict[str, Any]) -> uhm.Agent:
        agent = copy.deepcopy(self.agent).cpu()
        agent.load_state_dict(waiting["weights"])
        return agent

    def flush(self, wait: bool = False) -> None:
        """Evaluate and log the rows that wait, in order, as far as any workers have come."""
        pending = self.state["pending"]
        while pending:
            row, episodes = pending[0]["row"], pending[0]["episodes"]
            scores: dict[str, float] | None = None if episodes else {}
            if episodes and self.workers:
                for waiting in pending:
                    if waiting["episodes"] and self.workers.has_room_for(waiting["row"]["step"]):
                        self.workers.start(self.snapshot(waiting), waiting["episodes"])
                if self.workers.is_busy_with(row["step"]):
                    if not wait:
                        return
                    time.sleep(0.1)
                    continue
                scores = self.workers.scores(row["step"])
            if scores is None:
                self.save()  # so that a signal can end the evaluation
                scores = uhm.evaluate(self.snapshot(pending[0]), self.env, episodes)
            row |= scores
            del pending[0]
            with tqdm.external_write_mode():
                super().report(row, 0)
            for tell in self.on_row:
                tell(dict(row))

    def finish(self) -> dict[str, Any]:
        if self.has_work:
            self.flush(wait=True)
            self.save()
            self.bar.close()
        result = {"format_version": FORMAT_VERSION, "step": self.step} | super().finish()
        result |= {"data": self.state["data"], "training_seconds": self.state["seconds"]}
        self.write("result.json", result)
        print(f"agent   {self.checkpoint}")
        return result
