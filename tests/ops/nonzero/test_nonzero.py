import numpy as np
import pytest

import voxtool
from tests.helpers.reference import assert_same_bits, awkward, dtype_named
from voxtool.core.dtypes import DTYPE_NAMES


def check(backend, array):
    found = array.astype(np.complex128) != 0
    result = backend.get(voxtool.nonzero(backend.put(array), values=True))
    assert_same_bits(result.coords, np.argwhere(found).astype(np.int64))
    assert_same_bits(result.features, array[found])
    assert result.shape == array.shape


@pytest.mark.parametrize("name", DTYPE_NAMES)
def test_every_dtype(backend, name):
    rng, dtype = np.random.default_rng(0), dtype_named(name)
    check(backend, awkward(rng, (7, 1243), dtype))
    one_bit_each = np.packbits(np.eye(8 * dtype.itemsize, dtype=bool), axis=1).view(dtype)
    check(backend, one_bit_each)


@pytest.mark.parametrize("rank", range(10))
@pytest.mark.parametrize("density", [0, 0.02, 1])
def test_every_rank(backend, rank, density):
    rng = np.random.default_rng(rank)
    shape = rng.integers(1, 2 + 20_000 ** (1 / max(rank, 1)), rank)
    check(backend, np.asarray(rng.random(shape) < density))


@pytest.mark.parametrize(
    "size", [1, 15, 16, 17, 2048, 8191, 8192, 8193, 2**17 + 1, 600 * 8192, 1024 * 8192 + 1]
)
def test_the_last_cell_at_any_size(backend, size):
    array = np.zeros(size, np.int16)
    array[[0, -1]] = 256
    check(backend, array)


def test_what_counts_as_nonzero(backend):
    result = backend.get(voxtool.nonzero(backend.put([0, -0.0, 1e-40, np.nan], np.float32)))
    assert (result.coords.tolist(), result.features) == ([[2], [3]], None)


@pytest.mark.parametrize("shape", [(0, 2), (0,), (3, 0, 2)])
def test_no_cells(backend, shape):
    check(backend, np.zeros(shape, np.float32))
    assert (backend.get(voxtool.nonzero(backend.put(np.zeros(shape)), count=2).coords) == -1).all()


def test_views_and_odd_addresses(backend):
    array = np.random.default_rng(0).integers(0, 2, (9, 7), np.uint8)
    for view in (lambda a: a.T, lambda a: a[1:], lambda a: a[::-2, 1:]):
        coords = backend.get(voxtool.nonzero(view(backend.put(array))).coords)
        np.testing.assert_array_equal(coords, np.argwhere(view(array)))


@pytest.mark.parametrize("count", [0, 1, 1000, 2000, 2500])
def test_a_known_count_cuts_or_pads(backend, count):
    array = np.zeros((200, 100), np.float32)
    array[:, ::10] = 3
    result = backend.get(voxtool.nonzero(backend.put(array), values=True, count=count))
    np.testing.assert_array_equal(
        result.coords, np.concatenate([np.argwhere(array), np.full((500, 2), -1)])[:count]
    )
    np.testing.assert_array_equal(result.features, ([3] * 2000 + [0] * 500)[:count])


@pytest.mark.gpu
def test_a_known_count_does_not_wait(monkeypatch):
    from voxtool.backends.cuda import runtime

    array = runtime.upload(np.ones(5))
    monkeypatch.setattr(runtime, "wait", lambda: pytest.fail("waited for the GPU"))
    assert voxtool.nonzero(array, count=2).coords.get().tolist() == [[0], [1]]


def test_past_2_to_the_31_cells_on_the_cpu():
    array = np.zeros((2049, 1024, 1024), np.uint8)  # Pages that are never written take no memory.
    array[-1, -1, -1] = 1
    assert voxtool.nonzero(array, count=1).coords.tolist() == [[2048, 1023, 1023]]


@pytest.mark.real_gpu
@pytest.mark.parametrize("shape", [(2049, 1024, 1024), (4099, 1025, 1023), (2**32 + 5,)])
def test_past_2_to_the_32_cells(shape):
    import cupy

    array = cupy.zeros(shape, np.uint8)
    cells = sorted(
        {cell for cell in (5, 2**31 - 1, 2**31, 2**32 - 1, 2**32, array.size - 1) if cell < array.size}
    )
    for value, cell in enumerate(cells, 1):
        array.ravel()[cell : cell + 1].set(np.array([value], np.uint8))
    result = voxtool.nonzero(array, values=True)
    np.testing.assert_array_equal(result.coords.get().T, np.unravel_index(cells, shape))
    assert result.features.get().tolist() == list(range(1, len(cells) + 1))


@pytest.mark.parametrize(
    ("array", "options", "error", "message"),
    [
        (np.zeros((1,) * 10), {}, voxtool.DataError, "rank 10"),
        ([1], {"count": -1}, voxtool.OptionError, "at least 0"),
        ([1], {"count": 2**45}, voxtool.LimitError, "memory"),
        ([1], {"count": 2**70}, voxtool.LimitError, "memory"),
    ],
)
def test_bad_input(backend, array, options, error, message):
    with pytest.raises(error, match=message):
        voxtool.nonzero(backend.put(array), **options)


def test_text_is_refused():
    with pytest.raises(voxtool.DataError, match="must hold numbers"):
        voxtool.nonzero(np.array(["a"]))
