from bisect import bisect_right

import numpy as np
import pytest
from hypothesis import given, strategies as st

import voxtool
from voxtool.ops.triu_indices import Triangle


def run(backend, *arguments, **options):
    return backend.get(voxtool.triu_indices(*arguments, device=backend.name, **options)).indices


@given(
    rows=st.integers(0, 70),
    cols=st.integers(0, 70),
    offset=st.integers(-75, 75),
    dtype=st.sampled_from(["int32", "int64"]),
    data=st.data(),
)
def test_any_range_equals_numpy(backend, rows, cols, offset, dtype, data):
    expected = np.array(np.triu_indices(rows, offset, cols), dtype)
    np.testing.assert_array_equal(run(backend, rows, cols, offset, dtype=dtype), expected, strict=True)
    start = data.draw(st.integers(0, expected.shape[1]))
    stop = data.draw(st.integers(start, expected.shape[1] + 2))
    np.testing.assert_array_equal(
        run(backend, rows, cols, offset, start=start, stop=stop), expected[:, start:stop]
    )


@pytest.mark.parametrize(
    ("rows", "cols", "offset"),
    [(3, 23_170, 0), (0, 5, 0), (5, 0, -1), (4, 6, 6), (4, 6, -4), (9000, 2, -8000), (600, 600, -50)],
)
def test_known_shapes(backend, rows, cols, offset):
    np.testing.assert_array_equal(run(backend, rows, cols, offset), np.triu_indices(rows, offset, cols))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("shape", [(1500, 1500, -100), (3, 300_000, 7)])
def test_long_rows_that_are_cut_at_both_ends(backend, shape, dtype):
    rows, cols, offset = shape
    expected = np.array(np.triu_indices(rows, offset, cols), dtype)[:, 777:-5]
    found = run(backend, *shape, start=777, stop=777 + expected.shape[1], dtype=dtype)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_offsets_far_beyond_the_corners(backend):
    assert run(backend, 2, 2, -(10**30)).tolist() == [[0, 0, 1, 1], [0, 1, 0, 1]]
    assert run(backend, 2, 2, 10**30).shape == (2, 0)


def test_pair_2_to_the_32(backend):
    assert run(backend, 100_000, start=2**32, stop=2**32 + 1).tolist() == [[62448], [74872]]


@pytest.mark.parametrize("side", [10**5, 2**31 + 3, 2**53 + 1, 2**63 - 1])
def test_exact_at_any_size(backend, side):
    def before(row):
        return row * side - row * (row - 1) // 2

    size = before(side)
    for start in (0, side - 9, before(side // 3) - 9, before(side - 1000) - 9, size - 2500):
        row = bisect_right(range(side), start, key=before) - 1
        column, expected = row + start - before(row), []
        for _ in range(2500):
            expected.append([row, column])
            row, column = (row, column + 1) if column + 1 < side else (row + 1, row + 1)
        assert run(backend, side, start=start, stop=start + 2500).T.tolist() == expected


@pytest.mark.real_gpu
def test_one_array_past_pair_2_to_the_32():
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()
    if cupy.cuda.runtime.memGetInfo()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of GPU memory")
    indices = voxtool.triu_indices(100_000, stop=2**32 + 999, dtype="int32", device="cuda").indices
    for start in (0, 2**31 - 999, 2**32 - 999):
        expected = voxtool.triu_indices(100_000, start=start, stop=start + 1998).indices
        np.testing.assert_array_equal([line[start : start + 1998].get() for line in indices], expected)
    del indices
    cupy.get_default_memory_pool().free_all_blocks()


def test_the_result_records_its_range():
    assert voxtool.triu_indices(4, stop=99).attrs == {
        "rows": 4,
        "cols": 4,
        "offset": 0,
        "start": 0,
        "stop": 10,
    }
    assert Triangle.create(10**10).size == 10**10 * (10**10 + 1) // 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rows": -1}, voxtool.OptionError, "at least 0"),
        ({"rows": 2.5}, voxtool.OptionError, "whole number"),
        ({"rows": 3, "start": 7}, voxtool.OptionError, "there are 6 pairs"),
        ({"rows": 3, "start": 2, "stop": 1}, voxtool.OptionError, "stop must be at least 2"),
        ({"rows": 3, "dtype": "int16"}, voxtool.OptionError, "int64 or int32"),
        ({"rows": 1, "cols": 2**31 + 1, "stop": 1, "dtype": "int32"}, voxtool.OptionError, "does not fit"),
        ({"rows": 2**63}, voxtool.LimitError, "limit"),
        ({"rows": 10**7}, voxtool.LimitError, "memory"),
        ({"rows": 10**15}, voxtool.LimitError, "memory"),
    ],
)
def test_bad_input(backend, options, error, message):
    with pytest.raises(error, match=message):
        run(backend, **options)
