"""A dataset through `batch` and `stats`: whole processes, with start-up and syncing, on each device."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import voxtool
from benchmarks.harness import Table, against
from tests.helpers.results import read_with_h5py
from tests.helpers.running import write
from tests.helpers.scenes import lidar_points

_PRESET = ("--preset", "centerpoint-waymo")
_DISTINCT_SCANS, _WRITING_THREADS = 16, 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--voxels", action="store_true", help="a dataset of voxels, not of raw scans")
    parser.add_argument("--frames", type=int, default=3000, help="of the dataset (default: 3000)")
    parser.add_argument("--cpu-frames", type=int, help="of those, for --device cpu (default: all)")
    parser.add_argument("--only-stats", action="store_true", help="time only `stats`, five times")


def run(args: argparse.Namespace) -> Iterator[Table]:
    gpu = None if args.device.gpu is None else args.device.name
    frames = 4 if args.quick else args.frames
    with tempfile.TemporaryDirectory() as name:
        paths = write_dataset(Path(name, "frames"), frames, not args.voxels)
        os.sync()
        if args.only_stats:
            yield _stats_alone(Path(name), paths, args.device.name)
        else:
            yield from _dataset(Path(name), gpu, paths, paths[: args.cpu_frames], not args.voxels)


def timed(*words: object) -> tuple[float, dict[str, Any]]:
    """The seconds that a command takes in a new process, and its summary."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "voxtool", *map(str, words), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - start, json.loads(done.stdout)


def write_dataset(folder: Path, count: int, as_points: bool) -> list[Path]:
    """Voxels, or points with an intensity. Most files are hard links, so that all are in the page cache."""
    folder.mkdir()
    paths = [folder / f"{number:06}{'.bin' if as_points else '.h5'}" for number in range(count)]
    for number, path in enumerate(paths[:_DISTINCT_SCANS]):
        points = lidar_points(number)
        features = np.random.default_rng(number).integers(0, 256, (len(points), 1)) / 255
        scan = np.hstack([points, features]).astype(np.float32)
        if as_points:
            scan.tofile(path)
        else:
            write(path, coords=voxtool.voxelize(scan, preset=_PRESET[1]).coords)
    for number, path in enumerate(paths[_DISTINCT_SCANS:]):
        os.link(paths[number % _DISTINCT_SCANS], path)
    return paths


def disk_rate(folder: Path, count: int, size: int) -> float:
    """Bytes a second, writing and syncing so many files of random bytes from several threads."""
    data = np.random.default_rng(0).bytes(size)

    def write_one(number: int) -> None:
        with open(folder / str(number), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    folder.mkdir()
    start = time.perf_counter()
    with ThreadPoolExecutor(_WRITING_THREADS) as pool:
        list(pool.map(write_one, range(count)))
    return count * size / (time.perf_counter() - start)


class _Run(NamedTuple):
    batch: float
    """Frames a second."""
    stats: float
    cpu_seconds: float
    """Of a batch's frame."""
    size: int
    """The mean of the outputs."""
    samples: list[Path]


def _arguments(paths: list[Path], device: str, listing: Path) -> tuple[str, ...]:
    listing.write_text("\n".join(map(str, paths)))
    return f"@{listing}", *_PRESET, "--device", device


def _stats_alone(folder: Path, paths: list[Path], device: str) -> Table:
    few, _ = min(
        (timed("stats", *_arguments(paths[:2], device, folder / "few.txt")) for _ in range(3)),
        key=itemgetter(0),
    )
    runs = [timed("stats", *_arguments(paths, device, folder / "all.txt")) for _ in range(5)]
    rows = [
        {"seconds": seconds, "after its imports, and before its exit": summary["seconds"]}
        | {"frames/s": len(paths) / seconds}
        for seconds, summary in runs
    ]
    return Table(f"stats of {len(paths):,} frames on {device}, whole process; two take {few:.2f} s", rows)


def _measure(paths: list[Path], device: str, out: Path) -> _Run:
    count, shared = len(paths), _arguments(paths, device, out.with_suffix(".txt"))
    stats, _ = timed("stats", *shared)
    before = sum(os.times()[2:4])
    batch, summary = timed("batch", "network", *shared, "-o", out, "--compress", "gzip")
    busy, samples = sum(os.times()[2:4]) - before, sorted(out.glob("*.h5"))[:_DISTINCT_SCANS]
    return _Run(count / batch, count / stats, busy / count, summary["bytes"] // count, samples)


def _dataset(
    folder: Path, gpu: str | None, paths: list[Path], on_cpu: list[Path], points: bool
) -> Iterator[Table]:
    frames, runs = len(paths), {}
    if gpu:
        _measure(paths[:64], gpu, folder / "warm")  # The kernels are compiled once on a machine.
        runs[gpu] = _measure(paths, gpu, folder / "gpu")
    disk = disk_rate(folder / "plain", frames, runs[gpu].size) if gpu else 0
    cpu = runs["cpu"] = _measure(on_cpu, "cpu", folder / "cpu")
    rows = [
        {"device": device, "MB a frame": run.size / 1e6, "batch: CPU ms a frame": 1e3 * run.cpu_seconds}
        | {"batch network, gzip, frames/s": run.batch, "stats, frames/s": run.stats}
        for device, run in runs.items()
    ]
    yield Table(f"{frames:,} LiDAR frames of {'points' if points else 'voxels'}, whole process", rows)
    if gpu:
        ours = runs[gpu]
        for one, other in zip(ours.samples, cpu.samples, strict=False):
            if read_with_h5py(one) != read_with_h5py(other):
                raise SystemExit(f"The two devices wrote different results for {one.name}.")
        targets = {
            f"batch, of the disk's {disk / 1e9:.2f} GB/s": (ours.batch * ours.size / disk, 0.8),
            "batch, times the CPU": (ours.batch / cpu.batch, 3),
            "the size of the CPU's files, of the GPU's": (cpu.size / ours.size, 1 / 1.2),
            "stats, frames/s": (ours.stats, 2000),
        }
        yield Table("Dataset targets", [{"measure": name} | against(*pair) for name, pair in targets.items()])
