"""Time an update of every algorithm on every path, on synthetic rows. It needs no simulator.

python experiments/speed.py --preset paper [--device cuda] [--threads 1] [--algos uhm td]
python experiments/speed.py --preset cpu --algos uhm --together 5
python experiments/speed.py --scale
"""

import argparse
import functools
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import uhm
from uhm_extras.agents import make_agent
from uhm_extras.data import formats
from uhm_extras.reports import tables
from uhm_extras.runs import together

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

    precision: Any
    compile: bool = False
    capture: bool = False
    members: int = 1

    def __str__(self) -> str:
        parts = [f"{'compiled' if self.compile else 'eager'} {self.precision}"]
        parts += ["CUDA graph"] * self.capture
        return ", ".join(parts + [f"each of {self.members} together"] * (self.members > 1))


def updater(args: uhm.Settings, dataset: uhm.Dataset, way: Way) -> Call:
    """The trainer's own update, past its compilation and capture."""
    args = uhm.Args(**vars(args) | {"precision": way.precision})
    agent, *others = [make_agent(args, dataset.units) for _ in range(way.members)]

    def update(losses: Any) -> Any:
        return agent.update(dataset.sample(agent), losses)

    results = uhm.updates(update, agent.losses, way.compile, way.capture)
    if others:
        stack = together.Stack(members=[agent, *others])
        results = stack.updates([dataset] * way.members, way.compile, way.capture)
    for _ in range(5):
        next(results)
    return functools.partial(next, results)


def seconds_per_call(calls: dict[Any, Call], device: str, seconds: float) -> dict[Any, float]:
    """The fastest of ten rounds, since other load only adds time. The calls take turns."""
    wait = torch.cuda.synchronize if device != "cpu" else lambda: None
    times: dict[Any, list[float]] = {name: [] for name in calls}
    for _ in range(10):
        for name, call in calls.items():
            call()
            wait()
            start, count = time.perf_counter(), 0
            while count < 2 or time.perf_counter() < start + seconds / 10:
                call()
                count += 1
            wait()
            times[name].append((time.perf_counter() - start) / count)
    return {name: min(values) for name, values in times.items()}


def square_products(device: str, precision: str | None) -> dict[Any, Call]:
    """Matrix products of several sizes, each under its number of FLOPs."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    sizes = [256, 512, 1024] if device == "cpu" else [256, 512, 1024, 8192]
    matrices = [torch.randn(size, size, device=device, dtype=dtype) for size in sizes]
    return {2 * len(x) ** 3: functools.partial(torch.mm, x, x, out=x.clone()) for x in matrices}


def hardware(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"


def counted_flops(args: uhm.Settings, dataset: uhm.Dataset) -> int:
    agent = make_agent(args, dataset.units)
    with FlopCounterMode(display=False) as counter:
        agent.update(dataset.sample(agent))
    return counter.get_total_flops()


def compare_paths(options: argparse.Namespace) -> None:
    # The puzzle's name gives the settings of an OGBench run. No simulator is made.
    args = uhm.Args("puzzle-3x3-play", device=options.device, preset=options.preset)
    device, fast, compile = args.device, args.precision, not options.no_compile
    on_gpu = device != "cpu"
    ways = [Way("fp32"), Way(fast), Way(fast, compile, on_gpu)]
    ways.append(Way(fast, compile, on_gpu, members=options.together))
    dataset = uhm.Dataset(synthetic_arrays(100_000)).to(device)
    products, rate, timings = square_products(device, fast), 0.0, []
    for algo in options.algos:
        settings = uhm.Args(**vars(args) | {"algo": algo})
        updates = {way: updater(settings, dataset, way) for way in dict.fromkeys(ways)}
        times = seconds_per_call(updates | products, device, options.seconds)
        rate = max(rate, *(flops / times[flops] for flops in products))
        flops, eager = counted_flops(settings, dataset), times[ways[0]]
        timings += [(algo, str(way), flops, times[way] / way.members, eager) for way in updates]

    rows = [["algo", "path", "GFLOP", "ms an update", "times eager fp32", "share of the limit"]]
    for algo, name, flops, seconds, eager in timings:
        figures = [f"{x:.2f}" for x in (flops / 1e9, 1e3 * seconds, eager / seconds)]
        rows.append([algo, name, *figures, f"{flops / rate / seconds:.0%}"])
    about = f"{args.preset} preset, {hardware(device)}, torch {torch.__version__}"
    print(f"{about}; {fast} products: {rate / 1e9:.0f} GFLOP/s\n\n{tables.markdown(rows)}")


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
        way = Way(args.precision, capture=args.device != "cpu")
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
    parser.add_argument("--algos", nargs="+", choices=algos, default=algos)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=2, help="spent on timing each path")
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled paths")
    parser.add_argument("--together", type=int, default=1, help="also time so many as one stack")
    parser.add_argument("--scale", action="store_true", help="compare dataset sizes, not paths")
    parser.add_argument("--rows", type=int, nargs="+", default=[10**6, 10**7], help="for --scale")
    options = parser.parse_args(words)
    torch.set_num_threads(options.threads)
    try:
        (compare_sizes if options.scale else compare_paths)(options)
    except uhm.InputError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
