"""A model's operations in NumPy. 16-bit values stay in float32, and only casts and outputs are rounded."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from voxtool.core.dtypes import parse_dtype
from voxtool.host.memory import check_host_memory
from voxtool.networks.levels import build_steps
from voxtool.networks.model import (
    FLOATS,
    AcrossChannels,
    Concatenation,
    Convolution,
    Densifying,
    Elementwise,
    Model,
    Operation,
    Pooling,
    Selection,
    Value,
    working_type,
    writes,
)
from voxtool.ops.conv.cpu import conv
from voxtool.ops.rulebook import Level, Rulebook
from voxtool.ops.rulebook.layouts import pair_lists


def _erf(x: np.ndarray) -> np.ndarray:
    """NumPy has none. Abramowitz and Stegun's 7.1.26 is within 1.5e-7, which is enough for float32."""
    if x.dtype == np.float64:
        return np.vectorize(math.erf, [np.float64])(x)
    t = 1 / (1 + 0.3275911 * abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return np.copysign(1 - series * np.exp(-x * x), x)


_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "tanh")},
    **{name: getattr(np, name) for name in ("add", "multiply", "divide", "maximum", "minimum", "power")},
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "log_sigmoid": lambda a: np.minimum(a, 0) - np.log1p(np.exp(-abs(a))),
    "relu": lambda a: np.maximum(a, 0),
    "selu": lambda a: 1.0507009873554805 * np.where(a > 0, a, 1.6732632423543772 * np.expm1(a)),
    "gelu": lambda a: a / 2 * (1 + _erf(a * math.sqrt(0.5))),
    "gelu_tanh": lambda a: a / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a * a * a))),
    "silu": lambda a: a / (1 + np.exp(-a)),
    "mish": lambda a: a * np.tanh(np.log1p(np.exp(a))),
    "hardsigmoid": lambda a: np.clip(a + 3, 0, 6) / 6,
    "hardswish": lambda a: a * np.clip(a + 3, 0, 6) / 6,
    "leaky_relu": lambda a, slope: np.where(a > 0, a, a * slope),
    "multiply_add": lambda a, b, c: a * b + c,
    "clamp": np.clip,
    "elu": lambda a, alpha, scale: np.where(a > 0, a, alpha * np.expm1(a * scale)),
    "softplus": lambda a, beta, limit: np.where(a * beta > limit, a, np.log1p(np.exp(a * beta)) / beta),
}


@np.errstate(all="ignore")
def run(model: Model, first: Level, features: np.ndarray) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
    """The outputs for the input's level and features, and each level's coordinates."""
    state = _State(model, first)
    arrays = state.arrays
    arrays[model.features] = features.astype(model.features.dtype, copy=False)
    for operation, finished in model.with_last_uses():
        (result,), dtype = writes(operation), np.dtype(working_type(operation))
        shape = state.rows(result), result.channels
        check_host_memory(math.prod(shape) * dtype.itemsize, f"{shape[0]:,} rows of {shape[1]:,} channels")
        found = state.compute(operation, dtype)
        arrays[result] = found if found.shape == shape else np.broadcast_to(found, shape).copy()
        for value in finished:
            del arrays[value]
    outputs = [
        arrays[each]
        .astype(parse_dtype(each.dtype), order="C", copy=each == model.features)
        .reshape(each.shape if each.level is None else (state.rows(each), *each.shape))
        for each in model.outputs
    ]
    return outputs, {number: level.coords for number, level in state.levels.items()}


