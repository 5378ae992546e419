"""Work of the sizes that users have, each with the speed that it should reach."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.sweep import functions, layers
from benchmarks.sweep.cases import KITTI, Case, lidar, points, shell
from tests.helpers import scenes
from tests.helpers.scenes import Scene
from voxtool.backends.device import Device


def _bird_view() -> Scene:
    """Four frames, on the grid that CenterPoint's backbone ends with."""
    cells = np.unique(lidar(4)[0] // np.int32([1, 21, 8, 8]), axis=0)
    return np.random.default_rng(0).permutation(cells), 4, (2, 188, 188)


def cases(device: Device, scan: Path | None) -> Iterator[Case]:
    """`scan` is a KITTI `.bin` file, in place of a generated scan."""
    cloud = (lambda: np.fromfile(scan, np.float32).reshape(-1, 4)) if scan else partial(points, 115_000)
    voxelizer = partial(layers.point_to_voxel, cloud, KITTI, 40_000)
    yield Case("PointToVoxel", "a scan", voxelizer, 0.7 if device.gpu is None else 1.5)
    if device.gpu is None:
        return
    for size, scene, copies, channels, target in (
        ("197k x 4", partial(lidar, 1), 3, 4, 2),
        ("1.1M x 1", partial(lidar, 8), 2, 1, 2.5),
        ("1.1M x 64", partial(lidar, 8), 2, 64, 2),
        ("11M x 4", partial(shell, 1024), 4, 4, 3),
    ):
        yield Case("coalesce", size, partial(functions.coalesce, scene, copies, channels, "float32"), target)
    volumes = (
        (64, "bool", 0.05, 1),
        (256, "float32", 0.01, 1.5),
        (512, "float16", 0.3, 1.8),
        (900, "uint8", 0.002, 4),
    )
    for side, dtype, share, target in volumes:
        size = f"{side}³ {dtype}, {100 * share:g}% set"
        yield Case("nonzero", size, partial(functions.nonzero, side, dtype, share), target)
    for side, target in ((300, 0.7), (9000, 2)):
        yield Case("triu_indices", f"{side:,} square", partial(functions.triu_indices, side), target)
    for count, target in ((166_000, 2), (1_700_000, 3)):
        yield Case("voxelize", f"{count:,} points", partial(functions.voxelize, count), target)
    for order, scene in (("sorted", partial(scenes.lidar, 1)), ("shuffled", partial(lidar, 1))):
        work = partial(functions.rulebook, scene, {"kernel": 3, "subm": True})
        yield Case("rulebook, submanifold", f"lidar-1, {order}", work, 2.5)

    frames, size = partial(lidar, 4), "lidar-4 x 64"
    yield Case("sparse_add", size, partial(layers.sparse_add, frames, 64), 2)
    work = partial(layers.layer, lambda sp: sp.SparseMaxPool3d(3, 2, 1), frames, 64, "float16", True)
    yield Case("max pool 3, stride 2, with gradients", size, work, 2.5)
    work = partial(layers.layer, lambda sp: sp.SparseAvgPool3d(2, 2), frames, 64, "float16", True)
    yield Case("average pool 2, with gradients", size, work, 2.5)
    work = partial(layers.layer, lambda sp: sp.SparseGlobalMaxPool(), frames, 64, "float16", False)
    yield Case("global max pool", size, work, 2)
    work = partial(layers.layer, lambda sp: sp.ToDense(), _bird_view, 128, "float32", True)
    yield Case("dense(), with gradients", "4 x 128 x 2 x 188 x 188", work, 1.5)
    work = partial(
        layers.layer, lambda sp: sp.SubMConv3d(96, 96, 1), partial(shell, 256), 96, "float16", True
    )
    yield Case("a 1x1 layer, with gradients", "shell-256 x 96", work, 0.9)
