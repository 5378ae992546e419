"""Turning calls of torch's operators into a model's own operations, which skip a buffer's unused rows."""

from collections.abc import Iterator, Sequence
from itertools import count
from math import inf, isclose, prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from voxtool.networks.model import (
    FLOATS,
    AcrossChannels,
    Call,
    Concatenation,
    Convolution,
    Densifying,
    Elementwise,
    Operation,
    Pooling,
    Selection,
    Value,
    writes,
)
from voxtool.torch.engines.precision import precision_of
from voxtool.torch.freezing.lowering import Operator
from voxtool.torch.freezing.rules import name_of

_SAME_NAME = {
    *("abs", "exp", "log", "sqrt", "tanh", "sigmoid", "log_sigmoid", "relu", "silu", "mish", "hardsigmoid"),
    "hardswish",
}
_RESHAPES = {"reshape", "view", "squeeze", "unsqueeze"}
_SELECTIONS = {"slice", "select", "index", "index_select", "flip", "split", "split_with_sizes", "unbind"}
_ROW_FUNCTIONS = {
    **{name: name for name in ("sum", "mean", "argmax")},
    **{"_softmax": "softmax", "_log_softmax": "log_softmax", "amax": "max", "max": "max"},
    **{"linalg_vector_norm": "norm", "native_layer_norm": "layer_norm"},
}
_SELU = 1.6732632423543772, 1.0507009873554805


def translate(calls: Sequence[Call], grids: dict[int, tuple[int, ...]] | None = None) -> list[Operation]:
    """The same results, with a `Call` only where the model has no operation of its own.

    Dense tensors are left to torch, which is quicker on them, unless each level's extents are given.
    """
    translator = Translator(calls, grids)
    return [operation for call in calls for operation in translator.operations(call)]


def operator_of(call: Call) -> Operator:
    """The torch operator that a call runs."""
    assert isinstance(call.function, Operator)
    return call.function


class Translator:
    def __init__(self, calls: Sequence[Call], grids: dict[int, tuple[int, ...]] | None) -> None:
        self._grids, self._dense = grids, dict[Value, Densifying]()
        self._numbers = count(1 + max((value.number for call in calls for value in call.results), default=0))

    def operations(self, call: Call) -> list[Operation]:
        """What does the call's work. It stays for any results that nothing else makes, such as statistics."""
        operator = operator_of(call)
        own = list(self._own(name_of(operator.target), operator.arguments, call))
        self._dense |= {each.result: each for each in own if isinstance(each, Densifying)}
        made = {value for each in own for value in writes(each)}
        if not made or made.issuperset(call.results):
            return own or [call]
        rest = (self._another(each, each.dtype) if each in made else each for each in call.results)
        return [*own, call._replace(results=tuple(rest))]

    def _another(self, like: Value, dtype: str) -> Value:
        itemsize = getattr(torch, dtype).itemsize
        return Value(next(self._numbers), dtype, itemsize, like.level, like.shape)

    def _own(self, name: str, given: dict[str, Any], call: Call) -> Iterator[Operation]:
        result, sources = call.results[0], call.sources
        if operator_of(call).target.namespace == "voxtool":
            yield _layer(name, given, result)
        elif any(min(each.shape, default=1) < 1 for each in (*sources, *call.results)):
            return
        elif result.level is not None and len(result.shape) == 1 and name == "cat":
            yield from self._concatenation(result, given["tensors"])
        elif not all(each.dtype in FLOATS for each in sources):
            return
        elif result.level is not None and sources and len(sources[0].shape) == 1 and name in ON_MATRICES:
            yield from _on_matrix(name, given, call)
        elif sources and sources[0] in self._dense and self._grids and name in _REARRANGEMENTS:
            yield from self._rearranged(name, given, result, self._dense[sources[0]])
        elif result.dtype in FLOATS and (result.level is not None or (self._grids and sources)):
            function, *arguments = _elementwise(name, given) or (None,)
            operands = [_operand(each, result, name in _RESHAPES) for each in arguments]
            if function and not any(each is None for each in operands):
                yield Elementwise(result, function, tuple(operands))

    def _concatenation(self, result: Value, parts: Sequence[Value]) -> Iterator[Operation]:
        if all(part.dtype in FLOATS for part in parts) or all(part.dtype == result.dtype for part in parts):
            casts = {part: self._another(part, result.dtype) for part in parts if part.dtype != result.dtype}
            yield from (Elementwise(cast, "copy", (part,)) for part, cast in casts.items())
            yield Concatenation(result, tuple(casts.get(part, part) for part in parts))

    def _rearranged(
        self, name: str, given: dict[str, Any], result: Value, dense: Densifying
    ) -> Iterator[Densifying]:
        """`dense()`, scattered straight into another shape or order."""
        if name in _RESHAPES:
            yield dense._replace(result=result)
            return
        assert self._grids
        sizes = (*self._grids[dense.source.level or 0], dense.source.channels)
        order = list(range(len(dense.result.shape)))
        if name == "permute":
            order = [order[axis] for axis in given["dims"]]
        else:
            order[given["dim0"]], order[given["dim1"]] = order[given["dim1"]], order[given["dim0"]]
        groups: list[list[int]] = []  # The axes that reshapes have merged into each of the tensor's.
        waiting = list(dense.axes)
        for size in dense.result.shape:
            groups.append(group := [] if groups else [waiting.pop(0)])
            while waiting and prod(sizes[axis] for axis in group) < size:
                group.append(waiting.pop(0))
            if prod(sizes[axis] for axis in group) != size:
                return
        yield Densifying(result, dense.source, (*(axis for n in order for axis in groups[n]), *waiting))


