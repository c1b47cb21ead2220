"""Plug-in evaluation and planning, with an error that does not grow with the horizon.

    python experiments/horizon_free.py

After Ren, Li, Dai, Du and Sanghavi, "Nearly Horizon-Free Offline Reinforcement Learning",
NeurIPS 2021.
Shapes: S states, A actions, D anchors, F features, H horizon, K episodes.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import nnls

__all__ = ["LinearMDP", "TabularMDP", "anchor_weights", "evaluate", "fit", "fit_linear", "plan"]

# ===== The algorithms =============================================================================


@dataclass
class TabularMDP:
    transitions: np.ndarray  # (S, A, S)
    rewards: np.ndarray  # (S, A)
    coverage: float = 1.0  # d_m, the rarest pair's share of the samples

    def backup(self, values: np.ndarray) -> np.ndarray:
        return self.rewards + self.transitions @ values

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rewards.shape


@dataclass
class LinearMDP:
    """Each pair is a convex mixture of the anchors, so a backup costs S·A·D and not S·A·S."""

    weights: np.ndarray  # (S, A, D)
    transitions: np.ndarray  # (D, S)
    rewards: np.ndarray  # (D,)
    coverage: float = 1.0  # d_m, the rarest anchor's share of the samples

    def backup(self, values: np.ndarray) -> np.ndarray:
        return self.weights @ (self.rewards + self.transitions @ values)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape[:2]


MDP = TabularMDP | LinearMDP


def check_samples(rewards: ArrayLike, **indices: tuple[ArrayLike, int]) -> list[np.ndarray]:
    """The rewards, then each named array of indices, which must lie below its bound."""
    arrays = {"rewards": np.asarray(rewards, float)} | {
        name: np.asarray(pair[0]) for name, pair in indices.items()
    }
    if len({array.shape for array in arrays.values()}) > 1:
        raise ValueError(
            "unequal lengths: "
            + ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        )
    if not arrays["rewards"].size or not np.isfinite(arrays["rewards"]).all():
        raise ValueError("there must be at least one sample, and rewards must be finite")
    for name, (_, bound) in indices.items():
        array = arrays[name]
        wrong = (array < 0) | (array >= bound) | (array != np.round(array))
        if wrong.any():
            raise ValueError(
                f"{name} must be integers from 0 to {bound - 1}, but one is {array[wrong][0]}"
            )
        arrays[name] = array.astype(np.int64)
    return [array.ravel() for array in arrays.values()]


def estimate(
    sources: np.ndarray,
    rewards: np.ndarray,
    next_states: np.ndarray,
    num_sources: int,
    num_states: int,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Each source's next-state frequencies and mean reward (0 if unseen), and the coverage."""
    counts = np.bincount(sources * num_states + next_states, minlength=num_sources * num_states)
    counts = counts.reshape(num_sources, num_states)
    visits = counts.sum(1)
    divisor = np.maximum(visits, 1)
    return (
        counts / divisor[:, None],
        np.bincount(sources, rewards, num_sources) / divisor,
        visits.min() / len(sources),
    )


def fit(
    states: ArrayLike,
    actions: ArrayLike,
    rewards: ArrayLike,
    next_states: ArrayLike,
    num_states: int,
    num_actions: int,
) -> TabularMDP:
    """The empirical MDP, pooled over time steps.

    An unvisited pair pays nothing, ends the episode and makes d_m 0.
    """
    r, s, a, s1 = check_samples(
        rewards,
        states=(states, num_states),
        actions=(actions, num_actions),
        next_states=(next_states, num_states),
    )
    transitions, means, coverage = estimate(
        s * num_actions + a, r, s1, num_states * num_actions, num_states
    )
    return TabularMDP(
        transitions.reshape(num_states, num_actions, -1), means.reshape(num_states, -1), coverage
    )


def anchor_weights(features: ArrayLike, anchor_features: ArrayLike) -> np.ndarray:
    """Write each of the (S, A, F) features as a convex mixture of the (D, F) anchors' features."""
    points, anchors = np.asarray(features, float), np.asarray(anchor_features, float)
    if points.ndim != 3 or anchors.ndim != 2 or points.shape[2] != anchors.shape[1]:
        raise ValueError(
            f"features must be (S, A, F) and anchors (D, F), not {points.shape} and {anchors.shape}"
        )
    centre = anchors.mean(0)
    spread = np.where(
        np.ptp(anchors, axis=0) > 0, np.ptp(anchors, axis=0), 1
    )  # The tolerance must be free of units.
    system = np.vstack(
        [((anchors - centre) / spread).T, np.ones(len(anchors))]
    )  # The last row sums the weights.
    weights = np.empty((*points.shape[:2], len(anchors)))
    for pair in np.ndindex(points.shape[:2]):
        weights[pair], residual = nnls(system, np.append((points[pair] - centre) / spread, 1))
        if residual > 1e-5:
            raise ValueError(
                f"the features of state {pair[0]}, action {pair[1]} lie outside the anchors' hull"
            )
    return weights / weights.sum(-1, keepdims=True)


