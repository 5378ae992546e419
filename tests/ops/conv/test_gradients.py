"""Accuracy against a float64 dense convolution and its autograd, and what must hold at any size."""

import gc
import weakref

import numpy as np
import pytest

import voxtool
from tests.helpers.convolutions import TOLERANCES, dtype_of, relative_error
from tests.helpers.optional import OnFirstUse, installed
from tests.helpers.oracle import random_voxels
from tests.helpers.reference import assert_same_bits
from tests.helpers.scenes import shell
from voxtool.core import progress

torch = OnFirstUse("torch")
SHAPE = (6, 7, 5)
LAYERS = {
    "submanifold": {"kernel": 3, "subm": True},
    "strided": {"kernel": (3, 2, 3), "stride": 2, "padding": (1, 0, 1)},
    "transposed": {"kernel": 2, "stride": 2, "transposed": True},
    "large": {"kernel": 5, "subm": True},
}


def operands(book, precision, in_channels, out_channels):
    """Features, weights, a bias and an output gradient."""
    rng = np.random.default_rng(0)
    shapes = (
        (book.num_inputs, in_channels),
        (len(book.counter), in_channels, out_channels),
        (out_channels,),
        (book.num_outputs, out_channels),
    )
    return [(rng.standard_normal(shape, np.float32) / 4).astype(dtype_of(precision)) for shape in shapes]


def results(backend, book, arrays, precision=""):
    features, weights, bias, gradient = map(backend.put, arrays)
    output = voxtool.conv(features, weights, book, bias=bias, tf32=precision == "tf32").features
    gradients = voxtool.conv_gradients(features, weights, book, gradient, tf32=precision == "tf32")
    return [backend.get(array) for array in (output, *gradients)]


def dense_results(book, arrays):
    features, weights, bias, gradient = (
        torch.tensor(a.astype(np.float64), requires_grad=True) for a in arrays
    )
    volume = torch.zeros(2, *SHAPE, features.shape[1], dtype=torch.float64)
    volume = volume.index_put(tuple(torch.tensor(book.coords.T).long()), features).movedim(-1, 1)
    kernel, functions = weights.unflatten(0, book.kernel), torch.nn.functional
    if book.mode == "transposed":
        dense = functions.conv_transpose3d(
            volume, kernel.permute(3, 4, 0, 1, 2), bias, book.stride, book.padding
        )
    else:
        padding = "same" if book.mode == "submanifold" else book.padding
        dense = functions.conv3d(volume, kernel.permute(4, 3, 0, 1, 2), bias, book.stride, padding)
    output = dense.movedim(1, -1)[tuple(torch.tensor(book.out_indices.T).long())]
    output.backward(gradient.detach())
    return output.detach().numpy(), features.grad.numpy(), weights.grad.numpy()


def small_book(backend, layer):
    coords = random_voxels(np.random.default_rng(0), 70, 2, SHAPE)
    return voxtool.rulebook(backend.put(coords), SHAPE, batch_size=2, layout="table", **LAYERS[layer])


@installed("torch")
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    ("layer", "channels"),
    [("submanifold", (40, 35)), ("strided", (5, 16)), ("transposed", (40, 1)), ("large", (6, 16))],
)
def test_equals_a_dense_convolution_and_its_autograd(backend, layer, channels, precision):
    book = small_book(backend, layer)
    arrays = operands(book, precision, *channels)
    found = results(backend, book, arrays, precision)
    for ours, expected in zip(found, dense_results(backend.get(book), arrays), strict=True):
        assert ours.dtype == arrays[0].dtype
        assert relative_error(ours, expected) < TOLERANCES[precision]


@pytest.mark.parametrize("precision", ["float16", "float32"])
@pytest.mark.parametrize("channels", [(5, 16), (40, 35)])
def test_a_nan_or_infinity_reaches_only_its_partners(backend, precision, channels):
    book = small_book(backend, "strided")
    arrays, table = operands(book, precision, *channels), backend.get(book.pair_fwd)
    arrays[0][[0, -1], [0, -1]] = np.nan, np.inf
    arrays[3][0] = np.nan
    output, of_features, of_weights = (~np.isfinite(a.astype(float)) for a in results(backend, book, arrays))
    touched = np.isin(table, [0, book.num_inputs - 1])
    np.testing.assert_array_equal(output.any(1), touched.any(0))
    np.testing.assert_array_equal(np.flatnonzero(of_features.any(1)), np.sort(table[:, 0][table[:, 0] >= 0]))
    np.testing.assert_array_equal(of_weights.any((1, 2)), touched.any(1) | (table[:, 0] >= 0))


