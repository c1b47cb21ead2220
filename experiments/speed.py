"""Time an update of every algorithm on every path, on synthetic rows. It needs no simulator.

python experiments/speed.py --preset paper [--device cuda] [--threads 1] [--algos uhm td]
python experiments/speed.py --preset cpu --algos uhm --together 5
python experiments/speed.py --preset cpu --algos uhm --peer    (needs d3rlpy)
python experiments/speed.py --scale
"""

import argparse
import contextlib
import functools
import io
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import uhm
from uhm_extras.agents import make_agent
from uhm_extras.data import formats
from uhm_extras.optional import optional
from uhm_extras.reports import tables
from uhm_extras.runs import stack

Call = Callable[[], Any]


def synthetic_arrays(rows: int) -> dict[str, np.ndarray]:
    """Random numbers in puzzle-3x3's shapes and OGBench's layout."""
    rng = np.random.default_rng(0)
    observations = rng.random((rows, 55), np.float32)
    observations[:, 0] = np.arange(rows) % 1001  # a clock, so that the rows are seen to be in order
    masks = rng.random(rows) > 0.002
    arrays: Any = {"observations": observations, "actions": rng.random((rows, 5), np.float32)}
    arrays |= {"masks": masks, "rewards": -masks.astype(np.float32)}
    return arrays | {"terminals": np.arange(rows) % 1001 == 1000}


class Way(NamedTuple):
    """One path through the trainer's update."""

    compile: bool = False
    capture: bool = False
    members: int = 1

    def __str__(self) -> str:
        parts = ["compiled" if self.compile else "eager"]
        parts += ["CUDA graph"] * self.capture
        return ", ".join(parts + [f"each of {self.members} together"] * (self.members > 1))


def updater(args: uhm.Settings, dataset: uhm.AugmentedDataset, way: Way) -> Call:
    """The trainer's own update, past its compilation and capture."""
    agent, *others = [make_agent(args, dataset.units) for _ in range(way.members)]
    results = uhm.updates(agent, dataset, way.compile, way.capture)
    if others:
        team = stack.Stack([agent, *others], [dataset] * way.members)
        results = team.updates(way.compile, way.capture)
    for _ in range(5):
        next(results)
    return functools.partial(next, results)


def timed(call: Call, count: int, device: str) -> float:
    """Seconds a call. A GPU only queues its work, so the clock waits for it at both ends."""
    wait = torch.cuda.synchronize if device != "cpu" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - start) / count


def seconds_per_call(calls: dict[Any, Call], device: str, seconds: float) -> dict[Any, float]:
    """The fastest of ten rounds, since other load only adds time. The calls take turns."""
    counts = {name: 1 + int(seconds / 10 / timed(call, 3, device)) for name, call in calls.items()}
    rounds = [{name: timed(calls[name], counts[name], device) for name in calls} for _ in range(10)]
    return {name: min(times[name] for times in rounds) for name in calls}


