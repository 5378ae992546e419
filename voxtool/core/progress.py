"""Progress of long work, reported without knowing who shows it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int, int], None]
"""Called with (task, done, total). It may raise, to stop the work at a safe point."""

COMPILING = "Compiling GPU kernels"
"""The task under which a compilation is reported."""

_POLL_SECONDS, _SILENT_SECONDS = 0.02, 0.5


class Wait(str):
    """A task that is only waiting. It is worth a line in a log, since nothing else seems to happen."""


_listener: ContextVar[Listener | None] = ContextVar("voxtool_progress", default=None)


def report(task: str, done: int, total: int) -> None:
    """Tell this thread's listener, if any, how far `task` has come. A total of 0 means unknown."""
    if listener := _listener.get():
        listener(task, done, total)


def pause(reason: str, since: float) -> None:
    """Sleep for a moment of a wait that began at the monotonic time `since`, and report a long one."""
    if time.monotonic() - since > _SILENT_SECONDS:
        report(Wait(reason), 0, 0)
    time.sleep(_POLL_SECONDS)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send this thread's reports to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
