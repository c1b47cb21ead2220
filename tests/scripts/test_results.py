import csv
import re
from types import SimpleNamespace

import numpy as np
import pytest

import uhm
from experiments import body_values, claim, publish
from uhm_extras.reports import tables
from uhm_extras.settings import all_settings


def test_results_page_matches_the_committed_logs():
    runs, notes = tables.read_runs(publish.RESULTS)
    assert runs and not notes
    page = publish.PAGE.read_text(encoding="utf-8")
    assert publish.rebuilt_page(page, runs) == page
    assert publish.unreported(page, runs) == []
    readme = (publish.ROOT / "README.md").read_text(encoding="utf-8")
    assert publish.rebuilt_page(readme, runs) == readme


def compact(table):
    return re.sub("-{3,}", "---", re.sub(" +", " ", table))


def made_up_run(name, score, **settings):
    config = vars(all_settings(uhm.Args("scene-play", device="cpu", run_dir=name, **settings)))
    config["data"] = {"origin": "official", "rows": 1000}
    result = {"training_seconds": 120, "return": -config["alpha"]}
    return tables.Run(config, score, {1: score}, "success", result)


RUNS = [
    made_up_run("td-1", 10, algo="td", seed=1, width=8),
    made_up_run("uhm-1", 20, seed=1, width=8, beta=1.0),
    made_up_run("uhm-2", 50, seed=2, width=8, beta=1.0),
    made_up_run("ghm-1", 0, algo="ghm", seed=1),
]


def test_blocks_show_each_seed_of_the_runs_that_they_name(tmp_path, monkeypatch):
    monkeypatch.setattr(publish, "SCORES", tmp_path / "scores.csv")
    rows = [publish.score_row(run, run.config["run_dir"]) for run in RUNS]
    with publish.SCORES.open("w") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    page = publish.rebuilt_page("a\n<!-- scores: uhm-* td-* -->\nstale\n<!-- end -->\nb", RUNS)
    assert compact(page).splitlines()[2:] == [
        "| run | seeds | each run | mean |",
        "|---|---|---|---|",
        "| uhm, beta=1.0 | 1 2 | 20.0, 50.0 | 35.0 |",
        "| td | 1 | 10.0 | 10.0 |",
        "",
        "All rows: scene-play, task 2, cpu preset, width=8, official, 1,000 rows, 50 episodes.",
        "<!-- end -->",
        "b",
    ]
    page = publish.rebuilt_page("<!-- table: uhm-* -->\n<!-- end -->", RUNS)
    assert "| official, 1,000 rows | 2 | 1 2 | 20.0, 50.0 | 35.0 | 43 |" in compact(page)


def test_the_claims_table_averages_tasks_within_a_seed_and_shares_a_stacks_time():
    runs = [
        made_up_run("run", 10 * place + 20 * seed + 2 * task, algo=algo, seed=seed, task=task)
        for place, algo in enumerate(publish.ALGOS)
        for seed in range(3)
        for task in (1, 2)
    ]
    rows = [publish.score_row(run, "run", together=6) for run in runs]
    cells = " | ".join(f"{mean} ± 20 (20 s)" for mean in (23, 33, 43, 53, 63))
    assert compact(publish.claim_table(rows)).splitlines()[2:] == [
        f"| scene-play | {cells} | 43, 40, 76, 31, 44 |",
        "| mean | 23 | 33 | 43 | 53 | 63 | |",
    ]
    with pytest.raises(uhm.InputError, match="no ghm run on scene-play"):
        publish.claim_table(rows[:-6])


def test_the_grids_best_point_has_the_most_success_over_tasks_and_then_the_highest_return():
    scores = {(0.1, 0.05): (100, 0), (0.3, 0.25): (60, 60), (0.2, 0.05): (50, 70)}
    runs = [
        made_up_run("run", score, alpha=alpha, ema_rate=rate)
        for (alpha, rate), own in scores.items()
        for score in own
    ]
    assert claim.best_point(runs) == {"alpha": 0.2, "ema_rate": 0.05}


