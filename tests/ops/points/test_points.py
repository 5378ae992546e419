"""Interpolation, and moving features between points and voxels, against dictionaries and loops."""

from itertools import product
from math import floor, prod

import numpy as np
import pytest

import voxtool
from tests.helpers.oracle import random_voxels
from tests.helpers.reference import dtype_named

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def close(backend, found, expected, dtype="float32"):
    found = backend.get(found)
    assert (found.dtype.name, found.shape) == (dtype, expected.shape)
    bound = TOLERANCES[dtype] * abs(expected).max(initial=1)
    np.testing.assert_allclose(found.astype(float), expected, rtol=0, atol=bound)


def interpolating_matrix(coords, positions):
    row_of = {tuple(cell): row for row, cell in enumerate(coords.tolist())}
    matrix = np.zeros((len(positions), len(coords)))
    for point, (frame, *place) in enumerate(positions.tolist()):
        for cell in product(*((floor(x), floor(x) + 1) for x in place)):
            if (row := row_of.get((frame, *cell))) is not None:
                matrix[point, row] = prod(1 - abs(x - c) for x, c in zip(place, cell, strict=True))
    return matrix


@pytest.mark.parametrize(
    ("shape", "dtype", "channels"),
    [
        ((90,), "float64", 3),
        ((7, 60), "float32", 8),
        ((4, 5, 31), "float16", 8),
        ((3, 3, 4, 5), "bfloat16", 3),
    ],
    ids=str,
)
def test_interpolation_and_its_gradient(backend, shape, dtype, channels):
    rng, kind = np.random.default_rng(len(shape)), dtype_named(dtype)
    for rows, points in ((400, 300), (0, 5), (5, 0)):
        coords = random_voxels(rng, rows, 2, shape)
        places = rng.uniform(-2, np.add(shape, 1), (points, len(shape)))
        places[:20], places[20:22] = places[:20].round(), 1e30
        positions = np.column_stack([rng.integers(0, 3, points), places]).astype(
            "f8" if dtype == "float64" else "f4"
        )
        x, dy = (rng.normal(size=(count, channels)).astype(kind) for count in (len(coords), points))
        matrix, given = interpolating_matrix(coords, positions), (backend.put(coords), backend.put(positions))
        close(backend, voxtool.interpolate(*given, backend.put(x)), matrix @ x.astype(float), dtype)
        close(
            backend, voxtool.interpolate_gradient(*given, backend.put(dy)), matrix.T @ dy.astype(float), dtype
        )
        found = voxtool.corners(*given, shape=shape, batch_size=2)
        close(backend, voxtool.to_points(backend.put(x), *found), matrix @ x.astype(float), dtype)
        np.testing.assert_allclose(backend.get(found.weights).sum(axis=0), 1, rtol=1e-6)


def test_a_missing_corner_counts_as_zero_and_the_rest_are_not_scaled_up(backend):
    coords, positions = backend.put([[0, 0, 1], [0, 0, 0]]), backend.put([[0, 0.25, 0.5]])
    found = voxtool.corners(coords, positions)
    assert backend.get(found.rows).T.tolist() == [[1, 0, -1, -1]]
    assert backend.get(found.weights).T.tolist() == [[0.375, 0.375, 0.125, 0.125]]
    assert backend.get(voxtool.interpolate(coords, positions, backend.put([[8], [16]]))).tolist() == [[9]]


@pytest.mark.parametrize("position", [(0, np.nan), (0, np.inf), (0.5, 1), (-1, 1)], ids=str)
def test_bad_positions_are_refused(backend, position):
    with pytest.raises(voxtool.DataError, match=r"1 positions are not finite.* row 1"):
        voxtool.interpolate(backend.put([[0, 1]]), backend.put([(0, 1.0), position]), backend.put([[1.0]]))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize(("count", "channels", "dtype"), [(40, 8, "float32"), (3_000, 3, "float64")])
