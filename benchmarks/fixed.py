"""`fixed_network` from points on the GPU to a checked result, with a different frame on each call."""

import argparse
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import ceil
from typing import Any

import numpy as np

import voxtool
from benchmarks.harness import Table
from tests.helpers.scenes import lidar_points

PRESET = "centerpoint-waymo"
"""SECOND's eight rulebooks, on the grid of the `lidar` scenes."""
TARGET_MS, MOST_COST_OF_DOUBLING = 0.25, 1.1


def scan(seed: int) -> np.ndarray:
    xyz = lidar_points(seed)
    return np.column_stack([xyz, np.ones(len(xyz))]).astype(np.float32, order="C")


def counts(network: voxtool.Network) -> dict[str, int]:
    return {name: book.num_outputs for name, book in network.layers.items()}


def sized_for(frames: list[Any], headroom: float) -> voxtool.FixedNetwork:
    found = [counts(voxtool.network(points, preset=PRESET)) for points in frames]
    capacity = {name: ceil(headroom * max(each[name] for each in found)) for name in found[0]}
    return voxtool.fixed_network(
        PRESET, points=ceil(headroom * max(map(len, frames))), capacity=capacity, device="cuda"
    )


def as_graph(fixed: voxtool.FixedNetwork, frames: list[Any], stream: Any) -> Callable[[Any], Any]:
    """A call that copies a frame and its length into the graph's input, and replays it."""
    import cupy

    points, count = cupy.zeros((max(map(len, frames)), 4), "float32"), cupy.zeros((), "int32")
    lengths = {len(frame): cupy.array(len(frame), "int32") for frame in frames}
    stream.begin_capture()
    result = fixed(points, count)
    graph = stream.end_capture()

    def call(frame: Any) -> Any:
        points.data.copy_from_device_async(frame.data, frame.nbytes, stream)
        count.data.copy_from_device_async(lengths[len(frame)].data, 4, stream)
        graph.launch(stream)
        return result

    call.buffers = fixed  # type: ignore[attr-defined]
    return call


def timings(call: Callable[[Any], Any], frames: list[Any], stream: Any, repeats: int) -> dict[str, Any]:
    """Wall time up to the checked result; then, in other calls, the time between two events on the GPU."""
    import cupy

    wall, gpu, start, end = [], [], cupy.cuda.Event(), cupy.cuda.Event()
    for number in range(repeats):
        begun = time.perf_counter()
        getattr(call(frames[number % len(frames)]), "check", stream.synchronize)()
        wall.append(1e3 * (time.perf_counter() - begun))
    for number in range(repeats):
        start.record(stream)
        call(frames[number % len(frames)])
        end.record(stream)
        end.synchronize()
        gpu.append(cupy.cuda.get_elapsed_time(start, end))
    figures = (np.percentile(times[len(frames) :], at) for times in (wall, gpu) for at in (50, 99))
    return dict(zip(("wall ms", "wall p99", "GPU ms", "GPU p99"), map(float, figures), strict=True))


def is_right(result: Any, frame: Any) -> bool:
    found, expected = result.trimmed(), voxtool.network(frame, preset=PRESET, layout="table")
    pairs = zip(found.layers.values(), expected.layers.values(), strict=True)
    return all(np.array_equal(ours.pair_fwd.get(), theirs.pair_fwd.get()) for ours, theirs in pairs)


def run(args: argparse.Namespace) -> Iterator[Table]:
    if args.device.gpu is None:
        return
    import cupy

    with ThreadPoolExecutor() as pool:
        scans = list(pool.map(scan, range(2 if args.quick else 8)))
    table = Table(f"{np.mean([*map(len, scans)]):,.0f} points to SECOND's eight tables")
    repeats = 50 if args.quick else 1000
    with args.device.current(), cupy.cuda.Stream(non_blocking=True) as stream:
        frames, target = list(map(cupy.asarray, scans)), TARGET_MS
        for headroom in (1.5, 3):
            call = as_graph(sized_for(frames, headroom), frames, stream)
            row = {"call": "fixed_network, as a graph", "headroom": headroom} | timings(
                call, frames, stream, repeats
            )
            same = is_right(call(frames[1]), frames[1])
            table.rows.append(row | {"target ms": target, "met": row["wall ms"] <= target, "same": same})
            target = MOST_COST_OF_DOUBLING * row["wall ms"]
        for name, headroom, call in (
            ("fixed_network", 1.5, sized_for(frames, 1.5)),
            ("network", None, partial(voxtool.network, preset=PRESET, layout="table")),
        ):
            table.rows.append(
                {"call": name, "headroom": headroom} | timings(call, frames, stream, repeats // 4)
            )
    yield table
