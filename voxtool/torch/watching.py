"""Lets `record` and `freeze` see the sparse operations that a model runs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Watcher = Callable[[Any, Any, Callable[[], Any]], Any]
"""Takes a layer (or an operation's name), its input and a function that runs it. Returns the output."""


class _PerThread(threading.local):
    watcher: Watcher | None = None


thread = _PerThread()


@contextmanager
def watched_by(watcher: Watcher | None) -> Iterator[None]:
    """Inside the block, this thread's sparse operations go through `watcher`."""
    previous, thread.watcher = thread.watcher, watcher
    try:
        yield
    finally:
        thread.watcher = previous


def watch(operation: Any, x: Any, run: Callable[[], Any]) -> Any:
    """Hand an operation to the current watcher, which does not see what the operation itself runs."""
    watcher = thread.watcher
    assert watcher
    with watched_by(None):
        return watcher(operation, x, run)
