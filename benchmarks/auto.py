"""That `--device auto` takes the quicker device, on either side of the size where it turns to the GPU."""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import voxtool
from benchmarks.commands import timed
from benchmarks.harness import Table
from tests.helpers.running import write
from tests.helpers.scenes import lidar, lidar_points

_CHANNELS = 32
_SLOWEST = 1.15


def _frames(count: int) -> np.ndarray:
    frame = lidar(1)[0]
    return np.concatenate([frame + np.int32([number, 0, 0, 0]) for number in range(count)])


def _sorted(folder: Path, frames: int) -> list[object]:
    return [write(folder / "in.h5", coords=_frames(frames))]


def _shuffled(folder: Path, frames: int) -> list[object]:
    return [write(folder / "in.h5", coords=np.random.default_rng(0).permutation(_frames(frames)))]


def _points(folder: Path, scans: int) -> list[object]:
    scan = lidar_points(0)
    side_by_side = np.concatenate([scan + np.array([0, 0, 10 * number]) for number in range(scans)])
    return [write(folder / "in.h5", points=side_by_side.astype(np.float32))]


def _volume(folder: Path, side: int) -> list[object]:
    volume = np.random.default_rng(0).integers(100, size=[side] * 3, dtype=np.uint8) == 0
    return [write(folder / "in.h5", volume=volume)]


def _layer(folder: Path, frames: int) -> list[object]:
    coords, rng = _frames(frames), np.random.default_rng(0)
    voxtool.save(voxtool.rulebook(coords, kernel=3, subm=True), book := folder / "book.h5", force=True)
    features = rng.standard_normal((len(coords), _CHANNELS), np.float32)
    weights = rng.standard_normal((27, _CHANNELS, _CHANNELS), np.float32)
    file = write(folder / "in.h5", features=features, weights=weights)
    return [book, "--features", f"{file}::/features", "--weights", file]


def _square(_folder: Path, side: int) -> list[object]:
    return [side, side]


_CASES: list[tuple[str, str, Callable[[Path, int], list[object]], tuple[int, ...]]] = [
    ("rulebook --kernel 3 --subm", "{} frames", _sorted, (1, 10, 20, 64)),
    ("rulebook --kernel 3 --subm", "{} frames, shuffled", _shuffled, (5, 10)),
    ("rulebook --kernel 3 --stride 2", "{} frames", _sorted, (14, 28)),
    ("network --preset centerpoint-waymo", "{} frames", _sorted, (3, 6)),
    ("coalesce", "{} frames, shuffled", _shuffled, (38, 75)),
    ("voxelize --voxel-size 0.1", "{} scans", _points, (13, 27)),
    ("nonzero", "a cube of side {}", _volume, (625, 790)),
    ("conv", f"{{}} frames of {_CHANNELS} channels", _layer, (5, 9)),
    ("triu-indices", "a square of side {}", _square, (1000, 6000)),
]
"""A command, its input's description, what writes that input and gives its arguments, and the sizes."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runs", type=int, default=3, help="of each command on each device (default: 3)")
    commands = list(dict.fromkeys(line.split()[0] for line, *_ in _CASES))
    parser.add_argument("--command", action="append", choices=commands, help="only these commands")


def run(args: argparse.Namespace) -> Iterator[Table]:
    forced = ["cpu"] if args.device.gpu is None else ["cpu", args.device.name]
    runs = 1 if args.quick else args.runs
    table = Table(f"One command, whole process: the best of {runs}, in seconds")
    with tempfile.TemporaryDirectory() as name:
        output = Path(name, "out.h5")
        for line, description, prepare, sizes in _CASES:
            if args.command and line.split()[0] not in args.command:
                continue
            for size in sizes[: 1 if args.quick else None]:
                words, times, took = [*line.split(), *prepare(Path(name), size)], {}, {}
                os.sync()  # Else the first device waits for the input to reach the disk.
                for device in [*forced, "auto"] * runs:
                    seconds, summary = timed(*words, "-o", output, "--device", device)
                    times[device], took[device] = min(seconds, times.get(device, seconds)), summary["device"]
                    output.unlink()
                ratio = times["auto"] / min(times[device] for device in forced)
                row = {"command": line, "input": description.format(size), **times, "auto took": took["auto"]}
                table.rows.append(row | {"auto / quicker": ratio, "within 15%": ratio <= _SLOWEST})
    yield table
