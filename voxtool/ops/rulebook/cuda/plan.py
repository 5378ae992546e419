"""What a rulebook on the GPU needs that does not depend on the rows: its kernels, and its scratch's parts."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.rank_index import ID_BYTES, NODE_BYTES, IndexSizes, plan_index
from voxtool.backends.cuda.structs import read_struct
from voxtool.core.geometry import Geometry, Shape
from voxtool.ops.rulebook.cuda.walk import (
    EMIT_SOURCE,
    SEARCH_SOURCE,
    STAGE_SOURCE,
    SURVEY_SOURCE,
    TILE,
    Walk,
    centre_only,
    emit_name,
    leaf_strides,
    plan_walk,
    search_defines,
)
from voxtool.ops.rulebook.level import output_extents

OUTCOME_BYTES = 16
STARTS_AT = OUTCOME_BYTES + 64
"""Between them is room for findings that the host does not wait for."""


def _walk_specs(walk: Walk, layout: str, wide: bool) -> list[KernelSpec]:
    """The survey, any stage, and the emit."""
    stages = [(STAGE_SOURCE, "stage")] if walk.staged_bytes else []
    kernels = [(SURVEY_SOURCE, "survey"), *stages, (EMIT_SOURCE, emit_name(layout, wide))]
    return [KernelSpec(*kernel, walk.defines) for kernel in kernels]


def search_spec(geometry: Geometry) -> KernelSpec:
    """The kernel that finds the pairs of a `searched` geometry."""
    return KernelSpec(SEARCH_SOURCE, "search", search_defines(geometry))


def load_kernels(layers: Sequence[tuple[Geometry, bool]], layout: str, wide: bool) -> None:
    """Compile the kernels of these (geometry, keep_index) side by side. The surveys take longest."""
    wanted = []
    for geometry, keep_index in layers:
        if not geometry.searched:
            wanted += _walk_specs(plan_walk(geometry, keep_index), layout, wide)
            continue
        wanted += [
            search_spec(geometry),
            *_walk_specs(plan_walk(centre_only(geometry.dims), True), "table", False),
        ]
        if geometry.finds_outputs:
            wanted += _walk_specs(plan_walk(geometry, True), "outputs", False)
    runtime.kernels(sorted(wanted, key=lambda spec: spec.path != SURVEY_SOURCE))


class Scratch(NamedTuple):
    """The size of a survey's scratch, and the offsets of the index's parts."""

    size: int
    sizes: IndexSizes | None = None
    """The index's; None where an earlier layer built it. Then there are no parts."""
    nodes: int = 0
    ids: int = 0
    per_row: int = 0
    """`row_of`, or a strided layer's `claims`."""
    leaf_of: int = 0
    """0 if it is not kept."""


class GridWalk:
    """One layer's walk on one grid."""

    def __init__(self, geometry: Geometry, extents: Shape, keep_index: bool) -> None:
        self.geometry = geometry
        self.out_extents = out = output_extents(geometry, extents)
        self.walk = plan_walk(geometry, keep_index)
        self.volume, self.subm, self.keep_index = (
            self.walk.offsets,
            geometry.mode == "submanifold",
            keep_index,
        )
        self.leaf_ids, *strides = leaf_strides(out, self.walk.overlap)
        self.grids = self.pack("Grids", extent=extents, out_extent=out[1:], leaf_stride=strides)
        self.unstaged = self.pack("Staging", records=0, tallies=0, dealt=0, dealt_from=0, ranked=0)

    def pack(self, struct: str, **fields: Any) -> bytes:
        """`Layer`, or one of the structs within it."""
        return read_struct(SURVEY_SOURCE, struct, self.walk.defines).pack(**fields)

    def index_parts(self, start: int, rows: int) -> Scratch:
        """Scratch that has, from `start` on, the index of the outputs of so many rows."""
        sizes = plan_index(self.leaf_ids, rows, rows * self.walk.marks_per_row)
        nodes = start + NODE_BYTES  # `find` needs an empty node before them.
        ids = nodes + NODE_BYTES * sizes.capacity
        per_row = ids + (0 if self.subm else ID_BYTES * (sizes.capacity - sizes.top_size))
        leaf_of = per_row + 4 * rows
        kept = 4 * rows * self.walk.kept_leaves if sizes.depth > 1 else 0
        return Scratch(leaf_of + kept, sizes, nodes, ids, per_row, kept and leaf_of)


class Plan(GridWalk):
    """The same with its kernels for a layout. Make it with the GPU `gpu` current.

    Without `stage`, it spends no memory on speed.
    """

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
        super().__init__(geometry, extents, keep_index)
        self.layout, self.out_shape = layout, self.out_extents[1:]
        self.survey, *stages, self.emit = runtime.kernels(_walk_specs(self.walk, layout, wide))
        self.stage = stages[0] if stages and stage else None
        self.size_known = self.subm and layout not in ("pairs", "paddle")
        self.survey_counts = not (self.subm and layout in ("table", "counts"))
        self.takes_notes = stage and self.survey_counts and self.walk.noted_bytes > 0
        self.pack_layer = self.survey.arguments.given(grids=self.grids, count=self.survey_counts)
        self.guesses = stage and self.subm and layout == "pairs"
        self.pairs_per_row = 0.0
        """Of the latest inputs, if this plan `guesses` that the next will be alike."""
        self.expects_order = False
        """Whether the latest rows that it indexed were sorted. Then the next get no notes and no staging."""


plan_for = lru_cache(maxsize=1024)(Plan)


@lru_cache(maxsize=4096)
def plan_survey(
    plan: Plan, tiles: int, indexed: bool, noted: bool, shares_gpu: bool
) -> tuple[int, int, Scratch]:
    """The blocks for so many tiles of rows, the offset of their notes or 0, and their scratch.

    That has the outcome, the starts and the notes first.
    """
    resident, end = plan.survey.resident_blocks(TILE), STARTS_AT + 8 * (plan.volume * tiles + 1)
    notes = aligned(end) if noted else 0
    end = notes + plan.walk.noted_bytes * TILE * tiles if noted else end
    scratch = Scratch(end) if indexed else plan.index_parts(end, tiles * TILE)
    depth, top_size, _ = scratch.sizes or (0, 0, 0)
    # Fewer blocks meet sooner at each barrier. A submanifold's search outweighs the barriers of two levels.
    if tiles <= (1 if plan.subm and depth <= 2 else 2) * resident:
        tiles = min(tiles, (resident + 1) // 2)
    most = plan.survey.cooperative_blocks(TILE)
    if not shares_gpu:  # Leave less room, if that spares the blocks a further round of tiles.
        rounds = runtime.blocks_for(tiles, max(most, resident - 2))
        most = max(most, runtime.blocks_for(tiles, rounds))
    return min(max(tiles, top_size // (4 * TILE)), most), notes, scratch


def aligned(offset: int) -> int:
    """The next multiple of 512."""
    return -(-offset // 512) * 512
