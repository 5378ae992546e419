"""Planning and launching survey.cu and stage.cu, and hearing their report."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

from cupy.cuda import alloc

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.rank_index import ID_BYTES, NODE_BYTES, plan_index
from voxtool.core.errors import LimitError
from voxtool.core.geometry import Geometry, Shape
from voxtool.core.limits import check_rows
from voxtool.core.results import Array
from voxtool.ops.rulebook.checks import explain_fault
from voxtool.ops.rulebook.cuda.walk import (
    EMIT_SOURCE,
    STAGE_SOURCE,
    SURVEY_SOURCE,
    TILE,
    emit_name,
    plan_walk,
)
from voxtool.ops.rulebook.level import Level, output_extents

UNSORTED, OUTSIDE, DUPLICATES, TOO_LARGE, INDEXED = 1, 2, 4, 8, 16
"""`Flag` in layer.cuh."""
FAULTS = OUTSIDE | DUPLICATES | TOO_LARGE
REPORT_FIELDS = 6
_VERDICT_BYTES = 16
_TOO_MANY_CELLS = 1 << 62

STAGE_FROM_ROWS = 1 << 18
"""Below this, scattered lookups hit the cache, and staging costs more than it saves."""
DEAL_FROM_ROWS = 1 << 21
"""About where the index of a surface outgrows the cache."""

Slots = tuple[int, ...]
_UNSTAGED: Slots = (0, 0, 0, 0)
Index = tuple[int, int, Slots, Any]
"""A level's index on the GPU: its halo, its flags, `Layer`'s fields from `index` on, and their memory."""


def load_kernels(layers: Sequence[tuple[Geometry, bool]], layout: str, wide: bool) -> list[runtime.Kernel]:
    """For these (geometry, keep_index): the surveys, which take longest to compile, any stages, the emits."""
    walks = [plan_walk(*layer) for layer in layers]
    wanted = [(SURVEY_SOURCE, "survey", walk.defines) for walk in walks]
    wanted += [(STAGE_SOURCE, "stage", walk.defines) for walk in walks if walk.staged_bytes]
    wanted += [(EMIT_SOURCE, emit_name(layout, wide), walk.defines) for walk in walks]
    return runtime.kernels(wanted)


class Plan:
    """What a layer needs that does not depend on the rows."""

    def __init__(
        self,
        gpu: int,
        geometry: Geometry,
        extents: Shape,
        layout: str,
        keep_index: bool,
        wide: bool,
        stage: bool,
    ) -> None:
        out = output_extents(geometry, extents)
        self.gpu, self.layout, self.volume, self.out_shape = gpu, layout, geometry.volume, out[1:]
        self.subm, self.keep_index = geometry.mode == "submanifold", keep_index
        self.walk = walk = plan_walk(geometry, keep_index)
        self.survey, *stages, self.emit = load_kernels([(geometry, keep_index)], layout, wide)
        self.stage = stages[0] if stages and stage else None
        self.most_blocks = self.survey.resident_blocks(TILE)
        in_leaves = (*out[:-1], -(-out[-1] // (32 - 2 * walk.halo)))
        self.leaf_ids = prod(in_leaves)
        self.slots = (*extents, *out[1:], *(prod(in_leaves[axis:]) for axis in range(1, len(out))))
        self.size_known = self.subm and layout not in ("pairs", "paddle")
        self.survey_counts = not (self.subm and layout in ("table", "counts"))


plan_for = lru_cache(maxsize=1024)(Plan)


@lru_cache(maxsize=4096)
def _lay_out(plan: Plan, tiles: int, indexed: bool) -> tuple[int, int, int, int, int, int, Slots]:
    """The survey's blocks, and the size of its scratch, which begins with the verdict and the starts.

    Unless `indexed`, the offsets of four more parts follow: the index's nodes and ids; row_of, or a strided
    layer's claims; and leaf_of, or 0. Last come the index's depth, top_size and capacity.
    """
    rows, walk = tiles * TILE, plan.walk
    nodes = _VERDICT_BYTES + 8 * (plan.volume * tiles + 1)
    nodes += NODE_BYTES  # `find` needs an empty node before them.
    if indexed:
        return min(tiles, plan.most_blocks), nodes, 0, 0, 0, 0, ()
    depth, top, capacity = sizes = plan_index(plan.leaf_ids, rows, rows * walk.marks_per_row)
    blocks = min(max(tiles, top // (4 * TILE)), plan.most_blocks)
    ids = nodes + NODE_BYTES * capacity
    per_row = ids + (0 if plan.subm else ID_BYTES * (capacity - top))
    leaf_of = per_row + 4 * rows
    kept = 4 * rows * walk.kept_leaves if depth > 1 else 0
    return blocks, leaf_of + kept, nodes, ids, per_row, kept and leaf_of, sizes


def _aligned(offset: int) -> int:
    return -(-offset // 512) * 512


def _staging(plan: Plan, coords: Array, sizes: Slots) -> tuple[Any, Slots, int]:
    """Memory for an input that may be unsorted, and `Layer`'s fields from `staged` to `ranked`.

    `sizes` are those of the index to be built, if there is one. Dealing needs that index's ids, whose address
    comes third, or 0. They follow the dealt voxels and rows, and the records later overwrite all three.
    """
    rows = len(coords)
    records = plan.walk.staged_bytes * rows
    if not sizes or rows < DEAL_FROM_ROWS:
        memory = alloc(records)
        return memory, (memory.ptr, 0, 0, 0), 0
    _, top, capacity = sizes
    ids = _aligned(coords.nbytes + 4 * rows)
    ranked = _aligned(max(records, ids + ID_BYTES * (capacity - top)))
    memory = alloc(ranked + coords.nbytes)
    base = memory.ptr
    return memory, (base, base, base + coords.nbytes, base + ranked), base + ids


def start_survey(plan: Plan, level: Level, stream: int, report: int) -> tuple[Index, Slots, int, Any]:
    """Launch it. Returns the output's index, `Layer`'s slots, its claims, and memory for the emit."""
    coords, halo, index = level.coords, plan.walk.halo, level.index
    rows = len(coords)
    tiles = (rows + TILE - 1) // TILE
    indexed = index is not None and plan.subm and index[0] == halo
    blocks, size, nodes, ids, per_row, leaf_of, sizes = _lay_out(plan, tiles, indexed)
    memory = alloc(size)
    base = memory.ptr
    ids, row_of, claims = (0, base + per_row, 0) if plan.subm else (base + ids, 0, base + per_row)
    staging, staged = None, _UNSTAGED
    if rows >= STAGE_FROM_ROWS and plan.stage and not (indexed and index[1] == INDEXED):
        staging, staged, ids = _staging(plan, coords, sizes)
    if not indexed:
        # A later layer that shares this index never reads its ids, so they may go with `staging`.
        index = halo, 0, (base + nodes, ids, *sizes, row_of), memory

    state = runtime.grid_state(plan.gpu, stream)
    fields = (
        coords.data.ptr,
        rows,
        tiles,
        state,
        report,
        base,
        base + _VERDICT_BYTES,
        leaf_of and base + leaf_of,
    )
    layer = plan.slots + fields + (claims,) + staged + index[2]
    plan.survey.launch(blocks, TILE, stream, (index[1], plan.survey_counts, *layer), True)
    if plan.stage and staging is not None:
        blocks = min(tiles, plan.stage.resident_blocks(TILE))
        plan.stage.launch(blocks, TILE, stream, (plan.survey_counts, *layer), True)
    return index, layer, claims, (memory, staging)


def finished(index: Index, flags: int) -> Index:
    """The index of a survey that has reported `flags` for the indexed rows, ready for later layers."""
    return index[0], INDEXED | flags, index[2], index[3]


def raise_fault(level: Level, flags: int, outputs: int) -> None:
    """Raise the error for a report that has `FAULTS`."""
    if not flags & TOO_LARGE:
        explain_fault(level.given.get(), level.extents)
    if outputs == _TOO_MANY_CELLS:
        raise LimitError("The output's index would exceed 2**32 nodes.\nSplit the input.")
    check_rows(outputs, "output voxels")
