"""Progress of long work, reported without knowing who shows it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int, int], None]
"""Called with (task, done, total). It may raise, to stop the work at a safe point."""

COMPILING = "Compiling GPU kernels"
"""The task under which a compilation is reported."""

_listener: ContextVar[Listener | None] = ContextVar("voxtool_progress", default=None)


def report(task: str, done: int, total: int) -> None:
    """Tell this thread's listener, if any, how far `task` has come. A total of 0 means unknown."""
    if listener := _listener.get():
        listener(task, done, total)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send this thread's reports to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
