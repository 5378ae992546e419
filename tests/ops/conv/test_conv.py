from dataclasses import replace

import numpy as np
import pytest

import voxtool
from tests.helpers.oracle import random_voxels
from tests.helpers.reference import assert_same_bits, dtype_named
from voxtool.core.geometry import LAYOUTS

MODES = {
    "regular": {"kernel": (3, 2, 3), "stride": (2, 1, 3), "padding": (1, 0, 2), "dilation": (1, 2, 1)},
    "submanifold": {"kernel": (3, 1, 5), "dilation": (2, 1, 1), "subm": True},
    "transposed": {
        "kernel": (2, 3, 3),
        "stride": 2,
        "padding": (0, 1, 1),
        "output_padding": 1,
        "transposed": True,
    },
}


def dense(coords, features, shape):
    volume = np.zeros((2, *shape, features.shape[1]))
    volume[tuple(coords.T)] = features
    return volume


def dense_conv(volume, weights, book, out_shape, transposed):
    """An ordinary or a transposed convolution of a whole `[B, *grid, C]` volume, by strided slices."""
    fine, coarse = (out_shape, volume.shape[1:-1]) if transposed else (volume.shape[1:-1], out_shape)
    margins = [
        (p, p + k * d + s)
        for p, k, d, s in zip(book.padding, book.kernel, book.dilation, book.stride, strict=True)
    ]
    output = np.zeros((2, *out_shape, weights.shape[2]))
    padded = np.pad(output if transposed else volume, [(0, 0), *margins, (0, 0)])
    for matrix, taps in zip(weights, np.ndindex(book.kernel), strict=True):
        axes = zip(taps, book.dilation, book.stride, coarse, strict=True)
        window = padded[:, *(slice(t * d, t * d + n * s, s) for t, d, s, n in axes)]
        if transposed:
            window += volume @ matrix
        else:
            output += window @ matrix
    return (
        padded[:, *(slice(p, p + n) for p, n in zip(book.padding, fine, strict=True))]
        if transposed
        else output
    )


def check(backend, book, rng, transposed, channels=(3, 5)):
    """Small whole numbers make every sum exact, so the two must be equal."""
    features = rng.integers(-4, 5, (book.num_inputs, channels[0])).astype(np.float32)
    weights = rng.integers(-4, 5, (len(book.counter), *channels)).astype(np.float32)
    result = backend.get(voxtool.conv(backend.put(features), backend.put(weights), book))
    volume = dense(backend.get(book.coords), features, book.spatial_shape)
    expected = dense_conv(volume, weights, book, book.out_shape, transposed)
    assert (result.spatial_shape, result.batch_size, result.coords.dtype) == (book.out_shape, 2, np.int32)
    np.testing.assert_array_equal(result.features, expected[tuple(result.coords.T)])

    # The convolution is linear in each operand, so a gradient is the map that keeps this inner product.
    gradient = rng.integers(-4, 5, result.features.shape).astype(np.float32)
    found = voxtool.conv_gradients(backend.put(features), backend.put(weights), book, backend.put(gradient))
    for operand, its_gradient in zip((features, weights), map(backend.get, found), strict=True):
        assert (its_gradient.shape, its_gradient.dtype) == (operand.shape, np.float32)
        assert np.sum(operand * its_gradient, dtype=float) == np.sum(result.features * gradient, dtype=float)
    if book.mode in ("regular", "transposed"):
        np.testing.assert_array_equal(dense(result.coords, result.features, book.out_shape), expected)


def small_book(backend, count=60, shape=(7, 6, 8), **options):
    coords = random_voxels(np.random.default_rng(0), count, 2, shape)
    return voxtool.rulebook(backend.put(coords), shape, batch_size=2, **(options or MODES["regular"]))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", MODES)
def test_equals_a_dense_convolution_and_so_does_the_inverse(backend, mode, layout):
    rng, book = np.random.default_rng(1), small_book(backend, layout=layout, **MODES[mode])
    check(backend, book, rng, mode == "transposed")
    check(backend, book.inverse(), rng, mode != "transposed")


@pytest.mark.parametrize("shape", [(40,), (9, 8), (4, 3, 4, 5)])
def test_other_dimensions(backend, shape):
    check(backend, small_book(backend, 40, shape, kernel=2, stride=2), np.random.default_rng(1), False)


@pytest.mark.parametrize("channels", [(1, 1), (16, 64), (37, 70), (0, 2), (2, 0)])
def test_any_number_of_channels(backend, channels):
    book = small_book(backend, 200, kernel=(1, 1, 3), subm=True)
    check(backend, book, np.random.default_rng(1), False, channels)


