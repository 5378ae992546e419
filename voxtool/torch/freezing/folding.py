"""Turning calls into our own operations, and moving casts, BatchNorms, residuals and ReLUs into those."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxtool.networks.model import (
    Call,
    Concatenation,
    Convolution,
    Densifying,
    Operation,
    Pooling,
    Value,
    reads,
    writes,
)
from voxtool.torch.engines.cuda.stream import PRECISIONS, precision_of
from voxtool.torch.freezing.lowering import Operator

aten, voxtool = torch.ops.aten, torch.ops.voxtool


def fold(calls: Sequence[Call], outputs: Sequence[Value]) -> list[Operation]:
    """The same outputs from fewer operations."""
    casts = {call.results[0]: call.sources[0] for call in calls if _only_casts(call)}
    needed, live = set(outputs), []
    for call in reversed(calls):
        if needed.intersection(call.results):
            operation = _native(call) or call
            if isinstance(operation, Convolution) and operation.source in casts:  # It converts as it reads.
                operation = operation._replace(source=casts[operation.source])
            needed.update(reads(operation))
            live.append(operation)
    uses = Counter([*outputs, *(value for operation in live for value in reads(operation))])

    folded: list[Operation | None] = []
    position: dict[Value, int] = {}  # Of each convolution whose result only one operation reads.
    for operation in reversed(live):
        for value in sorted(filter(position.__contains__, reads(operation)), key=position.__getitem__)[::-1]:
            conv = folded[position[value]]
            if (
                isinstance(conv, Convolution)
                and isinstance(operation, Call)
                and (both := _join(conv, operation))
            ):
                folded[position[value]], operation = None, both
                break
        if isinstance(operation, Convolution) and uses[operation.result] == 1:
            position[operation.result] = len(folded)
        folded.append(operation)
    return [each for each in folded if each is not None]


def _operator(call: Call) -> tuple[Any, dict[str, Any]]:
    assert isinstance(call.function, Operator)
    return call.function.target, call.function.arguments


def _is_float(value: Value) -> bool:
    return value.dtype in PRECISIONS.values()


def _only_casts(call: Call) -> bool:
    return _operator(call)[0] is aten._to_copy.default and all(map(_is_float, (*call.sources, *call.results)))


def _on_host(tensor: Tensor) -> np.ndarray:
    """NumPy has no bfloat16, which float32 holds exactly."""
    return tensor.to("cpu", torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype).numpy()


def _convolution(result: Value, source: Value, weight: Tensor, bias: Any, step: int | None) -> Convolution:
    dtype = getattr(torch, result.dtype)
    shift = None if bias is None else _on_host(bias.expand(1, *result.shape)[0])
    return Convolution(result, source, _on_host(weight), precision_of(dtype), step, shift)


def _native(call: Call) -> Operation | None:
    """The operation of our own that does what a call does, and whose work follows the true number of rows."""
    (target, given), (result, *_) = _operator(call), writes(call)
    if target is voxtool.convolve.default:
        weight = given["weight"].flatten(1, -2).permute(1, 2, 0)
        return _convolution(result, given["x"], weight, given["bias"], given["step"])
    if target is voxtool.pool.default:
        return Pooling(result, given["x"], given["step"], given["reduction"])
    if target is voxtool.dense.default:
        return Densifying(result, given["features"], given["channels_first"])
    if result.level is None or len(result.shape) != 1:
        return None
    if target is aten.cat.default and all(part.dtype == result.dtype for part in given["tensors"]):
        return Concatenation(result, tuple(given["tensors"]))
    if target in (aten.mm.default, aten.addmm.default) and _is_float(result) and given["mat2"].numel():
        source, bias = (given["mat1"], given["self"]) if "mat1" in given else (given["self"], None)
        if given.get("alpha", 1) == given.get("beta", 1) == 1:
            return _convolution(result, source, given["mat2"][None], bias, None)
    return None


def _join(conv: Convolution, call: Call) -> Convolution | None:
    """The convolution that also does `call`, which reads its result, if there is one."""
    (target, given), (result, *more) = _operator(call), call.results
    if more or conv.relu or not _alike(result, conv.result):
        return None
    joined = conv._replace(result=result)
    if target is aten.relu.default:
        return joined._replace(relu=True)
    if conv.residual:
        return None
    if target is aten.add.Tensor and given["alpha"] == 1:
        other = given["other"] if given["self"] is conv.result else given["self"]
        usable = isinstance(other, Value) and other != conv.result and _alike(other, result)
        return joined._replace(residual=other) if usable else None
    if target is not aten.batch_norm.default:
        return None

    def exact(values: Any, default: float = 0) -> Any:
        values = _on_host(values) if isinstance(values, Tensor) else values
        return default if values is None else values.astype(np.float64)

    scale = exact(given["weight"], 1) / np.sqrt(exact(given["running_var"]) + given["eps"])
    shift = (exact(conv.shift) - exact(given["running_mean"])) * scale + exact(given["bias"])
    dtype = np.float64 if result.dtype == "float64" else np.float32
    return joined._replace(scale=(scale * exact(conv.scale, 1)).astype(dtype), shift=shift.astype(dtype))


def _alike(one: Value, other: Value) -> bool:
    return (one.dtype, one.level, one.shape) == (other.dtype, other.level, other.shape)
