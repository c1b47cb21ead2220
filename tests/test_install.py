import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import uhm
from test_uhm import ROOT


@pytest.mark.slow
def test_a_wheel_in_a_new_environment_does_everything_away_from_the_checkout(tmp_path):
    """The environment borrows this one's libraries, since tests have no network."""
    shutil.copytree(ROOT / "uhm_extras", "source/uhm_extras")
    for name in ("uhm.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "./source"], check=True)
    venv.create("new", symlinks=os.name == "posix")
    paths = sysconfig.get_paths("venv", {"base": tmp_path / "new"})
    install = ["--python", "new", "install", *offline, *Path().glob("*.whl")]
    subprocess.run([*pip, *install], check=True)
    Path(paths["purelib"], "libraries.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree("source")

    def run(name, words):
        command = [shutil.which(name, path=paths["scripts"]), *words.split()]
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert run("uhm", "--version") == f"uhm {uhm.__version__}\n"
    flags = "--dataset-dir data --data-source regenerated --dataset-episodes 2 --eval-episodes 1"
    flags += " --total-steps 2 --eval-every 2 --width 8 --chunk 2 --device cpu"
    run("uhm-sweep", f"--envs pointmaze-medium-navigate --tasks 1 --variants dtd -- {flags}")
    assert "| pointmaze-medium-navigate | regenerated, 2,002 rows |" in run("uhm-eval", "runs")
    (folder,) = Path("runs/sweep/dtd").iterdir()
    assert "1 episodes: success" in run("uhm-eval", f"{folder} --export policy.pt2 --episodes 1")
    code = json.loads((folder / "config.json").read_text())["code"]
    assert code == {"version": uhm.__version__, "commit": None} and Path("policy.pt2").exists()
