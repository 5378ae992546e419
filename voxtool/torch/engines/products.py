"""Matrix products on the CPU, through whichever of torch's libraries is quicker there.

On AMD's processors, MKL leaves AVX-512 unused, and oneDNN is twice as fast. But oneDNN compiles a kernel for
each shape, so it gets rows in only a few numbers.
"""

from functools import cache

import torch
from torch import Tensor

MOST_ROWS, MOST_PADDING = 2048, 256
_LEAST_WEIGHTS = 2048
_FEWEST_ROWS = 80
"""For fewer, oneDNN's packing of the matrix outweighs the product."""


@cache
def _is_amd_with_avx512() -> bool:
    found = torch.cpu.get_capabilities()
    return bool(found.get("avx512_bw") and found.get("sse4a"))  # No other maker has SSE4a.


def suits_onednn(matrix: Tensor) -> bool:
    """Whether to use `gathered_product` for this matrix."""
    onednn = torch.backends.mkldnn
    suits = matrix.dtype is torch.float32 and matrix.numel() >= _LEAST_WEIGHTS
    return suits and onednn.is_available() and bool(onednn.enabled) and _is_amd_with_avx512()


def dense_matrices(matrices: Tensor) -> Tensor:
    """`[..., rows, columns]` with no gaps within a matrix, on which oneDNN is a thousand times as slow.

    Each keeps its order by rows or by columns, so that any copy is a quick one.
    """
    return matrices.mT.contiguous().mT if matrices.stride(-2) == 1 else matrices.contiguous()


def gathered_product(x: Tensor, rows: Tensor, matrix: Tensor, scratch: Tensor) -> Tensor:
    """`x[rows] @ matrix`, for one of `dense_matrices`. `scratch` has room for the rows and their padding."""
    if (count := rows.shape[0]) < _FEWEST_ROWS:
        return torch.mm(x.index_select(0, rows), matrix)
    unit = 32 if count <= 256 else 128 if count <= 1024 else MOST_PADDING
    torch.index_select(x, 0, rows, out=scratch[:count])
    padded = scratch[: -(-count // unit) * unit]
    return torch.ops.mkldnn._linear_pointwise.default(padded, matrix.T, None, "none", [], "")[:count]
