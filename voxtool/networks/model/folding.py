"""Moving casts, scales, shifts, residuals and ReLUs into convolutions, and dropping what no output needs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxtool.networks.model import Convolution, Elementwise, Operation, Value, alike, reads, writes


def fold(operations: Sequence[Operation], outputs: Sequence[Value]) -> list[Operation]:
    """The same outputs from fewer operations."""
    casts = {writes(each)[0]: source for each in operations if (source := _cast_source(each))}
    needed, live = set(outputs), []
    for operation in reversed(operations):
        if needed.intersection(writes(operation)):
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
                and isinstance(operation, Elementwise)
                and (both := _join(conv, operation))
            ):
                folded[position[value]], operation = None, both
                break
        if isinstance(operation, Convolution) and uses[operation.result] == 1:
            position[operation.result] = len(folded)
        folded.append(operation)
    return [each for each in folded if each is not None]


def _cast_source(operation: Operation) -> Value | None:
    if isinstance(operation, Elementwise) and operation.function == "copy":
        return next((each for each in reads(operation) if each.shape == operation.result.shape), None)
    return None


def _join(conv: Convolution, later: Elementwise) -> Convolution | None:
    """The convolution that also does `later`, which reads its result once, if there is one."""
    if conv.relu or not alike(later.result, conv.result):
        return None
    joined = conv._replace(result=later.result)
    if later.function == "relu":
        return joined._replace(relu=True)
    if conv.residual:
        return None
    others = [each for each in later.operands if not (isinstance(each, Value) and each == conv.result)]
    match later.function, others:
        case "add", [Value() as other] if alike(other, conv.result):
            return joined._replace(residual=other)
        case "add", [np.ndarray() as shift]:
            return _scaled(joined, 1, shift)
        case "multiply", [np.ndarray() as scale]:
            return _scaled(joined, scale, 0)
        case "multiply_add", [np.ndarray() as scale, np.ndarray() as shift] if later.operands[2] is shift:
            return _scaled(joined, scale, shift)
    return None


def _scaled(conv: Convolution, scale: Any, shift: Any) -> Convolution | None:
    """The convolution whose result is this one's times `scale`, plus `shift`."""
    if not np.isfinite(scale).all():
        return None
    shift = shift + scale * (0 if conv.shift is None else conv.shift.astype(np.float64))
    scale = scale * (1 if conv.scale is None else conv.scale.astype(np.float64))
    dtype = np.float64 if conv.result.dtype == "float64" else np.float32
    return conv._replace(
        scale=np.full(conv.result.shape, scale, dtype), shift=np.full(conv.result.shape, shift, dtype)
    )
