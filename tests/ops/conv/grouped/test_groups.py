"""Grouped convolutions against their definition, with every kind of kernel that a rule can choose."""

import numpy as np
import pytest

import voxtool
from tests.helpers.backend import Backend
from tests.helpers.convolutions import CARDS, TOLERANCES, dtype_of, relative_error
from tests.helpers.oracle import random_voxels
from tests.helpers.reference import assert_same_bits
from tests.helpers.scenes import shell

SPLITS = {
    "float16": [(20, 1, 1), (5, 2, 3), (8, 8, 8), (11, 3, 3), (2, 64, 64), (3, 1, 20)],
    "bfloat16": [(136, 1, 1), (3, 32, 32), (7, 2, 2)],
    "float32": [(19, 1, 1), (6, 1, 2), (5, 8, 8), (2, 20, 12), (2, 17, 3)],
    "tf32": [(12, 4, 4)],
    "float64": [(3, 1, 1), (4, 5, 6), (2, 16, 4)],
}
"""Groups, and the input and output channels of each."""
MORE_SPLITS = [
    (128, 1, 1),
    (32, 2, 2),
    (16, 4, 4),
    (2, 8, 8),
    (12, 16, 16),
    (5, 7, 9),
    (3, 48, 24),
    (67, 1, 3),
]
CASES = [
    *(pytest.param(name, split, id=f"{name}-{split}") for name, splits in SPLITS.items() for split in splits),
    *(
        pytest.param(name, split, id=f"{name}-{split}", marks=pytest.mark.real_gpu)
        for name in ("float16", "float32")
        for split in MORE_SPLITS
    ),
]


def definition(features, weights, gradient, book):
    """The output and both gradients in float64. No product is made of two groups' channels."""
    groups = features.shape[1] // weights.shape[1]
    x, w, dy = (
        each.astype(np.float64).reshape(*each.shape[:-1], groups, -1)
        for each in (features, weights, gradient)
    )
    y, dx, dw = map(np.zeros_like, (dy, x, w))
    for k, (sources, targets) in enumerate(np.split(book.rulebook, book.offsets[1:-1], axis=1)):
        y[targets] += np.einsum("pgi,igo->pgo", x[sources], w[k])
        dx[sources] += np.einsum("pgo,igo->pgi", dy[targets], w[k])
        dw[k] = np.einsum("pgi,pgo->igo", x[sources], dy[targets])
    return y.reshape(gradient.shape), dx.reshape(features.shape), dw.reshape(weights.shape)


class Layer:
    def __init__(self, request, precision, split, geometry=None, scene=None):
        geometry = geometry or {"kernel": (3, 1, 3), "subm": True}
        count, side = (45, 4) if request.config.getoption("--emulate-gpu") else (1500, 13)
        self.rng, (self.groups, inputs, outputs) = np.random.default_rng(0), split
        coords, _, shape = scene or (random_voxels(self.rng, count, 2, (side,) * 3), 2, (side,) * 3)
        self.book = voxtool.rulebook(coords, shape, **geometry)
        self.options = {"groups": self.groups, "tf32": precision == "tf32"}
        shapes = (
            (self.book.num_inputs, self.groups * inputs),
            (len(self.book.counter), inputs, self.groups * outputs),
            (self.book.num_outputs, self.groups * outputs),
        )
        self.operands = [self.rng.normal(size=shape).astype(dtype_of(precision)) for shape in shapes]
        self.features, self.weights, self.gradient = self.operands

    def run(self, backend):
        features, weights, gradient = map(backend.put, self.operands)
        output = voxtool.conv(features, weights, self.book, **self.options).features
        gradients = voxtool.conv_gradients(features, weights, self.book, gradient, **self.options)
        return [backend.get(each) for each in (output, *gradients)]

    def check(self, backend, tolerance):
        found = self.run(backend)
        for ours, expected in zip(found, definition(*self.operands, self.book), strict=True):
            assert ours.dtype == self.features.dtype
            assert relative_error(ours, expected) < tolerance
        return found


