"""What every reader needs: a first look at a file, and errors that name it."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import IO

from voxtool.core.errors import FileError, LimitError, Text, VoxtoolError
from voxtool.core.limits import USE_LESS_MEMORY, format_bytes
from voxtool.core.urls import is_url
from voxtool.core.warnings import warn
from voxtool.remote import paths
from voxtool.remote.catalog import remembering

CHECK_SUFFIX = "Check that its suffix matches its format."
_file: ContextVar[Path | str] = ContextVar("voxtool_file", default="")


def read_head(path: Path) -> bytes:
    """The first bytes of a file, once it is known to be a real one with something in it."""
    try:
        mode = paths.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        raise FileError("There is no such file.", "Check the path.") from None
    if stat.S_ISDIR(mode):
        try:
            paths.scandir(path)
        except OSError as error:
            raise FileError(f"Cannot list this folder: {error.strerror}.", "Check its permissions.") from None
        raise FileError("This is a folder.", "Name a file in it, or use `voxtool batch`.")
    if not stat.S_ISREG(mode):
        raise FileError("This is a pipe or a device, not a regular file.", "Save the data to a file first.")
    with open(paths.local_copy(path), "rb", buffering=0) as stream:
        return check_head(stream.read(1024))


def check_head(head: bytes) -> bytes:
    """A file's first bytes, unless they show that its data are not there."""
    if not head:
        raise FileError("The file is empty (0 bytes).", "Copy or export it again.")
    if head.startswith(b"version https://git-lfs"):
        raise FileError("This is a Git LFS pointer, not the data.", "Run `git lfs pull` in its repository.")
    return head


def truncated(detail: str) -> FileError:
    """The error for a file that ends too soon."""
    return FileError(f"The file is truncated: {detail}.", "Copy or download it again.")


def damaged(detail: str) -> FileError:
    """The error for a file that breaks its format's rules."""
    return FileError(f"The file is damaged: {detail}.", "Copy or export it again.")


def warn_about_file(cause: Text, remedy: Text) -> None:
    """Tell of a flaw in the file that is being read, which does not keep it from being read right."""
    warn(cause, remedy, _file.get())


def size_of(stream: IO[bytes]) -> int:
    """An open file's length."""
    return os.fstat(stream.fileno()).st_size


def check_length(stream: IO[bytes], end: int) -> None:
    """Refuse a file shorter than its header says."""
    if (size := size_of(stream)) < end:
        raise truncated(f"its header calls for {end:,} bytes ({format_bytes(end)}), but it has {size:,}")


@contextmanager
def parsing() -> Iterator[None]:
    """Around a library that parses a file for us. On a damaged one they raise every kind of exception."""
    try:
        yield
    except Exception as error:
        if isinstance(error, VoxtoolError | MemoryError) or getattr(error, "errno", None):
            raise
        raise damaged(" ".join(str(error).split())[:300] or type(error).__name__) from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the system's failures to read `path` into voxtool errors, and make it the place of them all."""
    token = _file.set(path)
    try:
        with remembering():
            yield
    except VoxtoolError as error:
        if error.place:  # an inner file, such as the features', is already named
            raise
        raise error.at(path) from error.__cause__
    except MemoryError as error:
        cause = f"Host memory ran out while reading ({error or 'no size given'})."
        raise LimitError(cause, USE_LESS_MEMORY, path) from error
    except OSError as error:
        reason = error.strerror if is_url(path) else error.errno and os.strerror(error.errno)
        cause = f"Cannot read it: {reason or error}."
        raise FileError(cause, "Check the file and its permissions.", path) from error
    finally:
        _file.reset(token)
