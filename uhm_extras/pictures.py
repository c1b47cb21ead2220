"""A video of one agent's policy and pictures of its horizon model, for eval.py."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch

import uhm
from uhm import Agent, require


def new_figure(path: Path, **options: Any) -> Any:
    uhm.optional("matplotlib")
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained", **options)
    require(
        path.suffix[1:] in figure.canvas.get_supported_filetypes(),
        f"{path} must end in .png, .pdf or .svg",
    )
    return figure


def video(agent: Agent, env: Any, path: Path) -> None:
    """The first evaluation episode, whatever its outcome, at every third step."""
    require(path.suffix in (".gif", ".mp4"), f"{path} must end in .gif or .mp4")
    if path.suffix == ".mp4":
        uhm.optional("imageio_ffmpeg")
    frames = []
    for step, _ in enumerate(uhm.rollout(agent, env, 0)):
        frames += [render(env)] if step % 3 == 0 else []
    frames += [render(env)] * 12  # Linger on the outcome.
    timing = (
        {"duration": 80, "loop": 0}
        if path.suffix == ".gif"
        else {"fps": 12.5, "macro_block_size": 2}
    )
    uhm.optional("imageio.v2").mimsave(path, frames, **timing)


def render(env: Any) -> np.ndarray:
    try:
        return np.array(env.render())
    except Exception as error:  # Each graphics back end has its own.
        raise uhm.InputError(
            f"cannot render ({error}). Without a display, MuJoCo needs EGL or OSMesa"
        ) from error


def real_futures(
    agent: Agent, env: Any, physics: dict[str, Any], action: np.ndarray, steps: int
) -> np.ndarray:
    """Where a maze agent is after each step from a saved state: one action, then the noisy policy that UHM models."""
    maze, noise = env.unwrapped, agent.args.policy_noise
    positions: list[np.ndarray] = []
    maze.set_state(physics["prev_qpos"], physics["prev_qvel"])
    while len(positions) < steps:
        observation, *_ = maze.step(action)
        positions += [observation[:2]] * (
            steps if maze.compute_success() else 1
        )  # The goal absorbs.
        action = np.clip(
            agent.act(observation) + np.random.normal(0, noise, len(action)).clip(-0.5, 0.5), -1, 1
        )
    return np.array(positions[:steps])


def futures(agent: Agent, env: Any, path: Path) -> None:
    """From a few states of one episode: the model's samples for several n, and the simulator's."""
    maze, figure = env.unwrapped, new_figure(path, figsize=(10, 5.2))
    require(hasattr(maze, "maze_map"), "--futures needs a maze; --errors works in any environment")
    episode = list(uhm.rollout(agent, env, 0))
    horizons = np.unique(np.linspace(1, agent.final_k_max, 4).round().astype(int)).tolist()
    starts = episode[:: max(len(episode) // 8, round(1.6 * horizons[-1]))]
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
    for observation, action, _, physics in starts:
        real = np.stack(
            [real_futures(agent, env, physics, action, horizons[-1]) for _ in range(30)]
        )
        for index, n in enumerate(horizons):
            sampled = agent.predict(np.tile(observation, (30, 1)), np.tile(action, (30, 1)), n)[0]
            label = f"n = {n}" if physics is starts[0][3] else None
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
    """For each n, the RMS error in standard units of a model sample, and of guessing that the state stays put."""
    torch.manual_seed(0)
    rollouts = [
        list(zip(*uhm.rollout(agent, env, episode), strict=True))[:2] for episode in range(episodes)
    ]
    scale, errors = agent.units.observation_scale.numpy(), {}
    for n in itertools.takewhile(
        lambda n: any(len(o) > n for o, _ in rollouts), range(1, agent.final_k_max + 1)
    ):
        pairs = [(o[t], a[t], o[t + n]) for o, a in rollouts for t in range(len(o) - n)]
        here, actions, there = map(np.array, zip(*pairs, strict=True))
        guesses = agent.predict(here, actions, n)[0], here
        model, still = (
            float(np.sqrt(np.mean(((guess - there) / scale) ** 2))) for guess in guesses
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
        title=env.spec.id,
        xlabel="horizon n",
        ylabel="RMS error (standardised observations)",
        ylim=0,
    )
    axes.legend()
    figure.savefig(path, dpi=100)
