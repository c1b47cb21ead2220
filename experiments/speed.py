"""Time an update of every algorithm on every path, on synthetic rows. It needs no simulator.

python experiments/speed.py --preset paper [--device cuda] [--threads 1] [--algos uhm td]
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
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import uhm
from uhm_extras import formats


def updater(agent: uhm.Agent, dataset: uhm.Dataset, compile: bool, capture: bool) -> Callable:
    """The trainer's own update, past its compilation and capture."""

    def update(losses: Any) -> Any:
        return agent.update(dataset.sample(agent), losses)

    results = uhm.updates(update, agent.losses, compile, capture)
    for _ in range(5):
        next(results)
    return functools.partial(next, results)


def synthetic_arrays(rows: int) -> dict[str, np.ndarray]:
    """Random numbers in puzzle-3x3's shapes and OGBench's layout."""
    rng = np.random.default_rng(0)
    masks = rng.random(rows) > 0.002
    arrays = {
        "observations": rng.random((rows, 55), np.float32),
        "actions": rng.random((rows, 5), np.float32),
    }
    return arrays | {
        "masks": masks,
        "rewards": -masks.astype(np.float32),
        "terminals": np.arange(rows) % 1001 == 1000,
    }


def seconds_per_call(
    calls: dict[Any, Callable[[], Any]], device: str, seconds: float
) -> dict[Any, float]:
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


def square_products(device: str, precision: str) -> dict[Any, Callable[[], Any]]:
    """Matrix products of several sizes, each under its number of FLOPs."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    matrices = [torch.randn(size, size, device=device, dtype=dtype) for size in (256, 512, 1024)]
    matrices += [torch.randn(8192, 8192, device=device, dtype=dtype)] if device != "cpu" else []
    return {2 * len(x) ** 3: functools.partial(torch.mm, x, x, out=x.clone()) for x in matrices}


def counted_flops(args: uhm.Args, dataset: uhm.Dataset) -> int:
    agent = uhm.Agent(args, dataset.units)
    with FlopCounterMode(display=False) as counter:
        agent.update(dataset.sample(agent))
    return counter.get_total_flops()


def compare_paths(options: argparse.Namespace) -> None:
    defaults = uhm.resolve(uhm.Args(device=options.device, preset=options.preset))
    device, fast = defaults.device, str(defaults.precision)
    paths: list[tuple[Any, bool, bool]] = [("fp32", False, False), (fast, False, False)]
    paths += [(fast, True, False), (fast, True, device != "cpu")]
    dataset = uhm.Dataset(synthetic_arrays(100_000)).to(device)
    products, rate, rows = square_products(device, fast), 0.0, []
    for algo in options.algos:
        updates = {}
        for precision, compile, capture in dict.fromkeys(paths):
            args = uhm.Args(algo=algo, device=device, preset=defaults.preset, precision=precision)
            name = f"{'compiled' if compile else 'eager'} {precision}{', CUDA graph' * capture}"
            if not (compile and options.no_compile):
                updates[name] = updater(uhm.Agent(args, dataset.units), dataset, compile, capture)
        flops, times = (
            counted_flops(args, dataset),
            seconds_per_call(updates | products, device, options.seconds),
        )
        rate = max(rate, *(count / times[count] for count in products))
        rows += [(algo, name, flops, times[name], times["eager fp32"]) for name in updates]
    hardware = (
        f"{torch.get_num_threads()} CPU threads"
        if device == "cpu"
        else torch.cuda.get_device_name(device)
    )
    limit = f"{fast} products: {rate / 1e9:.0f} GFLOP/s"
    print(f"{defaults.preset} preset, {hardware}, torch {torch.__version__}; {limit}")
    print(
        "| algo | path | GFLOP | ms an update | times eager fp32 | share of the limit |\n"
        + "|---" * 6
        + "|"
    )
    for algo, name, flops, seconds, eager in rows:
        ratios = f"{eager / seconds:.2f} | {flops / rate / seconds:.0%}"
        print(f"| {algo} | {name} | {flops / 1e9:.2f} | {1e3 * seconds:.2f} | {ratios} |")


def compare_sizes(options: argparse.Namespace) -> None:
    updates, memory = {}, {}
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            arrays: Any = synthetic_arrays(rows)
            np.savez(path := Path(folder, "rows.npz"), **arrays)
            del arrays
            tracemalloc.start()
            dataset = uhm.Dataset(formats.read_file(path))
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        kept = sum(
            value.nbytes for value in vars(dataset).values() if isinstance(value, torch.Tensor)
        )
        memory[rows] = f"{kept / 1e6:.0f} | {peak / kept:.2f}"
        agent = uhm.Agent(uhm.Args(device=options.device, preset=options.preset), dataset.units)
        updates[rows] = updater(agent, dataset.to(agent.args.device), False, agent.step.is_cuda)
    print("| rows | ms an update | MB kept | peak while loading / kept |\n" + "|---" * 4 + "|")
    for rows, seconds in seconds_per_call(updates, agent.args.device, options.seconds).items():
        print(f"| {rows:,} | {1e3 * seconds:.2f} | {memory[rows]} |")


def main(words: list[str]) -> None:
    algos = ["uhm", "td", "dtd", "mbtd", "ghm"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--preset", choices=["paper", "cpu"], default="paper")
    parser.add_argument("--device", help="default: cuda if there is one")
    parser.add_argument("--algos", nargs="+", choices=algos, default=algos)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=2, help="spent on timing each path")
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled paths")
    parser.add_argument("--scale", action="store_true", help="compare dataset sizes, not paths")
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[1_000_000, 10_000_000], help="the sizes for --scale"
    )
    options = parser.parse_args(words)
    torch.set_num_threads(options.threads)
    try:
        (compare_sizes if options.scale else compare_paths)(options)
    except uhm.InputError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
