"""Rulebooks on the GPU: a survey, one wait to learn the result's size, and a kernel that writes it.

A single frame takes about as long here as on the GPU, so this path passes raw addresses, caches what does not
depend on the rows, and allocates while the survey runs.
"""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from cupy.cuda import alloc
from cupy.cuda import runtime as cudart

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.rank_index import NODE_BYTES, plan_index
from voxtool.backends.cuda.runtime import GRID_STATE_BYTES, empty, filled
from voxtool.core.errors import LimitError
from voxtool.core.geometry import Geometry, Shape
from voxtool.core.limits import check_rows
from voxtool.core.results import Array
from voxtool.ops.rulebook.checks import check_paddle_offsets, explain_fault
from voxtool.ops.rulebook.layouts import arrange
from voxtool.ops.rulebook.level import Level, output_extents
from voxtool.ops.rulebook.plan import EMIT_SOURCE, SURVEY_SOURCE, TILE, emit_name, plan_walk

UNSORTED, OUTSIDE, DUPLICATES, TOO_LARGE, INDEXED = 1, 2, 4, 8, 16
"""`Flag` in layer.cuh."""
TOO_MANY_CELLS = 1 << 62

STAGE_FROM_ROWS = 1 << 18
"""Below this, scattered lookups hit the cache, and staging's two extra passes cost more than they save."""
_MOST_STAGED_BYTES = 160

_INT32, _UINT32, _INT64 = np.dtype(np.int32), np.dtype(np.uint32), np.dtype(np.int64)


class Index(NamedTuple):
    """A level's index on the GPU."""

    memory: Any
    halo: int
    flags: int
    slots: tuple[int, ...]
    """`Layer`'s fields from `index` on."""


