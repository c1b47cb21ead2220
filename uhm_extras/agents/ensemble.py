"""A policy's value from a log: one-step models each walk with it, and their spread is its range.

A member is a Gaussian regression of the move and the reward, with a head for endings. It is no
horizon model, which belongs to one policy: one fit here serves every policy.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import uhm
from uhm_extras.agents.audit import NEARBY, spread_over
from uhm_extras.agents.cliffs import sides
from uhm_extras.agents.given import policy_of
from uhm_extras.data.linking import Episodes, episode_ends, view_of

MEMBERS, WALKS, UPDATES, BATCH = 7, 64, 2500, 128
MOST_ROWS = 200_000  # that go on. The updates could not use more.
MOST_STEPS = 2000  # of a walk. Its last reward stands for the rest.
SHARPNESS = 4  # An ending has a sharp edge, which unscaled logits take long to reach.
LOSS_OF_TRUST = 0.05  # the share of the rest of a walk that each step off the data makes unknown
Policy = Callable[[Tensor], Tensor]


@dataclass
class Estimate:
    """A mean discounted return, in the log's units."""

    value: float
    low: float
    high: float
    unknown: float  # the share of the value's weight that lies after the walks have left the data


class Members(nn.Module):
    """An MLP for each member, as one batched product. A linear path beside it extrapolates well."""

    def __init__(self, *sizes: int):
        super().__init__()
        self.weights = nn.ParameterList(
            torch.empty(MEMBERS, outputs, inputs).uniform_(-1, 1) / inputs**0.5
            for inputs, outputs in itertools.pairwise(sizes)
        )
        self.weights[-1].data *= 0.1
        self.biases = nn.ParameterList(torch.zeros(MEMBERS * size) for size in sizes[1:])
        self.linear = nn.Parameter(torch.zeros(MEMBERS, sizes[-1], sizes[0]))

    def forward(self, inputs: Tensor) -> Tensor:
        x = inputs
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = nn.functional.silu(x) if index else x
            x = torch.baddbmm(bias.view(MEMBERS, 1, -1), x, weight.mT)
        return torch.baddbmm(x, inputs, self.linear.mT)

    def fit(self, loss: Callable[[], Tensor], updates: int) -> None:
        optimizer = uhm.Soap(self.parameters(), fused=True)
        for step in range(1, updates + 1):
            rate = 8e-3 * min(1, step / 50) * (1 - step / (updates + 1))
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            optimizer.refresh(step)
            for weight in self.weights:
                weight.data *= 1 - 0.1 * rate  # The decay favours the linear path.
        self.requires_grad_(False)


def scaler_of(rows: Tensor) -> uhm.Scaler:
    low, high = rows.aminmax(dim=0)
    spread = rows.std(0, correction=0).maximum((high - low) / 20)
    return uhm.Scaler(rows.mean(0), spread.maximum(1e-4 * high.abs()).clamp(min=1e-9))


def draw(rows: Tensor, count: int) -> Tensor:
    return rows[torch.randint(len(rows), (MEMBERS, count))]


def first_rows(dataset: Episodes) -> Tensor | None:
    """Among shuffled rows, each seems to begin an episode. Then only the data's own marks tell."""
    if dataset.marked_starts is not None:
        return dataset.marked_starts
    ends = episode_ends(dataset)
    is_cut = ends & (dataset.states[dataset.successors[: len(ends)], -1] == 0)
    return None if is_cut.sum() > len(ends) / 2 else ends.roll(1).nonzero()[:, 0]


def start_rows(dataset: Episodes) -> Tensor:
    firsts = first_rows(dataset)
    return dataset.rows if firsts is None else firsts


def states_valued(dataset: Episodes) -> str:
    if first_rows(dataset) is None:
        return "all of the data's states, since it marks no first states"
    return "the data's first states"


