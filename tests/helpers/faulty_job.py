"""A job that misbehaves as its input's name asks. Worker processes import it from here."""

import os
import signal
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from voxtool.jobs.rulebook import RulebookJob
from voxtool.jobs.stats import StatsJob
from voxtool.store.safe import DiskFullError


def _first_time(path):
    marker = path.with_name(f".{path.name}.seen")
    first = not marker.exists()
    marker.touch()
    return first


def _employer():
    """The process that this worker works for, past the one that forked it."""
    import psutil

    return next(one.pid for one in psutil.Process().parents() if one.cmdline() != sys.orig_argv)


@dataclass(frozen=True, kw_only=True)
class FaultyJob(RulebookJob):
    def read(self, address):
        name = address.file.name
        if "crash-always" in name or ("crash-once" in name and _first_time(address.file)):
            os.kill(os.getpid(), signal.SIGKILL)
        if "kill-parent-once" in name and _first_time(address.file):
            os.kill(_employer(), signal.SIGKILL)
            os._exit(1)
        if "no-space" in name and _first_time(address.file):
            raise DiskFullError(f"Cannot write {name}: No space left on device.", "Free some.")
        if "bug" in name:
            raise KeyError("oops")
        return super().read(address)

    def compute_through(self, loaded, call, **options):
        outcome = super().compute_through(loaded, call, **options)
        if "hang" in Path(loaded.name).name:
            return replace(outcome, rows=_never())
        return outcome


def _never():
    time.sleep(600)
    yield


class FaultyStatsJob(StatsJob):
    def run(self, items, *arguments):
        if any(address.file.stem == "fatal" for address in items):
            os._exit(1)
        return super().run(items, *arguments)
