"""Universal Horizon Models (UHM) for offline reinforcement learning, in one file.

    python uhm.py --env-id puzzle-3x3-play

Chung, Lee and Oh, "Offline Reinforcement Learning with Universal Horizon Models", ICML 2026,
arXiv 2605.15603. The paper runs from "method begins" to "method ends", to paste anywhere, and the
rest is our trainer. A flow m(x | s, a, n) jumps to where the policy will be n steps after (s, a),
and the critic backs up from there. One update, on rows (s, a, r, s', a'):

    1. n = min(Geom(1 - λγ), k_max), x0 ~ N(0, I)          λ rises from 0 to λ_f during training
    2. ã = a' with probability β, else π(s')               π is the EMA of the actor μ, plus noise
    3. x1 = s' if n = 1, else flow_ema(x0 | s', ã, n - 1)  a terminal s' is its own future
    4. model   ‖v((1 - τ) x0 + τ x1, τ | s, a, n) - (x1 - x0)‖²
    5. critic  (Q(s, a) - G)², with G = r + γ (w_ξ R + w_ν Q_ema)(x1, π(x1))
    6. reward  (R(s, a) - r)²
    7. actor   α ‖μ(s) - a‖² - Q(s, μ(s))
    8. one Adam step on the sum, then the EMA
"""

import contextlib
import io
import json
import os
import re
import signal
import sys
import tempfile
import time
import urllib.request
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import field, fields
from hashlib import sha256
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, get_args, get_origin

import filelock
import numpy as np
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

# ===== method begins
# Sizes: B batch, O observation, S = O + 1 state (an observation and a terminal flag), A action.
import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor, nn

Metrics = dict[str, Tensor]
Losses = Callable[["Batch", "Noise", Tensor], tuple[Tensor, Metrics]]
FLAG = 4.0  # A terminal state's last entry. Terminals are rare: 1 would drown in the flow's noise.
FOLLOWED = "critic", "actor", "flow"  # the networks that have an EMA


@dataclass
class Hyperparameters:
    observation_dim: int
    action_dim: int
    total_steps: int = 1_000_000  # the run's length in updates, over which lambda rises
    gamma: float = 0.99  # the discount
    lambda_final: float = 0.8  # the trace parameter at the end of its rise; below 1
    schedule_fraction: float = 1.0  # the share of training in which lambda rises; 0 is no schedule
    tail_mass: float = 0.2  # q, the mass of the longest horizons, which moves to k_max
    beta: float = 0.3  # the chance that the model bootstraps with the data's next action
    terminal_flag: bool = True  # whether a generated state can be terminal
    alpha: float = 1.0  # the weight of cloning. Q is not normalised: use ReBRAC's times mean |Q|.
    policy_noise: float = 0.2  # the noise on the policy's actions in targets
    ema_rate: float = 0.005  # the step of the EMA networks towards the online ones
    flow_steps: int = 5  # Euler steps from noise to a state
    learning_rate: float = 3e-4  # Adam's step size
    width: int = 512  # units in a hidden layer
    reward_width: int = 512  # the same, for the reward net
    depth: int = 4  # hidden layers in each network
    critics: int = 2  # how many there are; their mean is Q
    activation: Literal["gelu", "relu", "sine"] = "gelu"  # sine: ReLU, after one sine layer
    device: str = "cpu"  # cpu, cuda or cuda:N


class Batch:
    """Rows (s, a, r, s', a') from any arrays. UHM needs s of about unit size, and a in [-1, 1]."""

    def __init__(
        self,
        observations: object,
        actions: object,
        rewards: object,
        next_observations: object,
        terminals: object,  # is s' terminal? A timeout is not, nor are OGBench's `terminals`.
        next_actions: object = None,  # NaN in a row that has none; then ã is the policy's
        device: str | None = None,
    ):
        def rows(array: object) -> Tensor:
            tensor = torch.as_tensor(array, dtype=torch.float32, device=device)
            return tensor.reshape(len(tensor), -1)

        self.observation = rows(observations)
        self.action = rows(actions)
        self.reward = rows(rewards).flatten()
        self.next_observation = rows(next_observations)
        self.terminal = rows(terminals).flatten() != 0
        self.next_action = self.action * math.nan if next_actions is None else rows(next_actions)
        self.has_next_action = self.next_action.isfinite().all(1)
        self.absorbed = torch.zeros_like(self.terminal)  # is s terminal already?
        self.source: tuple | None = None  # the data and the rows, for a future that reads on


class Noise(NamedTuple):
    horizon: Tensor  # (B,) uniform
    coin: Tensor  # (B,) uniform
    tau: Tensor  # (B, 1) uniform
    x0: Tensor  # (B, S) normal
    action: Tensor  # (2, B, A) normal: for ã, and for the action at x1


def augment(observation: Tensor, terminal: Tensor) -> Tensor:
    return torch.cat([observation, FLAG * terminal[:, None]], dim=-1)


def scheduled_lambda(progress: Tensor, lambda_final: float) -> Tensor:
    """λ at a progress in [0, 1], such that the effective horizon 1 / (1 - λ) grows linearly."""
    return progress * lambda_final / (1 - (1 - progress) * lambda_final)


def max_horizon(lam: Tensor, gamma: float, tail_mass: float) -> Tensor:
    """k_max, the least k ≥ 1 with (λγ)^k ≤ q."""
    steps = math.log(tail_mass) / torch.log(lam * gamma)  # 0 at λ = 0, where the logarithm is -∞
    return torch.ceil(steps * (1 - 1e-6)).clamp(min=1)  # Rounding must not lift an exact power.


def sample_horizon(uniform: Tensor, lam: Tensor, gamma: float, k_max: Tensor) -> Tensor:
    """n = min(Geom(1 - λγ), k_max), by the inverse CDF: torch's samplers wait for the host."""
    return torch.minimum(1 + torch.floor(torch.log1p(-uniform) / torch.log(lam * gamma)), k_max)


def horizon_weights(n: Tensor, lam: Tensor, gamma: float, k_max: Tensor) -> tuple[Tensor, Tensor]:
    """w_ξ = ξ(n) / p_H(n) and w_ν = ν(n) / p_H(n), with which one n stands for the whole sum."""
    w_xi = torch.where(n < k_max, lam / (1 - lam * gamma), 0.0)
    w_nu = torch.where(n < k_max, (1 - lam) / (1 - lam * gamma), 1.0)
    return w_xi, w_nu


