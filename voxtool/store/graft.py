"""Adding a result to an existing file, by way of a copy.

A user's file may use any feature of HDF5, so here libhdf5 does the editing: it copies a result that we have
written to a scratch file into a copy of the user's file, which then replaces it.
"""

import errno
import io
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

import h5py

from voxtool.core.errors import FileError, MissingExtraError
from voxtool.core.progress import report
from voxtool.core.urls import is_url
from voxtool.host.threads import Threads
from voxtool.inputs.address import Address
from voxtool.inputs.formats.hdf5 import open_hdf5
from voxtool.remote.paths import as_path
from voxtool.store.blocks import BLOCK_BYTES
from voxtool.store.damage import find_damage
from voxtool.store.locks import release, try_lock
from voxtool.store.safe import Temporary, writing_errors
from voxtool.store.stored import is_result, read_attributes
from voxtool.store.writers import check_not_being_written, in_use

SCRATCH_PATH = "/result"
"""Where the result lies in the scratch file."""
_LOCK_SECONDS = 0.5
_VERSION = ("st_ino", "st_size", "st_mtime_ns")


@contextmanager
def open_original(out: Temporary) -> Iterator[int]:
    """The user's file, which no other program may write from now until the rename: its data would be lost."""
    if is_url(path := out.target):  # The upload is refused if it has changed.
        with writing_errors(path), as_path(path).open("rb") as file:
            yield file.fileno()
        return
    with writing_errors(path):
        original = os.open(path, os.O_RDONLY)

    def check_unchanged() -> None:
        check_not_being_written(path)
        after = os.stat(path)
        if any(getattr(before, name) != getattr(after, name) for name in _VERSION):
            raise FileError(f"{path} changed while it was being copied.", "Try again when nothing writes it.")

    try:
        since = time.monotonic()
        while try_lock(original, shared=True) is False:  # Another voxtool writer may hold it for an instant.
            if time.monotonic() - since > _LOCK_SECONDS:
                raise in_use(path)
            time.sleep(0.02)
        before = os.fstat(original)
        check_not_being_written(path)
        out.last_checks.append(check_unchanged)
        yield original
    finally:
        release(original)


@contextmanager
def scratch_file(out: Temporary) -> Iterator[Temporary]:
    """A nameless file on the target's disk."""
    folder = None if is_url(out.target) else os.path.dirname(os.path.realpath(out.target))
    with writing_errors(out.target):
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    with file:
        yield Temporary(out.target, file.fileno())


def graft(scratch: Temporary, original: int, out: Temporary, address: Address) -> None:
    """Make `out` a copy of `original` with the scratch file's result at `address`."""
    if _in_thread(_already_there, address, _Shield(scratch)):
        out.wanted = False  # Replacing a group leaves a gap, so a rerun would change the file.
        return
    with writing_errors(out.target):
        before = os.fstat(original)
        out.check_room(min(before.st_size, 512 * before.st_blocks) + scratch.size)
        _copy(original, out, before.st_size)
    _in_thread(_insert, address, _Shield(scratch), _Shield(out, expected=scratch.size))


def _in_thread(function: Callable[..., Any], address: Address, *files: "_Shield") -> Any:
    """Signal handlers run in the main thread only, and h5py's callbacks can swallow what they raise."""
    with Threads(1) as pool:
        try:
            return pool.submit(copy_context().run, function, address, *files).result()
        except BaseException as error:
            for file in files:
                file.failure = error  # No more writes, so the thread soon ends.
            raise


def _already_there(address: Address, scratch: "_Shield") -> bool:
    try:
        with open_hdf5(address.file) as file, h5py.File(scratch, "r") as source:
            if not isinstance(file.get(address.path, getlink=True), h5py.HardLink):
                return False
            old, new = file[address.path], source[SCRATCH_PATH]
            return is_result(old) and _description(old) == _description(new) and not find_damage(old)
    except (FileError, MissingExtraError):
        return False


def _description(group: h5py.Group) -> dict[str, Any]:
    """Everything but the values, which the attribute `checksums` stands for."""
    found = {".": read_attributes(group)}

    def describe(name: str, node: h5py.HLObject) -> None:
        found[name] = read_attributes(node) | {".": [getattr(node, key, None) for key in ("shape", "dtype")]}

    group.visititems(describe)
    return found


def _copy(source: int, out: Temporary, size: int) -> None:
    """Copy a file, leaving its holes as holes."""
    position = 0
    while (position := _next_data(source, position, size)) < size:
        if not (data := os.pread(source, min(BLOCK_BYTES, size - position), position)):
            break
        out.write_at(position, data)
        position += len(data)
        report("Copying", position, size)
    out.truncate(size)


def _next_data(descriptor: int, position: int, size: int) -> int:
    try:
        return os.lseek(descriptor, position, os.SEEK_DATA)
    except OSError as error:
        return size if error.errno == errno.ENXIO else position


def _insert(address: Address, reader: "_Shield", writer: "_Shield") -> None:
    try:
        with h5py.File(reader, "r") as source, h5py.File(writer, "r+") as file:
            if file.get(address.path, getlink=True) is not None:
                del file[address.path]
            parent, name = address.path.rsplit("/", 1)
            source.copy(SCRATCH_PATH, file.require_group(parent or "/"), name)
    except Exception as error:
        if not (writer.failure or reader.failure):
            raise FileError(
                f"Cannot add {address.path} to {address.file}: {error}.", "Give the result its own file."
            ) from error
    if failure := writer.failure or reader.failure:
        raise failure


class _Shield(io.RawIOBase):
    """A file for libhdf5 that never fails. libhdf5 can crash after a failed write, or lose the error.

    The first failure is kept for the caller, who discards the file, and later writes are dropped.
    """

    def __init__(self, file: Temporary, expected: int = 0) -> None:
        self._file = file
        self._position = self._written = 0
        self._expected = expected
        self.failure: BaseException | None = None

    @contextmanager
    def _deferring(self) -> Iterator[None]:
        try:
            with writing_errors(self._file.target):
                yield
        except BaseException as error:
            self.failure = self.failure or error

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view, count = memoryview(buffer).cast("B"), 0
        with self._deferring():
            while count < len(view) and (
                done := os.preadv(self._file.descriptor, [view[count:]], self._position + count)
            ):
                count += done
        view[count:] = bytes(len(view) - count)  # libhdf5 expects zeros past the end.
        self._position += len(view)
        return len(view)

    def write(self, buffer: Any) -> int:
        count = memoryview(buffer).nbytes
        if not self.failure:
            with self._deferring():
                self._file.write_at(self._position, buffer)
                self._written += count
                report("Adding the group", min(self._written, self._expected), self._expected)
        self._position += count
        return count

    def truncate(self, size: int | None = None) -> int:
        size = self._position if size is None else size
        if not self.failure:
            with self._deferring():
                self._file.truncate(size)
        return size