def fit_linear(
    weights: np.ndarray, anchors: ArrayLike, rewards: ArrayLike, next_states: ArrayLike
) -> LinearMDP:
    """The empirical linear MDP, from `anchor_weights` and samples that name their anchors."""
    num_states, _, num_anchors = weights.shape
    r, sources, s1 = check_samples(
        rewards, anchors=(anchors, num_anchors), next_states=(next_states, num_states)
    )
    return LinearMDP(weights, *estimate(sources, r, s1, num_anchors, num_states))


def each_step(mdp: MDP | Sequence[MDP], horizon: int) -> Sequence[MDP]:
    models = mdp if isinstance(mdp, Sequence) else [mdp] * horizon
    if horizon < 1 or len(models) != horizon:
        raise ValueError(
            f"the horizon must be at least 1, and match the number of models; it is {horizon}"
        )
    return models


def evaluate(mdp: MDP | Sequence[MDP], policy: ArrayLike, horizon: int) -> np.ndarray:
    """Each start state's value under (S, A) or (H, S, A) probabilities.

    A list of models gives one to each step.
    """
    models, chances = each_step(mdp, horizon), np.asarray(policy, float)
    shape = models[0].shape
    if chances.shape not in (shape, (horizon, *shape)):
        raise ValueError(
            f"the policy must have shape {shape} or {(horizon, *shape)}, not {chances.shape}"
        )
    if chances.min() < 0 or not np.allclose(chances.sum(-1), 1):
        raise ValueError(
            "the policy's probabilities must not be negative, and must sum to 1 in each state"
        )
    values = np.zeros(shape[0])
    for model, step in zip(
        models[::-1], np.broadcast_to(chances, (horizon, *shape))[::-1], strict=True
    ):
        values = (step * model.backup(values)).sum(1)
    return values


def plan(mdp: MDP | Sequence[MDP], horizon: int) -> np.ndarray:
    """The model's optimal policy, as (H, S, A) probabilities. Ties go to the first action."""
    models = each_step(mdp, horizon)
    values, choices = np.zeros(models[0].shape[0]), []
    for model in models[::-1]:
        q = model.backup(values)
        values = q.max(1)
        choices.append(q.argmax(1))
    return np.eye(models[0].shape[1])[choices[::-1]]


# ===== The experiment =============================================================================

# An episode ends with chance ENDINGS / H a step, so its outcome stays open for most of any horizon.
ENDINGS = 2.0
TARGET = np.array([0.8, 0.2])  # the evaluated policy, in every state; the data's is uniform
Errors = dict[tuple[str, str], float]  # by task and estimator


def hard_mdp(rng: np.random.Generator, linear: bool, gap: float, horizon: int) -> LinearMDP:
    """Only the step that ends an episode pays: 1, with a chance within `gap` of a half.

    The last state is the end.
    """
    live, sources = (30, 8) if linear else (4, 8)
    transitions = np.zeros((sources + 2, live + 1))
    transitions[:sources, :live] = rng.dirichlet(np.full(live, 5.0), sources) * (
        1 - ENDINGS / horizon
    )
    transitions[:, live] = 1 - transitions.sum(1)
    rewards = np.append((0.5 + gap * rng.uniform(-1, 1, sources)) * ENDINGS / horizon, [0, 0])
    weights = np.zeros((live + 1, 2, sources + 2))
    weights[live, :, sources:] = np.eye(2)
    mixtures = (
        rng.dirichlet(np.full(sources, 0.2), (live, 2))
        if linear
        else np.eye(sources).reshape(live, 2, -1)
    )
    weights[:live, :, :sources] = mixtures
    return LinearMDP(weights, transitions, rewards)


