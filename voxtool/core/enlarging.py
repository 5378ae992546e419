"""Enlarging a grid that was inferred from its voxels, so that the layers on it lose none of them.

A regular layer has outputs only where its whole kernel fits in the padded grid. On a grid that ends at its
last voxel, the voxels beyond the last such place would reach no output.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from voxtool.core.geometry import Geometry, Shape


class LayerBetween(NamedTuple):
    """A layer and the numbers of the two levels that it joins. Level 0 is on the grid in question."""

    source: int
    target: int
    geometry: Geometry


@lru_cache(maxsize=256)
def enlarged(span: Shape, layers: tuple[LayerBetween, ...], least: Shape | None = None) -> Shape:
    """The smallest grid, from `least` on, on which no layer loses a voxel that lies within `span`.

    A voxel is lost if it reaches no output, but would reach one on a larger grid.
    """
    least = least or span
    if not all(span):
        return least
    changing = [layer for layer in layers if layer.geometry.finds_outputs]
    return tuple(_enlarged_axis(changing, axis, span[axis], least[axis]) for axis in range(len(span)))


def _enlarged_axis(layers: Sequence[LayerBetween], axis: int, span: int, size: int) -> int:
    # A larger grid can give an early layer more outputs, which a later one must keep too.
    while (needed := _first_shortfall(layers, axis, span, size)) is not None:
        size = needed
    return size


def _first_shortfall(layers: Sequence[LayerBetween], axis: int, span: int, size: int) -> int | None:
    """The size of level 0 that the first layer to lose a voxel needs, or None if none loses any."""
    spans, sizes = {0: span}, {0: size}
    makers = {layer.target: layer for layer in layers}
    for source, target, geometry in layers:
        sizes[target] = geometry.output_size(axis, sizes[source])
        needed = _outputs_needed(geometry, axis, spans[source])
        if needed > max(sizes[target], 0):
            while target:
                needed = _size_for(makers[target].geometry, axis, needed)
                target = makers[target].source
            return needed
        reached = geometry.furthest_output(axis, spans[source] - 1) + 1 if spans[source] else 0
        spans[target] = max(min(reached, sizes[target]), 0)
    return None


def _outputs_needed(geometry: Geometry, axis: int, span: int) -> int:
    """How many outputs hold the first one that each cell below `span` reaches."""
    if geometry.mode != "regular":
        return 0
    kernel, stride, padding, dilation = geometry.along(axis)
    # A cell that reaches output y at tap t also reaches y - back at tap t + forward.
    forward, back = stride // gcd(stride, dilation), dilation // gcd(stride, dilation)
    needed = 0
    for tap in range(kernel):
        output = (span - 1 + padding - tap * dilation) // stride
        if tap + forward < kernel:
            output = min(output, back - 1)
        if output * stride - padding + tap * dilation >= 0:
            needed = max(needed, output + 1)
    return needed


def _size_for(geometry: Geometry, axis: int, outputs: int) -> int:
    """The least input size that gives so many outputs."""
    kernel, stride, padding, dilation = geometry.along(axis)
    if geometry.mode == "regular":
        return (outputs - 1) * stride + dilation * (kernel - 1) + 1 - 2 * padding
    if geometry.mode == "parent":
        return (outputs - 1) * stride + 1
    return 1 - (geometry.output_size(axis, 1) - outputs) // stride
