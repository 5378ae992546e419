"""Rulebooks with NumPy: binary search in sorted keys for submanifold layers, one sort for the others."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from voxtool.backends.cpu.keys import flatten, rank_keys, sort_keys, unflatten
from voxtool.backends.memory import check_host_memory
from voxtool.core import progress
from voxtool.core.geometry import Geometry, Shape
from voxtool.core.limits import check_rows
from voxtool.ops.rulebook.checks import check_distinct
from voxtool.ops.rulebook.layouts import OffsetPairs, arrange
from voxtool.ops.rulebook.level import Level, output_extents

TASK = "Building the rulebook"
_NONE = np.empty(0, np.int32)
_SORT_BYTES_PER_PAIR = 56


class SortedKeys(NamedTuple):
    """A level's index on the CPU."""

    keys: np.ndarray
    order: np.ndarray | None
    """The row of each key; None where the rows are sorted."""


def _index_of(level: Level) -> SortedKeys:
    if level.index is None:
        keys, order = flatten(level.coords, level.extents), None
        if not (keys[1:] > keys[:-1]).all():
            keys, order = sort_keys(keys)
            check_distinct(level.given, keys, order)
            order = order.astype(np.int32)
        level.index, level.checked = SortedKeys(keys, order), True
    return level.index


def _key_strides(shape: Shape) -> list[int]:
    """How far a key moves for one step along the batch, then along each axis."""
    return [prod(shape[axis:]) for axis in range(len(shape) + 1)]


def _later_neighbours(level: Level, geometry: Geometry) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each offset before the centre, which leads to a larger key: (offset, ranks from, ranks to)."""
    keys, order = _index_of(level)
    cells = level.coords if order is None else level.coords.take(order, axis=0)
    columns = np.ascontiguousarray(cells.T[1:])
    keys = keys.view(np.uint64)  # A key plus a step may pass 2**63.
    ended = np.append(keys, np.uint64(2**64 - 1))
    strides = _key_strides(level.shape)[1:]
    axes = zip(geometry.kernel, geometry.dilation, strict=True)
    moves = list(product(*([d * (k // 2 - tap) for tap in range(k)] for k, d in axes)))

    at, found, previous_step = np.arange(len(keys)), np.ones(len(keys), bool), 0
    for offset in reversed(range(len(moves) // 2)):
        move = moves[offset]
        if any(abs(by) >= size for by, size in zip(move, level.shape, strict=True)):
            continue
        step = sum(by * stride for by, stride in zip(move, strides, strict=True))
        wanted = keys + np.uint64(step)
        if step == previous_step + 1:  # The next key can only be at the same rank or the one after it.
            at += found
        else:
            at = keys.searchsorted(wanted)
        found, previous_step = ended.take(at) == wanted, step
        sources = np.flatnonzero(found)
        for column, by, size in zip(columns, move, level.shape, strict=True):
            # A step over the grid's edge lands on another cell's key. Most grids have no voxel that close.
            if by:
                inside = column.take(sources) < size - by if by > 0 else column.take(sources) >= -by
                sources = sources if inside.all() else sources[inside]
        yield offset, sources, at.take(sources)


def _submanifold(level: Level, geometry: Geometry) -> OffsetPairs:
    rows, volume, order = len(level.coords), geometry.volume, _index_of(level).order
    pairs: OffsetPairs = [(_NONE, _NONE)] * volume
    pairs[volume // 2] = (np.arange(rows, dtype=np.int32),) * 2

    def by_input_row(inputs: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if order is None:
            return inputs, outputs
        packed = inputs.astype(np.int64) << 32
        packed |= outputs
        packed.sort()
        return (packed >> 32).astype(np.int32), packed.astype(np.int32)

    total = rows
    for done, (offset, *ranks) in enumerate(_later_neighbours(level, geometry), 1):
        sources, targets = (each.astype(np.int32) if order is None else order.take(each) for each in ranks)
        pairs[offset] = by_input_row(sources, targets)
        pairs[volume - 1 - offset] = by_input_row(targets, sources)
        total += 2 * len(sources)
        check_host_memory(8 * total, f"A rulebook of at least {total:,} pairs")
        progress.report(TASK, done, volume // 2)
    return pairs


def _reach(level: Level, geometry: Geometry, axis: int, tap: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis, whether each row reaches an output cell through `tap`, and which."""
    cells = level.coords[:, axis + 1].astype(np.int64)
    stride, shift = geometry.stride[axis], geometry.padding[axis] - tap * geometry.dilation[axis]
    if geometry.mode == "transposed":
        reached = cells * stride - shift
        return reached.view(np.uint64) < size, reached
    cells += shift
    reached = cells // stride
    return (reached.view(np.uint64) < size) & (reached * stride == cells), reached


