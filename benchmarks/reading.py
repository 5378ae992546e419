"""Reading a file beside the library that its users know: CSV's time beside pandas, LAS' memory beside laspy.

Time is CPU time, the least of several runs in turn. Memory is how far reading raises a new process' peak.
"""

import subprocess
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import laspy
import numpy as np
import pandas

import voxtool
from benchmarks.harness import Table, against
from voxtool.inputs.formats import text_parsers

CSV_RATIO = 0.5
"""The least that pandas' time may be of ours."""
CSV_FILES = {
    "3 decimals": ("%.3f", 0),
    "3 decimals, one cell in 10,000 rows empty": ("%.3f", 10_000),
    "3 decimals, one cell in 10 rows empty": ("%.3f", 10),
    "every digit": (None, 0),
}
LAS_FEATURES = {"x, y and z": "", "and intensity": "intensity", "every field (the default)": None}

_PEAK = """
import sys, laspy, lazrs, numpy, voxtool.inputs, xxhash
def peak():
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) << 10
before, path = peak(), sys.argv[1]
{}
print(peak() - before, points.nbytes, xxhash.xxh3_64_intdigest(points.data) >> 1)
"""
_OURS = "points = voxtool.read(path, features={!r}).points"
_LASPY = """
cloud, features = laspy.read(path), {!r}
others = list(cloud.point_format.dimension_names)[3:] if features is None else features.split()
names = ["x", "y", "z", *others]
points = numpy.empty((len(cloud), len(names)))
for column, name in enumerate(names):
    points[:, column] = cloud[name]
"""


def run(args: Namespace) -> Iterator[Table]:
    rng = np.random.default_rng(0)
    with TemporaryDirectory() as name:
        folder, count = Path(name), 200_000 if args.quick else 1_000_000
        points = rng.random((count, 4)) * [400, 200, 30, 1] - [200, 100, 0, 0]
        rows = [row for kind in CSV_FILES for row in _csv(folder / "in.csv", kind, points)]
        yield Table(f"CSV of {count:,} rows of 4 values", rows)
        points = np.tile(points, (4, 1))
        rows = [row for suffix in ("las", "laz") for row in _las(folder / f"in.{suffix}", points)]
        yield Table(f"{len(points):,} points in LAS format 3: peak memory over the uncompressed size", rows)


def _csv(path: Path, kind: str, points: np.ndarray) -> Iterator[dict[str, Any]]:
    style, every = CSV_FILES[kind]
    frame = pandas.DataFrame(points, columns=["x", "y", "z", "intensity"], copy=True)
    if every:
        frame.iloc[every // 2 :: every, 3] = np.nan
    frame.to_csv(path, index=False, float_format=style)
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):  # The option is deprecated where the default is exact.
        exact = pandas.read_csv(path, float_precision="round_trip").to_numpy()
    exact_ms = 1e3 * (time.process_time() - start)
    is_exact = np.array_equal(pandas.read_csv(path).to_numpy(), exact, equal_nan=True)
    for install in ("formats", "core"):
        times = []
        with patch.object(text_parsers, "find_spec", lambda _: None) if install == "core" else nullcontext():
            for _ in range(5):
                start = time.process_time()
                pandas.read_csv(path)
                middle = time.process_time()
                found = voxtool.read(path).points
                times.append((middle - start, time.process_time() - middle))
        theirs, ours = 1e3 * np.min(times, axis=0)
        row = {"file": kind, "install": install, "voxtool, ms": ours, "pandas, ms": theirs}
        row |= {"pandas is exact": is_exact, "with round_trip, ms": exact_ms}
        yield (
            row | against(theirs / ours, CSV_RATIO) | {"right": np.array_equal(found, exact, equal_nan=True)}
        )


def _measure(code: str, path: Path) -> list[int]:
    done = subprocess.run([sys.executable, "-c", _PEAK.format(code), path], check=True, capture_output=True)
    return [int(word) for word in done.stdout.split()]


def _las(path: Path, points: np.ndarray) -> Iterator[dict[str, Any]]:
    cloud = laspy.create(point_format=3, file_version="1.2")
    cloud.x, cloud.y, cloud.z = points.T[:3]
    cloud.intensity = (points[:, 3] * 4096).astype(np.uint16)
    cloud.write(path)
    size = cloud.points.array.nbytes
    for kind, features in LAS_FEATURES.items():
        ours, result, checksum = _measure(_OURS.format(features), path)
        theirs, _, expected = _measure(_LASPY.format(features), path)
        row = {"file": path.suffix, "columns": kind, "result": result / size}
        row |= {"voxtool": ours / size, "laspy": theirs / size}
        yield row | against(theirs / ours, 1) | {"right": checksum == expected}
