"""`--policy` and `policy=`: a fixed policy in the actor's place, so that Q is that policy's."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from uhm import Agent, Batch, Hyperparameters, InputError, Units, require
from uhm_extras.data.units import layout_of
from uhm_extras.optional import optional

Policy = Callable[[Tensor], Any]  # raw float32 observations (N, O) to raw actions (N, A)


class Given(nn.Module):
    """An actor with no weights. `follow` tells it what to do."""

    def __init__(self, settings: Hyperparameters):
        super().__init__()
        self.alpha = 0.0
        self.choose: Callable[[Tensor], Tensor] | None = None

    def act(self, observation: Tensor, critic: Any, noise: Tensor | None = None) -> Tensor:
        if self.choose is None:
            raise InputError("a checkpoint holds no policy to value: use uhm.load(path, policy=)")
        return self.choose(observation)

    def loss(self, batch: Batch, q: Any) -> Tensor:
        return batch.reward.new_zeros(())


def as_deployed(policy: Policy, observations: Tensor) -> Any:
    """The policy's actions, with any networks in it in evaluation mode, and left as they were.

    A function can hide its networks, so each is caught as it is called.
    """
    thread = threading.get_ident()

    def deploy(module: nn.Module, _: object) -> None:
        if threading.get_ident() == thread:
            undoing.callback(setattr, module, "training", module.training)
            module.training = False
            for name, buffer in module.named_buffers(recurse=False):
                undoing.callback(buffer.copy_, buffer.clone())
                undoing.callback(setattr, module, name, buffer)

    with torch.no_grad(), ExitStack() as undoing, register_module_forward_pre_hook(deploy):
        if isinstance(owner := getattr(policy, "__self__", None), nn.Module):
            deploy(owner, None)  # No hook sees a method such as `act`.
        return policy(observations)


def follow(agent: Any, policy: Policy) -> None:
    """The policy stays outside the agent's modules, so nothing trains, copies or saves it."""
    require(isinstance(agent.actor, Given), "this agent has its own actor, and takes no policy")
    require(callable(policy), f"the policy must be a function, not {type(policy).__name__}")
    observations, actions, device = agent.observations, agent.actions, agent.step.device

    @torch.no_grad()
    def choose(observation: Tensor) -> Tensor:
        chosen = as_deployed(policy, observations.undo(observation.to(device)))
        chosen = torch.as_tensor(chosen, dtype=torch.float32, device=device)
        shape = len(observation), len(actions.scale)
        problem = f"the policy must give actions of shape {shape}, not {tuple(chosen.shape)}"
        require(chosen.shape == shape, problem)
        return actions(chosen).to(observation.device)

    is_finite = choose(torch.zeros(2, len(observations.scale))).isfinite().all()
    require(is_finite, "the policy's actions hold NaN or infinity")
    agent.actor.choose = agent.ema.actor.choose = choose


def agents_policy(other: Agent, path: Path, units: Units) -> Policy:
    size, theirs = len(units.observation_centre), other.settings.observation_dim
    require(size == theirs, f"{path} takes observations of size {theirs}, and the data has {size}")
    layouts = layout_of(other.units), layout_of(units)
    require(layouts[0] == layouts[1], f"{path} has {layouts[0]}, and the data {layouts[1]}")
    return lambda raw: other.actions.undo(other.actor.act(other.observations(raw), other.critic))


def exported_policy(path: Path, units: Units) -> Policy:
    runtime = optional("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = runtime.InferenceSession(path, options)
    except Exception as error:  # Its errors have no common class.
        raise InputError(f"{path} is not an ONNX policy: {error}") from error
    shapes = {entry.name: entry.shape[1:] for entry in session.get_inputs()}
    wanted = layout_of(units).keys or {next(iter(shapes)): [len(units.observation_centre)]}
    require(shapes == wanted, f"{path} takes {shapes}, and the data has {wanted}")
    edges = np.cumsum([np.prod(shape) for shape in wanted.values()])[:-1]

    fixed = session.get_inputs()[0].shape[0]  # torch exports a fixed batch size by default.
    kind = np.float64 if "double" in session.get_inputs()[0].type else np.float32

    def run(rows: np.ndarray) -> np.ndarray:
        parts = zip(wanted, np.split(rows.astype(kind), edges, axis=1), strict=True)
        if True:
            return session.run(None, {key: x.reshape(-1, *shapes[key]) for key, x in parts})[0]

    def policy(raw: Tensor) -> np.ndarray:
        rows = raw.numpy(force=True)
        size = fixed if isinstance(fixed, int) and fixed > 0 else len(rows)
        batches = np.resize(rows, (-(-len(rows) // size), size, rows.shape[1]))
        return np.concatenate([run(batch) for batch in batches])[: len(rows)]

    return policy
