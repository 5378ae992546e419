"""Checks a rulebook against the definition of its convolution, sharing no code with the builders.

Every stored pair is checked to be a true one. A pair that is missing shows only when its input row is
rebuilt, which is done for every row of a small rulebook and for a sample of a large one.
"""

from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np

from voxtool.core.geometry import Shape
from voxtool.core.invariants import Violation, demand, demand_none
from voxtool.core.limits import MAX_DIMS, MAX_OFFSETS
from voxtool.core.progress import report
from voxtool.core.results import Array
from voxtool.ops.rulebook import Rulebook
from voxtool.ops.rulebook.layouts import layout_named
from voxtool.store.verify.arrays import CellIndex, batched_extents, check_numbers, check_sorted

SAMPLE_LOOKUPS = 1 << 22
"""Rows times kernel offsets that are rebuilt."""
_FORWARD_MODES = ("regular", "submanifold", "transposed", "parent")


@dataclass(frozen=True)
class _Side:
    """The input or the output voxels."""

    name: str
    rows: Array
    extents: Shape


def check_rulebook(book: Rulebook) -> int:
    """Raise `Violation` unless `book` is right. Returns how many rows were rebuilt."""
    columns = book.coords.shape[1]
    _check_geometry(book, columns - 1)
    layout = layout_named(book.layout)
    layout.check_arrays(book)
    inputs = _Side("coords", book.coords, (book.batch_size, *book.spatial_shape))
    out_extents = batched_extents("out_indices", book.batch_size, book.out_shape, columns)
    outputs = _Side("out_indices", book.out_indices.T if layout.by_column else book.out_indices, out_extents)
    if book.mode != "inverse":
        return _check_forward(book, book.mode, inputs, outputs)
    forward = book.attrs.get("inverse_of")
    demand(forward in _FORWARD_MODES, f"inverse_of is {forward!r}, which is not a mode")
    return _check_forward(book, str(forward), outputs, inputs)


def _check_geometry(book: Rulebook, dims: int) -> None:
    demand(1 <= dims <= MAX_DIMS, f"coords has {dims} spatial axes")
    demand(book.mode in (*_FORWARD_MODES, "inverse"), f"the mode {book.mode!r} is unknown")
    for name, minimum in {"kernel": 1, "stride": 1, "dilation": 1, "padding": 0, "output_padding": 0}.items():
        check_numbers(name, getattr(book, name), dims, minimum)
    demand(prod(book.kernel) <= MAX_OFFSETS, "the kernel is too large")
    demand(not book.cross or all(k % 2 for k in book.kernel), "the cross has no centre")


def _offsets(book: Rulebook) -> list[Shape]:
    """Each kernel offset's taps."""
    box = product(*map(range, book.kernel))
    if not book.cross:
        return list(box)
    return [
        taps for taps in box if sum(2 * tap + 1 != k for tap, k in zip(taps, book.kernel, strict=True)) < 2
    ]


def _output_extents(book: Rulebook, mode: str, extents: Shape) -> Shape | None:
    """The grid that a layer of `mode` leads to; None if the geometry does not suit that mode."""
    axes = list(zip(book.kernel, book.stride, book.padding, book.dilation, book.output_padding, strict=True))
    if mode in ("submanifold", "parent"):
        is_centred = all(p == (d * (k // 2) if k % 2 else 0) for k, _, p, d, _ in axes)
        if not is_centred or (mode == "submanifold" and max(book.stride) > 1):
            return None
        return (extents[0], *((n + s - 1) // s for n, s in zip(extents[1:], book.stride, strict=True)))
    if not any(extents[1:]):
        return extents
    sizes = (
        (n + 2 * p - d * (k - 1) - 1) // s + 1
        if mode == "regular"
        else (n - 1) * s - 2 * p + d * (k - 1) + 1 + extra
        for n, (k, s, p, d, extra) in zip(extents[1:], axes, strict=True)
    )
    return (extents[0], *sizes)


def _reach(book: Rulebook, mode: str, taps: Shape, rows: Array, extents: Shape) -> tuple[Array, Array]:
    """The cell that each row reaches through one kernel offset, and whether it reaches one at all."""
    cells = np.array(rows.T, np.int64, order="C")
    reaches = np.ones(len(rows), bool)
    axes = zip(cells[1:], extents[1:], taps, book.stride, book.padding, book.dilation, strict=True)
    for cell, size, tap, stride, padding, dilation in axes:
        if mode == "transposed":
            cell *= stride
            cell += tap * dilation - padding
        else:
            cell += padding - tap * dilation
            if stride > 1:
                reaches &= cell % stride == 0
                cell //= stride
        reaches &= (cell >= 0) & (cell < size)
    return cells.T, reaches


def _check_forward(book: Rulebook, mode: str, source: _Side, target: _Side) -> int:
    if book.onto:
        demand(mode in ("regular", "transposed"), f"a {mode} layer cannot go onto given cells")
    else:
        fits = _output_extents(book, mode, source.extents) == target.extents
        demand(fits, "the output grid does not fit the geometry")
    CellIndex(source.name, source.rows, source.extents)
    index = CellIndex(target.name, target.rows, target.extents)
    if mode == "submanifold":
        demand(np.array_equal(source.rows, target.rows), "out_indices differs from coords")
    elif not book.onto:
        check_sorted(target.name, target.rows)
    volume, count = len(_offsets(book)), len(source.rows)
    sample = np.sort(np.random.default_rng(0).choice(count, min(count, SAMPLE_LOOKUPS // volume), False))
    sampled_rows = source.rows[sample]
    used = np.zeros(len(target.rows), bool)
    all_are_reached = not book.onto and mode in ("regular", "transposed")
    if mode == "parent":
        parents = index.find(source.rows // np.array((1, *book.stride)))
        demand_none(parents < 0, f"{target.name} lacks the parent of row {{}} of {source.name}")
        used[parents] = True
        demand_none(~used, f"row {{}} of {target.name} is no voxel's parent")
    offsets = zip(_offsets(book), layout_named(book.layout).checked_pairs(book), strict=True)
    for number, (taps, (starts, ends)) in enumerate(offsets):
        report("Verifying", number, volume)
        pair = f"pair {{}} of offset {number}"
        demand_none((starts < 0) | (starts >= count), f"{pair} names no row of {source.name}")
        demand_none((ends < 0) | (ends >= len(target.rows)), f"{pair} names no row of {target.name}")
        demand_none(starts[1:] <= starts[:-1], f"{pair} is repeated or out of order", 1)
        cells, reaches = _reach(book, mode, taps, source.rows.take(starts, axis=0), target.extents)
        wrong = ~reaches | (cells != target.rows.take(ends, axis=0)).any(axis=1)
        demand_none(wrong, f"{pair} joins cells that this offset does not join")
        used[ends] = True

        cells, reaches = _reach(book, mode, taps, sampled_rows, target.extents)
        if not all_are_reached:
            reaches[reaches] = index.find(cells[reaches]) >= 0
        if (lost := np.setdiff1d(sample[reaches], starts, assume_unique=True)).size:
            raise Violation(f"offset {number} lacks the pair of row {lost[0]} of {source.name}")
    demand_none(~used & all_are_reached, f"no pair reaches row {{}} of {target.name}")
    return len(sample)
