"""`--landmarks`: on OGBench's arm, actor and critic also see the gripper's place among the objects.

A grasp or a press turns on a centimetre, a twentieth of a position's spread, and a small network
takes most of a short run to find that difference. These inputs are functions of the observation
and the action alone. They know the arm and the table, but not the task or the puzzle's rule.
"""

import math
import re

import torch
from torch import Tensor, nn

from uhm import Units, require
from uhm_extras.chunks.joints import JOINTS, has_arm

# After the joints, OGBench observes the gripper, then any cubes. Lengths are in decimetres.
GRIPPER_SIZE = 7  # x, y, z, the yaw's cosine and sine, the opening, and contact
CUBE_SIZE = 9  # x, y, z, a quaternion, and the yaw's cosine and sine
CUBES = {"single": 1, "double": 2, "triple": 3, "quadruple": 4, "octuple": 8, "scene": 1}
ACTION_SIZE = 5  # changes of x, y, z, the yaw and the opening
REACH = 0.21  # how far an action of 1 moves the gripper, by least squares on the play data
BUTTON_TOP = 1.6  # A gripper below this height is about to press.


class Cubes(nn.Module):
    """Each cube as seen from the gripper: the offset, coarse and fine, the twist, and nearness."""

    looks_ahead = False  # With it, the arm stalled after the first of two cubes.

    def __init__(self, count: int):
        super().__init__()
        self.count = count

    def forward(self, position: Tensor, yaw: Tensor, objects: Tensor) -> Tensor:
        cubes = objects[..., : self.count * CUBE_SIZE].unflatten(-1, (self.count, CUBE_SIZE))
        offset = cubes[..., :3] - position[..., None, :]
        twist = 4 * (torch.atan2(cubes[..., 8:], cubes[..., 7:8]) - yaw[..., None])  # 4 like sides
        distance = (offset[..., :2].square().sum(-1, keepdim=True) + 1e-4).sqrt()  # smooth at 0
        fine, nearness = 2 * (3 * offset).tanh(), 3 * (-2 * distance).exp()
        features = [offset, fine, 1.5 * twist.cos(), 1.5 * twist.sin(), nearness]
        return torch.cat(features, dim=-1).flatten(-2)


class Buttons(nn.Module):
    """Which button the gripper is over, which it is down on, and its offset from the nearest."""

    looks_ahead = True

    def __init__(self, rows: int, columns: int):
        super().__init__()
        axes = [torch.arange(count) - (count - 1) / 2 for count in (rows, columns)]
        self.places = nn.Buffer(torch.cartesian_prod(*axes), persistent=False)  # a decimetre apart

    def forward(self, position: Tensor, yaw: Tensor, objects: Tensor) -> Tensor:
        offset = position[..., None, :2] - self.places
        over = 3 * (-offset.square().sum(-1) / 0.4).exp()
        down = over * (6 * (BUTTON_TOP - position[..., 2:])).sigmoid()
        phase = 2 * math.pi * offset[..., 0, :]
        return torch.cat([over, down, phase.sin(), phase.cos()], dim=-1)


def objects_of(env_id: str) -> Cubes | Buttons:
    if board := re.match(r"puzzle-(\d)x(\d)", env_id):
        return Buttons(*map(int, board.groups()))
    return Cubes(next(count for word, count in CUBES.items() if word in env_id))


class WithLandmarks(nn.Module):
    """A network's inputs, followed by the objects as seen from the gripper.

    The critic sees the buttons again from where its actions should take the gripper, which tells it
    what they will press.
    """

    def __init__(self, env_id: str, units: Units):
        super().__init__()
        require(has_arm(env_id), "--landmarks needs a cube, scene or puzzle --env-id of OGBench's")
        self.objects, self.observation_size = objects_of(env_id), len(units.observation_centre)
        self.centre = nn.Buffer(units.observation_centre[JOINTS.stop :].clone(), persistent=False)
        self.scale = nn.Buffer(units.observation_scale[JOINTS.stop :].clone(), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        seen = self.centre + self.scale * inputs[..., JOINTS.stop : self.observation_size].detach()
        position, objects = seen[..., :3], seen[..., GRIPPER_SIZE:]
        yaw = torch.atan2(seen[..., 4:5], seen[..., 3:4])
        features = [inputs, self.objects(position, yaw, objects)]
        if self.objects.looks_ahead and inputs.shape[-1] > self.observation_size:
            move = inputs[..., self.observation_size :].unflatten(-1, (-1, ACTION_SIZE)).sum(-2)
            features.append(self.objects(position + REACH * move[..., :3], yaw, objects))
        return torch.cat(features, dim=-1)
