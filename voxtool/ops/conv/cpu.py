"""Conv in NumPy."""

from itertools import pairwise

import numpy as np

from voxtool.host.memory import check_host_memory

_CHUNK = 1 << 18
"""Values per step: the temporaries stay small."""


def _in_range(rows: np.ndarray, count: int) -> bool:
    return not rows.size or 0 <= rows.min() <= rows.max() < count


def conv(
    features: np.ndarray,
    weights: np.ndarray,
    pairs: np.ndarray,
    offsets: np.ndarray,
    outputs: int,
    dtype: np.dtype,
) -> np.ndarray | None:
    """The output features, or None if the rulebook points outside its arrays."""
    if not all(map(_in_range, (*pairs, offsets), (len(features), outputs, pairs.shape[1] + 1))):
        return None
    summed = np.dtype(f"f{max(dtype.itemsize, 4)}")
    check_host_memory(outputs * weights.shape[2] * summed.itemsize, f"The features of {outputs:,} voxels")
    output = np.zeros((outputs, weights.shape[2]), summed)
    step = max(_CHUNK // max(*weights.shape[1:], 1), 1)
    with np.errstate(all="ignore"):
        for matrix, (begin, end) in zip(weights.astype(summed), pairwise(offsets.tolist()), strict=True):
            for first in range(begin, end, step):
                sources, targets = pairs[:, first : min(first + step, end)]
                # One offset never names an output row twice, so no addition is lost.
                output[targets] += features.take(sources, axis=0).astype(summed, copy=False) @ matrix
        return output.astype(dtype, copy=False)
