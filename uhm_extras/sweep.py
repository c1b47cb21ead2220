"""Run environments × tasks × seeds × variants, on this machine or as a Slurm job array.

    python experiments/sweep.py --envs standard --seeds 0 1 2 --variants uhm td -- --total-steps 500000

Flags after `--` go to every run. The same command again does only what is missing.
"""

import hashlib
import itertools
import json
import os
import queue
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import tyro

ROOT = Path(__file__).resolve().parents[1]
if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))

import uhm  # noqa: E402
from experiments.tables import paper_scores  # noqa: E402

VARIANTS = {algo: f"--algo {algo}" for algo in ("uhm", "td", "dtd", "mbtd", "ghm")} | {
    "no-schedule": "--schedule-fraction 0",
    "no-flag": "--no-terminal-flag",
    "beta-0": "--beta 0",
    "beta-1": "--beta 1",
    "q-0.1": "--tail-mass 0.1",
    "q-1e-8": "--tail-mass 1e-8",
}


@dataclass
class Sweep:
    """Run a grid of uhm.py jobs. Flags after `--` go to every run."""

    envs: list[str]  # environments, or the paper's suites: standard, noisy, long-horizon
    tasks: list[int] = field(
        default_factory=lambda: [1, 2, 3, 4, 5]
    )  # 0 is the environment's default task
    seeds: list[int] = field(default_factory=lambda: [0])
    variants: list[str] = field(
        default_factory=lambda: ["uhm"]
    )  # an algorithm, an ablation, or "NAME=--flag value"
    out: Path = Path("runs/sweep")
    workers: int | None = (
        None  # jobs at a time (None: one for each GPU, else for each core; on Slurm, 256)
    )
    slurm: bool = False  # submit a job array, and return
    partition: str | None = None  # on Slurm
    gpus: int = 1  # for each Slurm job
    cpus: int = 2  # for each Slurm job
    memory_gb: int = 16  # for each Slurm job
    minutes: int = 240  # Slurm's time limit; a job that reaches it is requeued, and continues
    dry_run: bool = False  # only list the missing jobs


@dataclass
class Job:
    folder: Path
    flags: list[str]

    def args(self) -> uhm.Args:
        return tyro.cli(uhm.Args, args=self.flags)

    def settings(self) -> Any:
        """Checked here, where a login node may lack the device that the job will have."""
        return uhm.resolve(replace(self.args(), device="cpu"))

    def is_done(self) -> bool:
        """A folder that was finished with other settings is not done: uhm.py then refuses it, and says why."""
        if not (self.folder / "result.json").exists():
            return False
        config = json.loads((self.folder / "config.json").read_bytes())
        args = self.args()
        wanted = uhm.resolve(replace(args, preset=args.preset or config["preset"], device="cpu"))
        free = set(uhm.FREE_SETTINGS.split()) - {"dataset"}
        same_origin = (
            wanted.data_source in ("auto", config["data"]["origin"]) or wanted.dataset is not None
        )
        return same_origin and all(
            config[key] == value for key, value in asdict(wanted).items() if key not in free
        )

    def __call__(self) -> None:
        """On a Slurm node. The run is in this process, so that submitit can requeue it on a signal."""
        uhm.train(self.args())

    def checkpoint(self) -> Any:
        return uhm.optional("submitit.helpers").DelayedSubmission(self)


def expand(sweep: Sweep, common: list[str]) -> list[Job]:
    paper, jobs = paper_scores(), {}
    envs = [
        env
        for name in sweep.envs
        for env in [e for e, row in paper.items() if row["suite"] == name] or [name]
    ]
    for variant, env, task, seed in itertools.product(
        sweep.variants, envs, sweep.tasks, sweep.seeds
    ):
        name, custom, flags = variant.partition("=")
        uhm.require(
            custom or name in VARIANTS,
            f"{name} is not one of {', '.join(VARIANTS)}, or NAME=--flag value",
        )
        named = uhm.resolve(uhm.Args(env_id=env, task=task or None, device="cpu"))
        is_ogbench = named.env_id in uhm.OGBENCH
        label = named.env_id + f"-task{named.task}" * is_ogbench
        folder = (
            sweep.out.resolve() / name / f"{label}-seed{seed}".replace("/", "_").replace(":", "_")
        )
        own = [
            "--env-id",
            named.env_id,
            *["--task", str(named.task)] * is_ogbench,
            "--seed",
            str(seed),
        ]
        extra = shlex.split(flags if custom else VARIANTS[name])
        jobs[folder] = job = Job(folder, [*common, *extra, *own, "--run-dir", str(folder)])
        uhm.require(
            job.settings().dataset or is_ogbench,
            f"{env} is not an OGBench dataset or one of the suites",
        )
    return list(jobs.values())


