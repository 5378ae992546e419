from collections import Counter

import numpy as np
import pytest

import voxtool
from tests.helpers.reference import assert_groups, assert_same_bits, dtype_named, reduce_groups
from voxtool.backends.reductions import REDUCTIONS

UNIT = (0, 0, 0, 1, 1, 1)


def run(backend, points, *arguments, batch=None, **options):
    batch = None if batch is None else backend.put(batch)
    return backend.get(voxtool.voxelize(backend.put(points), *arguments, batch=batch, **options))


def along_x(values, dtype="float32"):
    return np.array([[value, 0, 0] for value in values], dtype)


def by_definition(points, batch, size, low, grid, real, axes, max_points, max_voxels):
    """Each voxel's points, and why the others were dropped."""
    xyz = points[:, :3].astype(real)
    finite = np.isfinite(xyz).all(axis=1)
    cells = np.floor((xyz - np.array(low or 0, real)) / np.array(size, real))
    if low is None:
        cells -= cells[finite].min(axis=0)
    groups, voxels, drops = {}, Counter(), Counter()
    for row, (frame, cell) in enumerate(zip(batch.tolist(), cells.tolist(), strict=True)):
        if not finite[row]:
            drops["not_finite"] += 1
        elif low and not all(0 <= value < extent for value, extent in zip(cell, grid, strict=True)):
            drops["out_of_range"] += 1
        else:
            key = (frame, *map(int, cell if axes == "xyz" else cell[::-1]))
            if key not in groups and voxels[frame] != max_voxels:
                groups[key] = []
                voxels[frame] += 1
            if key in groups and len(groups[key]) != max_points:
                groups[key].append(row)
            else:
                drops["over_cap"] += 1
    return groups, drops


