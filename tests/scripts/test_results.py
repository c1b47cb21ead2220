import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import uhm
from experiments import body_values, claim, claim_values, publish
from helpers import ALGOS
from uhm_extras.reports import intervals, tables
from uhm_extras.runs.upgrade import upgrade_settings
from uhm_extras.settings import all_settings


def test_the_pages_match_the_committed_scores_and_leave_no_seed_out():
    scores = publish.read_scores()
    for path in publish.ROOT / "README.md", publish.PAGE:
        page = path.read_text(encoding="utf-8")
        assert publish.rebuilt_page(page, scores) == page
    patterns = " ".join(block["patterns"] for block in publish.BLOCK.finditer(page))
    current = {name for name in scores if not name.startswith(("grid-", "release"))}
    assert set(publish.select(scores, patterns)) == current


def test_the_main_commands_logs_give_its_committed_scores():
    runs, notes = tables.read_runs(publish.RESULTS)
    kept = [publish.read_scores()[f"default-{run.config['run_dir']}"] for run in runs]
    assert len(runs) == 3 and not notes
    assert [row["score"] for row in kept] == [f"{run.score:.2f}" for run in runs]


def test_a_run_from_before_soap_is_not_taken_for_one_with_it():
    config = json.loads((publish.ROOT / "tests/release-0.3/cube/config.json").read_bytes())
    assert "optimizer=adam" in tables.variant_label(upgrade_settings(config, 2))


def compact(table):
    return re.sub("-{3,}", "---", re.sub(" +", " ", table))


def made_up_run(name, score, **settings):
    config = vars(all_settings(uhm.Args("scene-play", device="cpu", run_dir=name, **settings)))
    config |= {"data": {"origin": "official", "rows": 1000}, "hardware": "an abacus"}
    result = {"training_seconds": 120, "return": -config["alpha"]}
    return tables.Run(config, score, {1: score}, "success", result, {1: 120})


def row_of(score, **settings):
    row = publish.score_row(made_up_run("run", score, **settings), "run")
    return {key: str(value) for key, value in row.items()}  # as a CSV file gives it back


def test_a_table_shows_each_seed_of_the_runs_that_it_names():
    scores = {
        "td-1": row_of(10, algo="td"),
        "uhm-1": row_of(20, seed=1),
        "uhm-2": row_of(50, seed=2),
    }
    page = publish.rebuilt_page("a\n<!-- runs: uhm-* -->\nstale\n<!-- end -->\nb", scores)
    assert "| scene-play | 2 | official, 1,000 rows | 1, 2 | 20, 50 | 35 |" in compact(page)
    assert "stale" not in page and page.endswith("<!-- end -->\nb")


def test_the_claims_table_averages_tasks_within_a_seed_and_weighs_the_sets_alike():
    rows = [
        row_of(10 * place + 20 * seed + 2 * task, algo=algo, seed=seed, task=task)
        for place, algo in enumerate(publish.ALGOS)
        for seed in range(3)
        for task in (1, 2)
    ]
    rows += [row_of(51, algo=x, seed=s) | {"environment": "b"} for x in ALGOS for s in range(3)]
    first, _, means, chances = compact(publish.claim_table(rows)).splitlines()[2:]
    # One resample in 27, which is over 2.5%, is the worst seed three times.
    cells = " | ".join(f"{mean} [{mean - 20}, {mean + 20}]" for mean in (23, 33, 43, 53, 63))
    assert first == f"| scene-play | {cells} |"
    beside = (
        "| scene-play | ours | 23 | 33 | 43 | 53 | 63 |\n| | the paper | 43 | 40 | 76 | 31 | 44 |"
    )
    assert beside in compact(publish.beside_table(rows))
    assert means.startswith("| mean | 37 [27, 47] | 42 [32, 52] |")
    # Of nine pairs, UHM wins 3, 2, 1 and 0.5 on the first set, and ties all on the second.
    assert re.findall(r"(\d+) \[", chances) == ["42", "36", "31", "28"]
    with pytest.raises(uhm.InputError, match="no ghm run on b"):
        publish.claim_table(rows[:-3])


def test_a_table_of_tasks_lists_each_seed_in_order_and_has_no_mean_over_a_gap():
    rows = [row_of(20, task=2, seed=1), row_of(10, task=2), row_of(45, task=1), row_of(0, task=3)]
    rows += [row_of(6, task=1, algo="td"), row_of(2, task=2, algo="td")]
    rows += [row_of(30, task=1, algo="dtd")]
    assert compact(publish.task_table(rows)).splitlines()[2:] == [
        "| 1 | 45 | 6 | 30 | | |",
        "| 2 | 10, 20 | 2 | | | |",
        "| 3 | 0 | | | | |",
        "| mean of 1, 2 | 30 | 4 | | | |",
        "| mean of 1, 2, 3 | 20 | | | | |",
        "| the paper, over five | 43 | 40 | 76 | 31 | 44 |",
    ]


def test_a_runs_q_and_true_return_are_kept_and_drawn_at_its_algorithm():
    rows = []
    for algo, q, earned in ("td", -10, -70), ("uhm", -20, -30):
        run = made_up_run("run", 0, algo=algo)
        run.result.update(first_q=q, discounted_return=earned)
        rows.append(publish.score_row(run, "run"))
    rows.append(rows[-1] | {"task": 5})  # with nothing to compare it with
    (axes,) = claim_values.picture(rows, Path("values.png")).axes
    points = {x.get_label(): x.get_offsets().tolist() for x in axes.collections[1:]}
    assert [label.get_text() for label in axes.get_xticklabels()] == ["UHM", "TD"]
    assert points == {"Q": [[0, -20], [1, -10]], "true return": [[0, -30], [1, -70]]}


