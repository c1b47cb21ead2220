"""The paper's four baselines. Each is the same agent, with another future to back up from."""

import math
from typing import Any, cast

import torch
from torch import Tensor, nn

from uhm import Batch, Measure, Noise, Row, Units, augment, require
from uhm_extras.agents.extended import Extended


class OneStep(Measure):
    def draw(self, uniform: Tensor, lam: Tensor, k_max: Tensor) -> tuple:
        one = torch.ones_like(uniform)
        return one, torch.zeros_like(uniform), one


class Geometric(Measure):
    """TD(λ)'s own measure, with no cap."""

    def draw(self, uniform: Tensor, lam: Tensor, k_max: Tensor) -> tuple:
        return super().draw(uniform, lam, torch.full_like(k_max, math.inf))


class Trajectory(Batch):
    """A batch with what lies ahead of each row."""

    later_states: Tensor  # (B, K, S)
    later_rewards: Tensor  # (B, K)
    steps_left: Tensor  # (B,) to a terminal state or the trajectory's end, from 1 to K


class Nothing(nn.Module):
    """In the place of a flow or a reward net. It has no weights, and gives 0."""

    def __init__(self, settings: Any):
        super().__init__()

    def forward(self, observation: Tensor, *_: Any) -> Tensor:
        return torch.zeros_like(observation[:, :1])

    error = forward


class TD(Extended):
    """One-step TD: the future is s'. It has no flow and no reward net."""

    algo = "td"
    has_model = False
    futures_are_logged = True

    def choose_parts(self, settings: Any, units: Units, given: Row) -> Row:
        problem = "--algo td always looks one step ahead: it takes no measure"
        require("measure" not in given, problem)
        return super().choose_parts(settings, units, given) | NO_MODEL | {"measure": OneStep}

    def future(self, batch: Batch, noise: Noise, n: Tensor) -> Tensor:
        return augment(batch.next_observation, batch.terminal)


class DTD(Extended):
    """The future is the data's own state n rows on. It has no flow and no reward net."""

    algo = "dtd"
    has_model = False
    futures_are_logged = True

    def choose_parts(self, settings: Any, units: Units, given: Row) -> Row:
        return super().choose_parts(settings, units, given) | NO_MODEL

    def standardise(self, batch: Batch) -> Batch:
        require(hasattr(batch, "source"), "--algo dtd needs trajectories: use Dataset.sample")
        dataset, rows = vars(batch)["source"]
        visited = [rows]
        for _ in range(self.final_k_max):
            visited.append(dataset.successors[visited[-1]])
        path = torch.stack(visited, dim=1)
        states = dataset.states[path[:, 1:]]
        observations = self.observations(states[..., :-1])

        batch = cast(Trajectory, super().standardise(batch))
        batch.later_states = torch.cat([observations, states[..., -1:]], dim=-1)
        batch.later_rewards = dataset.rewards[path[:, 1:]] / self.units.reward_scale
        batch.steps_left = (path[:, 1:] != path[:, :-1]).sum(1).clamp(min=1)
        return batch

    def future(self, batch: Batch, noise: Noise, n: Tensor) -> Tensor:
        return at_step(cast(Trajectory, batch).later_states, n)

    def worth(self, batch: Batch, noise: Noise, n: Tensor, x1: Tensor) -> tuple[Tensor, Tensor]:
        """A trajectory's last state pays (1 - γ) Q for ever. For any measure, that caps n there."""
        batch = cast(Trajectory, batch)
        q = super().worth(batch, noise, n, x1)[1]
        reward = at_step(batch.later_rewards, n) * (x1[:, -1] == 0)
        return torch.where(n < batch.steps_left, reward, (1 - self.settings.gamma) * q), q


def at_step(later: Tensor, n: Tensor) -> Tensor:
    return later[torch.arange(len(n), device=n.device), n.long() - 1]


class MBTD(Extended):
    """The future is n - 1 calls of a one-step model."""

    algo = "mbtd"

    def draw_noise(self, rows: int) -> Noise:
        """As UHM's, with noise for each step of the rollout."""
        steps, settings, device = self.final_k_max, self.settings, self.step.device
        horizon, coin, tau = torch.rand(3, rows, device=device)
        x0 = torch.randn(steps, rows, settings.observation_dim + 1, device=device)
        action = torch.randn(steps + 1, rows, settings.action_dim, device=device)
        return Noise(horizon, coin, tau[:, None], x0, action)

    def future(self, batch: Batch, noise: Noise, n: Tensor) -> Tensor:
        if self.final_k_max == 1:
            return augment(batch.next_observation, batch.terminal)
        state = super().future(batch, with_x0(noise, 1), n.clamp(max=2))  # the step with ã
        for k in range(2, self.final_k_max):  # Every row runs the whole loop, so shapes stay fixed.
            action = self.ema.actor.act(state[:, :-1], self.ema.critic, noise.action[k - 1])
            moves = (n > k) & (state[:, -1] == 0)
            following = self.generate(noise.x0[k], state, action, torch.ones_like(n))
            state = torch.where(moves[:, None], following, state)
        return state

    def flow_error(self, batch: Batch, noise: Noise, n: Tensor, x1: Tensor) -> Tensor:
        next_state = augment(batch.next_observation, batch.terminal)
        return super().flow_error(batch, with_x0(noise, 0), torch.ones_like(n), next_state)


def with_x0(noise: Noise, step: int) -> Noise:
    return Noise(noise.horizon, noise.coin, noise.tau, noise.x0[step], noise.action)


class GHM(Extended):
    """One model of the whole geometric mixture. It is never told n, so nothing can be capped."""

    algo = "ghm"

    def choose_parts(self, settings: Any, units: Units, given: Row) -> Row:
        problem = "--algo ghm models the geometric measure, and no other"
        require("measure" not in given, problem)
        return super().choose_parts(settings, units, given) | {"measure": Geometric}

    def future(self, batch: Batch, noise: Noise, n: Tensor) -> Tensor:
        return super().future(batch, noise, n.clamp(max=2))  # The flow then gets an n of 1.

    def flow_error(self, batch: Batch, noise: Noise, n: Tensor, x1: Tensor) -> Tensor:
        return super().flow_error(batch, noise, torch.ones_like(n), x1)


NO_MODEL = {"flow": Nothing, "reward": Nothing}
BASELINES = {kind.algo: kind for kind in (TD, DTD, MBTD, GHM)}
