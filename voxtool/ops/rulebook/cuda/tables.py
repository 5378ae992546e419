"""From the tables of a search to the arrays of a rulebook, in any layout."""

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.tables import by_offset, compact
from voxtool.core.geometry import Geometry
from voxtool.core.results import Array
from voxtool.ops.rulebook.layouts import layout_named


def wanted_for(layout: str, geometry: Geometry) -> set[str]:
    """The arrays of `search_tables` that a layout, or `counts`, is made from."""
    if layout == "table":
        return {"counter", "pair_fwd", "mask"} | (set() if geometry.mirrored else {"pair_bwd"})
    return {"counts"} if layout == "counts" else {"counter", "pair_bwd"}


def in_layout(arrays: dict[str, Array], layout: str, wide: bool) -> tuple[dict[str, Array], int]:
    """The rulebook's arrays, and its number of pairs, for which it waits."""
    counter = arrays["counter"].get()
    total, offsets = (
        int(counter.sum(dtype=np.int64)),
        runtime.upload(layout_named(layout).offsets_of(counter)),
    )
    arrays["offsets"] = offsets
    if layout == "table":
        return arrays, total
    table = arrays.pop("pair_bwd")
    pairs = compact(table, None, total, False)
    if layout == "pairs":
        return arrays | {"rulebook": pairs}, total
    if layout == "spconv":
        lines = runtime.filled((2, *table.shape), np.int32, 0xFF)
        by_offset(pairs, offsets, len(counter), lines)
        return arrays | {"pair": lines, "pair_num": arrays["counter"]}, total
    numbered = runtime.empty((3, total), np.int64 if wide else np.int32)
    by_offset(pairs, offsets.astype(np.int64), len(counter), numbered)
    outputs = arrays["out_indices"].T.astype(numbered.dtype, order="C")
    return arrays | {"rulebook": numbered, "out_indices": outputs}, total
