"""The invariants of each kind of result, apart from a rulebook's pairs.

These checks share no code with the operations, so that a fault there cannot hide itself here.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from voxtool.core.geometry import Shape
from voxtool.core.invariants import Violation, check_array, demand, demand_none
from voxtool.core.limits import MAX_CELLS, format_shape
from voxtool.core.progress import report
from voxtool.core.results import (
    UNKNOWN,
    Array,
    Cells,
    Coalesced,
    FromPoints,
    Inferred,
    Nonzero,
    Pruned,
    Result,
    StoredModel,
    TriuIndices,
    Voxels,
    stored_inverse,
)
from voxtool.ops.rulebook import Network, Rulebook
from voxtool.store.verify.points import check_points

_STEP = 1 << 18
"""Rows looked at together."""
_INTEGERS = " ".join(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_TRIANGLE = ("rows", "cols", "offset", "start", "stop")


def check_numbers(name: str, values: Any, count: int, minimum: int = 0) -> None:
    """Check that an attribute is `count` whole numbers."""
    valid = isinstance(values, tuple) and all(type(value) is int and value >= minimum for value in values)
    demand(valid and len(values) == count, f"{name} is {values!r}, not {count} whole numbers from {minimum}")


def batched_extents(name: str, batch_size: Any, spatial_shape: Any, columns: int) -> Shape:
    """One extent per column of the dataset `name`."""
    check_numbers(f"the batch_size of {name}", (batch_size,), 1)
    check_numbers(f"the spatial_shape of {name}", spatial_shape, columns - 1)
    return (batch_size, *spatial_shape)


def check_inside(name: str, rows: Array, extents: Shape, first: int = 0) -> None:
    """Check that every row is a cell of the grid."""
    outside = ((rows < 0) | (rows >= np.array(extents, np.int64))).any(axis=1)
    demand_none(outside, f"row {{}} of {name} is outside the grid {format_shape(extents)}", first)


def check_sorted(name: str, rows: Array, first: int = 0) -> None:
    """Check that every row comes after the one before it."""
    after = np.zeros(max(len(rows) - 1, 0), bool)
    for column in rows.T[::-1]:
        after = (column[1:] > column[:-1]) | ((column[1:] == column[:-1]) & after)
    demand_none(~after, f"row {{}} of {name} is repeated or out of order", first + 1)


class CellIndex:
    """Finds the rows of cells. Making it checks that the rows are distinct cells of the grid."""

    def __init__(self, name: str, rows: Array, extents: Shape) -> None:
        demand(prod(extents) <= MAX_CELLS, f"the grid {format_shape(extents)} of {name} is too large")
        check_inside(name, rows, extents)
        self._extents = extents
        keys = self._keys_of(rows)
        self._rows = np.argsort(keys, kind="stable")
        self._keys = keys[self._rows]
        if (repeated := self._rows[1:][self._keys[1:] == self._keys[:-1]]).size:
            raise Violation(f"row {repeated.min()} of {name} repeats an earlier one")

    def _keys_of(self, cells: Array) -> Array:
        return np.ravel_multi_index(tuple(cells.T), self._extents) if len(cells) else np.zeros(0, np.int64)

    def find(self, cells: Array) -> Array:
        """Each cell's row, or -1. The cells must be in the grid."""
        if not len(self._keys):
            return np.full(len(cells), -1)
        keys = self._keys_of(cells)
        places = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        return np.where(self._keys[places] == keys, self._rows[places], -1)


def check_own_arrays(result: Result) -> None:
    """Check all but a rulebook's pairs and a network's layers."""
    if isinstance(result, TriuIndices):
        return _check_triangle(result)
    if isinstance(result, StoredModel):  # What its operations mean is for the networks to check.
        return None
    if isinstance(result, Inferred) and result.coords is None:
        demand(result.dense is not None or result.outputs, "it has no coords, dense or outputs")
        for each in (result.outputs or {}).values():
            check_own_arrays(each)
        return None
    assert isinstance(result, Cells | Rulebook)
    coords = result.coords
    check_array("coords", coords, "int64" if isinstance(result, Nonzero) else "int32", None, None)
    count, columns = coords.shape
    if result.features is not None:
        demand(result.features.shape[:1] == (count,), f"features does not have the {count:,} rows of coords")
    if isinstance(result, Cells) and result.spatial_shape is None:
        check_numbers("the shape of coords", result.shape, columns)
        extents = result.shape or ()
    else:
        extents = batched_extents("coords", result.batch_size, result.spatial_shape, columns)
    if isinstance(result, Nonzero):
        return _check_nonzero(result, extents)
    demand(columns, "coords has no columns")
    if isinstance(result, Coalesced):
        check_inside("coords", coords, extents)
        check_sorted("coords", coords)
        _check_counts(result)
    else:
        CellIndex("coords", coords, extents)
    if isinstance(result, Rulebook | Network | Inferred) and (inverse := stored_inverse(result)) is not None:
        _rows_per_voxel(inverse, count, lowest=-1)
    if isinstance(result, Pruned) and result.rows is not None:
        check_array("rows", result.rows, "int64", count)
        demand_none(np.diff(result.rows, prepend=-1) <= 0, "rows[{}] is negative, repeated or out of order")
    for name, types in (("labels", _INTEGERS), ("core", "bool")):
        if (array := getattr(result, name, None)) is not None:
            check_array(name, array, types, count)
    if isinstance(result, FromPoints):
        check_points(result, coords, stored_inverse(result), extents[0])
    for name, values in (result.frame_values or {}).items():
        frames = (len(values),) if isinstance(values, list) else values.shape[:1]
        demand(frames == extents[:1], f"frame_values/{name} does not have one value for each frame")
    if result.batch_ids is not None and count:
        enough = result.batch_ids.ndim == 1 and len(result.batch_ids) > coords[:, 0].max()
        demand(enough, "batch_ids does not name every frame")


