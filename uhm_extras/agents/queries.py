"""Questions to an agent's critic and model, checked, and in the user's units."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from uhm import Agent, Scaler, Units, require
from uhm_extras.data import dicts


def vectors(observations: Any, units: Units) -> Any:
    """Observations as the data's reader made them, from dicts if the data had dicts."""
    if "keys" in units.layout:
        observations = dicts.joined(observations, units.layout["keys"])
    origin = units.layout.get("origin")
    if origin and np.shape(observations)[-1:] == (len(origin),):  # Another size is refused later.
        return np.subtract(observations, origin)
    return observations


def standard(array: Any, kind: str, scaler: Scaler, count: int) -> Tensor:
    rows = torch.from_numpy(np.array(array, np.float32, ndmin=2))
    shape = count, len(scaler.scale)
    require(rows.shape == shape, f"{kind} must have shape {shape}, not {np.shape(array)}")
    require(rows.isfinite().all(), f"{kind} hold NaN or infinity")
    return scaler(rows.to(scaler.scale.device))


def undo(scaler: Scaler, values: Tensor) -> Tensor:
    return scaler.centre + scaler.scale * values


def read(agent: Agent, observations: Any, actions: Any) -> tuple[Tensor, Tensor, int | slice]:
    """Rows in standard units, and the index that gives one observation one answer."""
    observations = vectors(observations, agent.units)
    count = len(np.atleast_2d(observations))
    if "chunk" in agent.units.layout and np.size(actions) % count == 0:
        actions = np.reshape(actions, (count, -1))
    observation = standard(observations, "observations", agent.observations, count)
    action = standard(actions, "actions", agent.actions, count)
    return observation, action, 0 if np.ndim(observations) == 1 else slice(None)


@torch.no_grad()
def value(agent: Agent, observations: Any, actions: Any) -> np.ndarray:
    """Q(s, a), (N,)."""
    observation, action, rows = read(agent, observations, actions)
    return undo(agent.rewards, agent.critic(observation, action).mean(0)).numpy(force=True)[rows]


@torch.no_grad()
def predict(agent: Agent, observations: Any, actions: Any, n: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each row, a sample of the observation n steps on, and whether it is terminal."""
    observation, action, rows = read(agent, observations, actions)
    k_max, steps = agent.final_k_max, np.asarray(n)
    is_valid = np.isin(steps, range(1, k_max + 1)).all() and steps.shape in ((), (len(action),))
    require(is_valid, f"n must be an integer from 1 to {k_max}, or one for each row, not {n}")
    state = nn.functional.pad(observation, (0, 1))
    horizons = torch.tensor(steps).to(state).expand(len(state))
    x1 = agent.generate(torch.randn_like(state), state, action, horizons)
    futures = undo(agent.observations, x1[:, :-1])
    futures[:, agent.observations.scale.isinf()] = torch.nan  # The model never saw hidden ones.
    states = futures.numpy(force=True)
    if "origin" in agent.units.layout:
        states = states + agent.units.layout["origin"]
    return states[rows], (x1[:, -1] > 0).numpy(force=True)[rows]


@torch.no_grad()
def predict_reward(agent: Agent, observations: Any, actions: Any) -> np.ndarray:
    """The mean reward of a step, (N,), with what an ending may pay."""
    require("flow" in agent.ema, "predict_reward needs a reward net, and this --algo trains none")
    observation, action, rows = read(agent, observations, actions)
    reward = agent.reward(observation, action)[:, 0]
    if agent.has_payoffs:
        reward = reward.clamp(*agent.seen[:, -2])
        reward += agent.flow.mean_payoff(nn.functional.pad(observation, (0, 1)), action, agent.seen)
    return undo(agent.rewards, reward).numpy(force=True)[rows]
