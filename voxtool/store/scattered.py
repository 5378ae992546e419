"""A per-point array of which few values are not -1, as after cropping a large scene."""

import numpy as np

from voxtool.store.blocks import LazyArray, Slices


class Scattered(LazyArray):
    """It is never whole in memory, and is stored with gzip even where the rest of its file is not."""


def scattered(values: np.ndarray, rows: np.ndarray, total: int) -> np.ndarray | Scattered:
    """`total` numbers: `values` at the ascending `rows`, and -1 elsewhere."""

    def read(index: Slices) -> np.ndarray:
        (part,) = index
        first, end = rows.searchsorted(np.array([part.start, part.stop], rows.dtype))
        block = np.full(part.stop - part.start, -1, values.dtype)
        block[rows[first:end] - part.start] = values[first:end]
        return block

    return Scattered((total,), values.dtype, read) if 2 * len(rows) < total else read((slice(0, total),))
