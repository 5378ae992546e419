"""What a user waits for: whole processes, with start-up and syncing, on each device."""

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

import h5py
import numpy as np

import voxtool
from benchmarks.harness import Table, against
from tests.helpers.scenes import lidar, lidar_points

_PRESET = ("--preset", "centerpoint-waymo")
_DISTINCT_SCANS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--part", choices=["dataset", "one"], help="only many files, or only single commands")
    parser.add_argument("--points", action="store_true", help="a dataset of raw scans, not of voxels")
    parser.add_argument("--frames", type=int, default=3000, help="of the dataset (default: 3000)")
    parser.add_argument("--cpu-frames", type=int, help="of those, for --device cpu (default: all)")
    parser.add_argument("--repeats", type=int, default=3, help="of each single command (default: 3)")


def run(args: argparse.Namespace) -> Iterator[Table]:
    gpu = None if args.device.gpu is None else args.device.name
    with tempfile.TemporaryDirectory() as name:
        if args.part != "one":
            frames = 4 if args.quick else args.frames
            yield from _dataset(Path(name), gpu, frames, min(args.cpu_frames or frames, frames), args.points)
        if args.part != "dataset":
            yield _single(Path(name), gpu, 1 if args.quick else args.repeats, args.quick)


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
            write_voxels(path, voxtool.voxelize(scan, preset=_PRESET[1]).coords, 1)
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


def write_voxels(path: Path, frame: np.ndarray, frames: int) -> Path:
    """One frame's voxels, repeated as a batch."""
    with h5py.File(path, "w") as file:
        file["coords"] = np.concatenate([frame + np.int32([number, 0, 0, 0]) for number in range(frames)])
    return path


def _single(folder: Path, gpu: str | None, repeats: int, quick: bool) -> Table:
    frame = lidar(1)[0]
    cases = [("rulebook --kernel 3 --subm", frames) for frames in (1, 16, 64)]
    cases += [("network --preset centerpoint-waymo", frames) for frames in (4, 16)] + [("coalesce", 64)]
    table = Table(f"One command, whole process: the best of {repeats}, in seconds")
    devices, output = ["cpu", "auto", *[gpu] * bool(gpu)], folder / "out.h5"
    for line, frames in cases[: 1 if quick else None]:
        source, times = write_voxels(folder / "in.h5", frame, frames), {}
        for device in devices * repeats:
            seconds, summary = timed(*line.split(), source, "-o", output, "--device", device)
            times[device] = min(seconds, times.get(device, seconds))
            times["auto took"] = summary["device"] if device == "auto" else times.get("auto took")
            output.unlink()
        ratio = times["auto"] / min(times["cpu"], times[gpu or "cpu"])
        row = {"command": line, "voxels": frames * len(frame), **times}
        table.rows.append(row | {"auto / quicker": ratio, "within 15%": ratio <= 1.15})
    return table
