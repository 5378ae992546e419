"""Scenes unlike the scans that the kernels were tuned on. Each gives (coords, batch_size, spatial_shape)."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

import voxtool
from tests.helpers.scenes import lidar_points
from voxtool.backends.cpu.keys import flatten, rank_keys, unflatten

Scene = tuple[np.ndarray, int, tuple[int, ...]]


def _distinct(rows: np.ndarray, *extents: int) -> Scene:
    return unflatten(rank_keys(flatten(rows, extents))[0], extents), extents[0], extents[1:]


def _random(count: int, *extents: int) -> Scene:
    return _distinct(np.random.default_rng(0).integers(0, extents, (count, len(extents))), *extents)


def _thin(per_metre: int) -> Scene:
    """One scan's 1e5 points, in a grid of 2e11 cells at 1 cm or 2e14 at 1 mm."""
    cells = np.floor((lidar_points(0)[:, ::-1] + (1, 76, 76)) * per_metre).astype(np.int64)
    return _distinct(np.pad(cells, ((0, 0), (1, 0))), 1, 10 * per_metre, 152 * per_metre, 152 * per_metre)


def kitti(path: Path) -> Scene:
    """A KITTI `.bin` frame on SECOND's grid."""
    points = np.fromfile(path, np.float32).reshape(-1, 4)
    voxels = voxtool.voxelize(points, voxel_size=(0.05, 0.05, 0.1), range=(0, -40, -3, 70.4, 40, 1))
    return voxels.coords, 1, (41, 1600, 1408)


UNTUNED: dict[str, Callable[[], Scene]] = {
    "uniform": lambda: _random(1_000_000, 1, 512, 512, 512),
    "solid": lambda: _distinct(np.argwhere(np.ones((1, 100, 100, 100))), 1, 128, 128, 128),
    "2-D": lambda: _random(300_000, 4, 1024, 1024),
    "thin-cm": lambda: _thin(100),
    "thin-mm": lambda: _thin(1000),
}
