"""Telling the user of a flaw that leaves the result right, without knowing who shows it."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from voxtool.core.errors import Text, VoxtoolError

SHOWN_WARNINGS = 10
"""How many a command prints about the files of a dataset."""


class VoxtoolWarning(VoxtoolError, UserWarning):
    """The work went on, but perhaps not as was meant. It has an error's fields, and is one line long."""

    def _message(self, user: int) -> str:
        return " ".join(super()._message(user).split("\n"))


_INSIDE = ("voxtool.", "contextlib", "torch._dynamo.")
"""The modules that lie between a caller and a warning."""
_collected: ContextVar[list[VoxtoolWarning] | None] = ContextVar("voxtool_warnings", default=None)


def warn(cause: Text | VoxtoolWarning, remedy: Text = "", place: object = "") -> None:
    """Give a warning to whoever is `collecting`, or else to Python's `warnings`, at the caller's line."""
    warning = cause if isinstance(cause, VoxtoolWarning) else VoxtoolWarning(cause, remedy, place)
    if (found := _collected.get()) is None:
        level, frame = 1, sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_INSIDE):
            level, frame = level + 1, frame.f_back
        warnings.warn(warning, stacklevel=level)
    elif all(str(warning) != str(earlier) for earlier in found):
        found.append(warning)


@contextmanager
def collecting() -> Iterator[list[VoxtoolWarning]]:
    """Keep this thread's distinct warnings in a list, instead of showing them."""
    found: list[VoxtoolWarning] = []
    token = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(token)


def messages(found: list[VoxtoolWarning], file: object) -> list[str]:
    """The warnings in the words of a command's user. Those that name no place name `file`."""
    return [(each if each.place or not file else each.at(file)).command_message for each in found]
