"""What a loader's workers do: voxelizing beside spconv, labels, and reading stored frames."""

import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import voxtool
from benchmarks.harness import Table, against, medians_in_turn
from tests.helpers.results import assert_same_result
from tests.helpers.scenes import lidar_points
from voxtool.backends.device import Device

CPU = Device(None)
SIZE, RANGE, CAPS = (0.05, 0.05, 0.1), (0, -40, -3, 70.4, 40, 1), {"max_points": 5, "max_voxels": 40_000}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--scan", type=Path, help="a KITTI .bin file, in place of the generated scan")


def _beside_spconv(points: np.ndarray) -> Iterator[dict[str, Any]]:
    from cumm import tensorview
    from spconv.utils import Point2VoxelCPU3d

    generator = Point2VoxelCPU3d(list(SIZE), list(RANGE), 4, CAPS["max_voxels"], CAPS["max_points"])

    def peer() -> tuple[np.ndarray, ...]:
        padded, cells, counts = (
            each.numpy() for each in generator.point_to_voxel(tensorview.from_numpy(points))
        )
        return cells, padded, padded.sum(axis=1) / counts[:, None].astype(np.float32)

    cells, padded, means = peer()
    order, ours = np.lexsort(cells.T[::-1]), partial(voxtool.voxelize, points, SIZE, RANGE, **CAPS)
    assert np.array_equal(ours(padded=True).voxel_points, padded[order])
    assert np.allclose(ours().features, means[order], atol=1e-5)
    *own, peer_ms = medians_in_turn([ours, partial(ours, padded=True), peer], CPU, 28)
    for work, ms, target in zip(("means", "means and padded voxels"), own, (1 / 1.5, None), strict=True):
        yield {"work": work, "voxtool ms": ms, "spconv ms": peer_ms, **against(peer_ms / ms, target)}


