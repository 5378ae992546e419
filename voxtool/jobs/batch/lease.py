"""A file whose existence says that its maker is at work, on every machine that shares the folder.

`flock` cannot say that: on Lustre with `localflock`, or NFS with `nolock`, each machine sees only its own
locks. Creating a file is exclusive everywhere. What is left is to tell when its maker has died: on its own
machine by its lock, and on others by its age.
"""

import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from voxtool.core.progress import pause
from voxtool.store.locks import create_locked, is_named, release, remove_if_stale
from voxtool.store.safe import writing_errors

SECONDS = 60
"""How long another machine's lease lasts unless it is renewed."""


@cache
def this_machine() -> bytes:
    """Equal for processes that share a kernel, and so see one another's locks."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return os.fsencode(platform.node())


def is_held(path: Path) -> bool:
    """Whether a lease's maker may still live. A dead one's file is removed."""

    def has_ended(descriptor: int, has_locks: bool) -> bool:
        is_local = has_locks and os.pread(descriptor, 256, 0) == this_machine()
        return is_local or abs(time.time() - os.fstat(descriptor).st_mtime) > SECONDS

    with writing_errors(path):
        return not remove_if_stale(str(path), has_ended)


def renew(path: Path) -> None:
    """Keep a lease that is held for long."""
    with suppress(OSError):
        os.utime(path)


@contextmanager
def holding(path: Path) -> Iterator[None]:
    """Wait for the lease, and hold it during the block."""
    since = time.monotonic()
    with writing_errors(path):
        while (descriptor := create_locked(str(path))) is None:
            if is_held(path):
                pause(f"Waiting for the batch that made {path}", since)
    try:
        with suppress(OSError):  # On a full disk, only its age will tell.
            os.write(descriptor, this_machine())
        yield
    finally:
        with suppress(OSError):
            if is_named(descriptor, str(path)):
                os.unlink(path)
        with suppress(OSError):
            release(descriptor)
