"""Conv on the GPU."""

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.numbers import as_floats, c_type
from voxtool.core.results import Array

_THREADS = 256
_TILE = 64


def conv(
    features: Array, weights: Array, pairs: Array, offsets: Array, outputs: int, dtype: np.dtype
) -> Array | None:
    """The output features, or None if the rulebook points outside its arrays."""
    summed = np.dtype(f"f{max(dtype.itemsize, 4)}")
    volume, in_channels, out_channels = weights.shape
    output = runtime.filled((outputs, out_channels), summed)
    arrays = (
        as_floats(features, summed),
        as_floats(weights, summed),
        output,
        *map(runtime.contiguous, (pairs, offsets)),
    )
    sizes = (len(features), outputs, in_channels, out_channels, volume, pairs.shape[1])

    kernel = runtime.kernel("ops/conv/kernels.cu", f"conv<{c_type(summed)}>")
    tiles = runtime.blocks_for(min(len(features), outputs), _TILE) * runtime.blocks_for(out_channels, _TILE)
    blocks = min(max(tiles, 1), kernel.resident_blocks(_THREADS))
    state, mailbox = runtime.filled(runtime.GRID_STATE_BYTES, np.uint8), runtime.mailbox()
    kernel(blocks, _THREADS, mailbox.address, state, *arrays, *sizes, cooperative=True)
    runtime.wait()  # For the verdict on the rulebook.
    return None if mailbox.values[0] else as_floats(output, dtype)
