"""One update for several agents: their weights are stacked, and the loss is mapped over them."""

import collections
import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import uhm
from uhm import Agent, AugmentedDataset, Metrics, Noise


@functools.cache
def rows_type(names: tuple[str, ...]) -> Any:
    """A Batch's tensors as a named tuple, which vmap can map and every torch can compile."""
    return collections.namedtuple("Rows", names)


class Member(nn.Module):
    """One agent's loss as a module, into which torch.func puts each member's weights."""

    def __init__(self, agent: Agent, has_own_lambda: bool):
        super().__init__()
        self.agent = copy.deepcopy(agent)
        del self.agent.actor.alpha
        self.agent.actor.register_buffer("alpha", torch.zeros(()))
        if has_own_lambda:  # The measure then reads its settings from a module, with λ_f a buffer.
            trace: Any = nn.Module()
            vars(trace).update(vars(agent.settings))
            del trace.lambda_final
            trace.register_buffer("lambda_final", torch.zeros(()))
            self.trace = self.agent.measure.settings = trace

    def forward(self, batch: Any, noise: Noise, progress: Tensor) -> Any:
        return self.agent.losses(batch, noise, progress)


class Stack:
    """Tensors with a first axis of members.

    The members' own tensors become views of these. They stay ordinary agents, to save and evaluate.
    """

    def __init__(self, members: list[Agent], datasets: list[Any]):
        self.members, self.datasets = members, datasets
        for member in members:
            member.final_k_max = max(other.final_k_max for other in members)  # It fixes shapes.
        has_own_lambda = len({member.args.lambda_final for member in members}) > 1
        self.template = Member(members[0], has_own_lambda)
        for member in members:
            member.register_state_dict_post_hook(copy_views)
        own = [dict([*one.named_parameters(), *one.named_buffers()]) for one in members]
        stacked = {}
        for name, first in own[0].items():
            stacked[name] = torch.stack([tensors[name].detach() for tensors in own])
            for tensors, view in zip(own, stacked[name], strict=True):
                tensors[name].data = view
            stacked[name].requires_grad_(first.requires_grad)
        self.step = stacked["step"]
        self.tensors = {f"agent.{name}": tensor for name, tensor in stacked.items()}
        self.tensors["agent.actor.alpha"] = self.each("alpha")
        if has_own_lambda:
            self.tensors["trace.lambda_final"] = self.each("lambda_final")
        trained = [name for name, tensor in stacked.items() if tensor.requires_grad]
        self.trained = [(stacked[name], [tensors[name] for tensors in own]) for name in trained]
        followed = [name for name in trained if f"ema.{name}" in stacked]
        self.ema_weights = [stacked[f"ema.{name}"] for name in followed]
        self.online_weights = [stacked[name] for name in followed]
        scales = [member.units.reward_scale for member in members]
        self.reward_scales = torch.tensor(scales, device=self.step.device)
        rates = self.each("ema_rate")
        self.ema_rates = [rates.view(-1, *[1] * (ema.ndim - 1)) for ema in self.ema_weights]

    def each(self, setting: str) -> Tensor:
        values = [getattr(member.args, setting) for member in self.members]
        return torch.tensor(values, dtype=torch.float32, device=self.step.device)

    def sample(self) -> tuple[Any, Noise, Tensor]:
        """Each member's batch, in its own standard units, with its noise and its progress."""
        args, pairs = self.members[0].settings, zip(self.members, self.datasets, strict=True)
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

    def update(self, losses: Any) -> Metrics:
        """As Agent.capturable_update."""
        loss, metrics = losses(*self.sample())
        gradients = torch.autograd.grad(loss, [stacked for stacked, _ in self.trained])
        for stacked, (_, weights) in zip(gradients, self.trained, strict=True):
            for weight, gradient in zip(weights, stacked.contiguous(), strict=True):
                weight.grad = gradient
        for member in self.members:
            member.optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(self.ema_weights, self.online_weights, self.ema_rates)
            self.step.add_(1)
        return {x: y * self.reward_scales if x.startswith("q_") else y for x, y in metrics.items()}

    def updates(self, compile: bool, capture: bool) -> Iterator[Metrics]:
        """As uhm.updates."""
        update = functools.partial(
            self.update, uhm.compiled(self.losses) if compile else self.losses
        )
        results = itertools.chain(uhm.replayed(update) if capture else [], iter(update, None))
        first_steps = self.step.tolist()
        for count, metrics in enumerate(results, 1):
            for member, first in zip(self.members, first_steps, strict=True):
                member.refresh_soap(first + count)
            yield metrics


def copy_views(member: nn.Module, weights: dict[str, Tensor], *_: Any) -> None:
    """Saved as it is, a view would bring every member's weights along."""
    weights.update({name: tensor.clone() for name, tensor in weights.items()})


class Relabelled:
    """Another task's states: the same observations, with terminal flags of its own."""

    def __init__(self, states: Tensor, flags: Tensor):
        self.states, self.flags = states, flags

    def __getitem__(self, rows: Tensor) -> Tensor:
        return torch.cat([self.states[rows][..., :-1], self.flags[rows]], dim=-1)


def share(dataset: Any, others: list[AugmentedDataset]) -> None:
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
