"""Rulebooks on the GPU: a survey, one wait to learn the result's size, and a kernel that writes it.

On a single frame this code takes longer than the kernels. So it passes raw addresses, caches what does not
depend on the rows, and does what it can while the GPU is busy.
"""

from math import prod
from traceback import clear_frames
from typing import Any

import numpy as np
from cupy import ndarray
from cupy.cuda import alloc, get_current_stream
from cupy.cuda import runtime as cudart

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.runtime import filled
from voxtool.core.errors import DataError, LimitError
from voxtool.core.geometry import Geometry, Shape
from voxtool.core.results import Array
from voxtool.ops.rulebook.checks import check_inside, check_paddle_offsets, explain_fault
from voxtool.ops.rulebook.cuda.survey import (
    FAULTS,
    REPORT_FIELDS,
    UNSORTED,
    Plan,
    Slots,
    finished,
    plan_for,
    raise_fault,
    start_survey,
)
from voxtool.ops.rulebook.cuda.walk import TILE
from voxtool.ops.rulebook.layouts import layout_named
from voxtool.ops.rulebook.level import Level, output_extents

Arrays = dict[str, Array]
Built = tuple[Arrays, int, Level]
_MOST_LISTING_BLOCKS = 512
_INT32, _UINT32, _INT64 = np.dtype(np.int32), np.dtype(np.uint32), np.dtype(np.int64)


class _Reserved:
    """A result's memory. Making an array costs more than allocating it, so that waits for a busy GPU."""

    __slots__ = ("_pending", "arrays")

    def __init__(self, out_indices: Array = None) -> None:
        self._pending: list[tuple[str, Shape, np.dtype, Any]] = []
        self.arrays: Arrays = {"out_indices": out_indices}

    def add(self, name: str, shape: Shape, dtype: np.dtype) -> int:
        memory = alloc(prod(shape) * dtype.itemsize)
        self._pending.append((name, shape, dtype, memory))
        return memory.ptr

    def add_filled(self, name: str, shape: Shape, dtype: np.dtype, byte: int = 0) -> int:
        if address := self.add(name, shape, dtype):
            cudart.memsetAsync(address, byte, prod(shape) * dtype.itemsize, runtime.stream())
        return address

    def make_arrays(self) -> Arrays:
        for name, shape, dtype, memory in self._pending:
            self.arrays[name] = ndarray(shape, dtype, memory)
        self._pending.clear()
        return self.arrays