def _labels(points: np.ndarray, device: Device) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    noise = rng.integers(20, size=len(points), dtype=np.uint16)
    patches = ((points[:, 0] // 2 + 3 * (points[:, 1] // 2)) % 20).astype(np.uint16)
    kinds = {
        "2 m patches, 3% noise": np.where(rng.random(len(points)) < 0.03, noise, patches),
        "random": noise,
    }
    grids = {
        "SECOND's": partial(voxtool.voxelize, range=RANGE, voxel_size=SIZE, **CAPS),
        "0.05, no range": partial(voxtool.voxelize, voxel_size=0.05),
    }
    for grid, voxelize in grids.items():
        for kind, labels in kinds.items():
            plain = partial(voxelize, device.put(points))
            labelled = partial(plain, labels=device.put(labels))
            found = labelled().labels
            assert np.array_equal(
                found if device is CPU else found.get(), voxelize(points, labels=labels).labels
            )
            without, with_labels = medians_in_turn([plain, labelled], device, 28 if device is CPU else 350)
            times = {"ms": without, "with labels ms": with_labels, **against(without / with_labels, 1 / 1.3)}
            yield {"device": device.name, "grid": grid, "labels": kind, **times}


def _stored_frames(counts: tuple[int, int], folder: Path) -> Iterator[dict[str, Any]]:
    points = np.random.default_rng(0).random((counts[1], 32, 4), np.float32)

    def voxels(frames: np.ndarray) -> Any:
        return voxtool.voxelize(frames, 1 / 16, (0, 0, 0, 1, 1, 1))

    def book(frames: np.ndarray) -> Any:
        return voxtool.rulebook(voxels(frames), kernel=3, subm=True)

    for name, make, compress in (
        ("voxels", voxels, "none"),
        ("voxels", voxels, "gzip"),
        ("rulebook", book, "none"),
    ):
        reads = []
        for count in counts:
            voxtool.save(make(points[:count]), path := folder / f"{count}.h5", force=True, compress=compress)
            reads.append(lambda path=path, number=count // 2: voxtool.frames(path)[number])
            assert np.array_equal(reads[-1]().features, make(points[count // 2]).features)
        few, many = medians_in_turn(reads, CPU)
        yield {
            "result": name,
            "compression": compress,
            f"of {counts[0]:,}, ms": few,
            f"of {counts[1]:,}, ms": many,
        }


def _cpu_ms(works: list[Callable[[], Any]], turns: int) -> list[float]:
    """The median CPU time of each, taking turns."""

    def once(work: Callable[[], Any]) -> float:
        start = time.process_time()
        work()
        return 1e3 * (time.process_time() - start)

    rounds = [[once(work) for work in works] for _ in range(1 + turns)]
    return np.median(rounds[1:], axis=0).tolist()


def _stored_or_built(points: np.ndarray, folder: Path, turns: int) -> Iterator[dict[str, Any]]:
    """A batch of four scans through `second-kitti`, from what `batch` stores and from the scans."""
    (scans := folder / "scans").mkdir()
    for number in range(4):
        (points + np.float32([0.37 * number, 0.37 * number, 0, 0])).tofile(scans / f"{number}.bin")
    raw, network = voxtool.frames(scans, width=4), partial(voxtool.network, preset="second-kitti")
    voxelize = partial(voxtool.voxelize, preset="second-kitti")
    for what, make, compress, target in (
        ("rulebooks", network, "none", 2),
        ("rulebooks", network, "zstd", 1),
        ("rulebooks", network, "gzip", None),
        ("rulebooks as tables", partial(network, layout="table"), "none", None),
        ("voxels", voxelize, "none", None),
    ):
        (stored := folder / f"{what} {compress}").mkdir()
        for number, scan in enumerate(raw):
            voxtool.save(make(scan), stored / f"{number}.h5", compress=compress)
        works = [partial(voxtool.collate, voxtool.frames(stored)), partial(make, raw)]
        assert_same_result(*(work() for work in works))
        read, built = _cpu_ms(works, turns)
        megabytes = sum(file.stat().st_size for file in stored.iterdir()) / 4e6
        times = {"frames and collate, ms": read, "building, ms": built, **against(built / read, target)}
        yield {"stored": what, "compression": compress, "MB a frame": megabytes, **times}


def _small_rulebooks(count: int, folder: Path) -> Iterator[dict[str, Any]]:
    points = np.random.default_rng(0).random((count, 32, 4), np.float32)
    book = voxtool.rulebook(voxtool.voxelize(points, 1 / 16, (0, 0, 0, 1, 1, 1)), kernel=3, subm=True)
    paths = {compress: folder / f"small-{compress}.h5" for compress in ("none", "gzip", "zstd")}
    for compress, path in paths.items():
        voxtool.save(book, path, compress=compress)
    times = _cpu_ms([lambda path=path: list(voxtool.frames(path)) for path in paths.values()], 1)
    for compress, ms in zip(paths, times, strict=True):
        yield {"compression": compress, "CPU s": ms / 1e3, "times uncompressed": ms / times[0]}


def run(args: Namespace) -> Iterator[Table]:
    if args.scan:
        points = np.fromfile(args.scan, np.float32).reshape(-1, 4)
    else:
        xyz = lidar_points(0, steps=1850) - [0, 0, 2.1]
        points = np.column_stack([xyz, np.random.default_rng(0).random(len(xyz))]).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        rows = list(_stored_or_built(points, Path(folder), 3 if args.quick else 15))
        yield Table("Four frames on one core, in CPU time, with checksums verified", rows)
        count = 200 if args.quick else 2000
        yield Table(
            f"Reading all of {count:,} small rulebooks in one file",
            list(_small_rulebooks(count, Path(folder))),
        )
    yield Table(f"Voxelizing {len(points):,} points on one core", list(_beside_spconv(points)))
    devices = [CPU, *[args.device] * (args.device.gpu is not None)]
    yield Table("What labels add", [row for device in devices for row in _labels(points, device)])
    with tempfile.TemporaryDirectory() as folder:
        rows = list(_stored_frames((100, 2000 if args.quick else 100_000), Path(folder)))
    yield Table("Opening a file and reading one frame of 32 points", rows)
