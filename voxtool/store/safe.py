"""The one way that voxtool writes a file: into a temporary beside it, then sync, then rename.

Whatever stops a write, the target is the whole old file or the whole new one. The temporary's name
follows from the target's and its writer keeps it locked, so writers of one file take turns, and a
temporary that nobody has locked is the leftover of a killed process.
"""

import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import xxhash

from voxtool.core.errors import FileError, LimitError, Text, Wording
from voxtool.core.limits import format_bytes
from voxtool.core.progress import report

StrPath = str | os.PathLike[str]

_SUFFIX = ".voxtool-tmp"
_LONGEST_NAME = 200
_POLL_SECONDS = 0.02
_ALWAYS_TRY = 32 << 20
"""A write this small fails about as quickly as it could be refused."""
_OTHER_FOLDER = Wording(
    *(f"Name an output{flag} in a folder that you may write to." for flag in ("", " (-o)"))
)
_REMEDIES: dict[int, Text] = {
    errno.ENOENT: "Create the folder, or choose another output.",
    errno.EACCES: _OTHER_FOLDER,
    errno.EROFS: _OTHER_FOLDER,
    errno.EFBIG: "Raise the file-size limit (ulimit -f), use another file system, or compress the output.",
}
_FREE_SPACE = "Free some space, write to another disk, or compress the output."


class DiskFullError(LimitError):
    """The output's disk, or the user's quota on it, has too little room."""


@contextmanager
def writing_errors(path: StrPath) -> Iterator[None]:
    """Turn the system's errors into ours."""
    try:
        yield
    except OSError as error:
        cause = f"Cannot write {os.fspath(path)}: {error.strerror or error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError(cause, _FREE_SPACE) from error
        remedy = _REMEDIES.get(error.errno or 0, "Check the disk and the path, or choose another output.")
        raise FileError(cause, remedy) from error


