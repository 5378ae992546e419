"""Rulebooks on the GPU: a survey, one wait to learn the result's size, and a kernel that writes it.

On a single frame this code takes longer than the kernels. So it passes raw addresses, caches what does not
depend on the rows, and does what it can while the GPU is busy.
"""

from typing import Any

import numpy as np
from cupy.cuda import alloc, get_current_stream
from cupy.cuda import runtime as cudart

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.runtime import empty, filled
from voxtool.core.errors import DataError, LimitError
from voxtool.core.geometry import Geometry
from voxtool.core.results import Array
from voxtool.ops.rulebook.checks import check_inside, check_paddle_offsets, explain_fault
from voxtool.ops.rulebook.cuda_survey import (
    FAULTS,
    REPORT_FIELDS,
    UNSORTED,
    Index,
    Plan,
    Slots,
    finished,
    plan_for,
    raise_fault,
    start_survey,
)
from voxtool.ops.rulebook.layouts import arrange
from voxtool.ops.rulebook.level import Level, output_extents
from voxtool.ops.rulebook.plan import TILE

Arrays = dict[str, Array]
Built = tuple[Arrays, int, Level]
_MOST_LISTING_BLOCKS = 1024
_INT32, _UINT32, _INT64 = np.dtype(np.int32), np.dtype(np.uint32), np.dtype(np.int64)


