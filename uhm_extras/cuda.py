"""Two speed-ups that a run takes on a GPU: batched twin critics, and TF32."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from uhm import Agent, Critic
from uhm_extras.variants import combined


class BatchedTwins(Critic):
    """Each layer of both twins as one batched product. The weights keep their names and shapes.

    An update makes three calls, since each use needs another gradient: none for the target, the
    weights' for the critic's loss, and the action's for the actor's.
    """

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        def twin(weights: dict[str, Tensor]) -> Tensor:
            return torch.func.functional_call(self.twins[0], weights, (observation, action))[:, 0]

        twins = [dict(net.named_parameters()) for net in self.twins]
        stacked = {name: torch.stack([weights[name] for weights in twins]) for name in twins[0]}
        return torch.func.vmap(twin)(stacked)


def batch_twins(agent: Agent) -> None:
    for critic in (agent.critic, agent.ema["critic"]):
        base: type = type(critic)
        critic.__class__ = combined(base, BatchedTwins)


@contextlib.contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Let first layers and heads round their inputs to 11 bits, for the tensor cores."""
    products = torch.backends.cuda.matmul
    was_allowed = products.fp32_precision == "tf32"
    products.allow_tf32 = allowed or was_allowed
    try:
        yield
    finally:
        products.allow_tf32 = was_allowed
