"""Gather in NumPy."""

from math import prod

import numpy as np

from voxtool.host.memory import check_host_memory


def gather(params: np.ndarray, indices: np.ndarray) -> np.ndarray | None:
    """The rows, or None if an index is out of range."""
    shape = indices.shape + params.shape[1:]
    check_host_memory(prod(shape) * params.itemsize, f"Gathering {indices.size:,} rows")
    if indices.size and not 0 <= int(indices.min()) <= int(indices.max()) < len(params):
        return None
    places = indices.astype(np.intp, copy=False).ravel()
    # take is the faster, but it would first copy the whole of a strided view.
    rows = params.take(places, axis=0) if params.flags.c_contiguous else np.ascontiguousarray(params[places])
    return rows.reshape(shape)