ON_MATRICES = {"mm", "addmm", *_SELECTIONS, *_ROW_FUNCTIONS}
_REARRANGEMENTS = {"permute", "transpose", *_RESHAPES}


def _on_host(tensor: Tensor) -> np.ndarray:
    """NumPy has no bfloat16, which float32 holds exactly."""
    return tensor.to("cpu", torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype).numpy()


def _exact(tensor: Tensor | None) -> Any:
    return None if tensor is None else _on_host(tensor).astype(np.float64)


def _convolution(result: Value, source: Value, weight: Tensor, bias: Any, step: int | None) -> Convolution:
    dtype = getattr(torch, result.dtype)
    shift = None if bias is None else _on_host(bias.expand(1, *result.shape)[0])
    return Convolution(result, source, _on_host(weight), precision_of(dtype), step, shift)


def _layer(name: str, given: dict[str, Any], result: Value) -> Operation:
    """One of voxtool's operators."""
    if name == "convolve":
        weight = given["weight"].flatten(1, -2).permute(1, 2, 0)
        return _convolution(result, given["x"], weight, given["bias"], given["step"])
    if name == "pool":
        return Pooling(result, given["x"], given["step"], given["reduction"])
    *axes, channels = range(len(result.shape))
    order = (0, channels, *axes[1:]) if given["channels_first"] else (*axes, channels)
    return Densifying(result, given["features"], order)


def _on_matrix(name: str, given: dict[str, Any], call: Call) -> Iterator[Operation]:
    """An operator on `[rows, channels]`, of which lowering knows that it keeps the rows."""
    result, (source, *others) = call.results[0], call.sources
    if others or "other" in given:
        return
    if name in ("mm", "addmm"):
        if given.get("alpha", 1) == given.get("beta", 1) == 1:
            yield _convolution(
                result, source, given["mat2"][None], given["self"] if "mat1" in given else None, None
            )
    elif name in _SELECTIONS:  # Run on the channels' numbers, it tells which it takes.
        device = next((each.device for each in pytree.tree_leaves(given) if isinstance(each, Tensor)), None)
        numbers = torch.arange(source.channels, device=device)[None]
        taken = call.function({}, [numbers], [None])
        for value, channels in zip(call.results, taken, strict=True):
            yield Selection(value, source, tuple(channels.flatten().tolist()))
    elif name == "native_layer_norm":
        vectors = _exact(given["weight"]), _exact(given["bias"])
        yield AcrossChannels(result, source, "layer_norm", float(given["eps"]), *vectors)
    elif given.get("ord", 2) == 2 and (result.dtype in FLOATS or name == "argmax"):
        yield AcrossChannels(result, source, _ROW_FUNCTIONS[name])
        if name == "max":
            yield AcrossChannels(call.results[1], source, "argmax")


