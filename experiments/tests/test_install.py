import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_a_built_wheel_gives_a_command_that_trains_outside_the_checkout(tmp_path):
    (source := tmp_path / "source").mkdir()
    for name in ("uhm.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", source], cwd=tmp_path, check=True)
    subprocess.run([*pip, "install", *offline, "--target", "site", *tmp_path.glob("*.whl")], cwd=tmp_path, check=True)

    rows = np.arange(20.0)
    np.savez(tmp_path / "data.npz", observations=rows, actions=rows, rewards=rows, terminals=rows == 9)
    command = shutil.which("uhm", path=tmp_path / "site" / "bin")
    words = [command, "--dataset", "data.npz", "--total-steps", "2", "--run-dir", "run"]
    subprocess.run(words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert json.loads((tmp_path / "run" / "result.json").read_text())["step"] == 2
