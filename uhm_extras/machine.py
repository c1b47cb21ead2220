"""Facts about the machine and the code that a run is on."""

import os


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # On a cluster, this is fewer than the node has.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