@dataclass
class Measure:
    """The ν of Q(s, a) ← r + γ Σ_k [ξ(k) R + ν(k) Q](s_k, a_k), and the p_H that draws n.

    For any ν, ξ(k) = γ^(k-1) - Σ_{j≤k} γ^(k-j) ν(j). This one is TD(λ)'s, winsorized: (ξ, ν, p_H)
    is (λγ)^(k-1) times (λ, 1 - λ, 1 - λγ) below k_max, and (0, 1, 1) at k_max.
    """

    settings: Hyperparameters

    def schedule(self, progress: Tensor) -> tuple[Tensor, Tensor]:
        """λ and k_max, which never falls, at a progress of training in [0, 1]."""
        schedule_progress = torch.ones_like(progress)
        if self.settings.schedule_fraction:
            schedule_progress = (progress / self.settings.schedule_fraction).clamp(max=1)
        lam = scheduled_lambda(schedule_progress, self.settings.lambda_final)
        return lam, max_horizon(lam, self.settings.gamma, self.settings.tail_mass)

    def draw(self, uniform: Tensor, lam: Tensor, k_max: Tensor) -> tuple[Tensor, ...]:
        """n (as floats), w_ξ and w_ν, each (B,)."""
        n = sample_horizon(uniform, lam, self.settings.gamma, k_max)
        return n, *horizon_weights(n, lam, self.settings.gamma, k_max)


class MLP(nn.Module):
    """Under autocast the first layer and the head stay in fp32: bf16 rounds -150.4 to -150."""

    def __init__(
        self, inputs: int, outputs: int, width: int, depth: int, norm: bool = False, f: str = "gelu"
    ):
        super().__init__()
        self.activation: nn.Module = nn.GELU() if f == "gelu" else nn.ReLU()
        self.has_sine = f == "sine" and norm  # On normalised units, it tells like states apart.
        normalise = nn.LayerNorm if norm else nn.Identity
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(size, width), normalise(width))
            for size in [inputs] + [width] * (depth - 1)
        )
        self.head = nn.Linear(width, outputs)
        self.head.weight.data *= 0.1  # Start near 0, and with an unsaturated tanh.

    def forward(self, *inputs: Tensor) -> Tensor:
        first, *hidden = self.layers
        device = "cuda" if inputs[0].is_cuda else "cpu"
        with torch.autocast(device, enabled=False):
            x = first(torch.cat(inputs, dim=-1))
        x = torch.sin(2 * x) if self.has_sine else self.activation(x)
        for layer in hidden:
            x = self.activation(layer(x))
        with torch.autocast(device, enabled=False):
            return self.head(x.float())


