"""Train several runs in one update: their weights are stacked, and the loss is mapped over them.

python -m uhm_extras.together FOLDER ...    as the sweep calls it, on folders with a command.json
"""

import contextlib
import copy
import json
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import uhm
from uhm import Agent, Args, Dataset, Noise, require
from uhm_extras.runs import FullRun

# Members may differ in these. Each of the others fixes a shape, or a constant of the compiled loss.
OWN_SETTINGS = {"seed", "task", "alpha", "learning_rate", "run_dir", "eval_workers", "track"}


def shared_settings(settings: uhm.Settings) -> str:
    return json.dumps({key: x for key, x in vars(settings).items() if key not in OWN_SETTINGS})


class Rows:
    """A Batch's tensors, as attributes again after vmap has taken them as a dict."""

    def __init__(self, tensors: dict[str, Tensor]):
        for name, tensor in tensors.items():
            setattr(self, name, tensor)


class MasklessReLU(nn.Module):
    """Compiled, ReLU keeps a mask of booleans for its gradient, which a CPU is slow to store."""

    def forward(self, x: Tensor) -> Tensor:
        return (x + x.abs()) / 2 if torch.compiler.is_compiling() else x.relu()


class Member(nn.Module):
    """One agent's loss as a module, into which torch.func puts each member's weights."""

    def __init__(self, agent: Agent):
        super().__init__()
        self.agent = copy.deepcopy(agent)
        del self.agent.actor.alpha
        self.agent.actor.register_buffer("alpha", torch.zeros(()))
        for module in self.modules():
            if type(module) is nn.ReLU:
                module.__class__ = MasklessReLU  # type: ignore[assignment]

    def forward(self, batch: dict[str, Tensor], noise: Noise, progress: Tensor) -> Any:
        rows: Any = Rows(batch)
        return self.agent.losses(rows, noise, progress)


class Optimizers:
    """Each member's own Adam, on its slices of the stacked gradients and step sizes."""

    def __init__(self, members: list[Agent], trained: dict[str, Tensor]):
        self.members, self.trained = members, trained
        self.weights = [[member.get_parameter(name) for member in members] for name in trained]
        rates = torch.stack([member.optimizer.param_groups[0]["lr"] for member in members])
        self.param_groups = [{"lr": rates}]
        for member, rate in zip(members, rates, strict=True):
            member.optimizer.param_groups[0]["lr"] = rate

    def zero_grad(self) -> None:
        for stacked in self.trained.values():
            stacked.grad = None

    def step(self) -> None:
        for stacked, weights in zip(self.trained.values(), self.weights, strict=True):
            assert stacked.grad is not None
            for weight, gradient in zip(weights, stacked.grad, strict=True):
                weight.grad = gradient
        for member in self.members:
            member.optimizer.step()


