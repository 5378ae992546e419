import numpy as np
import pytest

import voxtool
from tests.helpers.backend import Backend
from tests.helpers.errors import raises_for_a_command
from tests.helpers.reference import assert_groups, assert_same_bits, awkward, dtype_named, reduce_groups
from voxtool.backends.reductions import REDUCTIONS
from voxtool.core.dtypes import DTYPE_NAMES


def run(backend, coords, features=None, **options):
    features = None if features is None else backend.put(features)
    return backend.get(voxtool.coalesce(backend.put(coords), features, **options))


def check(backend, coords, features=None, reduce="sum", dtype=None, **options):
    groups = {}
    for number, row in enumerate(coords.tolist()):
        groups.setdefault(tuple(row), []).append(number)
    expected = None
    if features is not None:
        try:
            expected = reduce_groups(features, [groups[cell] for cell in sorted(groups)], reduce, dtype)
        except OverflowError:
            with pytest.raises(voxtool.DataError, match="does not fit"):
                run(backend, coords, features, reduce=reduce, dtype=dtype, **options)
            return None
    result = run(backend, coords, features, reduce=reduce, dtype=dtype, **options)
    assert_groups(result, groups, *coords.shape)
    if expected is None:
        assert result.features is None
    else:
        assert_same_bits(result.features, expected)
    return result


def one_cell(backend, values, features_dtype, **options):
    features = np.array(values, features_dtype)
    return run(backend, np.zeros((len(features), 1), np.int32), features, **options).features[0]


