"""Whole networks beside spconv: the SECOND chain, a model under the adapter, and `stats` over a dataset."""

import argparse
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import voxtool
from benchmarks.harness import Table, against, medians_in_turn
from benchmarks.stored import load_scenes
from tests.helpers.scenes import Scene, lidar
from voxtool.adapters.spconv import use_voxtool
from voxtool.backends.device import Device
from voxtool.inputs.address import Address
from voxtool.jobs.stats import StatsJob, collect, on_this_machine
from voxtool.networks.config import load_config

PRESET = "centerpoint-waymo"
"""SECOND's eight rulebooks, on the grid of the `lidar` scenes."""
STEPS = load_config(PRESET).chain.steps


def _counts(results: Sequence[Any]) -> list[tuple[int, int]]:
    """Each of spconv's layers' output voxels and pairs, with one copy to the host."""
    import torch

    sums = torch.stack([pair_num.sum() for _, _, pair_num in results]).tolist()
    # spconv counts only the offsets before a submanifold kernel's centre.
    return [
        (len(outputs), 2 * pairs + len(outputs) if step.mode == "submanifold" else pairs)
        for step, (outputs, _, _), pairs in zip(STEPS, results, sums, strict=True)
    ]


def _spconv_chain(indices: Any, batch: int, shape: Sequence[int]) -> list[Any]:
    from tests.helpers.spconv_models import native_chain

    return list(native_chain(STEPS, indices, batch, shape))


def _first(scene: Scene, frames: int) -> Scene:
    return scene[0][scene[0][:, 0] < frames], frames, scene[2]


def _compared(ours: float, theirs: float, target: float | None, device: Device) -> dict[str, Any]:
    return against(theirs / ours, None if device.gpu is None else target)


def chain_table(scene: Scene, device: Device, repeats: int) -> Table:
    import torch

    table = Table("The SECOND chain: eight rulebooks, beside spconv Native")
    for frames, target in ((1, 2), (scene[1], 5)):
        rows, batch, shape = _first(scene, frames)
        ours = partial(voxtool.network, device.put(rows), preset=PRESET, batch_size=batch)
        theirs = partial(_spconv_chain, torch.from_numpy(rows).to(device.name), batch, shape)
        ms, spconv_ms = medians_in_turn([ours, theirs], device, repeats)
        books = dict.fromkeys(ours().layers.values())
        same = [(book.num_outputs, book.num_pairs) for book in books] == _counts(theirs())
        row = {"frames": frames, "voxels": len(rows), "ms": ms, "spconv ms": spconv_ms}
        table.rows.append(row | _compared(ms, spconv_ms, target, device) | {"same": same})
    return table


def model_table(scene: Scene, device: Device, repeats: int) -> Table:
    import torch
    from spconv.pytorch import SparseConvTensor

    from tests.helpers.spconv_models import UNet, by_coordinate, second

    def forward(model: Any, *inputs: Any) -> Any:
        with torch.no_grad():
            return model(SparseConvTensor(*inputs))

    table = Table("A model's forward pass in float32, with the live adapter and without")
    torch.manual_seed(0)
    for name, make, frames in (
        ("SECOND", second, 1),
        ("SECOND", second, min(4, scene[1])),
        ("U-Net", UNet, 1),
    ):
        rows, batch, shape = _first(scene, frames)
        features, indices = torch.randn(len(rows), 4).to(device.name), torch.from_numpy(rows).to(device.name)
        grid = shape if make is second else [size + 95 for size in shape]
        work = partial(forward, make().to(device.name).eval(), features, indices, grid, batch)
        adapted = use_voxtool()(work)
        ms, plain_ms = medians_in_turn([adapted, work], device, repeats)
        found, expected = by_coordinate(adapted()), by_coordinate(work())
        tolerance = 1e-4 * expected[1].abs().max().item()
        same = torch.equal(found[0], expected[0]) and torch.allclose(found[1], expected[1], atol=tolerance)
        row = {"model": name, "frames": frames, "ms": ms, "spconv ms": plain_ms}
        table.rows.append(row | _compared(ms, plain_ms, 1, device) | {"same": same})
    return table


def write_frames(scene: Scene, count: int, folder: Path) -> list[Path]:
    """HDF5 files of one frame each: the scene's frames in turn, with a different few voxels left out."""
    rows, batch, shape = scene
    frames = [rows[rows[:, 0] == number] * np.array([0, 1, 1, 1], np.int32) for number in range(batch)]
    paths = [folder / f"{number:06}.h5" for number in range(count)]
    for number, path in enumerate(paths):
        with h5py.File(path, "w") as file:
            file["coords"] = frames[number % batch][number // batch :]
            file["coords"].attrs["spatial_shape"] = shape
    return paths


def _stats(job: StatsJob, addresses: list[Address], device: Device) -> Any:
    return collect(job, addresses, on_this_machine(job, addresses, device.name))


def _spconv_loop(paths: Sequence[Path], shape: Sequence[int], device: Device) -> np.ndarray:
    import torch

    counts = []
    for path in paths:
        with h5py.File(path) as file:
            indices = torch.from_numpy(file["coords"][...]).to(device.name)
        counts.append(_counts(_spconv_chain(indices, 1, shape)))
    return np.array(counts)


def stats_table(scene: Scene, device: Device, count: int) -> Table:
    config = load_config(PRESET)
    with tempfile.TemporaryDirectory() as folder:
        paths = write_frames(scene, count, Path(folder))
        seconds, answers = [], []
        for work in (
            lambda paths: _stats(StatsJob(config), [Address(path) for path in paths], device),
            lambda paths: _spconv_loop(paths, scene[2], device),
        ):
            work(paths[: count // 16])  # Start-up is left out of both.
            start = time.perf_counter()
            answers.append(work(paths))
            seconds.append(time.perf_counter() - start)
    found, counts = answers
    same = all(
        (spread.min, spread.max, spread.total) == (values.min(), values.max(), values.sum())
        for layer, known in zip(found.layers, config.chain.layers, strict=True)
        for spread, values in zip((layer.voxels, layer.pairs), counts[:, known.step].T, strict=True)
    )
    row = {"files": count, "frames/s": count / seconds[0], "spconv frames/s": count / seconds[1]}
    row |= _compared(seconds[0], seconds[1], 3, device) | {"same": same}
    return Table("stats over HDF5 frames in the page cache, beside a spconv loop", [row])


def run(args: argparse.Namespace) -> Iterator[Table]:
    if not find_spec("spconv"):
        raise SystemExit("The networks suite compares with spconv. Install it and torch.")
    import torch

    device, small = args.device, args.quick or args.device.gpu is None
    if device.gpu is None:
        torch.set_num_threads(1)  # spconv's CPU build gives wrong rows with more.
    scene, repeats = (lidar(2), 1) if small else (load_scenes(["lidar-16"])["lidar-16"], 70)
    if device.gpu is None:  # A strip of each frame, since spconv's CPU convolutions take seconds.
        scene = (scene[0][scene[0][:, 2] < scene[2][1] // 3], *scene[1:])
    for measure, size in (
        (chain_table, repeats),
        (model_table, repeats),
        (stats_table, 16 if small else 1000),
    ):
        table = measure(scene, device, size)
        yield table
        if not all(row["same"] for row in table.rows):
            raise SystemExit("The answers differ from spconv's.")
