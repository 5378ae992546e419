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
    kernel = runtime.kernel("ops/conv/kernels.cu", f"conv<{c_type(summed)}>")
    tiles = runtime.blocks_for(min(len(features), outputs), _TILE) * runtime.blocks_for(out_channels, _TILE)
    blocks = min(max(tiles, 1), kernel.resident_blocks(_THREADS))
    state, mailbox = runtime.filled(runtime.GRID_STATE_BYTES, np.uint8), runtime.mailbox()
    arrays = {
        "features": as_floats(features, summed),
        "weights": as_floats(weights, summed),
        "output": output,
    }
    arrays |= {"pairs": runtime.contiguous(pairs), "offsets": runtime.contiguous(offsets), "state": state}
    sizes = {"inputs": len(features), "outputs": outputs, "volume": volume, "total": pairs.shape[1]}
    sizes |= {"in_channels": in_channels, "out_channels": out_channels}
    kernel(blocks, _THREADS, cooperative=True, fault=mailbox.address, **arrays, **sizes)
    runtime.wait()  # For the verdict on the rulebook.
    return None if mailbox.values[0] else as_floats(output, dtype)
