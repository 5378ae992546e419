"""The C of `voxtool compile` beside `load_model`, from points on the GPU to CenterPoint's features."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
import torch

import voxtool
import voxtool.torch
from benchmarks.fixed import counts
from benchmarks.harness import Table
from tests.helpers import backbones
from tests.helpers.generated import build, call
from tests.helpers.scenes import lidar_points
from voxtool.jobs.compile import CompileJob

PRESET, HEADROOM = "centerpoint-waymo", 1.5
TARGET_MS, TARGET_READY_S, MOST_MORE = 0.55, 0.5, 1.1


def scan(seed: int) -> np.ndarray:
    xyz = lidar_points(seed)
    return np.c_[xyz, np.random.default_rng(seed).random((len(xyz), 2))].astype(np.float32, order="C")


def save_centerpoint(path: Path, points: np.ndarray, device: str) -> None:
    torch.manual_seed(0)
    example = voxtool.torch.tensor(
        voxtool.voxelize(points, preset=PRESET), device=device, dtype=torch.float16
    )
    model = backbones.centerpoint(voxtool.torch).to(device, torch.float16).eval()
    voxtool.torch.save_model(model, example, path, preset=PRESET)


def generate(model: Path, architecture: int, scans: list[np.ndarray]) -> None:
    """Write the C beside the model, with the usual headroom over the largest of the scans."""
    found = [counts(voxtool.network(points, config=model)) for points in scans]
    voxels = {name: ceil(HEADROOM * max(each[name] for each in found)) for name in found[0]}
    (capacity := model.with_name("capacity.toml")).write_text(tomli_w.dumps({"capacity": voxels}))
    points = ceil(HEADROOM * max(map(len, scans)))
    CompileJob(str(model), model.parent, [architecture], points, str(capacity)).run()


def _python_times(model: Any, frames: list[Any], calls: int) -> list[float]:
    import cupy

    times, wait = [], cupy.cuda.get_current_stream().synchronize
    for number in range(-20, calls):
        start = time.perf_counter()
        model(frames[number % len(frames)])
        wait()
        times.append(1e3 * (time.perf_counter() - start))
    return times[20:]


def _row(name: str, times: list[float], target: float) -> dict[str, Any]:
    ms, slow = np.percentile(times, [50, 99]).tolist()
    return {"call": name, "ms": ms, "99th percentile": slow, "target ms": target, "met": ms <= target}


def run(args: argparse.Namespace) -> Iterator[Table]:
    if args.device.gpu is None:
        return
    import cupy

    with ThreadPoolExecutor() as pool:
        scans, calls = list(pool.map(scan, range(2 if args.quick else 8))), 48 if args.quick else 2000
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_centerpoint(path := folder / "model.h5", scans[0], args.device.name)
        generate(path, int(cupy.cuda.Device().compute_capability), scans)
        files = [folder / f"scan{number}.bin" for number in range(len(scans))]
        for points, file in zip(scans, files, strict=True):
            points.tofile(file)
        timer = build(folder / "timer", folder, Path(__file__).with_suffix(".c"))
        ready, times = ([*map(float, line.split())] for line in call(timer, calls, *files).splitlines())
        call(build(folder / "example", folder, folder / "model_example.c"), files[1], folder / "output")
        model = voxtool.load_model(path, device=args.device.name)
        same = (folder / "output0.bin").read_bytes() == model(scans[1]).features.tobytes()

    row = _row("the C", times, TARGET_MS)
    row["met"] &= row["99th percentile"] <= MOST_MORE * row["ms"] and ready[0] <= TARGET_READY_S
    # The frames differ in their work, so these two tell that from the jitter of one frame.
    medians, slow = np.percentile(np.reshape(times, (-1, len(scans))), [50, 99], axis=0)
    row |= {"slowest frame ms": medians.max(), "a frame's 99th percentile / median": (slow / medians).max()}
    row |= {"first create s": ready[0], "second create s": ready[1]}
    python = _row(
        "load_model", _python_times(model, [*map(cupy.asarray, scans)], calls), MOST_MORE * row["ms"]
    )
    yield Table(
        f"{np.mean([*map(len, scans)]):,.0f} points to CenterPoint's features in float16", [row, python]
    )
    if not same:
        raise SystemExit("The C's bits differ from load_model's.")