def with_data(jobs: list[Job]) -> list[Job]:
    """Fetch each dataset once, and leave out the jobs whose data cannot be had."""
    available: dict[tuple[Any, ...], bool] = {}
    ready = []
    for job in jobs:
        job.folder.mkdir(parents=True, exist_ok=True)
        (job.folder / "command.json").write_text(
            json.dumps(job.flags)
        )  # eval.py reports the job even if it never runs.
        args = job.settings()
        key = args.env_id, args.dataset_dir, args.data_source, args.dataset_episodes
        if args.dataset is None and key not in available:
            try:
                available[key] = bool(uhm.find_ogbench_file(args))
            except (uhm.InputError, OSError) as error:
                available[key] = False
                print(f"failed: no data for {args.env_id}: {error}", file=sys.stderr)
        ready += [job] if args.dataset or available[key] else []
    return ready


def run_locally(jobs: list[Job], workers: int | None) -> int:
    """Run each job in its own process, and return how many succeeded."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = (visible.split(",") if visible else list(map(str, range(64))))[
        : torch.cuda.device_count()
    ]
    workers = workers or len(gpus) or cores
    slots: queue.Queue[dict[str, str]] = queue.Queue()
    for index in range(
        workers
    ):  # A fixed thread count keeps a resumed job bit for bit, however many jobs are left.
        threads = {"OMP_NUM_THREADS": str(max(cores // workers, 1))}
        slots.put(threads | {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else threads)

    def run(job: Job) -> bool:
        slot, log = slots.get(), job.folder / "output.log"
        try:
            with log.open("a") as output:
                words = [sys.executable, str(ROOT / "uhm.py"), *job.flags]
                code = subprocess.call(words, stdout=output, stderr=output, env=os.environ | slot)
        finally:
            slots.put(slot)
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        print(f"failed: {job.folder}: {last_line}" if code else f"done: {job.folder}", flush=True)
        return code == 0

    pool = ThreadPoolExecutor(workers)
    try:
        return sum(pool.map(run, jobs))
    finally:
        pool.shutdown(cancel_futures=True)


def submit(jobs: list[Job], sweep: Sweep) -> int:
    """Queue the jobs that are not in Slurm's queue already, and return how many are in it now."""
    submitit = uhm.optional("submitit")
    name = "uhm-" + hashlib.sha256(bytes(sweep.out.resolve())).hexdigest()[:8]
    listing = ["squeue", "--noheader", "--array", "--format=%i", f"--name={name}"]
    queued = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split()
    new = [
        job
        for job in jobs
        if not ((path := job.folder / "slurm-id").exists() and path.read_text() in queued)
    ]
    executor = submitit.AutoExecutor(
        sweep.out / "slurm", cluster="slurm", slurm_max_num_timeout=100
    )
    executor.update_parameters(
        name=name,
        timeout_min=sweep.minutes,
        cpus_per_task=sweep.cpus,
        gpus_per_node=sweep.gpus or None,
        mem_gb=sweep.memory_gb,
        slurm_partition=sweep.partition,
        slurm_array_parallelism=sweep.workers or 256,
        slurm_additional_parameters={"requeue": True},
        slurm_setup=[f'export PYTHONPATH={shlex.quote(str(ROOT))}"${{PYTHONPATH:+:$PYTHONPATH}}"'],
    )
    try:
        for job, handle in zip(new, executor.submit_array(new) if new else [], strict=True):
            (job.folder / "slurm-id").write_text(handle.job_id)
    except submitit.core.utils.FailedJobError as error:
        raise uhm.InputError(f"Slurm refused the jobs: {error}") from error
    print(
        f"submitted {len(new)} jobs; {len(jobs) - len(new)} were queued already. Logs: {sweep.out / 'slurm'}"
    )
    return len(jobs)


def main(words: list[str]) -> None:
    split = words.index("--") if "--" in words else len(words)
    sweep = tyro.cli(Sweep, args=words[:split])
    try:
        uhm.require(sweep.workers is None or sweep.workers > 0, "--workers must be at least 1")
        jobs = expand(sweep, words[split + 1 :])
        missing = [job for job in jobs if not job.is_done()]
        print(f"{len(jobs)} jobs, {len(missing)} to do", flush=True)
        if sweep.dry_run:
            print(*(shlex.join(["python", "uhm.py", *job.flags]) for job in missing), sep="\n")
            return
        ready = with_data(missing)
        failed = len(missing) - (
            submit(ready, sweep) if sweep.slurm else run_locally(ready, sweep.workers)
        )
        uhm.require(
            not failed, f"{failed} of {len(missing)} jobs failed; the same command tries them again"
        )
    except (uhm.InputError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. Run the same command again to continue.")


if __name__ == "__main__":
    main(sys.argv[1:])
