"""Python's file objects, which stand where a path could."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from voxtool.core.errors import OptionError, VoxtoolError
from voxtool.core.failures import blaming
from voxtool.remote.copies import scratch_folder
from voxtool.remote.paths import as_path

if TYPE_CHECKING:
    from typing_extensions import TypeIs

_NAMELESS = "file object"


def is_stream(given: object) -> "TypeIs[IO[bytes]]":
    """Whether `given` is a file object."""
    return hasattr(given, "read") or hasattr(given, "write")


@contextmanager
def _stand_in(stream: Any, mode: str) -> Iterator[Path]:
    """A local path with the stream's name, whose suffix may tell the format. Errors get that name alone."""
    try:
        is_binary = stream.read(0) == b"" if mode == "rb" else stream.write(b"") in (0, None)
    except (AttributeError, OSError, TypeError, ValueError):
        is_binary = False
    if not is_binary:
        use = "reading" if mode == "rb" else "writing"
        raise OptionError(f"The file object is not open for {use} bytes.", f"Open it with the mode {mode!r}.")
    names = (getattr(stream, key, None) for key in ("name", "path"))
    name = next((as_path(each).name for each in names if isinstance(each, str | Path)), "")
    name = name.replace("::", ":") if name.strip(".") else _NAMELESS
    with scratch_folder() as folder:
        (folder := folder / "whole").mkdir()
        try:
            with blaming(name, only_unexpected=True):
                yield folder / name
        except VoxtoolError as error:
            raise error.with_place(error.place.replace(f"{folder}{os.sep}", "")) from error.__cause__


@contextmanager
def read_from(stream: IO[bytes]) -> Iterator[Path]:
    """A local file with the rest of the stream's bytes."""
    with _stand_in(stream, "rb") as path:
        with open(path, "wb") as file:
            shutil.copyfileobj(stream, file)
        yield path


@contextmanager
def written_to(stream: IO[bytes]) -> Iterator[Path]:
    """A path for the block to write. The stream gets that file's bytes, if the block succeeds."""
    with _stand_in(stream, "wb") as path:
        yield path
        with open(path, "rb") as file:
            shutil.copyfileobj(file, stream)
