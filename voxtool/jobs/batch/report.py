"""`report.jsonl`: what became of each input. It is also how a rerun knows what is left to do.

Lines are appended as files finish, and an output's last line counts. Batches that share a folder take
turns by a lease, and each leaves it with one line per output.
"""

import errno
import json
import os
import re
import uuid
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, BinaryIO, Literal

from voxtool.core.errors import FileError, VoxtoolError
from voxtool.jobs.batch import lease
from voxtool.remote import paths
from voxtool.remote.client import NO_TIME
from voxtool.store.safe import check_target, replacing, sync_file, writing_errors

NAME = "report.jsonl"
_RUNNING = ".running"
_LINE_START = b'{"input": '


@dataclass(frozen=True)
class ReportEntry:
    """One line."""

    input: str
    output: str
    """Relative to the report's folder."""
    status: Literal["pending", "done", "failed"]
    """`done` means that the output is on the disk, synced."""
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    size: int = 0
    """The output's, in bytes."""
    kept: bool = False
    """Whether the output was already right when it was checked, and so was not written again."""
    owned: bool = False
    """Whether any file under the output's name was put there by a batch."""
    job: str = ""
    """A hash of the command and its options."""
    stamps: dict[str, str] = field(default_factory=dict)
    """The `stamp` of each file that was read."""
    output_stamp: str = ""
    made_from: str = ""
    """On a line that is not `done`: the input from which the file under the output's name was made."""
    frames: int | None = None
    """How many the output holds."""
    part: Sequence[int] | None = None
    """Where the input is cut: the first of those frames, and the one to stop before."""
    bad_data: bool = False
    """Whether it failed on the input's values, which may be those of a single frame."""
    tile: Sequence[int] | None = None
    """Where the input is cut into tiles: this one's index on each axis."""
    tiles: int = 0
    """How many tiles the input has."""

    @property
    def origin(self) -> str:
        """The input behind the file under the output's name, if that is known."""
        return self.input if self.status == "done" else self.made_from

    @property
    def kind(self) -> str:
        """The command that makes the output."""
        return output_kind(self.output)

    @property
    def whole(self) -> str:
        """The output's name if its input were not cut."""
        return uncut_name(self.output) if self.part or self.tile else self.output

    @property
    def span(self) -> tuple[float, float]:
        """`part`, or all frames."""
        return (self.part[0], self.part[1]) if self.part else (0, inf)

    def failed(self, error: VoxtoolError) -> "ReportEntry":
        """This file's line after `error`."""
        same: dict[str, Any] = {"owned": self.owned, "made_from": self.origin, "part": self.part}
        same |= {"tile": self.tile, "tiles": self.tiles}
        return ReportEntry(self.input, self.output, "failed", error.command_message, **same)

    def line(self) -> bytes:
        """ASCII JSON, in which any file name survives."""
        return json.dumps(vars(self)).encode() + b"\n"


def output_kind(output: str) -> str:
    """The KIND of `STEM.KIND.h5`, or "" for any other name."""
    return os.path.splitext(output.removesuffix(".h5"))[1][1:] if output.endswith(".h5") else ""


def tile_name(index: Sequence[int]) -> str:
    """Such as `tile0_3_4`."""
    return "tile" + "_".join(map(str, index))


def uncut_name(output: str) -> str:
    """An output's name without the number of its first frame, or its tile's index."""
    return re.sub(r"\.(frame\d+|tile[\d_]+)(?=\.\w+\.h5\Z)", "", output)


def stamp(status: os.stat_result | None) -> str:
    """Text that changes whenever a file does. The change time catches copies that preserve the other."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}" if status else ""


def stamps_of(files: Iterable[Path]) -> dict[str, str]:
    """Each file's `stamp`, by its absolute path."""
    return {paths.abspath(file): stamp(status_of(file)) for file in files}


