"""Train several runs in one update: their weights are stacked, and the loss is mapped over them.

python -m uhm_extras.runs.together FOLDER ...    on folders with a sweep's command.json
"""

import collections
import contextlib
import copy
import functools
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import uhm
from uhm import MLP, Agent, Dataset, Metrics, Noise, Run, Settings, require
from uhm_extras.runs.training import Plan, prepare
from uhm_extras.settings import completed

# Members may differ in these. Each of the others fixes a shape, or a constant of the compiled loss.
OWN_SETTINGS = {"seed", "task", "alpha", "learning_rate", "ema_rate"}
OWN_SETTINGS |= {"run_dir", "eval_workers", "track"}


def shared_settings(args: Settings) -> str:
    shared = {key: x for key, x in vars(completed(args)).items() if key not in OWN_SETTINGS}
    return json.dumps(uhm.plain(shared), sort_keys=True)


@functools.cache
def rows_type(names: tuple[str, ...]) -> Any:
    """A Batch's tensors as a named tuple, which vmap can map and every torch can compile."""
    return collections.namedtuple("Rows", names)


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
        for module in list(self.modules()):
            if isinstance(module, MLP) and isinstance(module.activation, nn.ReLU):
                module.activation = MasklessReLU()

    def forward(self, batch: Any, noise: Noise, progress: Tensor) -> Any:
        return self.agent.losses(batch, noise, progress)


class Stack:
    """Tensors with a first axis of members.

    The members' own tensors become views of these. They stay ordinary agents, to save and evaluate.
    """

    def __init__(self, members: list[Agent]):
        self.members, self.template = members, Member(members[0])
        own = [dict([*one.named_parameters(), *one.named_buffers()]) for one in members]
        stacked = {}
        for name, first in own[0].items():
            stacked[name] = torch.stack([tensors[name].detach() for tensors in own])
            for tensors, view in zip(own, stacked[name], strict=True):
                tensors[name].data = view
            stacked[name].requires_grad_(first.requires_grad)
        self.step = stacked["step"]
        alphas = [member.args.alpha for member in members]
        stacked["actor.alpha"] = torch.tensor(alphas, dtype=torch.float32, device=self.step.device)
        self.tensors = {f"agent.{name}": tensor for name, tensor in stacked.items()}
        trained = [name for name, tensor in stacked.items() if tensor.requires_grad]
        self.trained = [(stacked[name], [tensors[name] for tensors in own]) for name in trained]
        followed = [name for name in trained if f"ema.{name}" in stacked]
        self.ema_weights = [stacked[f"ema.{name}"] for name in followed]
        self.online_weights = [stacked[name] for name in followed]
        rates = torch.tensor([member.args.ema_rate for member in members], device=self.step.device)
        self.ema_rates = [rates.view(-1, *[1] * (ema.ndim - 1)) for ema in self.ema_weights]

    def inputs(self, datasets: list[Dataset]) -> tuple[Any, Noise, Tensor]:
        """Each member's batch, in its own standard units, with its noise and its progress."""
        args, pairs = self.members[0].args, zip(self.members, datasets, strict=True)
        batches = [vars(member.prepare(dataset.sample(member))) for member, dataset in pairs]
        names = tuple(name for name, value in batches[0].items() if torch.is_tensor(value))
        batch = rows_type(names)(*(torch.stack([one[name] for one in batches]) for name in names))
        noises = [member.draw_noise(args.batch_size) for member in self.members]
        noise = Noise(*map(torch.stack, zip(*noises, strict=True)))
        return batch, noise, (self.step / args.total_steps).clamp(max=1)

    def losses(self, batch: Any, noise: Noise, progress: Tensor) -> Any:
        def one(tensors: dict[str, Tensor], *inputs: Any) -> Any:
            return torch.func.functional_call(self.template, tensors, inputs)

        losses, metrics = torch.func.vmap(one)(self.tensors, batch, noise, progress)
        return losses.sum(), metrics  # Each member's gradient comes from its own term alone.

    def update(self, datasets: list[Dataset], losses: Any) -> Metrics:
        loss, metrics = losses(*self.inputs(datasets))
        gradients = torch.autograd.grad(loss, [stacked for stacked, _ in self.trained])
        for stacked, (_, weights) in zip(gradients, self.trained, strict=True):
            for weight, gradient in zip(weights, stacked.contiguous(), strict=True):
                weight.grad = gradient
        for member in self.members:
            member.optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(self.ema_weights, self.online_weights, self.ema_rates)
            self.step.add_(1)
        return metrics

    def updates(self, datasets: list[Dataset], compile: bool, capture: bool) -> Iterator[Metrics]:
        def update(losses: Any) -> Metrics:
            return self.update(datasets, losses)

        return uhm.updates(update, self.losses, compile, capture)


