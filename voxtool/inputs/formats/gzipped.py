"""Gzipped files. Readers seek, so a file is first unpacked into a temporary one."""

import gzip
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO

from voxtool.core.errors import FileError
from voxtool.core.progress import report
from voxtool.inputs.formats.files import damaged, size_of, truncated

SIGNATURE = b"\x1f\x8b\x08"
_STEP_BYTES = 1 << 20


def _next_bytes(source: gzip.GzipFile, size: int) -> bytes:
    try:
        return source.read(size)
    except EOFError:
        raise truncated("its gzip stream ends too soon") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise damaged(f"it cannot be unpacked ({error})") from None


def unpacked_head(path: Path) -> bytes:
    """The first bytes of a gzipped file's contents."""
    with gzip.open(path) as source:
        return _next_bytes(source, 1024)


def write_unpacked(target: IO[bytes], data: bytes) -> None:
    """Append to a file under TMPDIR."""
    try:
        target.write(data)
        target.flush()
    except OSError as error:
        with suppress(OSError):  # Closing it later would try to write again.
            target.close()
        cause = f"Cannot unpack it into {tempfile.gettempdir()}: {error.strerror}."
        raise FileError(cause, "Set TMPDIR to a folder with more room, or unpack it first.") from None


def unpack(path: Path, target: IO[bytes]) -> None:
    """Write a gzipped file's contents to `target`, a temporary file. Their checksum is checked."""
    with open(path, "rb") as packed, gzip.GzipFile(fileobj=packed) as source:
        size = size_of(packed)
        while data := _next_bytes(source, _STEP_BYTES):
            write_unpacked(target, data)
            if size > 8 * _STEP_BYTES:
                report("Unpacking", packed.tell(), size)
    target.seek(0)


def open_unpacked(path: Path) -> IO[bytes]:
    """A gzipped file's contents. The file that holds them has no name, so no kill leaves it behind."""
    stream = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        unpack(path, stream)
    except BaseException:
        stream.close()
        raise
    stream.raw.name = str(path)  # type: ignore[attr-defined]
    return stream
