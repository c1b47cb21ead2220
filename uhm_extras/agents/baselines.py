"""The paper's four baselines. Each is the same agent, with another future to back up from."""

import math
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from uhm import Batch, InputError, Measure, Noise, Settings, Units, augment, require
from uhm_extras.agents.extended import Extended


class OneStep(Measure):
    def draw(self, uniform: Tensor, lam: Tensor, k_max: Tensor) -> tuple[Tensor, ...]:
        one = torch.ones_like(uniform)
        return one, torch.zeros_like(uniform), one


class Geometric(Measure):
    """TD(λ)'s own measure, with no cap."""

    def draw(self, uniform: Tensor, lam: Tensor, k_max: Tensor) -> tuple[Tensor, ...]:
        return super().draw(uniform, lam, torch.full_like(k_max, math.inf))


class Trajectory(Batch):
    """A batch with what lies ahead of each row."""

    later_states: Tensor  # (B, K, S)
    later_rewards: Tensor  # (B, K)
    steps_left: Tensor  # (B,) to a terminal state or the trajectory's end, from 1 to K


class NoReward(nn.Module):
    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return torch.zeros_like(observation[:, :1])


class Baseline(Extended):
    def predict(self, observations: Any, actions: Any, n: Any) -> NoReturn:
        raise InputError(f"predict needs a horizon model, and --algo {self.args.algo} trains none")


class ModelFree(Baseline):
    """An agent with no flow and no reward net."""

    futures_are_logged = True

    def build(self, actor: type) -> None:  # type: ignore[override]
        super().build(actor)
        del self.flow
        self.add_module("reward", NoReward())
        self.has_payoffs = False  # The data's own rewards are exact.

    def flow_error(self, batch: Batch, noise: Noise, x1: Tensor, n: Tensor) -> Tensor:
        return torch.zeros_like(noise.tau)

    def losses(self, batch: Batch, noise: Noise, progress: Tensor) -> tuple[Tensor, dict]:
        loss, metrics = super().losses(batch, noise, progress)
        del metrics["model_loss"], metrics["reward_loss"]  # constants, which train nothing
        return loss, metrics


class TD(ModelFree):
    """One-step TD: the future is s'."""

    def __init__(self, args: Settings, units: Units, **parts: type):
        require(
            "measure" not in parts, "--algo td always looks one step ahead: it takes no measure"
        )
        super().__init__(args, units, **parts)
        self.measure = OneStep(self.settings)

    def future(self, batch: Batch, noise: Noise, n: Tensor) -> Tensor:
        return augment(batch.next_observation, batch.terminal)


class DTD(ModelFree):
    """The future is the data's own state n rows on."""

    def standardise(self, batch: Batch) -> Batch:
        if batch.source is None:
            raise InputError("--algo dtd needs trajectories: use Dataset.sample")
        dataset, rows = batch.source
        visited = [rows]
        for _ in range(self.final_k_max):
            visited.append(dataset.successors[visited[-1]])
        path = torch.stack(visited, dim=1)
        states = dataset.states[path[:, 1:]]
        observations = self.observations(states[..., :-1])

        batch = cast(Trajectory, super().standardise(batch))
        batch.later_states = torch.cat([observations, states[..., -1:]], dim=-1)
        batch.later_rewards = self.rewards(dataset.rewards[path[:, 1:]])
        batch.steps_left = (path[:, 1:] != path[:, :-1]).sum(1).clamp(min=1)
        return batch

    def horizon(self, batch: Batch, noise: Noise, lam: Tensor, k_max: Tensor) -> tuple[Tensor, ...]:
        batch = cast(Trajectory, batch)
        if type(self.measure).draw is Measure.draw:  # Winsorizing at the last row leaves no bias.
            return self.measure.draw(noise.horizon, lam, torch.minimum(k_max, batch.steps_left))
        # Any other measure could reach past a timeout. There, one step is always a valid backup.
        is_cut = (batch.steps_left < k_max) & (batch.later_states[:, -1, -1] == 0)
        short = OneStep(self.settings).draw(noise.horizon, lam, k_max)
        long = self.measure.draw(noise.horizon, lam, k_max)
        return tuple(torch.where(is_cut, *pair) for pair in zip(short, long, strict=True))

    def future(self, batch: Batch, noise: Noise, n: Tensor) -> Tensor:
        return at_step(cast(Trajectory, batch).later_states, n)

    def worth(self, batch: Batch, noise: Noise, n: Tensor, x1: Tensor) -> tuple[Tensor, Tensor]:
        reward = at_step(cast(Trajectory, batch).later_rewards, n)
        return reward * (x1[:, -1] == 0), super().worth(batch, noise, n, x1)[1]


def at_step(later: Tensor, n: Tensor) -> Tensor:
    return later[torch.arange(len(n), device=n.device), n.long() - 1]


class MBTD(Baseline):
    """The future is n - 1 calls of a one-step model."""

    def draw_noise(self, rows: int) -> Noise:
        """As UHM's, with noise for each step of the rollout."""
        steps, settings, device = self.final_k_max, self.settings, self.step.device
        horizon, coin, tau = torch.rand(3, rows, device=device)
        x0 = torch.randn(steps, rows, settings.observation_dim + 1, device=device)
        action = torch.randn(steps + 1, rows, settings.action_dim, device=device)
        return Noise(horizon, coin, tau[:, None], x0, action)

    def future(self, batch: Batch, noise: Noise, n: Tensor) -> Tensor:
        state = augment(batch.next_observation, batch.terminal)
        for k in range(1, self.final_k_max):  # Every row runs the whole loop, so shapes stay fixed.
            if k == 1:
                action = self.mix(batch, noise)
            else:
                action = self.policy(state[:, :-1], noise.action[k - 1])
            moves = (n > k) & (state[:, -1] == 0)
            following = self.generate(noise.x0[k], state, action, torch.ones_like(n))
            state = torch.where(moves[:, None], following, state)
        return state

    def flow_error(self, batch: Batch, noise: Noise, x1: Tensor, n: Tensor) -> Tensor:
        next_state = augment(batch.next_observation, batch.terminal)
        first = Noise(noise.horizon, noise.coin, noise.tau, noise.x0[0], noise.action)
        return super().flow_error(batch, first, next_state, torch.ones_like(n))


class GHM(Baseline):
    """One model of the whole geometric mixture. It is never told n, so nothing can be capped."""

    def __init__(self, args: Settings, units: Units, **parts: type):
        require("measure" not in parts, "--algo ghm models the geometric measure, and no other")
        super().__init__(args, units, **parts)
        self.measure = Geometric(self.settings)

    def generate(self, x0: Tensor, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        return super().generate(x0, state, action, torch.ones_like(n))

    def flow_error(self, batch: Batch, noise: Noise, x1: Tensor, n: Tensor) -> Tensor:
        return super().flow_error(batch, noise, x1, torch.ones_like(n))


BASELINES: dict[str, type[Baseline]] = {"td": TD, "dtd": DTD, "mbtd": MBTD, "ghm": GHM}
