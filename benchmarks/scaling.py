"""Ten times the input may take 15 times the time and 11 times the memory; far too much is refused at once.

Time is CPU time, the least of several runs, each from an emptied heap as in a fresh command. Memory is the
peak of Python's and NumPy's allocations.
"""

import ctypes
import os
import resource
import subprocess
import sys
import time
import tracemalloc
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import voxtool
from benchmarks.harness import Table
from tests.helpers.input_files import WRITERS, random_points, write_oversized
from tests.helpers.scenes import lidar, lidar_points
from voxtool.inputs import read_coordinates

Work = Callable[[], Any]
TIME_RATIO, MEMORY_RATIO = 15, 11
REFUSAL_SECONDS, MEMORY_CAP = 5, 2 << 30
FRAME_POINTS = 120_000


def _seconds(work: Work) -> float:
    # glibc keeps small freed blocks, so otherwise only the large input would pay for fresh pages.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    start = time.process_time()
    work()
    return time.process_time() - start


def _peak_bytes(work: Work) -> int:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _compare(name: str, usual: Work, large: Work, repeats: int) -> dict[str, Any]:
    """The two sizes take turns, so that neither finds its input in the processor's cache."""
    times = np.min([(_seconds(usual), _seconds(large)) for _ in range(repeats)], axis=0)
    peaks = _peak_bytes(usual), _peak_bytes(large)
    time_ratio, memory_ratio = times[1] / times[0], peaks[1] / peaks[0]
    return {
        "work": name,
        "usual, ms": 1e3 * times[0],
        "10x, ms": 1e3 * times[1],
        "time ratio": time_ratio,
        "usual, MiB": peaks[0] / 2**20,
        "10x, MiB": peaks[1] / 2**20,
        "memory ratio": memory_ratio,
        "met": bool(time_ratio <= TIME_RATIO and memory_ratio <= MEMORY_RATIO),
    }


def _reader(folder: Path, name: str, count: int) -> Work:
    path, points = folder / f"{count}.{name}", random_points(count)
    WRITERS[name](path, points)
    work = partial(read_coordinates, path, as_points=True)
    assert np.array_equal(work().coords[:, :3], points[:, :3]), name
    return work


def _readers(count: int, repeats: int) -> Table:
    table = Table(f"Reading {count:,} points, and ten times as many")
    for name in WRITERS:
        if name.endswith((".las", ".laz")) and not find_spec("laspy"):
            continue
        with TemporaryDirectory() as folder:
            usual, large = (_reader(Path(folder), name, count * scale) for scale in (1, 10))
            table.rows.append(_compare(name, usual, large, repeats))
    return table


def _operations(scale: int, thinning: int) -> dict[str, Work]:
    """Each operation on `scale` times its usual input, less all but one part in `thinning`."""
    rng = np.random.default_rng(0)
    frame, _, shape = lidar(1)
    frame, cloud = frame[::thinning], lidar_points(0).astype(np.float32)[::thinning]
    coords = np.concatenate([frame + np.int32([index, 0, 0, 0]) for index in range(scale)])
    features = rng.random((len(coords), 16), np.float32)
    rows = rng.integers(0, len(coords), 4 * len(coords))
    volume = rng.random((128 * scale // thinning, 256, 256), np.float32) < 0.01
    rulebook = partial(voxtool.rulebook, shape=shape, kernel=3)
    weights = rng.random((27, 16, 16), np.float32)
    return {
        "rulebook, submanifold": partial(rulebook, coords, subm=True),
        "rulebook, submanifold, shuffled": partial(rulebook, rng.permutation(coords), subm=True),
        "rulebook, stride 2": partial(rulebook, coords, stride=2, padding=1),
        "rulebook, transposed": partial(rulebook, coords, kernel=2, stride=2, transposed=True),
        "coalesce": partial(voxtool.coalesce, coords[rows], features[rows, :4]),
        "voxelize": partial(voxtool.voxelize, np.stack([cloud] * scale), (0.1, 0.1, 0.15)),
        "nonzero": partial(voxtool.nonzero, volume),
        "triu_indices": partial(voxtool.triu_indices, round(3000 * (scale / thinning) ** 0.5)),
        "gather": partial(voxtool.gather, features, rows),
        "iota": partial(voxtool.iota, 5_000_000 * scale // thinning),
        "conv": partial(voxtool.conv, features, weights, rulebook(coords, subm=True)),
    }


def _refusal(name: str, *arguments: object) -> dict[str, Any]:
    start = time.perf_counter()
    run = subprocess.run(
        [sys.executable, "-m", "voxtool", *map(str, arguments), "--device", "cpu"],
        preexec_fn=partial(resource.setrlimit, resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP)),
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread's stack would count against the cap
        capture_output=True,
        text=True,
    )
    seconds = time.perf_counter() - start
    refused = run.returncode == 1 and ("needs" in run.stderr or "limit" in run.stderr)
    return {"input": name, "seconds": seconds, "met": refused and seconds < REFUSAL_SECONDS}


def _refusals() -> Table:
    with TemporaryDirectory() as name:
        folder = Path(name)
        rows = [_refusal(path.name, "rulebook", path, "--kernel", 3) for path in write_oversized(folder)]
        np.save(frame := folder / "frame.npy", lidar(1)[0])
        spread = ("--kernel", 16, "--stride", 16, "--transposed")
        rows.append(_refusal("a frame, transposed 16x16x16", "rulebook", frame, *spread))
        rows.append(_refusal("a triangle of side 10**8", "triu-indices", 10**8, 10**8, "-o", folder / "t.h5"))
    return Table("Refusing oversized work under a 2 GiB memory cap, start-up included", rows)


def run(args: Namespace) -> Iterator[Table]:
    thinning, repeats = (16, 2) if args.quick else (1, 5)
    yield _refusals()
    yield _readers(FRAME_POINTS // thinning, repeats)
    usual, large = _operations(1, thinning), _operations(10, thinning)
    rows = [_compare(name, usual[name], large[name], repeats) for name in usual]
    yield Table("CPU operations on one LiDAR frame or its like, and on ten", rows)
