"""A video of an agent's policy, pictures of its horizon model, and the learning curves of runs."""

import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import uhm
from uhm import Agent, require
from uhm_extras.data.units import layout_of, vectors
from uhm_extras.optional import optional
from uhm_extras.reports.tables import Group, own_labels
from uhm_extras.runs.envs import name_of


class Step(NamedTuple):
    observation: np.ndarray  # before the action
    action: np.ndarray
    info: dict[str, Any]


def rollouts(
    agent: Agent, env: Any, episodes: int, after_step: Callable[[int], None] = lambda _: None
) -> list[list[Step]]:
    """The steps of the first episodes of an evaluation."""
    recorded: list[list[Step]] = []
    origin = layout_of(agent.units).origin or np.float32(0)

    class Recorder(optional("gymnasium").Wrapper):  # type: ignore[misc]
        def reset(self, **options: Any) -> Any:
            self.last = self.env.reset(**options)
            recorded.append([])
            return self.last

        def step(self, action: np.ndarray) -> Any:
            observation = vectors(self.last[0], agent.units) + np.array(origin)
            self.last = self.env.step(action)
            recorded[-1].append(Step(observation, action, self.last[-1]))
            after_step(len(recorded[-1]))
            return self.last

    uhm.evaluate(agent, Recorder(env), episodes)
    return recorded


def new_figure(path: Path, **options: Any) -> Any:
    optional("matplotlib")
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained", **options)
    require(
        path.suffix[1:] in figure.canvas.get_supported_filetypes(),
        f"{path} must end in .png, .pdf or .svg",
    )
    return figure


def as_text(name: str) -> str:
    """Between dollar signs, matplotlib would read a formula."""
    return " ".join(name.split()).replace("$", r"\$")


def video(agent: Agent, env: Any, path: Path) -> None:
    """The first evaluation episode, whatever its outcome, at every third step."""
    require(path.suffix in (".gif", ".mp4"), f"{path} must end in .gif or .mp4")
    if path.suffix == ".mp4":
        optional("imageio_ffmpeg")
    frames: list[np.ndarray] = []
    rollouts(agent, env, 1, lambda count: frames.append(render(env)) if count % 3 == 1 else None)
    frames += [render(env)] * 12  # Linger on the outcome.
    timing = (
        {"duration": 80, "loop": 0}
        if path.suffix == ".gif"
        else {"fps": 12.5, "macro_block_size": 2}
    )
    optional("imageio.v2").mimsave(path, frames, **timing)


def render(env: Any) -> np.ndarray:
    try:
        return np.array(env.render())
    except Exception as error:  # Each graphics back end has its own.
        raise uhm.InputError(
            f"cannot render ({error}). Without a display, MuJoCo needs EGL or OSMesa"
        ) from error


def real_futures(agent: Agent, env: Any, start: Step, plans: int) -> np.ndarray:
    """Where a maze agent is after its plan at a step, and after each noisy plan that follows."""
    maze, plan = env.unwrapped, agent.plan(start.observation)
    positions: list[np.ndarray] = []
    maze.set_state(start.info["prev_qpos"], start.info["prev_qvel"])
    while len(positions) < plans:
        for action in plan:
            observation, *_ = maze.step(action.clip(-1, 1))
            if maze.compute_success():  # The goal absorbs.
                return np.array(positions + [observation[:2]] * (plans - len(positions)))
        positions.append(observation[:2])
        noise = np.random.normal(0, agent.args.policy_noise, plan.shape).clip(-0.5, 0.5)
        plan = agent.plan(observation) + noise
    return np.array(positions)


def futures(agent: Agent, env: Any, path: Path) -> None:
    """From a few states of one episode: the model's samples for several n, and the simulator's."""
    maze, figure = env.unwrapped, new_figure(path, figsize=(10, 5.2))
    require(hasattr(maze, "maze_map"), "--futures needs a maze; --errors works in any environment")
    (episode,) = rollouts(agent, env, 1)
    horizons = np.unique(np.linspace(1, agent.final_k_max, 4).round().astype(int)).tolist()
    starts = episode[
        :: max(len(episode) // 8, round(1.6 * horizons[-1] * layout_of(agent.units).chunk))
    ]
    panels = figure.subplots(1, 2)
    low, high = (
        np.array(maze.ij_to_xy((-0.5, -0.5))),
        np.array(maze.ij_to_xy(np.array(maze.maze_map.shape) - 0.5)),
    )
    for axes, title in zip(
        panels, ["the model: one jump", "the simulator: n steps of the policy"], strict=True
    ):
        axes.imshow(
            maze.maze_map,
            "Greys",
            vmax=3,
            origin="lower",
            extent=(low[0], high[0], low[1], high[1]),
        )
        axes.plot(
            *np.array([step[0][:2] for step in episode]).T, color="0.75", linewidth=0.8, zorder=1
        )
        axes.plot(*np.array([step[0][:2] for step in starts]).T, "kx", label="start", zorder=3)
        axes.plot(*maze.cur_goal_xy, "k*", markersize=13, label="goal", zorder=1)
        axes.set(title=title, xticks=[], yticks=[])
    torch.manual_seed(0)
    for start in starts:
        real = np.stack([real_futures(agent, env, start, horizons[-1]) for _ in range(30)])
        observations = np.tile(start.observation, (30, 1))
        plans = agent.plan(observations).reshape(30, -1)
        for index, n in enumerate(horizons):
            sampled = agent.predict(observations, plans, n)[0]
            label = f"n = {n}" if start is starts[0] else None
            for axes, points in zip(panels, [sampled, real[:, n - 1]], strict=True):
                axes.scatter(
                    *points[:, :2].T,
                    s=12,
                    color=f"C{index}",
                    alpha=0.6,
                    linewidths=0,
                    label=label,
                    zorder=2,
                )
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False
    )
    figure.savefig(path, dpi=100)


