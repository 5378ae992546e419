"""Seeded random geometries against the brute-force oracle."""

from types import SimpleNamespace

import numpy as np
import pytest

import voxtool
from tests.helpers.oracle import assert_arrays, brute_force_rulebook, in_layout, random_voxels
from tests.helpers.rulebooks import MODES, check, each_mode, sorted_rows
from voxtool.backends.arrays import operands
from voxtool.core.geometry import LAYOUTS, Geometry
from voxtool.ops.rulebook import Level, build, count
from voxtool.ops.rulebook.layouts import pair_lists


def random_options(rng, dims, mode):
    def per_axis(low, high):
        return rng.integers(low, high + 1, dims).tolist()

    options = {"dilation": rng.choice([1, 1, 1, 2, 3], dims).tolist()}
    if mode == "subm":
        return options | {"kernel": [2 * k + 1 for k in per_axis(0, [9, 4, 2, 1][dims - 1])], "subm": True}
    options |= {
        "kernel": per_axis(1, [20, 7, 4, 3][dims - 1]),
        "stride": per_axis(1, 4),
        "padding": per_axis(0, 3),
    }
    return options | ({"transposed": True, "output_padding": per_axis(0, 2)} if mode == "transposed" else {})


def check_counts(backend, coords, shape, options):
    expected = brute_force_rulebook(coords, shape, **options)
    if expected is None:
        return
    frames = int(coords[:, 0].max(initial=0)) + 1
    with operands(backend.put(coords)) as (rows,):
        counts, level = count(Level.of(rows, shape, frames), Geometry.create(len(shape), **options), True)
        found = backend.get(counts), backend.get(level.coords)
    owners = expected.out_indices[:, 0], coords[expected.rulebook[0], 0]
    np.testing.assert_array_equal(found[0], [np.bincount(each, minlength=frames) for each in owners])
    np.testing.assert_array_equal(found[1], expected.out_indices, strict=True)


@pytest.mark.parametrize("seed", range(48))
def test_random_geometries(backend, seed):
    rng = np.random.default_rng(seed)
    dims, layout = 1 + seed % 4, LAYOUTS[seed // 12]
    options = random_options(rng, dims, ("regular", "subm", "transposed")[seed % 3])
    for rows in (1, 60, 700):
        shape = (*rng.integers(1, 9, dims - 1).tolist(), int(rng.integers(1, 400 if dims == 1 else 90)))
        coords = random_voxels(rng, rows, int(rng.integers(1, 4)), shape)
        check(backend, coords, shape, options, layout)
        check(backend, sorted_rows(coords), shape, options, layout)


@pytest.mark.parametrize("seed", range(36))
def test_random_geometries_are_counted(backend, seed):
    """Lines are full, sparse or empty, and taps reach past the 64 cells that the CPU takes together."""
    rng = np.random.default_rng(seed)
    dims = 1 + seed % 4
    options = random_options(rng, dims, ("regular", "subm", "transposed")[seed % 3])
    if seed >= 24:
        options["dilation"][-1] = int(rng.choice([31, 63, 64, 65, 128]))
    for rows in (0, 40, 500):
        width = int(rng.choice([64, 65, 200, 700])) + options["dilation"][-1] * (options["kernel"][-1] - 1)
        shape = (*rng.integers(1, 4, dims - 1).tolist(), width)
        coords = random_voxels(rng, rows, int(rng.integers(1, 4)), shape)
        check_counts(backend, coords if seed % 5 else sorted_rows(coords), shape, options)
    shape = (*[2] * (dims - 1), 130)
    check_counts(backend, np.argwhere(np.ones((1, *shape))).astype(np.int32), shape, options)


@each_mode
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_their_inverses(backend, options, layout):
    shape = (5, 7, 61)
    coords = random_voxels(np.random.default_rng(1), 650, 2, shape)
    book, expected = check(backend, coords, shape, options, layout)
    swapped = {"coords": expected.out_indices, "out_indices": coords, "rulebook": expected.rulebook[::-1]}
    swapped = SimpleNamespace(**vars(expected) | swapped)

    inverse = book.inverse()
    assert_arrays(backend.get(inverse), in_layout(swapped, layout))
    assert (inverse.mode, inverse.spatial_shape, inverse.out_shape) == ("inverse", book.out_shape, shape)
    assert_arrays(backend.get(inverse.inverse()), in_layout(expected, layout))
    assert inverse.inverse().mode == book.mode
    for each, answer in ((book, expected), (inverse, swapped)):
        rows, offsets = map(backend.get, pair_lists(each))
        np.testing.assert_array_equal(rows, answer.rulebook, strict=True)
        np.testing.assert_array_equal(offsets, answer.offsets, strict=True)


@each_mode
@pytest.mark.parametrize(
    "shape", [(2048, 2048, 2048), (40, 50_000, 50_000), (2, 2**29, 2**29 - 1), (2**28, 2**29, 3)], ids=str
)
def test_huge_grids(backend, options, shape):
    rng = np.random.default_rng(2)
    corners = [
        (0, 0, 0),
        np.maximum(np.array(shape) - 5, 0),
        *(rng.integers(0, np.maximum(np.array(shape) - 5, 1), (4, 3))),
    ]
    patches = [np.add(random_voxels(rng, 30, 2, np.minimum(shape, 5)), (0, *corner)) for corner in corners]
    coords = np.unique(np.concatenate(patches), axis=0).astype(np.int32)
    check(backend, coords, shape, options)
    check(backend, rng.permutation(coords), shape, options)
    check_counts(backend, coords, shape, options)


BIG = 2**31 - 1


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (BIG, {"kernel": 3, "subm": True}),
        (BIG, {"kernel": 5, "subm": True, "dilation": BIG - 1}),
        (BIG, {"kernel": 3, "stride": 2, "padding": 1}),
        (BIG, {"kernel": 3, "stride": 2**30, "padding": BIG, "dilation": 2**30}),
        (BIG, {"kernel": 3, "stride": 3, "padding": 2**28 - 1, "dilation": 2**26}),
        (4, {"kernel": 2, "stride": 2**30, "padding": 2**30, "dilation": 5, "transposed": True}),
        (4100, {"kernel": 4096}),
        (40, {"kernel": 17, "subm": True}),
        (40, {"kernel": 17, "padding": 8}),
    ],
    ids=str,
)
def test_extreme_geometries(backend, size, options):
    cells = sorted({0, 1, 2, 3, size // 2, size // 2 + 1, size - 3, size - 2, size - 1}, reverse=True)
    coords = np.array([(0, cell) for cell in cells], np.int32)
    check(backend, coords, (size,), options, "table")
    check_counts(backend, coords, (size,), options)


def test_a_grid_of_nearly_two_to_the_63_cells(backend):
    shape = (BIG, BIG, 2)
    coords = np.array([(0, *np.subtract(shape, back)) for back in np.ndindex(2, 2, 2)], np.int32) - (
        0,
        1,
        1,
        1,
    )
    check(backend, coords.astype(np.int32), shape, MODES["submanifold"])
    check_counts(backend, coords.astype(np.int32), shape, MODES["submanifold"])


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "u4", "i8", "u8"])
def test_every_integer_type(backend, dtype):
    coords = random_voxels(np.random.default_rng(3), 50, 2, (4, 4, 127)).astype(dtype)
    for mode in ("submanifold", "strided"):
        check(backend, coords, (4, 4, 300), MODES[mode], "paddle")


