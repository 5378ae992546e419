"""Noticing that another program is writing an HDF5 file, even with HDF5's own locking turned off.

Replacing the file would succeed, and so would that program's writes, to a file that no longer has a name.
"""

import os
from contextlib import suppress
from glob import iglob

from voxtool.core.errors import FileError
from voxtool.inputs.formats.hdf5 import SIGNATURE
from voxtool.store.locks import LOCK_FLAGS

_OPEN_FOR_WRITING, _CONSISTENT = 1, 2
"""Superblock flags. HDF5 1.6 left both set in every file that it closed."""


def in_use(path: str, writer: str = "another program", more: str = "") -> FileError:
    """The error for a file that someone is writing."""
    return FileError(f"{path} is open for writing in {writer}.", f"Close it there, and try again.{more}")


def check_not_being_written(path: str, search_processes: bool = True) -> None:
    """Raise if the file's superblock says so, or if a process that we may inspect has it open to write."""
    if search_processes and (process := _writing_process(path)):
        raise in_use(path, process)
    if _is_marked_open(path):
        raise in_use(path, more=" If that program crashed, clear its mark with `h5clear -s`.")


def _is_marked_open(path: str) -> bool:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        offset = 0
        while len(block := os.pread(file.fileno(), 24, offset)) == 24:
            if block.startswith(SIGNATURE):
                flags = block[20] if block[8] < 2 else block[11]
                return flags & (_OPEN_FOR_WRITING | _CONSISTENT) == _OPEN_FOR_WRITING
            offset = max(2 * offset, 512)  # It may follow a user block.
    return False


def _writing_process(path: str) -> str | None:
    name = os.path.basename(os.path.realpath(path))
    for link in iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            # The name comes first, since asking for the status of a file on a dead server would hang.
            named = os.path.basename(os.readlink(link)) == name
            if named and _may_write(link) and os.path.samefile(link, path):
                number = link.split("/")[2]
                with open(f"/proc/{number}/comm", errors="replace") as file:
                    return f"another program ({file.read().strip()}, process {number})"
    return None


def _may_write(link: str) -> bool:
    """voxtool's writers, waiting ones too, have a temporary open just after its rename, but write no more."""
    with open(link.replace("/fd/", "/fdinfo/")) as file:
        flags = next(int(line.split()[1], 8) for line in file if line.startswith("flags:"))
    return flags & os.O_ACCMODE != os.O_RDONLY and flags & LOCK_FLAGS != LOCK_FLAGS
