"""Syncing written files in the background, and only then calling them done."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from voxtool.core.errors import FileError
from voxtool.jobs.batch.report import Entry
from voxtool.store.safe import DiskFullError, sync_files

Deliver = Callable[[list[Entry]], None]
"""Takes the lines of files that have failed or are on the disk. Several threads may call it at once."""
Tick = Callable[[], None]
"""Called in the caller's thread, often. It may raise, to stop the work."""

TICK_SECONDS = 0.1
_THREADS = 8
"""A disk reaches its speed only with several syncs under way."""
_GROUP = 8
"""Files that share a sync of their folder and a write to the report."""
_MOST_GROUPS = 512


class Syncer:
    """Use it in a `with` block. Files that are still unsynced when it ends are never delivered."""

    def __init__(self, folder: Path, deliver: Deliver) -> None:
        self._folder = folder
        self._deliver = deliver
        self._pool = ThreadPoolExecutor(_THREADS, "voxtool-sync")
        self._stopped = threading.Event()
        self._running: deque[Future[None]] = deque()
        self._waiting: list[Entry] = []
        self._since = 0.0

    def __enter__(self) -> "Syncer":
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._pool.shutdown(cancel_futures=True)

    @property
    def is_behind(self) -> bool:
        """Whether writing should pause until the disk has caught up."""
        return len(self._running) >= _MOST_GROUPS

    def add(self, entry: Entry) -> None:
        """Take the line of a file that has been written, or has failed."""
        if not self._waiting:
            self._since = time.monotonic()
        self._waiting.append(entry)
        if len(self._waiting) >= _GROUP:
            self._submit()

    def poll(self) -> None:
        """Start on files that have waited long enough for company, and raise what a thread has raised."""
        if self._waiting and time.monotonic() - self._since > TICK_SECONDS:
            self._submit()
        while self._running and self._running[0].done():
            self._running.popleft().result()

    def finish(self, tick: Tick) -> None:
        """Wait until everything is delivered."""
        while self._waiting:
            self._submit(count=1)  # Nothing follows these, so they go side by side.
        while self._running:
            wait([self._running[0]], TICK_SECONDS)
            self.poll()
            tick()

    def _submit(self, count: int = _GROUP) -> None:
        self._running.append(self._pool.submit(self._sync, self._waiting[:count]))
        del self._waiting[:count]

    def _sync(self, entries: list[Entry]) -> None:
        try:
            sync_files(self._written(entries))
        except (FileError, DiskFullError) as error:
            # These would read back whole from the cache, and a second sync would not report the error again.
            for entry in entries:
                if entry.status == "done" and not entry.kept:
                    with suppress(OSError):
                        (self._folder / entry.output).resolve().unlink()
            if isinstance(error, DiskFullError):
                raise
            entries = [
                entry.failed(error.command_message) if entry.status == "done" else entry for entry in entries
            ]
        self._deliver(entries)

    def _written(self, entries: list[Entry]) -> Iterator[Path]:
        for entry in entries:
            if self._stopped.is_set():
                raise CancelledError
            if entry.status == "done":
                yield self._folder / entry.output
