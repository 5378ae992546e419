"""Any exception as a message of a few lines."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from voxtool.core.errors import FileError, LimitError, VoxtoolError, first_line, gpu_failure
from voxtool.core.limits import USE_LESS_MEMORY

_EXHAUSTED = (
    "can't start new thread",
    "failed to map segment",
    *map(os.strerror, (errno.ENOMEM, errno.EAGAIN)),
)
"""How Python, the loader and the system say that a process has met its limits."""


def as_voxtool_error(error: Exception, subject: object = "") -> VoxtoolError:
    """`error` with a cause and a remedy. One that lacks them also gets the name of the file, `subject`."""
    if isinstance(error, VoxtoolError):
        return error
    if isinstance(error, OSError) and error.filename:
        subject = error.filename
    cause = first_line(error)
    if isinstance(error, MemoryError):
        cause = f"Out of memory: {cause or 'an allocation failed'}."
        return LimitError(cause, USE_LESS_MEMORY, subject)
    if isinstance(error, OSError | RuntimeError | ImportError) and any(sign in cause for sign in _EXHAUSTED):
        remedy = "Raise the limits on memory and processes (ulimit -v, ulimit -u), or split the input."
        return LimitError(f"Out of memory or processes: {cause}.", remedy, subject)
    if isinstance(error, OSError):
        return FileError(
            f"{error.strerror or cause}.", "Check the path, its permissions and the disk.", subject
        )
    if failure := gpu_failure(error):
        return failure.at(subject) if subject else failure
    return VoxtoolError(
        f"Unexpected {type(error).__name__}: {cause}.",
        "This is a fault in voxtool. VOXTOOL_DEBUG=1 prints the traceback for a report.",
        subject,
    )


def caught(error: Exception, subject: object = "") -> VoxtoolError:
    """`as_voxtool_error`, for an error that goes on as data, and so leaves its traceback here."""
    if os.environ.get("VOXTOOL_DEBUG"):
        from traceback import print_exception

        print_exception(error)
    return as_voxtool_error(error, subject)


@contextmanager
def blaming(subject: object, only_unexpected: bool = False) -> Iterator[None]:
    """Place errors raised inside at `subject`, the name of the file that is being worked on.

    Reading and writing name their own files, so around them ask for `only_unexpected`.
    """
    try:
        yield
    except VoxtoolError as error:
        if only_unexpected or not subject or error.place.startswith(str(subject)):
            raise
        raise error.at(subject) from error
    except Exception as error:
        raise as_voxtool_error(error, subject) from error
