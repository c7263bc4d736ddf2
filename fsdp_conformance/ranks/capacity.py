"""How many cases this machine can run at once."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
#: For the ranks of one case, and their share of the warm ones.
_BYTES_PER_JOB = 2**30
#: Beyond this, pytest's process and the fork server, which see every message, are the bottleneck.
_MOST_JOBS = 16


def default_jobs() -> int:
    """A case's ranks keep about two cores busy. One more case fills the gaps in which they wait."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container sees the host's cores and memory, and may use only its quota of them.
    with suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    return max(1, min(cores, cores // 2 + 1, available_memory() // _BYTES_PER_JOB - 1, _MOST_JOBS))


def available_memory() -> int:
    memory = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        memory = min(memory, int((_CGROUP / "memory.max").read_text()))
    return int(memory)