class Stack(Agent):
    """An agent whose tensors have a first axis of members, so that Agent.update serves them all.

    The members' own tensors become views of these. They stay ordinary agents, to save and evaluate.
    """

    def __init__(self, *, members: list[Agent]):
        nn.Module.__init__(self)
        self.members, self.templates = members, [Member(members[0])]
        own = [dict([*one.named_parameters(), *one.named_buffers()]) for one in members]
        stacked = {}
        for name, first in own[0].items():
            stacked[name] = torch.stack([tensors[name].detach() for tensors in own])
            for tensors, view in zip(own, stacked[name], strict=True):
                tensors[name].data = view
            stacked[name].requires_grad_(first.requires_grad)
        self.register_buffer("step", stacked["step"])
        self.args = self.settings = copy.copy(members[0].args)
        vars(self.args)["learning_rate"] = self.each("learning_rate")
        vars(self)["updates_made"] = -math.inf  # A member that is done idles on, without a warning.
        stacked["actor.alpha"] = self.each("alpha")
        self.tensors = {f"agent.{name}": tensor for name, tensor in stacked.items()}

        trained = {name: tensor for name, tensor in stacked.items() if tensor.requires_grad}
        vars(self)["optimizer"] = Optimizers(members, trained)
        followed = [name for name in trained if f"ema.{name}" in stacked]
        vars(self)["ema_weights"] = [stacked[f"ema.{name}"] for name in followed]
        vars(self)["online_weights"] = [stacked[name] for name in followed]

    def each(self, setting: str) -> Tensor:
        values = [getattr(member.args, setting) for member in self.members]
        return torch.tensor(values, dtype=torch.float32, device=self.step.device)

    def sample(self, datasets: list[Dataset]) -> Any:
        """Each member's batch, in its own standard units."""
        pairs = zip(self.members, datasets, strict=True)
        batches = [vars(member.standardise(dataset.sample(member))) for member, dataset in pairs]
        names = [name for name, value in batches[0].items() if torch.is_tensor(value)]
        return Rows({name: torch.stack([b[name] for b in batches]) for name in names})

    def standardise(self, batch: Any) -> Any:
        return batch

    def draw_noise(self, rows: int) -> Noise:
        noises = [member.draw_noise(self.args.batch_size) for member in self.members]
        return Noise(*map(torch.stack, zip(*noises, strict=True)))

    def losses(
        self, batch: Any, noise: Noise, progress: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        def one(tensors: dict[str, Tensor], *inputs: Any) -> Any:
            return torch.func.functional_call(self.templates[0], tensors, inputs)

        losses, metrics = torch.func.vmap(one)(self.tensors, vars(batch), noise, progress)
        return losses.sum(), metrics  # Each member's gradient comes from its own term alone.

    def updates(self, datasets: list[Dataset], compile: bool, capture: bool) -> Iterator[Any]:
        def update(losses: Any) -> Any:
            return self.update(self.sample(datasets), losses)

        return uhm.updates(update, self.losses, compile, capture)


class Relabelled:
    """Another task's states: the same observations, with terminal flags of its own."""

    def __init__(self, states: Tensor, flags: Tensor):
        self.states, self.flags = states, flags

    def __getitem__(self, rows: Tensor) -> Tensor:
        return torch.cat([self.states[rows][..., :-1], self.flags[rows]], dim=-1)


def share(dataset: Dataset, others: list[Dataset]) -> None:
    """Replace whatever another dataset holds too by that one's copy."""
    for other in others:
        for name, theirs in vars(other).items():
            ours = getattr(dataset, name)
            if not (torch.is_tensor(ours) and torch.is_tensor(theirs)):
                continue
            if torch.equal(ours, theirs):
                setattr(dataset, name, theirs)
            elif name == "states" and torch.equal(ours[:, :-1], theirs[:, :-1]):
                setattr(dataset, name, Relabelled(theirs, ours[:, -1:].clone()))


def train(members: list[Args], data: Any = None) -> list[Exception | None]:
    """Train or continue each run, and return the error that stopped it, if one did."""
    kinds = {shared_settings(uhm.resolve(args)) for args in members}
    require(len(kinds) == 1, f"runs trained together may differ only in {sorted(OWN_SETTINGS)}")
    errors: list[Exception | None] = [None] * len(members)
    with contextlib.ExitStack() as cleanup:
        runs: dict[int, FullRun] = {}
        for index, args in enumerate(members):
            run = cleanup.enter_context(FullRun())
            try:
                run.open(args, data)
            except (uhm.InputError, OSError) as error:
                errors[index], run.saved_step = error, run.step  # so that it holds up no signal
                continue
            if run.step < run.args.total_steps:
                share(run.dataset.to(run.args.device), [other.dataset for other in runs.values()])
                runs[index] = run
            else:
                run.finish()
        if runs:
            run_updates(runs, errors)
    return errors


def run_updates(runs: dict[int, FullRun], errors: list[Exception | None]) -> None:
    stack = Stack(members=[run.agent for run in runs.values()])
    compile = stack.args.compile and stack.args.total_steps * len(runs) >= 20_000
    results = stack.updates([run.dataset for run in runs.values()], compile, stack.step.is_cuda)
    going = set(runs)
    while going:
        metrics = next(results)
        for place, (index, run) in enumerate(runs.items()):
            if index not in going:
                continue
            try:
                began = time.monotonic()
                run.record({name: values[place] for name, values in metrics.items()})
                if run.episodes_at(run.step):  # An evaluation is nobody's training time.
                    for other in going - {index}:
                        runs[other].timed_at += time.monotonic() - began
                if run.step == run.args.total_steps:
                    going.remove(index)
                    run.finish()
            except (FloatingPointError, uhm.InputError) as error:
                errors[index], run.saved_step = error, run.step
                going.discard(index)


def train_folders(folders: list[Path]) -> bool:
    """Were all the runs finished?"""
    commands = [json.loads((folder / "command.json").read_bytes()) for folder in folders]
    errors = train([uhm.optional("tyro").cli(Args, args=words) for words in commands])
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
