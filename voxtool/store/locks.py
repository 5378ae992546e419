"""File locks that end with their holder's work, whatever it forks meanwhile."""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress

LOCK_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK
"""Files that show a live holder are opened with these, which also tells our descriptors from others'."""
_held: set[int] = set()


def try_lock(descriptor: int, shared: bool = False) -> bool | None:
    """Whether we got the file's lock; None where the file system has no locks. `release` it in any case."""
    _held.add(descriptor)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def release(descriptor: int) -> None:
    """Unlock and close. Closing alone would leave the lock to any process that has a copy of it."""
    _held.discard(descriptor)
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _disown() -> None:
    """In a forked child, which must not keep a lock alive if its parent is killed."""
    if _held:
        nothing = os.open(os.devnull, os.O_RDONLY)
        while _held:
            os.dup2(nothing, _held.pop(), inheritable=False)
        os.close(nothing)


os.register_at_fork(after_in_child=_disown)


def is_named(descriptor: int, path: str) -> bool:
    """Whether `path` is still this open file."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.lstat(path))
    except FileNotFoundError:
        return False


def create_locked(path: str, mode: int = 0o666) -> int | None:
    """Create a file and lock it, to show that we live. None if it exists, or was taken from us at once."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | LOCK_FLAGS, mode)
    except FileExistsError:
        return None
    # Until it is locked, another process may take our file for a stale one. A shared lock is enough,
    # and does not shut out HDF5's readers in the moment after a rename.
    if try_lock(descriptor, shared=True) is not False and is_named(descriptor, path):
        return descriptor
    release(descriptor)
    return None


def remove_if_stale(path: str, is_stale: Callable[[int, bool], bool]) -> bool:
    """Remove a file of `create_locked` that nobody has locked, and say whether it is gone.

    `is_stale(descriptor, has_locks)` has the last word, since locks may be missing, or local to a machine.
    """
    # NFS locks only what is open for writing; another user's file may still be readable.
    access = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY
    try:
        descriptor = os.open(path, access | LOCK_FLAGS)
        try:
            locked = try_lock(descriptor)
            stale = locked is not False and is_stale(descriptor, bool(locked)) and is_named(descriptor, path)
            if stale:
                os.unlink(path)
            return stale
        finally:
            release(descriptor)
    except FileNotFoundError:
        return True
    except OSError as error:
        raise OSError(error.errno, f"{path} is in the way ({error.strerror})") from error