def are_unchanged(stamps: Mapping[str, str]) -> bool:
    """Whether every file still has its stamp."""
    return all(stamp(status_of(path)) == then for path, then in stamps.items())


def show_a_change(stamps: Mapping[str, str]) -> bool:
    """Whether some file is known to have changed. Where a server gives no version, only the size can tell."""

    def telling(text: str) -> list[str]:
        words = text.split()
        return words[:1] if words[1:2] == [str(NO_TIME)] else words

    return any(telling(stamp(status_of(path))) != telling(then) for path, then in stamps.items())


def status_of(path: str | Path) -> os.stat_result | None:
    """A file's status, or None if it cannot be reached."""
    try:
        return paths.stat(path)
    except OSError:
        return None


class Report:
    """The report of the output folder `folder`."""

    def __init__(self, folder: Path) -> None:
        self.path, self._lock = folder / NAME, folder / f".{NAME}.lock"

    def read(self, force: bool = False) -> dict[str, ReportEntry]:
        """The last entry of each output. Without `force`, refuses a file that is not a batch's report."""
        if not check_target(self.path):
            return {}
        with writing_errors(self.path), self.path.open("rb") as file:
            entries = current_entries(file)
            file.seek(0)
            start = file.read(len(_LINE_START)).partition(b"\0")[0]
            is_ours = entries or (_LINE_START.startswith(start) and b"\n" not in file.read())
        if not (is_ours or force):
            raise FileError(
                f"{self.path} exists, and is not the report of a batch.",
                "Move it, choose another output folder, or use --force to replace it.",
            )
        return entries

    def append(self, entries: Iterable[ReportEntry], sync: bool = False) -> None:
        """Add lines. Losing one that is not synced only costs a rerun the time to check a file."""
        with self._locked() as file:
            _append(file, entries)
        if sync:
            sync_file(self.path, is_new=False)

    def compact(self, obsolete: Iterable[ReportEntry] = (), expected: Sequence[ReportEntry] = ()) -> None:
        """Keep each output's last line, sorted, unless it is `obsolete`.

        An `expected` line is added where no other has its frames, so that a shard that never ran shows.
        """
        with self._locked() as file, replacing(self.path) as out:
            out.write(compacted(current_entries(file), obsolete, expected))

    @contextmanager
    def running(self, job: str, pending: Sequence[ReportEntry]) -> Iterator[Callable[[], None]]:
        """Announce a batch and its `pending` lines, unless another job is writing the same outputs.

        A lease shows it to be running. The caller must often call the function that this gives, to keep it.
        """
        ours = self.path.with_name(f".{NAME}.{job}.{uuid.uuid4().hex}{_RUNNING}")
        with lease.holding(ours):
            with self._locked() as file:  # Of two batches that start together, one sees the other's lines.
                leases = self.path.parent.glob(f".{NAME}.*.*{_RUNNING}")
                jobs = {path.name.split(".")[-3] for path in leases if lease.is_held(path)}
                self._check_no_clash(file, jobs - {job}, pending)
                _append(file, pending)
            # Synced first, so that whatever a power cut leaves under these names is known to be ours.
            sync_file(self.path, is_new=False)
            yield partial(lease.renew, ours)

    def _check_no_clash(
        self, lines: Iterable[bytes], others: set[str], pending: Sequence[ReportEntry]
    ) -> None:
        """Refuse if the report's `lines` give a `pending` output to one of the `others` jobs."""
        if others:
            theirs = {entry.output for entry in current_entries(lines).values() if entry.job in others}
            if clash := next((entry.output for entry in pending if entry.output in theirs), None):
                raise FileError(
                    f"Another batch, with other options, is at work on {self.path.parent / clash}.",
                    "Choose another output folder, or wait for it to end. One that was killed may count for "
                    f"{lease.SECONDS} s more.",
                )

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        """The file, for reading from its start and for appending."""
        with lease.holding(self._lock), writing_errors(self.path), open(self.path, "a+b") as file:
            file.seek(0)
            yield file


