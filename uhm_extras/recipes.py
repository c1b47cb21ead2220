"""What a preset changes for one kind of environment. docs/method.md gives the reasons."""

from typing import Any

from uhm_extras import checks, chunks

# With the paper's β, the point's futures go through walls, which its data hardly touches.
POINT = {"beta": 1.0, "lambda_final": 0.9, "gamma": 0.997, "activation": "relu"}
POINT |= {"total_steps": 6000, "width": 64, "learning_rate": 2e-3}
ANT = {"alpha": 0.015, "gamma": 0.995, "activation": "relu"}
ANT |= {"total_steps": 30_000, "learning_rate": 3e-3}
# ReBRAC's. The γ and α in uhm.ENVIRONMENTS were tuned with the cpu preset's rates and aids.
PAPER_PUZZLE = {"gamma": 0.99, "alpha": 0.1}


def changes(env_id: str, preset: str) -> dict[str, Any]:
    if preset == "chunked":
        return chunks.recipe(env_id)
    if preset == "cpu" and env_id == "pointmaze-medium-navigate":
        return POINT
    if preset == "cpu" and env_id.startswith("antmaze") and env_id in checks.OGBENCH:
        return ANT
    if preset == "paper" and env_id.startswith("puzzle-3x3") and env_id in checks.OGBENCH:
        return PAPER_PUZZLE
    return {}
