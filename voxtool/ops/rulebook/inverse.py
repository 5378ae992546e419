"""The inverse of a rulebook, which leads from its output voxels back to its input voxels."""

from dataclasses import replace
from typing import Any

import numpy as np

from voxtool.backends.arrays import on_gpu, operands
from voxtool.core.results import Array, Rulebook
from voxtool.ops.rulebook.layouts import table_mask
from voxtool.ops.rulebook.level import cuda_backend


def _swap_last_rows(array: Array, width: int) -> Array:
    """A copy with the first axis's last two rows exchanged, and the last axis cut or padded to `width`."""
    if on_gpu(array):
        return cuda_backend("cuda.arrays").swap_last_rows(array, width)
    result = np.full((*array.shape[:-1], width), -1, array.dtype)
    kept = min(width, array.shape[-1])
    result[:-2, ..., :kept] = array[:-2, ..., :kept]
    result[-2:, ..., :kept] = array[-2:, ..., :kept][::-1]
    return result


def invert(book: Rulebook) -> Rulebook:
    """The same pairs in the same order, swapped. Features and other traces of the input are left behind."""
    changes: dict[str, Any] = {"coords": book.out_indices, "out_indices": book.coords}
    with operands(book.coords):
        if book.layout == "table":
            changes |= {
                "pair_fwd": book.pair_bwd,
                "pair_bwd": book.pair_fwd,
                "mask": table_mask(book.pair_bwd),
            }
        elif book.layout == "spconv":
            changes["pair"] = _swap_last_rows(book.pair, book.num_outputs)
        else:
            changes["rulebook"] = _swap_last_rows(book.rulebook, book.num_pairs)
        if book.layout == "paddle":
            changes["coords"] = book.out_indices.T.astype(np.int32, order="C")
            changes["out_indices"] = book.coords.T.astype(book.out_indices.dtype, order="C")
    forward = book.mode != "inverse"
    return replace(
        book,
        mode="inverse" if forward else book.attrs.get("inverse_of", "inverse"),
        attrs={"inverse_of": book.mode} if forward else {},
        spatial_shape=book.out_shape,
        out_shape=book.spatial_shape,
        features=None,
        input_inverse=None,
        **changes,
    )