class Ensemble:
    """It learns as it is made, on the CPU."""

    def __init__(self, dataset: Episodes, seed: int):
        with uhm.isolated(seed):
            self.learn(view_of(dataset))

    def learn(self, dataset: Episodes) -> None:
        rows = dataset.rows[dataset.successors[dataset.rows] != dataset.rows]
        ends = dataset.states[dataset.successors[rows], -1] > 0
        # Where every step ends, moves are learned from those steps, and never taken.
        living_rows = spread_over(rows if ends.all() else rows[~ends], MOST_ROWS)
        living, ending = dataset.batch(living_rows), spread_over(rows[ends], MOST_ROWS)
        self.starts = dataset.states[start_rows(dataset), :-1]
        self.size = self.starts.shape[1]

        pairs = torch.cat([living.observation, living.action], 1)
        outcomes = torch.column_stack([living.next_observation - living.observation, living.reward])
        last_pairs = torch.cat([dataset.states[ending, :-1], dataset.actions[ending]], 1)
        self.inputs, self.outcomes = scaler_of(pairs), scaler_of(outcomes)
        self.rewards, self.prizes = living.reward, dataset.rewards[ending]
        self.reward_range, self.mean_reward = self.rewards.aminmax(), dataset.rewards[rows].mean()
        self.ending_rate = float(ends.float().mean())
        self.learn_moves(self.inputs(pairs), self.outcomes(outcomes))
        if len(ending):
            self.learn_endings(self.inputs(pairs), self.inputs(last_pairs))
        self.learn_extent(torch.cat([pairs, last_pairs]), torch.cat([living_rows, ending]))

    def step(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the spread of the move and the reward, in standard units."""
        mean, raw = self.moves(inputs).chunk(2, -1)
        return mean, (nn.functional.softplus(raw + 5).clamp(max=8) - 6).exp()

    def learn_moves(self, inputs: Tensor, outcomes: Tensor) -> None:
        self.moves = Members(inputs.shape[1], 96, 96, 96, 2 * outcomes.shape[1])

        def loss() -> Tensor:
            rows = draw(torch.arange(len(inputs)), BATCH)
            mean, spread = self.step(inputs[rows])
            surprise = ((outcomes[rows] - mean) / spread).square() / 2 + spread.log()
            return (spread.detach() * surprise).mean()  # Unweighted, it would give up on hard rows.

        self.moves.fit(loss, UPDATES)
        # Members err alike where the world has chance, and each in its own way where they misfit.
        rows = spread_over(torch.arange(len(inputs)), 2000)
        means = self.step(inputs[rows].expand(MEMBERS, -1, -1))[0]
        error = (means - outcomes[rows]).square().mean(0).median(0).values
        own_share = means.var(0).median(0).values / (error + 1e-12)
        self.has_chance = own_share < 0.05

    def arrival(self, inputs: Tensor, mean: Tensor) -> Tensor:
        """Where a step should lead, and its action: what decides whether it ends."""
        move = self.outcomes.undo(mean)[..., :-1] / self.inputs.scale[: self.size]
        return inputs + nn.functional.pad(move, (0, inputs.shape[-1] - self.size))

    def learn_endings(self, living: Tensor, ending: Tensor) -> None:
        def arrivals(inputs: Tensor) -> Tensor:
            return self.arrival(inputs, self.step(inputs.expand(MEMBERS, -1, -1))[0].mean(0))

        living, ending = uhm.in_blocks(arrivals, living), uhm.in_blocks(arrivals, ending)
        self.prize_units = scaler_of(self.prizes)
        self.endings = Members(living.shape[1], 64, 64, 2)
        count = BATCH // 4  # Endings are rare. The odds are put right when they are used.
        odds = self.ending_rate / (1 - self.ending_rate + 1e-9)
        self.odds_shift = math.log(odds * (BATCH - count) / count)
        has_ended = (torch.arange(BATCH) < count).float().expand(MEMBERS, -1)
        own_rows = draw(torch.arange(len(ending)), len(ending))  # a bootstrap for each member

        def loss() -> Tensor:
            rows = own_rows.gather(1, draw(torch.arange(len(ending)), count))
            outputs = self.endings(torch.cat([ending[rows], draw(living, BATCH - count)], 1))
            prize_error = outputs[:, :count, 1] - self.prize_units(self.prizes[rows])
            logits = SHARPNESS * outputs[..., 0]
            surprise = nn.functional.binary_cross_entropy_with_logits(logits, has_ended)
            return surprise + 0.2 * prize_error.square().mean()

        self.endings.fit(loss, UPDATES // 2)
        # Two falls forwards among hundreds backwards are too few for a network, but show an edge.
        # The fewest sides that explain the outlying endings are edges, so a clock is none.
        reach = sides(living[:, : self.size]).amax(0)
        is_beyond = sides(ending[:, : self.size]) > reach
        self.edges = torch.full_like(reach, math.inf)
        while is_beyond.any():
            side = is_beyond.sum(0).argmax()
            self.edges[side] = reach[side]
            is_beyond = is_beyond[~is_beyond[:, side]]

    def ending(self, inputs: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        """The chance that a step ends, and what it then pays."""
        if not len(self.prizes):
            return torch.zeros(()), torch.zeros(())
        arrival = self.arrival(inputs, mean)
        logit, prize = self.endings(arrival).unbind(-1)
        is_over_an_edge = (sides(arrival[..., : self.size]) > self.edges).any(-1)
        chance = (SHARPNESS * logit + self.odds_shift).sigmoid().maximum(is_over_an_edge)
        return chance, self.prize_units.undo(prize).clamp(*self.prizes.aminmax())

    def learn_extent(self, pairs: Tensor, rows: Tensor) -> None:
        """How far walks may go, and what counts as leaving the data."""
        self.least, self.most = pairs.aminmax(dim=0)
        reach = (self.most - self.least) / 2  # Rows pile up at a wall, which no walk passes.
        self.floor = self.least - reach * ((pairs == self.least).float().mean(0) < 0.001)
        self.ceiling = self.most + reach * ((pairs == self.most).float().mean(0) < 0.001)

        # A column on which no outcome depends, such as a step counter, cannot make a walk wrong.
        some = spread_over(torch.arange(len(pairs)), 4000)
        known = self.inputs(pairs[some]).requires_grad_()
        mean = self.step(known.expand(MEMBERS, -1, -1))[0].mean(0)
        slopes = torch.autograd.grad((mean * torch.randn_like(mean)).sum(), known)[0].std(0)
        self.relevance = (slopes / (0.1 * slopes.max() + 1e-9)).clamp(max=1) ** 2
        self.known = known.detach() * self.relevance
        is_nearby = (rows[some][::8, None] - rows[some]).abs() < min(NEARBY, len(some) // 4 + 1)
        gaps = (torch.cdist(self.known[::8], self.known) + 1e9 * is_nearby).amin(1)
        self.usual_gap = 1.25 * gaps.quantile(0.99).clamp(min=0.3)

    def is_off_the_data(self, inputs: Tensor) -> Tensor:
        """Past the end of a column's range, or far from every row."""
        excess = inputs - inputs.clamp(self.inputs(self.least), self.inputs(self.most))
        gap = torch.cdist(inputs * self.relevance, self.known).amin(-1)
        return ((excess * self.relevance).abs().amax(-1) > 0.2) | (gap > self.usual_gap)

    def act(self, policy: Policy, states: Tensor) -> tuple[Tensor, Tensor]:
        """The members' inputs, and where the action had to be clipped to the log's range."""
        actions = policy(states.flatten(0, 1)).unflatten(0, (MEMBERS, -1))
        asked = torch.cat([states, actions], -1).clamp(self.floor, self.ceiling)
        actions = actions.clamp(self.least[self.size :], self.most[self.size :])
        inputs = self.inputs(torch.cat([states, actions], -1))
        return inputs, (self.inputs(asked) - inputs).abs().amax(-1) > 0.1

    @torch.no_grad()
    def walk(self, policy: Policy, gamma: float) -> tuple[Tensor, Tensor]:
        """Each walk's return, and the share of its weight that is unknown: (members, walks).

        After the first WALKS, every other one is made again, shaken by the members' whole spread.
        """
        starts = self.starts[torch.linspace(0, len(self.starts) - 1, WALKS).long()]
        states = torch.cat([starts, starts[::2]]).expand(MEMBERS, -1, -1)
        has_noise = self.has_chance | (torch.arange(states.shape[1]) >= WALKS)[:, None]
        logs_own = self.mean_reward / (1 - gamma * (1 - self.ending_rate))
        weight, trust = torch.ones(2, *states.shape[:2])
        total, unknown = torch.zeros(2, *states.shape[:2])
        for step in range(MOST_STEPS):
            inputs, is_clipped = self.act(policy, states)
            if step % 4 == 0:  # The search costs as much as several steps.
                is_off = self.is_off_the_data(inputs)
            lost = LOSS_OF_TRUST * (is_off | is_clipped) * trust
            unknown, trust = unknown + weight * lost, trust - lost * ~is_off
            # Off the data the members run wild, and the log's own value is the better guess.
            given_up = LOSS_OF_TRUST * is_off * weight
            total, weight = total + given_up * logs_own, weight - given_up

            mean, spread = self.step(inputs)
            chance, prize = self.ending(inputs, mean)
            reward = self.outcomes.undo(mean)[..., -1].clamp(*self.reward_range)
            earned = reward + chance * (prize - reward)
            total, weight = total + weight * earned, weight * gamma * (1 - chance)
            if weight.mean() < 0.005:
                break
            move = self.outcomes.undo(mean + has_noise * spread * torch.randn_like(mean))[..., :-1]
            states = (states + move).clamp(self.floor[: self.size], self.ceiling[: self.size])
        return total + weight * earned / (1 - gamma * (1 - chance)), unknown

    def estimate(self, policy: Policy, gamma: float) -> Estimate:
        """The mean over the log's first states. The policy takes and gives the log's own units."""
        with uhm.isolated(seed=0):  # Policies meet the same luck, in whatever order they come.
            returns, unknown = self.walk(policy, gamma)
        returns, shaken = returns[:, :WALKS], returns[:, WALKS:]
        value, unknown = returns.mean(1).median(), unknown[:, :WALKS].mean()
        # A chaotic body trips on what the members cannot resolve, and their means never do.
        shift = (shaken - returns[:, ::2]).mean()

        # The members' spread, the luck of the walks, and a margin for errors that all share.
        luck = returns.mean(0).std() / WALKS**0.5
        steps = 1 / (1 - gamma * (1 - self.ending_rate))
        shared = 0.03 * self.rewards.std(correction=0) * steps + 0.01 * value.abs()
        margin = torch.hypot(2.5 * returns.mean(1).std(), 2 * luck) + shared

        usual_rewards = self.rewards.quantile(torch.tensor([0.02, 0.98]))
        worst, best = torch.cat([usual_rewards / (1 - gamma), self.prizes, value[None]]).aminmax()
        low = value.lerp(worst, unknown) - margin + shift.clamp(max=0)
        high = value.lerp(best, unknown) + margin + shift.clamp(min=0)
        feasible = torch.cat([self.rewards / (1 - gamma), self.prizes]).aminmax()
        value, low, high = (x.clamp(*feasible) for x in (value, low, high))
        return Estimate(float(value), float(low), float(high), float(unknown))


def estimate_for(agent: uhm.Agent, dataset: Episodes) -> Estimate:
    """The value of an agent's actor, or of the policy that it was given."""
    args = agent.settings
    return Ensemble(dataset, args.seed).estimate(policy_of(agent), args.gamma)