def _rows_per_voxel(inverse: Array, count: int, lowest: int) -> Array:
    check_array("inverse", inverse, "int32", None)
    demand_none((inverse < lowest) | (inverse >= count), "inverse[{}] is not a row of coords")
    found = np.bincount(inverse[inverse >= 0], minlength=count)
    demand_none(found == 0, "nothing in inverse leads to row {} of coords")
    return found


def _check_counts(result: Coalesced) -> None:
    count = len(result.coords)
    check_array("counts", result.counts, "int32", count)
    found = _rows_per_voxel(result.inverse, count, lowest=-1 if isinstance(result, Voxels) else 0)
    demand_none(found != result.counts, "counts[{}] disagrees with inverse")
    if isinstance(result, Voxels):
        drops = result.not_finite, result.out_of_range, result.over_cap
        check_numbers("(not_finite, out_of_range, over_cap)", drops, 3, UNKNOWN)
        left_out = len(result.inverse) - found.sum()
        demand(
            left_out == sum(drops) or UNKNOWN in drops,
            f"inverse leaves out {left_out:,} points, not {sum(drops):,}",
        )


def _overlapping_steps(count: int) -> Iterator[slice]:
    """Slices that cover `count` rows, each starting with the last row of the one before."""
    for start in range(0, count, _STEP):
        report("Verifying", start, count)
        yield slice(max(start - 1, 0), min(start + _STEP, count))


def _check_nonzero(result: Nonzero, extents: Shape) -> None:
    for step in _overlapping_steps(result.coords.shape[0]):
        rows = result.coords[step,]
        # `count=n` in Python pads with rows of -1. Anywhere but at the end, they are outside the grid.
        real = np.flatnonzero((rows != -1).any(axis=1))
        rows = rows[: real.max(initial=-1) + 1] if extents else rows
        check_inside("coords", rows, extents, step.start)
        check_sorted("coords", rows, step.start)
        if result.features is not None:
            check_array("features", result.features, result.features.dtype.name, None)
            demand_none(result.features[step,][: len(rows)] == 0, "features[{}] is zero", step.start)


def _check_triangle(result: TriuIndices) -> None:
    check_array("indices", result.indices, "int64 int32", 2, None)
    count = result.indices.shape[1]
    given: list[Any] = [result.attrs.get(name) for name in _TRIANGLE]
    known = all(type(value) is int for value in given)  # A result made in Python may not record them.
    rows, cols, offset, start, stop = given
    if known:
        expected = max(min(stop, _pairs_above(rows, cols, offset)) - start, 0)
        demand(count == expected, f"indices has {count:,} pairs, not {expected:,}")
    for step in _overlapping_steps(count):
        row, col = pairs = result.indices[slice(0, 2), step].astype(np.int64)
        demand_none((pairs < 0).any(axis=0), "pair {} is negative", step.start)
        check_sorted("the pairs", pairs.T, step.start)
        if known:
            # The first pair has the right number, and every other is the next one after its neighbour.
            r, c = int(row[0]), int(col[0])
            number = _pairs_above(r, cols, offset) + c - max(r + offset, 0)
            in_place = max(r + offset, 0) <= c < cols and number == start + step.start
            demand(in_place, f"pair {step.start} is wrong")
            wraps = col[:-1] + 1 >= cols
            next_col = np.where(wraps, np.maximum(row[:-1] + 1 + offset, 0), col[:-1] + 1)
            wrong = (row[1:] != row[:-1] + wraps) | (col[1:] != next_col)
            demand_none(wrong, "pair {} is wrong", step.start + 1)


def _pairs_above(row: int, cols: int, offset: int) -> int:
    """How many of the triangle's pairs lie in the rows before `row`."""
    full = min(max(-offset, 0), row)
    partial = max(min(row, cols - offset) - full, 0)
    return full * cols + partial * (cols - offset - full) - partial * (partial - 1) // 2


def check_chain(network: Network) -> None:
    """Check that every layer starts from the network's voxels or from an earlier layer's."""
    levels = [(network.spatial_shape, network.batch_size, network.coords)]
    for name, layer in network.layers.items():
        extents = layer.spatial_shape, layer.batch_size
        found = any(level[:2] == extents and np.array_equal(level[2], layer.coords) for level in levels[::-1])
        demand(found, f"the coords of layer {name} are neither the input nor an earlier layer's output")
        levels.append((layer.out_shape, layer.batch_size, layer.out_coords))