@pytest.mark.parametrize("name", DTYPE_NAMES)
def test_every_dtype_and_reduction(backend, name):
    rng, dtype = np.random.default_rng(len(name)), dtype_named(name)
    coords = rng.integers(0, 9, (560, 2), np.int32)
    coords[rng.random(560) < 0.55] = 4  # One crowded cell.
    for reduce in REDUCTIONS:
        if not (dtype.kind == "c" and reduce in ("max", "min", "majority")):
            check(backend, coords, awkward(rng, (560, 2), dtype), reduce)
    if dtype.kind in "iu":  # Sums that fit.
        assert check(backend, coords, awkward(rng, (560,), dtype) >> (dtype.itemsize * 8 - 1), dtype="int64")


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_rows_of_whole_16_byte_pieces(backend, name):
    rng, dtype = np.random.default_rng(len(name)), dtype_named(name)
    coords = rng.integers(0, 8, (560, 2), np.int32)
    coords[rng.random(560) < 0.55] = 4  # One crowded cell.
    for reduce in ("sum", "mean", "first", *(() if dtype.kind == "c" else ("max", "min"))):
        check(backend, coords, awkward(rng, (560, 80 // dtype.itemsize), dtype), reduce)


@pytest.mark.parametrize("source", ["bool", "int8", "int64", "uint64", "float64"])
def test_results_round_once_to_any_wider_kind(backend, source):
    rng = np.random.default_rng(1)
    coords, features = rng.integers(0, 60, (90, 1), np.int32), awkward(rng, (90, 3), np.dtype(source))
    first = {"bool": "bool", "float64": "float16"}.get(source, "int8")
    for name in DTYPE_NAMES[DTYPE_NAMES.index(first) : DTYPE_NAMES.index("complex64")]:
        for reduce in ("sum", "max"):
            check(backend, coords, features, reduce, dtype_named(name))


def test_complex_results(backend):
    assert one_cell(backend, [1, 2], "float32", dtype="complex128") == 3
    assert_same_bits(one_cell(backend, [1 + 2j, 2], "complex128", dtype="complex64"), np.complex64(3 + 2j))


@pytest.mark.parametrize(("name", "bits"), [("float16", 11), ("bfloat16", 8), ("float32", 24)])
def test_no_double_rounding(backend, name, bits):
    dtype, just_over_half = dtype_named(name), [1, 2.0**-bits, 2.0**-45]
    assert one_cell(backend, just_over_half, "float64", dtype=dtype) == 1 + 2.0 ** (1 - bits)
    assert one_cell(backend, just_over_half[:2], "float64", dtype=dtype) == 1
    if name != "float16":
        for sign in (1, -1):
            total = one_cell(backend, [sign * 2**62, sign * 2 ** (62 - bits), sign], "int64", dtype=dtype)
            assert float(total) == sign * (2**62 + 2 ** (63 - bits))


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_rounding_around_every_16_bit_float(backend, name):
    dtype = dtype_named(name)
    finite = int(np.array(np.inf).astype(dtype).view(np.uint16))
    bits = np.arange(finite, dtype=np.uint16)
    values = bits.view(dtype).astype(np.float64)
    halfway = values + np.diff(values, append=2 * values[-1] - values[-2]) / 2
    features = np.array([[values, np.nextafter(halfway, 0), halfway, np.nextafter(halfway, np.inf)]])
    cell = np.zeros((1, 1), np.int32)
    rounded = run(backend, cell, features, dtype=dtype).features.view(np.uint16)
    np.testing.assert_array_equal(rounded[0], [bits, bits, bits + bits % 2, bits + 1])
    np.testing.assert_array_equal(run(backend, cell, bits.view(dtype)[None], dtype="f8").features[0], values)


@pytest.mark.parametrize("seed", range(18))
def test_any_grid_and_trailing_shape(backend, seed):
    rng, columns = np.random.default_rng(seed), seed % 9 + 1
    shape = tuple(rng.integers(1, 2 ** min(rng.choice([2, 62 // columns]), 31), columns).tolist())
    cells = np.stack([rng.integers(0, extent, 80) for extent in shape], axis=1)
    coords = rng.choice(cells, rng.integers(1, 700))
    trailing = [None, (), (1,), (5,), (2, 3), (2, 1, 2), (0,)][seed % 7]
    features = None if trailing is None else awkward(rng, (len(coords), *trailing), np.dtype("f4"))
    assert check(backend, coords, features, shape=shape).shape == shape
    assert check(backend, coords, features).shape == tuple(coords.max(axis=0) + 1)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint64"])
def test_strided_rows_of_any_integer_type(backend, dtype):
    by_column = np.random.default_rng(0).integers(0, 5, (3, 50)).astype(dtype)
    features = np.arange(200, dtype=np.float32).reshape(4, 50)
    result = backend.get(voxtool.coalesce(backend.put(by_column).T[::-1], backend.put(features).T))
    expected = check(backend, by_column.T[::-1].copy(), features.T.copy())
    assert_same_bits(result.inverse, expected.inverse)
    assert_same_bits(result.features, expected.features)


def test_cells_of_every_size_around_a_crowd(backend):
    rng = np.random.default_rng(0)
    coords = rng.permutation(
        np.repeat(np.arange(9, dtype=np.int32), [257, 1, 256, 255, 1025, 513, 2, 300, 33])
    )
    check(backend, coords[:, None], rng.normal(size=len(coords)) * 10.0 ** rng.integers(-9, 9, len(coords)))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [1, 700, 2500])
def test_rows_that_are_dealt_in_several_windows(monkeypatch, window):
    monkeypatch.setattr("voxtool.backends.cuda.groups._WINDOW", window)
    rng = np.random.default_rng(window)
    coords = rng.permutation(np.repeat(np.arange(200), [*rng.integers(1, 9, 190), *range(252, 262)]))
    features = rng.normal(size=len(coords)) * 10.0 ** rng.integers(-9, 9, len(coords))
    check(Backend("cuda"), coords[:, None], features)


@pytest.mark.parametrize(
    ("rows", "cells"),
    [
        (70_000, 8),
        pytest.param(1_000_000, 8, marks=pytest.mark.real_gpu),
        pytest.param(5_000_000, 1, marks=pytest.mark.real_gpu),
        pytest.param(3_000_000, 12_000, marks=pytest.mark.real_gpu),
        pytest.param(3_000_000, 2_000_000, marks=pytest.mark.real_gpu),
        pytest.param(7_000_000, 2_000_000, marks=pytest.mark.real_gpu),
    ],
)
def test_large_sums_run_in_row_order(backend, rows, cells):
    rng = np.random.default_rng(0)
    keys, features = (
        rng.integers(0, cells, rows, np.int32),
        rng.normal(size=rows) * 10.0 ** rng.integers(-9, 9, rows),
    )
    counts = np.bincount(keys)
    result = run(backend, keys[:, None], features, shape=2**31 - 1)
    np.testing.assert_array_equal(result.counts, counts[counts > 0])
    np.testing.assert_array_equal(result.coords[result.inverse, 0], keys)
    assert_same_bits(result.features, np.bincount(keys, features)[counts > 0])


def test_a_million_rows_with_eight_distinct():
    coords = np.random.default_rng(0).integers(0, 2, (1_000_000, 3))
    assert voxtool.coalesce(coords).coords.tolist() == [list(cell) for cell in np.ndindex(2, 2, 2)]


def test_known_sums(backend):
    assert one_cell(backend, [2**24, 1, 1], "float32") == 16_777_218
    assert one_cell(backend, [1] * 3000, "float16") == 3000
    assert one_cell(backend, [1e-40, 1e-40], "float32") == 2 * np.float32(1e-40)
    assert one_cell(backend, [2**63 - 1, 2**63 - 1, -(2**63)], "int64") == 2**63 - 2
    assert one_cell(backend, [200, 100], "uint8", dtype="int16") == 300
    assert one_cell(backend, [True, True], "bool") == np.True_
    assert one_cell(backend, [True, True, False], "bool", dtype="int32") == 2


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_ties_keep_the_first_and_nan_propagates(backend, reduce):
    assert np.signbit(one_cell(backend, [-0.0, 0.0], "float32", reduce=reduce))
    assert not np.signbit(one_cell(backend, [0.0, -0.0], "float32", reduce=reduce))
    assert np.isnan(one_cell(backend, [1, np.nan, 0, 2], "float32", reduce=reduce))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([200, 100], "uint8"), ([-128, -1], "int8"), ([2**63, 2**63], "uint64"), ([2**62] * 4, "int64")],
)
def test_a_sum_that_does_not_fit_is_refused(backend, values, dtype):
    features = np.array([0, *values], dtype)
    with raises_for_a_command(voxtool.DataError, rf"row 1 does not fit in {dtype}.\n.*--dtype"):
        run(backend, np.array([[0]] + [[7]] * len(values), np.int32), features)


def test_no_rows(backend):
    result = run(backend, np.zeros((0, 3), np.int32), np.zeros((0, 2), np.int8), reduce="mean")
    assert (result.coords.shape, result.features.shape, result.shape) == ((0, 3), (0, 2), (0, 0, 0))
    assert (result.features.dtype, len(result.inverse), len(result.counts)) == (np.float64, 0, 0)


@pytest.mark.parametrize(
    ("coords", "features", "options", "error", "message"),
    [
        ([[0] * 5], None, {"shape": 65536}, voxtool.LimitError, r"limit is 2\*\*63"),
        ([[2**32 + 1]], None, {}, voxtool.LimitError, "4,294,967,298 cells"),
        ([[1], [2**32 + 1]], None, {"shape": 8}, voxtool.DataError, r"outside.*row 1, \(4294967297,\)"),
        ([[0, 4], [1, 0]], None, {"shape": 4}, voxtool.DataError, r"outside the grid 4 x 4.*row 0"),
        ([[1, 1], [1, -1], [-2, 0]], None, {}, voxtool.DataError, "2 rows have a negative.*row 1"),
        ([[0, 0]], None, {"shape": (1, 2, 3)}, voxtool.OptionError, "one extent per column"),
        ([[0] * 10], None, {}, voxtool.DataError, "1 to 9 columns"),
        ([0, 1], None, {}, voxtool.DataError, "1 to 9 columns"),
        ([[0.5]], None, {}, voxtool.DataError, "integers"),
        ([[0], [1]], [1.0], {}, voxtool.DataError, "2 coordinate rows"),
        ([[0]], 1.0, {}, voxtool.DataError, "1 coordinate rows"),
        ([[0]], [1j], {"reduce": "max"}, voxtool.DataError, "no max"),
        ([[0]], [1.5], {"dtype": "int32"}, voxtool.DataError, "cannot be stored as int32"),
        ([[0]], [1], {"reduce": "mean", "dtype": "int32"}, voxtool.DataError, "cannot be stored"),
        ([[0]], None, {"dtype": "text"}, voxtool.OptionError, "Unknown dtype"),
        ([[0]], None, {"reduce": "median"}, voxtool.OptionError, "Unknown reduction"),
    ],
)
def test_bad_input(backend, coords, features, options, error, message):
    with pytest.raises(error, match=message):
        run(backend, coords, features, **options)
