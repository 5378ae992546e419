"""Every tile that a rule can choose, for every kind of card, through the plans that the torch layers use."""

from functools import partial
from itertools import product

import numpy as np
import pytest

from tests.helpers.convolutions import CARDS, TOLERANCES, dtype_of, relative_error, tiles_of
from voxtool.ops.conv import tiles

pytestmark = pytest.mark.gpu


def cases(*rules):
    """Each tile in float16, on the first card that chooses it, and the square ones in the other types.

    On sm_90, the weight gradient has tiles of its own in float32, so those are all there too.
    """
    found = {}
    for rule, card, precision in product(rules, CARDS, TOLERANCES):
        for channels, tile in tiles_of(rule, card, precision):
            square, oldest = channels[0] == channels[1], card.architecture < 80
            split = precision == "float32" and card.architecture == 90 and rule is tiles.gradient_tile
            if square or split or (precision == "float16" and not oldest):
                found.setdefault(
                    (oldest and precision != "float64", precision, tile), (card, precision, channels, tile)
                )
    # The emulator is slow, and the same code serves many tiles.
    kinds = {(case[1], case[3][0], type(case[3])): case for case in found.values() if case[2][0] in (20, 70)}
    return [
        pytest.param(
            *case,
            id=f"sm_{case[0].architecture}-{case[1]}-{'-'.join(map(str, case[3]))}",
            marks=[]
            if case in kinds.values() or (case[1] == "float16" and case[0].architecture == 90)
            else pytest.mark.real_gpu,
        )
        for case in found.values()
    ]


