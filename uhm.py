"""Universal Horizon Models (UHM) for offline reinforcement learning, in one file.

    python uhm.py --env-id puzzle-3x3-play

Chung, Lee and Oh, "Offline Reinforcement Learning with Universal Horizon Models", ICML 2026,
arXiv 2605.15603. A flow m(x | s, a, n) jumps to where the policy will be n steps after (s, a), and
the critic backs up from there. One update, on rows (s, a, r, s', a'):

    1. n = min(Geom(1 - λγ), k_max), x0 ~ N(0, I)          λ rises from 0 to λ_f during training
    2. ã = a' with probability β, else π(s')               π is the EMA of the actor μ, plus noise
    3. x1 = s' if n = 1, else flow_ema(x0 | s', ã, n - 1)  a terminal s' is its own future
    4. model   ‖v((1 - τ) x0 + τ x1, τ | s, a, n) - (x1 - x0)‖²
    5. critic  (Q(s, a) - G)², with G = r + γ (w_ξ R + w_ν Q_ema)(x1, π(x1))
    6. reward  (R(s, a) - r)²
    7. actor   α ‖μ(s) - a‖² - Q(s, μ(s))
    8. one Adam step on the sum, then the EMA

The lines from "method begins" to "method ends" are the paper, and can be pasted anywhere. The rest
is our trainer. docs/method.md lists the choices that the paper left to us.
"""

import contextlib
import hashlib
import importlib.util
import io
import json
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from torch.utils._pytree import tree_map_only

# ===== method begins
# Sizes: B batch, O observation, S = O + 1 state (an observation and a terminal flag), A action.
import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

Metrics = dict[str, Tensor]
Losses = Callable[["Batch", "Noise", Tensor], tuple[Tensor, Metrics]]
FLAG = 4.0  # A terminal state's last entry. Terminals are rare: 1 would drown in the flow's noise.


@dataclass
class Hyperparameters:
    observation_dim: int
    action_dim: int
    total_steps: int = 1_000_000  # Set it to your run's length, since λ rises over it.
    gamma: float = 0.99  # γ, the discount
    lambda_final: float = 0.8  # λ_f, below 1
    schedule_fraction: float = 1.0  # the share of training over which λ rises; 0 is no schedule
    tail_mass: float = 0.2  # q, the mass of the longest horizons, which moves to k_max
    beta: float = 0.3  # β
    terminal_flag: bool = True  # whether a generated state can be terminal
    alpha: float = 1.0  # α. Q is not normalised here, so multiply ReBRAC's α by the mean |Q|.
    policy_noise: float = 0.2  # σ
    ema_rate: float = 0.005
    flow_steps: int = 5
    learning_rate: float = 3e-4
    width: int = 512
    reward_width: int = 512
    depth: int = 4
    device: str = "cpu"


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


class Measure:
    """The ν of Q(s, a) ← r + γ Σ_k [ξ(k) R + ν(k) Q](s_k, a_k), and the p_H that draws n.

    For any ν, ξ(k) = γ^(k-1) - Σ_{j≤k} γ^(k-j) ν(j). This one is TD(λ)'s, winsorized: (ξ, ν, p_H)
    is (λγ)^(k-1) times (λ, 1 - λ, 1 - λγ) below k_max, and (0, 1, 1) at k_max.
    """

    def __init__(self, settings: Hyperparameters):
        self.settings = settings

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
    def __init__(self, inputs: int, outputs: int, width: int, depth: int, norm: bool = False):
        super().__init__()
        normalise = nn.LayerNorm if norm else nn.Identity
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(size, width), normalise(width), nn.GELU())
            for size in [inputs] + [width] * (depth - 1)
        )
        self.head = nn.Linear(width, outputs)
        self.head.weight.data *= 0.1  # Start near 0, and with an unsaturated tanh.

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, dim=-1)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Flow(nn.Module):
    """The horizon model: a velocity field v that carries noise at τ = 0 to a state at τ = 1."""

    def __init__(self, settings: Hyperparameters):
        super().__init__()
        size = settings.observation_dim + 1
        self.net = MLP(2 * size + settings.action_dim + 2, size, settings.width, settings.depth)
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
        self.twins = nn.ModuleList(MLP(*sizes, norm=True) for _ in range(2))

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return torch.stack([twin(observation, action)[:, 0] for twin in self.twins])  # (2, B)


