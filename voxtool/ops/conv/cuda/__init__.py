"""Convolution on the GPU, for CuPy arrays. layers.py chooses the launches."""

from typing import Any

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.numbers import as_floats, dtype_code
from voxtool.backends.cuda.streams import Stream, current_stream
from voxtool.core.dtypes import kind_of
from voxtool.core.results import Array
from voxtool.ops.conv.blocks import groups_of
from voxtool.ops.conv.cuda import plans
from voxtool.ops.conv.cuda.layers import Plans, layer_plans
from voxtool.ops.conv.cuda.plans import RowsView, WeightsView
from voxtool.ops.conv.cuda.tables import CheckedTable, table_of
from voxtool.ops.rulebook import Rulebook

_FLOAT32 = np.dtype(np.float32)


def _too_narrow(dtype: np.dtype, *arrays: Array) -> bool:
    """Whether rounding integers to `dtype` before the product could change them, or make them infinite."""
    return dtype.itemsize == 2 and any(
        kind_of(array.dtype) != "f" and array.dtype.itemsize > 1 for array in arrays
    )


def _floats(array: Array, dtype: np.dtype) -> Array:
    """The kernels read floats of any type and strides, so only other numbers are converted."""
    return array if kind_of(array.dtype) == "f" else as_floats(array, np.dtype(f"f{max(dtype.itemsize, 4)}"))


def _strided(array: Array) -> tuple[Any, ...]:
    return array.data.ptr, dtype_code(array.dtype), *(stride // array.itemsize for stride in array.strides)


def _plans(stream: Stream, dtype: np.dtype, tf32: bool, *layer: Any) -> Plans:
    precision = "tf32" if tf32 and dtype == np.float32 else dtype.type.__name__
    return layer_plans(plans.card_of(stream.gpu), precision, *layer)


def _apply(
    stream: Stream,
    layer: Plans,
    table: CheckedTable,
    rows: RowsView,
    weights: WeightsView,
    output: Array,
    bias: tuple[int, int] = plans.NO_VECTOR,
) -> None:
    least_rows, in_regions = layer.sorting
    view = table.sorted(stream, in_regions) if len(output) >= least_rows else table.plain
    layer.convolve(stream, view, rows, weights, (output.data.ptr, output.shape[1]), bias)


def conv(
    features: Array, weights: Array, bias: Array | None, book: Rulebook, dtype: np.dtype, tf32: bool
) -> Array:
    """The output features. The GPU may still be writing them."""
    if _too_narrow(dtype, features, weights):
        return as_floats(conv(features, weights, bias, book, _FLOAT32, False), dtype)
    stream = current_stream()
    table, output = table_of(stream, book), runtime.empty((book.num_outputs, weights.shape[2]), dtype)
    if not output.size:
        return output
    if not features.shape[1]:  # The kernels need a channel, and one of zeros adds nothing.
        features = runtime.filled((len(features), 1), dtype)
        weights = runtime.filled((len(weights), 1, weights.shape[2]), dtype)
    features, weights = _floats(features, dtype), _floats(weights, dtype)
    added = plans.NO_VECTOR
    if bias is not None:
        bias = runtime.contiguous(_floats(bias, dtype))
        added = bias.data.ptr, dtype_code(bias.dtype)
    (offsets, group_inputs, out_channels), in_channels = weights.shape, features.shape[1]
    layer = _plans(
        stream, dtype, tf32, offsets, in_channels, out_channels, groups_of(in_channels, group_inputs)
    )
    _apply(
        stream, layer, table, RowsView(*_strided(features)), WeightsView(*_strided(weights)), output, added
    )
    return output


def gradients(
    features: Array, weights: Array, gradient: Array, book: Rulebook, dtype: np.dtype, tf32: bool
) -> tuple[Array, Array]:
    """The gradients of the features and of the weights."""
    if _too_narrow(dtype, features, weights, gradient):
        of_features, of_weights = gradients(features, weights, gradient, book, _FLOAT32, False)
        return as_floats(of_features, dtype), as_floats(of_weights, dtype)
    stream = current_stream()
    forward, backward = table_of(stream, book), table_of(stream, book, True)
    if not features.size or not gradient.size:
        return runtime.filled(features.shape, dtype), runtime.filled(weights.shape, dtype)
    features, weights, gradient = (_floats(array, dtype) for array in (features, weights, gradient))
    (offsets, group_inputs, out_channels), in_channels = weights.shape, features.shape[1]
    groups = groups_of(in_channels, group_inputs)
    inputs, outputs = RowsView(*_strided(features)), RowsView(*_strided(gradient))
    of_features, of_weights = runtime.empty(features.shape, dtype), runtime.empty(weights.shape, dtype)
    _plans(stream, dtype, tf32, offsets, in_channels, out_channels, groups).weight_gradient(
        stream, forward.plain, forward.counter.data.ptr, inputs, outputs, WeightsView(*_strided(of_weights))
    )

    # A submanifold's opposite table is its own, with the offsets in reverse.
    opposite = _plans(stream, dtype, tf32, offsets, out_channels, in_channels, groups, True)
    transposed = WeightsView(*_strided(weights[::-1] if backward is forward else weights)).transposed()
    _apply(stream, opposite, backward, outputs, transposed, of_features)
    return of_features, of_weights
