"""`--flow-output guided`: a regression finds a jump's mean and spread, and a flow its shape.

A flow alone spends its weights on carrying noise, so its jumps fall short and blur. A body that
moves by law then seems to move by chance, and the blur adds up along a policy's path.
"""

from copy import copy

from torch import Tensor

from uhm import MLP, Flow, Noise, Settings, Units
from uhm_extras.agents.chances import ChanceFlow

RARE = 10  # spreads from the mean. Anything farther would swamp the flow's gradient.


class GuidedFlow(ChanceFlow):
    def __init__(self, units: Units, settings: Settings):
        shallow = copy(settings)
        shallow.depth = min(settings.depth, 2)  # It runs at each of a sample's steps.
        super().__init__(units, shallow)
        size = len(units.stride)
        inputs = size + 2 * self.frequencies.shape[1] + settings.action_dim + 1
        self.guide = MLP(inputs, 2 * size, settings.width, settings.depth)

    def forward(self, *inputs: Tensor) -> Tensor:
        """The paper's plain velocity, from noise to what the guide leaves unexplained."""
        return Flow.forward(self, *inputs)

    def moments(self, state: Tensor, action: Tensor, n: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the spread of the move, in strides."""
        phases, n = state[..., :-1] @ self.frequencies, n[..., None]
        output = self.guide(state, action, n.log(), phases.sin() / 2, phases.cos() / 2)
        pace, log_spread = output.chunk(2, -1)  # A way grows as n, and a swing not at all.
        return n.sqrt() * pace, (log_spread - 1).clamp(-6, 3).exp()

    def move(self, x: Tensor, state: Tensor, action: Tensor, n: Tensor) -> Tensor:
        mean, spread = self.moments(state, action, n)
        return mean + spread * super().move(x, state, action, n)

    def move_errors(
        self, x1: Tensor, noise: Noise, state: Tensor, action: Tensor, n: Tensor
    ) -> list[Tensor]:
        mean, spread = self.moments(state, action, n)
        residual = (x1 - state) / self.stride - mean
        fixed, unit = residual.detach(), spread.detach()
        shape_error = Flow.error(self, (fixed / unit).clamp(-RARE, RARE), noise, state, action, n)
        spread_error = spread - 1.25 * fixed.abs()  # A Gaussian's σ is 1.25 times its mean size.
        # What can be known well counts for more, so that a jolt does not drown a slow lean.
        return [shape_error, residual / unit.sqrt(), spread_error / unit.sqrt() / 2]
