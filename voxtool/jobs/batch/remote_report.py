"""The report of a folder at a URL, where nothing can be locked or appended to.

Each change reads the report and replaces it, on the condition that it is still the same. A shard that loses
that race tries again.
"""

import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from voxtool.core.errors import OvertakenError
from voxtool.jobs.batch import remote_lease
from voxtool.jobs.batch.report import NAME, Report, ReportEntry, compacted, current_entries
from voxtool.remote import paths
from voxtool.store.safe import replacing, writing_errors

_MOST_ATTEMPTS = 100
_PATIENCE, _LEAST_SECONDS = 20, 5
"""Lines wait this many times as long as the last change took, and at least this long."""


class RemoteReport(Report):
    """Lines that a kill loses only cost a rerun the time to check their outputs."""

    def __init__(self, folder: Path, batch: object = None) -> None:
        """`batch` is equal for a batch and its rerun, which so takes over the lease that a kill has left."""
        super().__init__(folder)
        self._batch = xxh3_64_hexdigest(ascii(batch).encode())
        self._waiting: list[ReportEntry] = []
        self._due = 0.0

    def append(self, entries: Iterable[ReportEntry], sync: bool = False) -> None:
        self._waiting += entries
        if sync or time.monotonic() > self._due:
            self.compact()

    def compact(self, obsolete: Iterable[ReportEntry] = (), expected: Sequence[ReportEntry] = ()) -> None:
        obsolete = list(obsolete)
        self._change(lambda lines: compacted(current_entries(lines), obsolete, expected))

    def _change(self, new_report: Callable[[list[bytes]], bytes]) -> None:
        """Replace the report by what `new_report` makes of its lines and those that are waiting."""
        lines, started = [entry.line() for entry in self._waiting], time.monotonic()
        for attempt in count(1):
            since = time.monotonic()
            try:
                with replacing(self.path) as out, writing_errors(self.path):
                    old = self.path.read_bytes() if self.path.exists() else b""
                    out.write(new := new_report([*old.splitlines(), *lines]))
                    out.wanted = new != old
                break
            except OvertakenError:
                if attempt == _MOST_ATTEMPTS:
                    raise
                time.sleep(random.uniform(0, min(2**attempt, 32) * (time.monotonic() - since)))
        self._waiting.clear()
        self._due = time.monotonic() + max(_PATIENCE * (time.monotonic() - started), _LEAST_SECONDS)

    @contextmanager
    def running(self, job: str, pending: Sequence[ReportEntry]) -> Iterator[Callable[[], None]]:
        leases = paths.abspath(self.path.with_name(f".{NAME}.running"))
        ours = f"{leases}/{job}.{self._batch}"

        def announced(lines: list[bytes]) -> bytes:
            # A batch takes its lease before it adds lines, so whoever has added these has one by now.
            self._check_no_clash(lines, remote_lease.running_jobs(leases) - {job}, pending)
            return compacted(current_entries([*lines, *map(ReportEntry.line, pending)]), (), ())

        with ExitStack() as held:
            if pending:
                with writing_errors(self.path):
                    held.enter_context(remote_lease.holding(ours))
                self._change(announced)
            else:
                remote_lease.remove(ours)
            yield lambda: None
