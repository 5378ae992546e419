"""`report.jsonl`: what became of each input. It is also how a rerun knows what is left to do.

Lines are appended as files finish, and an output's last line counts. Batches that share a folder take
turns by locking the file, and each leaves it with one line per output.
"""

import errno
import fcntl
import json
import os
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal

from voxtool.core.errors import FileError, VoxtoolError
from voxtool.store.safe import check_target, replacing, sync_files, writing_errors

NAME = "report.jsonl"
_LINE_START = b'{"input": '


@dataclass(frozen=True)
class Entry:
    """One line."""

    input: str
    output: str
    """Relative to the report's folder."""
    status: Literal["pending", "done", "failed"]
    """`done` means that the output is on the disk, synced."""
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    size: int = 0
    """The output's, in bytes."""
    kept: bool = False
    """Whether the output was already right when it was checked, and so was not written again."""
    owned: bool = False
    """Whether any file under the output's name was put there by a batch."""
    job: str = ""
    """A hash of the command and its options."""
    stamps: dict[str, str] = field(default_factory=dict)
    """The `stamp` of each file that was read."""
    output_stamp: str = ""

    def failed(self, error: VoxtoolError) -> "Entry":
        """This file's line after `error`."""
        return Entry(self.input, self.output, "failed", error.command_message, owned=self.owned)

    def line(self) -> bytes:
        """ASCII JSON, in which any file name survives."""
        return json.dumps(vars(self)).encode() + b"\n"


def stamp(status: os.stat_result | None) -> str:
    """Text that changes whenever a file does. The change time catches copies that preserve the other."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}" if status else ""


def status_of(path: str | Path) -> os.stat_result | None:
    """A file's status, or None if it cannot be reached."""
    try:
        return os.stat(path)
    except OSError:
        return None


class Report:
    """The report of the output folder `folder`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / NAME

    def read(self, force: bool = False) -> dict[str, Entry]:
        """The last entry of each output. Without `force`, refuses a file that is not a batch's report."""
        if not check_target(self.path):
            return {}
        with self._locked() as (file, _):
            entries = {entry.output: entry for entry, _ in _parse(file)}
            file.seek(0)
            start = file.read(len(_LINE_START)).partition(b"\0")[0]
            is_ours = entries or (_LINE_START.startswith(start) and b"\n" not in file.read())
        if not (is_ours or force):
            raise FileError(
                f"{self.path} exists, and is not the report of a batch.",
                "Move it, choose another output folder, or use --force to replace it.",
            )
        return entries

    def append(self, entries: Iterable[Entry], sync: bool = False) -> None:
        """Add lines. Losing one that is not synced only costs a rerun the time to check a file."""
        with self._locked() as (file, is_locked):
            end = file.seek(0, os.SEEK_END)
            if end and os.pread(file.fileno(), 1, end - 1) != b"\n":  # A killed process left half a line.
                end += os.write(file.fileno(), b"\n")
            for line in map(Entry.line, entries):
                if os.write(file.fileno(), line) < len(line):
                    if is_locked:
                        file.truncate(end)
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                end += len(line)
        if sync:
            sync_files([self.path])

    def compact(self, shared: bool, obsolete: Container[str] = ()) -> None:
        """Keep each output's last line, sorted, unless it is `obsolete`.

        `shared` says that other batches may be appending.
        """
        with self._locked() as (file, is_locked):
            if is_locked or not shared:
                lines = {entry.output: line for entry, line in _parse(file) if entry.output not in obsolete}
                with replacing(self.path) as out:
                    out.write(b"".join(lines[output] for output in sorted(lines)))

    @contextmanager
    def _locked(self) -> Iterator[tuple[BinaryIO, bool]]:
        """The file, for reading from its start and for appending, and whether the file system has locks."""
        while True:
            with writing_errors(self.path), open(self.path, "a+b") as file:
                is_locked = False
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                    is_locked = True
                # While we waited, another batch may have compacted the report into a new file.
                if _is_current(file, self.path):
                    file.seek(0)
                    yield file, is_locked
                    return


def _is_current(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise


def _parse(file: BinaryIO) -> Iterator[tuple[Entry, bytes]]:
    """Each entry and its line, passing over lines that a crash has torn."""
    for line in file:
        with suppress(ValueError, TypeError):
            entry = Entry(**json.loads(line))
            if isinstance(entry.output, str) and entry.status in ("pending", "done", "failed"):
                yield entry, line.rstrip() + b"\n"
