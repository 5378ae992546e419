"""How many cores there are to work with."""

import os
from contextlib import suppress
from functools import cache
from itertools import product
from math import ceil

from voxtool.host.cgroups import limiting_groups

_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])


@cache
def usable_cores() -> int:
    """The cores that this process may use, within the quota of its container or job."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group, names in product(limiting_groups("cpu"), _QUOTA_FILES):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
            cores = min(cores, ceil(quota / period)) if quota > 0 else cores
    return cores
