"""What recorded rows can say about an agent, with no simulator."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from uhm import Agent, Batch, augment
from uhm_extras.agents.extended import has_model
from uhm_extras.data.linking import Episodes

NEIGHBOURS = 50  # the states whose actions stand for the data's, at one state
NEARBY = 50  # Rows this close in the file are one stretch of an episode, and no other witness.


@contextlib.contextmanager
def same_noise(agent: Agent) -> Iterator[None]:
    """Figures repeat, and training's random stream is left alone."""
    with torch.no_grad(), torch.random.fork_rng([agent.step.device] if agent.step.is_cuda else []):
        torch.default_generator.manual_seed(0)
        if agent.step.is_cuda:
            torch.cuda.manual_seed(0)
        yield


def spread_over(rows: Tensor, most: int) -> Tensor:
    return rows[:: len(rows) // most + 1]


def rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def standard_rows(agent: Agent, dataset: Episodes, rows: Tensor) -> Batch:
    return agent.standardise(dataset.batch(rows.to(dataset.rows.device)))


def futures(agent: Agent, observation: Tensor, action: Tensor, n: int, samples: int) -> Tensor:
    """(samples, B, S), in standard units."""
    state = augment(observation, torch.zeros_like(action[:, 0])).repeat(samples, 1)
    horizon = torch.full_like(state[:, 0], n)
    x1 = agent.generate(torch.randn_like(state), state, action.repeat(samples, 1), horizon)
    return x1.unflatten(0, (samples, -1))


def has_horizon_model(agent: Agent) -> bool:
    """GHM's model is of a mixture of horizons, which no recorded step shows."""
    return getattr(agent.args, "algo", "uhm") in ("uhm", "mbtd")


def bellman_errors(agent: Agent, dataset: Episodes, rows: Tensor) -> Tensor:
    """Q(s, a) - r - γ Q(s', π(s')), in the user's units."""
    batch = standard_rows(agent, dataset, rows)
    following = agent.actor.act(batch.next_observation, agent.critic)
    ahead = agent.critic(batch.next_observation, following).mean(0) * (batch.terminal == 0)
    q = agent.critic(batch.observation, batch.action).mean(0)
    return (q - agent.settings.gamma * ahead) * agent.units.reward_scale - dataset.rewards[rows]


def held_out_errors(agent: Agent, dataset: Episodes, rows: Tensor) -> dict[str, float]:
    """The training losses, and errors whose units do not depend on the run's settings."""
    rows = rows.to(agent.step.device)
    with same_noise(agent):
        batch = standard_rows(agent, dataset, rows)
        progress = agent.step / agent.args.total_steps
        _, metrics = agent.losses(batch, agent.draw_noise(len(rows)), progress)
        errors = {name: float(x) for name, x in metrics.items() if name.endswith("_loss")}
        del errors["actor_loss"]
        errors.pop("step_loss", None)  # a single row's
        action = agent.actor.act(batch.observation, agent.critic)
        errors["cloning_error"] = float((action - batch.action).square().sum(-1).mean())
        errors["value_error"] = rms(bellman_errors(agent, dataset, rows))
        if has_model(agent):
            errors["reward_error"] = errors["reward_loss"] ** 0.5 * agent.units.reward_scale
    errors |= model_fit(agent, dataset, rows)
    return {f"holdout_{name}": error for name, error in errors.items()}


def model_fit(agent: Agent, dataset: Episodes, rows: Tensor) -> dict[str, float]:
    """One step's RMS error, over that of "nothing moves"."""
    with same_noise(agent):
        batch = standard_rows(agent, dataset, rows)
        goes_on = batch.terminal == 0
        if not (has_horizon_model(agent) and goes_on.any()):
            return {}
        here, there = batch.observation[goes_on], batch.next_observation[goes_on]
        guess = futures(agent, here, batch.action[goes_on], 1, 4)[..., :-1].mean(0)
        return {"model_error": rms(guess - there) / (rms(here - there) + 1e-9)}


def outside_share(agent: Agent, dataset: Episodes, rows: Tensor) -> float:
    """How often the policy's action is unlike any that the data took in the nearest states.

    Unlike means farther than 99% of the data's own actions are, or outside their range.
    """
    rows, known = spread_over(rows, 500), spread_over(dataset.rows, 20_000)
    observation, others = (agent.observations(dataset.states[x, :-1]) for x in (rows, known))
    distances = torch.cdist(observation, others)
    distances += 1e9 * ((rows[:, None] - known).abs() < NEARBY)
    nearest = known[distances.topk(min(NEIGHBOURS, len(known)), largest=False).indices]
    taken = agent.actions(dataset.actions[nearest])

    def gap(action: Tensor) -> Tensor:
        return (taken - action[:, None]).norm(dim=-1).amin(1)

    chosen = agent.actor.act(observation, agent.critic)
    usual = gap(agent.actions(dataset.actions[rows])).quantile(0.99).clamp(min=0.1)
    low, high = agent.actions(dataset.actions[known]).aminmax(dim=0)
    is_beyond = ((chosen < low - 0.1) | (chosen > high + 0.1)).any(1)
    return float(((gap(chosen) > usual) | is_beyond).float().mean())