def _reached_keys(level: Level, geometry: Geometry, shape: Shape) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each offset, the input rows that reach the output grid `shape`, and the keys that they reach."""
    check_host_memory(9 * len(level.coords) * sum(geometry.kernel), "Applying this kernel")
    strides = _key_strides(shape)
    axes = [
        [_reach(level, geometry, axis, tap, size) for tap in range(geometry.kernel[axis])]
        for axis, size in enumerate(shape)
    ]

    def narrow(axis: int, rows: np.ndarray, keys: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for valid, reached in axes[axis]:
            kept = np.flatnonzero(valid.take(rows))
            fewer = rows.take(kept)
            longer = keys.take(kept) + reached.take(fewer) * strides[axis + 1]
            yield from narrow(axis + 1, fewer, longer) if axis + 1 < len(axes) else [(fewer, longer)]

    taps_per_row = (np.sum([valid for valid, _ in taps], axis=0, dtype=np.int16) for taps in axes)
    total = int(np.sum(prod(taps_per_row), dtype=np.int64))
    check_host_memory(_SORT_BYTES_PER_PAIR * total, f"Building a rulebook of {total:,} pairs")
    first_keys = level.coords[:, 0].astype(np.int64) * strides[0]
    found = []
    for rows, keys in narrow(0, np.arange(len(level.coords)), first_keys):
        found.append((rows.astype(np.int32), keys))
        progress.report(TASK, len(found), 2 * geometry.volume)
    return found


def _pairs(level: Level, geometry: Geometry) -> tuple[OffsetPairs, Level]:
    extents = output_extents(geometry, level.extents)
    if geometry.mode == "submanifold":
        return _submanifold(level, geometry), level
    _index_of(level)
    inputs, keys = zip(*_reached_keys(level, geometry, extents[1:]), strict=True)
    distinct, ranks = rank_keys(np.concatenate(keys))
    check_rows(len(distinct), "output voxels")
    outputs = np.split(ranks, np.cumsum([len(rows) for rows in inputs[:-1]], dtype=np.int64))
    output = level.leading_to(unflatten(distinct, extents), extents[1:], SortedKeys(distinct, None))
    progress.report(TASK, 1, 1)
    return list(zip(inputs, outputs, strict=True)), output


def build(
    level: Level, geometry: Geometry, layout: str, keep_index: bool
) -> tuple[dict[str, np.ndarray], int, Level]:
    """A rulebook's arrays, its number of pairs, and the output level, which here always has its index."""
    pairs, output = _pairs(level, geometry)
    arrays = arrange(pairs, layout, len(level.coords), output.coords, level.wide)
    return arrays, sum(len(inputs) for inputs, _ in pairs), output


def count(level: Level, geometry: Geometry, keep_index: bool) -> tuple[np.ndarray, Level]:
    """Each frame's output voxels and pairs, and the output level."""
    pairs, output = _pairs(level, geometry)
    check_host_memory(32 * level.batch_size, f"Counting {level.batch_size:,} frames")
    per_row = np.zeros(len(level.coords), np.int16)
    for inputs, _ in pairs:
        per_row[inputs] += 1
    voxels = np.bincount(output.coords[:, 0], minlength=level.batch_size)
    per_frame = np.bincount(level.coords[:, 0], per_row, level.batch_size)
    return np.array([voxels, per_frame], np.int64), output
