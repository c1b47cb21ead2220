"""Train several runs as one stack.

python -m uhm_extras.runs.together FOLDER ...    on folders with a sweep's command.json

Each member is an ordinary uhm.fit, which keeps its folder and its log. It runs in a thread only so
that it can pause wherever it needs an update or an evaluation: one thread goes at a time.
"""

import json
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

import uhm
from uhm import Agent, Metrics, Settings, require
from uhm_extras.runs import requests
from uhm_extras.runs.stack import Stack, share
from uhm_extras.runs.training import prepare
from uhm_extras.settings import all_settings

# Members may differ in these. Each of the others fixes a shape, or a constant of the compiled loss.
OWN_SETTINGS = {"seed", "task", "alpha", "lambda_final", "learning_rate", "ema_rate"}
OWN_SETTINGS |= {"run_dir", "eval_workers", "track"}
FAULTS = uhm.InputError, FloatingPointError, OSError  # A member's own: they stop no other.
UPDATE = "update"


def shared_settings(args: Settings) -> str:
    shared = {key: x for key, x in vars(all_settings(args)).items() if key not in OWN_SETTINGS}
    return json.dumps(uhm.plain(shared), sort_keys=True)


class Member:
    """A paused uhm.fit. `wish` is UPDATE, an evaluation to call, or None once it has ended."""

    def __init__(self, fit: partial):
        self.agent: Agent = fit.args[0]
        self.dataset = fit.args[1]
        self.wish: Any = None
        self.error: BaseException | None = None
        self.answers: queue.SimpleQueue = queue.SimpleQueue()
        self.wishes: queue.SimpleQueue = queue.SimpleQueue()
        self.score: Any = fit.keywords["score"]
        score = self.score and self.evaluate  # Only the thread that holds uhm.TURN may evaluate.
        self.fit = partial(fit, score=score, read=partial(fit.keywords["read"], score=score))
        self.fit.keywords["results"] = self

    def start(self) -> None:
        threading.Thread(target=self.run, daemon=True).start()
        self.wait()

    def answer(self, answer: object) -> None:
        """Let it go on to its next wish. An exception is raised there."""
        self.answers.put(answer)
        self.wait()

    def wait(self) -> None:
        self.wish = self.wishes.get()
        if self.error and not isinstance(self.error, FAULTS):
            error, self.error = self.error, None
            raise error

    def stop(self) -> None:
        if self.wish:
            self.answers.put(KeyboardInterrupt())
            self.wishes.get()

    # ----- In the member's thread -----

    def run(self) -> None:
        try:
            with torch.cuda.device(self.agent.step.get_device()):
                self.fit()
        except BaseException as error:
            self.error = error
        self.wishes.put(None)

    def ask(self, wish: object) -> Any:
        self.wishes.put(wish)
        answer = self.answers.get()
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def evaluate(self, agent: Agent, episodes: int) -> Any:
        return self.ask(partial(self.score, agent, episodes=episodes))

    def __next__(self) -> Metrics:
        metrics, stream = self.ask(UPDATE)
        if stream:  # Each thread has its own current one.
            torch.cuda.set_stream(stream)
        return metrics


def train(members: list[Settings], data: Any = None, **options: Any) -> list[Any]:
    """Train or continue each run, and return the error that stopped it, if one did."""
    kinds = set(map(shared_settings, members))
    require(len(kinds) == 1, f"runs trained together may differ only in {sorted(OWN_SETTINGS)}")
    has_policy = "policy" in options or all_settings(members[0]).policy
    require(not has_policy, "a given policy is valued in a run of its own, and not --together")
    outcomes: list[Any] = []
    with uhm.isolated(members[0]), ExitStack() as cleanup:
        team: list[Member] = []
        for args in members:
            try:
                member = Member(prepare(cleanup, args, data, **options))
            except FAULTS as error:
                outcomes.append(error)
                continue
            share(member.dataset.to(args.device), [other.dataset for other in team])
            team.append(member)
            outcomes.append(member)
        for member in team:
            cleanup.callback(member.stop)
            member.start()
        if team := [member for member in team if member.wish]:
            fit(team)
        return [x.error if isinstance(x, Member) else x for x in outcomes]


def fit(team: list[Member]) -> None:
    """A signal saves all members at one step, since they share one random stream."""
    args, on_gpu = team[0].agent.args, team[0].agent.step.is_cuda
    stack = Stack([member.agent for member in team], [member.dataset for member in team])
    results = stack.updates(args.compile and len(team) * args.total_steps >= 20_000, on_gpu)
    with ExitStack() as next_save:
        held = uhm.hold_signals(until=next_save)
        while going := [member for member in team if member.wish]:
            waiting = [member for member in going if member.wish != UPDATE]
            if waiting:
                if waiting == going:  # All are saved, so a signal may end the evaluations.
                    next_save.close()
                scores = [outcome_of(member.wish) for member in waiting]
                if waiting == going:
                    held = uhm.hold_signals(until=next_save)
                for member, score in zip(waiting, scores, strict=True):
                    member.answer(score)  # only now, so that no evaluation counts as training
                continue

            metrics, must_save = next(results), bool(held)
            stream = torch.cuda.current_stream() if on_gpu else None
            for place, member in enumerate(team):
                if member.wish:
                    member.agent.asked.checkpoint_every = 1 if must_save else args.checkpoint_every
                    member.answer(({name: x[place] for name, x in metrics.items()}, stream))
                    member.agent.asked.checkpoint_every = args.checkpoint_every
            if must_save:
                next_save.close()
                held = uhm.hold_signals(until=next_save)


def outcome_of(evaluation: Callable) -> Any:
    try:
        return evaluation()
    except FAULTS as error:
        return error


def train_folders(folders: list[Path]) -> bool:
    """Were all the runs finished?"""
    commands = [json.loads((folder / "command.json").read_bytes()) for folder in folders]
    errors = train([requests.parse(words) for words in commands])
    for folder, error in zip(folders, errors, strict=True):
        if error:
            with (folder / "output.log").open("a") as log:
                print(f"error: {error}", file=log)
    return not any(errors)


if __name__ == "__main__":
    try:
        sys.exit(not train_folders(list(map(Path, sys.argv[1:]))))
    except (uhm.InputError, OSError, MemoryError, torch.OutOfMemoryError) as failure:
        sys.exit(f"error: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
