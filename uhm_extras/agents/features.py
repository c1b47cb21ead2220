"""Actors and critics that compute further inputs from their ordinary ones."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from uhm import Hyperparameters


def with_features(
    make_net: Callable, make_features: Callable, action_size: int, settings: Hyperparameters
) -> nn.Module:
    """The network is built with room for them, so data, model and exports need no change."""
    inputs = torch.zeros(settings.observation_dim + action_size)
    wider = copy.copy(settings)
    wider.observation_dim += len(make_features()(inputs)) - len(inputs)
    net = make_net(wider)
    for mlp in getattr(net, "twins", [net]):
        mlp.features = make_features()
        mlp.register_forward_pre_hook(add_features)
    return net


def add_features(mlp: Any, inputs: tuple[Tensor, ...]) -> Tensor:
    return mlp.features(torch.cat(inputs, dim=-1))
