"""Planning and launching survey.cu, and hearing its report."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

from cupy.cuda import alloc

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import compile_kernels
from voxtool.backends.cuda.rank_index import NODE_BYTES, plan_index
from voxtool.core.errors import LimitError
from voxtool.core.geometry import Geometry, Shape
from voxtool.core.limits import check_rows
from voxtool.ops.rulebook.checks import explain_fault
from voxtool.ops.rulebook.level import Level, output_extents
from voxtool.ops.rulebook.plan import EMIT_SOURCE, SURVEY_SOURCE, TILE, emit_name, plan_walk

UNSORTED, OUTSIDE, DUPLICATES, TOO_LARGE, INDEXED = 1, 2, 4, 8, 16
"""`Flag` in layer.cuh."""
FAULTS = OUTSIDE | DUPLICATES | TOO_LARGE
REPORT_FIELDS = 6
_TOO_MANY_CELLS = 1 << 62

STAGE_FROM_ROWS = 1 << 18
"""Below this, scattered lookups hit the cache, and staging costs more than it saves."""
_STAGE_BELOW_ROWS = 1 << 28
_MOST_STAGED_GROUPS = 5
"""Enough for 5 x 5 x 5. Staging larger kernels could take more memory than their result."""

_compiled: set[tuple[int, tuple[str, str, str]]] = set()

Slots = tuple[int, ...]
Index = tuple[int, int, Slots, Any]
"""A level's index on the GPU: its halo, its flags, `Layer`'s fields from `index` on, and their memory."""


def compile_ahead(gpu: int, layers: Sequence[tuple[Geometry, bool]], layout: str, wide: bool) -> None:
    """Compile the kernels of these (geometry, keep_index) side by side, which is quicker than in turn."""
    defines = [plan_walk(*layer).defines for layer in layers]
    kernels = [(SURVEY_SOURCE, "survey", each) for each in defines]
    kernels += [(EMIT_SOURCE, emit_name(layout, wide), each) for each in defines]
    if new := [kernel for kernel in kernels if (gpu, kernel) not in _compiled]:
        compile_kernels(new, runtime.architecture(gpu))
        _compiled.update((gpu, kernel) for kernel in new)


class Plan:
    """What a layer needs that does not depend on the rows."""

    def __init__(
        self, gpu: int, geometry: Geometry, extents: Shape, layout: str, keep_index: bool, wide: bool
    ) -> None:
        out = output_extents(geometry, extents)
        self.gpu, self.layout, self.volume, self.out_shape = gpu, layout, geometry.volume, out[1:]
        self.subm, self.keep_index = geometry.mode == "submanifold", keep_index
        self.walk = walk = plan_walk(geometry, keep_index)
        compile_ahead(gpu, [(geometry, keep_index)], layout, wide)
        self.survey = runtime.kernel(SURVEY_SOURCE, "survey", walk.defines)
        self.emit = runtime.kernel(EMIT_SOURCE, emit_name(layout, wide), walk.defines)
        self.most_blocks = self.survey.resident_blocks(TILE)
        in_leaves = (*out[:-1], -(-out[-1] // (32 - 2 * walk.halo)))
        self.leaf_ids = prod(in_leaves)
        self.slots = (*extents, *out[1:], *(prod(in_leaves[axis:]) for axis in range(1, len(out))))
        self.may_stage = self.subm and walk.groups <= _MOST_STAGED_GROUPS
        self.size_known = self.subm and layout not in ("pairs", "paddle")
        self.survey_counts = not (self.subm and layout in ("table", "counts"))


plan_for = lru_cache(maxsize=1024)(Plan)


def start_survey(plan: Plan, level: Level, stream: int, report: int) -> tuple[Index, Slots, Any]:
    """Launch it. Returns the output's index, the slots of `Layer`, and memory to hold until the emit."""
    walk, rows = plan.walk, len(level.coords)
    tiles = (rows + TILE - 1) // TILE
    index: Index | None = level.index if plan.subm else None

    # One allocation: the verdict, the starts, and the index unless the level has one that suits.
    size = 16 + 8 * plan.volume * tiles
    if index is not None and index[0] == walk.halo:
        memory, top = alloc(size), 0
        base = memory.ptr
    else:
        depth, top, capacity = plan_index(plan.leaf_ids, rows, rows * walk.marks_per_row)
        nodes_end = size + NODE_BYTES * capacity
        memory = alloc(nodes_end + 8 * (rows if plan.subm else capacity - top))
        base = memory.ptr
        rest = base + nodes_end
        if plan.subm:
            index = walk.halo, 0, (base + size, 0, depth, top, capacity, rest, rest + 4 * rows), memory
        else:
            index = walk.halo, 0, (base + size, rest, depth, top, capacity, 0, 0), memory

    staging, staged, masks = None, 0, 0
    if STAGE_FROM_ROWS <= rows < _STAGE_BELOW_ROWS and plan.may_stage and index[1] != INDEXED:
        records = walk.groups * tiles * TILE
        staging = alloc(36 * records)
        staged, masks = staging.ptr, staging.ptr + 32 * records
    state = runtime.grid_state(plan.gpu, stream)
    fields = (level.coords.data.ptr, rows, tiles, state, report, base, base + 8, staged, masks)
    layer = plan.slots + fields + index[2]
    blocks = min(max(tiles, top // (4 * TILE)), plan.most_blocks)
    plan.survey.launch(blocks, TILE, stream, (index[1], plan.survey_counts, *layer), True)
    return index, layer, (memory, staging)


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
