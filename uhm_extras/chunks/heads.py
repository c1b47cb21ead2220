"""`--heads`: an actor that proposes several actions, among which the critic chooses."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from uhm import Actor, Batch
from uhm_extras.settings import AllSettings

LEAST_ODDS = 0.1  # A head may act if it is at least this likely, relative to the likeliest.


class Heads(Actor):
    """TD3+BC on the nearest of K proposals, so that cloning need not average the data's ways."""

    def __init__(self, settings: AllSettings):
        super().__init__(settings, outputs=settings.heads * (settings.action_dim + 1))
        self.count = settings.heads

    def propose(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Actions (B, K, A), and their logits (B, K)."""
        output = self(observation).unflatten(1, (self.count, -1))
        return output[..., :-1].tanh(), output[..., -1]

    def act(self, observation: Tensor, critic: Any, noise: Tensor | None = None) -> Tensor:
        """The best of the likely proposals. For a target one twin chooses, and both then value."""
        actions, logits = self.propose(observation)
        observations = observation[:, None].expand(-1, self.count, -1)
        twins = critic.twins if noise is None else critic.twins[:1]
        q = sum(twin(observations, actions)[..., 0] for twin in twins)
        is_likely = logits >= logits.amax(1, keepdim=True) + math.log(LEAST_ODDS)
        action = pick(actions, torch.where(is_likely, q, -math.inf).argmax(1))
        if noise is None:
            return action
        return (action + (self.policy_noise * noise).clamp(-0.5, 0.5)).clamp(-1, 1)

    def loss(self, batch: Batch, q: Callable[[Tensor], Tensor]) -> Tensor:
        actions, logits = self.propose(batch.observation)
        distances = (actions - batch.action[:, None]).square().sum(-1)
        distance, nearest = distances.min(1)
        guess = nn.functional.cross_entropy(logits, nearest)
        upkeep = 0.01 * distances.mean()  # Without it, a head that is never nearest never learns.
        cloning = distance.mean() + 0.1 * guess + upkeep
        return self.alpha * cloning - q(pick(actions, nearest)).mean()


def pick(actions: Tensor, head: Tensor) -> Tensor:
    return actions.gather(1, head[:, None, None].expand(-1, 1, actions.shape[2]))[:, 0]