@pytest.mark.parametrize(("precision", "split"), CASES)
def test_the_definition_holds_and_a_nan_stays_in_its_group(request, backend, precision, split):
    layer = Layer(request, precision, split)
    clean = layer.check(backend, TOLERANCES[precision])
    for rows in layer.features, layer.gradient:
        rows[3, 0], rows[-2, -1] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expected = definition(*layer.operands, layer.book)
    for ours, before, wanted in zip(layer.run(backend), clean, expected, strict=True):
        sound = np.isfinite(wanted)
        assert sound.any()
        assert_same_bits(ours[sound], before[sound])
        assert not np.isfinite(ours[~sound].astype(np.float64)).any()
        if wanted.ndim == 2:  # An infinity keeps its sign.
            np.testing.assert_array_equal(ours[~sound].astype(np.float64), wanted[~sound])


@pytest.mark.parametrize("split", [(8, 1, 1), (2, 8, 8)], ids=str)
@pytest.mark.parametrize(
    "geometry",
    [{"kernel": (5, 3, 3), "subm": True}, {"kernel": 3, "stride": 2}, {"kernel": 1, "subm": True}],
    ids=["two windows", "strided", "one offset"],
)
def test_other_kernels(request, backend, geometry, split):
    Layer(request, "float32", split, geometry).check(backend, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "split"), [("float16", (8, 8, 8)), ("float32", (2, 8, 8)), ("float32", (8, 1, 1))], ids=str
)
def test_a_rows_bits_do_not_depend_on_the_order_of_the_rows(request, precision, split):
    """Sorted rows are read in ranges, and shuffled ones one by one."""
    backend, geometry = Backend("cuda"), {"kernel": 3, "subm": True}
    coords, batch, shape = shell(10 if request.config.getoption("--emulate-gpu") else 64)
    layer = Layer(request, precision, split, geometry, (coords, batch, shape))
    order = layer.rng.permutation(len(coords))
    shuffled = Layer(request, precision, split, geometry, (coords[order], batch, shape))
    shuffled.features[:], shuffled.gradient[:] = layer.features[order], layer.gradient[order]
    found = (each.check(backend, TOLERANCES[precision])[:2] for each in (layer, shuffled))
    for in_order, out_of_order in zip(*found, strict=True):
        assert_same_bits(in_order[order], out_of_order)


@pytest.mark.real_gpu
@pytest.mark.parametrize("split", [(16, 1, 1), (2, 8, 8)], ids=str)
@pytest.mark.parametrize(("kernel", "side"), [(7, 32), (3, 160)], ids=["many offsets", "many rows"])
def test_long_sums_of_one_sign_are_precise_and_repeat(request, kernel, side, split):
    layer = Layer(request, "float32", split, {"kernel": kernel, "subm": True}, shell(side))
    for each in layer.operands:
        np.abs(each, out=each)
    for first, again in zip(layer.check(Backend("cuda"), 1e-5), layer.run(Backend("cuda")), strict=True):
        assert_same_bits(first, again)


@pytest.mark.parametrize("scale", [1e-34, 1e30])
def test_float32_is_precise_at_any_magnitude(request, backend, scale):
    layer = Layer(request, "float32", (2, 8, 8))
    layer.features *= np.float32(scale)
    layer.weights *= np.float32(scale**-0.5)
    layer.gradient *= np.float32(scale**-0.25)
    layer.check(backend, 1e-5)


@pytest.mark.parametrize("split", [(8, 1, 1), (4, 8, 4), (2, 64, 8)], ids=str)
def test_a_bias_and_arrays_of_any_strides(request, backend, split):
    layer = Layer(request, "float16", split)
    bias = layer.rng.normal(size=layer.weights.shape[2])
    features = backend.put(layer.features.repeat(2, 1))[:, ::2]
    weights = backend.put(np.ascontiguousarray(layer.weights.transpose(2, 0, 1))).transpose(1, 2, 0)
    found = voxtool.conv(features, weights, layer.book, bias=backend.put(bias), groups=layer.groups)
    expected = definition(*layer.operands, layer.book)[0] + bias
    assert relative_error(backend.get(found.features), expected) < 1e-3


