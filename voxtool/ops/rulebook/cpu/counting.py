"""A layer's output voxels and pairs, counted without listing the pairs.

64 cells along the last axis are the bits of a word. Words lie on a coarser grid, where they are searched
and sorted like voxels, but a surface has several times fewer of them. Within words, a tap is a shift.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import product
from math import prod

import numpy as np

from voxtool.backends.cpu.keys import flatten, run_starts, sort_keys, unflatten
from voxtool.core.geometry import PER_AXIS, Geometry, Shape
from voxtool.core.limits import check_rows
from voxtool.host.memory import check_host_memory
from voxtool.ops.rulebook.cpu.neighbours import (
    SortedKeys,
    axis_moves,
    index_of,
    later_neighbours,
    sorted_rows,
)
from voxtool.ops.rulebook.cpu.pairs import pairs_of
from voxtool.ops.rulebook.cpu.taps import axis_taps, reached_keys
from voxtool.ops.rulebook.level import Level, output_extents

_BITS, _LOG_BITS = 64, 6


def count(
    level: Level, geometry: Geometry, keep_index: bool, onto: Level | None = None
) -> tuple[np.ndarray, Level]:
    """Each frame's output voxels and pairs, and the output level."""
    extents = onto.extents if onto else output_extents(geometry, level.extents)
    check_host_memory(32 * level.batch_size, f"Counting {level.batch_size:,} frames")
    if geometry.searched:
        listed, output = pairs_of(level, geometry, onto)
        frames = level.coords[:, 0].take(np.concatenate([inputs for inputs, _ in listed]))
        pairs = np.bincount(frames, minlength=level.batch_size)
    elif geometry.mode == "submanifold":
        pairs, output = _submanifold(level, geometry), level
    else:
        pairs, output = _strided(level, geometry, extents)
    # Keys are sorted by frame, so a frame's share of them lies between two searches.
    firsts = np.arange(level.batch_size + 1) * prod(extents[1:])
    return np.stack([np.diff(index_of(output).keys.searchsorted(firsts)), pairs]), output


def _in_words(extents: Shape) -> Shape:
    return *extents[:-1], -(-extents[-1] // _BITS)


def _group(level: Level, rows: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For sorted `rows` at `places` along their lines: the first row of each word, and each row's bit."""
    starts = run_starts(index_of(level).keys - rows[:, -1]) | run_starts(places >> _LOG_BITS)
    return np.flatnonzero(starts), np.uint64(1) << (places & (_BITS - 1)).astype(np.uint8)


def _word_moves(moves: Iterable[int]) -> dict[int, list[tuple[int, int]]]:
    """A move takes a word's cells to one word or two. For each of those: (the move's number, its shift)."""
    found = defaultdict(list)
    for number, move in enumerate(moves):
        for words in {move // _BITS, -(-move // _BITS)}:
            found[words].append((number, move - words * _BITS))
    return dict(sorted(found.items()))


def _shifted(masks: np.ndarray, by: int) -> np.ndarray:
    return masks << by if by >= 0 else masks >> -by


def _per_frame(words: np.ndarray, pairs: np.ndarray, frames: int) -> np.ndarray:
    totals = np.zeros(frames, np.int64)
    np.add.at(totals, words[:, 0], pairs)
    return totals


def _submanifold(level: Level, geometry: Geometry) -> np.ndarray:
    rows = sorted_rows(level)
    firsts, bits = _group(level, rows, rows[:, -1])
    words, masks = rows.take(firsts, axis=0), np.bitwise_or.reduceat(bits, firsts)
    words[:, -1] >>= _LOG_BITS
    *leading, last = axis_moves(geometry)
    shifts = _word_moves(last)

    def meeting(sources: np.ndarray, targets: np.ndarray, move: int) -> np.ndarray:
        total = np.zeros(len(sources), np.int16)
        for _, by in shifts[move]:
            total += np.bitwise_count(_shifted(sources, by) & targets)
        return total

    pairs = meeting(masks, masks, 0).astype(np.int64)
    coarse = Level(words, _in_words(level.extents), words)
    for move, sources, targets in later_neighbours(coarse, product(*leading, shifts)):
        pairs[sources] += 2 * meeting(masks.take(sources), masks.take(targets), move[-1])
    return _per_frame(words, pairs, level.batch_size)


def _along_last_axis(level: Level, geometry: Geometry, size: int) -> list[np.ndarray]:
    """Apply one axis of the kernel. Returns words, which may repeat, their masks, and their pairs."""
    rows = sorted_rows(level)
    check_host_memory(len(rows) * (geometry.kernel[-1] + 64), "Applying this kernel")
    origins, taps = axis_taps(np.ascontiguousarray(rows[:, -1]), geometry, -1, size)
    firsts, bits = _group(level, rows, origins)
    check_host_memory(len(firsts) * len(taps) * 80, "Applying this kernel")
    sources = [np.bitwise_or.reduceat(bits * tap.valid, firsts) for tap in taps]
    parts = []
    for move, shifts in _word_moves(tap.move for tap in taps).items():
        masks, pairs = np.zeros(len(firsts), np.uint64), np.zeros(len(firsts), np.int64)
        for number, by in shifts:
            masks |= (reached := _shifted(sources[number], by))
            pairs += np.bitwise_count(reached)
        chosen = firsts.take(kept := np.flatnonzero(masks))
        words = rows.take(chosen, axis=0)
        words[:, -1] = (origins.take(chosen) >> _LOG_BITS) + np.int64(move)
        parts.append((words, masks.take(kept), pairs.take(kept)))
    return [np.concatenate(each) for each in zip(*parts, strict=True)]


@lru_cache(maxsize=256)
def _leading_axes(geometry: Geometry) -> Geometry:
    """The geometry that leaves the last axis as it is."""
    plain = Geometry.create(1, kernel=1)
    return Geometry(
        geometry.mode, *(getattr(geometry, name)[:-1] + getattr(plain, name) for name in PER_AXIS)
    )


def _strided(level: Level, geometry: Geometry, extents: Shape) -> tuple[np.ndarray, Level]:
    words, masks, pairs = _along_last_axis(level, geometry, extents[-1])
    inputs, keys = reached_keys(words, _leading_axes(geometry), _in_words(extents))
    sources = np.concatenate(inputs)
    pairs *= np.bincount(sources, minlength=len(words))
    keys, order = sort_keys(keys, in_runs=True)
    firsts = np.flatnonzero(run_starts(keys))
    joined = np.bitwise_or.reduceat(masks.take(sources.take(order)), firsts)
    coords = _cells(unflatten(keys.take(firsts), _in_words(extents)), joined)
    output = level.leading_to(geometry, coords, extents[1:], SortedKeys(flatten(coords, extents), None))
    return _per_frame(words, pairs, level.batch_size), output


def _cells(words: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """A row for each set bit."""
    counts = np.bitwise_count(masks)
    check_rows(total := int(counts.sum()), "output voxels")
    check_host_memory(_BITS * len(words) + 48 * total, f"Listing {total:,} output voxels")
    bits = np.unpackbits(masks.astype("<u8", copy=False).view(np.uint8), bitorder="little")
    found = np.flatnonzero(bits.view(bool))
    words[:, -1] <<= _LOG_BITS
    coords = words.take(found >> _LOG_BITS, axis=0)
    coords[:, -1] += found.astype(np.uint8) & (_BITS - 1)
    return coords
