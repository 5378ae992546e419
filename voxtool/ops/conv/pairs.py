"""A rulebook's pairs, which may come from a file and so are never trusted."""

import numpy as np

from voxtool.backends.arrays import on_gpu
from voxtool.core.errors import DataError
from voxtool.core.results import Array
from voxtool.ops.rulebook import Rulebook
from voxtool.ops.rulebook.layouts import Sizes, layout_named, pair_lists


def unsound() -> DataError:
    """The error for a rulebook that no builder could have made."""
    return DataError(
        "The rulebook names pairs or rows that do not exist, or one row twice under one offset.",
        "Build it again.",
    )


def checked_array(book: Rulebook, name: str) -> Array:
    """One of the arrays that hold the pairs, with its type and shape checked."""
    layout, volume = layout_named(book.layout), book.geometry.volume
    index_type = layout.index_types[-1 if book.out_indices.dtype == np.int64 else 0]
    wanted = layout.own_arrays(Sizes(volume, book.num_inputs, book.num_outputs, book.num_pairs, index_type))
    wanted |= {"counter": ("int32", (volume,)), "offsets": ("int64", (volume + 1,))}
    array, (dtype, shape) = getattr(book, name), wanted[name]
    if array is None or array.shape != shape or book.num_pairs < 0:
        raise unsound()
    if array.dtype != dtype:
        raise DataError(f"The rulebook's array `{name}` is {array.dtype}, not {dtype}.", "Build it again.")
    return array


_READ = {
    "pairs": ("rulebook", "offsets"),
    "paddle": ("rulebook", "counter"),
    "spconv": ("pair", "offsets"),
    "table": ("pair_fwd", "pair_bwd", "offsets"),
}


def typed_pairs(book: Rulebook) -> tuple[Array, Array]:
    """`pair_lists`, with their types and shapes checked. Each backend checks their values."""
    arrays = [checked_array(book, name) for name in _READ[layout_named(book.layout).name]]
    pairs, offsets = pair_lists(book)
    if not on_gpu(pairs) and not _listed_faithfully(book, arrays, pairs, offsets):
        raise unsound()
    return pairs, offsets


def _listed_faithfully(
    book: Rulebook, arrays: list[np.ndarray], pairs: np.ndarray, offsets: np.ndarray
) -> bool:
    """Whether the lists say what the layout's own arrays do."""
    if book.layout == "pairs":
        return True
    if book.layout == "paddle":  # Narrowing wraps.
        return arrays[0].dtype == pairs.dtype or np.array_equal(arrays[0][1:], pairs)
    tables = [arrays[0][1]] if book.layout == "spconv" else arrays[:2]
    counts = np.diff(offsets).tolist()
    if offsets[0] or any([np.count_nonzero(line != -1) for line in table] != counts for table in tables):
        return False
    if book.layout == "spconv":
        return True
    # The lists were made from one of the tables, so each pair must be in the other too.
    side = book.mode == "inverse"
    found = np.split(pairs[::-1] if side else pairs, offsets[1:-1], axis=1)
    return all(
        not entries.size or np.array_equal(line.take(columns, mode="clip"), entries)
        for line, (entries, columns) in zip(tables[side], found, strict=True)
    )
