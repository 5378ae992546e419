"""`voxtool batch` over LiDAR frames, beside a plain spconv + h5py loop and plain writes of as many bytes."""

import argparse
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from benchmarks.harness import Table, against, peak_gpu_bytes
from benchmarks.networks import PRESET, STEPS, write_frames
from benchmarks.stored import load_scenes
from tests.helpers.scenes import Scene, lidar
from voxtool.backends.device import Device, choose_device
from voxtool.jobs.batch.run import Batch
from voxtool.jobs.batch.task import Recipe
from voxtool.jobs.network import NetworkJob
from voxtool.parallel import Processes

PLAIN_THREADS = 8
SMALL_VOXELS = 2000
MIB = 1 << 20


class Timing(NamedTuple):
    cached: float
    """Frames a second, until the last file is in the page cache."""
    synced: float
    sizes: list[int]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--folder", type=Path, help="on the disk to measure, with 12 GB free (default: $TMPDIR)"
    )


def voxtool_batch(processes: Processes, compress: str, paths: Sequence[Path], out: Path) -> None:
    batch = Batch(Recipe(NetworkJob(preset=PRESET), out, compress), list(map(str, paths)))
    batch.run(processes)
    if batch.progress.written != len(paths):
        raise SystemExit(f"The batch failed: {batch.progress.notable[0].error}")


def spconv_loop(device: Device, paths: Sequence[Path], out: Path) -> None:
    """Stores what we store: the pairs without spconv's padding, and each level's voxels once."""
    import torch

    from tests.helpers.spconv_models import native_chain

    for path in paths:
        with h5py.File(path) as file:
            coords, shape = file["coords"][...], file["coords"].attrs["spatial_shape"].tolist()
        results = native_chain(STEPS, torch.from_numpy(coords).to(device.name), 1, shape)
        with h5py.File(out / path.name, "w") as file:
            file["coords"] = coords
            for step, (outputs, pair, pair_num) in zip(STEPS, results, strict=True):
                layer = file.create_group(f"layers/{step.name}")
                layer["rulebook"] = pair[:, pair[0] >= 0].cpu().numpy()
                layer["counter"] = pair_num.cpu().numpy()
                if step.mode != "submanifold":
                    layer["out_indices"] = outputs.cpu().numpy()


def plain_writes(data: memoryview, sizes: Sequence[int], paths: Sequence[Path], out: Path) -> None:
    with ThreadPoolExecutor(PLAIN_THREADS) as pool:
        list(pool.map(lambda path, size: (out / path.name).write_bytes(data[:size]), paths, sizes))


def _shapes(path: Path) -> list[tuple[int, ...]]:
    with h5py.File(path) as file:
        return [file[f"layers/{step.name}/rulebook"].shape for step in STEPS]


