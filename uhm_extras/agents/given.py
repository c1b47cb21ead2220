"""`--policy` and `policy=`: a fixed policy in the actor's place, so that Q is that policy's."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from uhm import Agent, Batch, Hyperparameters, InputError, Units, require, with_noise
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
        action = self.choose(observation)
        return action if noise is None else action.clamp(-1, 1)  # Targets keep to the log's range.

    def loss(self, batch: Batch, q: Any) -> Tensor:
        return batch.reward.new_zeros(())


def as_deployed(policy: Policy, observations: Any) -> Any:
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


def checked(policy: Policy, units: Units) -> Callable[[Tensor], Tensor]:
    """The policy from float32 rows to float32 rows, on the CPU. It gets tensors, or else arrays."""
    require(callable(policy), f"the policy must be a function, not {type(policy).__name__}")
    require(not layout_of(units).origin, "float32 cannot hold these observations for a policy")
    owner = getattr(policy, "__self__", policy)
    weight = next(owner.parameters(), None) if isinstance(owner, nn.Module) else None
    size = len(units.action_centre)

    def as_tensor(rows: Tensor) -> Tensor:
        return rows.clone() if weight is None else rows.to(weight, copy=True)

    def act(convert: Callable, rows: Tensor) -> Tensor:
        answer = as_deployed(policy, convert(rows))
        answer = answer[0] if isinstance(answer, tuple) else answer  # as Stable-Baselines3 gives it
        actions = torch.as_tensor(answer).to(rows)
        actions = actions[:, None] if actions.ndim == size == 1 else actions
        problem = f"for {len(rows)} observations it must give actions of shape {len(rows), size}"
        require(actions.shape == (len(rows), size), f"{problem}, not {tuple(actions.shape)}")
        require(actions.isfinite().all(), "its actions hold NaN or infinity")
        return actions

    # With this many rows, no other axis can pass for theirs.
    probe = units.observation_centre.repeat(len(units.observation_centre) + size, 1)
    errors = []
    for convert in as_tensor, lambda rows: rows.numpy().copy():
        try:
            act(convert, probe)
            return partial(act, convert)
        except Exception as error:  # It is anyone's code.
            errors.append(error)
    cause = errors[0] if isinstance(errors[0], InputError) else f"it raised {errors[0]!r:.200}"
    raise InputError(f"the policy cannot be used: {cause}") from errors[0]


def follow(agent: Any, policy: Callable[[Tensor], Tensor]) -> None:
    """A `checked` policy stays outside the agent's modules, so nothing trains or saves it."""
    require(isinstance(agent.actor, Given), "this agent has its own actor, and takes no policy")
    observations, actions, device = agent.observations, agent.actions, agent.step.device

    def choose(observation: Tensor) -> Tensor:
        chosen = policy(observations.undo(observation.to(device)).cpu())
        return actions(chosen.to(device)).to(observation.device)

    agent.actor.choose = agent.ema.actor.choose = choose


def policy_of(agent: Agent) -> Callable[[Tensor], Tensor]:
    """An agent's actor, in its data's units."""

    def act(rows: Tensor) -> Tensor:
        observation = agent.observations(rows.to(agent.step.device))
        action = agent.actor.act(observation, agent.critic)
        return agent.actions.undo(with_noise(action, agent.settings.action_noise)).cpu()

    return act


def agents_policy(other: Agent, units: Units) -> Policy:
    size, theirs = len(units.observation_centre), other.settings.observation_dim
    require(
        size == theirs, f"the agent takes observations of size {theirs}, and the data has {size}"
    )
    layouts = layout_of(other.units), layout_of(units)
    require(layouts[0] == layouts[1], f"the agent has {layouts[0]}, and the data {layouts[1]}")
    return policy_of(other)


def action_output(outputs: list[Any], size: int, path: Path) -> str:
    """Beside its actions, a file may give a value, log-probabilities or a hidden state."""
    fitting = [output.name for output in outputs if output.shape[-1:] == [size]]
    names = [output.name for output in outputs]
    for choice in (
        names,
        [name for name in names if name.strip("/").lower() in ("action", "actions")],
        fitting if size > 1 else [],
    ):
        if len(choice) == 1:
            return choice[0]
    raise InputError(
        f"{path} has the outputs {', '.join(names):.200}: name the right one 'actions'"
    )


def exported_policy(path: Path, units: Units) -> Policy:
    runtime = optional("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = runtime.InferenceSession(path, options)
    except Exception as error:  # Its errors have no common class.
        raise InputError(f"{path} is not an ONNX policy: {error!s:.200}") from error
    shapes = {entry.name: entry.shape[1:] for entry in session.get_inputs()}
    wanted = layout_of(units).keys or {next(iter(shapes)): [len(units.observation_centre)]}
    require(shapes == wanted, f"{path} takes {shapes}, and the data has {wanted}")
    edges = np.cumsum([np.prod(shape) for shape in wanted.values()])[:-1]

    output = action_output(session.get_outputs(), len(units.action_centre), path)
    fixed = session.get_inputs()[0].shape[0]  # torch exports a fixed batch size by default.
    kind = np.float64 if "double" in session.get_inputs()[0].type else np.float32

    def run(rows: np.ndarray) -> np.ndarray:
        parts = zip(wanted, np.split(rows.astype(kind), edges, axis=1), strict=True)
        return session.run([output], {key: x.reshape(-1, *shapes[key]) for key, x in parts})[0]

    def policy(raw: Tensor) -> np.ndarray:
        rows = raw.numpy(force=True)
        size = fixed if isinstance(fixed, int) and fixed > 0 else len(rows)
        batches = np.resize(rows, (-(-len(rows) // size), size, rows.shape[1]))
        return np.concatenate([run(batch) for batch in batches])[: len(rows)]

    return policy