@pytest.mark.parametrize(("inputs", "outputs"), [(0, 4), (4, 0)])
def test_no_channels(backend, inputs, outputs):
    book = voxtool.rulebook([[0, 0], [0, 1]], kernel=3, subm=True)
    features, weights = backend.put(np.ones((2, inputs))), backend.put(np.ones((3, inputs // 2, outputs)))
    assert (
        backend.get(voxtool.conv(features, weights, book, groups=2).features).tolist() == [[0] * outputs] * 2
    )
    gradients = voxtool.conv_gradients(features, weights, book, backend.put(np.ones((2, outputs))), groups=2)
    assert backend.get(gradients.features).tolist() == [[0] * inputs] * 2
    assert gradients.weights.shape == weights.shape


@pytest.mark.parametrize(
    ("shape", "groups", "message"),
    [
        ((3, 2, 6), 1, "or use groups=3"),
        ((3, 6, 6), 2, r"in 2 groups needs weights of shape \(3, 3, Cout\)"),
        ((3, 2, 4), 3, "4 output channels do not split into 3 groups"),
        ((3, 1, 4), 4, "6 input and"),
        ((3, 6, 6), 0, "groups"),
        ((3, 3, 6), 2.5, "groups"),
        ((3, 3), 2, "needs weights of shape"),
    ],
)
def test_groups_that_do_not_fit_are_refused(shape, groups, message):
    book = voxtool.rulebook([[0, 0], [0, 1]], kernel=3, subm=True)
    with pytest.raises(voxtool.VoxtoolError, match=message):
        voxtool.conv(np.ones((2, 6)), np.ones(shape), book, groups=groups)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "precision", "split"),
    [
        (0, "float16", (16, 1, 1)),
        (0, "float16", (4, 8, 8)),
        (0, "float32", (3, 4, 2)),
        (0, "float16", (2, 64, 64)),
        (75, "float16", (4, 8, 8)),
        (75, "bfloat16", (4, 8, 8)),
    ],
    ids=str,
)
def test_plans_honour_counts_orders_and_terms(request, architecture, precision, split):
    from voxtool.backends.cuda import runtime, streams
    from voxtool.ops.conv.cuda import plans
    from voxtool.ops.conv.cuda.layers import layer_plans

    layer, card, held = Layer(request, precision, split), plans.card_of(0), []
    if architecture:
        card = CARDS[0]._replace(target="" if request.config.getoption("--emulate-gpu") else "compute_75")

    def put(array):
        held.append(runtime.upload(array))
        return held[-1].data.ptr

    (rows, width), (offsets, inputs, channels) = layer.features.shape, layer.weights.shape
    kind, stream, single = plans.TYPES[precision], streams.current_stream(), plans.TYPES["float32"]
    plan = layer_plans(card, precision, offsets, width, channels, layer.groups)
    # Past the count, the table names real rows, and the gradient holds NaNs.
    table = np.zeros((offsets, rows + 40), np.int32)
    table[:, :rows] = voxtool.rulebook(
        layer.book.coords, kernel=(3, 1, 3), subm=True, layout="table"
    ).pair_fwd
    order = np.concatenate([layer.rng.permutation(rows), np.arange(rows, rows + 40)]).astype(np.int32)
    view = plans.TableView(put(table), rows + 40, rows, rows + 40, row_count=put(np.int32([rows])))
    features, strides = plans.RowsView(put(layer.features), kind, width), (inputs * channels, channels, 1)
    sums, _, of_weights = definition(*layer.operands, layer.book)

    scale, bias = layer.rng.normal(size=(2, channels)).astype(np.float32)
    output = runtime.upload(np.full((rows + 40, channels + 8), np.nan, layer.features.dtype))
    plan.convolve(
        stream,
        view._replace(address=put(table[:, order]), order=put(order)),
        features,
        plans.WeightsView(put(layer.weights), kind, *strides),
        (output.data.ptr, channels + 8),
        (put(bias), single),
        (put(scale), single),
        (put(layer.gradient), channels),
        True,
    )
    found, expected = output.get().astype(np.float64), sums * scale + bias + layer.gradient.astype(np.float64)
    assert relative_error(found[:rows, :channels], np.maximum(expected, 0)) < TOLERANCES[precision]
    assert np.isnan(found[rows:]).all()
    assert np.isnan(found[:, channels:]).all()

    gradient = np.vstack([layer.gradient, np.full((40, channels), np.nan, layer.gradient.dtype)])
    result = runtime.upload(np.full(layer.weights.shape, np.nan, np.float32))
    operands = put(layer.book.counter), features, plans.RowsView(put(gradient), kind, channels)
    plan.weight_gradient(stream, view, *operands, plans.WeightsView(result.data.ptr, single, *strides))
    assert relative_error(result.get(), of_weights) < 1e-5