def draw(
    rng: np.random.Generator, mdp: LinearMDP, sources: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A reward and a next state for each source. Only an ending pays, so totals are at most 1."""
    uniform = rng.random(sources.shape)
    edges = (np.arange(len(mdp.rewards))[:, None] + mdp.transitions.cumsum(1)).ravel()
    next_states = np.minimum(
        edges.searchsorted(sources + uniform, "right") - sources * mdp.shape[0], mdp.shape[0] - 1
    )
    return (1 - uniform < mdp.rewards[sources]).astype(float), next_states


def trial(
    seed: int, linear: bool, gap: float, episodes: int, horizon: int, baselines: bool
) -> Errors:
    rng = np.random.default_rng(seed)
    truth = hard_mdp(rng, linear, gap, horizon)
    (num_states, _), num_sources = truth.shape, len(truth.rewards)
    start = np.append(np.full(num_states - 1, 1 / (num_states - 1)), 0)
    policy = np.tile(TARGET, (num_states, 1))
    value, best = (
        start @ evaluate(truth, chances, horizon) for chances in (policy, plan(truth, horizon))
    )
    errors: Errors = {}
    if linear:  # K·H samples, at the anchors alone
        anchor_features = rng.normal(size=(num_sources, num_sources))
        weights = anchor_weights(truth.weights @ anchor_features, anchor_features)
        sources = rng.permutation(horizon * episodes).reshape(horizon, episodes) % num_sources
        rewards, next_states = draw(rng, truth, sources)
        pooled: MDP = fit_linear(weights, sources, rewards, next_states)
    else:  # K episodes of the uniform policy
        weights, actions = truth.weights, rng.integers(2, size=(horizon, episodes))
        states, rewards = np.empty((horizon + 1, episodes), int), np.empty((horizon, episodes))
        states[0] = rng.choice(num_states, episodes, p=start)
        for h in range(horizon):
            rewards[h], states[h + 1] = draw(rng, truth, 2 * states[h] + actions[h])
        sources, next_states = 2 * states[:-1] + actions, states[1:]
        pooled = fit(states[:-1], actions, rewards, next_states, num_states, 2)
        if baselines:
            ratios = np.where(states[:-1] < num_states - 1, 2 * TARGET[actions], 1).prod(0)
            errors["evaluation", "importance sampling"] = abs(
                np.mean(ratios * rewards.sum(0)) - value
            )

    models: dict[str, MDP | list[MDP]] = {"pooled": pooled}
    if baselines:
        steps = zip(sources, rewards, next_states, strict=True)
        models["per step"] = [
            LinearMDP(weights, *estimate(*step, num_sources, num_states)) for step in steps
        ]
    for name, model in models.items():
        errors["evaluation", name] = abs(start @ evaluate(model, policy, horizon) - value)
        errors["planning", name] = best - start @ evaluate(truth, plan(model, horizon), horizon)
    return errors | {("coverage", "pooled"): pooled.coverage}


def mean_errors(trials: int, linear: bool, episodes: int, horizon: int, baselines: bool) -> Errors:
    """Gaps span all scales: with one fixed gap, enough data would make the planning error 0."""
    gaps = np.geomspace(0.003, 0.5, trials)
    results = [
        trial(seed, linear, gap, episodes, horizon, baselines) for seed, gap in enumerate(gaps)
    ]
    return {key: float(np.mean([result[key] for result in results])) for key in results[0]}


def slope(sizes: Sequence[int], errors: Sequence[float]) -> float:
    return float(np.polyfit(np.log(sizes), np.log(errors), 1)[0])


def main() -> None:
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(
        description="Draw the error against the number of episodes and the horizon."
    )
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parents[1] / "docs" / "horizon-free.png"
    )
    parser.add_argument(
        "--trials", type=int, default=60, help="for each H; each K gets four times as many"
    )
    args = parser.parse_args()
    if args.trials < 2:
        parser.error("--trials must be at least 2")
    counts, horizons = [64, 256, 1024, 4096], [10, 32, 100, 316, 1000]
    styles = {"pooled": "C0o-", "per step": "C1o-", "importance sampling": "C2o-"}
    styles |= {"pooled, K = 32": "C0o:", "per step, K = 32": "C1o:"}
    figure = Figure(figsize=(14, 7.5), layout="constrained")
    for row, kind in zip(figure.subplots(2, 4, sharey=True), ["tabular", "linear"], strict=True):
        by_count = [
            mean_errors(4 * args.trials, kind == "linear", count, 20, False) for count in counts
        ]
        by_horizon = [
            mean_errors(args.trials, kind == "linear", 256, horizon, True) for horizon in horizons
        ]
        for result, horizon in zip(
            by_horizon, horizons, strict=True
        ):  # So few episodes leave per-step counts at 0.
            scarce = mean_errors(args.trials, kind == "linear", 32, horizon, True)
            result |= {
                ("evaluation", f"{name}, K = 32"): scarce["evaluation", name]
                for name in ("pooled", "per step")
            }
        print(kind, "d_m by H:", *(f"{errors['coverage', 'pooled']:.3f}" for errors in by_horizon))
        sweeps = [
            ("episodes K (H = 20)", counts, by_count),
            ("horizon H (K = 256)", horizons, by_horizon),
        ]
        panels = [(sweep, task) for sweep in sweeps for task in ("evaluation", "planning")]
        for axes, ((label, sizes, results), task) in zip(row, panels, strict=True):
            for name, style in styles.items():
                if (task, name) in results[0]:
                    errors = [result[task, name] for result in results]
                    axes.loglog(
                        sizes, errors, style, label=f"{name}: slope {slope(sizes, errors):+.2f}"
                    )
                    print(
                        f"{kind} {task}, {name}, against {label}:",
                        f"slope {slope(sizes, errors):+.2f};",
                        end=" ",
                    )
                    print(f"error {errors[0]:.4f} to {errors[-1]:.4f}")
            axes.set(title=f"{kind} {task}", xlabel=label)
            axes.legend(fontsize=9)
        row[0].set_ylabel("mean absolute error, or regret")
    figure.savefig(args.output, dpi=90)


if __name__ == "__main__":
    main()