class Flow(nn.Module):
    """The horizon model: a velocity field v that carries noise at τ = 0 to a state at τ = 1."""

    def __init__(self, settings: Hyperparameters):
        super().__init__()
        size = settings.observation_dim + 1
        inputs = 2 * size + settings.action_dim + 2
        self.net = MLP(inputs, size, settings.width, settings.depth, f=settings.activation)
        self.steps = settings.flow_steps

    def forward(self, x: Tensor, tau: Tensor, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        return self.net(x, tau, state, action, n[:, None].log())

    def sample(self, x: Tensor, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        """Euler steps from the noise x to a sample of m(· | s, a, n)."""
        for index in range(self.steps):
            tau = torch.full_like(n[:, None], index / self.steps)
            x = x + self(x, tau, state, action, n) / self.steps
        return x

    def error(self, x1: Tensor, noise: Noise, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        x = (1 - noise.tau) * noise.x0 + noise.tau * x1
        return self(x, noise.tau, state, action, n) - (x1 - noise.x0)


class Critic(nn.Module):
    def __init__(self, settings: Hyperparameters):
        super().__init__()
        sizes = settings.observation_dim + settings.action_dim, 1, settings.width, settings.depth
        twins = [MLP(*sizes, norm=True, f=settings.activation) for _ in range(settings.critics)]
        self.twins = nn.ModuleList(twins)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return torch.stack([twin(observation, action)[:, 0] for twin in self.twins])  # (critics, B)


class Actor(MLP):
    """TD3+BC's. Call `act`, which adds the tanh. Its `critic` is for actors that rank actions."""

    def __init__(self, settings: Hyperparameters, outputs: int | None = None):
        sizes = settings.observation_dim, outputs or settings.action_dim, settings.width
        super().__init__(*sizes, settings.depth, settings.activation == "sine", settings.activation)
        self.alpha = settings.alpha
        self.policy_noise = settings.policy_noise

    def act(self, observation: Tensor, critic: nn.Module, noise: Tensor | None = None) -> Tensor:
        """μ(s); or, given normal noise, the smoothed action for a target."""
        action = self(observation).tanh()
        if noise is None:
            return action
        return (action + (self.policy_noise * noise).clamp(-0.5, 0.5)).clamp(-1, 1)

    def loss(self, batch: Batch, q: Callable[[Tensor], Tensor]) -> Tensor:
        action = self(batch.observation).tanh()
        return -q(action).mean() + self.alpha * (action - batch.action).square().sum(-1).mean()


class UHM(nn.Module):
    """Learn by `update(Batch(...))`, and act by `actor.act(observations, critic)`."""

    def __init__(self, settings: Hyperparameters, actor: type = Actor, measure: type = Measure):
        super().__init__()
        self.settings = settings
        self.measure = measure(settings)
        self.build(actor)
        self.built = dict(self.named_children())
        online = {name: self.built[name] for name in self.built if name in FOLLOWED}
        self.ema = nn.ModuleDict(copy.deepcopy(online)).requires_grad_(False)
        self.step = nn.Buffer(torch.tensor(0))  # a tensor, so that a CUDA graph can advance it
        self.to(settings.device)
        self.ema_weights = tuple(self.ema.parameters())
        self.online_weights = tuple(nn.ModuleDict(online).parameters())
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        rate = torch.tensor(settings.learning_rate, device=settings.device)
        self.optimizer = torch.optim.Adam(trained, rate, fused=True, capturable=self.step.is_cuda)

    def build(self, actor: type, critic: Callable = Critic, flow: Callable = Flow) -> None:
        settings, inputs = self.settings, self.settings.observation_dim + self.settings.action_dim
        self.critic = critic(settings)
        self.actor = actor(settings)
        self.reward = MLP(inputs, 1, settings.reward_width, settings.depth, f=settings.activation)
        self.flow = flow(settings)

    def losses(self, batch: Batch, noise: Noise, progress: Tensor) -> tuple[Tensor, Metrics]:
        """Steps 1 to 7: the summed loss and its metrics, as a pure function."""
        with torch.no_grad():
            # 1. Draw how far to look.
            lam, k_max = self.measure.schedule(progress)
            n, w_xi, w_nu = self.horizon(batch, noise, lam, k_max)
            # 2, 3. n steps from s is n - 1 steps from s', which is one jump of the EMA flow.
            x1 = self.future(batch, noise, n)
            reward_ahead, q_ahead = self.worth(batch, noise, n, x1)
            target = batch.reward + self.settings.gamma * (w_xi * reward_ahead + w_nu * q_ahead)

        # 4. Flow matching from the same x0 that produced x1, which keeps the paths straight.
        model_loss = self.flow_error(batch, noise, x1, n).square().sum(-1).mean()
        # 5. The critics regress on that target, G.
        q = self.critic(batch.observation, batch.action)  # (critics, B)
        critic_loss = (q - target).square().mean()
        # 6. The reward net learns the data's rewards, to supply them at generated states.
        reward = self.reward(batch.observation, batch.action)[:, 0]
        reward_loss = (reward - batch.reward).square().mean()
        # 7. The actor climbs Q, and stays near the data.
        actor_loss = self.actor.loss(batch, lambda action: self.frozen_q(batch, action))

        metrics = {"critic_loss": critic_loss, "actor_loss": actor_loss}
        metrics |= {"model_loss": model_loss, "reward_loss": reward_loss}
        metrics |= {"q_mean": q.mean(), "q_min": q.min(), "q_max": q.max()}
        metrics |= {"lambda": lam, "k_max": k_max, "terminal_rate": x1[:, -1].sign().mean()}
        total = model_loss + critic_loss + reward_loss + actor_loss
        return total, {name: value.detach() for name, value in metrics.items()}

    def horizon(self, batch: Batch, noise: Noise, lam: Tensor, k_max: Tensor) -> tuple[Tensor, ...]:
        return self.measure.draw(noise.horizon, lam, k_max)  # Another future may use the batch.

    def future(self, batch: Batch, noise: Noise, n: Tensor) -> Tensor:
        next_state = augment(batch.next_observation, batch.terminal)
        jump = self.generate(noise.x0, next_state, self.mix(batch, noise), (n - 1).clamp(min=1))
        return torch.where(((n == 1) | (batch.terminal > 0))[:, None], next_state, jump)

    def mix(self, batch: Batch, noise: Noise) -> Tensor:
        use_data = (noise.coin < self.settings.beta) & batch.has_next_action
        policy_action = self.policy(batch.next_observation, noise.action[0])
        return torch.where(use_data[:, None], batch.next_action, policy_action)

    def policy(self, observation: Tensor, noise: Tensor) -> Tensor:
        return cast(Actor, self.ema["actor"]).act(observation, self.ema["critic"], noise)

    def generate(self, x0: Tensor, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        x = cast(Flow, self.ema["flow"]).sample(x0, state, action, n)
        return augment(x[:, :-1], (x[:, -1] / FLAG).round().relu() * self.settings.terminal_flag)

    def worth(self, batch: Batch, noise: Noise, n: Tensor, x1: Tensor) -> tuple[Tensor, Tensor]:
        """R and Q_ema at x1, for the policy's action there. A terminal x1 has neither."""
        s_e, goes_on = x1[:, :-1], x1[:, -1] == 0
        a_e = self.policy(s_e, noise.action[-1])
        return goes_on * self.reward(s_e, a_e)[:, 0], goes_on * self.ema["critic"](s_e, a_e).mean(0)

    def flow_error(self, batch: Batch, noise: Noise, x1: Tensor, n: Tensor) -> Tensor:
        state = augment(batch.observation, batch.absorbed)
        return self.flow.error(x1, noise, state, batch.action, n)

    def frozen_q(self, batch: Batch, action: Tensor) -> Tensor:
        """Q(s, a), whose gradient reaches the action but not the critic's weights."""
        weights = {name: weight.detach() for name, weight in self.critic.named_parameters()}
        return torch.func.functional_call(self.critic, weights, (batch.observation, action)).mean(0)

    def draw_noise(self, rows: int) -> Noise:
        horizon, coin, tau = torch.rand(3, rows, device=self.step.device)
        x0 = torch.randn(rows, self.settings.observation_dim + 1, device=self.step.device)
        action = torch.randn(2, rows, self.settings.action_dim, device=self.step.device)
        return Noise(horizon, coin, tau[:, None], x0, action)

    def update(self, batch: Batch, losses: Losses | None = None) -> Metrics:
        """Step 8. `losses` may be a compiled self.losses. Nothing here waits for the device."""
        if any(getattr(self, name) is not net for name, net in self.built.items()):
            raise ValueError("an assigned network would not learn: pass `actor=`, or edit `build`")
        progress = (self.step / self.settings.total_steps).clamp(max=1)
        loss, metrics = (losses or self.losses)(batch, self.draw_noise(len(batch.reward)), progress)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(self.ema_weights, self.online_weights, self.settings.ema_rate)
            self.step.add_(1)
        return metrics


# ===== method ends
# ----- Settings -----------------------------------------------------------------------------------
__version__ = "0.3.0"
FORMAT_VERSION = 2  # of checkpoints and run folders
FREE_SETTINGS = "run_dir dataset_dir precision compile log_every checkpoint_every"  # may change
Row = dict[str, Any]


@dataclass(kw_only=True)
class Job:
    """What to learn, and how to run it. --help-all adds the flags of uhm_extras."""

    env_id: str | None = None  # such as puzzle-3x3-play; with --dataset, any Gymnasium environment
    task: Literal[1, 2, 3, 4, 5, None] = None  # OGBench's task
    preset: Literal["cpu", "paper", "chunked"] = "cpu"  # With --env-id, it sets the other defaults.
    seed: int = 0  # of the weights, batches, noise and evaluation episodes
    reward: Literal["sparse", "dense", None] = None  # -1 until solved, or OGBench's own
    dataset_dir: str | Path = "~/.ogbench/data"  # where OGBench's files are kept
    dataset_episodes: int | None = None  # use only the first so many episodes
    run_dir: str | Path | None = None  # where the run is saved and continued (None: under runs/)
    precision: Literal["fp32", "bf16"] = "fp32"  # of hidden layers; bf16 where that is native
    compile: bool = True  # compile the loss, if the run is long enough to repay it
    eval_episodes: int = 50  # in each of the three evaluations that make the score; 0 skips them
    eval_every: int | None = None  # updates between evaluations (None: a tenth of the run)
    log_every: int = 1000  # updates between rows of metrics.jsonl
    checkpoint_every: int | None = None  # updates between checkpoints (None: three minutes)


@dataclass(kw_only=True)
class Method(Hyperparameters):
    observation_dim: int = field(init=False, repr=False, compare=False)  # The data decides these.
    action_dim: int = field(init=False, repr=False, compare=False)
    alpha: float = 0.03  # the weight of cloning, with Q in the unit of --alpha-unit
    batch_size: int = 256  # rows in an update. The settings below are our aids.
    flow_output: Literal["velocity", "offset", "chances"] = "velocity"  # Flow, or a subclass
    alpha_unit: Literal["return", "effect"] = "return"  # a typical return, or an action's effect
    waves: bool = False  # with up to 4 observations, actor and critic also see random sines of them
    clip_futures: bool = False  # keep generated states and their rewards in the data's range
    clip_values: bool = False  # keep their values within the returns that the rewards allow
    round_binary: bool | None = False  # round a generated two-valued observation
    goal_fraction: float = 0.0  # the share of rows drawn from just before a terminal state
    flip_fraction: float = 0.0  # the share drawn from beside a flip of a two-valued observation
    decay_fraction: float = 0.0  # the last share of training, in which the step size falls


@dataclass(kw_only=True)
class Settings(Job, Method):
    """Make them with `Args`. The defaults beside the names are the paper preset's."""


OGBENCH = r"(\w+maze|antsoccer|cube|scene|puzzle)[-\w]*-(navigate|stitch|explore|play|noisy)$"
ENVIRONMENTS: dict[str, Row] = {  # The extras know the other sets.
    "cube-single": {"task": 2, "alpha": 1.0, "reward": "dense"},
    "puzzle-3x3": {"task": 4, "alpha": 0.1, "reward": "sparse"},
}
# What the cpu preset changes. A row applies if its pattern begins the name, so "" always does.
CPU_PRESET: list[tuple[str, Row]] = [
    ("", {"total_steps": 120_000, "width": 160, "reward_width": 32, "depth": 3, "flow_steps": 8}),
    ("", {"learning_rate": 1e-3, "ema_rate": 0.05, "policy_noise": 0.05, "decay_fraction": 0.6}),
    ("", {"schedule_fraction": 0.15, "activation": "sine", "round_binary": True}),
    ("", {"flow_output": "chances", "clip_futures": True, "clip_values": True}),
    ("$", {"alpha_unit": "effect", "alpha": 0.5, "waves": True}),  # no name: your own data
    (OGBENCH, {"flow_output": "offset", "flow_steps": 2, "goal_fraction": 0.03}),
    ("puzzle-3x3", {"total_steps": 80_000, "gamma": 0.999, "alpha": 0.1, "flip_fraction": 0.4}),
]
LIMITS = {  # The first pattern that is found in a setting's name applies.
    "gamma|lambda": (0, 0.999999),  # Any closer to 1, float32 rounds them to 1.
    "tail_mass|ema_rate": (1e-30, 1),
    "beta|fraction": (0, 1),
    "steps|size|width|depth|every|dataset_episodes|chunk|heads|critics|limit": (1, 1e18),
}


class InputError(ValueError):
    """A fault in the settings, the data or a run folder, shown as one line."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def extras(request: str) -> Any:
    """The one import of uhm_extras. Only a request that this file cannot serve leads here."""
    try:
        from uhm_extras import api
    except ModuleNotFoundError as error:
        raise InputError(f"{request} needs {error.name}: pip install uhm's repository") from error
    return api


def plain(value: object) -> Any:
    """As JSON holds it, so that a checkpoint needs no pickle."""
    return json.loads(json.dumps(value, default=lambda x: getattr(x, "tolist", x.__str__)()))


def unknown(values: Row) -> str:
    return ", ".join(name for name in values if name not in Settings.__dataclass_fields__)


def Args(env_id: str | None = None, **given: Any) -> Settings:
    """The settings for an environment and a preset, with whatever is given on top."""
    given = plain({name: value for name, value in given.items() if value is not None})
    if unknown(given) or given.get("preset") == "chunked" or "-100m" in (env_id or ""):
        return extras(unknown(given) or "--preset chunked, or a -100m set,").Args(env_id, **given)
    suffix = r"(?:-singletask)?(?:-task([1-5]))?(?:-v0)?(?:\.npz)?$"
    name, task, _ = re.split(suffix, env_id or "", maxsplit=1)
    name = name if re.match(OGBENCH, name) else ""
    rows = [row for start, row in ENVIRONMENTS.items() if re.match(start, name)]
    values: Row = dict(*rows, env_id=name or env_id)
    for start, changes in CPU_PRESET:
        if given.get("preset") != "paper" and re.match(start, name):
            values |= changes
    if name and task:
        require(given.setdefault("task", int(task)) == int(task), f"--task contradicts {env_id}")
    has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16")
    if torch.cuda.is_available() and given.setdefault("device", "cuda") != "cpu":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    values["precision"] = "bf16" if has_bf16 else "fp32"
    if name and not rows:
        return extras(name).other_set(values, given)
    return resolve(Settings(**values | given))


def resolve(args: Settings) -> Settings:
    """A checked copy. An agent makes one, since settings can be edited after `Args`."""
    for setting in fields(args):
        value, kinds = getattr(args, setting.name, 0), get_args(setting.type) or (setting.type,)
        problem = f"--{setting.name.replace('_', '-')} is {value!r}, and must be"
        if get_origin(setting.type) is Literal:
            require(value in kinds, f"{problem} one of {kinds}")
        elif value is not None and kinds[0] in (int, float):
            low, high = next((LIMITS[x] for x in LIMITS if re.search(x, setting.name)), (0, 1e18))
            is_valid = isinstance(value, kinds[0] | int) and low <= value <= high
            require(is_valid, f"{problem} of type {kinds[0].__name__}, from {low} to {high}")
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    require(re.sub("cuda$", "cuda:0", args.device) in devices, f"--device must be one of {devices}")
    return copy.copy(args)


# ----- The augmented-state dataset ----------------------------------------------------------------
BIT = 3.0  # A two-valued observation is ±BIT: networks learn switches sooner when they stand out.


class Units(NamedTuple):
    """The networks work in standard units: a user's number is centre + scale × theirs."""

    observation_centre: Tensor
    observation_scale: Tensor
    stride: Tensor  # (S,) the typical size of a move, in standard units
    binary: Tensor  # (S,) which observations take just two values
    reward_scale: float  # the data's largest |r|
    reward_size: float  # a typical |r|, in standard units
    mean_reward: float  # in standard units
    terminal_rate: float  # the share of transitions that enter a terminal state
    action_centre: Tensor
    action_scale: Tensor
    layout: Row = {}  # the extras' notes: a chunk's length, the keys of a dict


def measure_units(data: "Dataset", moves: np.ndarray) -> Units:
    states, next_rows = data.states.numpy(), data.successors.numpy()[moves]
    centre, scale, stride = np.ones((3, states.shape[1]), np.float32)
    binary = np.zeros(len(stride), bool)
    for index, values in enumerate(states.T[:-1]):  # one at a time, to spare memory
        here, there = values[moves].astype(np.float64), values[next_rows]
        low, high = min(here.min(), there.min()), max(here.max(), there.max())
        binary[index] = low < high and np.isin([here, there], [low, high]).all()
        centre[index] = (low + high) / 2 if binary[index] else here.mean()
        if low < high:  # Spikes and idle sensors must not tower over the rest.
            spread = max(here.std(), (high - low) / 20, data.scale_floor)
            scale[index] = (high - low) / 2 / BIT if binary[index] else spread
        move = np.std(there - here) / scale[index]
        stride[index] = np.clip(2 * move, 0.02, max(1, move / 2))  # so that rare moves stand out
    rewards, ends = np.float64(data.rewards.numpy()[moves]), states[next_rows, -1] > 0
    reward_scale = float(np.abs(rewards).max()) or 1.0
    rewards /= reward_scale
    reward_size = max(np.abs(rewards).mean(), np.abs(rewards * ~ends).max() / 4)  # It may recur.
    of_states = map(torch.tensor, (centre[:-1], scale[:-1], stride, binary))
    of_rewards = map(float, (reward_scale, reward_size, rewards.mean(), ends.mean()))
    of_actions = torch.zeros_like(data.actions[0]), torch.ones_like(data.actions[0])  # in [-1, 1]
    return Units._make([*of_states, *of_rewards, *of_actions, {}])


class Dataset(nn.Module):
    """Rows that each point to their successor, or to themselves if terminal or at a timeout."""

    def __init__(self, source: Any, linked: bool = False, scale_floor: float = 0.0):
        super().__init__()
        arrays, own_units = (source, {}) if linked else extras("your own data").link(source)
        buffers = [nn.Buffer(torch.from_numpy(array)) for array in arrays]
        self.states, self.successors, self.actions, self.rewards, self.ends = buffers
        states, successors, actions, rewards, ends = arrays  # Rows past `ends` are only an s'.
        count, terminal = len(ends), states[:, -1] > 0
        ahead = moves = np.flatnonzero(successors[:count] != np.arange(count))
        self.scale_floor = scale_floor
        self.units = measure_units(self, moves)._replace(**own_units)
        goals = np.flatnonzero(terminal[:count])  # They stay, to teach their 0.
        self.rows: Tensor = nn.Buffer(torch.from_numpy(np.concatenate([moves, goals])))
        for _ in range(10):
            ahead = successors[ahead]
        self.goal_rows: Tensor = nn.Buffer(torch.from_numpy(moves[terminal[ahead]]))
        switches = states[:, self.units.binary.numpy()]
        flips = (switches != switches[successors]).any(1)
        flips = flips | flips[successors] | np.roll(flips, 1)
        self.flip_rows: Tensor = nn.Buffer(torch.from_numpy(moves[flips[moves]]))
        digest = sha256(f"{scale_floor:g}".encode())
        for array in (states, successors, actions[:count], rewards[:count]):
            digest.update(array.data)
        self.summary = {"origin": "arrays", "rows": count, "terminal_rows": int(terminal.sum())}
        self.summary["fingerprint"] = digest.hexdigest()[:16]

    def batch(self, rows: Tensor) -> Batch:
        next_rows = self.successors[rows]
        here, there = self.states[rows], self.states[next_rows]
        transition = here[:, :-1], self.actions[rows], self.rewards[rows], there[:, :-1]
        batch = Batch(*transition, terminals=there[:, -1], next_actions=self.actions[next_rows])
        batch.absorbed = here[:, -1] > 0
        batch.source = self, rows
        return batch

    def sample(self, agent: "Agent") -> Batch:
        size, device = (agent.args.batch_size,), self.rows.device
        rows = self.rows[torch.randint(len(self.rows), size, device=device)]
        shares = agent.args.flip_fraction, agent.args.goal_fraction  # A short run needs rare rows.
        for pool, share in zip([self.flip_rows, self.goal_rows], shares, strict=True):
            if share and len(pool):
                drawn = pool[torch.randint(len(pool), size, device=device)]
                rows = torch.where(torch.rand(size, device=device) < share, drawn, rows)
        return self.batch(rows)


def make_env(env_id: str, task: int | None = None, **options: Any) -> Any:
    """An OGBench task, or any other Gymnasium environment."""
    warnings.filterwarnings("ignore", module=r"glfw|gymnasium\.spaces")  # of no display, and casts
    import gymnasium
    import ogbench  # noqa: F401  # It registers its environments.

    if re.match(OGBENCH, env_id):
        env_id = env_id.rsplit("-", 1)[0] + (f"-singletask-task{task}-v0" if task else "-v0")
    env: Any = gymnasium.make(env_id, disable_env_checker=True, **options)
    return extras(env_id).with_old_margins(env) if re.match("ant(maze|soccer)-", env_id) else env


def download(path: Path) -> None:
    """OGBench's own downloader has no timeout, and keeps a file that was cut short."""
    from ogbench.utils import DATASET_URL

    with contextlib.suppress(urllib.error.URLError, TimeoutError):  # The caller finds no file.
        response = urllib.request.urlopen(f"{DATASET_URL}/{path.name}", timeout=20)
        content = b"".join(tqdm(iter(lambda: response.read(2**20), b""), path.name, unit="MiB"))
        require(zipfile.is_zipfile(io.BytesIO(content)), f"{path.name} came cut short or damaged")
        write_whole(path, content)


def ogbench_file(args: Settings) -> Path:
    path = Path(args.dataset_dir, f"{args.env_id}-v0.npz").expanduser()
    if not path.exists() and not any(path.parent.glob(f"{args.env_id}-regenerated-*")):
        download(path)
    return path if path.exists() else extras(f"data in place of {path}").ogbench_file(args)


def read_ogbench(path: Path, args: Settings, env: Any) -> Dataset:
    from ogbench.relabel_utils import relabel_dataset

    require(zipfile.is_zipfile(path), f"{path} is damaged, cut short or a Git LFS pointer")
    with np.load(path, allow_pickle=False) as file:
        count = np.flatnonzero(file["terminals"])[: args.dataset_episodes][-1] + 1
        arrays = {key: file[key][:count] for key in file if key not in ("qvel", "format_version")}
    relabel_dataset(args.env_id, env, arrays)
    at_goal = arrays["masks"] == 0  # Masks and rewards describe s, and `terminals` are timeouts.
    ends = arrays["terminals"] != 0
    states = np.column_stack([arrays["observations"], FLAG * at_goal]).astype(np.float32)
    successors = np.arange(count) + ~(ends | at_goal)
    rewards = arrays["rewards"].clip(-1 if args.reward == "sparse" else None, 0)
    linked = states, successors, np.float32(arrays["actions"]), np.float32(rewards), ends
    dataset = Dataset(linked, linked=True, scale_floor=0.05)
    dataset.summary["origin"] = "regenerated" if "-regenerated-" in path.name else "official"
    return dataset


# ----- The agent: the method in a user's units, with our aids -------------------------------------
def horizon_measure(k: Tensor, lam: Tensor, gamma: float, k_max: Tensor) -> tuple[Tensor, ...]:
    """The winsorized ξ(k), ν(k) and p_H(k), to look at. To train with others, pass a Measure."""
    chance = (lam * gamma) ** (k - 1) * (k <= k_max) * (1 - lam * gamma * (k < k_max))
    return *(weight * chance for weight in horizon_weights(k, lam, gamma, k_max)), chance


class Scaler(nn.Module):
    def __init__(self, centre: Tensor, scale: Tensor):
        super().__init__()
        self.centre = nn.Buffer(centre.clone(), persistent=False)
        self.scale = nn.Buffer(scale.clone(), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.scale


class ScaledCritic(Critic):
    """Q around the data's typical return: Adam would need many steps to walk an output to -1000."""

    def __init__(self, settings: Hyperparameters, units: Units):
        super().__init__(settings)
        steps = 1 / (1 - settings.gamma * (1 - units.terminal_rate))
        self.mean = nn.Buffer(torch.tensor(units.mean_reward * steps))
        self.scale = nn.Buffer(torch.tensor(max(units.reward_size * steps, 4.0)))  # 4: a rare prize

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.mean + 0.05 * self.scale * super().forward(observation, action)


class OffsetFlow(Flow):
    """Predicts the end point, as (x1 - s) / stride: a small network cannot carry s through."""

    def __init__(self, settings: Hyperparameters, units: Units):
        super().__init__(settings)
        self.stride = nn.Buffer(units.stride.clone())

    def forward(self, x: Tensor, tau: Tensor, *given: Tensor) -> Tensor:
        return (super().forward(x, tau, *given) - x) / (1 - tau)

    def sample(self, x: Tensor, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        return state + self.stride * super().sample(x, state, action, n)

    def error(self, x1: Tensor, noise: Noise, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        error = super().error((x1 - state) / self.stride, noise, state, action, n)
        return error * (1 - noise.tau)  # the end point's error: v's has a pole at τ = 1


class Agent(UHM):
    """`update`, `act`, `value` and `predict` all take and give numbers in the user's units."""

    def __init__(self, args: Settings, units: Units, **parts: type):
        if unknown(vars(args)) or units.layout:
            extras("this agent").check_class(type(self), args, units)
        self.args, self.units = resolve(args), units
        self.parts = sorted(part.__name__ for part in [type(self), *parts.values()])
        settings = copy.copy(args)
        settings.observation_dim = len(units.observation_centre)
        settings.action_dim = len(units.action_centre)
        super().__init__(settings, **parts)
        self.final_k_max = int(self.measure.schedule(torch.tensor(1.0))[1])
        work = args.batch_size * sum(weight.numel() for weight in self.parameters())
        self.compiling_saves = 0.005 + 1e-11 * work  # seconds an update; timing would vary results

    def build(self, actor: type) -> None:  # type: ignore[override]
        self.observations = Scaler(self.units.observation_centre, self.units.observation_scale)
        self.actions = Scaler(self.units.action_centre, self.units.action_scale)
        self.rewards = Scaler(torch.tensor(0.0), torch.tensor(self.units.reward_scale))
        self.rounded = nn.Buffer(self.units.binary & bool(self.args.round_binary))
        self.seen = nn.Buffer(torch.zeros(2, len(self.rounded) + 1))  # See `prepare`.
        self.has_payoffs = self.args.flow_output == "chances"
        kind = extras("--flow-output chances").ChanceFlow if self.has_payoffs else OffsetFlow
        flow = Flow if self.args.flow_output == "velocity" else lambda x: kind(x, self.units)
        super().build(actor, lambda x: ScaledCritic(x, self.units), flow)
        if self.args.waves:
            extras("--waves").add_waves(self)

    def generate(self, x0: Tensor, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        x = super().generate(x0, state, action, n)
        x = torch.where(self.rounded, BIT * x.sign(), x)  # The critic never saw half a switch.
        if self.args.clip_futures:
            x = torch.cat([x[:, :-1].clamp(*self.seen[:, :-2]), x[:, -1:]], dim=-1)
        return x

    def worth(self, batch: Batch, noise: Noise, n: Tensor, x1: Tensor) -> tuple[Tensor, Tensor]:
        reward, q = super().worth(batch, noise, n, x1)
        gamma, going, paid = self.settings.gamma, self.seen[:, -2], self.seen[:, -1]
        if self.args.clip_futures:
            reward = reward.clamp(*(going if self.has_payoffs else paid))
        if self.args.clip_values:
            q = q.clamp(*torch.cat([going / (1 - gamma), paid]).aminmax())
        payoff = self.flow.payoff(x1, self.seen) / max(gamma, 1e-9) if self.has_payoffs else 0
        return reward + (1 - gamma) * payoff, q + payoff  # An ending is a state that pays for ever.

    def frozen_q(self, batch: Batch, action: Tensor) -> Tensor:
        unit: Tensor = self.critic.scale
        if self.args.alpha_unit == "effect":  # How far does another row's action move Q?
            s, a, critic = batch.observation[:64], batch.action[:64], self.ema["critic"]
            unit = 1e-4 * unit + (critic(s, a) - critic(s, a.roll(1, 0))).mean(0).abs().mean()
        return super().frozen_q(batch, action) / unit

    def losses(self, batch: Batch, noise: Noise, progress: Tensor) -> tuple[Tensor, Metrics]:
        device, in_bf16 = "cuda" if progress.is_cuda else "cpu", self.args.precision == "bf16"
        with torch.autocast(device, torch.bfloat16, in_bf16, cache_enabled=False):
            loss, metrics = super().losses(batch, noise, progress)
        for name in ("q_mean", "q_min", "q_max"):
            metrics[name] = metrics[name] * self.rewards.scale
        return loss, metrics

    def standardise(self, batch: Batch) -> Batch:
        batch = copy.copy(batch)
        batch.observation = self.observations(batch.observation)
        batch.next_observation = self.observations(batch.next_observation)
        batch.action = self.actions(batch.action)
        batch.next_action = self.actions(batch.next_action)
        batch.reward = self.rewards(batch.reward)
        return self.flow.split_payoffs(batch, self.seen) if self.has_payoffs else batch

    def prepare(self, batch: Batch) -> Batch:
        """What comes before the loss. State changes in place, since a CUDA graph holds on to it."""
        if self.args.decay_fraction:  # Past the run's end, the step size is whole again.
            share = (1 - self.step / self.args.total_steps) / self.args.decay_fraction
            share = torch.where(share > 0, share.clamp(max=1) ** 2, 1.0)
            self.optimizer.param_groups[0]["lr"].copy_(self.args.learning_rate * share)
        # The ranges so far: of states, of the rewards of steps that go on, and of all rewards.
        reward, state = self.rewards(batch.reward), self.observations(batch.next_observation)
        seen = torch.cat([self.seen, torch.column_stack([state, reward * ~batch.terminal, reward])])
        self.seen.copy_(torch.stack(seen.aminmax(dim=0)))
        return self.standardise(batch)

    def update(self, batch: Batch, losses: Losses | None = None) -> Metrics:
        return super().update(self.prepare(batch), losses)

    def act(self, observations: Any) -> np.ndarray:
        """The actor's actions, (N, A). A single observation gets a single action."""
        rows = torch.from_numpy(np.array(observations, np.float32, ndmin=2))
        problem = f"an observation must be {self.settings.observation_dim} finite numbers"
        require(rows.shape[1:] == self.observations.scale.shape and rows.isfinite().all(), problem)
        actions = self.actor.act(self.observations(rows.to(self.step.device)), self.critic)
        actions = (self.actions.centre + self.actions.scale * actions).numpy(force=True)
        return actions[0] if np.ndim(observations) == 1 else actions

    def plan(self, observations: Any) -> np.ndarray:
        return self.act(observations)[..., None, :]  # (N, chunk, A): actions to take in turn

    def value(self, observations: Any, actions: Any) -> np.ndarray:
        return extras("value").value(self, observations, actions)

    def predict(self, observations: Any, actions: Any, n: Any) -> tuple[np.ndarray, np.ndarray]:
        return extras("predict").predict(self, observations, actions, n)

    def predict_reward(self, observations: Any, actions: Any) -> np.ndarray:
        return extras("predict_reward").predict_reward(self, observations, actions)

    def save(self, path: str | Path, **more: object) -> None:
        saved = {"format_version": FORMAT_VERSION, "args": plain(vars(self.args))}
        saved |= {"parts": self.parts, "units": self.units._asdict(), "weights": self.state_dict()}
        content = io.BytesIO()  # torch would garble a full disk's message.
        torch.save(tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), saved | more), content)
        write_whole(Path(path).expanduser(), content.getvalue())


# ----- Checkpoints and the run's folder -----------------------------------------------------------
def write_whole(path: Path, content: bytes) -> None:
    """Write to a private file, and move it into place only once it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as private:
        with open(Path(private, path.name), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


def read_checkpoint(path: str | Path) -> Row:
    path = Path(path).expanduser()
    path = path / "checkpoint.pt" if path.is_dir() else path
    require(path.is_file(), f"there is no checkpoint at {path}")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        version = saved["format_version"]
    except Exception as error:  # Which one torch raises depends on the damage.
        raise InputError(f"{path} is damaged, or not a uhm checkpoint") from error
    return saved if version == FORMAT_VERSION else extras(f"format {version}").upgrade(saved)


def load(path: str | Path, device: str = "cpu", **parts: Any) -> Agent:
    """The agent in a checkpoint or a run's folder. Pass any classes of your own again."""
    return extras("load").load(read_checkpoint(path), device, **parts)


class Run(contextlib.ExitStack):
    """A run's folder. The checkpoint holds the log too, so the two cannot drift apart."""

    def open(self, agent: Agent, data: Dataset, name: str, free: str = "", code: str = "") -> None:
        """Lock it, and put back what it holds. `free` names settings that decide no result."""
        ignored = f"{FREE_SETTINGS} {free}".split()
        new = {key: x for key, x in plain(vars(agent.args)).items() if key not in ignored}
        new |= {"device": agent.step.device.type, "parts": agent.parts}
        new["data fingerprint"] = data.summary["fingerprint"]
        code = sha256((code + Path(__file__).read_text("utf-8")).encode()).hexdigest()[:8]
        request = sha256(json.dumps([new, code], sort_keys=True).encode()).hexdigest()[:8]
        agent.args.run_dir = str(agent.args.run_dir or f"runs/{name}-{request}")  # An edit is new.
        self.agent, self.data, self.folder = agent, data, Path(agent.args.run_dir).expanduser()
        lock = filelock.FileLock(self.folder / ".lock", blocking=False)  # A kill releases it.
        with contextlib.suppress(filelock.Timeout):
            self.enter_context(lock)
        require(lock.is_locked, f"another process is running in {self.folder}")
        self.rng: Any = torch.cuda if agent.step.is_cuda else torch
        self.state: Row = {"identity": new, "code": code, "log": [], "seconds": 0.0}
        self.state |= {"sums": {}, "summed": 0}  # of the metrics since the log's last row
        ours = {"checkpoint.pt", "config.json", "metrics.jsonl", "result.json"}
        if ours & set(os.listdir(self.folder)):
            saved = read_checkpoint(self.folder)
            old = saved.get("run", {}).get("identity", {})
            keys = [key for key in old | new if old.get(key) != new.get(key)]
            changes = "; ".join(f"{key} was {old.get(key)}, not {new.get(key)}" for key in keys)
            require(not keys, f"{self.folder} holds another run ({changes}); use another --run-dir")
            agent.load_state_dict(saved["weights"])
            agent.optimizer.load_state_dict(agent.optimizer.state_dict() | saved["optimizer"])
            self.rng.set_rng_state(saved["rng"])
            self.state = saved["run"]

    def begin(self) -> None:
        self.held: list[int] = []
        self.save()
        numbers = [n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGUSR2")]
        with contextlib.suppress(ValueError):  # Only the main thread may set handlers.
            self.handlers = {number: signal.signal(number, self.on_signal) for number in numbers}
            for number, handler in self.handlers.items():
                self.callback(signal.signal, number, handler or signal.SIG_DFL)
        cpu = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
        about: Row = {"hardware": torch.cuda.get_device_name() if self.agent.step.is_cuda else cpu}
        about["code"] = {"version": __version__, "hash": self.state["code"]}
        about["versions"] = {package.name: package.version for package in distributions()}
        self.write("config.json", vars(self.agent.args) | about)
        self.timed_at, self.timed_step = time.monotonic(), int(self.agent.step)

    def on_signal(self, number: Any, frame: Any) -> None:
        """Ctrl-C, or a scheduler's signal, takes effect once the updates are saved."""
        if not self.is_saved:
            return self.held.append(number)
        handler = self.handlers[number]  # A program's own, such as submitit's, runs as it would.
        (handler if callable(handler) else signal.default_int_handler)(number, frame)

    def add(self, metrics: Metrics) -> None:
        self.is_saved = False
        sums = self.state["sums"]  # They stay on the device, so nothing waits for it.
        sums |= {name: sums.get(name, 0) + metrics[name] for name in metrics}
        self.state["summed"] += 1

    def is_save_due(self, step: int) -> bool:
        every = self.agent.args.checkpoint_every
        return bool(self.held or (step % every == 0 if every else time.monotonic() > self.save_at))

    def means(self, step: int) -> Row:
        row = {name: x.item() / self.state["summed"] for name, x in self.state["sums"].items()}
        self.lap = max(time.monotonic() - self.timed_at, 1e-9)
        return {"step": step, **row, "updates_per_second": (step - self.timed_step) / self.lap}

    def log(self, row: Row) -> None:
        self.state["log"].append(row)
        self.state |= {"sums": {}, "summed": 0, "seconds": self.state["seconds"] + self.lap}
        with (self.folder / "metrics.jsonl").open("a") as file:
            print(json.dumps(row), file=file)
        shown = filter(re.compile("step|critic|q_mean|updates|success$|return|.*error").match, row)
        tqdm.write(", ".join(f"{key} {round(row[key], 3)}" for key in shown))
        self.timed_at, self.timed_step = time.monotonic(), row["step"]

    def save(self) -> None:
        if not all(weight.isfinite().all() for weight in self.agent.parameters()):
            raise FloatingPointError("the loss became non-finite; lower --learning-rate")
        adam, rng = {"state": self.agent.optimizer.state_dict()["state"]}, self.rng.get_rng_state()
        self.agent.save(self.folder / "checkpoint.pt", optimizer=adam, rng=rng, run=self.state)
        lines = "".join(json.dumps(row) + "\n" for row in self.state["log"])
        write_whole(self.folder / "metrics.jsonl", lines.encode())
        self.is_saved, self.save_at = True, time.monotonic() + 180
        while self.held:
            self.on_signal(self.held.pop(0), None)

    def write(self, name: str, content: Row) -> None:
        content = content | {"data": self.data.summary, "format_version": FORMAT_VERSION}
        write_whole(self.folder / name, json.dumps(plain(content), indent=2).encode())

    def finish(self) -> None:
        last = [row for row in self.state["log"] if "return" in row][-3:]
        if not (self.folder / "result.json").exists():
            self.save()
            about = {"step": int(self.agent.step), "training_seconds": self.state["seconds"]}
            self.write("result.json", mean_scores(last) | about | {"evaluations": len(last)})
        print(f"score   {mean_scores(last)}, the mean of the last {len(last)} evaluations")


# ----- Speed, evaluation and the loop -------------------------------------------------------------
def updates(update: Callable[..., Any], losses: Any, compile: bool, capture: bool) -> Iterator[Any]:
    """The results of update(losses), for ever. A speed-up that fails is left out."""
    stream = torch.cuda.Stream() if capture else None

    def warm_up(losses: Any) -> Any:  # Lazy set-up, autograd's too, must be on the graph's stream.
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            metrics = update(losses)
        torch.cuda.synchronize()
        return metrics

    if compile:
        with attempt("compilation"):
            torch.compiler.reset()  # Each agent needs its own graph, and torch allows only eight.
            compiled = torch.compile(losses, fullgraph=True, dynamic=False)
            yield warm_up(compiled) if capture else update(compiled)
            losses = compiled
    if capture:  # Small networks spend their time on launching kernels, which a graph spares them.
        yield from map(warm_up, [losses] * 3)
        with attempt("a CUDA graph"):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
                metrics = update(losses)  # This only records. Each replay refills the metrics.
            while True:
                graph.replay()
                yield metrics
    while True:
        yield update(losses)


@contextlib.contextmanager
def attempt(speed_up: str) -> Iterator[None]:
    random_state = torch.get_rng_state()
    clones = {generator: generator.clone_state() for generator in torch.cuda.default_generators}
    try:
        yield
    except Exception as error:
        torch.set_rng_state(random_state)
        for generator, clone in clones.items():  # A failed capture leaves one unusable.
            generator.graphsafe_set_state(clone)
        cause = error.__context__ or error  # The end of a capture raises an error of its own.
        print(f"warning: training without {speed_up}: {cause!r}", file=sys.stderr)


def play(agent: Agent, env: Any, episode: int) -> Row:
    """An episode's return, and any success: at its last step, and at any step."""
    entropy = np.random.SeedSequence([agent.args.seed, int(agent.step), episode])
    seed = int(entropy.generate_state(1)[0])
    np.random.seed(seed)  # Mazes use the global generator.
    space = env.action_space  # OGBench builds one at each look.
    space.seed(seed)
    observation, _ = env.reset(seed=seed)
    scores = {"return": 0.0}
    plan: list[np.ndarray] = []
    while True:
        plan = plan or list(agent.plan(observation))
        action = plan.pop(0).clip(space.low, space.high)
        require(np.isfinite(action).all(), "the agent's action is not finite")
        observation, reward, terminated, truncated, info = env.step(action)
        scores["return"] += float(reward)
        success = info.get("success", info.get("is_success"))
        if success is not None or "success" in scores:
            scores["success"] = float(bool(success))
            scores["success_ever"] = max(scores["success"], scores.get("success_ever", 0))
        if terminated or truncated:
            return scores


def mean_scores(rows: list[Row]) -> dict[str, float]:
    keys = [key for key in ("success", "success_ever", "return") if any(key in r for r in rows)]
    return {key: float(np.mean([row.get(key, 0) for row in rows])) for key in keys}


def evaluate(agent: Agent, env: Any, episodes: int) -> dict[str, float]:
    return mean_scores([play(agent, env, k) for k in range(episodes)]) | {"episodes": episodes}


def fit(run: Run, env: Any, evaluate: Any = evaluate, on_row: Any = lambda row: None) -> None:
    """The training loop. What is due comes before the update, so that a stop can interrupt it."""
    agent, args, data = run.agent, run.agent.args, run.data.to(run.agent.args.device)
    start, total = int(agent.step), args.total_steps
    print(f"data    {data.summary['origin']}; {data.summary['rows']:,} rows\nfolder  {run.folder}")
    print(f"method  {args.preset} preset, alpha {args.alpha}, gamma {args.gamma}, beta {args.beta}")
    print(f"updates {total:,} on {args.device}, {start:,} done", flush=True)
    if (run.folder / "result.json").exists():
        return run.finish()
    every = args.eval_every or math.ceil(total / 10)
    evaluations = [*range(every, total, every), total] if env and args.eval_episodes else []
    update = lambda losses: agent.update(data.sample(agent), losses)  # noqa: E731
    compile = args.compile and total * agent.compiling_saves > 60  # It takes a minute.
    results = updates(update, agent.losses, compile, capture=agent.step.is_cuda)
    run.begin()
    for step in tqdm(range(start, total + 1), mininterval=1, disable=None):
        if step in evaluations or run.is_save_due(step):
            run.save()
        if run.state["summed"] and (step % args.log_every == 0 or step in [*evaluations, total]):
            row = run.means(step)
            if step in evaluations:  # The last three make the score. The others draw the curve.
                episodes = min(args.eval_episodes, 10**9 if step in evaluations[-3:] else 10)
                row |= evaluate(copy.deepcopy(agent).cpu(), env, episodes)  # quicker than on a GPU
            on_row(row)
            run.log(row)
        if step < total:
            run.add(next(results))
    run.finish()


def train(args: Settings, dataset: Any = None, **options: Any) -> Agent:
    """Train an agent, or continue the run in its folder. docs/runs.md lists the options."""
    is_ogbench = dataset is None and args.task and re.match(OGBENCH, args.env_id or "")
    if unknown(vars(args)) or options or not is_ogbench:
        return extras("a run on other data or flags than OGBench's").train(args, dataset, **options)
    saved = Path(args.run_dir or "", "checkpoint.pt").expanduser()
    if args.run_dir and saved.exists() and "began_in" in read_checkpoint(saved).get("run", {}):
        return extras("an older run").train(args)
    gpu = torch.cuda.device(-1 if args.device == "cpu" else args.device)
    with gpu, make_env(str(args.env_id), args.task) as env, Run() as run:
        data = read_ogbench(ogbench_file(args), args, env)
        torch.manual_seed(args.seed)
        agent = Agent(args, data.units)
        run.open(agent, data, f"{args.env_id}-task{args.task}-uhm-seed{args.seed}")
        fit(run, env)
    return agent


def parse(words: list[str], *more: Any) -> Settings:
    """A command's settings. It is read twice, since three flags decide the others' defaults."""
    import tyro

    def choose(env_id: str | None = None, preset: str = "cpu", device: str | None = None) -> Row:
        return vars(Args(env_id, preset=preset, device=device))

    defaults, _ = tyro.cli(choose, args=words, return_unknown_args=True, add_help=False)
    groups = {}
    for topic in cast(list[Any], [Job, Method, *more]):
        own = {name: x for name, x in defaults.items() if name in topic.__dataclass_fields__}
        groups[topic.__name__.lower()] = topic(**own)
    flat = [tyro.conf.OmitArgPrefixes]
    groups, rest = tyro.cli(dict, args=words, default=groups, return_unknown_args=True, config=flat)
    require(not (rest and more), f"{' '.join(rest)} is not understood; --help-all lists the flags")
    given = {name: x for group in groups.values() for name, x in vars(group).items()}
    return extras(rest[0]).parse(words) if rest else Args(**given)


def main() -> None:
    try:
        train(parse(sys.argv[1:]))
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to continue.", file=sys.stderr)
        sys.exit(130)
    except (InputError, FloatingPointError, OSError, MemoryError, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    sys.modules["uhm"] = sys.modules[__name__]  # The extras must not import a second copy.
    main()
