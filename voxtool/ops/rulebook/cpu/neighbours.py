"""A level's sorted keys, and finding each voxel's neighbours by merging them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from voxtool.backends.cpu.keys import flatten, key_strides, sort_keys
from voxtool.core.geometry import Geometry, Shape
from voxtool.ops.rulebook.checks import check_distinct
from voxtool.ops.rulebook.level import Level


class SortedKeys(NamedTuple):
    """A level's index on the CPU."""

    keys: np.ndarray
    order: np.ndarray | None
    """The row of each key; None where the rows are sorted."""

    def find(self, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places in `wanted` of the int64 keys that are here, and their int32 rows."""
        ranks = self.keys.searchsorted(wanted)
        places = np.flatnonzero(self.keys.take(ranks, mode="clip") == wanted) if len(self.keys) else ranks[:0]
        return places, self.rows_of(ranks.take(places))

    def rows_of(self, ranks: np.ndarray) -> np.ndarray:
        """The int32 rows of the keys with these ranks."""
        return ranks.astype(np.int32) if self.order is None else self.order.take(ranks)

    def by_row(self, rows: np.ndarray, partners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pairs that are in the order of these keys, put in the order of their `rows`."""
        if self.order is None:
            return rows, partners
        packed = rows.astype(np.int64) << 32
        packed |= partners
        packed.sort()
        return (packed >> 32).astype(np.int32), packed.astype(np.int32)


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


def sorted_rows(level: Level) -> np.ndarray:
    """The level's rows, in the order of their keys."""
    order = index_of(level).order
    return level.coords if order is None else level.coords.take(order, axis=0)


def _merge_positions(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """`keys.searchsorted(wanted)` for ascending uint64 arrays, `keys` below 2**63, in linear time."""
    merged = np.concatenate([np.minimum(wanted, np.uint64(2**63 - 1)), keys])
    merged <<= np.uint64(1)
    merged[len(wanted) :] |= np.uint64(1)
    merged.sort(kind="stable")  # Timsort finds the two runs and merges them.
    positions = np.flatnonzero(merged.astype(np.uint8) & 1 == 0)
    positions -= np.arange(len(wanted))
    return positions


def axis_moves(geometry: Geometry) -> list[range]:
    """For each axis, how far a submanifold kernel's taps lie from its centre, in ascending order."""
    axes = zip(geometry.kernel, geometry.dilation, strict=True)
    return [range(-d * (k // 2), d * (k // 2) + 1, d) for k, d in axes]


def later_neighbours(level: Level, moves: Iterable[Shape]) -> Iterator[tuple[Shape, np.ndarray, np.ndarray]]:
    """For each move that fits the grid and leads to a larger key: (move, ranks from, ranks to)."""
    keys = index_of(level).keys
    columns = np.ascontiguousarray(sorted_rows(level).T[1:])
    spans = [(int(column.min()), int(column.max())) if len(column) else (0, 0) for column in columns]
    keys = keys.view(np.uint64)  # A key plus a step may pass 2**63.
    ended = np.append(keys, np.uint64(2**64 - 1))
    strides = key_strides(level.shape)[1:]

    at, found, previous_step = np.arange(len(keys)), np.ones(len(keys), bool), 0
    for move in moves:
        step = sum(by * stride for by, stride in zip(move, strides, strict=True))
        if step <= 0 or any(abs(by) >= size for by, size in zip(move, level.shape, strict=True)):
            continue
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
        yield move, sources, at.take(sources)
