import itertools
import sys

import numpy as np
import pytest

import uhm
from experiments import publish, puzzle_values

AGENT = publish.RESULTS / "puzzle-3x3-play.pt"


def pressed(board, row, column):
    near = [
        (row, column),
        (row - 1, column),
        (row + 1, column),
        (row, column - 1),
        (row, column + 1),
    ]
    return tuple(1 - lit if divmod(index, 3) in near else lit for index, lit in enumerate(board))


@pytest.mark.parametrize("goal", [(0,) * 9, (1, 1, 0, 0, 1, 0, 1, 0, 0)])
def test_presses_left_match_a_breadth_first_search(goal):
    distances, queue = {goal: 0}, [goal]
    for board in queue:
        for cell in itertools.product(range(3), repeat=2):
            if (following := pressed(board, *cell)) not in distances:
                distances[following] = distances[board] + 1
                queue.append(following)
    assert len(queue) == 512
    assert puzzle_values.presses_left(np.array(queue), np.array(goal)).tolist() == list(
        distances.values()
    )


@pytest.mark.slow
def test_table_puts_each_row_under_its_distance(tmp_path, monkeypatch, capsys):
    agent, env = uhm.load(AGENT), uhm.make_env("puzzle-3x3-play", 4)
    observation, _ = env.reset(seed=0)
    start, goal = (
        tuple(env.unwrapped.cur_task_info[f"{end}_button_states"]) for end in ("init", "goal")
    )
    observations, actions = np.tile(observation, (3, 1)), np.linspace(-1, 1, 15).reshape(3, 5)
    boards = [
        start,
        pressed(goal, 0, 1),
        pressed(goal, 2, 2),
    ]  # Task 4 starts nine presses from its goal.
    np.savez(
        tmp_path / "data.npz", observations=observations, actions=actions, button_states=boards
    )
    monkeypatch.setattr(sys, "argv", ["puzzle_values.py", str(tmp_path / "data.npz"), str(AGENT)])
    puzzle_values.main()
    label, *cells = (
        cell.strip() for cell in capsys.readouterr().out.splitlines()[-1].strip("|").split("|")
    )
    values = agent.value(observations, actions)
    assert label == "uhm, `cpu`, 80,000 updates"
    assert cells == ["", f"{values[1:].mean():.0f}", *[""] * 7, f"{values[0]:.0f}"]

    np.savez(tmp_path / "data.npz", observations=observations, actions=actions)
    with pytest.raises(SystemExit, match="data.npz: it needs nine 'button_states'"):
        puzzle_values.main()