def _reserve(plan: Plan, level: Level, outputs: int, pairs: int, into: _Reserved) -> Slots:
    """Add the arrays that set a layout apart. Returns `Emit`'s values, pair_bwd, out_columns and seen."""
    layout, volume = plan.layout, plan.volume
    if layout == "pairs":
        return into.add("rulebook", (2, pairs), _INT32), 0, 0, 0
    rows, columns = level.coords.shape
    if layout == "table":
        words = (outputs, (volume + 31) // 32)
        if plan.subm:
            return into.add("pair_fwd", (volume, rows), _INT32), 0, 0, into.add("mask", words, _UINT32)
        forward = into.add_filled("pair_fwd", (volume, outputs), _INT32, 0xFF)
        backward = into.add_filled("pair_bwd", (volume, rows), _INT32, 0xFF)
        return forward, backward, 0, into.add_filled("mask", words, _UINT32)
    if layout == "spconv":
        return into.add_filled("pair", (2, volume, rows), _INT32, 0xFF), 0, 0, 0
    if layout == "counts":
        return into.add_filled("counts", (2, level.batch_size), _INT64), 0, 0, 0
    check_paddle_offsets(pairs)
    dtype = _INT64 if level.wide else _INT32
    return into.add("rulebook", (3, pairs), dtype), 0, into.add("out_indices", (columns, outputs), dtype), 0


def _without_rows(level: Level, geometry: Geometry, layout: str) -> Built:
    shape, level.checked = output_extents(geometry, level.extents)[1:], True
    output = level if geometry.mode == "submanifold" else level.leading_to(level.coords, shape, None)
    if layout == "counts":
        return {"counts": filled((2, level.batch_size), _INT64)}, 0, output
    none = np.empty(level.coords.shape, np.int32)
    arrays = layout_named(layout).arrange([(none[:, 0], none[:, 0])] * geometry.volume, 0, none, level.wide)
    return {name: runtime.upload(array) for name, array in arrays.items()}, 0, output


def _receive(mailbox: runtime.Mailbox, level: Level, stream: int) -> list[int]:
    report = mailbox.receive(REPORT_FIELDS, stream)
    if report[0] & FAULTS:
        raise_fault(level, report[0], report[1])
    return report


def _reserve_counts(plan: Plan, into: _Reserved) -> Slots:
    """Add the arrays that every layout has. Returns `Emit`'s counter and offsets."""
    volume = plan.volume
    ends = ((volume,), _INT32) if plan.layout == "paddle" else ((volume + 1,), _INT64)
    return into.add("counter", (volume,), _INT32), into.add("offsets", *ends)


def _submanifold(plan: Plan, level: Level, stream: int, mailbox: runtime.Mailbox) -> Built:
    index, layer, _, _held = start_survey(plan, level, stream, mailbox.address)
    rows, result = len(level.coords), _Reserved(level.coords)
    slots = layer + _reserve_counts(plan, result)
    report = None
    if not plan.size_known:
        result.make_arrays()
        report = _receive(mailbox, level, stream)
    slots += _reserve(plan, level, rows, report[-1] if report else 0, result)
    plan.emit.launch((rows + TILE - 1) // TILE, TILE, stream, (*slots, 0, 0, 0, rows, 0, 0))
    arrays = result.make_arrays()
    if plan.layout == "table":
        # `pair_fwd[::-1]`, in half the time.
        last_line = arrays["pair_fwd"].data + 4 * rows * (plan.volume - 1)
        arrays["pair_bwd"] = ndarray((plan.volume, rows), _INT32, last_line, (-4 * rows, 4))
    report = report or _receive(mailbox, level, stream)
    level.checked, level.index = True, finished(index, report[0])
    return arrays, report[-1], level


def _to_new_level(plan: Plan, level: Level, stream: int, mailbox: runtime.Mailbox) -> Built:
    index, layer, claims, _held = start_survey(plan, level, stream, mailbox.address)
    (rows, columns), result = level.coords.shape, _Reserved()
    slots = layer + _reserve_counts(plan, result)
    result.make_arrays()
    flags, outputs, first_leaf, end_leaf, strays, pairs = _receive(mailbox, level, stream)

    # Ascending rows are distinct. Others are checked as they are written, which needs no index of them.
    stray_table, stray_slots, seen = 0, 0, 0
    level.checked = level.checked or not flags & UNSORTED
    if not level.checked:
        if (words := outputs * plan.volume // 32 + 4 * strays + 2) > rows:  # Else `clear_claims` has run.
            larger = filled(words, _UINT32)
            claims = larger.data.ptr
        stray_slots = 1 << (2 * strays).bit_length()
        stray_table, seen = claims, claims + 4 * stray_slots

    out_rows = alloc(4 * columns * outputs)
    *targets, mask = _reserve(plan, level, outputs, pairs, result)
    listing_blocks = min((end_leaf - first_leaf + TILE - 1) // TILE, _MOST_LISTING_BLOCKS)
    rest = (mask or seen, out_rows.ptr, stray_table, stray_slots, outputs, first_leaf, end_leaf)
    plan.emit.launch(listing_blocks + (rows + TILE - 1) // TILE, TILE, stream, (*slots, *targets, *rest))
    out_indices = result.arrays["out_indices"] = ndarray((outputs, columns), _INT32, out_rows)
    output = level.leading_to(out_indices, plan.out_shape, finished(index, 0) if plan.keep_index else None)
    return result.make_arrays(), pairs, output


def build(level: Level, geometry: Geometry, layout: str, keep_index: bool, stage: bool = True) -> Built:
    """A rulebook's arrays, its number of pairs, and the output level. The GPU may still be writing them."""
    if not level.coords.size:
        return _without_rows(level, geometry, layout)
    if 0 in level.extents:
        explain_fault(level.given.get(), level.extents)
    gpu = level.coords.data.device_id
    try:
        plan = plan_for(gpu, geometry, level.extents, layout, keep_index, level.wide, stage)
    except (DataError, LimitError):
        # As on the CPU, bad rows come before a bad output grid.
        check_inside(level.given.get(), level.extents)
        raise
    stream, mailbox = get_current_stream(gpu).ptr, runtime.mailbox()
    mailbox.expect()
    try:
        built = (_submanifold if plan.subm else _to_new_level)(plan, level, stream, mailbox)
        if not level.checked:  # The emit is still looking for duplicates.
            cudart.streamSynchronize(stream)
            _receive(mailbox, level, stream)
            level.checked = True
    except BaseException as error:
        cudart.streamSynchronize(stream)  # A late report must not reach the next call.
        if not (isinstance(error, MemoryError) and plan.stage):
            raise
        clear_frames(error.__traceback__)  # They hold this attempt's memory for as long as the error lives.
    else:
        if layout == "spconv":
            built[0]["pair_num"] = built[0]["counter"]
        return built
    return build(level, geometry, layout, keep_index, stage=False)  # Staging only buys speed.


def count(level: Level, geometry: Geometry, keep_index: bool) -> tuple[Array, Level]:
    """Each frame's output voxels and pairs, and the output level."""
    arrays, _, output = build(level, geometry, "counts", keep_index)
    return arrays["counts"], output
