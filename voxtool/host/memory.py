"""Refusing work that cannot fit in host memory, before it starts."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

from voxtool.core.errors import LimitError, Text
from voxtool.core.limits import USE_LESS_MEMORY, format_bytes
from voxtool.host.cgroups import limiting_groups

_LIMITS = (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"))
_ALWAYS_FITS = 64 << 20
"""Below this, asking the system would cost more than it protects."""


def _kibibyte_fields(path: str) -> dict[str, int]:
    rows = (line.split() for line in Path(path).read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows if row[-1:] == ["kB"]}


def _group_room(group: Path, limit_file: str, used_key: str) -> int:
    """A control group's limit less its anonymous memory; its page cache gives way when needed."""
    limit = int((group / limit_file).read_text())
    stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return limit - int(stats[used_key])


def address_space_left() -> int | None:
    """What `ulimit -v` and `ulimit -d` leave; None without them."""
    room = []
    with suppress(OSError, KeyError, ImportError):
        import resource

        for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                room.append(limit - _kibibyte_fields("/proc/self/status")[used])
    return min(room, default=None)


def available_host_bytes() -> int | None:
    """The least of free memory and the limits of the container, job and process; None where unknown."""
    room = [] if (left := address_space_left()) is None else [left]
    with suppress(OSError, ValueError, AttributeError):
        room.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, KeyError):
        room.append(_kibibyte_fields("/proc/meminfo")["MemAvailable"])
    for group, names in product(limiting_groups("memory"), _LIMITS):
        with suppress(OSError, ValueError, KeyError):
            room.append(_group_room(group, *names))
    return max(min(room), 0) if room else None


def check_host_memory(nbytes: int, what: str, remedy: Text = USE_LESS_MEMORY) -> None:
    """Raise `LimitError` if `what`, which needs `nbytes` more, cannot fit."""
    if nbytes > _ALWAYS_FITS and (room := available_host_bytes()) is not None and nbytes > room:
        raise LimitError(
            f"{what} needs {format_bytes(nbytes)} of host memory, but {format_bytes(room)} is available.",
            remedy,
        )


@contextmanager
def no_garbage_search() -> Iterator[None]:
    """Around large imports, which leave no garbage, but spend a tenth of their time looking for it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
