"""The rulebook's kernels: every layout for the common layers, and geometries that take the other branches."""

from voxtool.core.geometry import LAYOUTS, Geometry
from voxtool.ops.rulebook.cuda.walk import (
    EMIT_SOURCE,
    FIXED_SOURCE,
    SEARCH_SOURCE,
    STAGE_SOURCE,
    SURVEY_SOURCE,
    emit_name,
    plan_walk,
    search_defines,
)

EVERY_EMIT = [*(emit_name(layout, False) for layout in (*LAYOUTS, "counts")), emit_name("paddle", True)]
LAYERS = [
    (Geometry.create(3, 3, subm=True), False, EVERY_EMIT),
    (Geometry.create(3, 3, stride=2, padding=1), False, EVERY_EMIT),
    (Geometry.create(3, 5, subm=True), False, [emit_name("table", False)]),
    (Geometry.create(2, 2, stride=2), True, [emit_name("pairs", False)]),
    (Geometry.create(4, 3, stride=2, dilation=2, transposed=True), False, [emit_name("pairs", False)]),
    (Geometry.create(1, 5, stride=3, dilation=2**30), False, [emit_name("spconv", False)]),
    (Geometry.create(3, 3, stride=2, parents=True), True, [emit_name("outputs", False)]),
    (Geometry.create(3, 3, stride=2, cross=True), True, [emit_name("outputs", False)]),
]
CONVERSIONS = [
    "table_mask",
    "compact",
    "swap_last_rows<int>",
    "swap_last_rows<i64>",
    "by_offset<int>",
    "by_offset<i64>",
]

KERNELS = [("backends/cuda/tables/tables.cu", name, "") for name in CONVERSIONS]
for geometry, keep_index, emits in LAYERS:
    defines = plan_walk(geometry, keep_index).defines
    KERNELS += [(STAGE_SOURCE, "stage", defines)] if geometry.mode == "submanifold" else []
    KERNELS += [(SURVEY_SOURCE, "survey", defines), *((EMIT_SOURCE, name, defines) for name in emits)]
    KERNELS += [(SEARCH_SOURCE, "search", search_defines(geometry))] if geometry.mode != "submanifold" else []
    KERNELS += [(FIXED_SOURCE, name, defines) for name in ("survey_fixed", "write_fixed")]
KERNELS += [
    ("ops/rulebook/cuda/kernels/ordering.cu", "order_masks", ""),
    ("ops/rulebook/cuda/kernels/listing.cu", "list_table", ""),
]
