"""Matrix products on the CPU, through whichever of torch's libraries is quicker there.

On AMD's processors, MKL leaves AVX-512 unused, and oneDNN is twice as fast. But oneDNN compiles a kernel for
each shape, so it gets rows in only a few numbers.
"""

from functools import cache
from math import inf, prod

import numpy as np
import torch
from torch import Tensor

from voxtool.core.geometry import Shape

MOST_ROWS, MOST_PADDING = 2048, 256
_LEAST_WEIGHTS = 2048
_LEAST_PRODUCTS = 1 << 20
"""The multiplications that repay a call of oneDNN."""
_ALIGNMENT = 64
"""That of torch's own memory. MKL's bits may depend on it."""


@cache
def _is_amd_with_avx512() -> bool:
    found = torch.cpu.get_capabilities()
    return bool(found.get("avx512_bw") and found.get("sse4a"))  # No other maker has SSE4a.


def fewest_rows(matrix: Tensor) -> float:
    """From how many rows on oneDNN is the quicker for this matrix, if it ever is."""
    onednn = torch.backends.mkldnn
    suits = matrix.dtype is torch.float32 and matrix.numel() >= _LEAST_WEIGHTS
    if suits and onednn.is_available() and onednn.enabled and _is_amd_with_avx512():
        return max(_LEAST_PRODUCTS // matrix.numel(), 16)
    return inf


def fewest_summed(sums: Tensor) -> float:
    """The same for `add_outer_products`, for which oneDNN must first transpose the rows."""
    return 4 * fewest_rows(sums) if sums.shape[1] > 64 else inf


def dense_matrices(matrices: Tensor) -> Tensor:
    """`[..., rows, columns]` with no gaps within a matrix, on which oneDNN is a thousand times as slow.

    Each keeps its order by rows or by columns, so that any copy is a quick one.
    """
    return matrices.mT.contiguous().mT if matrices.stride(-2) == 1 else matrices.contiguous()


def _unit(rows: int) -> int:
    """What oneDNN's number of rows is a multiple of."""
    return 16 if rows <= 64 else 32 if rows <= 256 else 128 if rows <= 1024 else MOST_PADDING


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")


def padded_product(buffer: Tensor, first: int, count: int, matrix: Tensor) -> Tensor:
    """So many rows of `buffer` times one of `dense_matrices`, by oneDNN. `MOST_PADDING` more must follow."""
    unit = _unit(count)
    return _by_onednn(buffer[first : first + -(-count // unit) * unit], matrix)[:count]


def add_outer_products(sums: Tensor, left: Tensor, right: Tensor, is_first: bool, fewest: float) -> None:
    """Add `left.T @ right` to the `sums`, which at first may hold anything. `fewest` is `fewest_summed`."""
    if fewest <= (count := left.shape[0]) <= MOST_ROWS:
        whole = count - count % _unit(count)
        found = _by_onednn(left[:whole].T, right[:whole])
        torch.addmm(found if is_first else found.add_(sums), left[whole:].T, right[whole:], out=sums)
    else:
        sums.addmm_(left.T, right, beta=0 if is_first else 1)


def new_sums(shape: Shape, like: Tensor) -> Tensor:
    """An empty tensor in NumPy's memory, which comes in huge pages where torch's does not.

    With few rows, first touching a weight gradient's pages takes longer than computing it.
    """
    nbytes = prod(shape) * like.itemsize
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.from_numpy(memory[start : start + nbytes].view(f"f{like.itemsize}").reshape(shape))
