"""Files whose header counts fewer or more points than they hold."""

from typing import IO

from voxtool.core.errors import FileError
from voxtool.inputs.formats.files import size_of
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import counted

_STEP_BYTES = 1 << 20


def fewer_points(stated: int, found: int) -> FileError:
    """The error for a file that ends where a point does, but sooner than its header says."""
    remedy = "It may be truncated: copy it again. If it is whole, correct the count."
    return FileError(f"Its header says {counted(stated, 'point')}, but it has {found:,}.", remedy)


def settle_count(stated: int, extra: int, options: ReadOptions, part: str = "") -> int:
    """How many points to read where `extra` more follow the `stated` ones. Only the user can say.

    `part` is what has the header, if that is not the file.
    """
    if extra and not options.extra_points:
        header = f"The header of {part}" if part else "Its header"
        raise FileError(
            f"{header} says {counted(stated, 'point')}, but {extra:,} more would fit in what follows them.",
            lambda option: (
                f"Give {option('extra_points', 'read')} if those are points too, "
                f"or {option('extra_points', 'skip')} if the header is right."
            ),
        )
    return stated + extra * (options.extra_points == "read")


def refuse_unexplained(cause: str, options: ReadOptions) -> None:
    """Refuse a file with more in it than its header describes, where that cannot be read as points."""
    if options.extra_points != "skip":
        raise FileError(
            cause,
            lambda option: (
                "Check the count, the fields and their types in its header. "
                f"If those are right, give {option('extra_points', 'skip')}."
            ),
        )


def is_padding(stream: IO[bytes], start: int) -> bool:
    """Whether a file has only zeros and white space from `start` on. The stream stays where it was."""
    here = stream.tell()
    stream.seek(start)
    found = any(block.strip(b"\0 \t\r\n\x1a") for block in iter(lambda: stream.read(_STEP_BYTES), b""))
    stream.seek(here)
    return not found


def count_to_end(stream: IO[bytes], stated: int, row_bytes: int, options: ReadOptions, after: int = 0) -> int:
    """How many packed rows to read from here, where `stated` rows and `after` bytes should end the file."""
    end = stream.tell() + stated * row_bytes + after
    left = size_of(stream) - end
    if left < row_bytes or is_padding(stream, end):
        return stated
    extra, rest = divmod(left, row_bytes)
    if not rest or (not after and is_padding(stream, end + extra * row_bytes)):
        return settle_count(stated, extra, options)
    cause = f"It has {left:,} bytes past the {counted(stated, 'point')} that its header describes."
    refuse_unexplained(cause, options)
    return stated
