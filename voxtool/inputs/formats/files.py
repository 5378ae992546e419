"""What every reader needs: a first look at a file, and errors that name it."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_tb

from voxtool.core.errors import FileError, LimitError, VoxtoolError
from voxtool.core.limits import format_bytes

HEAD_BYTES = 1024
_LIBRARIES = ("h5py", "laspy", "zipfile", "numpy.lib._format_impl", "numpy.lib.format")
"""They parse files for us, and raise every kind of exception on a damaged one."""


def read_head(path: Path) -> bytes:
    """The first bytes of a file, once it is known to be a real one with something in it."""
    try:
        mode = os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        raise FileError("There is no such file.\nCheck the path.") from None
    if stat.S_ISDIR(mode):
        try:
            os.listdir(path)
        except OSError as error:
            raise FileError(f"Cannot list this folder: {error.strerror}.\nCheck its permissions.") from None
        raise FileError("This is a folder.\nName a file in it, or use `voxtool batch`.")
    if not stat.S_ISREG(mode):
        raise FileError("This is a pipe or a device, not a regular file.\nSave the data to a file first.")
    with open(path, "rb", buffering=0) as stream:
        head = stream.read(HEAD_BYTES)
    if not head:
        raise FileError("The file is empty (0 bytes).\nCopy or export it again.")
    if head.startswith(b"version https://git-lfs"):
        raise FileError("This is a Git LFS pointer, not the data.\nRun `git lfs pull` in its repository.")
    return head


def truncated(detail: str) -> FileError:
    """The error for a file that ends too soon."""
    return FileError(f"The file is truncated: {detail}.\nCopy or download it again.")


def damaged(detail: str) -> FileError:
    """The error for a file that breaks its format's rules."""
    return FileError(f"The file is damaged: {detail}.\nCopy or export it again.")


def check_length(path: Path, end: int) -> None:
    """Refuse a file shorter than its header says."""
    if (size := path.stat().st_size) < end:
        raise truncated(f"its header calls for {end:,} bytes ({format_bytes(end)}), but it has {size:,}")


def _raised_by_library(error: BaseException) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return any(module.startswith(_LIBRARIES) for module in modules)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn failures to read `path` into voxtool errors, and start every such error with its name."""
    try:
        try:
            yield
        except VoxtoolError:
            raise
        except MemoryError as error:
            raise LimitError(
                f"Host memory ran out while reading ({error or 'no size given'}).\n"
                "Split the input, or use more memory."
            ) from error
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                reason = os.strerror(error.errno)
                raise FileError(f"Cannot read it: {reason}.\nCheck the file and its permissions.") from error
            if not _raised_by_library(error):
                raise
            raise damaged(" ".join(str(error).split())[:300] or type(error).__name__) from error
    except VoxtoolError as error:
        if error.place:  # an inner file, such as the features', is already named
            raise
        raise error.at(path) from error.__cause__
