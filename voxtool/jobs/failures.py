"""Any exception as a message of a few lines."""

from collections.abc import Iterator
from contextlib import contextmanager

from voxtool.core.errors import FileError, LimitError, VoxtoolError, first_line, gpu_failure


def as_voxtool_error(error: Exception, subject: object = "") -> VoxtoolError:
    """`error` with a cause and a remedy. One that lacks them also gets the name of the file, `subject`."""
    if isinstance(error, VoxtoolError):
        return error
    if isinstance(error, OSError) and error.filename:
        subject = error.filename
    prefix = f"{subject}: " if subject else ""
    cause = first_line(error)
    if isinstance(error, MemoryError):
        return LimitError(
            f"{prefix}Out of memory: {cause or 'an allocation failed'}.\nSplit the input, or use more memory."
        )
    if isinstance(error, OSError):
        return FileError(f"{prefix}{error.strerror or cause}.\nCheck the path, its permissions and the disk.")
    if failure := gpu_failure(error):
        return type(failure)(f"{prefix}{failure}")
    return VoxtoolError(
        f"{prefix}Unexpected {type(error).__name__}: {cause}.\n"
        "This is a fault in voxtool. VOXTOOL_DEBUG=1 prints the traceback for a report."
    )


@contextmanager
def blaming(subject: object, only_unexpected: bool = False) -> Iterator[None]:
    """Start errors raised inside with `subject`, the name of the file that is being worked on.

    Reading and writing name their own files, so around them ask for `only_unexpected`.
    """
    try:
        yield
    except VoxtoolError as error:
        if only_unexpected or not subject or str(error).startswith(str(subject)):
            raise
        raise type(error)(f"{subject}: {error}") from error
    except Exception as error:
        raise as_voxtool_error(error, subject) from error
