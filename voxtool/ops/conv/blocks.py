"""A layer's weights as one block for each group, and their products on the CPU. `library` is NumPy or torch.

BLAS is slow on tiny matrices. So narrow groups are multiplied in *bundles*: several neighbours along the
diagonal of one matrix, with zeros elsewhere.
"""

from collections.abc import Callable
from functools import cache
from math import isfinite
from typing import Any

import numpy as np

from voxtool.core.arguments import whole_number
from voxtool.core.errors import OptionError

_ROW_COST, _NUMPY_ROW_COST = 256, 640
"""What a row of any matrix costs, in multiplications. NumPy's forward pass prefers larger ones."""


def checked_groups(groups: Any, in_channels: int, out_channels: int) -> int:
    """`groups`, which must divide both counts."""
    groups = whole_number("groups", groups, 1)
    if in_channels % groups or out_channels % groups:
        raise OptionError(
            f"{in_channels} input and {out_channels} output channels do not split into {groups} groups.",
            lambda option: f"Give {option('groups')} a number that divides both.",
        )
    return groups


def groups_of(in_channels: int, group_inputs: int) -> int:
    """The groups of a layer on so many channels, if each of its outputs reads `group_inputs`."""
    return in_channels // group_inputs if in_channels else 1


def blocks_of(weights: Any, groups: int) -> Any:
    """`[K, groups, Cin / groups, Cout / groups]`, from `[K, Cin / groups, Cout]`."""
    offsets, inputs, outputs = weights.shape
    return weights.reshape(offsets, inputs, groups, outputs // groups).swapaxes(1, 2)


@cache
def _bundle_size(groups: int, inputs: int, outputs: int, row_cost: int = _ROW_COST) -> int:
    if inputs == outputs == 1 and groups > 16:  # Each channel is only scaled.
        return 1
    sizes = (size for size in range(1, min(groups, 64) + 1) if groups % size == 0)
    return min(sizes, key=lambda size: size * inputs * outputs + row_cost / size)


def _bundled(library: Any, blocks: Any, size: int) -> Any:
    offsets, groups, inputs, outputs = blocks.shape
    shape = offsets, groups // size, size, inputs, size, outputs
    matrices = library.zeros(shape, dtype=blocks.dtype, device=blocks.device)
    for place in range(size):
        matrices[:, :, place, :, place] = blocks[:, place::size]
    return matrices.reshape(offsets, groups // size, size * inputs, size * outputs)


def in_bundles(library: Any, rows: Any, blocks: Any, convolve: Callable[[Any, Any], Any]) -> Any:
    """`convolve(rows, blocks)`, which is given blocks of a size that suits `product`."""
    _, groups, inputs, outputs = blocks.shape
    size = _bundle_size(groups, inputs, outputs, _NUMPY_ROW_COST if library is np else _ROW_COST)
    if size == 1:
        return convolve(rows, blocks)
    bundles = _bundled(library, blocks, size)
    if isfinite(rows.sum().item()):
        return convolve(rows, bundles)
    # A bundle's zeros would carry a NaN or an infinity to its other groups. Those keep their usual bits.
    apart, usual = convolve(rows, blocks), convolve(library.where(library.isfinite(rows), rows, 0), bundles)
    return library.where(library.isfinite(apart), usual, apart)


def _by_block(rows: Any, count: int) -> Any:
    return rows.reshape(len(rows), count, rows.shape[1] // count).swapaxes(0, 1)


def product(library: Any, rows: Any, blocks: Any) -> Any:
    """`rows` times the matrix that has one offset's blocks on its diagonal. It may overwrite `rows`."""
    count, inputs, outputs = blocks.shape
    if count == 1:
        return rows @ blocks[0]
    if inputs == outputs == 1:
        rows *= blocks[:, 0, 0]
        return rows
    result = library.empty((len(rows), count * outputs), dtype=rows.dtype, device=rows.device)
    library.matmul(_by_block(rows, count), blocks, out=_by_block(result, count))
    return result


def block_gradients(features: Any, gradient: Any, groups: int) -> Any:
    """`[Cin / groups, Cout]`: the blocks on the diagonal of `features.T @ gradient`, side by side."""
    if groups == 1:
        return features.T @ gradient
    inputs, outputs = features.shape[1] // groups, gradient.shape[1] // groups
    size = _bundle_size(groups, inputs, outputs)
    count = groups // size
    if size == inputs == outputs == 1:
        return (features * gradient).sum(0)[None]
    sums = _by_block(features, count).swapaxes(1, 2) @ _by_block(gradient, count)
    diagonal = sums.reshape(count, size, inputs, size, outputs).diagonal(0, 1, 3)
    return diagonal.swapaxes(0, 1).swapaxes(2, 3).reshape(inputs, groups * outputs)