def test_to_voxels_and_its_gradient(backend, reduce, count, channels, dtype):
    """Voxel 3 is crowded, some have no point, and some points have no voxel."""
    rng = np.random.default_rng(count)
    rows = rng.permutation([*rng.integers(-1, count - 5, 300), *[-1] * 9, *[3] * 700])
    x, dy = (
        rng.integers(-9, 0, (len(rows), channels)).astype(dtype),
        rng.normal(size=(count, channels)).astype(dtype),
    )
    expected, dx = np.zeros((count, channels)), np.zeros(x.shape)
    for voxel in set(rows.tolist()) - {-1}:
        own = x[rows == voxel].astype(float)
        expected[voxel] = getattr(np, reduce)(own, axis=0)
        takes_part = own == expected[voxel] if reduce == "max" else np.ones_like(own)
        dx[rows == voxel] = dy[voxel] * takes_part / (1 if reduce == "sum" else takes_part.sum(axis=0))
    given = backend.put(x), backend.put(rows)
    close(backend, voxtool.to_voxels(*given, count, reduce=reduce), expected, dtype)
    close(backend, voxtool.to_voxels_gradient(*given, backend.put(dy), reduce=reduce), dx, dtype)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_several_weighted_links(backend, reduce):
    rng = np.random.default_rng(1)
    rows, weights, x = (
        rng.integers(-1, 30, (5, 20)),
        rng.normal(size=(5, 20)),
        np.float32(rng.normal(size=(20, 8))),
    )
    terms = [(weights[..., None] * x)[rows == voxel] for voxel in range(33)]
    expected = np.array([getattr(np, reduce)(each, axis=0) if len(each) else np.zeros(8) for each in terms])
    close(backend, voxtool.to_voxels(backend.put(x), backend.put(rows), 33, weights, reduce=reduce), expected)


def test_points_go_to_their_voxels_and_back(backend):
    points = np.random.default_rng(2).uniform(0, 1.2, (300, 4)).astype(np.float32)
    voxels = voxtool.voxelize(backend.put(points), 0.25, range=(0, 0, 0, 1, 1, 1))
    means = voxtool.to_voxels(backend.put(points), voxels.inverse, len(voxels.coords), reduce="mean")
    close(backend, means, backend.get(voxels.features))
    back = backend.get(voxtool.to_points(voxels.features, voxels.inverse))
    np.testing.assert_array_equal(back, backend.get(voxels.to_points(voxels.features)), strict=True)


def test_a_nan_reaches_only_the_points_that_are_linked_to_it(backend):
    x, rows = backend.put([[1.0], [np.nan]]), backend.put([[0, -1, 1], [-1, -1, 0]])
    np.testing.assert_array_equal(
        backend.get(voxtool.to_points(x, rows, np.ones((2, 3))))[:, 0], [1, 0, np.nan]
    )


@pytest.mark.real_gpu
def test_few_points_among_very_many_voxels(backend):
    rows, count = [20_000_000, 7, 20_000_000], 20_000_001
    found = backend.get(voxtool.to_voxels(backend.put([[1], [2], [4]], "f4"), backend.put(rows), count))[:, 0]
    assert {int(row): found[row] for row in np.flatnonzero(found)} == {7: 2, 20_000_000: 5}


@pytest.mark.parametrize("row", [-2, 3, 2**40])
def test_a_row_out_of_range_is_refused(backend, row):
    x, rows = backend.put(np.ones((3, 8), np.float32)), backend.put([0, row, -1])
    calls = [
        lambda: voxtool.to_points(x, rows),
        lambda: voxtool.to_voxels(x, rows, 3),
        lambda: voxtool.to_voxels_gradient(x, rows, x, reduce="max"),
    ]
    for call in calls:
        with pytest.raises(voxtool.DataError, match=f"out of range for 3 voxels; the first is {row}"):
            call()


X = np.ones((3, 2))
SLIPS = {
    "float rows": (lambda: voxtool.to_points(X, X[:, 0]), "integers"),
    "weights": (lambda: voxtool.to_points(X, [0, 1], [1.0]), r"weights must have the shape \[2\]"),
    "values": (lambda: voxtool.to_voxels(X, [0, 1], 2), r"values must have the shape \[2, any\]"),
    "count": (lambda: voxtool.to_voxels(X, [0, 1, 1], -1), "at least 0"),
    "columns": (lambda: voxtool.interpolate([[0, 1, 1]], X, X[:1]), "the voxels have 3 columns"),
    "repeats": (lambda: voxtool.corners([[0, 1], [0, 1]], X), "duplicate"),
    "several links": (lambda: voxtool.to_voxels_gradient(X, [[0, 0, 0]], X), "one row"),
}


@pytest.mark.parametrize("name", SLIPS)
def test_slips_are_refused(name):
    with pytest.raises(voxtool.VoxtoolError, match=SLIPS[name][1]):
        SLIPS[name][0]()


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_many_points_give_the_same_bits_on_every_run():
    from tests.helpers.backend import Backend

    rng, backend = np.random.default_rng(3), Backend("cuda")
    coords = random_voxels(rng, 30_000, 1, (40, 40, 40))
    positions = np.float32(np.column_stack([np.zeros(200_000), rng.normal(20, 3, (200_000, 3))]))
    dy = np.float32(rng.normal(size=(200_000, 16)))
    runs = [voxtool.interpolate_gradient(*map(backend.put, (coords, positions, dy))) for _ in range(4)]
    close(backend, runs[0], voxtool.interpolate_gradient(coords, positions, dy.astype(float)))
    assert len({backend.get(run).tobytes() for run in runs}) == 1