def test_no_voxels(backend):
    check(backend, small_book(backend, 0), np.random.default_rng(1), False)


@pytest.mark.parametrize(
    ("features", "weights", "result"),
    [
        ("float16", "float16", "float16"),
        ("bfloat16", "bfloat16", "bfloat16"),
        ("float16", "bfloat16", "float32"),
        ("float32", "float64", "float64"),
        ("uint8", "float32", "float32"),
        ("bool", "int64", "float64"),
    ],
)
def test_dtypes(backend, features, weights, result):
    book = voxtool.rulebook(backend.put([[0, 0], [0, 1], [0, 2]], np.int32), 3, kernel=3)
    ones = backend.put(np.ones((3, 1)).astype(dtype_named(features)))
    taps = backend.put(np.reshape([4096, 1, -4096], (3, 1, 1)).astype(dtype_named(weights)))
    assert_same_bits(
        backend.get(voxtool.conv(ones, taps, book).features), np.ones((1, 1), dtype_named(result))
    )


def test_repeats_exactly_and_takes_host_arrays_beside_the_rest(backend):
    rng, book = np.random.default_rng(1), small_book(backend)
    features, weights = rng.normal(size=(book.num_inputs, 9)), rng.normal(size=(18, 9, 4))
    first = backend.get(voxtool.conv(features, weights, book))
    again = backend.get(voxtool.conv(backend.put(features), weights, backend.get(book)))
    assert_same_bits(again.features, first.features)
    np.testing.assert_allclose(
        first.features, voxtool.conv(features, weights, backend.get(book)).features, atol=1e-12
    )


def test_bad_input(backend):
    book = backend.get(small_book(backend))
    features, weights = backend.put(np.ones((book.num_inputs, 2))), np.ones((18, 2, 3))
    gradient = np.ones((book.num_outputs, 3))
    twice = book.rulebook.copy()
    twice[1, 1] = twice[1, 0]
    for arguments, message in [
        ((features[1:], weights, book), f"{book.num_inputs} input voxels"),
        ((features, weights[1:], book), r"shape \(18, 2, Cout\)"),
        ((features, weights[:, 1:], book), r"shape \(18, 2, Cout\)"),
        ((book.features, weights, book), "not None"),
        ((features, weights * 1j, book), "real numbers"),
        ((features, weights, book.rulebook), "needs a Rulebook"),
        ((features, weights, replace(book, rulebook=book.rulebook - 1)), "do not exist"),
        ((features, weights, replace(book, rulebook=book.rulebook + np.int32([[0], [1]]))), "do not exist"),
        ((features, weights, replace(book, rulebook=twice)), "one row twice"),
        ((features, weights, replace(book, offsets=book.offsets[::-1].copy())), "do not exist"),
        ((features, weights, replace(book, offsets=book.offsets + 1)), "do not exist"),
        ((features, weights, replace(book, offsets=book.offsets[:-1])), "do not exist"),
        ((features, weights, replace(book, rulebook=book.rulebook.astype(np.int64))), "not int32"),
    ]:
        with pytest.raises(voxtool.DataError, match=message):
            voxtool.conv(*arguments)
        with pytest.raises(voxtool.DataError, match=message):
            voxtool.conv_gradients(*arguments, gradient)
    with pytest.raises(voxtool.DataError, match=r"bias must have shape \(3,\)"):
        voxtool.conv(features, weights, book, bias=[1.0, 2.0])
    with pytest.raises(voxtool.DataError, match=rf"gradient must have shape \({book.num_outputs}, 3\)"):
        voxtool.conv_gradients(features, weights, book, gradient[1:])
    with pytest.raises(voxtool.DataError, match="not None"):
        voxtool.conv_gradients(features, weights, book, None)
    with pytest.raises(voxtool.OptionError, match="tf32"):
        voxtool.conv(features, weights, book, tf32="no")


@pytest.mark.parametrize("row", [-2, 2**31 - 1])
def test_a_table_that_points_outside_the_features(backend, row):
    book = backend.get(small_book(backend, layout="table", **MODES["regular"]))
    tables = {name: getattr(book, name).copy() for name in ("pair_fwd", "pair_bwd")}
    for table in tables.values():
        table[table == table.max()] = row
    with pytest.raises(voxtool.DataError, match="do not exist"):
        voxtool.conv(backend.put(np.ones((book.num_inputs, 2))), np.ones((18, 2, 3)), replace(book, **tables))


