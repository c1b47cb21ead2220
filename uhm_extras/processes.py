"""What every pool of worker processes needs."""

import multiprocessing
import os
import signal
import threading
from typing import Any


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # On a cluster, this is fewer than the node has.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def follow_parent() -> None:
    """A worker leaves Ctrl-C to its parent, and must not outlive a kill."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()
