"""Voxels in the order of their first points, against a loop over the points."""

import numpy as np
import pytest

from voxtool.ops.voxelize.first_seen import first_seen_voxels
from voxtool.ops.voxelize.lattice import Lattice


def lattice(dims, extent, precision="float32"):
    columns = tuple(reversed(range(dims)))
    return Lattice(precision, columns, (-1.0,) * dims, (0.5,) * dims, (0.0,) * dims, (extent,) * dims)


def point_by_point(points, dims, extent, max_voxels, max_points):
    members, point_voxels = {}, np.full(len(points), -1)
    for row, cell in enumerate(map(tuple, np.floor((points[:, :dims][:, ::-1] + 1) / 0.5).tolist())):
        if all(0 <= each < extent for each in cell) and (cell in members or len(members) < max_voxels):
            point_voxels[row], rows = members.setdefault(cell, (len(members), []))
            rows.append(row)
    padded = np.zeros((len(members), max_points, points.shape[1]), np.float32)
    for voxel, rows in members.values():
        padded[voxel, : len(rows)] = points[rows[:max_points]]
    counts = np.array([min(len(rows), max_points) for _, rows in members.values()], np.int32)
    return padded, np.array(list(members), np.int32).reshape(-1, dims), counts, point_voxels


def assert_equal(backend, found, expected):
    for ours, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(backend.get(ours), wanted, strict=True)


@pytest.mark.parametrize("dims", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("rows", "max_voxels", "max_points"), [(0, 5, 2), (1, 5, 2), (2500, 3, 300), (2500, 2**40, 3)]
)
def test_every_result(backend, dims, rows, max_voxels, max_points):
    points = np.random.default_rng(dims).normal(0.3, 0.9, (rows, 5)).round(1).astype(np.float32)
    for column, value in enumerate([np.nan, np.inf, -np.inf, np.nan, np.nan]):
        points[column + 1 :: 41, column] = value
    found = first_seen_voxels(backend.put(points), lattice(dims, 6), max_voxels, max_points)
    assert_equal(backend, found, point_by_point(points, dims, 6, max_voxels, max_points))


def test_no_point_in_range(backend):
    points = np.full((9, 3), 50, np.float32)
    found = first_seen_voxels(backend.put(points), lattice(3, 6), 4, 2)
    assert_equal(backend, found, point_by_point(points, 3, 6, 4, 2))


def test_wider_positions_decide_the_cells_of_strided_points(backend):
    positions = np.array([[0.5 - 1e-12, 0, 7], [0.5, 0, 8], [0.2, 0, 9]])
    points = backend.put(np.repeat(positions.astype(np.float32), 2, axis=1))[:, ::2]
    found = first_seen_voxels(points, lattice(2, 6, "float64"), 4, 2, backend.put(positions))
    assert_equal(backend, found, point_by_point(positions, 2, 6, 4, 2))
