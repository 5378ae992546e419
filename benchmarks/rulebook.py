"""`voxtool.rulebook` beside spconv, on one device in one run, with the answers compared pair for pair."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

import voxtool
from benchmarks.harness import Table, against, copy_bandwidth, medians_in_turn, peak_gpu_bytes
from benchmarks.stored import BATCHES, MAKERS, load_scenes
from benchmarks.untuned import Scene, kitti
from tests.helpers.scenes import WORKLOADS
from voxtool.backends.arrays import to_host
from voxtool.backends.device import Device
from voxtool.ops.rulebook import Rulebook

CPU_TARGET = 1.5


@dataclass(frozen=True)
class Layer:
    options: dict[str, Any]
    targets: list[tuple[float, float]]
    """Times faster than spconv on a GPU, (sorted, shuffled), for each of `WORKLOADS` that it runs on."""


LAYERS = {
    "submanifold 3x3x3, pairs": Layer(
        {"kernel": 3, "subm": True}, [(2.5, 2.5), (4, 2.8), (6.5, 3.5), (10, 4.5)]
    ),
    "submanifold 3x3x3, table": Layer(
        {"kernel": 3, "subm": True, "layout": "table"}, [(3, 3), (3, 2), (4, 3.5), (9, 6)]
    ),
    "3x3x3, stride 2": Layer({"kernel": 3, "stride": 2, "padding": 1}, [(4, 4), (7, 7), (11, 9), (15, 11)]),
    "2x2x2, stride 2": Layer({"kernel": 2, "stride": 2}, [(4, 4), (5, 5), (7, 6), (9, 8)]),
    "submanifold 5x5x5": Layer({"kernel": 5, "subm": True}, [(2, 2), (3, 2), (4, 2.2)]),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kitti", type=Path, metavar="FRAME.bin", help="also time this KITTI frame")
    parser.add_argument("--scene", action="append", choices=list(MAKERS), help="only these scenes")


def spconv_call(
    coords: Any, batch: int, shape: tuple[int, ...], options: dict[str, Any]
) -> Callable[[], Any]:
    """spconv's Native builder; for a table, its implicit-GEMM builder in inference mode, without the sort."""
    import torch
    from spconv.core import ConvAlgo
    from spconv.pytorch import ops

    torch.set_num_threads(1)  # spconv's CPU build gives wrong rows with more.
    defaults = {"kernel": 0, "stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
    geometry = [[options.get(name, default)] * len(shape) for name, default in defaults.items()]
    given = (torch.from_dlpack(coords), batch, list(shape))
    mode = (options.get("subm", False), False)
    if options.get("layout") == "table":
        build = partial(ops.get_indice_pairs_implicit_gemm, is_train=False, do_sort=False)
        return partial(build, *given, ConvAlgo.MaskImplicitGemm, *geometry, *mode)
    return partial(ops.get_indice_pairs, *given, ConvAlgo.Native, *geometry, *mode)


def agrees(book: Rulebook, theirs: Any) -> bool:
    """Whether spconv's answer has the same outputs and pairs. It orders both in its own way."""
    import torch

    ours = book.map_arrays(torch.from_dlpack)
    if book.layout == "table":
        return torch.equal(ours.pair_fwd, theirs[2])
    out_indices, pair = theirs[0], theirs[1]
    order = torch.arange(len(out_indices), device=pair.device)
    if book.mode != "submanifold":
        for column in reversed(range(out_indices.shape[1])):
            order = order[out_indices[order, column].argsort(stable=True)]
    if not torch.equal(out_indices[order], ours.out_indices):
        return False
    if book.mode == "regular" and book.batch_size * prod(book.out_shape) >= 2**31:
        # spconv cuts these keys to 32 bits when it numbers the pairs, so the CPU backend stands in.
        names = ("kernel", "stride", "padding", "dilation")
        options = {name: getattr(book, name) for name in names}
        on_cpu = voxtool.rulebook(to_host(book.coords), book.spatial_shape, **options)
        return np.array_equal(on_cpu.rulebook, to_host(book.rulebook))
    our_row = order.argsort().int()
    bounds = ours.offsets.tolist()
    for offset in range(len(bounds) - 1):
        inputs, outputs = pair[:, offset][:, pair[0, offset] >= 0]
        inputs, by_input = inputs.sort()
        expected = torch.stack([inputs, our_row[outputs[by_input].long()]])
        if not torch.equal(expected, ours.rulebook[:, bounds[offset] : bounds[offset + 1]]):
            return False
    return True


def result_bytes(book: Rulebook) -> int:
    """The memory that the result adds to its input. A submanifold's `pair_bwd` is made only on first use."""
    arrays = [book.rulebook, book.pair_fwd, book.mask, book.counter, book.offsets]
    arrays += [] if book.mode == "submanifold" else [book.out_indices, book.pair_bwd]
    return sum(array.nbytes for array in arrays if array is not None)


def measure(scene: Scene, options: dict[str, Any], target: float | None, device: Device) -> dict[str, Any]:
    rows, batch, shape = scene
    coords = device.put(rows)
    ours = partial(voxtool.rulebook, coords, shape, batch_size=batch, **options)
    book = ours()
    peers = [spconv_call(coords, batch, shape, options)] if find_spec("spconv") else []
    repeats = 21 if device.gpu is None or len(rows) > 2_000_000 else 105
    times = medians_in_turn([ours, *peers], device, repeats)
    row: dict[str, Any] = {"voxels": len(rows), "pairs": book.num_pairs, "ms": times[0]}
    for theirs in peers:
        row["spconv ms"] = times[1]
        row |= against(row["spconv ms"] / row["ms"], target) | {"same": agrees(book, theirs())}
    if device.gpu is not None:
        peak, result = peak_gpu_bytes(ours), result_bytes(book)
        row["floor ms"] = 1e3 * (coords.nbytes + result) / copy_bandwidth(device)
        row["times the floor"] = row["ms"] / row["floor ms"]
        row |= {"peak MiB": peak / 2**20, "scratch B/voxel": (peak - result) / len(rows)}
    return row


def _targets(layer: Layer, scene: str, device: Device) -> tuple[float | None, float | None] | None:
    """None where the layer is not run on this scene."""
    if device.gpu is None:  # spconv's CPU build has no tables.
        target = CPU_TARGET if scene == "lidar-1" and layer.options["kernel"] == 3 else None
        return None if "layout" in layer.options else (target, None)
    if scene in BATCHES:  # No dip between their neighbours.
        return tuple(map(min, *layer.targets[:2]))
    return dict(zip(WORKLOADS, layer.targets, strict=False)).get(scene) if scene in WORKLOADS else (1, 1)


def run(args: argparse.Namespace) -> Iterator[Table]:
    small = args.quick or args.device.gpu is None
    scenes = load_scenes(args.scene or (["lidar-1"] if small else list(MAKERS)))
    scenes |= {"KITTI": kitti(args.kitti)} if args.kitti else {}
    rng = np.random.default_rng(0)
    shuffled = {name: rows.take(rng.permutation(len(rows)), 0) for name, (rows, _, _) in scenes.items()}

    wrong = []
    for title, layer in LAYERS.items():
        table = Table(title)
        for name, (rows, batch, shape) in scenes.items():
            orders = {"sorted": rows, "shuffled": shuffled[name]}
            for (order, coords), target in zip(
                orders.items(), _targets(layer, name, args.device) or (), strict=False
            ):
                row = measure((coords, batch, shape), layer.options, target, args.device)
                table.rows.append({"scene": name, "rows": order} | row)
                wrong += [] if row.get("same", True) else [f"{title} on {name}, {order}"]
        if table.rows:
            yield table
    if wrong:
        raise SystemExit(f"The answers differ from spconv's: {'; '.join(wrong)}")
