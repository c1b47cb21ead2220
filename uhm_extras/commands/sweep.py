"""Run environments × tasks × seeds × variants, on this machine or as a Slurm job array.

    uhm-sweep --envs standard --seeds 0 1 2 --variants uhm td -- --total-steps 500000

Flags after `--` go to every run. The same command again does only what is missing.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import queue
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import tyro

import uhm
from uhm import require
from uhm_extras.data import fetch, sources
from uhm_extras.data.linking import Episodes
from uhm_extras.optional import optional
from uhm_extras.processes import usable_cores
from uhm_extras.reports.tables import code_of, paper_scores, read_files
from uhm_extras.runs import envs, inputs, requests, stored, together, training
from uhm_extras.settings import AllSettings, all_settings

VARIANTS = {algo: f"--algo {algo}" for algo in ("uhm", "td", "dtd", "mbtd", "ghm")} | {
    "no-schedule": "--schedule-fraction 0",
    "no-flag": "--no-terminal-flag",
    "beta-0": "--beta 0",
    "beta-1": "--beta 1",
    "q-0.1": "--tail-mass 0.1",
    "q-1e-8": "--tail-mass 1e-8",
}
LARGEST_ARRAY = 1000  # Slurm's default limit is 1,001 jobs.


@dataclass
class Sweep:
    """Run a grid of uhm.py jobs. Flags after `--` go to every run."""

    # environments, or the paper's suites: standard, noisy, long-horizon
    envs: list[str] = field(default_factory=list)
    tasks: list[int] = field(default_factory=lambda: [1, 2, 3, 4, 5])  # 0 is the default task
    seeds: list[int] = field(default_factory=lambda: [0])
    # each an algorithm, an ablation, or "NAME=--flag value"
    variants: list[str] = field(default_factory=lambda: ["uhm"])
    out: Path = Path("runs/sweep")
    workers: int | None = None  # jobs at a time (None: one a GPU, else one a core; on Slurm, 256)
    slurm: bool = False  # submit a job array, and return
    partition: str | None = None  # on Slurm
    gpus: int = 1  # for each Slurm job
    cpus: int = 2  # for each Slurm job
    memory_gb: int = 16  # for each Slurm job
    minutes: int = 240  # Slurm's time limit; a job that reaches it is requeued, and continues
    dry_run: bool = False  # only list the missing jobs
    dataset: Path | None = None  # your own data; --envs may then be left out
    together: int = 1  # train up to this many runs of one dataset and shape as one stacked model


@dataclass
class Job:
    folder: Path
    flags: list[str]

    def args(self) -> uhm.Settings:
        return requests.parse(self.flags)

    @functools.cached_property
    def settings(self) -> AllSettings:
        """Checked here, where a login node may lack the device that the job will have."""
        return requests.parse([*self.flags, "--device", "cpu"])

    def is_done(self) -> bool:
        """The checkpoint decides. A job that is not done is run, and that says or mends why."""
        try:
            read_files(self.folder)
            saved = stored.read(self.folder)
            asked = inputs.identified(self.settings)
        except (OSError, ValueError):
            return False
        theirs, config = stored.settings_of(saved), saved["config"]
        if asked.dataset:
            if (dataset := own_data(asked)) is None:
                return False
            asked = inputs.with_marks(asked, dataset)
            is_same_data = saved["identity"]["data fingerprint"] == dataset.summary["fingerprint"]
        else:
            is_same_data = asked.data_source in ("auto", config["data"]["origin"])
            is_same_data &= not theirs.dataset
        if theirs.began_in:
            theirs.inputs = inputs.of_older_run(theirs.inputs, asked.inputs)
        return is_same_data and theirs.deciding() == asked.deciding()


def own_data(settings: AllSettings) -> Episodes | None:
    names = "dataset", "env_id", "task", "time_limit", "dataset_episodes", "as_stated"
    file = Path(str(settings.dataset)).expanduser()
    stamp = file.stat().st_mtime_ns if file.exists() else None
    return read_once(stamp, **{name: getattr(settings, name) for name in names})


@functools.lru_cache(maxsize=1)
def read_once(stamp: int | None, **given: Any) -> Episodes | None:
    """If a file cannot be read, its jobs will say why."""
    settings = all_settings(given)
    try:
        with envs.open_env(settings) or contextlib.nullcontext() as env:
            limit = settings.time_limit or envs.own_time_limit(env)
        return sources.read_steps(settings, None, None, limit)
    except uhm.InputError:
        return None


@dataclass
class Team:
    """The jobs that one process trains."""

    jobs: list[Job]

    def words(self) -> list[str]:
        if len(self.jobs) == 1:
            return [uhm.__file__, *self.jobs[0].flags]
        return ["-m", together.__name__, *(str(job.folder) for job in self.jobs)]

    def __call__(self) -> None:
        """On a Slurm node. The runs are in this process, so that submitit can requeue it."""
        if len(self.jobs) == 1:
            training.train(self.jobs[0].args())
        else:
            finished = together.train_folders([job.folder for job in self.jobs])
            require(finished, "a run failed: see output.log in its folder")

    def checkpoint(self) -> Any:
        return optional("submitit.helpers").DelayedSubmission(self)


def teams(jobs: list[Job], size: int) -> list[Team]:
    alike: dict[str, list[Job]] = {}
    for job in jobs:
        alike.setdefault(together.shared_settings(job.settings), []).append(job)
    starts = [(group, start) for group in alike.values() for start in range(0, len(group), size)]
    return [Team(group[start : start + size]) for group, start in starts]


def expand(sweep: Sweep, common: list[str]) -> list[Job]:
    names: list[str] = []
    for name in sweep.envs:
        names += [env for env, row in paper_scores().items() if row["suite"] == name] or [name]
    if sweep.dataset:
        common = ["--dataset", str(sweep.dataset), *common]
    jobs: dict[str, Job] = {}
    grid = itertools.product(sweep.variants, names or [""], sweep.tasks, sweep.seeds)
    for variant, env, task, seed in grid:
        name, is_custom, flags = variant.partition("=")
        problem = f"{name} is not one of {', '.join(VARIANTS)}, or NAME=--flag value"
        require(is_custom or name in VARIANTS, problem)
        is_folder = name.strip(". ") and not re.search(r"[/\\:]", name)
        require(is_folder, f"the variant's name '{name}' cannot name a folder in --out")
        named = requests.Args(env or None, task=task or None, device="cpu")
        label, own = named.env_id or "own-data", ["--seed", str(seed)]
        if named.env_id in uhm.ENVIRONMENTS:
            label, own = f"{label}-task{named.task}", ["--task", str(named.task), *own]
        if named.shards:
            label, own = f"{label}-100m", ["--shards", *own]
        if named.env_id:
            own = ["--env-id", named.env_id, *own]
        folder = sweep.out.resolve() / name / re.sub("[/:]", "_", f"{label}-seed{seed}")
        extra = shlex.split(flags if is_custom else VARIANTS[name])
        job = Job(folder, ["--threads", "1", *common, *extra, *own, "--run-dir", str(folder)])
        first = jobs.setdefault(str(folder).casefold(), job)  # Some file systems ignore case.
        require(first.flags == job.flags, f"two different jobs would share {folder}: rename one")
        if not job.settings.dataset:
            require(env, "give --envs or --dataset")
            require(named.env_id in uhm.ENVIRONMENTS, f"{env} is not an OGBench dataset or a suite")
    return list(jobs.values())


def with_data(jobs: list[Job]) -> list[Job]:
    """Fetch each dataset once, and leave out the jobs whose data cannot be had."""
    available: dict[tuple[Any, ...], bool] = {}
    ready = []
    for job in jobs:
        job.folder.mkdir(parents=True, exist_ok=True)
        # With this, a table reports the job even if it never runs.
        (job.folder / "command.json").write_text(json.dumps(job.flags))
        args = job.settings
        key = args.env_id, args.dataset_dir, args.data_source, args.dataset_episodes, args.shards
        if args.dataset is None and key not in available:
            try:
                available[key] = bool(fetch.any_file(args))
            except (uhm.InputError, OSError) as error:
                available[key] = False
                print(f"failed: no data for {args.env_id}: {error}", file=sys.stderr)
        if args.dataset or available[key]:
            ready.append(job)
    return ready


def worker_environments(workers: int | None) -> list[dict[str, str]]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else list(map(str, range(64)))
    gpus = gpus[: torch.cuda.device_count()]
    workers = workers or len(gpus) or usable_cores()
    paths = [str(Path(uhm.__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    share = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}  # in case it is not installed
    if not gpus:
        return [share] * workers
    return [share | {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} for index in range(workers)]


def run_locally(jobs: list[Job], sweep: Sweep) -> int:
    """Run each team in its own process, and return how many jobs succeeded."""
    slots: queue.Queue[dict[str, str]] = queue.Queue()
    for environment in worker_environments(sweep.workers):
        slots.put(environment)

    def run(team: Team) -> int:
        slot, log = slots.get(), team.jobs[0].folder / "output.log"
        try:
            with log.open("a") as output:
                words = [sys.executable, *team.words()]
                code = subprocess.call(words, stdout=output, stderr=output, env=os.environ | slot)
        finally:
            slots.put(slot)
        failed = [job for job in team.jobs if code and not job.is_done()]
        for job in team.jobs:
            own = job.folder / "output.log"
            last_line = (own if own.exists() else log).read_text(errors="replace").strip()
            last_line = last_line.rpartition("\n")[2]
            outcome = (
                f"failed: {job.folder}: {last_line}" if job in failed else f"done: {job.folder}"
            )
            print(outcome, flush=True)
        return len(team.jobs) - len(failed)

    pool = ThreadPoolExecutor(slots.qsize())
    try:
        return sum(pool.map(run, teams(jobs, sweep.together)))
    finally:
        pool.shutdown(cancel_futures=True)


def submit(jobs: list[Job], sweep: Sweep) -> int:
    """Queue the jobs that are not in Slurm's queue already, and return how many are in it now."""
    submitit = optional("submitit")
    name = "uhm-" + hashlib.sha256(bytes(sweep.out.resolve())).hexdigest()[:8]
    listing = ["squeue", "--noheader", "--array", "--format=%i", f"--name={name}"]
    queued = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split()

    def is_queued(job: Job) -> bool:
        path = job.folder / "slurm-id"
        return path.exists() and path.read_text() in queued

    new = [job for job in jobs if not is_queued(job)]
    root = shlex.quote(str(Path(uhm.__file__).resolve().parent))  # in case it is not installed
    logs = sweep.out / "slurm"
    executor = submitit.AutoExecutor(logs, cluster="slurm", slurm_max_num_timeout=100)
    executor.update_parameters(
        name=name,
        timeout_min=sweep.minutes,
        cpus_per_task=sweep.cpus,
        gpus_per_node=sweep.gpus or None,
        mem_gb=sweep.memory_gb,
        slurm_partition=sweep.partition,
        slurm_array_parallelism=sweep.workers or 256,
        slurm_additional_parameters={"requeue": True},
        slurm_setup=[f'export PYTHONPATH={root}"${{PYTHONPATH:+:$PYTHONPATH}}"'],
    )
    try:
        array = teams(new, sweep.together)
        for start in range(0, len(array), LARGEST_ARRAY):
            part = array[start : start + LARGEST_ARRAY]
            for team, handle in zip(part, executor.submit_array(part), strict=True):
                for job in team.jobs:
                    (job.folder / "slurm-id").write_text(handle.job_id)
    except submitit.core.utils.FailedJobError as error:
        raise uhm.InputError(f"Slurm refused the jobs: {error}") from error
    print(f"submitted {len(new)} jobs; {len(jobs) - len(new)} were queued already. Logs: {logs}")
    return len(jobs)