def _elementwise(name: str, given: dict[str, Any]) -> tuple[Any, ...] | None:
    """One of `FUNCTIONS`, and its operands."""
    x, other, alpha = given.get("self"), given.get("other"), given.get("alpha", 1)
    if not isinstance(alpha, int | float):
        return None
    if name in _SAME_NAME:
        return name, x
    if name in _RESHAPES or name in ("_to_copy", "expand"):
        return "copy", x
    match name:
        case "add":
            return ("add", x, other) if alpha == 1 else ("multiply_add", other, alpha, x)
        case "sub":
            return "multiply_add", other, -alpha, x
        case "rsub":
            return "multiply_add", x, -alpha, other
        case "mul" | "neg":
            return "multiply", x, -1 if name == "neg" else other
        case "div" if given.get("rounding_mode") is None:
            return "divide", x, other
        case "reciprocal":
            return "divide", 1, x
        case "maximum" | "minimum":
            return name, x, other
        case "pow" | "rsqrt":
            return "power", x, given.get("exponent", -0.5)
        case "leaky_relu":
            return "leaky_relu", x, given["negative_slope"]
        case "_prelu_kernel":
            return "leaky_relu", x, given["weight"]
        case "gelu":
            return "gelu" if given["approximate"] == "none" else "gelu_tanh", x
        case "hardtanh":
            return "clamp", x, given["min_val"], given["max_val"]
        case "clamp" | "clamp_min" | "clamp_max":
            low, high = given.get("min"), given.get("max")
            return "clamp", x, -inf if low is None else low, inf if high is None else high
        case "elu" if given["scale"] == 1:
            return "elu", x, alpha, given["input_scale"]
        case "elu" if all(map(isclose, (alpha, given["scale"], given["input_scale"]), (*_SELU, 1))):
            return "selu", x
        case "celu":
            return "elu", x, alpha, 1 / alpha
        case "softplus":
            return "softplus", x, given["beta"], given["threshold"]
        case "ones" | "ones_like" | "new_ones" | "zeros" | "zeros_like" | "new_zeros":
            return "copy", int("ones" in name)
        case "full" | "full_like" | "new_full":
            return "copy", given["fill_value"]
        case "batch_norm" if len(given["input"].shape) == 1 and isinstance(given["running_var"], Tensor):
            weight, bias, mean, variance = (
                _exact(given[key]) for key in ("weight", "bias", "running_mean", "running_var")
            )
            scale = (1 if weight is None else weight) / np.sqrt(variance + given["eps"])
            return "multiply_add", given["input"], scale, (0 if bias is None else bias) - mean * scale
    return None


def _operand(operand: Any, result: Value, reshapes: bool) -> Any:
    """An operand as `Elementwise` takes it, or None."""
    if isinstance(operand, Value):
        same_rows = operand.level == result.level and (
            result.level is not None or (result.shape and operand.shape[:1] == result.shape[:1])
        )
        fits = operand.shape == result.shape or (operand.channels == 1 and result.level is not None)
        return operand if same_rows and (fits or reshapes) else None
    if isinstance(operand, Tensor) and not operand.is_complex():
        operand = _exact(operand)
    if not isinstance(operand, int | float | np.ndarray):
        return None
    if (array := np.array(operand, np.float64)).size == 1:
        return array.reshape(1)
    return None if result.level is None else np.broadcast_to(array, (1, *result.shape)).flatten()
