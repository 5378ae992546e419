"""Frames to run batches on, and ways to run and to inspect them."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
import numpy as np

from tests.helpers.running import CHILD_OPTIONS

SUBM = ("--kernel", "3", "--subm")
CPU = ("--device", "cpu")


def write_frame(path, seed, voxels=200):
    cells = np.random.default_rng(seed).choice(24**3, voxels, replace=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["coords"] = np.stack([0 * cells, *np.unravel_index(cells, (24,) * 3)], 1).astype(np.int32)
    return path


def write_frames(folder, count, voxels=200):
    return [write_frame(folder / f"drive{i % 2}" / f"{i:04}.h5", i, voxels) for i in range(count)]


def contents(folder):
    """The bytes of every file but the report, hidden ones included."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "report.jsonl")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def versions(folder):
    """Changes for an output exactly when it is written again."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*.h5")}


def report(folder):
    return [json.loads(line) for line in (folder / "report.jsonl").read_text().splitlines()]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return value


@contextmanager
def started(*command, **options):
    """A Python module in a process group of its own, of which nothing outlives the block."""
    arguments = [sys.executable, "-m", *map(str, command)]
    with subprocess.Popen(arguments, start_new_session=True, **CHILD_OPTIONS | options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 9)


def children(pid):
    """The live processes that `pid` started."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
            found += [int(path.parent.name)] * (int(parent) == pid and state != "Z")
    return found


def is_running(pid):
    """An orphan that has ended stays listed until something reaps it."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False