@pytest.mark.slow
def test_a_tie_in_a_maze_goes_to_the_agent_that_ends_nearest_to_the_goal(monkeypatch):
    maze = {"env_id": "pointmaze-medium-navigate", "task": 1, "ema_rate": 0.05}
    runs = [made_up_run(name, 0, alpha=alpha) for name, alpha in [("still", 0.1), ("down", 0.2)]]
    for run in runs:
        run.config.update(maze)
        run.result["return"] = -1000

    def pushing(name):
        push = np.array([[0.0, name == "down"]])
        args = uhm.Args(maze["env_id"])
        return SimpleNamespace(
            args=args, step=0, plan=lambda _: push, value=lambda *_: np.zeros(())
        )

    monkeypatch.setattr(uhm, "load", pushing)
    # From (1, 1) the goal (6, 6) is 10 cells away, and a wall stops the push after one.
    assert [claim.cells_left(run, episodes=1) for run in runs] == [10, 9]
    assert claim.best_point(runs)["alpha"] == 0.2


def test_the_reported_seeds_take_the_grids_best_point(monkeypatch, tmp_path):
    stacks = []

    def trained(_, members, **shared):
        stacks.append([uhm.Args(**shared, **own) for own in members])
        grid = [(own["alpha"], own["ema_rate"]) for own in members if "alpha" in own]
        return [made_up_run("run", 100 * a + rate, alpha=a, ema_rate=rate) for a, rate in grid]

    monkeypatch.setattr(claim, "trained", trained)
    claim.compare("puzzle-3x3-play", "td", tmp_path)
    grid, final = stacks
    assert len(grid) == 4 and {args.seed for args in grid} == {9}
    assert [(x.seed, x.alpha, x.ema_rate) for x in final] == [(i, 0.1, 0.25) for i in range(3)]
    assert {args.algo for args in grid + final} == {"td"}


def test_a_run_that_is_only_drawn_counts_as_unreported(tmp_path):
    page = "<!-- table: uhm-* td-1 -->\n<!-- end -->\n<!-- all.png: * -->\n<!-- end -->"
    assert publish.unreported(page, RUNS) == ["ghm-1"]
    assert "![Learning curves](all.png)" in publish.rebuilt_page(page, RUNS, tmp_path)
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")


def test_block_that_names_no_run_is_refused():
    with pytest.raises(uhm.InputError, match=r"runs dtd-\*, and there are none"):
        publish.rebuilt_page("<!-- table: td-* dtd-* -->\n<!-- end -->", RUNS)


@pytest.mark.slow
def test_committed_agent_still_loads_and_solves_the_puzzle():
    path = publish.RESULTS / "puzzle-3x3-play.pt"
    agent = uhm.load(path)
    assert path.stat().st_size < 5e6 and (agent.args.task, agent.args.seed) == (4, 0)
    # Episodes are chaotic, so another processor draws a new sample. Chance would solve none.
    assert uhm.evaluate(agent, uhm.make_env("puzzle-3x3-play", 4), 12)["success"] >= 0.75


@pytest.mark.slow
def test_committed_chunked_agent_still_loads_and_solves_the_scene():
    path = publish.RESULTS / "scene-play.pt"
    agent = uhm.load(path)
    assert path.stat().st_size < 2e6 and (agent.args.chunk, agent.args.task) == (5, 2)
    assert uhm.evaluate(agent, uhm.make_env("scene-play", 2), 12)["success"] >= 0.75


@pytest.mark.slow
@pytest.mark.parametrize(("env_id", "task"), [("cube-double-play", 2), ("puzzle-4x4-play", 4)])
def test_committed_agents_of_the_hard_tasks_load_and_beat_standing_still(env_id, task):
    path = publish.RESULTS / f"{env_id}.pt"
    agent, env = uhm.load(path), uhm.make_env(env_id, task)
    assert path.stat().st_size < 2e6 and (agent.args.env_id, agent.args.task) == (env_id, task)
    env.reset(seed=0)
    standing_still = env.step(np.zeros(5))[1] * env.spec.max_episode_steps
    assert uhm.evaluate(agent, env, 12)["return"] > 0.85 * standing_still


def test_the_table_of_bodies_matches_the_committed_estimates():
    page = (publish.ROOT / "docs" / "no-simulator.md").read_text(encoding="utf-8")
    assert body_values.table(body_values.RESULTS) in page