def both_ways(backend, book):
    """The output and both gradients, of small whole numbers."""
    rng = np.random.default_rng(0)
    shapes = (book.num_inputs, 2), (np.prod(book.kernel), 2, 3), (book.num_outputs, 3)
    features, weights, gradient = (backend.put(rng.integers(-4, 5, shape), np.float32) for shape in shapes)
    output = voxtool.conv(features, weights, book).features
    return list(map(backend.get, (output, *voxtool.conv_gradients(features, weights, book, gradient))))


@pytest.mark.parametrize(
    ("layout", "name"),
    [("pairs", "rulebook"), ("paddle", "rulebook"), ("spconv", "pair"), ("table", "pair_bwd")],
)
@pytest.mark.parametrize(
    "damage",
    [
        lambda array: None,
        lambda array: array[:1],
        lambda array: array[..., :-1],
        lambda array: array + 0.5,
        lambda array: array.astype(np.int64),
    ],
)
def test_an_array_of_the_wrong_shape_or_type(backend, layout, name, damage):
    book = backend.get(small_book(backend, layout=layout, **MODES["regular"]))
    with pytest.raises(voxtool.DataError, match="rulebook"):
        both_ways(backend, replace(book, **{name: damage(getattr(book, name))}))


@pytest.mark.parametrize("change", [-5, -(10**6)])
def test_more_pairs_than_a_rulebook_says(backend, change):
    book = small_book(backend, layout="spconv", **MODES["regular"])
    pair = backend.get(book.pair).copy()
    pair[:, -1] = np.maximum(pair[:, -1], 0)
    with pytest.raises(voxtool.DataError, match="do not exist"):
        both_ways(backend, replace(book, pair=backend.put(pair), num_pairs=book.num_pairs + change))


def test_an_int64_row_is_not_wrapped_into_range(backend):
    book = voxtool.rulebook(np.int64([[0, 0], [0, 1]]), kernel=3, subm=True, layout="paddle")
    with pytest.raises(voxtool.DataError, match="do not exist"):
        both_ways(backend, replace(book, rulebook=book.rulebook + 2**32))


@pytest.mark.parametrize("mode", ["regular", "submanifold"])
def test_tables_that_disagree(backend, mode):
    book = backend.get(small_book(backend, layout="table", **MODES[mode]))
    with pytest.raises(voxtool.DataError, match="do not exist"):
        both_ways(backend, replace(book, pair_fwd=np.roll(book.pair_fwd, 1, axis=1)))


@pytest.mark.parametrize("row", [1, 255, 256, 4095, 4096, 8192])
@pytest.mark.parametrize("source", [-2, 8193, 77])
def test_one_wrong_entry_anywhere_in_a_long_table(backend, row, source):
    book = voxtool.rulebook(np.int32([[0, x] for x in range(8193)]), kernel=3, subm=True, layout="table")
    table = book.pair_fwd.copy()
    table[row % 3, row] = source
    with pytest.raises(voxtool.DataError, match="do not exist"):
        both_ways(backend, replace(book, pair_fwd=table))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4096, 8193])
def test_a_checked_table_counts_each_offsets_pairs(rows):
    from voxtool.backends.cuda.streams import current_stream
    from voxtool.ops.conv.cuda.tables import table_of

    cells = np.sort(np.random.default_rng(0).permutation(2 * rows)[:rows])
    book = voxtool.rulebook(np.int32([[0, x] for x in cells]), kernel=5, subm=True, layout="table")
    np.testing.assert_array_equal(table_of(current_stream(), book).counter.get(), (book.pair_fwd >= 0).sum(1))


@pytest.mark.parametrize("layout", ["pairs", "table"])
@pytest.mark.parametrize("options", [MODES["transposed"], {"kernel": (1, 1, 2)}])
def test_gradients_follow_the_pairs_whatever_the_mode_says(backend, layout, options):
    coords = backend.put([[0, 1, 1, 1], [0, 1, 1, 2], [0, 1, 1, 3]], np.int32)
    book = voxtool.rulebook(coords, (3, 3, 4), layout=layout, **options)
    found = both_ways(backend, replace(book, mode="submanifold"))
    for ours, expected in zip(found, both_ways(backend, book), strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_large_integers_beside_16_bit_floats(backend):
    book = voxtool.rulebook(backend.put([[0, 0]], np.int32), kernel=1)
    features, weights = backend.put([[65535, 65533]], np.uint16), backend.put([[[1], [-1]]], np.float16)
    assert_same_bits(backend.get(voxtool.conv(features, weights, book).features), np.float16([[2]]))
    found = voxtool.conv_gradients(features, weights, book, backend.put([[0.5]], np.float16))
    assert_same_bits(backend.get(found.weights), np.float16([[[32768], [32768]]]))
