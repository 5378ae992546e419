"""The functions of `voxtool`, beside torch, NumPy or CuPy, and spconv."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

import voxtool
from benchmarks import rulebook as rulebooks
from benchmarks.sweep.cases import WAYMO, Case, Work, points, same, surface, tensor
from tests.helpers.scenes import Scene
from voxtool.backends.device import Device

MAX_POINTS = 5
_PRESET = "centerpoint-waymo"


def _arrays(device: Device) -> tuple[str, Any]:
    name = "NumPy" if device.gpu is None else "CuPy"
    return name, import_module(name.lower())


def coalesce(scene: Callable[[], Scene], copies: int, channels: int, dtype: str, device: Device) -> Work:
    cells, batch, shape = scene()
    coords = tensor(cells, device).repeat(copies, 1)[torch.randperm(copies * len(cells), device=device.name)]
    values, extents = (
        torch.randn(len(coords), channels, device=device.name).to(getattr(torch, dtype)),
        (batch, *shape),
    )
    sparse = torch.sparse_coo_tensor(
        coords.T.long().contiguous(), values, (*extents, channels), check_invariants=False
    )

    def agrees(ours: Any, theirs: Any) -> bool:
        return same(ours.coords, theirs.indices().T) and same(ours.features, theirs.values(), 2e-3)

    return Work(lambda: voxtool.coalesce(coords, values, shape=extents), {"torch": sparse.coalesce}, agrees)


def nonzero(side: int, dtype: str, share: float, device: Device) -> Work:
    volume = (torch.rand(side, side, side, device=device.name) < share).to(getattr(torch, dtype))
    name, library = _arrays(device)
    peers = {"torch": volume.nonzero, name: partial(library.argwhere, library.from_dlpack(volume))}
    return Work(lambda: voxtool.nonzero(volume), peers, lambda ours, theirs: same(ours.coords, theirs))


def triu_indices(side: int, device: Device) -> Work:
    name = device.name
    return Work(
        lambda: voxtool.triu_indices(side, device=name),
        {"torch": lambda: torch.triu_indices(side, side, device=name)},
        lambda ours, theirs: same(ours.indices, theirs),
    )


def iota(count: int, device: Device) -> Work:
    name = device.name
    return Work(
        lambda: voxtool.iota(count, device=name), {"torch": lambda: torch.arange(count, device=name)}, same
    )


def gather(rows: int, dtype: str, device: Device) -> Work:
    params = torch.randn(rows, 64, device=device.name).to(getattr(torch, dtype))
    indices = torch.randperm(rows, device=device.name)
    return Work(
        lambda: voxtool.gather(params, indices), {"torch": lambda: params.index_select(0, indices)}, same
    )


def voxelize(count: int, device: Device) -> Work:
    """The peer only pads each voxel's points, and takes no mean."""
    from spconv.pytorch.utils import PointToVoxel

    cloud = tensor(points(count), device)
    ours = partial(voxtool.voxelize, cloud, *WAYMO, max_points=MAX_POINTS)
    generator = PointToVoxel(*map(list, WAYMO), 4, len(ours().coords), MAX_POINTS, cloud.device)

    def agrees(found: Any, theirs: Any) -> bool:
        cells, counts = theirs[1].cpu().numpy(), theirs[2].cpu().numpy()
        order = np.lexsort(cells.T[::-1])
        return same(found.coords[:, 1:], cells[order]) and same(found.counts, counts[order])

    return Work(ours, {"spconv": lambda: generator(cloud)}, agrees)


def rulebook(scene: Callable[[], Scene], options: dict[str, Any], device: Device) -> Work:
    cells, batch, shape = scene()
    coords = device.put(cells)
    return Work(
        lambda: voxtool.rulebook(coords, shape, batch_size=batch, **options),
        {"spconv": rulebooks.spconv_call(coords, batch, shape, options)},
        rulebooks.agrees,
    )


def _network(rows: int, fixed: bool, device: Device) -> Work:
    cloud = device.put(points(rows))
    if not fixed:
        return Work(lambda: voxtool.network(cloud, preset=_PRESET))
    network = voxtool.fixed_network(
        preset=_PRESET, points=rows, capacity=min(8 * rows, 2 * rows + 10_000), device=device.name
    )
    return Work(lambda: network(cloud).check())


def _conv(rows: int, gradients: bool, device: Device) -> Work:
    cells, batch, shape = surface(rows)
    book = voxtool.rulebook(device.put(cells), shape, batch_size=batch, kernel=3, subm=True, layout="table")
    dtype = torch.float32 if device.gpu is None else torch.float16
    features, weights = (
        torch.randn(*size, dtype=dtype, device=device.name) for size in ((len(cells), 32), (27, 32, 32))
    )
    if gradients:
        return Work(lambda: voxtool.conv_gradients(features, weights, book, features))
    return Work(lambda: voxtool.conv(features, weights, book))


def _collate(rows: int, device: Device) -> Work:
    voxels = voxtool.voxelize(device.put(points(max(rows // 4, 1))), *WAYMO)
    books = [voxtool.rulebook(voxels, kernel=3, subm=True) for _ in range(4)]
    return Work(lambda: voxtool.collate(books))


def cases(rows: int) -> Iterator[Case]:
    """Each has about so many rows, points or listed cells."""
    works = {
        **{
            f"coalesce, {channels} x {dtype}": partial(
                coalesce, partial(surface, rows // 2), 2, channels, dtype
            )
            for channels, dtype in ((4, "float32"), (64, "float16"))
        },
        **{
            f"nonzero, {dtype}, 5% set": partial(nonzero, round((20 * rows) ** (1 / 3)), dtype, 0.05)
            for dtype in ("bool", "float32")
        },
        "triu_indices": partial(triu_indices, round((2 * rows) ** 0.5)),
        "iota": partial(iota, rows),
        "gather, 64 x float32": partial(gather, rows, "float32"),
        "voxelize": partial(voxelize, rows),
        "rulebook, submanifold": partial(rulebook, partial(surface, rows), {"kernel": 3, "subm": True}),
        "rulebook, stride 2": partial(
            rulebook, partial(surface, rows), {"kernel": 3, "stride": 2, "padding": 1}
        ),
        "network": partial(_network, rows, False),
        "fixed_network": partial(_network, rows, True),
        "conv": partial(_conv, rows, False),
        "conv_gradients": partial(_conv, rows, True),
        "collate": partial(_collate, rows),
    }
    return (Case(name, f"{rows:,}", work) for name, work in works.items())