class Actor(MLP):
    """TD3+BC's. Call `act`, which adds the tanh. Its `critic` is for actors that rank actions."""

    def __init__(self, settings: Hyperparameters, outputs: int | None = None):
        outputs = outputs or settings.action_dim
        super().__init__(settings.observation_dim, outputs, settings.width, settings.depth)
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
        online = {name: net for name, net in self.named_children() if name != "reward"}
        self.ema = nn.ModuleDict(copy.deepcopy(online)).requires_grad_(False)
        self.step = nn.Buffer(torch.tensor(0))  # a tensor, so that a CUDA graph can advance it
        self.to(settings.device)
        self.ema_weights = tuple(self.ema.parameters())
        self.online_weights = tuple(nn.ModuleDict(online).parameters())
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        rate = torch.tensor(settings.learning_rate, device=settings.device)
        self.optimizer = torch.optim.Adam(trained, rate, fused=True, capturable=self.step.is_cuda)

    def build(self, actor: type) -> None:
        self.critic = Critic(self.settings)
        self.actor = actor(self.settings)
        inputs = self.settings.observation_dim + self.settings.action_dim
        self.reward = MLP(inputs, 1, self.settings.reward_width, self.settings.depth)
        self.flow = Flow(self.settings)

    def losses(self, batch: Batch, noise: Noise, progress: Tensor) -> tuple[Tensor, Metrics]:
        """Steps 1 to 7: the summed loss and its metrics, as a pure function."""
        with torch.no_grad():
            # 1. Draw how far to look.
            lam, k_max = self.measure.schedule(progress)
            n, w_xi, w_nu = self.horizon(batch, noise, lam, k_max)
            # 2, 3. n steps from s is n - 1 steps from s', which is one jump of the EMA flow.
            x1 = self.future(batch, noise, n)
            # The target G. A terminal x1 adds neither reward nor value.
            s_e, a_e = x1[:, :-1], self.policy(x1[:, :-1], noise.action[-1])
            q_ema = self.ema["critic"](s_e, a_e).mean(0)
            ahead = w_xi * self.future_reward(batch, n, s_e, a_e) + w_nu * q_ema
            terminal = x1[:, -1] > 0
            target = batch.reward + self.settings.gamma * torch.where(terminal, 0.0, ahead)

        # 4. Flow matching from the same x0 that produced x1, which keeps the paths straight.
        model_loss = self.flow_error(batch, noise, x1, n).square().sum(-1).mean()
        # 5. Both critics regress on G.
        q = self.critic(batch.observation, batch.action)  # (2, B)
        critic_loss = (q - target).square().mean()
        # 6. The reward net learns the data's rewards, to supply them at generated states.
        reward = self.reward(batch.observation, batch.action)[:, 0]
        reward_loss = (reward - batch.reward).square().mean()
        # 7. The actor climbs Q, and stays near the data.
        actor_loss = self.actor.loss(batch, lambda action: self.frozen_q(batch.observation, action))

        metrics = {"critic_loss": critic_loss, "actor_loss": actor_loss}
        metrics |= {"model_loss": model_loss, "reward_loss": reward_loss}
        metrics |= {"q_mean": q.mean(), "q_min": q.min(), "q_max": q.max()}
        metrics |= {"lambda": lam, "k_max": k_max, "terminal_rate": terminal.float().mean()}
        total = model_loss + critic_loss + reward_loss + actor_loss
        return total, {name: value.detach() for name, value in metrics.items()}

    def horizon(self, batch: Batch, noise: Noise, lam: Tensor, k_max: Tensor) -> tuple[Tensor, ...]:
        return self.measure.draw(noise.horizon, lam, k_max)  # Another future may use the batch.

    def future(self, batch: Batch, noise: Noise, n: Tensor) -> Tensor:
        next_state = augment(batch.next_observation, batch.terminal)
        jump = self.generate(noise.x0, next_state, self.mix(batch, noise), (n - 1).clamp(min=1))
        return torch.where(((n == 1) | batch.terminal)[:, None], next_state, jump)

    def mix(self, batch: Batch, noise: Noise) -> Tensor:
        use_data = (noise.coin < self.settings.beta) & batch.has_next_action
        policy_action = self.policy(batch.next_observation, noise.action[0])
        return torch.where(use_data[:, None], batch.next_action, policy_action)

    def policy(self, observation: Tensor, noise: Tensor) -> Tensor:
        return cast(Actor, self.ema["actor"]).act(observation, self.ema["critic"], noise)

    def generate(self, x0: Tensor, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        x = cast(Flow, self.ema["flow"]).sample(x0, state, action, n)
        return augment(x[:, :-1], (x[:, -1] > FLAG / 2) & self.settings.terminal_flag)

    def future_reward(self, batch: Batch, n: Tensor, s_e: Tensor, a_e: Tensor) -> Tensor:
        return self.reward(s_e, a_e)[:, 0]  # Another future may read it from the batch.

    def flow_error(self, batch: Batch, noise: Noise, x1: Tensor, n: Tensor) -> Tensor:
        state = augment(batch.observation, batch.absorbed)
        return self.flow.error(x1, noise, state, batch.action, n)

    def frozen_q(self, observation: Tensor, action: Tensor) -> Tensor:
        """Q(s, a), whose gradient reaches the action but not the critic's weights."""
        weights = {name: weight.detach() for name, weight in self.critic.named_parameters()}
        return torch.func.functional_call(self.critic, weights, (observation, action)).mean(0)

    def draw_noise(self, rows: int) -> Noise:
        horizon, coin, tau = torch.rand(3, rows, device=self.step.device)
        x0 = torch.randn(rows, self.settings.observation_dim + 1, device=self.step.device)
        action = torch.randn(2, rows, self.settings.action_dim, device=self.step.device)
        return Noise(horizon, coin, tau[:, None], x0, action)

    def update(self, batch: Batch, losses: Losses | None = None) -> Metrics:
        """Step 8. `losses` may be a compiled self.losses. Nothing here waits for the device."""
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

__all__ = ["Agent", "Args", "Dataset", "InputError", "evaluate", "load", "make_env", "resolve"]
__all__ += ["train", "UHM", "Actor", "Batch", "Hyperparameters", "MLP", "Measure", "max_horizon"]
__all__ += ["horizon_measure", "horizon_weights", "sample_horizon", "scheduled_lambda"]
__all__ += ["FORMAT_VERSION", "Critic", "Noise", "Run", "Settings", "Units", "augment", "updates"]
__all__ += ["optional", "plain", "read_checkpoint", "read_ogbench", "require", "write_whole"]
__version__ = "0.2.0"
FORMAT_VERSION = 1  # of checkpoints, run folders and regenerated data
HAS_EXTRAS = importlib.util.find_spec("uhm_extras") is not None  # A lone copy trains without them.
Default = type("Default", (float,), {})  # A number that, like a None, a preset may replace.


@dataclass
class Args:
    """Train a UHM agent offline. A None is filled in by the preset, environment or machine."""

    env_id: str | None = None  # such as puzzle-3x3-play; with --dataset, any Gymnasium environment
    task: int | None = None  # OGBench task, 1 to 5 (None: OGBench's default task)
    algo: Literal["uhm", "td", "dtd", "mbtd", "ghm"] = "uhm"  # UHM, or a baseline of the paper
    seed: int = 0  # of the weights, batches, noise and evaluation episodes
    device: str | None = None  # cpu, cuda or cuda:N (None: cuda if there is one)
    preset: Literal["paper", "cpu", "chunked"] | None = None  # None: by the device and the task
    run_dir: str | Path | None = None  # where the run is saved and continued (None: under runs/)
    dataset: str | Path | None = None  # your own data, in place of OGBench's
    dataset_dir: str | Path = "~/.ogbench/data"  # where OGBench's files are kept
    data_source: Literal["auto", "official", "regenerated"] = "auto"  # auto prefers official
    dataset_episodes: int | None = None  # use only the first so many episodes
    reward: Literal["sparse", "dense"] | None = None  # -1 until solved, or OGBench's own
    gamma: float | None = None  # the discount
    lambda_final: float | None = None  # the trace parameter at the end of training
    schedule_fraction: float | None = None  # the share of training in which lambda rises
    tail_mass: float = 0.2  # q, the mass of the longest horizons, which is moved to k_max
    beta: float = Default(0.3)  # the chance that the model bootstraps with the data's next action
    terminal_flag: bool = True  # let generated states be terminal; the data's own always are
    alpha: float | None = None  # the weight of cloning, with Q in units of the typical return
    policy_noise: float | None = None  # the noise on the policy's actions in targets
    ema_rate: float | None = None  # the step of the EMA networks towards the online ones
    flow_steps: int | None = None  # Euler steps from noise to a state
    total_steps: int | None = None  # number of updates
    batch_size: int | None = None  # rows in an update
    learning_rate: float | None = None  # Adam's step size
    decay_fraction: float | None = None  # the last share of training, in which the step size falls
    goal_fraction: float | None = None  # the share of rows drawn from just before a terminal state
    flip_fraction: float | None = None  # the same, from next to a flip of a two-valued observation
    round_binary: bool | None = None  # round a generated two-valued observation
    width: int | None = None  # units in a hidden layer
    reward_width: int | None = None  # the same, for the reward net
    depth: int | None = None  # hidden layers in each network
    activation: Literal["gelu", "relu", "sine"] | None = None  # sine: ReLU, after one sine layer
    flow_output: Literal["velocity", "offset"] | None = None  # v, or the future's offset from s
    precision: Literal["fp32", "bf16"] | None = None  # of hidden layers (None: bf16 where native)
    compile: bool = True  # compile the loss, if the run is long enough to repay it
    eval_episodes: int = 50  # in each of the three evaluations that make the score; 0 skips them
    eval_every: int | None = None  # updates between evaluations (None: a tenth of the run)
    log_every: int = 1000  # updates between rows of metrics.jsonl
    checkpoint_every: int | None = None  # updates between checkpoints (None: every three minutes)
    track: bool = False  # also log to Weights & Biases
    chunk: int | None = None  # past the paper: the actor plans this many actions at once
    heads: int | None = None  # past the paper: the actor proposes this many, and Q chooses
    time_limit: int | None = None  # steps in an episode (None: the environment's own limit)
    holdout_episodes: int = 0  # keep these out of training, and log the errors on them
    eval_workers: int | None = None  # processes that evaluate meanwhile (None: on spare cores)
    hide_joints: bool | None = None  # past the paper: ignore the joints of OGBench's arm
    clip_futures: bool = False  # keep generated states and their rewards in the data's range
    landmarks: bool | None = None  # past the paper: see OGBench's cubes or buttons from the gripper


@dataclass
class Settings(Hyperparameters, Args):  # type: ignore[misc]  # It narrows Args' types.
    """Args as `resolve` fills them in. These defaults and Hyperparameters' are the paper preset."""

    observation_dim: int = 0  # An Agent fills in these three.
    action_dim: int = 0
    parts: str = ""  # the names of any actor or measure that it was given
    alpha: float = 0.03  # outside OGBench
    eval_every: int = 100_000
    batch_size: int = 256
    decay_fraction: float = 0.0
    goal_fraction: float = 0.0
    flip_fraction: float = 0.0
    round_binary: bool = False
    activation: Literal["gelu", "relu", "sine"] = "gelu"
    flow_output: Literal["velocity", "offset"] = "velocity"
    chunk: int = 1
    heads: int = 1
    landmarks: bool = False


# docs/method.md gives the reason for each departure: less work, faster rates, and aids.
CPU_SIZES = {"total_steps": 120_000, "width": 160, "reward_width": 32, "depth": 3, "flow_steps": 8}
CPU_RATES = {"learning_rate": 1e-3, "decay_fraction": 0.6, "ema_rate": 0.05, "policy_noise": 0.05}
CPU_AIDS = {"activation": "sine", "flow_output": "offset", "round_binary": True}
CPU_PRESET = CPU_SIZES | CPU_RATES | CPU_AIDS | {"schedule_fraction": 0.15}
OGBENCH_AIDS = {"goal_fraction": 0.03, "flow_steps": 2}  # They distort what happens by chance.
BIT = 3.0  # A two-valued observation is ±BIT: networks learn switches sooner when they stand out.

# The first pattern that begins a name applies. The task is OGBench's default and λ_f the paper's.
ENVIRONMENT_COLUMNS = ("task", "lambda_final", "gamma", "alpha", "reward")
ENVIRONMENTS = {
    "pointmaze": (1, 0.8, 0.995, 0.004, "sparse"),
    "antmaze-giant": (1, 0.8, 0.995, 0.003, "sparse"),
    "antmaze": (1, 0.8, 0.99, 0.003, "sparse"),
    "humanoidmaze-giant": (1, 0.9, 0.995, 0.01, "sparse"),
    "humanoidmaze": (1, 0.8, 0.995, 0.01, "sparse"),
    "antsoccer": (4, 0.8, 0.995, 0.01, "sparse"),
    "cube-single": (2, 0.8, 0.99, 1.0, "dense"),
    "cube-double": (2, 0.8, 0.99, 0.1, "dense"),
    "cube-(triple|quadruple)": (2, 0.9, 0.99, 0.1, "dense"),
    "scene": (2, 0.8, 0.99, 0.1, "sparse"),
    "puzzle-3x3": (4, 0.8, 0.999, 0.08, "sparse"),
    "puzzle-4x4": (4, 0.8, 0.99, 0.3, "dense"),
    "puzzle-4x[56]": (2, 0.9, 0.99, 0.3, "dense"),
}
DATASET_KIND = r"[-\w]*-(navigate|stitch|explore|play|noisy)"
NAME_SUFFIX = re.compile(r"(?:-singletask)?(?:-task([1-5]))?(?:-v0)?(?:\.npz)?$")


class InputError(ValueError):
    """A fault in the settings, the data or a run folder, shown as one line."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def optional(module: str) -> Any:
    """Import what `import uhm` can do without. ".name" is a module of uhm_extras."""
    warnings.filterwarnings("ignore", module=r"glfw|gymnasium\.spaces")  # of no display, and casts
    try:
        return importlib.import_module(module, "uhm_extras")
    except ImportError as error:
        missing = str(error.name).split(".")[0].replace("uhm_extras", ". in uhm's repository")
        raise InputError(f"{error}: pip install {missing}") from error


def plain(value: object) -> Any:
    """As JSON holds it, so that a checkpoint needs no pickle."""
    return json.loads(json.dumps(value, default=lambda x: getattr(x, "tolist", x.__str__)()))


def ogbench_defaults(name: str) -> dict[str, Any]:
    rows = [row for start, row in ENVIRONMENTS.items() if re.fullmatch(start + DATASET_KIND, name)]
    return dict(zip(ENVIRONMENT_COLUMNS, rows[0], strict=True)) if rows else {}


def resolve(args: Args) -> Settings:
    """Check the settings, and fill in each None. The fields of a subclass of Args are kept."""
    given = {key: getattr(args, key) for key in vars(Args())}
    given = plain({key: x for key, x in given.items() if not isinstance(x, Default | None)})
    if HAS_EXTRAS:
        optional(".checks").check_settings(given)
    name, task, _ = NAME_SUFFIX.split(args.env_id or "", maxsplit=1)
    if values := ogbench_defaults(name):
        given["env_id"] = name
        given.setdefault("task", int(task or values["task"]))
        require(task in (None, str(given["task"])), f"--task contradicts {args.env_id}")

    device = given.setdefault("device", "cuda" if torch.cuda.is_available() else "cpu")
    is_recent_gpu = device != "cpu" and torch.cuda.get_device_capability(device)[0] >= 8
    has_bf16 = torch.cpu._is_avx512_bf16_supported() if device == "cpu" else is_recent_gpu
    values["precision"] = "bf16" if has_bf16 else "fp32"
    tries_paper = device != "cpu" and not name.startswith("puzzle-3x3")  # There it scored 0.7%.
    if given.setdefault("preset", "paper" if tries_paper else "cpu") != "paper":
        values |= CPU_PRESET | (OGBENCH_AIDS if "task" in values else {})
    if HAS_EXTRAS or given["preset"] == "chunked":
        values |= optional(".recipes").changes(name, given["preset"])
    settings = Settings(**values | given)
    settings.eval_every = given.get("eval_every", math.ceil(settings.total_steps / 10))
    vars(settings).update(vars(args) | vars(settings))
    return settings


# ----- The agent: the method in a user's units, with the aids of the cpu preset -------------------


def horizon_measure(k: Tensor, lam: Tensor, gamma: float, k_max: Tensor) -> tuple[Tensor, ...]:
    """The winsorized ξ(k), ν(k) and p_H(k), to look at. To train with others, pass a Measure."""
    chance = (lam * gamma) ** (k - 1) * (k <= k_max) * (1 - lam * gamma * (k < k_max))
    return *(weight * chance for weight in horizon_weights(k, lam, gamma, k_max)), chance


class Units(NamedTuple):
    """The networks work in standard units: a user's number is centre + scale × theirs."""

    observation_centre: Tensor
    observation_scale: Tensor
    action_centre: Tensor
    action_scale: Tensor
    stride: Tensor  # (S,) the typical size of a move, in standard units
    binary: Tensor  # (S,) which observations take just two values
    reward_scale: float  # the data's mean |r|
    mean_reward: float  # in standard units
    terminal_rate: float  # the share of transitions that enter a terminal state
    layout: dict[str, Any] = {}  # the extras' notes: a chunk's length, the keys of a dict


class Sine(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(2 * x)


class Float32Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            return super().forward(x.float())


class ScaledCritic(Critic):
    mean: Tensor
    scale: Tensor

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.mean + 0.05 * self.scale * super().forward(observation, action)


class OffsetFlow(Flow):
    """Predicts the end point, as (x1 - s) / stride: a small network cannot carry s through."""

    stride: Tensor

    def forward(self, x: Tensor, tau: Tensor, *given: Tensor) -> Tensor:
        return (super().forward(x, tau, *given) - x) / (1 - tau)

    def sample(self, x: Tensor, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        return state + self.stride * super().sample(x, state, action, n)

    def error(self, x1: Tensor, noise: Noise, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        error = super().error((x1 - state) / self.stride, noise, state, action, n)
        return error * (1 - noise.tau)  # the end point's error: v's has a pole at τ = 1


class Agent(UHM):
    """`update`, `act`, `value` and `predict` all take and give numbers in the user's units."""

    critic: ScaledCritic
    reward_scale: Tensor
    updates_made = 0

    def __new__(cls, args: Any = None, units: Any = None, *_: Any, **__: Any) -> Self:
        wanted = args and [args.hide_joints, args.landmarks, args.clip_futures, args.algo != "uhm"]
        if args and (HAS_EXTRAS or any(wanted) or {args.chunk, args.heads} - {None, 1}):
            cls = optional(".variants").agent_class(cls, args, units)  # a baseline, or in chunks
        return super().__new__(cls)

    def __init__(self, args: Args, units: Units, **parts: Any):
        self.args, self.units = resolve(args), units
        self.args.observation_dim = len(units.observation_centre)
        self.args.action_dim = len(units.action_centre)
        self.args.parts = " ".join(sorted(part.__name__ for part in parts.values()))
        super().__init__(self.args, **parts)
        self.final_k_max = int(self.measure.schedule(torch.tensor(1.0))[1])

    def build(self, actor: type) -> None:
        args, units = self.args, self.units
        self.critic = ScaledCritic(args)  # Adam would need many steps to walk an output to -1000.
        typical_return = 1 / (1 - self.settings.gamma * (1 - units.terminal_rate))
        self.critic.mean = nn.Buffer(torch.tensor(units.mean_reward * typical_return))
        self.critic.scale = nn.Buffer(torch.tensor(typical_return))
        self.actor = actor(args)
        if args.algo not in ("td", "dtd"):
            inputs = args.observation_dim + args.action_dim
            self.reward = MLP(inputs, 1, args.reward_width, args.depth)
            self.flow = OffsetFlow(args) if args.flow_output == "offset" else Flow(args)
            self.flow.stride = nn.Buffer(units.stride.clone())
        nets: list[Any] = [net for net in self.modules() if isinstance(net, MLP)]
        for net in nets:
            # bf16 would blur a position by as much as a step moves it, and round -150.4 to -150.
            net.layers[0][0].__class__ = net.head.__class__ = Float32Linear
            for layer in net.layers:
                layer[2] = nn.GELU() if args.activation == "gelu" else nn.ReLU()
            if args.activation == "sine" and net in (self.actor, *self.critic.twins):
                for layer in net.layers:  # On normalised units, a sine tells similar states apart.
                    layer[1] = nn.LayerNorm(net.head.in_features)
                net.layers[0][2] = Sine()
        self.rounded = nn.Buffer(units.binary & args.round_binary)
        for name in [*Units._fields[:4], "reward_scale"]:  # copies that move with the weights
            self.register_buffer(name, torch.as_tensor(getattr(units, name)), persistent=False)

    def generate(self, x0: Tensor, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        x = super().generate(x0, state, action, n)
        return torch.where(self.rounded, BIT * x.sign(), x)  # The critic never saw half a switch.

    def frozen_q(self, observation: Tensor, action: Tensor) -> Tensor:
        return super().frozen_q(observation, action) / self.critic.scale

    def losses(self, batch: Batch, noise: Noise, progress: Tensor) -> tuple[Tensor, Metrics]:
        device, in_bf16 = "cuda" if progress.is_cuda else "cpu", self.args.precision == "bf16"
        with torch.autocast(device, torch.bfloat16, in_bf16, cache_enabled=False):
            loss, metrics = super().losses(batch, noise, progress)
        values = {name: metrics[name] * self.reward_scale for name in ("q_mean", "q_min", "q_max")}
        return loss, metrics | values

    def standardise(self, batch: Batch) -> Batch:
        batch = copy.copy(batch)
        for name in ("observation", "next_observation", "action", "next_action"):
            setattr(batch, name, self.standard(name.removeprefix("next_"), getattr(batch, name)))
        batch.reward = batch.reward / self.reward_scale
        return batch

    def standard(self, kind: str, values: Tensor) -> Tensor:
        return (values - getattr(self, f"{kind}_centre")) / getattr(self, f"{kind}_scale")

    def update(self, batch: Batch, losses: Losses | None = None) -> Metrics:
        if self.args.decay_fraction:
            self.updates_made = (self.updates_made or int(self.step)) + 1  # one wait, at first
            if self.updates_made > self.args.total_steps <= self.step:
                warnings.warn("past total_steps, the step size is 0", stacklevel=2)
            remaining = 1 - (self.step / self.args.total_steps).clamp(max=1)
            share = (remaining / self.args.decay_fraction).clamp(max=1) ** 2
            self.optimizer.param_groups[0]["lr"].copy_(self.args.learning_rate * share)
        return super().update(self.standardise(batch), losses)

    def inputs(self, *arrays: Any) -> Iterator[Tensor]:
        """A user's observations, and any actions, as checked rows in standard units."""
        for kind, array in zip(["observation", "action"], arrays, strict=False):
            rows = torch.from_numpy(np.array(array, np.float32, ndmin=2))
            shape = len(np.atleast_2d(arrays[0])), getattr(self.args, f"{kind}_dim")
            require(rows.shape == shape, f"{kind}s must have shape {shape}, not {np.shape(array)}")
            require(rows.isfinite().all(), f"{kind}s hold NaN or infinity")
            yield self.standard(kind, rows.to(self.step.device))

    def answer(self, kind: str, rows: Tensor, observations: Any) -> np.ndarray:
        """In the user's units. A single observation gets a single answer."""
        rows = getattr(self, f"{kind}_centre", 0) + getattr(self, f"{kind}_scale", 1) * rows
        return rows.cpu().numpy()[0 if np.ndim(observations) == 1 else slice(None)]

    @torch.no_grad()
    def act(self, observations: Any) -> np.ndarray:
        """The actor's actions, (N, A)."""
        actions = self.actor.act(*self.inputs(observations), self.critic)
        return self.answer("action", actions, observations)

    def plan(self, observations: Any) -> np.ndarray:
        """The actions to take in turn before the next look, (N, chunk, A)."""
        return self.act(observations)[..., None, :]

    @torch.no_grad()
    def value(self, observations: Any, actions: Any) -> np.ndarray:
        """Q(s, a), (N,)."""
        q = self.critic(*self.inputs(observations, actions)).mean(0)
        return self.answer("reward", q, observations)

    def predict(self, observations: Any, actions: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
        """For each row, a sample of the observation n steps on, and whether it is terminal."""
        k_max = self.final_k_max
        require(n in range(1, k_max + 1), f"n must be an integer from 1 to {k_max}, not {n}")
        observation, action = self.inputs(observations, actions)
        state = nn.functional.pad(observation, (0, 1))
        x1 = self.generate(torch.randn_like(state), state, action, torch.full_like(state[:, 0], n))
        is_terminal = self.answer("flag", x1[:, -1], observations) > 0
        return self.answer("observation", x1[:, :-1], observations), is_terminal

    def save(self, path: str | Path, **more: object) -> None:
        """Write the settings, units and weights, for `load`."""
        saved = {"format_version": FORMAT_VERSION, "args": plain(vars(self.args))}
        saved |= {"units": self.units._asdict(), "weights": self.state_dict()}
        saved = tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), saved | more)
        torch.save(saved, buffer := io.BytesIO())  # torch would garble a full disk's message.
        write_whole(Path(path).expanduser(), buffer.getvalue())


def write_whole(path: Path, content: bytes) -> None:
    """Write to a private file, and move it into place only once it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    private = path.with_name(f".{path.name}.{os.urandom(8).hex()}.tmp")
    try:
        private.write_bytes(content)
        with private.open("ab") as file:
            os.fsync(file.fileno())
        private.replace(path)
    finally:
        private.unlink(missing_ok=True)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    path = Path(path).expanduser()
    path = path / "checkpoint.pt" if path.is_dir() else path
    require(path.is_file(), f"there is no checkpoint at {path}")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        version = saved["format_version"]
    except Exception as error:  # Which one torch raises depends on the damage.
        raise InputError(f"{path} is damaged, or not a uhm checkpoint") from error
    require(version == FORMAT_VERSION, f"{path} has format {version}, so it needs a newer uhm")
    return saved


def load(path: str | Path, device: str = "cpu", **parts: Any) -> Agent:
    """The agent in a checkpoint or a run's folder. Pass any actor or measure of your own again."""
    saved = read_checkpoint(path)
    args = Settings()
    vars(args).update(saved["args"], device=device)
    agent = Agent(args, Units(**saved["units"]), **parts)
    require(agent.args.parts == args.parts, f"{path} was trained with the parts [{args.parts}]")
    agent.load_state_dict(saved["weights"])
    return agent


# ----- Data ---------------------------------------------------------------------------------------


def column(arrays: Mapping, key: str) -> np.ndarray:
    """As float32: (N, size) for observations and actions, and otherwise (N,)."""
    require(key in arrays, f"the data has no '{key}'; its keys are {', '.join(arrays)}")
    array = np.ascontiguousarray(arrays[key], np.float32)
    require(np.isfinite([array.min(), array.max()]).all(), f"'{key}' has NaN or infinity")
    is_vector = key.endswith(("observations", "actions"))
    return array.reshape(len(array), -1) if is_vector else array.reshape(-1)


def link_rows(arrays: Mapping) -> tuple[np.ndarray, ...]:
    """Augmented states, each one's successor (or itself, if it has none), rewards and ends."""
    observations, rewards = column(arrays, "observations"), column(arrays, "rewards")
    count, size = observations.shape
    enters = column(arrays, "terminals") != 0  # In D4RL's layout, this says that s' is terminal.
    ends = enters | ("timeouts" in arrays and column(arrays, "timeouts") != 0)
    at_goal = np.zeros_like(ends)
    if "masks" in arrays:  # In OGBench's it only ends a trajectory, and a 0 here says s is a goal.
        stops = column(arrays, "masks") == 0
        at_goal, enters = stops & (rewards == 0), stops & (rewards != 0)  # The last pay, then stop.
        ends |= enters
    ends[-1] = True
    # A trajectory's last s' gets a row after all others, if it is known or known to be terminal.
    added, following = enters, observations
    if "next_observations" in arrays:
        added, following = ends, column(arrays, "next_observations")
        ends[:-1] |= (following[:-1] != observations[1:]).any(1)  # a jump, flagged or not
    following = following[added]
    states = np.empty((count + len(following), size + 1), np.float32)
    np.concatenate([observations, following], out=states[:, :-1])
    states[:, -1] = FLAG * np.concatenate([at_goal, enters[added]])
    successors = np.arange(len(states))
    successors[:count][~ends & ~at_goal] += 1
    successors[:count][added & ~at_goal] = np.arange(count, len(states))[~at_goal[added]]
    return states, successors, rewards, ends


def measure_units(data: "Dataset", moves: np.ndarray) -> Units:
    states, next_rows = data.states.numpy(), data.successors.numpy()[moves]
    centre, scale, stride = np.ones((3, states.shape[1]), np.float32)
    binary = np.zeros(states.shape[1], bool)
    for index, values in enumerate(states.T[:-1]):  # one at a time, to spare memory
        here, there = values[moves].astype(np.float64), values[next_rows]
        low, high = min(here.min(), there.min()), max(here.max(), there.max())
        binary[index] = low < high and all(np.isin(x, [low, high]).all() for x in (here, there))
        centre[index] = (low + high) / 2 if binary[index] else here.mean()
        if binary[index]:
            scale[index] = (high - low) / 2 / BIT
        elif low < high:  # Spikes and idle sensors must not tower over the rest.
            scale[index] = max(here.std(), (high - low) / 20, data.scale_floor)
        move = np.std(there - here) / scale[index]
        stride[index] = np.clip(2 * move, 0.02, max(1, move / 2))  # so that rare moves stand out
    low, high = data.actions.numpy().min(0), data.actions.numpy().max(0)
    rescaled = (low < -1) | (high > 1) | (high - low < data.least_action_span)
    middle = np.where(rescaled, (low + high) / 2, 0)
    reach = np.where(rescaled, np.maximum((high - low) / 2, 1e-9), 1)
    rewards = data.rewards.numpy()[moves]
    reward_scale = float(np.abs(rewards).mean(dtype=np.float64)) or 1.0
    mean_reward = float(rewards.mean(dtype=np.float64)) / reward_scale
    vectors = map(torch.tensor, (centre[:-1], scale[:-1], middle, reach, stride, binary))
    terminal_rate = float((states[next_rows, -1] > 0).mean())
    return Units._make([*vectors, reward_scale, mean_reward, terminal_rate, data.layout])


class Dataset:
    """Augmented states, each linked to the next. `arrays` is in D4RL's layout or OGBench's."""

    def __init__(self, arrays: Mapping, *, origin: str = "arrays", scale_floor: float = 0.0):
        keys = "observations actions rewards next_observations terminals timeouts masks"
        if HAS_EXTRAS:  # They check the arrays, and know more layouts and names.
            arrays = optional(".formats").flat_arrays(arrays)
        elif unread := set(arrays) - set(keys.split()):
            warnings.warn(f"without uhm_extras, the keys {unread} stay unread", stacklevel=2)
        states, successors, rewards, ends = link_rows(arrays)
        actions = column(arrays, "actions")
        require(len(actions) == len(rewards) == len(ends), "the arrays differ in length")
        digest = hashlib.sha256(f"{scale_floor:g}".encode())
        for array in (states, successors, actions, rewards):
            digest.update(array.data)
        self.summary = {"origin": origin, "rows": len(ends), "fingerprint": digest.hexdigest()[:16]}
        self.summary["terminal_rows"] = int(np.count_nonzero(states[:, -1]))
        self.states, self.successors = torch.from_numpy(states), torch.from_numpy(successors)
        self.actions, self.rewards, self.ends = map(torch.tensor, (actions, rewards, ends))
        self.scale_floor, self.layout = scale_floor, arrays.get("layout", {})
        self.least_action_span = 0.1 if "masks" in arrays else 1.8  # OGBench's are in [-1, 1].
        self.index()

    def index(self, goal_steps: int = 10) -> None:
        """Measure the units, and find the rows to draw from."""
        successors, terminal = self.successors.numpy(), self.states[:, -1].numpy() > 0
        moves = np.flatnonzero(successors != np.arange(len(successors)))
        require(len(moves), "the data holds no transition: no row has a next state")
        self.units = measure_units(self, moves)
        goals = np.flatnonzero(terminal[: len(self.actions)])  # They stay, to teach their 0.
        self.rows = torch.from_numpy(np.concatenate([moves, goals]))
        ahead = moves
        for _ in range(goal_steps):
            ahead = successors[ahead]
        self.goal_rows = torch.from_numpy(moves[terminal[ahead]])
        switches = (self.states[:, self.units.binary] == self.states[0, self.units.binary]).numpy()
        flips = (switches != switches[successors]).any(1)
        near_flips = flips | flips[successors] | np.roll(flips, 1)
        self.flip_rows = torch.from_numpy(moves[near_flips[moves]])

    def to(self, device: str) -> Self:
        tensors = {name: value for name, value in vars(self).items() if torch.is_tensor(value)}
        vars(self).update({name: value.to(device) for name, value in tensors.items()})
        return self

    def batch(self, rows: Tensor) -> Batch:
        next_rows = self.successors[rows]
        here, there = self.states[rows], self.states[next_rows]
        recorded = next_rows.clamp(max=len(self.actions) - 1)  # An added row has no action.
        transition = here[:, :-1], self.actions[rows], self.rewards[rows], there[:, :-1]
        batch = Batch(*transition, terminals=there[:, -1], next_actions=self.actions[recorded])
        batch.has_next_action = next_rows == recorded
        batch.absorbed = here[:, -1] > 0
        vars(batch)["source"] = self, rows  # for a future that reads on along the trajectory
        return batch

    def sample(self, agent: Agent) -> Batch:
        """A random batch. Rare moments decide a task, and a short run needs extra ones."""
        args, device = agent.args, self.rows.device
        rows = self.rows[torch.randint(len(self.rows), (args.batch_size,), device=device)]
        shares = args.flip_fraction, args.goal_fraction
        for pool, share in zip([self.flip_rows, self.goal_rows], shares, strict=True):
            if len(pool) and share:
                drawn = pool[torch.randint(len(pool), rows.shape, device=device)]
                rows = torch.where(torch.rand(rows.shape, device=device) < share, drawn, rows)
        return self.batch(rows)


def make_env(env_id: str, task: int | None = None, **options: Any) -> Any:
    """An OGBench task, or any other Gymnasium environment."""
    gymnasium, _ = optional("gymnasium"), optional("ogbench")
    if ogbench_defaults(env_id):
        env_id = env_id.rsplit("-", 1)[0] + (f"-singletask-task{task}-v0" if task else "-v0")
    try:
        env = gymnasium.make(env_id, disable_env_checker=True, **options)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"cannot make the environment {env_id}: {error}") from error
    if env_id.startswith(("antmaze-", "antsoccer-")) and optional("mujoco").mj_version() >= 350:
        env.unwrapped.model.geom_margin /= 2  # From 3.5 on, two margins add up. In the data, not.
    return env


def read_ogbench(path: Path, settings: Settings, env: Any) -> Dataset:
    with np.load(path, allow_pickle=False) as file:
        labels = {key: file[key] for key in ("qpos", "button_states") if key in file}
        arrays = {key: file[key] for key in ("observations", "actions", "terminals")}
    optional("ogbench.relabel_utils").relabel_dataset(settings.env_id, env, labels)
    arrays["masks"] = labels["masks"]
    arrays["rewards"] = labels["rewards"].clip(-1 if settings.reward == "sparse" else None, 0)
    if settings.dataset_episodes:
        rows = np.flatnonzero(arrays["terminals"])[: settings.dataset_episodes][-1] + 1
        arrays = {key: array[:rows] for key, array in arrays.items()}
    origin = "regenerated" if "-regenerated-" in path.name else "official"
    return Dataset(arrays, origin=origin, scale_floor=0.05)


# ----- Speed, evaluation and training -------------------------------------------------------------


def updates(update: Callable[..., Any], losses: Any, compile: bool, capture: bool) -> Iterator[Any]:
    """The results of update(losses), for ever. A speed-up that fails is left out."""
    if compile:
        with attempt("compilation"):
            torch.compiler.reset()  # Each agent needs its own graph, and torch allows only eight.
            compiled = torch.compile(losses, fullgraph=True, dynamic=False)
            yield update(compiled)
            losses = compiled
    if capture:  # Small networks spend their time on launching kernels, which a graph spares them.
        with attempt("a CUDA graph"):
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            for _ in range(3):  # Lazy set-up must be over, on the same stream, before the capture.
                torch.cuda.synchronize()
                with torch.cuda.stream(stream):
                    metrics = update(losses)
                torch.cuda.synchronize()
                yield metrics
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
    try:
        yield
    except Exception as error:
        torch.set_rng_state(random_state)
        print(f"warning: training without {speed_up}: {error!r:.200}", file=sys.stderr)


def evaluate(agent: Agent, env: Any, episodes: int) -> dict[str, float]:
    """The mean return, and any rate of success: at the last step, and at any step."""
    total, successes, space = 0.0, [], env.action_space  # OGBench builds one at each look.
    for episode in range(episodes):
        entropy = np.random.SeedSequence([agent.args.seed, int(agent.step), episode])
        np.random.seed(seed := int(entropy.generate_state(1)[0]))  # Mazes use the global one.
        space.seed(seed)
        (observation, _), done, flags = env.reset(seed=seed), False, []
        plan: list[np.ndarray] = []
        while not done:
            plan = plan or list(agent.plan(observation))
            action = plan.pop(0).clip(space.low, space.high)
            require(np.isfinite(action).all(), "the agent's action is not finite")
            observation, reward, terminated, truncated, info = env.step(action)
            total, done = total + float(reward), terminated or truncated
            flags.append(info.get("success", info.get("is_success")))
        successes.append(flags)
    scores = {"return": total / episodes, "episodes": episodes}
    if any(flag is not None for flags in successes for flag in flags):
        scores["success"] = sum(bool(flags[-1]) for flags in successes) / episodes
        if not agent.args.task:  # On OGBench, only the last step counts.
            scores["success_ever"] = sum(map(any, successes)) / episodes
    return scores


class Run(contextlib.ExitStack):
    """A run and its folder. The checkpoint holds the log too, so the two cannot drift apart."""

    def open(self, args: Args, data: Any, env: Any = None, **parts: type) -> None:
        self.args = resolve(args)
        env_id, task, device = self.args.env_id or "", self.args.task, self.args.device
        require(data is not None or args.dataset or task, "give an OGBench --env-id, or --dataset")
        self.env = (env or env_id) and self.enter_context(env() if env else make_env(env_id, task))
        self.dataset = data if isinstance(data, Dataset) else self.read_data(data)
        self.state: dict[str, Any] = {"data": self.dataset.summary, "log": []}
        name = f"{env_id or 'own-data'}-task{task or 0}-seed{args.seed}"
        self.folder = Path(args.run_dir or f"runs/{name}").expanduser()
        self.checkpoint, self.args.run_dir = self.folder / "checkpoint.pt", str(self.folder)
        self.rng = torch.random if device == "cpu" else torch.cuda
        self.enter_context(torch.cuda.device(-1 if device == "cpu" else device))
        torch.manual_seed(self.args.seed)
        self.agent = Agent(self.args, self.dataset.units, **parts)
        if self.checkpoint.exists():
            self.restore(read_checkpoint(self.checkpoint), parts)
        self.step = int(self.agent.step)

    def read_data(self, arrays: Any) -> Dataset:
        if arrays is not None:
            return Dataset(arrays)
        if self.args.dataset is not None:
            with np.load(path := Path(self.args.dataset).expanduser(), allow_pickle=False) as file:
                return Dataset(file, origin=f"file {path.name}")
        path = Path(self.args.dataset_dir, f"{self.args.env_id}-v0.npz").expanduser()
        if not path.exists():
            optional("ogbench").download_datasets([path.stem], str(path.parent))
        return read_ogbench(path, self.args, self.env)

    def check_same_run(self, settings: dict[str, Any], data: dict[str, Any]) -> None:
        is_same = settings.items() <= plain(vars(self.agent.args)).items()
        require(is_same and data == self.state["data"], f"{self.folder} holds another run")

    def restore(self, saved: dict[str, Any], parts: dict[str, type]) -> None:
        require("run" in saved, f"{self.checkpoint} holds no run; use another --run-dir")
        self.check_same_run(saved["args"], saved["run"]["data"])
        self.agent = Agent(self.args, Units(**saved["units"]), **parts)
        self.agent.load_state_dict(saved["weights"])
        optimizer = self.agent.optimizer
        optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["optimizer"]["state"]})
        self.rng.set_rng_state(saved["rng"])
        self.state = saved["run"]

    def save(self) -> None:
        self.check_finite()
        optimizer, rng = self.agent.optimizer.state_dict(), self.rng.get_rng_state()
        self.agent.save(self.checkpoint, optimizer=optimizer, rng=rng, run=self.state)
        lines = "".join(json.dumps(row) + "\n" for row in self.state["log"])
        write_whole(self.folder / "metrics.jsonl", lines.encode())
        self.saved_at = time.monotonic()

    def check_finite(self) -> None:
        if not all(weight.isfinite().all() for weight in self.agent.parameters()):
            problem = f"the loss became non-finite by update {self.step}; lower --learning-rate"
            raise FloatingPointError(f"{problem}. The last good checkpoint is {self.checkpoint}")

    def record(self, metrics: Metrics) -> None:
        """Log, evaluate and save, as far as these are due after an update."""
        self.step += 1
        episodes, is_last = self.episodes_at(self.step), self.step == self.args.total_steps
        if is_last or episodes or self.step % self.args.log_every == 0:
            self.check_finite()
            self.report({"step": self.step} | {k: x.item() for k, x in metrics.items()}, episodes)
        every = self.args.checkpoint_every
        is_due = self.step % every == 0 if every else time.monotonic() > self.saved_at + 180
        if is_last or is_due:
            self.save()

    def episodes_at(self, step: int) -> int:
        """The last three evaluations make the score. The others only draw the curve."""
        steps = range(self.args.eval_every, self.args.total_steps, self.args.eval_every)
        if not self.env or (step not in steps and step < self.args.total_steps):
            return 0
        return min(self.args.eval_episodes, 10) if step in steps[:-2] else self.args.eval_episodes

    def report(self, row: dict[str, Any], episodes: int) -> None:
        if episodes:  # For one observation, a CPU is quicker than the way to a GPU and back.
            row |= evaluate(copy.deepcopy(self.agent).cpu(), self.env, episodes)
        self.state["log"].append(row)
        with (self.folder / "metrics.jsonl").open("a") as file:
            print(json.dumps(row), file=file)
        shown = ["step", "critic_loss", "q_mean", "updates_per_second", "success", "return"]
        print(", ".join(f"{key} {round(row[key], 3)}" for key in shown if key in row), flush=True)

    def finish(self) -> dict[str, Any]:
        last = [row for row in self.state["log"] if "return" in row][-3:]
        keys = [key for key in ("success", "success_ever", "return") if last and key in last[0]]
        score = {key: float(np.mean([row.get(key, 0) for row in last])) for key in keys}
        summary = ", ".join(f"{key} {value:.4g}" for key, value in score.items()) or "not evaluated"
        print(f"score   {summary} (the mean of the last {len(last)} evaluations)")
        return score | {"evaluations": len(last)}


def train(args: Args, dataset: Any = None, **options: Any) -> Agent:
    """Train an agent, or continue the run in its folder. docs/runs.md lists the options."""
    wanted = [args.track, args.time_limit, args.holdout_episodes, options.get("callback")]
    wanted += [args.dataset_episodes, args.reward] if args.dataset or dataset else []
    with optional(".runs").FullRun() if HAS_EXTRAS or any(wanted) else Run() as run:
        run.open(args, dataset, **options)
        agent, settings, data = run.agent, run.args, run.dataset.to(run.args.device)
        if run.step < settings.total_steps:
            run.save()
            compile = settings.compile and settings.total_steps >= 20_000  # It takes a minute.
            update = lambda losses: agent.update(data.sample(agent), losses)  # noqa: E731
            results = updates(update, agent.losses, compile, capture=agent.step.is_cuda)
            while run.step < settings.total_steps:
                run.record(next(results))
        run.finish()
    return agent


def main() -> None:
    if "--version" in sys.argv:
        return print(f"uhm {__version__}")
    try:
        train(optional("tyro").cli(Args))
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to continue.", file=sys.stderr)
        sys.exit(130)
    except (InputError, FloatingPointError, OSError, MemoryError, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    sys.modules["uhm"] = sys.modules[__name__]  # The extras must not import a second copy.
    main()