def prediction_errors(agent: Agent, env: Any, episodes: int = 5) -> dict[int, tuple[float, float]]:
    """For each n, the RMS error in standard units of a model sample, and of staying put."""
    torch.manual_seed(0)
    recorded, chunk = rollouts(agent, env, episodes), layout_of(agent.units).chunk
    scale, errors = agent.units.observation_scale.numpy(), {}
    for n in range(1, agent.final_k_max + 1):
        spans = [
            steps[start : start + n * chunk + 1]
            for steps in recorded
            for start in range(0, len(steps) - n * chunk, chunk)
        ]
        if not spans:
            break
        here, there = (np.array([span[end].observation for span in spans]) for end in (0, -1))
        actions = np.array([np.ravel([step.action for step in span[:chunk]]) for span in spans])
        guesses = agent.predict(here, actions, n)[0], here
        model, still = (
            float(np.sqrt(np.mean(((guess - there) / scale)[:, np.isfinite(scale)] ** 2)))
            for guess in guesses
        )
        errors[n] = model, still
    return errors


def errors(agent: Agent, env: Any, path: Path) -> None:
    figure = new_figure(path, figsize=(5.5, 4))
    axes, by_horizon = figure.subplots(), prediction_errors(agent, env)
    require(by_horizon, "the episodes are too short to hold a future state")
    axes.plot(
        list(by_horizon),
        list(by_horizon.values()),
        "o-",
        label=["a model sample", "no change from s"],
    )
    axes.set(
        title=as_text(name_of(env)),
        xlabel="horizon n",
        ylabel="RMS error (standardised observations)",
        ylim=0,
    )
    axes.legend()
    figure.savefig(path, dpi=100)


def curves(groups: list[Group], path: Path, by_time: bool = False) -> None:
    """A panel for each environment. A band is one standard deviation over seeds, to either side."""
    envs = sorted({group.env for group in groups})
    columns = min(len(envs), 3)
    rows = math.ceil(len(envs) / columns)
    figure = new_figure(path, figsize=(5.5 * columns, 4.2 * rows))
    colours: dict[tuple[str, int], str] = {}  # An algorithm keeps its own from panel to panel.
    for index, env in enumerate(envs):
        drawn: Counter[str] = Counter()
        axes = figure.add_subplot(rows, columns, index + 1)
        members = [group for group in groups if group.env == env]
        for group, label in zip(members, own_labels(members), strict=True):
            pooled = [run for runs in group.seeds.values() for run in runs]
            steps = sorted(set.intersection(*(set(run.curve) for run in pooled)))
            by_seed = np.array(
                [[[run.curve[s] for s in steps] for run in runs] for runs in group.seeds.values()]
            ).mean(1)
            mean = by_seed.mean(0)
            times = [uhm.training_times(run.log) for run in pooled if by_time]
            x = [np.mean([own[s] for own in times]) if by_time else s for s in steps]
            drawn[algo := group.first.config["algo"]] += 1
            colour = colours.setdefault((algo, drawn[algo]), f"C{len(colours)}")
            legend = as_text(f"{label} (n = {len(by_seed)})")
            axes.plot(x, mean, "o-", markersize=3, color=colour, label=legend)
            deviation = by_seed.std(0, ddof=1) if len(by_seed) > 1 else 0
            axes.fill_between(x, mean - deviation, mean + deviation, color=colour, alpha=0.15)
        is_success = members[0].first.measure == "success"
        axes.set(
            title=as_text(env),
            ylabel="success (%)" if is_success else as_text(members[0].first.measure),
        )
        axes.set_xlabel("seconds of training" if by_time else "updates")
        axes.set_ylim((-3, 103) if is_success else axes.get_ylim())
        axes.legend(fontsize=8)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