def test_views_are_read_through_their_strides(backend):
    coords = random_voxels(np.random.default_rng(4), 50, 2, (4, 4, 4))
    expected = in_layout(brute_force_rulebook(coords, (4, 4, 4), **MODES["submanifold"]), "pairs")
    unaligned = backend.put(np.append(np.int32(9), coords))[1:].reshape(-1, 4)
    for view in (backend.put(coords.T).T, backend.put(coords[::-1])[::-1], unaligned):
        assert_arrays(backend.get(voxtool.rulebook(view, 4, **MODES["submanifold"])), expected)


@pytest.mark.parametrize("mode", ["submanifold", "strided", "transposed"])
@pytest.mark.parametrize("lines", [2**11, 2**16, 2**21])
def test_runs_that_cross_from_one_index_node_to_the_next(backend, mode, lines):
    """A leaf has 28 or 32 cells, and each level above it 32 times as many."""
    edges = [cells * 32**level * scale for cells in (28, 32) for level in range(3) for scale in (0.5, 1, 2)]
    for step in range(-3, 3):
        coords = np.unique([(0, 0, 0, int(edge) + step) for edge in edges], axis=0).astype(np.int32)
        check(backend, coords, (2, lines, 2**17), MODES[mode])
        check(backend, coords[::-1].copy(), (2, lines, 2**17), MODES[mode])


@pytest.mark.parametrize("shape", [(9, 12, 120), (9, 2**20, 2**20)], ids=str)
def test_layers_share_a_level_and_count_without_writing(backend, shape):
    coords = random_voxels(np.random.default_rng(6), 600, 3, (9, 12, 120))
    coords = coords[coords[:, 0] != 1]
    chain = ["submanifold-5", "submanifold", "strided", "submanifold", "pooling", "submanifold"]
    with operands(backend.put(coords)) as (rows,):
        built, counted = Level.of(rows, shape, 4), Level.of(rows, shape, 4)
        for mode in chain:
            expected = brute_force_rulebook(coords, shape, **MODES[mode])
            geometry = Geometry.create(3, **MODES[mode])
            book, built = build(built, geometry, keep_index=True)
            counts, counted = count(counted, geometry, keep_index=True)
            assert_arrays(backend.get(book), in_layout(expected, "pairs"))
            frames = (expected.out_indices[:, 0], coords[expected.rulebook[0], 0])
            per_frame = [np.bincount(each, minlength=4) for each in frames]
            np.testing.assert_array_equal(backend.get(counts), per_frame, strict=True)
            coords, shape = expected.out_indices, expected.out_shape
