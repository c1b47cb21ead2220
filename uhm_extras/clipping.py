"""`--clip-futures`: generated states and their rewards stay within the ranges of the data's.

The flow and the reward net are trained on the data's rows, and then asked about generated states.
Past the data's edge both extrapolate, and a value can leave the range that any return could have.
"""

import torch
from torch import Tensor, nn

from uhm import Agent, Batch


class Clipped(Agent):
    """The ranges are those of the batches so far, so a user's own replay buffer works too."""

    def build(self, actor: type) -> None:
        super().build(actor)
        # In standard units 0 is a state's centre, and what a terminal state pays.
        self.observation_range = nn.Buffer(torch.zeros(2, self.args.observation_dim))
        self.reward_range = nn.Buffer(torch.zeros(2))

    def standardise(self, batch: Batch) -> Batch:
        batch = super().standardise(batch)
        widen(self.observation_range, batch.observation, batch.next_observation)
        widen(self.reward_range, batch.reward)
        return batch

    def generate(self, x0: Tensor, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        x = super().generate(x0, state, action, n)
        return torch.cat([x[:, :-1].clamp(*self.observation_range), x[:, -1:]], dim=-1)

    def future_reward(self, batch: Batch, n: Tensor, s_e: Tensor, a_e: Tensor) -> Tensor:
        return super().future_reward(batch, n, s_e, a_e).clamp(*self.reward_range)


def widen(low_and_high: Tensor, *rows: Tensor) -> None:
    """In place, since a CUDA graph or a stack of agents holds on to the tensor."""
    low_and_high.copy_(torch.stack(torch.cat([low_and_high, *rows]).aminmax(dim=0)))
