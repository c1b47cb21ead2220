import pytest

import uhm
from test_uhm import isolated  # noqa: F401  # Every test runs seeded, in a folder of its own.


@pytest.fixture
def as_in_a_run():
    """`train` picks a matrix kernel, which rounds in its own way. A loop beside it must too."""
    with uhm.isolated(uhm.Args(device="cpu")):
        yield