def _allocate(plan: Plan, level: Level, outputs: int, pairs: int, into: Arrays) -> Slots:
    """Add the arrays that set a layout apart. Returns `Emit`'s values, pair_bwd, out_columns and seen."""
    layout, volume = plan.layout, plan.volume
    if layout == "pairs":
        book = into["rulebook"] = empty((2, pairs), _INT32)
        return book.data.ptr, 0, 0, 0
    rows, columns = level.coords.shape
    if layout == "table":
        words = (outputs, (volume + 31) // 32)
        if plan.subm:
            forward, mask = into["pair_fwd"], into["mask"] = (
                empty((volume, rows), _INT32),
                empty(words, _UINT32),
            )
            return forward.data.ptr, 0, 0, mask.data.ptr
        forward = into["pair_fwd"] = filled((volume, outputs), _INT32, 0xFF)
        backward = into["pair_bwd"] = filled((volume, rows), _INT32, 0xFF)
        mask = into["mask"] = filled(words, _UINT32)
        return forward.data.ptr, backward.data.ptr, 0, mask.data.ptr
    if layout == "spconv":
        pair = into["pair"] = filled((2, volume, rows), _INT32, 0xFF)
        into["pair_num"] = into["counter"]
        return pair.data.ptr, 0, 0, 0
    if layout == "counts":
        counts = into["counts"] = filled((2, level.batch_size), _INT64)
        return counts.data.ptr, 0, 0, 0
    check_paddle_offsets(pairs)
    dtype = _INT64 if level.wide else _INT32
    book = into["rulebook"] = empty((3, pairs), dtype)
    by_column = into["out_indices"] = empty((columns, outputs), dtype)
    return book.data.ptr, 0, by_column.data.ptr, 0


def _without_rows(level: Level, geometry: Geometry, layout: str) -> Built:
    shape, level.checked = output_extents(geometry, level.extents)[1:], True
    output = level if geometry.mode == "submanifold" else level.leading_to(level.coords, shape, None)
    if layout == "counts":
        return {"counts": filled((2, level.batch_size), _INT64)}, 0, output
    none = np.empty(level.coords.shape, np.int32)
    arrays = arrange([(none[:, 0], none[:, 0])] * geometry.volume, layout, 0, none, level.wide)
    return {name: runtime.upload(array) for name, array in arrays.items()}, 0, output


def _receive(mailbox: runtime.Mailbox, level: Level, stream: int) -> list[int]:
    report = mailbox.receive(REPORT_FIELDS, stream)
    if report[0] & FAULTS:
        raise_fault(level, report[0], report[1])
    return report


def _start(plan: Plan, level: Level, stream: int) -> tuple[runtime.Mailbox, Index, Slots, Arrays, Any]:
    """Launch the survey, and meanwhile allocate what every layout has. The slots are `Emit`'s first."""
    mailbox = runtime.mailbox()
    mailbox.expect()
    index, layer, held = start_survey(plan, level, stream, mailbox.address)
    counter = empty(plan.volume, _INT32)
    offsets = empty(plan.volume, _INT32) if plan.layout == "paddle" else empty(plan.volume + 1, _INT64)
    arrays = {"counter": counter, "offsets": offsets, "out_indices": level.coords}
    return mailbox, index, (*layer, counter.data.ptr, offsets.data.ptr), arrays, held


def _submanifold(plan: Plan, level: Level, stream: int) -> Built:
    mailbox, index, slots, arrays, _held = _start(plan, level, stream)
    rows = len(level.coords)
    report = None if plan.size_known else _receive(mailbox, level, stream)
    targets = _allocate(plan, level, rows, report[-1] if report else 0, arrays)
    plan.emit.launch((rows + TILE - 1) // TILE, TILE, stream, slots + targets + (0, 0, 0, rows, 0, 0, 0))
    if plan.layout == "table":
        arrays["pair_bwd"] = arrays["pair_fwd"][::-1]
    report = report or _receive(mailbox, level, stream)
    level.checked, level.index = True, finished(index, report[0])
    return arrays, report[-1], level


def _to_new_level(plan: Plan, level: Level, stream: int) -> Built:
    mailbox, index, slots, arrays, _held = _start(plan, level, stream)
    rows, columns = level.coords.shape
    flags, outputs, first_leaf, end_leaf, strays, pairs = _receive(mailbox, level, stream)

    # Ascending rows are distinct. Others are checked as they are written, which needs no index of them.
    claims, stray_table, stray_slots, seen = None, 0, 0, 0
    level.checked = level.checked or not flags & UNSORTED
    if not level.checked:
        stray_slots = 1 << (2 * strays).bit_length()
        size = 4 * (stray_slots + outputs * plan.volume // 32 + 1)
        claims = alloc(size)
        stray_table, seen = claims.ptr, claims.ptr + 4 * stray_slots
        cudart.memsetAsync(stray_table, 0, size, stream)

    out_indices = arrays["out_indices"] = empty((outputs, columns), _INT32)
    *targets, mask = _allocate(plan, level, outputs, pairs, arrays)
    leaves = end_leaf - first_leaf
    per_thread = 1 + leaves // (_MOST_LISTING_BLOCKS * TILE)
    blocks = (rows + TILE - 1) // TILE + runtime.blocks_for(leaves, per_thread * TILE)
    rest = (
        mask or seen,
        out_indices.data.ptr,
        stray_table,
        stray_slots,
        outputs,
        first_leaf,
        end_leaf,
        per_thread,
    )
    plan.emit.launch(blocks, TILE, stream, (*slots, *targets, *rest))
    output = level.leading_to(out_indices, plan.out_shape, finished(index, 0) if plan.keep_index else None)
    return arrays, pairs, output


def build(level: Level, geometry: Geometry, layout: str, keep_index: bool) -> Built:
    """A rulebook's arrays, its number of pairs, and the output level. The GPU may still be writing them."""
    if not level.coords.size:
        return _without_rows(level, geometry, layout)
    if 0 in level.extents:
        explain_fault(level.given.get(), level.extents)
    gpu = level.coords.data.device_id
    try:
        plan = plan_for(gpu, geometry, level.extents, layout, keep_index, level.wide)
    except (DataError, LimitError):
        check_inside(
            level.given.get(), level.extents
        )  # As on the CPU, bad rows come before a bad output grid.
        raise
    stream = get_current_stream(gpu).ptr
    try:
        return (_submanifold if plan.subm else _to_new_level)(plan, level, stream)
    except BaseException:
        cudart.streamSynchronize(stream)  # A late report must not reach the next call.
        raise


def finish_checks(level: Level) -> None:
    """Must follow a `build` that has left `level` unchecked. Waits for the search for duplicates."""
    stream = runtime.stream()
    cudart.streamSynchronize(stream)
    _receive(runtime.mailbox(), level, stream)
    level.checked = True


def count(level: Level, geometry: Geometry, keep_index: bool) -> tuple[Array, Level]:
    """Each frame's output voxels and pairs, and the output level."""
    arrays, _, output = build(level, geometry, "counts", keep_index)
    if not level.checked:
        finish_checks(level)
    return arrays["counts"], output
