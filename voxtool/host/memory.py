"""Refusing work that cannot fit in host memory, before it starts."""

import os
from contextlib import suppress
from pathlib import Path

from voxtool.core.errors import LimitError, Text
from voxtool.core.limits import format_bytes

_ALWAYS_FITS = 64 << 20
"""Below this, asking the system would cost more than it protects."""


def _kibibyte_fields(path: str) -> dict[str, int]:
    rows = (line.split() for line in Path(path).read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows if row[-1:] == ["kB"]}


def _container_room(limit_file: str, stat_file: str, used_key: str) -> int:
    """A control group's limit less its anonymous memory; its page cache gives way when needed."""
    stats = dict(line.split() for line in Path(stat_file).read_text().splitlines())
    return int(Path(limit_file).read_text()) - int(stats[used_key])


def available_host_bytes() -> int | None:
    """The least of free memory, a container's limit and the process's limits; None where unknown."""
    room = []
    with suppress(OSError, ValueError, AttributeError):
        room.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, KeyError):
        room.append(_kibibyte_fields("/proc/meminfo")["MemAvailable"])
    for files in (
        ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
        ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "total_rss"),
    ):
        with suppress(OSError, ValueError, KeyError):
            room.append(_container_room(*files))
    with suppress(OSError, KeyError, ImportError):
        import resource

        status = _kibibyte_fields("/proc/self/status")
        for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                room.append(limit - status[used])
    return max(min(room), 0) if room else None


def check_host_memory(nbytes: int, what: str, remedy: Text = "Split the input, or use more memory.") -> None:
    """Raise `LimitError` if `what`, which needs `nbytes` more, cannot fit."""
    if nbytes > _ALWAYS_FITS and (room := available_host_bytes()) is not None and nbytes > room:
        raise LimitError(
            f"{what} needs {format_bytes(nbytes)} of host memory, but {format_bytes(room)} is available.",
            remedy,
        )