class Relabelled:
    """Another task's states: the same observations, with terminal flags of its own."""

    def __init__(self, states: Tensor, flags: Tensor):
        self.states, self.flags = states, flags

    def __getitem__(self, rows: Tensor) -> Tensor:
        return torch.cat([self.states[rows][..., :-1], self.flags[rows]], dim=-1)


def share(dataset: Any, others: list[Dataset]) -> None:
    """Replace whatever another dataset holds too by that one's copy."""
    for other in others:
        for name, theirs in other.named_buffers():
            ours = getattr(dataset, name)
            if not torch.is_tensor(ours):
                continue
            if torch.equal(ours, theirs):
                setattr(dataset, name, theirs)
            elif name == "states" and torch.equal(ours[:, :-1], theirs[:, :-1]):
                del dataset.states
                dataset.states = Relabelled(theirs, ours[:, -1:].clone())


def train(members: list[Settings], data: Any = None, **options: Any) -> list[Exception | None]:
    """Train or continue each run, and return the error that stopped it, if one did."""
    kinds = set(map(shared_settings, members))
    require(len(kinds) == 1, f"runs trained together may differ only in {sorted(OWN_SETTINGS)}")
    has_policy = "policy" in options or completed(members[0]).policy
    require(not has_policy, "a given policy is valued in a run of its own, and not --together")
    errors: list[Exception | None] = [None] * len(members)
    with contextlib.ExitStack() as cleanup:
        plans: dict[int, Plan] = {}
        for index, args in enumerate(members):
            try:
                plan = prepare(cleanup.enter_context(Run()), args, data, **options)
            except (uhm.InputError, OSError) as error:
                errors[index] = error
                continue
            print(f"folder  {plan.run.folder}; {int(plan.run.agent.step)} updates done", flush=True)
            if (plan.run.folder / "result.json").exists():
                plan.run.finish()
            else:
                share(plan.run.data.to(args.device), [other.run.data for other in plans.values()])
                plans[index] = plan
        if plans:
            fit(plans, errors)
    return errors


def episodes_at(step: int, args: Settings) -> int:
    every = args.eval_every or math.ceil(args.total_steps / 10)
    steps = range(every, args.total_steps, every)
    if step in steps[:-2]:
        return min(args.eval_episodes, 10)
    return args.eval_episodes if step in steps or step == args.total_steps else 0


def fit(plans: dict[int, Plan], errors: list[Exception | None]) -> None:
    """uhm.fit for a stack. All members are saved at once, since they share one random stream."""
    runs = {index: plan.run for index, plan in plans.items()}
    stack = Stack([run.agent for run in runs.values()])
    args = stack.members[0].args
    compile = args.compile and len(runs) * args.total_steps * stack.members[0].compiling_saves > 60
    results = stack.updates([run.data for run in runs.values()], compile, stack.step.is_cuda)
    steps = {index: int(run.agent.step) for index, run in runs.items()}  # of those that go on

    @contextlib.contextmanager
    def on_its_own(index: int) -> Iterator[Run]:
        """A member that fails stops no other, and holds up no signal."""
        run = runs[index]
        try:
            yield run
        except (FloatingPointError, uhm.InputError) as error:
            errors[index], run.is_saved = error, True
            del steps[index]
            if run.held:
                run.on_signal(run.held.pop(), None)

    for run in runs.values():
        run.begin()
    while steps:
        episodes = {i: episodes_at(steps[i], args) if plans[i].env else 0 for i in steps}
        if any(runs[index].is_save_due(steps[index]) or episodes[index] for index in steps):
            for index in list(steps):
                with on_its_own(index) as run:
                    run.save()
        ends = [i for i in steps if steps[i] == args.total_steps]
        due = [i for i in steps if episodes[i] or steps[i] % args.log_every == 0 or i in ends]
        due = [index for index in due if runs[index].state["summed"]]
        rows = {index: runs[index].means(steps[index]) for index in due}
        for index in due:  # after all the means, so that an evaluation is nobody's training time
            with on_its_own(index) as run:
                if episodes[index]:
                    agent = copy.deepcopy(run.agent).cpu()
                    rows[index] |= plans[index].evaluate(agent, plans[index].env, episodes[index])
                plans[index].on_row(rows[index])
        for index in due:
            if index in steps:
                runs[index].log(rows[index])
        for index in [index for index in ends if index in steps]:
            with on_its_own(index) as run:
                run.finish()
                del steps[index]
        metrics = next(results) if steps else {}
        for place, index in enumerate(runs):
            if index in steps:
                runs[index].add({name: values[place] for name, values in metrics.items()})
                steps[index] += 1


def train_folders(folders: list[Path]) -> bool:
    """Were all the runs finished?"""
    commands = [json.loads((folder / "command.json").read_bytes()) for folder in folders]
    errors = train([uhm.parse(words) for words in commands])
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
