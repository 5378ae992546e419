"""A layer's pairs: merges of sorted keys for submanifold layers, one sort or a search for the others."""

from itertools import product
from operator import getitem

import numpy as np

from voxtool.backends.cpu.keys import flatten, rank_keys, run_starts, unflatten
from voxtool.core import progress
from voxtool.core.geometry import Geometry, Shape
from voxtool.core.limits import check_rows
from voxtool.host.memory import check_host_memory
from voxtool.ops.rulebook.cpu.neighbours import (
    SortedKeys,
    axis_moves,
    index_of,
    later_neighbours,
    sorted_rows,
)
from voxtool.ops.rulebook.cpu.taps import TASK, Reaching, reached_keys
from voxtool.ops.rulebook.layouts import OffsetPairs
from voxtool.ops.rulebook.level import Level, output_extents

_NONE = np.empty(0, np.int32)


def pairs_of(level: Level, geometry: Geometry, onto: Level | None) -> tuple[OffsetPairs, Level]:
    """Each offset's pairs, and the output level."""
    if onto is not None:
        return _searched(level, geometry, onto), onto
    extents = output_extents(geometry, level.extents)
    if geometry.mode == "submanifold":
        return _mirrored(level, geometry) if geometry.mirrored else _searched(level, geometry, level), level
    is_sorted = index_of(level).order is None
    if geometry.mode == "parent" and geometry.searched:
        keys = np.sort(flatten(level.coords // np.array((1, *geometry.stride), np.int32), extents))
        parents = _output_level(level, geometry, keys.compress(run_starts(keys)), extents)
        return _searched(level, geometry, parents), parents
    inputs, keys = reached_keys(level.coords, geometry, extents)
    distinct, ranks = rank_keys(keys, in_runs=is_sorted)
    check_rows(len(distinct), "output voxels")
    outputs = np.split(ranks, np.cumsum([len(rows) for rows in inputs[:-1]], dtype=np.int64))
    progress.report(TASK, 1, 1)
    return list(zip(inputs, outputs, strict=True)), _output_level(level, geometry, distinct, extents)


def _output_level(level: Level, geometry: Geometry, keys: np.ndarray, extents: Shape) -> Level:
    return level.leading_to(geometry, unflatten(keys, extents), extents[1:], SortedKeys(keys, None))


def _mirrored(level: Level, geometry: Geometry) -> OffsetPairs:
    rows, volume, index, moves = len(level.coords), geometry.volume, index_of(level), axis_moves(geometry)
    pairs: OffsetPairs = [(_NONE, _NONE)] * volume
    pairs[volume // 2] = (np.arange(rows, dtype=np.int32),) * 2
    each_move = (
        (tuple(map(getitem, moves, taps)) for taps in geometry.taps) if geometry.cross else product(*moves)
    )
    offsets = {move: offset for offset, move in enumerate(each_move)}
    total = rows
    for done, (move, *ranks) in enumerate(later_neighbours(level, offsets), 1):
        sources, targets = map(index.rows_of, ranks)
        pairs[offsets[move]] = index.by_row(targets, sources)
        pairs[volume - 1 - offsets[move]] = index.by_row(sources, targets)
        total += 2 * len(sources)
        check_host_memory(8 * total, f"A rulebook of at least {total:,} pairs")
        progress.report(TASK, done, volume // 2)
    return pairs


def _searched(level: Level, geometry: Geometry, output: Level) -> OffsetPairs:
    """The rows go in sorted order, so that each offset's keys ascend, which makes the search quick."""
    inputs, rows = index_of(level), sorted_rows(level)
    outputs, rows = index_of(output), rows[: rows[:, 0].searchsorted(output.batch_size)]
    reaching, pairs, total = Reaching(rows, geometry, output.extents), [], 0
    for ranks, step in reaching.offsets():
        places, targets = outputs.find(reaching.keys(ranks, step).view(np.int64))
        pairs.append(inputs.by_row(inputs.rows_of(ranks.take(places)), targets))
        total += len(places)
        check_host_memory(8 * total, f"A rulebook of at least {total:,} pairs")
        progress.report(TASK, len(pairs), geometry.volume)
    return pairs
