"""Rulebooks with NumPy."""

import numpy as np

from voxtool.core.geometry import Geometry
from voxtool.host.memory import check_host_memory
from voxtool.ops.rulebook.cpu.counting import count
from voxtool.ops.rulebook.cpu.neighbours import index_of
from voxtool.ops.rulebook.cpu.pairs import pairs_of
from voxtool.ops.rulebook.layouts import Sizes, layout_named
from voxtool.ops.rulebook.level import Level

__all__ = ["build", "count", "index_level", "index_of"]

index_level = index_of


def build(
    level: Level, geometry: Geometry, layout: str, keep_index: bool, onto: Level | None = None
) -> tuple[dict[str, np.ndarray], int, Level]:
    """A rulebook's arrays, its number of pairs, and the output level, which here always has its index."""
    rows = len(level.coords)
    outputs = len(onto.coords) if onto else rows if geometry.mode == "submanifold" else 0
    check_host_memory(
        layout_named(layout).nbytes(Sizes(geometry.volume, rows, outputs)),
        f"A rulebook of {rows:,} voxels in the {layout} layout",
    )
    pairs, output = pairs_of(level, geometry, onto)
    arrays = layout_named(layout).arrange(pairs, len(level.coords), output.coords, level.wide)
    return arrays, sum(len(inputs) for inputs, _ in pairs), output
