"""Moving residuals and activations into the BatchNorms before them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxtool.networks.model import Elementwise, Value, alike, reads
from voxtool.networks.training import Normalization
from voxtool.ops.batch_norm import ACTIVATIONS


def fuse(operations: Sequence[Any], outputs: Sequence[Value]) -> list[Any]:
    """The same outputs from fewer operations."""
    uses = Counter([*outputs, *(value for operation in operations for value in reads(operation))])
    fused: list[Any] = []
    position: dict[Value, int] = {}  # Of each BatchNorm whose result only one operation reads.
    for operation in operations:
        if isinstance(operation, Elementwise):
            for number in sorted(position[each] for each in reads(operation) if each in position)[::-1]:
                if both := _join(fused[number], operation):
                    fused[number], operation = None, both
                    break
        if isinstance(operation, Normalization) and uses[operation.results.rows] == 1:
            position[operation.results.rows] = len(fused)
        fused.append(operation)
    return [each for each in fused if each is not None]


def _join(norm: Normalization, later: Elementwise) -> Normalization | None:
    """The BatchNorm that also does `later`, which reads its result once, if there is one."""
    rows = norm.results.rows
    if norm.activation != "copy" or not alike(later.result, rows):
        return None
    joined = norm._replace(results=norm.results._replace(rows=later.result))
    others = [each for each in later.operands if not (isinstance(each, Value) and each == rows)]
    if later.function == "add" and not norm.residual and isinstance(others[0], Value):
        return joined._replace(residual=others[0]) if alike(others[0], rows) else None
    constants = [
        each.item() for each in later.operands[1:] if isinstance(each, np.ndarray) and each.size == 1
    ]
    if later.function in ACTIVATIONS and len(constants) == len(others):
        return joined._replace(activation=later.function, constants=tuple(constants))
    return None
