import numpy as np

from helpers import documented_code
from test_uhm import slow


@slow
def test_readme_example_learns_its_task():
    exec(documented_code("README.md")[0], names := {})
    assert np.all(names["agent"].act(np.array([[-0.5], [0.0], [0.5]])) > 0.5)
