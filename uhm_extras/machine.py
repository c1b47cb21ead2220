"""Facts about the machine and the code that a run is on."""

import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import torch

import uhm


def usable_cores() -> int:
    if share := os.environ.get("UHM_CORES"):  # A sweep gives each of its jobs a share.
        return int(share)
    if hasattr(os, "sched_getaffinity"):  # On a cluster, this is fewer than the node has.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def output_of(*words: str | Path) -> str:
    """What a command prints, or nothing if it is missing or fails."""
    try:
        return subprocess.run(words, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def hardware(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = match[1] if match else platform.processor() or platform.machine()
    return f"{name}, {torch.get_num_threads()} of {usable_cores()} threads"


def commit() -> str | None:
    """The commit of a checkout, marked if it has changes, or of an install from a git URL."""
    root = Path(uhm.__file__).resolve().parent
    if (root / ".git").exists():
        return (
            output_of("git", "-C", root, "describe", "--always", "--dirty", "--exclude=*") or None
        )
    for package in importlib.metadata.distributions(name="uhm", path=[str(root)]):
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None


def warn_of_an_unusable_gpu() -> None:
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    if gpus := re.findall(r"^GPU \d+: ([^(\n]*)", output_of("nvidia-smi", "-L"), re.MULTILINE):
        cause = "is a CPU build"
        if torch.version.cuda:
            cause = f"needs a driver for CUDA {torch.version.cuda}"
        print(
            f"WARNING: this machine has a GPU ({gpus[0].strip()}), but torch {torch.__version__} "
            f"{cause}, so THIS RUN IS ON THE CPU.\nInstall a build that fits, from "
            "https://pytorch.org/get-started/locally/, or pass --device cpu.",
            file=sys.stderr,
        )