class _State:
    """One run's rulebooks, and its values as `[rows, channels]`."""

    def __init__(self, model: Model, first: Level) -> None:
        self.books, self.levels = build_steps(model.steps, first, "pairs")
        self.arrays: dict[Value, np.ndarray] = {}

    def rows(self, value: Value) -> int:
        return value.shape[0] if value.level is None else len(self.levels[value.level].coords)

    def compute(self, operation: Operation, dtype: np.dtype) -> np.ndarray:
        def get(operand: Value | np.ndarray) -> np.ndarray:
            return (self.arrays[operand] if isinstance(operand, Value) else operand).astype(dtype, copy=False)

        match operation:
            case Convolution():
                return self._convolve(operation, get)
            case Pooling():
                return _pool(operation, get(operation.source), self.books[operation.step])
            case Concatenation():
                return np.concatenate([get(each) for each in operation.sources], axis=1)
            case Densifying():
                return _densify(operation, get(operation.source), self.levels[operation.source.level or 0])
            case Elementwise(function="copy"):
                return get(operation.operands[0]).astype(parse_dtype(operation.result.dtype))
            case Elementwise():
                return _FUNCTIONS[operation.function](*map(get, operation.operands))
            case AcrossChannels():
                return _across_channels(operation, get(operation.source))
            case Selection():
                return get(operation.source).take(operation.channels, axis=1)
        raise TypeError("Only a plan can run another library's operations.")

    def _convolve(self, layer: Convolution, get: Callable[[Any], np.ndarray]) -> np.ndarray:
        x = get(layer.source)
        if layer.step is None:
            y = x @ get(layer.weight[0])
        else:
            y = conv(x, layer.weight, None, self.books[layer.step], x.dtype, False)
        if layer.scale is not None:
            y *= get(layer.scale)
        for term in (layer.shift, layer.residual):
            if term is not None:
                y += get(term)
        return np.maximum(y, 0, out=y) if layer.relu else y


def _pairs(book: Rulebook) -> Iterator[np.ndarray]:
    """Each offset's input rows and output rows. No output is named twice by one offset."""
    pairs, offsets = pair_lists(book)
    return (pairs[:, begin:end] for begin, end in pairwise(offsets.tolist()))


def _pool(pooling: Pooling, x: np.ndarray, book: Rulebook) -> np.ndarray:
    combine = np.add if pooling.reduction in ("sum", "mean") else np.maximum
    y = np.full(
        (book.num_outputs, x.shape[1]), -np.inf if pooling.reduction.endswith("maximum") else 0, x.dtype
    )
    counts = np.zeros((len(y), 1), x.dtype)
    for sources, targets in _pairs(book):
        y[targets] = combine(y[targets], x[sources])
        counts[targets] += 1
    return np.where(counts, y / counts.clip(1) if pooling.reduction == "mean" else y, 0)


def _densify(densifying: Densifying, x: np.ndarray, level: Level) -> np.ndarray:
    sizes, axes, result = (*level.extents, x.shape[1]), densifying.axes, densifying.result
    dense = np.zeros([sizes[axis] for axis in axes], x.dtype)
    dense.transpose(np.argsort(axes))[tuple(level.coords.T)] = x
    return dense.reshape(result.shape[0], result.channels)


def _across_channels(operation: AcrossChannels, x: np.ndarray) -> np.ndarray:
    match operation.function:
        case "layer_norm":
            y = x - x.mean(1, keepdims=True)
            y /= np.sqrt((y * y).mean(1, keepdims=True) + operation.epsilon)
            if operation.scale is not None:
                y *= operation.scale.astype(y.dtype)
            return y if operation.shift is None else y + operation.shift.astype(y.dtype)
        case "softmax" | "log_softmax":
            powers = np.exp(y := x - x.max(1, keepdims=True))
            total = powers.sum(1, keepdims=True)
            return powers / total if operation.function == "softmax" else y - np.log(total)
        case "norm":
            return np.linalg.norm(x, axis=1, keepdims=True)
        case "argmax" | "class":
            if FLOATS[operation.source.dtype] == 2:  # Rounding can tie, as it does in the output.
                x = x.astype(parse_dtype(operation.source.dtype)).astype(x.dtype)
            found = x.argmax(axis=1, keepdims=True)
            if operation.function == "class":
                found[~np.isfinite(np.take_along_axis(x, found, axis=1))] = -1
            return found
    return getattr(x, operation.function)(axis=1, keepdims=True)