def _append(file: BinaryIO, entries: Iterable[ReportEntry]) -> None:
    end = file.seek(0, os.SEEK_END)
    if end and os.pread(file.fileno(), 1, end - 1) != b"\n":  # A killed process left half a line.
        end += os.write(file.fileno(), b"\n")
    for line in map(ReportEntry.line, entries):
        if os.write(file.fileno(), line) < len(line):
            file.truncate(end)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        end += len(line)


def compacted(
    entries: dict[str, ReportEntry], obsolete: Iterable[ReportEntry], expected: Sequence[ReportEntry]
) -> bytes:
    """The report that `Report.compact` leaves."""
    for entry in obsolete:
        if entries.get(entry.output) == entry:  # Else another shard has written it since.
            del entries[entry.output]
    for entry in _unlisted(expected, entries):
        old = entries.get(entry.output)
        entries[entry.output] = replace(entry, owned=old.owned, made_from=old.origin) if old else entry
    # Pending lines go last, since a later line that is done would end those that share its frames.
    names = sorted(entries, key=lambda name: (entries[name].status == "pending", name))
    return b"".join(entries[name].line() for name in names)


def read_entries(folder: Path) -> list[ReportEntry]:
    """The last line of each output in a batch's folder, in natural order."""
    try:
        with (folder / NAME).open("rb") as file:
            entries = current_entries(file)
    except FileNotFoundError:
        entries = {}
    if not entries:
        cause = f"It is a folder, but has no {NAME} of a batch."
        raise FileError(cause, "Name a file in it, or the output folder of `voxtool batch`.", folder)
    return [entries[output] for output in sorted(entries, key=_natural)]


def _unlisted(expected: Sequence[ReportEntry], entries: Mapping[str, ReportEntry]) -> list[ReportEntry]:
    """The `expected` lines that have a tile, or some frame, which none of `entries` has."""
    spans: dict[str, list[list[float]]] = defaultdict(list)
    for entry in sorted(entries.values() if expected else (), key=lambda entry: entry.span):
        joined, (first, stop) = spans[entry.whole], entry.span
        if joined and first <= joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([first, stop])

    def is_listed(entry: ReportEntry) -> bool:
        if entry.tile:
            return entry.output in entries
        joined = spans[entry.whole]
        if not entry.part:
            return bool(joined)
        at = bisect(joined, [entry.part[0], inf])
        return at > 0 and joined[at - 1][1] >= entry.part[1]

    return [entry for entry in expected if not is_listed(entry)]


def _natural(name: str) -> list[tuple[str, int]]:
    return [(text, int(number or -1)) for text, number in re.findall(r"(\D*)(\d*)", name)]


def current_entries(lines: Iterable[bytes]) -> dict[str, ReportEntry]:
    """Each output's last entry, passing over lines that a crash has torn."""
    entries: dict[str, ReportEntry] = {}
    for line in lines:
        with suppress(ValueError, TypeError):
            entry = ReportEntry(**json.loads(line))
            if isinstance(entry.output, str) and entry.status in ("pending", "done", "failed"):
                entries.pop(entry.output, None)
                entries[entry.output] = entry
    return _without_overlaps(entries) if any(entry.part for entry in entries.values()) else entries


def _without_overlaps(entries: dict[str, ReportEntry]) -> dict[str, ReportEntry]:
    """When an input is cut anew, an output that is done supersedes earlier ones with any of its frames."""
    covered: dict[tuple[str, ...], list[tuple[float, float]]] = defaultdict(list)
    for entry in reversed([entry for entry in entries.values() if not entry.tile]):
        spans = covered[entry.input, os.path.dirname(entry.output), entry.kind]
        first, stop = entry.span
        at = bisect(spans, (stop,))
        if at and spans[at - 1][1] > first:
            del entries[entry.output]
        elif entry.status == "done":
            spans.insert(at, (first, stop))
    return entries