class Products(TorchDispatchMode):
    """Records an update's matrix products. Replayed alone, they are the limit of its speed."""

    def __init__(self, args: uhm.Settings, dataset: uhm.AugmentedDataset):
        super().__init__()
        self.pairs: list[tuple[torch.Tensor, ...]] = []
        agent = make_agent(args, dataset.units)
        with self:
            agent.update(dataset.sample(agent))
        self.flops = sum(2 * left.numel() * right.shape[1] for left, right in self.pairs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.pairs.append(tuple(factor.detach() for factor in args[-2:]))
        return op(*args, **kwargs or {})

    def update(self) -> dict:
        for pair in self.pairs:
            torch.mm(*pair)
        return {}

    def replayer(self, capture: bool) -> Call:
        results = uhm.replayed(self.update) if capture else iter(self.update, None)
        for _ in range(5):  # past the capture
            next(results)
        return functools.partial(next, results)


def peer_updater(args: uhm.Settings) -> Call:
    """d3rlpy's ReBRAC, which has no model, at the same width, depth and batch size."""
    with contextlib.redirect_stdout(io.StringIO()):  # its log
        d3rlpy, arrays = optional("d3rlpy"), synthetic_arrays(100_000)
        columns = [arrays[key] for key in ("observations", "actions", "rewards", "terminals")]
        data = d3rlpy.dataset.MDPDataset(*columns)
        layers = functools.partial(d3rlpy.models.VectorEncoderFactory, [args.width] * args.depth)
        peer = d3rlpy.algos.ReBRACConfig(
            batch_size=args.batch_size,
            actor_encoder_factory=layers(),
            critic_encoder_factory=layers(use_layer_norm=True),
        ).create(args.device != "cpu" and "cuda:0")
        peer.build_with_dataset(data)
    return lambda: peer.update(data.sample_transition_batch(args.batch_size))


def hardware(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"


def compare_paths(options: argparse.Namespace) -> None:
    # The puzzle's name gives the settings of an OGBench run. No simulator is made.
    args = uhm.Args("puzzle-3x3-play", device=options.device, preset=options.preset)
    device, compile = args.device, not options.no_compile
    on_gpu = device != "cpu"
    ways = [Way(), Way(False, on_gpu), Way(compile, on_gpu), Way(compile, on_gpu, options.together)]
    dataset = uhm.Dataset(synthetic_arrays(100_000)).to(device)
    print(f"{args.preset} preset, {hardware(device)}, torch {torch.__version__}\n")
    columns = ["algo", "path", "GFLOP", "ms an update", "share of the limit"]
    peer = {"peer": peer_updater(args)} if options.peer else {}
    columns += ["times ReBRAC's speed"] * options.peer
    print("|", " | ".join(columns), "|")
    print("|---" * len(columns) + "|")
    for algo in options.algos:
        settings = uhm.Args(**vars(args) | {"algo": algo})
        products = Products(settings, dataset)
        for way in dict.fromkeys(ways):  # Each row is printed at once: compiling takes minutes.
            calls = {"ours": updater(settings, dataset, way), "limit": products.replayer(on_gpu)}
            times = seconds_per_call(calls | peer, device, options.seconds)
            seconds = times["ours"] / way.members
            cells = [algo, str(way), f"{products.flops / 1e9:.2f}", f"{1e3 * seconds:.2f}"]
            cells += [
                f"{times['limit'] / seconds:.0%}",
                *(f"{times[x] / seconds:.2f}" for x in peer),
            ]
            print("|", " | ".join(cells), "|", flush=True)


def compare_sizes(options: argparse.Namespace) -> None:
    args = uhm.Args(device=options.device, preset=options.preset)
    updates, loading = {}, {}
    for count in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            arrays: Any = synthetic_arrays(count)
            np.savez(path := Path(folder, "rows.npz"), **arrays)
            del arrays
            tracemalloc.start()
            start = time.perf_counter()
            dataset = uhm.Dataset(formats.read_file(path))
            seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        kept = sum(value.nbytes for value in dataset.buffers())
        loading[count] = [f"{seconds:.1f}", f"{kept / 1e6:.0f}", f"{peak / kept:.2f}"]
        way = Way(capture=args.device != "cpu")
        updates[count] = updater(args, dataset.to(args.device), way)
    rows = [["rows", "ms an update", "s to load", "MB kept", "peak while loading / kept"]]
    for count, seconds in seconds_per_call(updates, args.device, options.seconds).items():
        rows.append([f"{count:,}", f"{1e3 * seconds:.2f}", *loading[count]])
    print(tables.markdown(rows))


def main(words: list[str]) -> None:
    algos, formatter = ["uhm", "td", "dtd", "mbtd", "ghm"], argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--preset", choices=["paper", "cpu"], default="paper")
    parser.add_argument("--device", help="default: cuda if there is one")
    parser.add_argument("--peer", action="store_true", help="also time d3rlpy's ReBRAC")
    parser.add_argument("--algos", nargs="+", choices=algos, default=algos)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=2, help="spent on timing each path")
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled paths")
    parser.add_argument("--together", type=int, default=1, help="also time so many as one stack")
    parser.add_argument("--scale", action="store_true", help="compare dataset sizes, not paths")
    parser.add_argument("--rows", type=int, nargs="+", default=[10**6, 10**7], help="for --scale")
    options = parser.parse_args(words)
    try:
        with uhm.isolated(
            0, uhm.Args(device=options.device).device, options.threads
        ):  # as in a run
            (compare_sizes if options.scale else compare_paths)(options)
    except uhm.InputError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
