"""uhm.Agent with the aids for a user's own data, and our extensions. Settings turn each on."""

import warnings
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

import uhm
from uhm import BIT, FLAG, Actor, Agent, Batch, Metrics, Noise, Row, Settings, Units, require
from uhm_extras.agents import waves
from uhm_extras.agents.caution import cautious
from uhm_extras.agents.chances import ChanceFlow
from uhm_extras.agents.cliffs import Cliffs
from uhm_extras.agents.features import with_features
from uhm_extras.agents.given import Given
from uhm_extras.agents.guided import GuidedFlow
from uhm_extras.agents.walkers import Walked, Walkers
from uhm_extras.chunks import joints, landmarks
from uhm_extras.chunks.heads import Heads
from uhm_extras.data.units import Forgiving, holds_an_action, layout_of, vectors
from uhm_extras.settings import AllSettings, all_settings

SOURCES = sorted(
    file for name in ("agents", "chunks") for file in Path(__file__).parents[1].glob(f"{name}/*.py")
)
SOURCE = "".join(file.read_text("utf-8") for file in SOURCES)


class Extended(Agent):
    """With chunks, `value` and `predict` take whole ones, (N, chunk, A), and n counts chunks."""

    settings: AllSettings
    flow: Any
    code = f"{Agent.code}-{sha256(SOURCE.encode()).hexdigest()[:4]}"
    algo = "uhm"
    has_model = True
    futures_are_logged = False  # The data's own states need no caution.

    def __init__(self, args: Settings, units: Units, **parts: Any):
        args = all_settings(args)
        self.layout = layout = layout_of(units)
        problem = f"--algo {args.algo} is not the class {type(self).__name__}"
        require(args.algo == self.algo, f"{problem}: use uhm_extras.agents.make_agent(args, units)")
        problem = f"the agent plans {args.chunk} actions, and the data's rows hold {layout.chunk}"
        require(args.chunk == layout.chunk, f"{problem}: see uhm_extras.chunks.chunked")
        problem = f"the chunks have gamma {layout.gamma}, not {args.gamma}"
        require(layout.gamma in (None, args.gamma), problem)
        if args.policy:
            is_whole = not (args.hide_joints or layout.chunk > 1 or layout.origin)
            problem = "chunks, hidden joints, or observations that float32 cannot hold"
            require(is_whole, f"a given policy cannot be valued with {problem}")
        if args.hide_joints:
            units = joints.hidden(units, args.env_id or "")

        self.has_own_actor = "actor" in parts
        super().__init__(args, units, **parts)
        if holds_an_action(units):
            self.actions = Forgiving(units.action_centre, units.action_scale)
        self.has_payoffs = isinstance(self.flow, ChanceFlow)
        self.rounded = nn.Buffer(units.binary & args.rounds, persistent=False)
        # The least and the most so far: of states, of rewards of steps that go on, of all rewards.
        self.seen = nn.Buffer(torch.zeros(2, len(units.stride) + 1))
        size = self.settings.observation_dim
        self.cliffs = Cliffs(size) if args.cliffs and args.terminal_flag else None
        has_walkers = args.walkers and self.algo == "uhm"  # Its future is one call of its model.
        self.walkers = Walkers(args.walkers, size) if has_walkers else None
        self.to(args.device, torch.float32)
        self.eval()  # A user's actor may have dropout or batch norm, which only its loss may use.

    def refuse_extras(self, settings: Settings, units: Units) -> None:
        """It takes any."""

    @property
    def args(self) -> Settings:
        args = super().args
        args.gamma = self.layout.gamma or args.gamma  # of a step, where the networks' is of a chunk
        return args

    def choose_parts(self, settings: Any, units: Units, given: Row) -> Row:
        settings.gamma **= settings.chunk
        parts = super().choose_parts(settings, units, {})
        actor: Any = given.get("actor", Actor)
        if settings.policy:
            require(actor is Actor, "a given policy replaces the actor, so it cannot go with yours")
            actor = Given
            settings.action_noise = None  # A given policy is valued as it is.
        elif settings.heads > 1:
            require(actor is Actor, "--heads replaces the actor, so it cannot go with your own")
            actor = Heads

        features: Callable | None = None
        if settings.landmarks:
            problem = "--landmarks needs an actor that subclasses uhm.Actor"
            require(issubclass(actor, Actor | Given), problem)
            features = partial(landmarks.WithLandmarks, settings.env_id or "", units)
        elif settings.waves and settings.observation_dim <= waves.LARGEST:
            features = partial(waves.WithWaves, settings.observation_dim)
        if features:
            parts["critic"] = partial(with_features, parts["critic"], features, settings.action_dim)
            if issubclass(actor, Actor):
                actor = partial(with_features, actor, features, 0)

        if flow := {"chances": ChanceFlow, "guided": GuidedFlow}.get(settings.flow_output):
            parts["flow"] = partial(flow, units)
        return parts | given | {"actor": actor}

    # ----- The update -----

    def standardise(self, batch: Batch) -> Batch:
        problem = "float32 cannot hold this data's observations, so a Batch must be a Dataset's"
        require(hasattr(batch, "source") or not self.layout.origin, problem)
        batch = super().standardise(batch)
        return self.flow.split_payoffs(batch, self.seen) if self.has_payoffs else batch

    def prepare(self, batch: Batch) -> Batch:
        reward = batch.reward / self.units.reward_scale
        state = self.observations(batch.next_observation)
        seen = torch.cat([self.seen, torch.column_stack([state, reward * ~batch.terminal, reward])])
        self.seen.copy_(torch.stack(seen.aminmax(dim=0)))  # in place, for a CUDA graph
        if self.cliffs:
            self.cliffs.observe(self.observations(batch.observation), state, batch)
        batch = super().prepare(batch)
        if self.walkers:
            self.walkers.advance(self, cast(Walked, batch))
        return batch

    def capturable_update(self, batch: Batch, losses: Any = None) -> Metrics:
        if not self.has_own_actor:
            return super().capturable_update(batch, losses)
        self.actor.train()
        try:
            metrics = super().capturable_update(batch, losses)
        finally:
            self.actor.eval()
        for followed, online in zip(self.ema.actor.buffers(), self.actor.buffers(), strict=True):
            followed.copy_(online)
        return metrics

    def losses(self, batch: Batch, noise: Noise, progress: Tensor) -> tuple:
        loss, metrics = super().losses(batch, noise, progress)
        if not self.has_model:
            del metrics["model_loss"], metrics["step_loss"], metrics["reward_loss"]  # constants
        if hasattr(batch, "walker_target"):
            walked = cast(Walked, batch)
            q = self.critic(walked.walker_observation, walked.walker_action)
            loss = loss + (q - walked.walker_target).square().mean() / 2
        return loss, metrics

    def generate(self, x0: Tensor, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        if self.has_payoffs:  # Its flag has a second height, for the best that an ending pays.
            x = self.ema.flow.sample(x0, state, action, n)
            x = uhm.augment(x[..., :-1], x[..., -1] / FLAG * self.settings.terminal_flag)
        else:
            x = super().generate(x0, state, action, n)
        x = torch.where(self.rounded, BIT * x.sign(), x)
        if self.cliffs:
            has_fallen = self.cliffs(x[..., :-1])
            if not (self.settings.policy or self.settings.began_in):
                # Unless going on pays, an actor would seek out any side that seems to be an exit.
                has_fallen = has_fallen & (self.seen[:, -2].sum() > 0)
            x = uhm.augment(x[..., :-1], (x[..., -1] / FLAG).maximum(has_fallen))
        if self.settings.clip_futures:
            x = torch.cat([x[..., :-1].clamp(*self.seen[:, :-2]), x[..., -1:]], dim=-1)
        return x

    def worth(self, batch: Batch, noise: Noise, n: Tensor, x1: Tensor) -> tuple[Tensor, Tensor]:
        settings = self.settings
        reward, q = super().worth(batch, noise, n, x1)
        recurring, any_reward = self.seen[:, -2], self.seen[:, -1]
        if settings.clip_futures:
            reward = reward.clamp(*(recurring if self.has_payoffs else any_reward))
        if settings.clip_values:
            q = q.clamp(*torch.cat([recurring / (1 - settings.gamma), any_reward]).aminmax())
        if self.has_payoffs:  # An ending is a state that pays for ever.
            payoff = self.flow.payoff(x1, self.seen) / max(settings.gamma, 1e-9)
            reward, q = reward + (1 - settings.gamma) * payoff, q + payoff
        if settings.caution and not (settings.policy or self.futures_are_logged):
            q = cautious(q, x1, batch.next_observation)
        return reward, q

    def step_reward(self, observation: Tensor, action: Tensor) -> Tensor:
        """The reward net's, less any payoff that an ending's flag holds."""
        reward = self.reward(observation, action)[..., 0]
        return reward.clamp(*self.seen[:, -2]) if self.has_payoffs else reward

    def frozen_q(self, batch: Batch, action: Tensor) -> Tensor:
        q = super().frozen_q(batch, action)
        if self.settings.alpha_unit == "return":
            return q
        s, a = batch.observation[:64], batch.action[:64]  # How far does another action move Q?
        effect = (self.ema.critic(s, a) - self.ema.critic(s, a.roll(1, 0))).mean(0).abs().mean()
        is_unknown = (a == a[0]).all()  # Then Q's slope is noise, which must not be magnified.
        return q / (1e-4 + effect / self.critic.scale + is_unknown)

    # ----- Questions -----

    def read(self, observations: Any, actions: Any) -> tuple[Tensor, Tensor]:
        if self.layout.chunk > 1 and np.size(actions) % self.settings.action_dim == 0:
            actions = np.reshape(actions, (-1, self.settings.action_dim))
        return super().read(vectors(observations, self.units), actions)

    def plan(self, observations: Any) -> np.ndarray:
        actions = super().act(vectors(observations, self.units))
        chunk = self.layout.chunk
        return actions.reshape(*actions.shape[:-1], chunk, actions.shape[-1] // chunk)

    def act(self, observations: Any) -> np.ndarray:
        if self.layout.chunk > 1:
            problem = "act gives only the first action of a chunk, which scores worse"
            warnings.warn(f"{problem}: use `for action in agent.plan(observation)`", stacklevel=2)
        return self.plan(observations)[..., 0, :]

    def predict(self, observations: Any, actions: Any, n: Any) -> tuple:
        require(self.algo == "uhm", f"predict needs a horizon model, and {self.algo} trains none")
        futures, has_ended = super().predict(observations, actions, n)
        futures[..., self.units.observation_scale.isinf().numpy()] = np.nan  # hidden joints
        return (futures + self.layout.origin if self.layout.origin else futures), has_ended

    @torch.no_grad()
    def predict_reward(self, observations: Any, actions: Any) -> np.ndarray:
        """With what an ending may pay."""
        require(self.has_model, f"predict_reward needs a reward net, and {self.algo} trains none")
        if not self.has_payoffs:
            return super().predict_reward(observations, actions)
        observation, action = self.read(observations, actions)
        reward = self.step_reward(observation, action)
        reward += self.flow.mean_payoff(nn.functional.pad(observation, (0, 1)), action, self.seen)
        return reward.numpy(force=True) * self.units.reward_scale


def has_model(agent: Agent) -> bool:
    return getattr(agent, "has_model", True)
