"""A batch's progress: a bar on a terminal, and plain log lines elsewhere."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import click

from voxtool.cli.terminal import complain, progress_bars, warn
from voxtool.core.progress import COMPILING, Wait, listening
from voxtool.core.text import printable
from voxtool.core.warnings import SHOWN_WARNINGS
from voxtool.host import signals
from voxtool.jobs.batch.run import Progress

_LOG_SECONDS = 10
_BAR_SECONDS = 0.1
_SPEED_SECONDS = 20
"""The speed is that of the last stretch of this length."""


class BatchDisplay:
    """Prints what has gone wrong as it happens, and every so often how far the batch is."""

    def __init__(self, progress: Progress, quiet: bool) -> None:
        self._progress = progress
        self._quiet = quiet
        self._history = deque([(time.monotonic(), progress.finished)])
        self._warnings = 0
        self._told: set[str] = set()
        self._bars = progress_bars(quiet, with_estimates=False)
        if self._bars:
            self._bar = self._bars.add_task("", total=progress.inputs, completed=progress.finished)

    @contextmanager
    def showing(self) -> Iterator[None]:
        """Call `tick` inside."""
        if not self._bars and (left := self._progress.inputs - self._progress.finished):
            self._log(f"{left:,} of {self._progress.inputs:,} files to do")
        try:
            with listening(self._listen), self._bars or nullcontext():
                yield
        finally:
            self._tell_problems()
            if self._warnings > SHOWN_WARNINGS:
                warn(f"{self._warnings - SHOWN_WARNINGS:,} more warnings are in the report.")

    def tick(self) -> None:
        """Keep the display up to date. It raises after Ctrl-C."""
        signals.check()
        if time.monotonic() - self._history[-1][0] < (_BAR_SECONDS if self._bars else _LOG_SECONDS):
            if not self._bars:
                self._tell_problems()
            return
        if self._bars:
            done, total = self._progress.finished, self._progress.inputs
            self._bars.update(self._bar, completed=done, total=total, description=self._status())
            if self._progress.notable:
                self._bars.stop()
                self._tell_problems()
                self._bars.start()
        else:
            self._log(self._status())

    def _listen(self, task: str, done: int, total: int) -> None:
        """Mention, once, why nothing seems to happen."""
        signals.check()
        if (task == COMPILING or isinstance(task, Wait)) and not 0 < total <= done and task not in self._told:
            self._told.add(task)
            self._log(printable(task))

    def _status(self) -> str:
        now, progress = time.monotonic(), self._progress
        while len(self._history) > 1 and now - self._history[1][0] >= _SPEED_SECONDS:
            self._history.popleft()
        then, before = self._history[0]
        self._history.append((now, finished := progress.finished))
        parts = [f"{finished:,}/{progress.inputs:,} files"]
        if progress.failed:
            parts.append(f"{progress.failed:,} failed")
        if speed := (finished - before) / (now - then):
            left = timedelta(seconds=round((progress.inputs - finished) / speed))
            frames = progress.frames_written / progress.written if progress.written else 1
            parts += [f"{speed * frames:,.1f} frames/s", f"{left} left"]
        return ", ".join(parts)

    def _log(self, line: str) -> None:
        if self._bars:
            self._bars.console.print(line)
        elif not self._quiet:
            click.echo(line, err=True)

    def _tell_problems(self) -> None:
        while self._progress.notable:
            entry = self._progress.notable.popleft()
            if entry.error:
                complain(entry.error)
            for warning in entry.warnings:
                self._warnings += 1
                if self._warnings <= SHOWN_WARNINGS:
                    warn(warning)
