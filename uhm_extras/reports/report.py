"""Judge a run by recorded episodes alone: `python eval.py RUN --report report.png`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uhm import Agent
from uhm_extras.agents import audit, ensemble
from uhm_extras.agents.audit import rms
from uhm_extras.agents.extended import has_model
from uhm_extras.data.doubts import residuals
from uhm_extras.data.linking import Episodes, view_of
from uhm_extras.reports.pictures import new_figure

SAMPLES = 19  # A real value falls inside all but the outer two of these 80% of the time.
TRUSTED = 0.35  # of Q's span: the widest range that can vouch for a critic
LONGER = "try more --total-steps, or a larger --width"


@dataclass
class Finding:
    name: str
    figures: str
    fault: str | None  # what is wrong, and what to try

    def __str__(self) -> str:
        return f"{self.name:8}{self.figures}: {self.fault or 'fine'}"


def living_mean(samples: Tensor) -> Tensor:
    """Of the samples that go on, or NaN where most end: an ending has no place to compare."""
    goes_on = samples[..., -1:] == 0
    mean = (samples[..., :-1] * goes_on).sum(0) / goes_on.sum(0)
    return mean.where(2 * goes_on.sum(0) > len(samples), torch.nan)


class Report:
    """Each method draws one panel, and adds its findings."""

    def __init__(self, agent: Agent, dataset: Episodes, rows: Tensor, path: Path):
        self.agent, self.dataset = agent, dataset.to(agent.step.device)
        rows = rows.to(agent.step.device)
        self.rows = audit.spread_over(rows[self.dataset.successors[rows] != rows], 4096)
        self.findings: list[Finding] = []
        figure = new_figure(path, figsize=(13, 7.5))
        with audit.same_noise(agent):
            self.batch = audit.standard_rows(agent, self.dataset, self.rows)
            self.goes_on = self.batch.terminal == 0
            panels = [self.rewards] if has_model(agent) else []
            if audit.has_horizon_model(agent):
                self.next = audit.futures(
                    agent, self.batch.observation, self.batch.action, 1, SAMPLES
                )
                panels.insert(0, self.endings)
                if self.goes_on.any():
                    panels = [self.model, self.spread, *panels]
            for index, panel in enumerate([*panels, self.values, self.policy]):
                panel(figure.add_subplot(2, 3, index + 1))
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=100)

    def add(self, name: str, figures: str, is_wrong: Any, fault: str) -> None:
        self.findings.append(Finding(name, figures, fault if is_wrong else None))

    def model(self, axes: Any) -> None:
        """Past one step, the data follows another policy. So jumps are held to single steps."""
        agent, batch, goes_on = self.agent, self.batch, self.goes_on
        here, action = batch.observation[goes_on], batch.action[goes_on]
        move = batch.next_observation[goes_on] - here
        self.error = rms(self.next[:, goes_on, :-1].mean(0) - here - move) / (rms(move) + 1e-9)
        left = residuals(*(x.numpy(force=True) for x in (move, here, action)))
        is_predictable = len(move) > 500 and rms(torch.tensor(left)) < 0.5 * rms(move)
        figures = f"one step's error is {self.error:.2f} of that of 'nothing moves'"
        is_wrong = self.error > (0.8 if is_predictable else 1.15)
        self.add("model", figures, is_wrong, f"it has not learned the moves; {LONGER}")

        here, action = here[:500], action[:500]
        errors = [(self.error * rms(move), rms(move))]
        can_jump = getattr(agent.args, "algo", "uhm") == "uhm"
        walk = audit.futures(agent, here, action, 1, SAMPLES).flatten(0, 1)
        for n in range(2, min(agent.final_k_max, 20) + 1 if can_jump else 0):
            chosen = agent.actor.act(walk[:, :-1], agent.critic)
            step = audit.futures(agent, walk[:, :-1], chosen, 1, 1)[0]
            walk = torch.where(walk[:, -1:] > 0, walk, step)
            steps = living_mean(walk.unflatten(0, (SAMPLES, -1)))
            jump = living_mean(audit.futures(agent, here, action, n, SAMPLES))
            lasts = (steps + jump).isfinite().all(1)
            if lasts.sum() < 10:
                break
            errors.append((rms((jump - steps)[lasts]), rms((steps - here)[lasts])))
        if len(errors) > 1:
            ratio = errors[-1][0] / (errors[-1][1] + 1e-9)
            figures = f"at n = {len(errors)}, against the model's own single steps, {ratio:.2f}"
            self.add("jumps", figures, ratio > 1.15, "they disagree; try a lower --lambda-final")
        axes.plot(range(1, len(errors) + 1), errors, "o-", label=["the model", "nothing moves"])
        axes.set(title="error: n = 1 against the data,\nlater against the model's own steps")
        axes.set(xlabel="n", ylabel="RMS, in standard units", ylim=0)
        axes.legend()

    def spread(self, axes: Any) -> None:
        samples, real = self.next[:, self.goes_on, :-1], self.batch.next_observation[self.goes_on]
        varies = (real.std(0) > 0) & ~self.agent.units.binary[:-1].to(real.device)
        ranks = (samples < real).sum(0)[:, varies].flatten()
        if not len(ranks):
            return
        covered = float(((ranks >= 2) & (ranks <= SAMPLES - 2)).float().mean())
        figures = f"the model's 80% range holds {covered:.0%} of real next states"
        is_wrong = not 0.6 < covered < 0.95 and self.error > 0.1  # else too small to matter
        fault = f"it is too {'narrow' if covered < 0.8 else 'wide'}; try more --flow-steps"
        self.add("spread", figures, is_wrong, fault)
        axes.hist(ranks.cpu(), np.arange(SAMPLES + 2) - 0.5, density=True)
        axes.axhline(1 / (SAMPLES + 1), color="k", linestyle="--")
        axes.set(title="spread: flat is right", xlabel="the real next state's rank among samples")

    def endings(self, axes: Any) -> None:
        chance, real = (self.next[..., -1] > 0).float().mean(0), (~self.goes_on).float()
        bins = (4 * chance).ceil()
        groups = [bins == index for index in bins.unique()]
        gap = sum(abs(float((chance - real)[group].sum())) for group in groups)
        count = float(real.sum())
        figures = f"the model expects {float(chance.sum()):.0f}, and the rows hold {count:.0f}"
        is_wrong = gap > 0.4 * count + 2 * count**0.5 + 2
        self.add("endings", figures, is_wrong, f"its chances are off; {LONGER}")
        points = [(float(chance[group].mean()), float(real[group].mean())) for group in groups]
        axes.plot([0, 1], [0, 1], "k--", *zip(*points, strict=True), "o-")
        axes.set(title="the chance that a step ends", xlabel="predicted", ylabel="real")

    def rewards(self, axes: Any) -> None:
        """Where the model has payoffs, those are part of the endings."""
        agent, batch = self.agent, self.batch
        guess = agent.units.reward_scale * agent.reward(batch.observation, batch.action)[:, 0]
        real = agent.units.reward_scale * batch.reward
        error, spread = rms(guess - real), rms(real - real.mean())
        figures = f"the RMS error is {error:.3g}, and the rewards' spread {spread:.3g}"
        is_wrong = error > 0.7 * spread + 0.02 * agent.units.reward_scale
        fault = "it explains little; unless rewards are random, try a larger --reward-width"
        self.add("reward", figures, is_wrong, fault)
        axes.plot(real.cpu(), guess.cpu(), ".", alpha=0.2)
        axes.set(title="rewards", xlabel="real", ylabel="predicted")

    def values(self, axes: Any) -> None:
        agent, dataset, gamma = self.agent, self.dataset, self.agent.settings.gamma
        q = agent.critic(self.batch.observation, self.batch.action).mean(0)
        q = agent.units.reward_scale * q
        rewards = dataset.rewards[dataset.rows]
        ends = dataset.states[dataset.successors[dataset.rows], -1] > 0
        low, high = map(float, torch.cat([rewards[~ends] / (1 - gamma), rewards[ends]]).aminmax())
        width = high - low or agent.units.reward_scale
        above = float((q > high + 0.05 * width).float().mean())
        below = float((q < low - 0.05 * width).float().mean())
        found = ensemble.estimate_for(agent, dataset)
        firsts = audit.spread_over(ensemble.start_rows(view_of(dataset)), 10_000)
        starts = audit.standard_rows(agent, dataset, firsts).observation
        own = agent.critic(starts, agent.actor.act(starts, agent.critic)).mean()
        own = agent.units.reward_scale * float(own)
        figures = f"Q is from {float(q.min()):.3g} to {float(q.max()):.3g}"
        figures += f", returns can be from {low:.3g} to {high:.3g}, and it values the policy at"
        figures += f" {own:.3g}, where the ensemble's range is {found.low:.3g} to {found.high:.3g}"
        span = max(float(q.max()), 0) - min(float(q.min()), 0)
        fault = None
        if above > 0.01 or own > found.high:
            fault = "it overestimates; try a higher --alpha"
        elif below > 0.01 or own < found.low:
            fault = "it underestimates; try more --total-steps"
        elif found.high - found.low > TRUSTED * span:
            fault = "it may be far off; try a higher --alpha, or log more of what the policy does"
        self.findings.append(Finding("critic", figures, fault))
        axes.hist(q.cpu(), 40)
        axes.axvspan(low, high, color="C2", alpha=0.1)
        axes.set(title="Q, and the feasible returns", xlabel="return")

    def policy(self, axes: Any) -> None:
        agent, batch = self.agent, self.batch
        share = audit.outside_share(agent, self.dataset, self.rows)
        distance = (agent.actor.act(batch.observation, agent.critic) - batch.action).norm(dim=1)
        figures = f"{share:.0%} of its actions lie outside the data's"
        figures += f", and it is {rms(distance):.2f} from the recorded ones"
        self.add("policy", figures, share > 0.25, "it has left the data; try a higher --alpha")
        axes.hist(distance.cpu(), 40)
        axes.set(title="the policy against the data", xlabel="distance, where actions span ±1")