def main(words: list[str] | None = None) -> None:
    words = sys.argv[1:] if words is None else words
    split = words.index("--") if "--" in words else len(words)
    sweep = tyro.cli(Sweep, args=words[:split])
    try:
        require(sweep.workers is None or sweep.workers > 0, "--workers must be at least 1")
        require(sweep.together > 0, "--together must be at least 1")
        jobs = expand(sweep, words[split + 1 :])
        missing = [job for job in jobs if not job.is_done()]
        print(f"{len(jobs)} jobs, {len(missing)} to do", flush=True)
        codes = [code_of(read_files(job.folder)[0]) for job in jobs if job not in missing]
        if stale := sum(not re.fullmatch(f"{uhm.Agent.code}[^+]*", code) for code in codes):
            uhm.warn(f"other code trained {stale} of the jobs that are done; try a new --out")
        if sweep.dry_run:
            print(*(shlex.join(["python", "uhm.py", *job.flags]) for job in missing), sep="\n")
            return
        ready = with_data(missing)
        succeeded = (submit if sweep.slurm else run_locally)(ready, sweep)
        problem = f"{len(missing) - succeeded} of {len(missing)} jobs failed"
        require(succeeded == len(missing), f"{problem}; the same command tries them again")
    except (uhm.InputError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. Run the same command again to continue.")
