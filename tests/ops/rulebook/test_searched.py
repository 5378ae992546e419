"""Parents, even and cross-shaped kernels, and given outputs, against the brute-force oracle."""

import numpy as np
import pytest

import voxtool
from tests.helpers.oracle import assert_arrays, brute_force_rulebook, in_layout, random_voxels
from tests.helpers.rulebooks import SEARCHED, check, sorted_rows
from voxtool.backends.arrays import operands
from voxtool.core.geometry import LAYOUTS, Geometry
from voxtool.ops.rulebook import Level, build, count

each_searched = pytest.mark.parametrize("options", SEARCHED.values(), ids=SEARCHED)
UP = {"kernel": 3, "stride": 2, "padding": 1, "transposed": True}


def random_options(rng, dims, mode, cross):
    def per_axis(low, high):
        return rng.integers(low, high + 1, dims).tolist()

    kernel = [2 * k + 1 for k in per_axis(0, 2)] if cross else per_axis(1, [9, 6, 4, 3][dims - 1])
    options = {"kernel": kernel, "dilation": rng.choice([1, 1, 1, 2, 3], dims).tolist(), "cross": cross}
    if mode != "subm":
        options["stride"] = per_axis(1, 4)
    if mode in ("regular", "transposed"):
        options["padding"] = per_axis(0, 3)
    return options | ({} if mode == "regular" else {mode: True})


def check_onto(backend, coords, shape, cells, options, layout="pairs"):
    expected = brute_force_rulebook(coords, shape, onto=cells, **options)
    book = voxtool.rulebook(backend.put(coords), shape, onto=backend.put(cells), layout=layout, **options)
    assert_arrays(backend.get(book), in_layout(expected, layout, coords.dtype == np.int64))
    assert (book.out_shape, book.num_pairs, book.onto) == (expected.out_shape, expected.offsets[-1], True)
    return book


