import pytest

import uhm
from experiments import publish, tables


def test_results_page_matches_the_committed_logs():
    runs, notes = tables.read_runs(publish.RESULTS)
    assert runs and not notes
    assert publish.rebuilt_page(runs) == publish.PAGE.read_text(encoding="utf-8")


@pytest.mark.slow
def test_committed_agent_still_loads_and_solves_the_puzzle():
    path = publish.RESULTS / "puzzle-3x3-play.pt"
    agent = uhm.load(path)
    assert path.stat().st_size < 5e6 and (agent.args.task, agent.args.seed) == (4, 0)
    # Episodes are chaotic, so another processor draws a new sample. Random presses would almost never solve one.
    assert uhm.evaluate(agent, uhm.make_env("puzzle-3x3-play", 4), 12)["success"] >= 0.75
