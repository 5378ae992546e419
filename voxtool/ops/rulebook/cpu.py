"""Rulebooks with NumPy: merges of sorted keys for submanifold layers, one sort for the others."""

from collections.abc import Iterator
from functools import reduce
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from voxtool.backends.cpu.keys import flatten, rank_keys, run_starts, sort_keys, unflatten
from voxtool.core import progress
from voxtool.core.geometry import Geometry, Shape
from voxtool.core.limits import check_rows
from voxtool.host.memory import check_host_memory
from voxtool.ops.rulebook.checks import check_distinct
from voxtool.ops.rulebook.layouts import OffsetPairs, Sizes, layout_named
from voxtool.ops.rulebook.level import Level, output_extents

TASK = "Building the rulebook"
_NONE = np.empty(0, np.int32)
_SORT_BYTES_PER_PAIR = 56


class SortedKeys(NamedTuple):
    """A level's index on the CPU."""

    keys: np.ndarray
    order: np.ndarray | None
    """The row of each key; None where the rows are sorted."""


class _Tap(NamedTuple):
    valid: np.ndarray
    move: int


def index_of(level: Level) -> SortedKeys:
    """The level's index. Making it refuses repeated rows."""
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


def _merge_positions(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """`keys.searchsorted(wanted)` for ascending uint64 arrays, `keys` below 2**63, in linear time."""
    merged = np.concatenate([np.minimum(wanted, np.uint64(2**63 - 1)), keys])
    merged <<= np.uint64(1)
    merged[len(wanted) :] |= np.uint64(1)
    merged.sort(kind="stable")  # Timsort finds the two runs and merges them.
    positions = np.flatnonzero(merged.astype(np.uint8) & 1 == 0)
    positions -= np.arange(len(wanted))
    return positions


def _later_neighbours(level: Level, geometry: Geometry) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each offset before the centre, which leads to a larger key: (offset, ranks from, ranks to)."""
    keys, order = index_of(level)
    cells = level.coords if order is None else level.coords.take(order, axis=0)
    columns = np.ascontiguousarray(cells.T[1:])
    spans = [(int(column.min()), int(column.max())) if len(column) else (0, 0) for column in columns]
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
            at = _merge_positions(keys, wanted)
        found, previous_step = ended.take(at) == wanted, step
        sources = np.flatnonzero(found)
        for column, by, size, (low, high) in zip(columns, move, level.shape, spans, strict=True):
            if low + by < 0 or high + by >= size:  # A step over the grid's edge lands on another cell's key.
                moved = column.take(sources)
                sources = sources[moved < size - by if by > 0 else moved >= -by]
        yield offset, sources, at.take(sources)


def _submanifold(level: Level, geometry: Geometry) -> OffsetPairs:
    rows, volume, order = len(level.coords), geometry.volume, index_of(level).order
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


def _axis_taps(cells: np.ndarray, geometry: Geometry, axis: int, size: int) -> tuple[np.ndarray, list[_Tap]]:
    """Along one axis, a row reaches the output cell `origin + move` through a tap where that is `valid`."""
    stride, padding, dilation = geometry.stride[axis], geometry.padding[axis], geometry.dilation[axis]
    shifts = [padding - tap * dilation for tap in range(geometry.kernel[axis])]
    if geometry.mode == "transposed":
        origin = cells.astype(np.int64) * stride
        return origin, [_Tap((origin >= shift) & (origin < size + shift), -shift) for shift in shifts]
    origin = cells // stride
    phase = cells - origin * stride
    taps = []
    for shift in shifts:
        move = -(-shift // stride)
        taps.append(_Tap((phase == -shift % stride) & (origin >= -move) & (origin < size - move), move))
    return origin, taps


def _reached_keys(level: Level, geometry: Geometry, extents: Shape) -> tuple[list[np.ndarray], np.ndarray]:
    """For each offset, the input rows that reach the output grid, and all the keys that they reach."""
    check_host_memory(len(level.coords) * (sum(geometry.kernel) + 64), "Applying this kernel")
    batch, *columns = np.ascontiguousarray(level.coords.T)
    # These keys may lie off the grid and wrap, but adding a valid tap's step brings them back.
    origin_keys, axes = batch.astype(np.int64), []
    for axis, (cells, size) in enumerate(zip(columns, extents[1:], strict=True)):
        origin, taps = _axis_taps(cells, geometry, axis, size)
        origin_keys *= size
        origin_keys += origin
        axes.append(taps)

    taps_per_row = (np.sum([tap.valid for tap in taps], axis=0, dtype=np.int16) for taps in axes)
    total = int(np.sum(prod(taps_per_row), dtype=np.int64))
    check_host_memory(_SORT_BYTES_PER_PAIR * total, f"Building a rulebook of {total:,} pairs")
    strides = _key_strides(extents[1:])[1:]
    inputs: list[np.ndarray] = []
    keys, done = np.empty(total, np.uint64), 0
    for taps in map(list, product(*axes)):
        rows = np.flatnonzero(reduce(np.logical_and, (tap.valid for tap in taps)))
        step = sum(tap.move * stride for tap, stride in zip(taps, strides, strict=True))
        np.add(
            origin_keys.view(np.uint64).take(rows), np.uint64(step % 2**64), out=keys[done : done + len(rows)]
        )
        inputs.append(rows.astype(np.int32))
        done += len(rows)
        progress.report(TASK, len(inputs), 2 * geometry.volume)
    return inputs, keys.view(np.int64)


def _pairs(level: Level, geometry: Geometry) -> tuple[OffsetPairs, Level]:
    extents = output_extents(geometry, level.extents)
    if geometry.mode == "submanifold":
        return _submanifold(level, geometry), level
    index_of(level)
    inputs, keys = _reached_keys(level, geometry, extents)
    distinct, ranks = rank_keys(keys)
    check_rows(len(distinct), "output voxels")
    outputs = np.split(ranks, np.cumsum([len(rows) for rows in inputs[:-1]], dtype=np.int64))
    output = level.leading_to(unflatten(distinct, extents), extents[1:], SortedKeys(distinct, None))
    progress.report(TASK, 1, 1)
    return list(zip(inputs, outputs, strict=True)), output


def build(
    level: Level, geometry: Geometry, layout: str, keep_index: bool
) -> tuple[dict[str, np.ndarray], int, Level]:
    """A rulebook's arrays, its number of pairs, and the output level, which here always has its index."""
    rows = len(level.coords)
    known = Sizes(geometry.volume, rows, rows if geometry.mode == "submanifold" else 0)
    check_host_memory(
        layout_named(layout).nbytes(known), f"A rulebook of {rows:,} voxels in the {layout} layout"
    )
    pairs, output = _pairs(level, geometry)
    arrays = layout_named(layout).arrange(pairs, len(level.coords), output.coords, level.wide)
    return arrays, sum(len(inputs) for inputs, _ in pairs), output


def count(level: Level, geometry: Geometry, keep_index: bool) -> tuple[np.ndarray, Level]:
    """Each frame's output voxels and pairs, and the output level."""
    extents, output = output_extents(geometry, level.extents), level
    check_host_memory(32 * level.batch_size, f"Counting {level.batch_size:,} frames")
    keys = index_of(level).keys
    # Keys are sorted by frame, so a frame's share of them lies between two searches.
    firsts = np.arange(level.batch_size + 1) * prod(extents[1:])
    if geometry.mode == "submanifold":
        pairs = (ends := keys.searchsorted(firsts)).copy()
        for _, sources, _ in _later_neighbours(level, geometry):
            pairs += 2 * sources.searchsorted(ends)
    else:
        _, keys = _reached_keys(level, geometry, extents)
        keys.sort()
        pairs, keys = keys.searchsorted(firsts), keys.compress(run_starts(keys))
        check_rows(len(keys), "output voxels")
        output = level.leading_to(unflatten(keys, extents), extents[1:], SortedKeys(keys, None))
    return np.diff([keys.searchsorted(firsts), pairs]), output
