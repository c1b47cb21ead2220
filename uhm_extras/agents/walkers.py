"""`--walkers`: the critic also learns along the policy's own path, as the model imagines it.

That path may cross states of which the log has few. The model is a regression on each step, so it
carries over to them. The critic, left to itself, guesses there, and every backup adds that guess.
"""

from typing import Any

import torch
from torch import Tensor, nn

from uhm import Batch


class Walked(Batch):
    """A batch with the critic's rows from the walkers."""

    walker_observation: Tensor
    walker_action: Tensor
    walker_target: Tensor


class Walkers(nn.Module):
    def __init__(self, count: int, size: int):
        super().__init__()
        # Even and odd steps read their own half, so that an update that fails can be made again.
        self.places = nn.Buffer(torch.zeros(2, count, size))

    @torch.no_grad()
    def advance(self, agent: Any, batch: Walked) -> None:
        """Each makes one jump, which is also its target's. Then it goes on from where it landed."""
        half, gamma = agent.step[None] % 2, agent.settings.gamma
        here = self.places.index_select(0, half)[0]
        noise = agent.draw_noise(len(here))
        progress = (agent.step / agent.settings.total_steps).clamp(max=1)
        n, w_xi, w_nu = agent.measure.draw(noise.horizon, *agent.measure.schedule(progress))
        action = agent.ema.actor.act(here, agent.ema.critic)
        x1 = agent.generate(noise.x0, nn.functional.pad(here, (0, 1)), action, n)
        reward_ahead, q_ahead = agent.worth(batch, noise, n, x1)
        ahead = w_xi * reward_ahead + w_nu * q_ahead
        batch.walker_observation, batch.walker_action = here, action
        batch.walker_target = agent.step_reward(here, action) + gamma * ahead

        # Restarts at the discount's rate spread them as a value weighs its states.
        restarts = (x1[:, -1] > 0) | (noise.coin > gamma**n) | (agent.step == 0)
        logged = batch.observation[torch.arange(len(here), device=n.device) % len(batch.reward)]
        self.places.index_copy_(0, 1 - half, logged.where(restarts[:, None], x1[:, :-1])[None])