def test_views_give_the_same_bits_as_copies(backend):
    book = small_book(backend, "submanifold")
    features, weights, bias, gradient = operands(book, "float16", 48, 32)
    views = (
        lambda put: put(features)[:, 8:24],
        lambda put: put(np.ascontiguousarray(weights.transpose(2, 0, 1))).transpose(1, 2, 0)[::-1, 1:17, ::2],
        lambda put: put(bias)[::2],
        lambda put: put(gradient)[::-1, 1:17],
    )
    expected = results(backend, book, [view(np.asarray).copy() for view in views])
    features, weights, bias, gradient = (view(backend.put) for view in views)
    found = (
        voxtool.conv(features, weights, book, bias=bias).features,
        *voxtool.conv_gradients(features, weights, book, gradient),
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_same_bits(backend.get(ours), theirs)


def test_what_is_kept_of_a_rulebook_does_not_keep_it_alive(backend):
    book = small_book(backend, "strided")
    results(backend, book, operands(book, "float16", 5, 16))
    reference = weakref.ref(book)
    gc.disable()
    try:
        del book
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["pairs", "table"])
def test_one_table_serves_a_submanifold_both_ways(layout):
    from voxtool.backends.cuda import streams
    from voxtool.ops.conv.cuda.tables import table_of

    book = voxtool.rulebook(shell(48)[0], kernel=(1, 3, 3), subm=True, layout=layout)
    stream = streams.current_stream()
    assert book.num_inputs > 4096  # More than one block checks each offset.
    assert table_of(stream, book, backward=True) is table_of(stream, book)


@pytest.mark.gpu
def test_a_sorted_table_gives_the_same_bits(monkeypatch):
    from voxtool.backends.cuda import runtime
    from voxtool.ops.conv.cuda import plans

    coords, _, shape = shell(16)
    book = voxtool.rulebook(runtime.upload(coords), shape, **LAYERS["strided"])
    features, weights, _, _ = map(runtime.upload, operands(book, "float16", 40, 40))
    plain = voxtool.conv(features, weights, book).features.get()
    layer = plans.layer_plans(plans.card_of(0), "float16", *weights.shape)
    assert book.num_outputs < layer.sorting.least_rows
    monkeypatch.setattr(layer, "sorting", layer.sorting._replace(least_rows=0))
    assert_same_bits(voxtool.conv(features, weights, book).features.get(), plain)


@pytest.mark.real_gpu
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "tf32", "float32"])
@pytest.mark.parametrize("channels", [(16, 32), (128, 96)])
def test_a_large_layer_is_accurate_repeats_and_compiles_nothing_new(precision, channels):
    from tests.helpers.backend import Backend

    gpu, compiled = Backend("cuda"), []
    small, large = (voxtool.rulebook(gpu.put(shell(n)[0]), n, kernel=3, subm=True) for n in (16, 192))
    results(gpu, small, operands(small, precision, *channels), precision)
    # Terms of one sign show a bias in the rounding, which random signs would hide.
    arrays = [abs(array) / array.dtype.type(4) for array in operands(large, precision, *channels)]
    with progress.listening(lambda *report: compiled.append(report)):
        first, again = (results(gpu, large, arrays, precision) for _ in range(2))
    assert not compiled
    for ours, repeated, expected in zip(
        first, again, results(gpu, large, [a.astype(float) for a in arrays]), strict=True
    ):
        assert_same_bits(repeated, ours)
        assert relative_error(ours, expected) < TOLERANCES[precision]


@pytest.mark.real_gpu
@pytest.mark.parametrize("channels", [32, 256])
def test_arrays_of_more_than_2_to_the_31_values(channels):
    import cupy

    rows = 2**31 // channels + 1000
    if cupy.cuda.runtime.memGetInfo()[0] < 24 << 30:
        pytest.skip("needs 24 GiB on the GPU")
    coords = cupy.zeros((rows, 2), np.int32)
    coords[:, 1] = cupy.arange(rows, dtype=np.int32)
    book = voxtool.rulebook(coords, rows, batch_size=1, kernel=3, subm=True, layout="table")
    rng = np.random.default_rng(0)
    tail, weights = (
        rng.integers(-1, 2, s).astype(np.float16) for s in ((50, channels), (3, channels, channels))
    )
    tail[0] = 0
    features = cupy.zeros((rows, channels), np.float16)
    features[-50:] = cupy.asarray(tail)
    small = voxtool.rulebook(coords[:50].get(), kernel=3, subm=True)
    output = voxtool.conv(features, weights, book).features[-50:].get()
    np.testing.assert_array_equal(output, voxtool.conv(tail, weights, small).features)
    found, expected = (
        voxtool.conv_gradients(features, weights, book, features),
        voxtool.conv_gradients(tail, weights, small, tail),
    )
    np.testing.assert_array_equal(found.features[-50:].get(), expected.features)
    np.testing.assert_array_equal(found.weights.get(), expected.weights)
    del coords, book, features, found
    cupy.get_default_memory_pool().free_all_blocks()


@installed("torch")
@installed("ml_dtypes")
def test_torchs_bfloat16_is_read_on_the_host():
    book = voxtool.rulebook(np.int32([[0, 0], [0, 1]]), kernel=3, subm=True)
    features = torch.tensor([[1.5, 9.0], [-4.0, 9.0]], dtype=torch.bfloat16, requires_grad=True)[:, :1]
    weights = torch.tensor([1.0, 2.0, 4.0], dtype=torch.bfloat16).reshape(3, 1, 1)
    output = voxtool.conv(features, weights, book).features
    assert (output.dtype.name, output.astype("f4").tolist()) == ("bfloat16", [[-13.0], [-6.5]])
