"""A trained policy as a file that runs without this package: torch.export's .pt2, or ONNX."""

import copy
import io
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from uhm import Agent, require, with_noise, write_whole
from uhm_extras.data.units import layout_of
from uhm_extras.optional import optional


class Policy(nn.Module):
    """Raw observations (N, O) to raw actions (N, A), or to whole chunks (N, chunk, A).

    An agent with dict observations takes one tensor for each key, in the order that it stores.
    """

    def __init__(self, agent: Agent):
        super().__init__()
        agent = copy.deepcopy(agent).cpu().requires_grad_(False)
        self.actor, self.observations, self.actions = agent.actor, agent.observations, agent.actions
        self.chunk, origin = layout_of(agent.units).chunk, layout_of(agent.units).origin
        self.origin = torch.tensor(origin, dtype=torch.float64) if origin else None
        self.critic = agent.critic  # An actor with several heads asks it which to follow.
        self.noise = agent.settings.action_noise

    def forward(self, *parts: Tensor) -> Tensor:
        raw = torch.cat([part.flatten(1) for part in parts], dim=1)
        observations = self.observations(
            raw if self.origin is None else (raw - self.origin).float()
        )
        actions = with_noise(self.actor.act(observations, self.critic), self.noise)
        actions = self.actions.undo(actions)
        return actions.unflatten(1, (self.chunk, -1)) if self.chunk > 1 else actions


def export(agent: Agent, path: str | Path) -> None:
    """Write the policy for any batch size. The path's ending picks the kind."""
    path = Path(path).expanduser()
    require(path.suffix in (".pt2", ".onnx"), f"{path} must end in .pt2 or .onnx")
    require(not getattr(agent.args, "policy", None), "this run valued a policy, and learned none")
    layout = layout_of(agent.units)
    shapes = layout.keys or {"observations": [agent.settings.observation_dim]}
    kind = torch.float64 if layout.origin else torch.float32
    example = tuple(torch.zeros(2, *shape, dtype=kind) for shape in shapes.values())
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(
        Policy(agent).eval(), example, dynamic_shapes={"parts": (rows,) * len(example)}
    )
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else []:
            node.meta.pop("stack_trace", None)  # It holds the paths of this machine.
    if path.suffix == ".pt2":
        torch.export.save(program, content := io.BytesIO())
        return write_whole(path, content.getvalue())
    optional("onnxscript")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists operators that we never use.
    with warnings.catch_warnings(action="ignore"):
        model = torch.onnx.export(program, verbose=False)
    assert model is not None
    graph = model.model.graph
    for index, value in enumerate(output for node in graph for output in node.outputs):
        value.name = f"//{index}"  # No key of the user's can clash with it.
    for value, key in zip(graph.inputs, shapes, strict=True):
        value.name = key
    graph.outputs[0].name = "//actions" if "actions" in shapes else "actions"
    return write_whole(path, model.model_proto.SerializeToString())
