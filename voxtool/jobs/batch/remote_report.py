"""The report of a folder at a URL, where nothing can be locked or appended to.

Each change reads the report and replaces it, on the condition that it is still the same. A shard that loses
that race tries again.
"""

import random
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from voxtool.core.errors import OvertakenError
from voxtool.jobs.batch.report import Report, ReportEntry, compacted, current_entries
from voxtool.store.safe import replacing, writing_errors

_MOST_ATTEMPTS = 100
_PATIENCE = 20
"""Lines wait this many times as long as the last change took, so that a long report takes little time."""


class RemoteReport(Report):
    """Lines that a kill loses only cost a rerun the time to check their outputs."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._waiting: list[ReportEntry] = []
        self._due = 0.0

    def append(self, entries: Iterable[ReportEntry], sync: bool = False) -> None:
        self._waiting += entries
        if sync or time.monotonic() > self._due:
            self.compact()

    def compact(self, obsolete: Iterable[ReportEntry] = (), expected: Sequence[ReportEntry] = ()) -> None:
        obsolete, lines, started = list(obsolete), [entry.line() for entry in self._waiting], time.monotonic()
        for attempt in count(1):
            since = time.monotonic()
            try:
                with replacing(self.path) as out, writing_errors(self.path):
                    old = self.path.read_bytes() if self.path.exists() else b""
                    out.write(
                        new := compacted(current_entries([*old.splitlines(), *lines]), obsolete, expected)
                    )
                    out.wanted = new != old
                break
            except OvertakenError:
                if attempt == _MOST_ATTEMPTS:
                    raise
                time.sleep(random.uniform(0, min(2**attempt, 32) * (time.monotonic() - since)))
        self._waiting.clear()
        self._due = time.monotonic() + _PATIENCE * (time.monotonic() - started)

    @contextmanager
    def running(self, job: str, pending: Sequence[ReportEntry]) -> Iterator[Path]:
        """There is no lease. Where two jobs write one output, the second upload is refused."""
        self.append(pending, sync=True)
        yield self.path
