"""A dataset through `batch` and `stats`: whole processes, with start-up and syncing, on each device."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import voxtool
from benchmarks.harness import Table, against
from tests.helpers.running import write
from tests.helpers.scenes import lidar_points

_PRESET = ("--preset", "centerpoint-waymo")
_DISTINCT_SCANS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--points", action="store_true", help="a dataset of raw scans, not of voxels")
    parser.add_argument("--frames", type=int, default=3000, help="of the dataset (default: 3000)")
    parser.add_argument("--cpu-frames", type=int, help="of those, for --device cpu (default: all)")


def run(args: argparse.Namespace) -> Iterator[Table]:
    gpu = None if args.device.gpu is None else args.device.name
    frames = 4 if args.quick else args.frames
    with tempfile.TemporaryDirectory() as name:
        yield from _dataset(Path(name), gpu, frames, min(args.cpu_frames or frames, frames), args.points)


def timed(*words: object) -> tuple[float, dict[str, Any]]:
    """The seconds that a command takes in a new process, and its summary."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "voxtool", *map(str, words), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - start, json.loads(done.stdout)


def write_dataset(folder: Path, count: int, as_points: bool) -> list[Path]:
    """Voxels, or points with two features. Most files are hard links, so that all are in the page cache."""
    folder.mkdir()
    paths = [folder / f"{number:06}{'.pcd.bin' if as_points else '.h5'}" for number in range(count)]
    for number, path in enumerate(paths[:_DISTINCT_SCANS]):
        points = lidar_points(number)
        features = np.random.default_rng(number).integers(0, 256, (len(points), 2)) / 255
        scan = np.hstack([points, features]).astype(np.float32)
        if as_points:
            scan.tofile(path)
        else:
            write(path, coords=voxtool.voxelize(scan, preset=_PRESET[1]).coords)
    for number, path in enumerate(paths[_DISTINCT_SCANS:]):
        os.link(paths[number % _DISTINCT_SCANS], path)
    return paths


def _dataset(folder: Path, gpu: str | None, frames: int, cpu_frames: int, points: bool) -> Iterator[Table]:
    paths = write_dataset(folder / "frames", frames, points)
    table, speeds, first = (
        Table(f"LiDAR {'points' if points else 'voxels'} through {_PRESET[1]}, whole process"),
        {},
        {},
    )
    if gpu:  # The kernels are compiled once on a machine.
        timed("batch", "network", paths[0], "-o", folder / "warm", *_PRESET, "--device", gpu)
        timed("stats", *paths[:2], *_PRESET, "--device", gpu)
    for device, count in [(gpu, frames)] * bool(gpu) + [("cpu", cpu_frames)]:
        (listing := folder / "list.txt").write_text("\n".join(map(str, paths[:count])))
        out, shared = folder / "out", (f"@{listing}", *_PRESET, "--device", device)
        before = sum(os.times()[2:4])
        batch, summary = timed("batch", "network", *shared, "-o", out, "--compress", "gzip")
        busy = sum(os.times()[2:4]) - before
        first[device] = min(out.glob("*.h5")).read_bytes()
        shutil.rmtree(out)
        stats, _ = timed("stats", *shared)
        speeds[device] = count / batch, count / stats
        row = {"device": device, "frames": count, "MB a frame": summary["bytes"] / count / 1e6}
        row |= {"batch: CPU ms a frame": 1e3 * busy / count, "cores busy": busy / batch}
        table.rows.append(
            row | {"batch network, gzip, frames/s": count / batch, "stats, frames/s": count / stats}
        )
    yield table
    if gpu:
        if first[gpu] != first["cpu"]:
            raise SystemExit("The two devices wrote different files.")
        targets = {
            "batch, frames/s": (speeds[gpu][0], 400),
            "batch, times the CPU": (speeds[gpu][0] / speeds["cpu"][0], 3),
            "stats, frames/s": (speeds[gpu][1], 2000),
        }
        yield Table("Dataset targets", [{"measure": name} | against(*pair) for name, pair in targets.items()])
