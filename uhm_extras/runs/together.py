"""Train several runs as one stack.

python -m uhm_extras.runs.together FOLDER ...    on folders with a sweep's command.json
"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

import uhm
from uhm import Run, Settings, require
from uhm_extras.runs import requests
from uhm_extras.runs.stack import Stack, share
from uhm_extras.runs.training import started_run
from uhm_extras.settings import all_settings

# Members may differ in these. Each of the others fixes a shape, or a constant of the compiled loss.
OWN_SETTINGS = {"seed", "task", "alpha", "lambda_final", "learning_rate", "ema_rate"}
OWN_SETTINGS |= {"run_dir", "eval_workers", "track"}
FAULTS = uhm.InputError, FloatingPointError, OSError  # A member's own: they stop no other.


def shared_settings(args: Settings) -> str:
    shared = {key: x for key, x in vars(all_settings(args)).items() if key not in OWN_SETTINGS}
    return json.dumps(uhm.as_json(shared), sort_keys=True)


def train(members: list[Settings], data: Any = None, **options: Any) -> list[Exception | None]:
    """Train or continue each run, and return the error that stopped it, if one did."""
    kinds = set(map(shared_settings, members))
    require(len(kinds) == 1, f"runs trained together may differ only in {sorted(OWN_SETTINGS)}")
    has_policy = "policy" in options or all_settings(members[0]).policy
    require(not has_policy, "a given policy is valued in a run of its own, and not --together")
    runs: dict[int, Run] = {}
    errors: dict[int, Exception] = {}
    with uhm.isolated(members[0].seed, members[0].device), ExitStack() as cleanup:
        for place, args in enumerate(members):
            with noting(errors, place):
                settings = all_settings(vars(args) | {"threads": args.threads or 1})
                run = started_run(cleanup, settings, data, **options)
                share(run.dataset.to(args.device), [other.dataset for other in runs.values()])
                if run.step < args.total_steps:
                    runs[place] = run
                else:
                    run.finish()
        if runs:
            fit(runs, errors)
    return [errors.get(place) for place in range(len(members))]


@contextmanager
def noting(errors: dict[int, Exception], place: int) -> Iterator[None]:
    try:
        yield
    except FAULTS as error:
        errors[place] = error


def fit(runs: dict[int, Run], errors: dict[int, Exception]) -> None:
    """As uhm.fit. The members share one random stream, so they are all saved at once."""
    stack = Stack([run.agent for run in runs.values()], [run.dataset for run in runs.values()])
    args = stack.members[0].settings
    compile = args.compile and len(runs) * args.total_steps >= 20_000
    results = stack.updates(compile, capture=stack.step.is_cuda)

    def unfinished() -> dict[int, Run]:
        sound = runs.keys() - errors.keys()
        return {
            place: runs[place] for place in sorted(sound) if runs[place].step < args.total_steps
        }

    while going := unfinished():
        metrics = next(results)
        for index, (place, run) in enumerate(runs.items()):
            if place in going:
                run.count({name: values[index] for name, values in metrics.items()})
        for place, run in going.items():
            if run.row_is_due():
                paused = time.monotonic()
                with noting(errors, place):
                    run.add_row()
                for other in set(going.values()) - {run}:  # Its evaluation is not their training.
                    other.row_started += time.monotonic() - paused
        if any(run.save_is_due() for run in going.values()):
            for place in sorted(going.keys() - errors.keys()):
                with noting(errors, place):
                    going[place].save()
                    if going[place].step == args.total_steps:
                        going[place].finish()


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