def measure(
    work: Callable[[Sequence[Path], Path], None],
    paths: Sequence[Path],
    out: Path,
    shapes: list[Any] | None = None,
) -> Timing:
    """Time `work` after a short run that takes its start-up. Adds the last file's `_shapes` to `shapes`."""
    for some in (paths[: len(paths) // 16 + 1], paths):
        out.mkdir()
        os.sync()
        start = time.time()
        work(some, out)
        os.sync()
        end = time.time()
        outputs = sorted(out.glob("*.h5"))
        statuses = [path.stat() for path in outputs]
        if shapes is not None and some is paths:
            shapes.append(_shapes(outputs[-1]))
        with ThreadPoolExecutor(PLAIN_THREADS) as pool:  # Freeing this much of the page cache takes seconds.
            list(pool.map(Path.unlink, outputs))
        shutil.rmtree(out)
    cached = max(status.st_ctime for status in statuses)  # A write or a rename sets it, and a sync does not.
    return Timing(len(paths) / (cached - start), len(paths) / (end - start), [s.st_size for s in statuses])


def speed_tables(scene: Scene, device: Device, count: int, folder: Path) -> Iterator[Table]:
    paths, out, shapes = write_frames(scene, count, folder), folder / "out", []
    loop = measure(partial(spconv_loop, device), paths, out, shapes)
    with Processes(device) as processes:
        ours, zstd = (
            measure(partial(voxtool_batch, processes, compress), paths, out, shapes)
            for compress in ("none", "zstd")
        )
    if not shapes[0] == shapes[1] == shapes[2]:
        raise SystemExit("The numbers of pairs differ from spconv's.")
    data = memoryview(np.random.default_rng(0).bytes(max(ours.sizes)))
    plain = measure(partial(plain_writes, data, ours.sizes), paths, out)

    runs = {"spconv + h5py loop": loop, "plain writes": plain, "voxtool": ours, "voxtool, zstd": zstd}
    yield Table(
        f"{count} LiDAR frames through the SECOND chain",
        [
            {
                "writer": name,
                "MB a frame": sum(timing.sizes) / count / 1e6,
                "frames/s to the page cache": timing.cached,
                "frames/s with the final sync": timing.synced,
            }
            for name, timing in runs.items()
        ],
    )
    targets = {
        "uncompressed, to the page cache, against the loop": (ours.cached / loop.cached, 5),
        "uncompressed, synced, against plain writes": (ours.synced / plain.synced, 0.8),
        "zstd, synced, against the loop": (zstd.synced / loop.synced, 6),
        "zstd, times smaller": (sum(ours.sizes) / sum(zstd.sizes), 8),
    }
    rows = [
        {"comparison": name} | against(ratio, None if device.gpu is None else target)
        for name, (ratio, target) in targets.items()
    ]
    yield Table("Batch targets", rows)


def _peak_resident_bytes() -> dict[int, int]:
    """The most that this process and each of its descendants have had in memory."""
    peaks, parents = {}, {}
    for path in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            fields = dict(line.partition(":")[::2] for line in path.read_text().splitlines())
            parents[pid := int(fields["Pid"])] = int(fields["PPid"])
            peaks[pid] = 1024 * int(fields.get("VmHWM", "0").split()[0])
    family = [os.getpid()]
    for member in family:
        family += [pid for pid, parent in parents.items() if parent == member]
    return {pid: peaks[pid] for pid in family}


def _gpu_bytes_taken(device: Device) -> int:
    """By all processes, as the driver counts."""
    if device.gpu is None:
        return 0
    import cupy

    with device.current():
        free, total = cupy.cuda.runtime.memGetInfo()
    return total - free


def _peak_memory(device_name: str, taken_before: int, paths: Sequence[Path], out: Path) -> dict[str, float]:
    """Runs in a new process."""
    device, peaks = choose_device(device_name), {}
    with Processes(device) as processes:
        work = partial(voxtool_batch, processes, "none", paths, out)
        if device.gpu is None:
            work()
        else:
            peaks["GPU, arrays in use"] = peak_gpu_bytes(work)
            # CuPy's pool never gives memory back, so what is held at the end is the peak.
            peaks["GPU, with the pool and the CUDA context"] = _gpu_bytes_taken(device) - taken_before
        host = _peak_resident_bytes()
    peaks |= {"host, main process": host[os.getpid()], "host, all processes": sum(host.values())}
    return {name: peak / MIB for name, peak in peaks.items()}


def memory_table(scene: Scene, device: Device, count: int, folder: Path) -> Table:
    rows, batch, shape = scene
    small = np.concatenate([rows[rows[:, 0] == number][:SMALL_VOXELS] for number in range(batch)])
    paths = write_frames((small, batch, shape), 10 * count, folder)
    spawn, taken = multiprocessing.get_context("spawn"), _gpu_bytes_taken(device)
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        runs = [
            pool.submit(_peak_memory, device.name, taken, paths[:frames], folder / f"out-{frames}")
            for frames in (count, 10 * count)
        ]
        import_module("tests.helpers.spconv_models")  # Nothing is timed here, so torch's slow import fits in.
        few, many = (run.result() for run in runs)
    table = Table(f"Peak memory of a batch of frames of up to {SMALL_VOXELS:,} voxels")
    for name in few:
        growth = many[name] / few[name]
        sizes = {f"MiB at {count:,} frames": few[name], f"MiB at {10 * count:,}": many[name]}
        table.rows.append({"memory": name, **sizes, "ratio": growth, "within 10%": abs(growth - 1) <= 0.1})
    return table


def run(args: argparse.Namespace) -> Iterator[Table]:
    if not find_spec("spconv") or not find_spec("zstandard"):
        raise SystemExit("The batch suite needs spconv, torch and the `compress` extra.")
    small = args.quick or args.device.gpu is None
    scene, count = (lidar(2), 8) if small else (load_scenes(["lidar-16"])["lidar-16"], 500)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        yield memory_table(scene, args.device, count, Path(folder).absolute())
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        yield from speed_tables(scene, args.device, count, Path(folder).absolute())
