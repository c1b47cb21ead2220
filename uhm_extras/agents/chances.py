"""`--flow-output chances`: the horizon model for a world with chance in it, such as a user's own.

A small flow never raises a rare flag. So a head gives the odds of an ending, and the flow models
only what goes on. The flag also says what the ending pays: FLAG the least, and 2 FLAG the most.
`seen` is the agent's ranges, of which the last two are those of rewards that go on, and of all.
"""

import torch
from torch import Tensor, nn

from uhm import FLAG, MLP, Batch, Noise, OffsetFlow, Settings, Units, augment
from uhm_extras.agents.waves import random_frequencies

SHARPNESS = 6  # An ending has a sharp edge, which unscaled logits take long to reach.


class ChanceFlow(OffsetFlow):
    def __init__(self, units: Units, settings: Settings):
        super().__init__(units, settings)
        size = settings.observation_dim
        # A goal may be a small patch, so the head sees random sines of where the action leads.
        self.frequencies = nn.Buffer(random_frequencies(size))
        self.push = nn.Parameter(torch.zeros(settings.action_dim, size))
        inputs = len(units.stride) + 2 * self.frequencies.shape[1] + settings.action_dim + 1
        self.head = MLP(inputs, 3, width=64, depth=2)
        rate = min(max(units.terminal_rate, 1e-7), 0.9)  # Start from the data's own odds.
        self.head.head.bias.data = torch.tensor([1 - rate, rate / 2, rate / 2]).log() / SHARPNESS

    def log_chances(self, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        """Of the flags 0, FLAG and 2 FLAG, (B, 3)."""
        phases = (state[..., :-1] + action @ self.push) @ self.frequencies
        logits = self.head(state, action, n[..., None].log(), phases.sin() / 2, phases.cos() / 2)
        return (SHARPNESS * logits).log_softmax(-1)

    def sample(self, x: Tensor, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        chances = self.log_chances(state, action, n).exp()
        flag = (torch.special.ndtr(x[..., -1:]) > chances.cumsum(-1)[..., :2]).sum(-1)
        return augment((state + self.stride * self.move(x, state, action, n))[..., :-1], flag)

    def move(self, x: Tensor, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        """From noise to a move in strides, by Adams-Bashforth: Euler's steps shrink the spread."""
        previous = None
        for index in range(self.steps):
            velocity = self(x, torch.full_like(x[..., :1], index / self.steps), state, action, n)
            x = x + (velocity if previous is None else 1.5 * velocity - 0.5 * previous) / self.steps
            previous = velocity
        return x

    def error(self, x1: Tensor, noise: Noise, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        """Its squares sum to the flow's loss, in rows that go on, plus the head's cross-entropy."""
        flag = x1[..., -1:] / FLAG
        truth = (1 - (flag - torch.arange(3, device=flag.device)).abs()).relu()  # a mix of two
        surprise = -(truth * self.log_chances(state, action, n)).sum(-1, keepdim=True)
        errors = [x[..., :-1] * (flag == 0) for x in self.move_errors(x1, noise, state, action, n)]
        return torch.cat([*errors, (surprise + 1e-9).sqrt()], dim=-1)

    def move_errors(
        self, x1: Tensor, noise: Noise, state: Tensor, action: Tensor, n: Tensor
    ) -> list[Tensor]:
        error = super().error(x1, noise, state, action, n)
        return [error / (1 - noise.tau).clamp(min=0.2)]  # The late steps decide the spread.

    def split_payoffs(self, batch: Batch, seen: Tensor) -> Batch:
        """Move what only an ending can pay out of r, and into the flag.

        Left to the reward net, a prize would seem to pay for hovering beside it.
        """
        going = torch.where(batch.terminal, batch.reward.clamp(*seen[:, -2]), batch.reward)
        least, most = seen[:, -1] - seen[:, -2]
        share = (batch.reward - going - least) / (most - least + 1e-9)
        batch.reward, batch.terminal = going, batch.terminal * (1 + share.clamp(0, 1))
        return batch

    def payoff(self, states: Tensor, seen: Tensor) -> Tensor:
        """What each state's flag stands for."""
        least, most = seen[:, -1] - seen[:, -2]
        return (states[:, -1] > 0) * (least + (most - least) * (states[:, -1] / FLAG - 1))

    def mean_payoff(self, state: Tensor, action: Tensor, seen: Tensor) -> Tensor:
        """Of the next step."""
        chances = self.log_chances(state, action, torch.ones_like(state[..., 0])).exp()
        return chances[..., 1:] @ (seen[:, -1] - seen[:, -2])