@pytest.mark.parametrize("seed", range(42))
def test_against_the_definition(backend, seed):
    rng = np.random.default_rng(seed)
    dtype = dtype_named(
        ["float32", "float64", "float16", "int16", "float32", "bfloat16", "float32"][seed % 7]
    )
    points = np.round(rng.normal(0, 3, (900, rng.integers(3, 6))), 1)  # Many lie on the faces of voxels.
    points[rng.random(900) < 0.35, :3] = 1
    if dtype.kind != "i":
        points[rng.integers(0, 900, 9), rng.integers(0, 3, 9)] = [np.nan, np.inf, -np.inf] * 3
    points = points.astype(dtype)
    size, low, grid = (0.7, 1.1, 2.3), (-3.5, -4.4, -2.3) if seed % 2 else None, (10, 8, 3)
    options = {
        "reduce": REDUCTIONS[seed % len(REDUCTIONS)],
        "axes": str(rng.choice(["zyx", "xyz"])),
        "max_points": rng.choice([None, None, 1, 3, 280]),
        "max_voxels": rng.choice([None, None, 1, 40, 110]),
        "precision": rng.choice([None, None, "float32", "float64"]),
    }
    batch = [np.zeros(900, int), np.arange(900) // 300, rng.integers(0, 3, 900) * 2][seed % 3]
    given = points.reshape(3, 300, -1) if seed % 3 == 1 else points
    result = run(
        backend, given, size, low and (*low, 3.5, 4.4, 4.6), batch=batch if seed % 3 == 2 else None, **options
    )

    real = options["precision"] or ("float64" if dtype in ("float64", "int16") else "float32")
    caps = options["max_points"], options["max_voxels"]
    groups, drops = by_definition(points, batch, size, low, grid, real, options["axes"], *caps)
    assert_groups(result, groups, 900, 4)
    assert_same_bits(
        result.features, reduce_groups(points, [groups[key] for key in sorted(groups)], options["reduce"])
    )
    for reason in ("not_finite", "out_of_range", "over_cap"):
        assert getattr(result, reason) == drops[reason]
    assert (result.batch_size, result.voxel_size, result.axes) == (batch.max() + 1, size, options["axes"])
    if low:
        assert (result.origin, result.spatial_shape) == (low, grid if result.axes == "xyz" else grid[::-1])


def test_division_is_in_the_precision_of_the_points(backend):
    assert run(backend, along_x([0.7]), 0.1, UNIT).coords.tolist() == [[0, 0, 0, 7]]
    assert run(backend, along_x([0.7]), 0.1, UNIT, precision="float64").coords.tolist() == [[0, 0, 0, 6]]
    far = run(backend, along_x([6259242.8, 6259243.2], "float64"), 0.125, (6259242, 0, 0, 6259250, 1, 1))
    assert far.coords[:, 3].tolist() == [6, 9]
    assert run(backend, along_x([-1e-40]), 0.5, UNIT).out_of_range == 1


@pytest.mark.parametrize(
    ("high", "size", "cells"),
    [(0.3, 0.1, 3), (0.25, 0.1, 3), (0.35, 0.1, 4), (0.34, 0.1, 3), (70.4, 0.05, 1408)],
)
@pytest.mark.parametrize("number", [float, np.float32])
def test_the_grid_comes_from_the_decimal_values(high, size, cells, number):
    result = voxtool.voxelize(along_x([0]), number(size), np.array([0, 0, 0, high, high, high], number))
    assert result.spatial_shape == (cells,) * 3


def test_drops_are_counted(backend):
    result = run(backend, along_x([1, 0.99]), 0.25, UNIT)
    assert (result.inverse.tolist(), result.out_of_range) == ([-1, 0], 1)
    result = run(backend, along_x([np.nan, np.inf, 0.5]), 0.25)
    assert (result.inverse.tolist(), len(result.coords), result.not_finite) == ([-1, -1, 0], 1, 2)


@pytest.mark.parametrize(
    ("values", "range"), [([5, -5, 3e38], UNIT), ([np.nan], None), ([], None), ([], UNIT)]
)
def test_no_voxels(backend, values, range):
    result = run(backend, along_x(values).reshape(-1, 3), 0.25, range, max_voxels=1)
    assert (result.coords.shape, result.features.shape, result.counts.shape) == ((0, 4), (0, 3), (0,))
    assert result.inverse.tolist() == [-1] * len(values)
    assert result.spatial_shape == ((4, 4, 4) if range else (0, 0, 0))


def test_caps_keep_the_first_seen(backend):
    points = np.array([[0.9, 0, 0, 10], [0, 0, 0, 7], [0.9, 0, 0, 20], [0.9, 0, 0, 30]], np.float32)
    result = run(backend, points, 0.5, max_points=2, max_voxels=1)
    assert (result.features[:, 3].tolist(), result.counts.tolist()) == ([15], [2])
    assert (result.inverse.tolist(), result.over_cap) == ([0, -1, 0, -1], 2)


def test_without_a_range_the_grid_fits_the_points(backend):
    result = run(backend, np.array([[[-1.2, 7, 0.1]], [[1e8, 3.1, -0.1]]]), (0.5, 1, 2))
    assert result.coords.tolist() == [[0, 1, 4, 0], [1, 0, 0, 200_000_003]]
    assert (result.origin, result.spatial_shape) == ((-1.5, 3, -2), (2, 5, 200_000_004))


@pytest.mark.parametrize("max_points", [None, 1])
def test_a_larger_grid_and_no_features(backend, max_points):
    points = backend.put(np.random.default_rng(0).random((99, 5), np.float32))[::2, 1:]
    full = backend.get(voxtool.voxelize(points, 0.25, UNIT, max_points=max_points))
    bare = voxtool.voxelize(
        points, 0.25, UNIT, max_points=max_points, shape=(5, 4, 4), batch_size=2, features=False
    )
    bare = backend.get(bare)
    assert (bare.features, bare.spatial_shape, bare.batch_size) == (None, (5, 4, 4), 2)
    for name in ("coords", "inverse", "counts"):
        assert_same_bits(getattr(bare, name), getattr(full, name))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *(({"voxel_size": size}, voxtool.OptionError, "above zero") for size in (0, -1, (1, 0, 1))),
        *(({"voxel_size": size}, voxtool.OptionError, "finite") for size in (np.nan, np.inf)),
        *(({"voxel_size": size}, voxtool.OptionError, "beyond float32") for size in (1e-60, 1e60)),
        ({"voxel_size": (1, 1)}, voxtool.OptionError, "1 or 3 values"),
        ({"voxel_size": None}, voxtool.OptionError, "takes numbers"),
        ({"voxel_size": 1e-12}, voxtool.LimitError, "limit"),
        ({"voxel_size": 1e-40}, voxtool.LimitError, "too far"),
        ({"voxel_size": 1e-7, "range": UNIT}, voxtool.LimitError, r"2\*\*63"),
        ({"range": (0, 0, 1, 1, 1, 0)}, voxtool.OptionError, "on z holds no voxel"),
        ({"range": (0, 1)}, voxtool.OptionError, "6 values"),
        ({"max_points": 0}, voxtool.OptionError, "at least 1"),
        ({"max_voxels": 1.5}, voxtool.OptionError, "whole number"),
        ({"axes": "yxz"}, voxtool.OptionError, "zyx, xyz"),
        ({"precision": "half"}, voxtool.OptionError, "precision"),
        ({"shape": 1}, voxtool.DataError, "need a grid of 1 x 1 x 2"),
        ({"batch": [0]}, voxtool.DataError, "one frame number for each"),
        ({"batch": [0, -1]}, voxtool.DataError, "point 1, with -1"),
        ({"batch": [2**32, 0], "batch_size": 2}, voxtool.DataError, "point 0, with 4294967296"),
        (
            {"points": np.full((2, 3), 30_000, "i2"), "reduce": "sum"},
            voxtool.DataError,
            "int16.\nUse the mean",
        ),
        ({"points": np.zeros((4, 2))}, voxtool.DataError, "x, y and z"),
        ({"points": np.zeros((4, 3), complex)}, voxtool.DataError, "real numbers"),
    ],
)
def test_bad_input(backend, options, error, message):
    with pytest.raises(error, match=message):
        run(backend, **{"points": along_x([0, 1]), "voxel_size": 1, **options})
