"""Record steps of OGBench's ant with the MuJoCo that its data was made on, for the tests to replay.

pip install mujoco==3.2.3 dm_control==1.0.23 ogbench
python experiments/record_ant.py tests/ant-steps-mujoco-3.2.3.npz
"""

import sys
from typing import Any

import gymnasium
import numpy as np
import ogbench  # noqa: F401  # It registers the environments.


def main() -> None:
    env, rng, rows = gymnasium.make("antmaze-medium-v0"), np.random.default_rng(0), []
    np.random.seed(0)
    env.reset(seed=0)
    for _ in range(200):
        action = rng.uniform(-1, 1, 8)
        info = env.step(action)[-1]
        rows.append((info["prev_qpos"], info["prev_qvel"], action, info["qpos"], info["qvel"]))
    keys = "qpos", "qvel", "actions", "next_qpos", "next_qvel"
    arrays: Any = dict(zip(keys, zip(*rows[::2], strict=True), strict=True))
    np.savez_compressed(sys.argv[1], **arrays)


if __name__ == "__main__":
    main()
