"""Time each thing that a user calls, on a small input and a large one, on one thread.

python experiments/interfaces.py
"""

import contextlib
import io
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

ROOT = Path(__file__).resolve().parents[1]
if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))

import uhm  # noqa: E402
from uhm_extras.export import export  # noqa: E402
from uhm_extras.reports.tables import markdown  # noqa: E402


def drifting(rows: int) -> dict[str, np.ndarray]:
    """Episodes of 100 steps, in the shapes of Hopper-v5."""
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, (rows // 100, 101, 3)).astype(np.float32)
    states = 0.05 * actions.cumsum(1) @ rng.normal(size=(3, 11)).astype(np.float32)
    states = states[:, :-1] + rng.normal(size=(len(states), 1, 11)).astype(np.float32)
    arrays = {"observations": states.reshape(-1, 11), "actions": actions[:, 1:].reshape(-1, 3)}
    arrays |= {"rewards": states[..., 0].ravel(), "terminals": np.zeros(rows, bool)}
    return arrays | {"timeouts": np.arange(rows) % 100 == 99}


def seconds(call: Callable[[], Any]) -> float:
    """The fastest of up to 200 calls that fit in about two seconds."""
    with contextlib.redirect_stdout(io.StringIO()):
        first = timeit.timeit(call, number=1)
        return min([first, *timeit.repeat(call, number=1, repeat=min(int(2 / first), 200))])


def main() -> None:
    torch.set_num_threads(1)
    small, large = drifting(2000), drifting(1_000_000)
    s, a = large["observations"], large["actions"]
    with tempfile.TemporaryDirectory() as folder, uhm.make_env("Hopper-v5") as env:

        def train(arrays: Any, steps: int) -> uhm.Agent:
            place = tempfile.mkdtemp(dir=folder)
            return uhm.train(uhm.Args(total_steps=steps, run_dir=place, device="cpu"), arrays)

        with contextlib.redirect_stdout(io.StringIO()):
            agent = train(small, 1)
        command = partial(subprocess.run, cwd=ROOT, capture_output=True, check=True)
        calls: dict[str, Callable[[], Any]] = {
            "import torch": partial(command, [sys.executable, "-c", "import torch"]),
            "python uhm.py --help": partial(command, [sys.executable, "uhm.py", "--help"]),
            "Dataset, 2,000 rows": partial(uhm.Dataset, small),
            "Dataset, a million": partial(uhm.Dataset, large),
            "train, 1 update on 2,000 rows": partial(train, small, 1),
            "train, 300 updates on a million": partial(train, large, 300),
            "act, one row": partial(agent.act, s[0]),
            "act, a million": partial(agent.act, s),
            "value, a million": partial(agent.value, s, a),
            "predict, one row": partial(agent.predict, s[0], a[0], 5),
            "predict, 100,000": partial(agent.predict, s[:100_000], a[:100_000], 5),
            "load": partial(uhm.load, str(agent.args.run_dir)),
            "evaluate, ten episodes of Hopper-v5": partial(uhm.evaluate, agent, env, 10),
            "export to ONNX": partial(export, agent, Path(folder, "policy.onnx")),
        }
        rows = [[name, f"{1e3 * seconds(call):,.2f}"] for name, call in calls.items()]
    print(markdown([["call", "ms"], *rows]))


if __name__ == "__main__":
    main()