class Layer:
    """A random table, with stretches of rows that lack whole offsets, and operands for it."""

    def __init__(self, request, card, precision, channels, offsets, emulated_outputs=150):
        from voxtool.backends.cuda import runtime, streams
        from voxtool.ops.conv.cuda import plans

        emulated = request.config.getoption("--emulate-gpu")
        here = plans.card_of(0)
        if card.architecture > here.architecture or (card.architecture == 90 != here.architecture):
            pytest.skip(f"needs sm_{card.architecture}")
        target = "" if emulated or card.architecture == here.architecture else f"compute_{card.architecture}"
        self.card = card._replace(target=target, multiprocessors=here.multiprocessors)
        self.plans, self.put, self.stream = plans, runtime.upload, streams.current_stream()
        self.rng, self.dtype, self.precision = np.random.default_rng(0), dtype_of(precision), precision
        self.inputs, self.outputs = (90, emulated_outputs) if emulated else (3000, 5001)
        offsets = min(offsets, 4) if emulated and max(channels) > 64 else offsets
        chance = self.rng.choice([0, 0.2, 1], (offsets, self.outputs // 50 + 1)).repeat(50, 1)[
            :, : self.outputs
        ]
        rows = self.rng.integers(self.inputs, size=chance.shape)
        self.table = np.where(self.rng.random(chance.shape) < chance, rows, -1).astype(np.int32)
        self.features = self.normal(self.inputs, channels[0])
        self.gathered = np.vstack([self.features.astype(np.float64), np.zeros(channels[0])])[self.table]
        self.shape, self.held = (offsets, *channels), []
        self.on_gpu = plans.TableView(self.address(self.table), self.outputs, self.inputs, self.outputs)

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype(self.dtype)

    def address(self, array):
        self.held.append(self.put(array))
        return self.held[-1].data.ptr

    def padded(self, array):
        rows = self.plans.RowsView(self.address(array), self.plans.TYPES[self.precision], array.shape[1])
        padding = self.plans.PaddingPlan(self.card, self.precision, array.shape[1])
        address, pitch, owner = padding.usable(self.stream, rows, len(array))
        self.held.append(owner)
        return address, pitch


@pytest.mark.parametrize(
    ("card", "precision", "channels", "tile"),
    cases(tiles.forward_tiles, partial(tiles.forward_tiles, offsets=29)),
)
def test_forward_with_scale_bias_residual_and_relu(request, card, precision, channels, tile):
    if isinstance(tile, tiles.Stationary):
        layer = Layer(request, card, precision, channels, offsets=27, emulated_outputs=700)
    else:
        layer = Layer(request, card, precision, channels, offsets=29)
    plans, (offsets, _, width), on = layer.plans, layer.shape, layer.stream.handle
    weights, residual = layer.normal(width, offsets, channels[0]), layer.normal(layer.outputs, width)
    scale, bias = layer.rng.normal(size=(2, width)).astype(np.float32)
    sums = np.einsum("kri,oki->ro", layer.gathered, weights.astype(np.float64), optimize=True)
    expected = np.maximum(sums * scale + bias + residual.astype(np.float64), 0)

    plan = plans.ForwardPlan(layer.card, precision, *layer.shape, tile)
    if isinstance(tile, tiles.Persistent):  # Each block must take several tiles.
        plan._most_blocks = layer.outputs // 1500 + 1
    packed = layer.address(np.full(plan.packed_bytes, 0xFF, np.uint8))
    strided = plans.WeightsView(
        layer.address(weights), plans.TYPES[precision], channels[0], 1, offsets * channels[0]
    )
    plan.pack(on, strided, packed, *((layer.address(each), plans.TYPES["float32"]) for each in (bias, scale)))
    # The last rows do not exist, by a count on the GPU, and the output is a part of wider rows.
    rows = layer.outputs - 7
    table = layer.on_gpu._replace(row_count=layer.address(np.int32([rows])))
    output = layer.put(np.full((layer.outputs, width + 8), np.nan, layer.dtype))
    stores = output.data.ptr, width + 8, layer.address(residual), width, True
    plan.enqueue(on, table, *layer.padded(layer.features), packed, *stores)
    found = output.get().astype(np.float64)
    assert relative_error(found[:rows, :width], expected[:rows]) < TOLERANCES[precision]
    assert np.isnan(found[rows:]).all()
    assert np.isnan(found[:, width:]).all()


@pytest.mark.real_gpu
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    "channels", [(20, 27), (32, 32), (64, 64), (96, 96), (128, 128), (128, 256)], ids=str
)
@pytest.mark.parametrize("card", [each for each in CARDS if each.architecture in (80, 90)])
def test_a_layers_tiles_give_the_same_bits(request, card, channels, precision):
    """The generated C chooses among them without knowing the size of the card."""
    layer, found = Layer(request, card, precision, channels, 27), set()
    plans, on = layer.plans, layer.stream.handle
    strides = channels[0] * channels[1], channels[1], 1
    weights = plans.WeightsView(layer.address(layer.normal(*layer.shape)), plans.TYPES[precision], *strides)
    for tile in tiles.forward_tiles(card, precision, *channels).values():
        plan = plans.ForwardPlan(layer.card, precision, *layer.shape, tile)
        plan.pack(on, weights, packed := layer.address(np.zeros(plan.packed_bytes, np.uint8)))
        output = layer.put(np.zeros((layer.outputs, channels[1]), layer.dtype))
        plan.enqueue(on, layer.on_gpu, *layer.padded(layer.features), packed, output.data.ptr, channels[1])
        found.add(output.get().tobytes())
    assert len(found) == 1


@pytest.mark.parametrize(("card", "precision", "channels", "tile"), cases(tiles.gradient_tile))
def test_weight_gradient(request, card, precision, channels, tile):
    layer = Layer(request, card, precision, channels, 5)
    plans, gradient = layer.plans, layer.normal(layer.outputs, channels[1])
    rows = layer.outputs - 7  # The last rows do not exist, by a count on the GPU.
    table, gradient[rows:] = layer.on_gpu._replace(row_count=layer.address(np.int32([rows]))), np.nan
    expected = layer.gathered[:, :rows].transpose(0, 2, 1) @ gradient[:rows].astype(np.float64)

    plan = plans.GradientPlan(layer.card, precision, *layer.shape, tile)
    scratch = layer.address(np.full(plan.scratch_bytes(layer.outputs), 0xFF, np.uint8))
    operands = *layer.padded(layer.features), *layer.padded(gradient)
    for counter in (layer.table >= 0).sum(1), layer.rng.choice([-(2**31), -1, 0, 1], len(layer.table)):
        result = layer.put(np.full(layer.shape, np.nan))
        strided = plans.WeightsView(
            result.data.ptr, plans.TYPES["float64"], channels[0] * channels[1], channels[1], 1
        )
        plan.enqueue(
            layer.stream.handle,
            table,
            layer.address(counter.astype(np.int32)),
            *operands,
            scratch,
            strided,
        )
        assert relative_error(result.get(), expected) < TOLERANCES[precision]
