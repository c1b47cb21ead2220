"""What lets a CPU check an update's fitness for a CUDA graph."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import uhm
from helpers import make_agent


class SyncDetector(TorchDispatchMode):
    """Fails on what makes a GPU wait: scalar reads, data-dependent shapes and tensor literals."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        if op.__name__.startswith(("index.", "index_put")):
            tags = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not tags and not op.__name__.startswith(("lift_fresh", "geometric")), (
            f"{op} waits for the host"
        )
        return op(*args, **kwargs or {})


class RecordedGraph(TorchDispatchMode):
    """Stands in for a CUDA graph. Recording changes nothing, and a replay runs no Python."""

    def __init__(self):
        super().__init__()
        self.kernels, self.before = [], []

    @torch.no_grad()
    def __exit__(self, *error):
        super().__exit__(*error)
        torch.set_rng_state(self.random_state)
        for tensor, value in reversed(self.before):
            tensor.copy_(value)

    def __enter__(self):
        self.random_state = torch.get_rng_state()
        return super().__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._schema.is_mutable:
            self.before += [
                (x, x.detach().clone()) for x in tree_leaves(args) if torch.is_tensor(x)
            ]
        result = op(*args, **kwargs or {})
        if op.namespace == "aten" and not op.is_view:
            self.kernels.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.kernels:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if old is not None:
                    old.copy_(new)


def stand_in_for_cuda():
    calls = dict.fromkeys(["Stream", "stream", "synchronize"], mock.MagicMock())
    return mock.patch.multiple(
        torch.cuda, CUDAGraph=RecordedGraph, graph=lambda graph, stream: graph, **calls
    )


def trainers_updates(agent, dataset, compile=False, capture=False):
    return uhm.updates(agent, dataset.to(agent.args.device), compile, capture)


def run_for(dataset, steps, compile=False, capture=False, **settings):
    """An agent after some updates, and the metrics of each."""
    agent = make_agent(dataset, total_steps=steps, **settings)
    results, rows = trainers_updates(agent, dataset, compile, capture), []
    for _ in range(steps):
        rows.append({name: value.item() for name, value in next(results).items()})
    return agent, rows
