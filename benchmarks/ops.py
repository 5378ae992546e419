"""The other operations on the GPU, beside torch, spconv or the memory's bandwidth. Answers are checked."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import voxtool
from benchmarks.harness import Table, against, copy_bandwidth, median_ms
from tests.helpers.scenes import lidar_points
from voxtool.backends.device import Device

COALESCE_GRID = (16, 41, 1504, 1504)
WAYMO = (0.1, 0.1, 0.15), (-75.2, -75.2, -2, 75.2, 75.2, 4)
MAX_POINTS = 5

Row = dict[str, Any]


def _beside(
    device: Device,
    work: str,
    ours: Callable[[], Any],
    name: str,
    peer: Callable[[], Any],
    target: float | None,
) -> Row:
    # Taking turns spreads a slow spell of the host over both.
    turns = [(median_ms(ours, device), median_ms(peer, device)) for _ in range(5)]
    own_ms, peer_ms = np.median(turns, axis=0).tolist()
    return {
        "work": work,
        "voxtool ms": own_ms,
        "peer": name,
        "peer ms": peer_ms,
        **against(peer_ms / own_ms, target),
    }


def _coalesce(torch: Any, device: Device, rows: int, target: float) -> Row:
    cells = torch.stack([torch.randint(extent, (rows // 4,), device=device.name) for extent in COALESCE_GRID])
    indices = cells[:, torch.randint(rows // 4, (rows,), device=device.name)].contiguous()
    values = torch.randn(rows, 4, device=device.name)
    coords, sparse = (
        indices.T,
        torch.sparse_coo_tensor(indices, values, (*COALESCE_GRID, 4), check_invariants=True),
    )

    def ours() -> Any:
        return voxtool.coalesce(coords, values, shape=COALESCE_GRID)

    found, expected = ours(), sparse.coalesce()
    assert torch.equal(torch.from_dlpack(found.coords).T.long(), expected.indices())
    assert torch.allclose(torch.from_dlpack(found.features), expected.values(), atol=1e-5)
    return _beside(device, f"coalesce, {rows:,} rows", ours, "torch", sparse.coalesce, target)


def _nonzero(torch: Any, device: Device, side: int, dtype: str, target: float) -> Row:
    volume = (torch.rand(side, side, side, device=device.name) < 0.01).to(getattr(torch, dtype))
    assert torch.equal(torch.from_dlpack(voxtool.nonzero(volume).coords), volume.nonzero())
    work = f"nonzero, {side}^3 {dtype}, 1% set"
    return _beside(device, work, lambda: voxtool.nonzero(volume), "torch", volume.nonzero, target)


def _triu_indices(torch: Any, device: Device, side: int, target: float) -> Row:
    def ours() -> Any:
        return voxtool.triu_indices(side, device=device).indices

    def peer() -> Any:
        return torch.triu_indices(side, side, device=device.name)

    assert torch.equal(torch.from_dlpack(ours()), peer())
    return _beside(device, f"triu_indices, {side:,} square", ours, "torch", peer, target)


def _voxelize(torch: Any, device: Device, sweeps: int, target: float | None) -> Row:
    from spconv.pytorch.utils import PointToVoxel

    xyz = np.concatenate([lidar_points(seed) for seed in range(sweeps)])
    cloud = np.column_stack([xyz, np.random.default_rng(0).random(len(xyz))]).astype(np.float32)
    points = torch.tensor(cloud, device=device.name)
    expected = voxtool.voxelize(cloud, *WAYMO, max_points=MAX_POINTS)
    generator = PointToVoxel(*map(list, WAYMO), 4, len(expected.coords), MAX_POINTS, points.device)

    def ours() -> Any:
        return voxtool.voxelize(points, *WAYMO, max_points=MAX_POINTS)

    def sorted_peer() -> list[np.ndarray]:
        padded, cells, counts = (tensor.cpu().numpy() for tensor in generator(points))
        order = np.lexsort(cells.T[::-1])
        return [cells[order], counts[order], padded[order]]

    cells, counts, padded = sorted_peer()
    assert np.array_equal(cells, expected.coords[:, 1:])
    assert np.array_equal(counts, expected.counts)
    for found in (ours() for _ in range(3)):
        for field in ("coords", "features", "inverse", "counts"):
            assert getattr(found, field).get().tobytes() == getattr(expected, field).tobytes()
    name = "spconv" if np.array_equal(padded, sorted_peer()[2]) else "spconv (differs between runs)"
    return _beside(device, f"voxelize, {len(cloud):,} points", ours, name, lambda: generator(points), target)


def _point_to_voxel(torch: Any, device: Device, target: float) -> Row:
    from spconv.pytorch.utils import PointToVoxel

    points = torch.tensor(np.pad(lidar_points(0), ((0, 0), (0, 1))), dtype=torch.float32)
    settings = *map(list, WAYMO), 4, 150_000, MAX_POINTS
    expected, points = PointToVoxel(*settings)(points), points.to(device.name)
    ours, peer = (kind(*settings, points.device) for kind in (voxtool.torch.PointToVoxel, PointToVoxel))
    assert all(torch.equal(found.cpu(), each) for found, each in zip(ours(points), expected, strict=True))
    work = f"PointToVoxel, {len(points):,} points"
    return _beside(device, work, lambda: ours(points), "spconv", lambda: peer(points), target)


def _bandwidth(torch: Any, device: Device, nbytes: int) -> Iterator[Row]:
    def row(work: str, ours: Callable[[], Any], moved: int, name: str, limit: float) -> Row:
        ms = median_ms(ours, device)
        speeds = {"GB/s": moved / ms / 1e6, "limit": name, "limit GB/s": limit / 1e9}
        return {"work": work, "voxtool ms": ms, **speeds, **against(moved / ms * 1e3 / limit, 0.7)}

    rows = nbytes // 256
    params, indices = torch.randn(rows, 64, device=device.name), torch.randperm(rows, device=device.name)
    assert torch.equal(torch.from_dlpack(voxtool.gather(params, indices)), params[indices])
    work = f"gather, {rows:,} shuffled rows of 64 float32"
    yield row(work, lambda: voxtool.gather(params, indices), 2 * nbytes, "copy", copy_bandwidth(device))

    fill = nbytes / median_ms(params.zero_, device) * 1e3
    for dtype in ("int32", "int64"):
        count = nbytes // np.dtype(dtype).itemsize

        def iota(count: int = count, dtype: str = dtype) -> Any:
            return voxtool.iota(count, dtype=dtype, device=device)

        assert torch.equal(torch.from_dlpack(iota()).long(), torch.arange(count, device=device.name))
        yield row(f"iota, {count:,} {dtype}", iota, nbytes, "fill", fill)


def _one_cell(device: Device, rows: int) -> Row:
    values = np.random.default_rng(0).normal(size=(rows, 4))
    coords, features = device.put(np.zeros((rows, 1), np.int32)), device.put(values)
    assert np.array_equal(voxtool.coalesce(coords, features).features.get()[0], values.cumsum(axis=0)[-1])
    ms = median_ms(lambda: voxtool.coalesce(coords, features, shape=1), device, repeats=3, warmups=0)
    return {"rows": rows, "ms": ms, "ns per row": 1e6 * ms / rows}


def run(args: Namespace) -> Iterator[Table]:
    device, shrink = args.device, 4 if args.quick else 1
    if device.gpu is None:
        raise SystemExit(f"The ops suite needs a GPU, and torch and spconv built for it: {device.reason}.")
    import torch

    torch.manual_seed(0)
    rows = [
        _coalesce(torch, device, 10_000_000 // shrink, 1.5),
        _coalesce(torch, device, 200_000, 1),
        _nonzero(torch, device, 1024 // shrink, "bool", 4),
        _nonzero(torch, device, 1024 // shrink, "float32", 2.3),
        _triu_indices(torch, device, 20_000 // shrink, 2.5),
        _voxelize(torch, device, 1, None),
        _voxelize(torch, device, 16 // shrink, 1),
        _point_to_voxel(torch, device, 1.5),
    ]
    yield Table("Operations beside their peers", rows)
    yield Table("Operations beside the memory's bandwidth", list(_bandwidth(torch, device, 2**30 // shrink)))
    yield Table(
        "Coalesce with every row in one cell", [_one_cell(device, n // shrink) for n in (10**6, 10**7)]
    )
