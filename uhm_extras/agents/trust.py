"""A policy's value, and a range that says how far to trust it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from uhm import Agent
from uhm_extras.agents import audit
from uhm_extras.data.linking import Episodes, episode_ends

WALKS = 128
MOST_JUMPS = 300  # in a walk. The critic values what is left.
DOUBT = 0.05  # With this chance, a step off the data makes the rest of a walk unknown.
MARGIN = 0.03  # of the values' span, for the errors that all estimates share


@dataclass
class Estimate:
    """In the user's units."""

    value: float  # the critic's
    low: float
    high: float
    span: float  # of the values that the data's states have, and of 0
    walked: list[float]  # the model's own estimates
    off_data: float  # the share of a walk's weight that is unknown


def first_rows(dataset: Episodes) -> Tensor | None:
    """Among shuffled rows, each seems to begin an episode. Then only the data's own marks tell."""
    if dataset.marked_starts is not None:
        return dataset.marked_starts.to(dataset.ends.device)
    ends = episode_ends(dataset)
    is_cut = ends & (dataset.states[dataset.successors[: len(ends)], -1] == 0)
    return None if is_cut.sum() > len(ends) / 2 else ends.roll(1).nonzero()[:, 0]


def feasible_returns(dataset: Episodes, gamma: float) -> tuple[float, float]:
    rewards = dataset.rewards[dataset.rows]
    ends = dataset.states[dataset.successors[dataset.rows], -1] > 0
    low, high = torch.cat([rewards[~ends] / (1 - gamma), rewards[ends]]).aminmax()
    return float(low), float(high)


class Support:
    """Tells a state and action that is unlike the data's: far from all, or in a column's tail."""

    def __init__(self, agent: Agent, dataset: Episodes):
        rows = audit.spread_over(dataset.rows, 4000)
        batch = audit.standard_rows(agent, dataset, rows)
        self.known = torch.cat([batch.observation, batch.action], 1)
        some = slice(None, None, len(rows) // 500 + 1)
        distances = torch.cdist(self.known[some], self.known)
        is_nearby = (rows[some, None] - rows).abs() < min(audit.NEARBY, len(rows) // 4 + 1)
        self.usual = (distances + 1e9 * is_nearby).amin(1).quantile(0.99)
        self.low, self.high = self.known.quantile(self.known.new_tensor([0.001, 0.999]), dim=0)

    def lacks(self, observation: Tensor, action: Tensor) -> Tensor:
        rows = torch.cat([observation, action], 1)
        is_in_tail = ((rows < self.low - 0.01) | (rows > self.high + 0.01)).any(1)
        return is_in_tail | (torch.cdist(rows, self.known).amin(1) > self.usual)


def state_values(agent: Agent, observation: Tensor) -> Tensor:
    return agent.critic(observation, agent.actor.act(observation, agent.critic)).mean(0)


def walk(agent: Agent, here: Tensor, n: int, support: Support) -> tuple[float, float, float]:
    """Chain jumps of n steps, and sum the rewards on the way, with no critic until the end.

    It gives the return, the part of it that the data vouches for, and the weight of the rest.
    """
    gamma = agent.settings.gamma
    weight, trust = torch.ones(2, len(here), device=here.device)
    whole = vouched = unknown = torch.zeros_like(weight)
    for _ in range(MOST_JUMPS):
        action = agent.actor.act(here, agent.critic)
        lost = trust * support.lacks(here, action) * (1 - (1 - DOUBT) ** n)
        trust, unknown = trust - lost, unknown + weight * lost
        # One step on the way, drawn evenly, stands for the rewards of all n - 1.
        k = torch.randint(1, max(n, 2), weight.shape).to(weight)
        state = torch.nn.functional.pad(here, (0, 1))
        horizons = torch.cat([k, torch.full_like(k, n)])
        given = state.repeat(2, 1), action.repeat(2, 1), horizons
        between, there = agent.generate(torch.randn_like(given[0]), *given).chunk(2)
        passed = between[:, :-1]
        reward = audit.step_reward(agent, passed, agent.actor.act(passed, agent.critic))
        reward = (n - 1) * gamma**k * reward * (between[:, -1] == 0)
        reward += audit.step_reward(agent, here, action)
        reward += gamma ** (n - 1) * audit.payoff(agent, there)
        whole, vouched = whole + weight * reward, vouched + trust * weight * reward
        here, weight = there[:, :-1], weight * gamma**n * (there[:, -1] == 0)
        if weight.mean() < 0.01:
            break
    rest = weight * state_values(agent, here)
    whole, vouched = whole + rest, vouched + trust * rest
    return float(whole.mean()), float(vouched.mean()), float(unknown.mean())


def estimate(agent: Agent, dataset: Episodes) -> Estimate:
    """Over the episodes' first states. With no model to check it by, anything feasible may hold."""
    firsts = first_rows(dataset)
    firsts = audit.spread_over(dataset.rows if firsts is None else firsts, 10_000)
    scale = agent.units.reward_scale
    with audit.same_noise(agent):
        starts = agent.observations(dataset.states[firsts, :-1])
        value = float(state_values(agent, starts).mean()) * scale
        if not audit.has_horizon_model(agent):
            lowest, highest = feasible_returns(dataset, agent.settings.gamma)
            return Estimate(value, min(lowest, value), max(highest, value), highest - lowest, [], 1)

        logged = dataset.states[audit.spread_over(dataset.rows, 4000), :-1]
        values = scale * state_values(agent, agent.observations(logged))
        worst, best = min(float(values.min()), 0), max(float(values.max()), 0)
        starts = starts[torch.linspace(0, len(starts) - 1, WALKS).long()]
        jumps = {1, agent.final_k_max if getattr(agent, "algo", "uhm") == "uhm" else 1}
        support = Support(agent, dataset)
        walks = [walk(agent, starts, n, support) for n in sorted(jumps)]
    low = min(value, *(scale * vouched + unknown * worst for _, vouched, unknown in walks))
    high = max(value, *(scale * vouched + unknown * best for _, vouched, unknown in walks))
    span, walked = best - worst, [scale * whole for whole, _, _ in walks]
    low, high = min(low, *walked) - MARGIN * span, max(high, *walked) + MARGIN * span
    return Estimate(value, low, high, span, walked, max(unknown for *_, unknown in walks))


def policy_value(agent: Agent, dataset: Episodes) -> dict[str, float]:
    """For a row of the log."""
    found = estimate(agent, dataset)
    with audit.same_noise(agent):
        share = audit.outside_share(agent, dataset, dataset.rows)
    bounds = {"policy_value_low": found.low, "policy_value_high": found.high}
    return {"policy_value": found.value, **bounds, "outside_share": share}


def value_line(row: dict[str, float], dataset: Episodes) -> str:
    states = "the data's first states"
    if first_rows(dataset) is None:
        states = "all of the data's states, since it marks no first states"
    value, share = f"{row['policy_value']:.4g}", row["outside_share"]
    if "policy_value_low" in row:  # An earlier release's log has no range.
        value += f" (from {row['policy_value_low']:.4g} to {row['policy_value_high']:.4g})"
    outside = f"{share:.0%} of the policy's actions lie outside the data's"
    if share > 0.5:
        return f"value   a guess, since {outside}: {value} over {states}"
    return f"value   {value} over {states}; {outside}"
