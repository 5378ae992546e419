import numpy as np
import pytest

import voxtool
from tests.helpers.reference import assert_same_bits, awkward, dtype_named
from voxtool.core.dtypes import DTYPE_NAMES


def run(backend, params, indices):
    return backend.get(voxtool.gather(backend.put(params), backend.put(indices)))


@pytest.mark.parametrize("name", DTYPE_NAMES)
def test_every_dtype_and_row_shape(backend, name):
    rng = np.random.default_rng(0)
    for trailing, shape in [
        ((), (1500,)),
        ((3,), (7, 5)),
        ((64,), (99,)),
        ((2, 3), ()),
        ((0,), (4,)),
        ((2,), (0,)),
    ]:
        params, indices = awkward(rng, (40, *trailing), dtype_named(name)), rng.integers(0, 40, shape)
        assert_same_bits(run(backend, params, indices), params[indices])


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint64"])
def test_views_odd_addresses_and_index_types(backend, dtype):
    params, indices = np.arange(161, dtype=np.float32), np.array([4, 9, 0, 9, 4, 9], dtype)
    for view in (lambda a: a[1:].reshape(10, 16), lambda a: a[:160].reshape(16, 10).T):
        rows = voxtool.gather(view(backend.put(params)), backend.put(indices)[::2])
        assert_same_bits(backend.get(rows), view(params)[indices[::2]])


@pytest.mark.parametrize("bad", [-1, 3, 2**32, -(2**63)])
@pytest.mark.parametrize("width", [0, 4])
def test_an_index_out_of_range_is_refused(backend, bad, width):
    with pytest.raises(
        voxtool.DataError, match=f"2 of the indices.*3 rows; the first is {bad}, at position 1"
    ):
        run(backend, np.zeros((3, width)), [2, bad, 0, bad])
    assert run(backend, np.zeros((3, width)), [2]).shape == (1, width)


@pytest.mark.parametrize(
    ("params", "indices", "message"),
    [([1], [0.0], "integers"), ([1], [True], "integers"), (1, [0], "no rows"), (np.zeros(0), [0], "0 rows")],
)
def test_bad_input(backend, params, indices, message):
    with pytest.raises(voxtool.DataError, match=message):
        run(backend, params, indices)


def test_the_cpu_reads_only_the_wanted_rows_of_a_view():
    params = np.broadcast_to(np.float32([1, 2]), (2**40, 2))
    assert voxtool.gather(params, [2**40 - 1]).tolist() == [[1, 2]]
