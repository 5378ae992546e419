"""How many cores there are to work with."""

import os
from contextlib import suppress
from functools import cache
from math import ceil
from pathlib import Path


@cache
def usable_cores() -> int:
    """The cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", n).read_text() for n in names).split())
            cores = min(cores, ceil(quota / period)) if quota > 0 else cores
    return cores