def test_the_chance_of_beating_is_mann_whitneys_statistic():
    ours, theirs = (np.random.default_rng(seed).integers(0, 4, (2, 5)) for seed in (0, 1))
    expected = 100 * stats.mannwhitneyu(ours, theirs, axis=1).statistic.mean() / 25
    assert intervals.chance_of_beating(*ours, *theirs) == pytest.approx(expected)


def test_the_grids_best_point_has_the_most_success_over_tasks_and_then_the_highest_return():
    scores = {(0.1, 0.5): (100, 0), (0.3, 0.8): (60, 60), (0.2, 0.5): (50, 70)}
    rows = [
        row_of(score, alpha=alpha, lambda_final=lam)
        for (alpha, lam), own in scores.items()
        for score in own
    ]
    assert claim.best_point(rows) == {"alpha": 0.2, "lambda_final": 0.5}


def test_the_reported_seeds_take_the_grids_best_point_and_nothing_is_run_twice(monkeypatch):
    stacks, runs = [], {}

    def train(members):
        stacks.append(members)
        for x in members:
            own = {"seed": x.seed, "alpha": x.alpha, "lambda_final": x.lambda_final}
            runs[x.run_dir] = made_up_run("run", 100 * x.alpha - x.lambda_final, **own)
        return []

    monkeypatch.setattr(publish, "SCORES", Path("scores.csv"))
    publish.SCORES.write_text(",".join(row_of(0)) + "\n")
    monkeypatch.setattr(claim.together, "train", train)
    monkeypatch.setattr(tables, "read_runs", lambda path: ([runs[str(path)]], []))
    for _ in range(2):
        claim.compare("puzzle-3x3-play", "td", out=Path("runs"), alone=False)
    grid, final = stacks
    assert len(grid) == 4 and {args.seed for args in grid} == {9}
    assert [(x.seed, x.alpha, x.lambda_final) for x in final] == [(i, 0.1, 0.5) for i in range(3)]
    assert {args.algo for args in grid + final} == {"td"} and len(publish.read_scores()) == 7


def committed(kind, env, algo):
    scores = publish.read_scores()
    return [row for name, row in scores.items() if name.startswith(f"{kind}-{env}-{algo}-")]


@pytest.mark.parametrize("env", claim.TRIALS)
def test_the_committed_claim_has_each_grids_best_point_and_the_sets_length(env):
    for algo in ALGOS:
        grid, final = committed("grid", env, algo), committed("claim", env, algo)
        assert {row["seed"] for row in grid} == {"9"}
        assert {float(row["alpha"]) for row in grid} == set(claim.TRIALS[env].alphas)
        best = (*claim.best_point(grid).values(), uhm.Args(env).total_steps)
        keys = "alpha", "lambda_final", "updates"
        assert {tuple(float(row[key]) for key in keys) for row in final} == {best}


def test_each_set_in_the_claims_table_has_three_seeds_of_every_task_and_algorithm():
    blocks = publish.BLOCK.finditer(publish.PAGE.read_text(encoding="utf-8"))
    (patterns,) = (block["patterns"] for block in blocks if block["kind"] == "claim")
    scores = publish.read_scores()
    sets = {scores[name]["environment"] for name in publish.select(scores, patterns)}
    assert sets == claim.TRIALS.keys() - {"scene-noisy"}  # which has a table of its own
    for (env, trial), algo in itertools.product(claim.TRIALS.items(), ALGOS):
        runs = [(int(row["task"]), int(row["seed"])) for row in committed("claim", env, algo)]
        expected = list(itertools.product(trial.tasks, (0, 1, 2)))
        if (env, algo) == ("scene-noisy", "uhm"):
            expected += [(4, 0), (5, 0)]
        assert sorted(runs) == expected


def test_block_that_names_no_run_is_refused():
    with pytest.raises(uhm.InputError, match=r"runs dtd-\*, and there are none"):
        publish.rebuilt_page("<!-- runs: td-* dtd-* -->\n<!-- end -->", {"td-1": row_of(0)})


@pytest.mark.slow
def test_committed_agent_still_loads_and_solves_the_puzzle():
    path = publish.RESULTS / "puzzle-3x3-play.pt"
    agent = uhm.load(path)
    assert path.stat().st_size < 5e6 and (agent.args.task, agent.args.seed) == (4, 0)
    # Episodes are chaotic, so another processor draws a new sample. Chance would solve none.
    assert uhm.evaluate(agent, uhm.make_env("puzzle-3x3-play", 4), 12)["success"] >= 0.75


@pytest.mark.slow
def test_committed_agent_of_the_noisy_scene_is_the_default_recipes_and_solves_it():
    path = publish.RESULTS / "scene-noisy.pt"
    agent, usual = uhm.load(path), uhm.Args("scene-noisy", task=1, dataset_episodes=1000)
    assert type(agent) is uhm.Agent and agent.args.deciding() == usual.deciding()
    assert path.stat().st_size < 2e6 and agent.args.beta == 0.3
    assert uhm.evaluate(agent, uhm.make_env("scene-noisy", 1), 20)["success"] >= 0.5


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
