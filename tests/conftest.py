import signal
from threading import RLock
from unittest import mock

import pytest

import uhm


@pytest.fixture(autouse=True)
def as_in_a_run(tmp_path, monkeypatch):
    """Seeded, offline, in a folder of its own, and on the matrix kernel that `train` picks.

    Another kernel rounds differently, so a test's own loop would part from the trainer's.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("urllib.request.urlopen", mock.Mock(side_effect=ConnectionError))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    with uhm.isolated(seed=0):
        monkeypatch.setattr(uhm, "GLOBALS_LOCK", RLock())  # A test may train in other threads.
        yield


@pytest.fixture(autouse=True)
def brief_ensemble(request, monkeypatch):
    """Only the slow tests look at how right an ensemble's value is."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr("uhm_extras.agents.ensemble.UPDATES", 4)
        monkeypatch.setattr("uhm_extras.agents.ensemble.MOST_STEPS", 20)