class _Plan:
    """What a layer needs that does not depend on the rows."""

    def __init__(self, geometry: Geometry, extents: Shape, layout: str, keep_index: bool, wide: bool) -> None:
        out = output_extents(geometry, extents)
        self.subm = geometry.mode == "submanifold"
        self.layout, self.volume, self.out_shape = layout, geometry.volume, out[1:]
        self.walk = walk = plan_walk(geometry, keep_index)
        self.survey = runtime.kernel(SURVEY_SOURCE, "survey", walk.defines)
        self.emit = runtime.kernel(EMIT_SOURCE, emit_name(layout, wide), walk.defines)
        self.most_blocks = self.survey.resident_blocks(TILE)
        in_leaves = (*out[:-1], -(-out[-1] // (32 - 2 * walk.halo)))
        self.leaf_ids = prod(in_leaves)
        self.slots = (*extents, *out[1:], *(prod(in_leaves[axis:]) for axis in range(1, len(out))))
        self.lists_pairs = layout not in ("table", "counts")
        self.size_known = self.subm and layout not in ("pairs", "paddle")


@lru_cache(maxsize=1024)
def _plan(gpu: int, *arguments: Any) -> _Plan:
    return _Plan(*arguments)


def _start_survey(plan: _Plan, level: Level, stream: int, report: int) -> tuple[Index, tuple[int, ...], Any]:
    """Launches the survey. Returns the output's index, the slots of `Layer`, and memory to hold until the end."""
    rows, walk = level.coords.shape[0], plan.walk
    tiles = -(-rows // TILE)
    index = level.index if plan.subm and level.index and level.index.halo == walk.halo else None

    # One allocation: the grid's state and the top level, which are zeroed together, then the rest of the index.
    if index is None:
        depth, top, capacity = plan_index(plan.leaf_ids, rows, rows * walk.marks_per_row)
        nodes_end = GRID_STATE_BYTES + NODE_BYTES * capacity
        size = nodes_end + 8 * (rows if plan.subm else capacity - top)
    else:
        top, size = 0, GRID_STATE_BYTES
    starts = size
    size += 8 * (plan.volume * tiles + 1)
    memory = alloc(size)
    base = memory.ptr
    cudart.memsetAsync(base, 0, GRID_STATE_BYTES + NODE_BYTES * top, stream)
    if index is None:
        rest = base + nodes_end
        ids, row_of, rank_of = (0, rest, rest + 4 * rows) if plan.subm else (rest, 0, 0)
        index = Index(
            memory, walk.halo, 0, (base + GRID_STATE_BYTES, ids, depth, top, capacity, row_of, rank_of)
        )

    may_stage = plan.subm and rows >= STAGE_FROM_ROWS and walk.staged_bytes <= _MOST_STAGED_BYTES
    staged = alloc(rows * walk.staged_bytes) if may_stage and index.flags != INDEXED else None
    inputs = (level.coords.data.ptr, rows, tiles)
    layer = (*plan.slots, *inputs, base, report, base + starts, staged.ptr if staged else 0, *index.slots)
    blocks = min(max(tiles, top // (4 * TILE)), plan.most_blocks)
    plan.survey.launch(blocks, TILE, stream, (index.flags, plan.lists_pairs, *layer), True)
    return index, layer, (memory, staged)


def _wait_for_report(level: Level, stream: int, mailbox: runtime.Mailbox) -> list[int]:
    """Waits for the GPU, raises what it found wrong, and returns the fields of `Report`."""
    cudart.streamSynchronize(stream)
    report = mailbox.values[:6].tolist()
    if report[0] & (OUTSIDE | DUPLICATES):
        explain_fault(level.given.get(), level.extents)
    if report[0] & TOO_LARGE:
        if report[2] == TOO_MANY_CELLS:
            raise LimitError("The output's index would exceed 2**32 nodes.\nSplit the input.")
        check_rows(report[2], "output voxels")
    return report


def _allocate(plan: _Plan, level: Level, outputs: int, pairs: int) -> dict[str, Array]:
    """The arrays that set a layout apart. The first is `Emit::values`."""
    layout, volume, (rows, columns) = plan.layout, plan.volume, level.coords.shape
    if layout == "pairs":
        return {"rulebook": empty((2, pairs), _INT32)}
    if layout == "table":
        words = (outputs, -(-volume // 32))
        if plan.subm:
            return {"pair_fwd": empty((volume, rows), _INT32), "mask": empty(words, _UINT32)}
        forward, backward = filled((volume, outputs), _INT32, 0xFF), filled((volume, rows), _INT32, 0xFF)
        return {"pair_fwd": forward, "pair_bwd": backward, "mask": filled(words, _UINT32)}
    if layout == "spconv":
        return {"pair": filled((2, volume, rows), _INT32, 0xFF)}
    if layout == "counts":
        return {"counts": filled((2, level.batch_size), _INT64)}
    check_paddle_offsets(pairs)
    dtype = _INT64 if level.wide else _INT32
    return {"rulebook": empty((3, pairs), dtype), "out_indices": empty((columns, outputs), dtype)}


def _address(array: Array | None) -> int:
    return 0 if array is None else array.data.ptr


def _without_rows(level: Level, geometry: Geometry, layout: str) -> tuple[dict[str, Array], int, Level]:
    shape = output_extents(geometry, level.extents)[1:]
    output = level if geometry.mode == "submanifold" else level.leading_to(level.coords, shape, None)
    if layout == "counts":
        return {"counts": filled((2, level.batch_size), _INT64)}, 0, output
    none = np.empty(level.coords.shape, np.int32)
    arrays = arrange([(none[:, 0], none[:, 0])] * geometry.volume, layout, 0, none, level.wide)
    return {name: runtime.upload(array) for name, array in arrays.items()}, 0, output


def build(
    level: Level, geometry: Geometry, layout: str, keep_index: bool
) -> tuple[dict[str, Array], int, Level]:
    """A rulebook's arrays, its number of pairs, and the output level. The arrays may still be in the making."""
    rows, columns = level.coords.shape
    if not rows:
        return _without_rows(level, geometry, layout)
    extents = level.extents
    if 0 in extents:
        explain_fault(level.given.get(), extents)
    plan = _plan(cudart.getDevice(), geometry, extents, layout, keep_index, level.wide)
    stream, mailbox = runtime.stream(), runtime.mailbox()
    index, layer, _held = _start_survey(plan, level, stream, mailbox.address)

    volume = plan.volume
    counter = empty(volume, _INT32)
    offsets = empty(volume, _INT32) if layout == "paddle" else empty(volume + 1, _INT64)
    report = (0, 0, rows, 0, 0, 0) if plan.size_known else _wait_for_report(level, stream, mailbox)
    flags, pairs, outputs, first_leaf, end_leaf, strays = report

    arrays = _allocate(plan, level, outputs, pairs)
    out_indices, blocks = level.coords, -(-rows // TILE)
    seen, stray_table, stray_slots, claims = _address(arrays.get("mask")), 0, 0, None
    if not plan.subm:
        out_indices = empty((outputs, columns), _INT32)
        blocks += -(-(end_leaf - first_leaf) // TILE)
        # Ascending rows are distinct. Others are checked as they are written, which needs no index of them.
        if flags & UNSORTED and not level.checked:
            seen_words = 0 if layout == "table" else -(-outputs * volume // 32)
            stray_slots = 1 << (2 * strays).bit_length()
            claims = filled(stray_slots + seen_words, _UINT32)
            stray_table = claims.data.ptr
            seen = seen if layout == "table" else stray_table + 4 * stray_slots
    targets = (
        counter,
        offsets,
        next(iter(arrays.values())),
        arrays.get("pair_bwd"),
        out_indices,
        arrays.get("out_indices"),
    )
    sizes = (stray_slots, outputs, first_leaf, end_leaf)
    plan.emit.launch(blocks, TILE, stream, (*layer, *map(_address, targets), seen, stray_table, *sizes))
    if plan.size_known or claims is not None:
        flags, pairs = _wait_for_report(level, stream, mailbox)[:2]

    level.checked = True
    if plan.subm:
        level.index, output = Index(index.memory, index.halo, INDEXED | flags, index.slots), level
        if layout == "table":
            arrays["pair_bwd"] = arrays["pair_fwd"][::-1]
    else:
        kept = Index(index.memory, index.halo, INDEXED, index.slots) if keep_index else None
        output = level.leading_to(out_indices, plan.out_shape, kept)
    if layout == "spconv":
        arrays["pair_num"] = counter
    return {"out_indices": out_indices, "counter": counter, "offsets": offsets, **arrays}, pairs, output


def count(level: Level, geometry: Geometry, keep_index: bool) -> tuple[Array, Level]:
    """Each frame's output voxels and pairs, and the output level."""
    arrays, _, output = build(level, geometry, "counts", keep_index)
    return arrays["counts"], output
