"""One file of many frames: time and memory at two sizes, for each way of storing them."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from benchmarks.harness import Table

POINTS = 64
"""To a frame, on average. Small frames show what each one costs."""
KINDS = {
    "[B, N, C]": ("", {}),
    "event table": ("", {"batch_column": "event"}),
    "interleaved event table": ("", {"batch_column": "event"}),
    "CSV": ("", {"batch_column": "event"}),
    "compressed .npz": ("", {}),
    "variable-length rows": ("", {}),
    "a group per frame": ("::/*/points", {}),
}
SUFFIXES = {"CSV": ".csv", "compressed .npz": ".npz"}
MEASURE = """
import json, random, resource, sys, tempfile, time
import voxtool
from voxtool.cli import main
from voxtool.inputs import ReadOptions, describe
address, options, task = json.loads(sys.argv[1])
start = time.process_time()
if task == "info":
    describe(address.partition("::")[0], ReadOptions(**options))
elif task == "one":
    frames = voxtool.frames(address, **options)
    frames[0]
    start = time.process_time()
    assert all(frames[index].batch_size == 1 for index in random.Random(0).choices(range(len(frames)), k=500))
else:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += "--voxel-size 0.1 --frames-per-file 100 --device cpu -q".split()
    with tempfile.TemporaryDirectory() as folder:
        assert main(["batch", "voxelize", address, "-o", folder, *flags]) == 0
workers = resource.getrusage(resource.RUSAGE_CHILDREN)
own = int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
print(time.process_time() - start + workers.ru_utime + workers.ru_stime, max(own, workers.ru_maxrss))
"""


def write_frames(path: Path, kind: str, count: int) -> None:
    rng = np.random.default_rng(0)
    points = rng.random((count * POINTS, 4), np.float32)
    cuts = np.arange(1, count) * POINTS + rng.integers(-POINTS // 4, POINTS // 4, count - 1)
    frames = np.split(points, cuts)
    events = np.repeat(3 * np.arange(count), list(map(len, frames)))
    if kind == "CSV":
        return np.savetxt(path, np.c_[events, points], "%.7g", ",", header="event,x,y,z,energy", comments="")
    if kind == "compressed .npz":
        return np.savez_compressed(path, points=points.reshape(count, POINTS, 4))
    with h5py.File(path, "w") as file:
        if kind == "[B, N, C]":
            file.create_dataset("data", data=points.reshape(count, POINTS, 4), chunks=(1, POINTS, 4))
            file["label"] = np.arange(count) % 40
        elif kind.endswith("event table"):
            events = rng.permutation(events) if kind.startswith("interleaved") else events
            file["hits"] = np.rec.fromarrays([events, *points.T], names="event,x,y,z,energy")
        elif kind == "variable-length rows":
            file.create_dataset("points", (count,), h5py.vlen_dtype("f4"))[...] = [f.ravel() for f in frames]
        else:
            for index, frame in enumerate(frames):
                file[f"frame_{index}/points"] = frame


def _measure(path: Path, kind: str, task: str) -> tuple[float, float]:
    """CPU seconds, and the peak MiB of the largest process, in a new one."""
    suffix, options = KINDS[kind]
    job = json.dumps([f"{path}{suffix}", options, task])
    seconds, kib = subprocess.check_output([sys.executable, "-c", MEASURE, job], text=True).split()
    return float(seconds), int(kib) / 1024


def run(args: argparse.Namespace) -> Iterator[Table]:
    table = Table(
        f"Frames of {POINTS} points in one file (CPU time; for ordered HDF5, memory should grow under 30%)"
    )
    with tempfile.TemporaryDirectory() as folder:
        for kind in KINDS:
            for count in (50, 500) if args.quick else (5_000, 50_000):
                write_frames(path := Path(folder, f"frames{SUFFIXES.get(kind, '.h5')}"), kind, count)
                row = {"stored as": kind, "frames": count}
                row["batch (s)"], row["batch (MiB)"] = _measure(path, kind, "batch")
                seconds, peak = _measure(path, kind, "one")
                row["one frame (ms)"], row["frames (MiB)"] = seconds * 1e3 / 500, peak
                row["info (s)"], row["info (MiB)"] = _measure(path, kind, "info")
                table.rows.append(row)
    yield table
