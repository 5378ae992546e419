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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import xxhash

from voxtool.core.errors import FileError, LimitError, Text, Wording
from voxtool.core.limits import format_bytes
from voxtool.core.progress import pause
from voxtool.core.urls import is_url
from voxtool.remote import catalog, client, paths
from voxtool.remote.copies import scratch_folder
from voxtool.store.locks import create_locked, is_named, release, remove_if_stale

StrPath = str | os.PathLike[str]

_SUFFIX = ".voxtool-tmp"
_LONGEST_NAME = 200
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
_OTHER_TMPDIR = "It is written under TMPDIR first: free some space there, or set TMPDIR to another folder."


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
            raise DiskFullError(cause, _OTHER_TMPDIR if is_url(path) else _FREE_SPACE) from error
        if is_url(path):
            raise FileError(cause, "Check that the bucket exists, and that you may write to it.") from error
        remedy = _REMEDIES.get(error.errno or 0, "Check the disk and the path, or choose another output.")
        raise FileError(cause, remedy) from error


def check_target(path: StrPath) -> os.stat_result | None:
    """Refuse a target that must not be replaced. Returns its status, or None if it does not exist yet."""
    status = None
    if is_url(path) and is_url(path := paths.as_path(path)):  # A `file:` URL becomes a path.
        return _check_object(paths.abspath(path))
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


def _check_object(url: str) -> os.stat_result | None:
    client.check_writable(url)
    with writing_errors(url):
        found = catalog.current().find(url)
    if found and found.is_folder:
        raise FileError(f"Cannot write {url}: it is a folder.", "Name a file as the output.")
    return found.status if found else None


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
        self.last_checks: list[Callable[[], None]] = []
        """They run just before the rename, and may raise to prevent it."""
        self.replaces_any = False
        """Set this if an upload may replace what another writer has put at the URL meanwhile."""
        self.metadata: dict[str, str] = {}
        """What an upload keeps beside the object."""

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
                    _OTHER_TMPDIR if is_url(self.target) else _FREE_SPACE,
                )


@contextmanager
def replacing(path: StrPath, sync: bool = True) -> Iterator[Temporary]:
    """Write a file that replaces `path` when the block ends without an error.

    No other voxtool writer of `path` runs during the block. A symbolic link is followed, and the old file's
    permissions are kept. With `sync=False`, the file may not survive a power cut until `sync_file`.
    Writers of a URL cannot take turns, so the later one gets an `OvertakenError`.
    """
    if is_url(path) and is_url(path := paths.as_path(path)):
        yield from _uploading(paths.abspath(path))
        return
    old = check_target(path)
    target = _followed(path)
    temporary = temporary_path(target)
    with writing_errors(path):
        descriptor = _claim(temporary, 0o600 if old else 0o666, path)
    renamed = False
    try:
        out = Temporary(path, descriptor)
        yield out
        if out.wanted:
            with writing_errors(path):
                _copy_permissions(target, descriptor)
                if sync:
                    _flush(descriptor)
                for check in out.last_checks:
                    check()
                if not is_named(descriptor, temporary):
                    raise FileError(
                        f"Cannot write {out.target}: another process removed {temporary} meanwhile.",
                        "Run the job again, with one writer for each file.",
                    )
                os.replace(temporary, target)
                renamed = True
    finally:
        with suppress(OSError):
            if not renamed and is_named(descriptor, temporary):
                os.unlink(temporary)
        with writing_errors(path):
            release(descriptor)
    if renamed and sync:
        _sync_folder(os.path.dirname(target))


def _uploading(url: str) -> Iterator[Temporary]:
    with catalog.remembering(), writing_errors(url), scratch_folder() as folder:
        check_target(url)
        old = catalog.current().find(url)
        with open(folder / os.path.basename(url), "w+b", buffering=0) as file:
            yield (out := Temporary(url, file.fileno()))
            for check in out.last_checks:
                check()
        written = None
        try:
            if out.wanted:
                written = client.upload(file.name, url, old, out.replaces_any, out.metadata)
        finally:
            catalog.current().forget(written)


def sync_file(path: StrPath, is_new: bool = True, synced_folders: set[str] | None = None) -> None:
    """Put a file that was written with `sync=False`, and its name, on the disk, unless it has left.

    If that fails a new file is removed: it would read back whole from the cache, and a second sync would
    not report the error again. Files that all have their names already may share `synced_folders`.
    """
    if is_url(path):
        return
    real = _followed(path)
    with writing_errors(path), suppress(FileNotFoundError), open(real, "rb", buffering=0) as file:
        try:
            _flush(file.fileno())
        except OSError:
            if is_new and is_named(file.fileno(), real):
                os.unlink(real)
            raise
    folder, synced = os.path.dirname(real), set() if synced_folders is None else synced_folders
    if folder not in synced:
        _sync_folder(folder)
        synced.add(folder)


def temporary_path(target: StrPath) -> str:
    """Where `target` is written first."""
    folder, name = os.path.split(target)
    if len(encoded := os.fsencode(name)) > _LONGEST_NAME:
        name = xxhash.xxh3_128_hexdigest(encoded)
    return os.path.join(folder, f".{name}{_SUFFIX}")


def discard_temporary(target: StrPath) -> None:
    """Remove what a killed writer of `target` left."""
    with suppress(OSError):
        remove_if_stale(temporary_path(os.path.realpath(target)), lambda _descriptor, has_locks: has_locks)


def _claim(temporary: str, mode: int, target: StrPath) -> int:
    """Create and lock `temporary`, waiting for a live writer and clearing a dead one's file."""
    since = time.monotonic()
    while (descriptor := create_locked(temporary, mode)) is None:
        if not remove_if_stale(temporary, lambda _descriptor, _has_locks: True):
            pause(f"Waiting for another writer of {os.fspath(target)}", since)
    return descriptor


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


def _flush(descriptor: int) -> None:
    """On macOS, `fsync` leaves the data in the drive's cache. Not every file system there can do better."""
    if full := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(descriptor)


def _sync_folder(folder: str) -> None:
    with suppress(OSError):  # Not every file system can sync a folder.
        descriptor = os.open(folder or ".", os.O_RDONLY)
        try:
            _flush(descriptor)
        finally:
            os.close(descriptor)