@pytest.mark.parametrize("seed", range(32))
def test_random_geometries(backend, seed):
    rng = np.random.default_rng(seed)
    dims, layout = 1 + seed % 4, LAYOUTS[(seed + seed // 4) % 4]
    mode = ("parents", "subm", "regular", "transposed")[seed // 4 % 4]
    options = random_options(rng, dims, mode, seed >= 16)
    for rows in (0, 1, 400):
        shape = (*rng.integers(3, 9, dims - 1).tolist(), int(rng.integers(20, 400 if dims == 1 else 90)))
        coords = random_voxels(rng, rows, 3, shape)
        if seed >= 16 or mode in ("parents", "subm"):
            check(backend, coords, shape, options, layout)
            check(backend, sorted_rows(coords), shape, options, layout)
        cells = random_voxels(rng, 600, 2, np.add(shape, 2))
        check_onto(backend, coords, shape, cells, options, layout)
        check_onto(backend, sorted_rows(coords), shape, sorted_rows(cells), options, layout)
        check_onto(backend, coords, shape, cells[:0], options, layout)


@each_searched
def test_huge_grids_and_their_far_corners(backend, options):
    rng, shape = np.random.default_rng(2), (40, 2**20, 2**29 - 1)
    corners = [(0, 0, 0), np.subtract(shape, 6), *rng.integers(0, np.subtract(shape, 6), (3, 3))]
    patches = [np.add(random_voxels(rng, 90, 2, (6, 6, 6)), (0, *corner)) for corner in corners]
    coords = np.unique(np.concatenate(patches), axis=0)
    check(backend, coords, shape, options, "paddle")
    check(backend, rng.permutation(coords).astype(np.int32), shape, options, "table")


def test_cells_that_would_wrap_in_32_bits_meet_nothing(backend):
    coords, cells = np.array([[0, 0], [0, 1], [0, 2**31 - 2]], np.int32), np.array([[0, 0], [0, 2**30]])
    book = check_onto(backend, coords, (2**31 - 1,), cells, {"kernel": 2, "stride": 4})
    assert book.num_pairs == 2


@each_searched
def test_counts_and_a_submanifold_that_follows(backend, options):
    shape = (6, 7, 70)
    coords = random_voxels(np.random.default_rng(3), 700, 4, shape)
    coords = coords[coords[:, 0] != 1]
    expected = brute_force_rulebook(coords, shape, **options)
    with operands(backend.put(coords)) as (rows,):
        counts, level = count(Level.of(rows, shape, 4), Geometry.create(3, **options), True)
        following = backend.get(build(level, Geometry.create(3, 3, subm=True))[0])
    owners = expected.out_indices[:, 0], coords[expected.rulebook[0], 0]
    np.testing.assert_array_equal(backend.get(counts), [np.bincount(each, minlength=4) for each in owners])
    after = brute_force_rulebook(expected.out_indices, expected.out_shape, kernel=3, subm=True)
    assert_arrays(following, in_layout(after, "pairs"))


def test_a_parent_layer_keeps_rows_that_no_tap_meets(backend):
    coords = backend.put([[0, 0, 0], [0, 3, 5], [0, 2, 4], [0, 7, 7]], np.int32)
    book = backend.get(voxtool.rulebook(coords, kernel=1, stride=2, parents=True))
    assert (book.mode, book.out_shape) == ("parent", (4, 4))
    assert book.out_indices.tolist() == [[0, 0, 0], [0, 1, 2], [0, 3, 3]]
    assert book.rulebook.tolist() == [[0, 2], [0, 1]]


def test_an_even_submanifold_looks_forward_only(backend):
    book = backend.get(voxtool.rulebook(backend.put([[0, 4], [0, 5]]), kernel=2, subm=True, layout="table"))
    assert (book.pair_fwd.tolist(), book.pair_bwd.tolist()) == ([[0, 1], [1, -1]], [[0, 1], [-1, 0]])


def test_a_transposed_layer_onto_the_inputs_is_the_inverse(backend):
    coords = backend.put(random_voxels(np.random.default_rng(4), 300, 2, (9, 9, 9)))
    down = voxtool.rulebook(coords, 9, kernel=3, stride=2, parents=True, layout="table")
    up = voxtool.rulebook(down.out_indices, down.out_shape, **UP, onto=down, layout="table")
    assert up.out_shape == (9, 9, 9)
    for name in ("out_indices", "pair_fwd", "pair_bwd", "mask", "counter"):
        np.testing.assert_array_equal(*(backend.get(getattr(each, name)) for each in (up, down.inverse())))


@pytest.mark.parametrize("options", [{"kernel": 3, "stride": 2, "padding": 1}, UP], ids=["down", "up"])
@pytest.mark.parametrize("dtype", ["i1", "i8"])
def test_shifting_moves_both_sides_and_keeps_the_pairs(backend, options, dtype):
    rng = np.random.default_rng(5)
    fine, coarse = random_voxels(rng, 200, 1, (12, 12)), random_voxels(rng, 20, 1, (6, 6))
    fine, coarse = fine[fine[:, 1] > 0], coarse[coarse[:, 1] > 0]
    order = -1 if "transposed" in options else 1
    inputs, cells = (fine, coarse)[::order]
    expected = brute_force_rulebook(inputs, (12, 12), onto=cells, **options)
    moved = [backend.put(rows, dtype) for rows in (fine - (0, 20, -8), coarse - (0, 10, -4))[::order]]
    book = backend.get(voxtool.rulebook(moved[0], onto=moved[1], shift=True, **options))
    assert expected.rulebook.size
    assert book.attrs["shift"] == ([-20, 8], [-10, 4])[order < 0]
    assert_arrays(book, in_layout(expected, "pairs"))


@pytest.mark.parametrize(
    ("dtype", "least"), [("i1", -128), ("i4", -(2**31)), ("i8", -7), ("i8", -(2**63)), ("u8", 2**63 + 1)]
)
def test_shifting_keeps_each_cells_parent(backend, dtype, least):
    stride, options = (2, 3), {"kernel": 3, "parents": True}
    rows = random_voxels(np.random.default_rng(8), 90, 1, (12, 12))
    signed = [[0, y + least, x + least] for _, y, x in rows.tolist()]
    book = voxtool.rulebook(backend.put(np.array(signed, dtype)), stride=stride, shift=True, **options)
    book, shift = backend.get(book), book.attrs["shift"]
    assert shift == [least // s * s for s in stride]
    assert [[0, y + shift[0], x + shift[1]] for _, y, x in book.coords.tolist()] == signed
    parents = [(y + shift[0] // 2, x + shift[1] // 3) for _, y, x in book.out_indices.tolist()]
    assert parents == sorted({(y // 2, x // 3) for _, y, x in signed})
    expected = brute_force_rulebook(book.coords, book.spatial_shape, stride=stride, **options)
    assert_arrays(book, in_layout(expected, "pairs"))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([[0, 1, 1], [0, 1, 1]], "the onto cells: Rows that duplicate"),
        ([[0, -1, 1]], "the onto cells: Rows with a negative.*\n.*shift=True"),
        ([[2, 1, 1]], "the onto cells: Rows outside"),
        ([[0, 1, 1, 1]], "3 spatial axes, but the input has 2"),
        ([[0, 1.5, 1]], "the onto cells: .*not integers"),
    ],
)
def test_bad_cells_are_named(backend, cells, message):
    with pytest.raises(voxtool.DataError, match=message):
        voxtool.rulebook(backend.put([[0, 1, 1]]), batch_size=2, kernel=1, onto=backend.put(cells))


@each_searched
def test_repeated_inputs_are_refused(backend, options):
    with pytest.raises(voxtool.DataError, match=r"^Rows that duplicate"):
        voxtool.rulebook(backend.put([[0, 1, 1, 1], [0, 2, 2, 2], [0, 1, 1, 1]]), 5, **options)


def test_by_column_holds_for_the_cells_too(backend):
    coords, cells = np.array([[0, 1, 1], [0, 1, 2], [0, 5, 5]]), np.array([[0, 1, 2], [0, 0, 0], [0, 3, 3]])
    book = voxtool.rulebook(backend.put(coords.T), kernel=1, onto=backend.put(cells.T), by_column=True)
    assert (backend.get(book.out_indices).tolist(), book.num_pairs) == (cells.tolist(), 1)


def test_voxels_that_do_not_line_up_are_refused():
    points, box = np.random.default_rng(6).random((200, 3), np.float32), (0, 0, 0, 1, 1, 1)
    fine, coarse = (voxtool.voxelize(points, size, range=box) for size in (0.125, 0.25))
    book = voxtool.rulebook(fine, kernel=2, stride=2, onto=coarse)
    assert (book.num_pairs, book.out_shape) == (len(fine.coords), (4, 4, 4))
    with pytest.raises(voxtool.DataError, match="voxel_size"):
        voxtool.rulebook(fine, kernel=2, onto=coarse)
    with pytest.raises(voxtool.DataError, match="origin"):
        voxtool.rulebook(fine, kernel=2, stride=2, onto=voxtool.voxelize(points + 5, 0.25))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": (3, 2), "cross": True}, "cross-shaped kernel needs a centre"),
        ({"kernel": 3, "parents": True, "subm": True}, "both submanifold and parent"),
        ({"kernel": 3, "parents": True, "transposed": True}, "both parent and transposed"),
        ({"kernel": 3, "parents": True, "padding": 2}, r"needs the padding \[1, 1\]"),
        ({"kernel": 3, "cross": "no"}, "cross"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(voxtool.OptionError, match=message):
        voxtool.rulebook(np.zeros((1, 3), int), 4, **options)


@each_searched
@pytest.mark.parametrize("layout", ["pairs", "table"])
def test_convolution_and_its_gradients(backend, options, layout):
    rng = np.random.default_rng(7)
    coords = random_voxels(rng, 150, 2, (5, 6, 7))
    book, expected = check(backend, coords, (5, 6, 7), options, layout)
    x, w = rng.normal(size=(len(coords), 3)), rng.normal(size=(len(expected.counter), 3, 2))
    dy = rng.normal(size=(book.num_outputs, 2))
    y, dx, dw = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(w)
    for k, i, o in zip(np.repeat(range(len(w)), expected.counter), *expected.rulebook, strict=True):
        y[o] += x[i] @ w[k]
        dx[i] += w[k] @ dy[o]
        dw[k] += np.outer(x[i], dy[o])
    given = [backend.put(each, np.float32) for each in (x, w)]
    gradients = voxtool.conv_gradients(*given, book, backend.put(dy, np.float32))
    found = voxtool.conv(*given, book).features, gradients.features, gradients.weights
    for each, answer in zip(found, (y, dx, dw), strict=True):
        np.testing.assert_allclose(backend.get(each), answer, atol=1e-4)
