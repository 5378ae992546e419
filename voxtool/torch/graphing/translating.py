"""From a trace to both passes of a `Training`."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from voxtool.networks.model import FLOATS, Call, Model, Value, writes
from voxtool.networks.model.folding import fold
from voxtool.networks.training import LearnedConvolution, Normalization, Normalized, Training, Weights
from voxtool.networks.training.fusing import fuse
from voxtool.networks.training.gradients import differentiate, has_gradient
from voxtool.ops.batch_norm import STATISTICS
from voxtool.torch.engines.precision import precision_of
from voxtool.torch.freezing.lowering import Lowering
from voxtool.torch.freezing.rules import name_of
from voxtool.torch.freezing.translating import ON_MATRICES, Translator, operator_of
from voxtool.torch.graphing.calls import Autograd

_MOVES = {"reshape", "t", "transpose", "permute", "squeeze", "unsqueeze", "select", "flip", "unbind", "stack"}
"""Operators that only rearrange numbers."""
_LEFT_TO_TORCH = {*ON_MATRICES, "batch_norm", "clamp", "clamp_min", "clamp_max"}
"""At its limits, the gradient of `clamp` is not that of the activation."""


def describe(lowering: Lowering, leaves: Sequence[Value], statistics: Sequence[Value]) -> Training:
    """The model has no extents yet. `statistics` are the trace's last outputs, which are BatchNorm's."""
    outputs = [each for each in lowering.outputs if isinstance(each, Value)]
    calls: list[Any] = fold(lowering.calls, outputs)
    translator = _Translator(calls, None if lowering.features in leaves else lowering.features)
    makers = {value: call for call in calls for value in call.results}
    fused = fuse(fold([each for call in calls for each in translator.operations(call)], outputs), outputs)
    operations = [each if has_gradient(each) else makers[writes(each)[0]] for each in fused]
    own = outputs[: len(outputs) - len(statistics)]
    model = Model(lowering.features, (), lowering.steps.finished(), operations, own)
    return differentiate(model, leaves, Autograd(), statistics)


class _Translator(Translator):
    def __init__(self, calls: Sequence[Call], features: Value | None) -> None:
        """`features` are the input's, if they need no gradient."""
        super().__init__(calls, None)
        self._features = features
        self._makers = {value: call for call in calls for value in call.results}

    def _own(self, name: str, given: dict[str, Any], call: Call) -> Iterator[Any]:
        result = call.results[0]
        is_matrix = result.level is not None and len(result.shape) == 1 and result.dtype in FLOATS
        if name == "convolve":
            yield self._convolution(result, given["x"], given["weight"], given["bias"], given["step"])
        elif name == "normalize_batch":
            if is_matrix:
                yield self._normalization(call.results, given)
        elif name in ("mm", "addmm") and is_matrix and prod(given["mat2"].shape):
            source, bias = (given["mat1"], given["self"]) if name == "addmm" else (given["self"], None)
            is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1
            if is_plain and (bias is None or prod(bias.shape) == result.channels):
                yield self._convolution(result, source, given["mat2"], bias, None)
        elif name not in _LEFT_TO_TORCH:
            yield from super()._own(name, given, call)

    def _normalization(self, results: Sequence[Value], given: dict[str, Any]) -> Normalization:
        rows, mean, variance = results
        dtype = "float64" if rows.dtype == "float64" else "float32"
        statistics = Value(next(self._numbers), dtype, FLOATS[dtype], None, (STATISTICS, rows.channels))
        operands = (given[key] for key in ("x", "weight", "bias", "mean", "variance", "eps"))
        return Normalization(Normalized(rows, mean, variance, statistics), *operands)

    def _convolution(
        self, result: Value, source: Value, weight: Value, bias: Value | None, step: int | None
    ) -> LearnedConvolution:
        """Its kernels take any type, strides and order of offsets, so they go to the parameter itself."""

        def as_weights(value: Value, places: Tensor) -> Weights | None:
            return _weights(value, places[None] if step is None else places.flatten(1, -2).permute(1, 2, 0))

        cast = self._makers.get(source)
        if cast and name_of(operator_of(cast).target) == "_to_copy" and cast.sources == (self._features,):
            # The kernels convert the input's features as they read them, so the cast need not be kept.
            source = cast.sources[0] if cast.sources[0].dtype in FLOATS else source
        weights = as_weights(*self._origin(weight, result.dtype)) or as_weights(weight, _places(weight))
        assert weights
        if bias is not None:
            origin, places = self._origin(bias, result.dtype)
            bias = origin if places.flatten().equal(_places(origin).flatten()) else bias
        return LearnedConvolution(
            result, source, weights, precision_of(getattr(torch, result.dtype)), step, bias
        )

    def _origin(self, value: Value, dtype: str) -> tuple[Value, Tensor]:
        """The value whose numbers this one has, moved or cast to `dtype`, and each number's place there."""
        if (call := self._makers.get(value)) and call.sources:
            name, source = name_of(operator_of(call).target), call.sources[0]
            if name == "_to_copy" and value.dtype == dtype and source.dtype in FLOATS:
                return self._origin(source, dtype)
            if name in _MOVES and (name != "select" or prod(source.shape) == prod(value.shape)):
                origins, places = zip(*(self._origin(each, dtype) for each in call.sources), strict=True)
                if len(set(origins)) == 1:
                    return origins[0], call.function({}, places, [None])[call.results.index(value)]
        return value, _places(value)


def _places(value: Value) -> Tensor:
    count = prod(value.shape)
    dtype = torch.int32 if count < 2**31 else torch.int64
    return torch.arange(count, dtype=dtype, device="cpu").view(value.shape)


def _weights(value: Value, places: Tensor) -> Weights | None:
    """The `Weights` that read `value` at these places, if there are any that read each number once."""
    if places.numel() != prod(value.shape):
        return None
    starts, order = places[:, 0, 0].sort()
    lines = starts, places[0, :, 0], places[0, 0]
    strides = tuple(int(line[:2].diff().sum()) for line in lines)
    # Strides leave no gap and no overlap if each is the size of a block of the axes with smaller ones.
    size, shape = 1, tuple(places.shape)
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride != size:
            return None
        size *= length
    order = order.argsort()
    if not _places(value).as_strided(shape, strides)[order].equal(places):
        return None
    return Weights(value, shape, strides, () if starts.equal(places[:, 0, 0]) else tuple(order.tolist()))
