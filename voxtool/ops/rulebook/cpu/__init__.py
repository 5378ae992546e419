"""Rulebooks with NumPy: merges of sorted keys for submanifold layers, one sort for the others."""

from itertools import product

import numpy as np

from voxtool.backends.cpu.keys import rank_keys, unflatten
from voxtool.core import progress
from voxtool.core.geometry import Geometry
from voxtool.core.limits import check_rows
from voxtool.host.memory import check_host_memory
from voxtool.ops.rulebook.cpu.counting import count
from voxtool.ops.rulebook.cpu.neighbours import SortedKeys, axis_moves, index_of, later_neighbours
from voxtool.ops.rulebook.cpu.taps import TASK, reached_keys
from voxtool.ops.rulebook.layouts import OffsetPairs, Sizes, layout_named
from voxtool.ops.rulebook.level import Level, output_extents

__all__ = ["build", "count", "index_of"]

_NONE = np.empty(0, np.int32)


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

    total, offsets = rows, {move: offset for offset, move in enumerate(product(*axis_moves(geometry)))}
    for done, (move, *ranks) in enumerate(later_neighbours(level, offsets), 1):
        sources, targets = (each.astype(np.int32) if order is None else order.take(each) for each in ranks)
        pairs[offsets[move]] = by_input_row(targets, sources)
        pairs[volume - 1 - offsets[move]] = by_input_row(sources, targets)
        total += 2 * len(sources)
        check_host_memory(8 * total, f"A rulebook of at least {total:,} pairs")
        progress.report(TASK, done, volume // 2)
    return pairs


def _pairs(level: Level, geometry: Geometry) -> tuple[OffsetPairs, Level]:
    extents = output_extents(geometry, level.extents)
    if geometry.mode == "submanifold":
        return _submanifold(level, geometry), level
    is_sorted = index_of(level).order is None
    inputs, keys = reached_keys(level.coords, geometry, extents)
    distinct, ranks = rank_keys(keys, in_runs=is_sorted)
    check_rows(len(distinct), "output voxels")
    outputs = np.split(ranks, np.cumsum([len(rows) for rows in inputs[:-1]], dtype=np.int64))
    output = level.leading_to(geometry, unflatten(distinct, extents), extents[1:], SortedKeys(distinct, None))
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