def check_target(path: StrPath) -> os.stat_result | None:
    """Refuse a target that must not be replaced. Returns its status, or None if it does not exist yet."""
    status = None
    with writing_errors(path):
        with suppress(FileNotFoundError):
            status = os.stat(path)
        os.stat(folder := os.path.dirname(_followed(path)) or ".")
    if status and not stat.S_ISREG(status.st_mode):
        what = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe, socket or device"
        raise FileError(
            f"Cannot write {os.fspath(path)}: it is {what}.", "Name a regular file as the output."
        )
    if status and not (status.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise FileError(
            f"Cannot write {os.fspath(path)}: it is read-only.", "Make it writable, or choose another output."
        )
    if not os.access(folder, os.W_OK):
        raise FileError(f"Cannot write {os.fspath(path)}: its folder is read-only.", _OTHER_FOLDER)
    return status


def _followed(path: StrPath) -> str:
    return os.path.realpath(path) if os.path.islink(path) else os.fspath(path)


class Temporary:
    """The file that will take the target's place."""

    def __init__(self, target: StrPath, descriptor: int) -> None:
        self.target = os.fspath(target)
        self.descriptor = descriptor
        self.size = 0
        self.wanted = True
        """Set this to False to leave the target as it is."""

    def write(self, *buffers: Any) -> None:
        """Append bytes or contiguous arrays."""
        self.write_at(self.size, *buffers)

    def write_at(self, offset: int, *buffers: Any) -> None:
        """Write up to 1,024 buffers at `offset`, without copying them or holding the GIL."""
        left = [view.cast("B") for buffer in buffers if (view := memoryview(buffer)).nbytes]
        with writing_errors(self.target):
            while left:
                done = os.pwritev(self.descriptor, left, offset)
                offset += done
                while left and done >= len(left[0]):
                    done -= len(left.pop(0))
                if done:
                    left[0] = left[0][done:]
        self.size = max(self.size, offset)

    def truncate(self, size: int) -> None:
        """Cut or extend the file."""
        with writing_errors(self.target):
            os.ftruncate(self.descriptor, size)
        self.size = size

    def check_room(self, nbytes: int) -> None:
        """Refuse now if `nbytes` more cannot fit on the disk."""
        if nbytes <= _ALWAYS_TRY:
            return
        with suppress(OSError):
            disk = os.fstatvfs(self.descriptor)
            free = disk.f_bavail * disk.f_frsize
            if disk.f_blocks and nbytes > free:  # Some network file systems report no sizes.
                raise DiskFullError(
                    f"Cannot write {self.target}: it needs at least {format_bytes(nbytes)}, "
                    f"but its disk has {format_bytes(free)} free.",
                    _FREE_SPACE,
                )


@contextmanager
def replacing(path: StrPath, sync: bool = True) -> Iterator[Temporary]:
    """Write a file that replaces `path` when the block ends without an error.

    No other voxtool writer of `path` runs during the block. A symbolic link is followed, and the old file's
    permissions are kept. With `sync=False`, the file may not survive a power cut until `sync_files`.
    """
    old = check_target(path)
    target = _followed(path)
    temporary = temporary_path(target)
    with writing_errors(path):
        descriptor = _claim(temporary, 0o600 if old else 0o666)
    renamed = False
    try:
        out = Temporary(path, descriptor)
        yield out
        if out.wanted:
            with writing_errors(path):
                _copy_permissions(target, descriptor)
                if sync:
                    os.fsync(descriptor)
                if not _is_named(descriptor, temporary):
                    raise FileError(
                        f"Cannot write {out.target}: another process removed {temporary} meanwhile.",
                        "Run the job again, with one writer for each file.",
                    )
                os.replace(temporary, target)
                renamed = True
    finally:
        with suppress(OSError):
            if not renamed and _is_named(descriptor, temporary):
                os.unlink(temporary)
        with writing_errors(path):
            os.close(descriptor)
    if renamed and sync:
        _sync_folder(os.path.dirname(target))


def sync_files(paths: Iterable[StrPath]) -> None:
    """Put files written with `sync=False`, and their names, on the disk."""
    folders = set()
    for path in paths:
        with writing_errors(path):
            _sync(path)
        folders.add(os.path.dirname(os.path.realpath(path)))
    for folder in folders:
        _sync_folder(folder)


def temporary_path(target: StrPath) -> str:
    """Where `target` is written first."""
    folder, name = os.path.split(target)
    if len(encoded := os.fsencode(name)) > _LONGEST_NAME:
        name = xxhash.xxh3_128_hexdigest(encoded)
    return os.path.join(folder, f".{name}{_SUFFIX}")


def discard_temporary(target: StrPath) -> None:
    """Remove what a killed writer of `target` left."""
    with suppress(OSError):
        _remove_unlocked(temporary_path(os.path.realpath(target)), if_unknown=False)


def try_lock(descriptor: int, shared: bool = False) -> bool | None:
    """Whether we got the file's lock; None where the file system has no locks."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _claim(temporary: str, mode: int) -> int:
    """Create and lock `temporary`, waiting for a live writer and clearing a dead one's file."""
    while True:
        try:
            descriptor = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        except FileExistsError:
            if not _remove_unlocked(temporary, if_unknown=True):
                report("Waiting for another writer", 0, 0)
                time.sleep(_POLL_SECONDS)
            continue
        # Until it is locked, another process may take our file for a stale one. A shared lock is enough
        # to show that we live, and does not shut out HDF5's readers in the moment after the rename.
        if try_lock(descriptor, shared=True) is not False and _is_named(descriptor, temporary):
            return descriptor
        os.close(descriptor)


def _remove_unlocked(temporary: str, if_unknown: bool) -> bool:
    # NFS locks only what is open for writing; another user's file may still be readable.
    access = os.O_RDWR if os.access(temporary, os.W_OK) else os.O_RDONLY
    try:
        descriptor = os.open(temporary, access | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            locked = try_lock(descriptor)
            stale = (if_unknown if locked is None else locked) and _is_named(descriptor, temporary)
            if stale:
                os.unlink(temporary)
            return stale
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        return False
    except OSError as error:
        raise OSError(error.errno, f"{temporary} is in the way ({error.strerror})") from error


def _is_named(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.lstat(path))
    except FileNotFoundError:
        return False


def _copy_permissions(source: str, descriptor: int) -> None:
    """Carry over the owner, mode and extended attributes (access lists), as far as we are allowed to."""
    try:
        status = os.stat(source)
    except FileNotFoundError:
        return
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, *owner)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
    with suppress(OSError, AttributeError):
        for name in os.listxattr(source):
            with suppress(OSError):
                os.setxattr(descriptor, name, os.getxattr(source, name))


def _sync(path: StrPath) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_folder(folder: str) -> None:
    with suppress(OSError):  # Not every file system can sync a folder.
        _sync(folder or ".")
