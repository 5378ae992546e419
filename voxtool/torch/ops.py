"""The functions of `spconv.pytorch.ops` that models call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxtool.core.errors import OptionError
from voxtool.core.geometry import per_axis
from voxtool.torch.core import ConvAlgo
from voxtool.torch.engines import engine_for
from voxtool.torch.indice_data import spconv_geometry
from voxtool.torch.indices import check_indices
from voxtool.torch.sparse.cells import Cells

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size", "get_indice_pairs"]

Sizes = Sequence[int]


def get_conv_output_size(
    input_size: Sizes, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    """The output grid of a regular layer. As in spconv, a kernel size of -1 spans its axis."""
    axes = zip(input_size, kernel_size, stride, padding, dilation, strict=True)
    return [1 if k == -1 else (n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]


def get_deconv_output_size(
    input_size: Sizes,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    output_padding: Sizes,
) -> list[int]:
    """The output grid of a transposed layer. As in spconv, it leaves no room for dilation."""
    per_axis("kernel_size", kernel_size, len(input_size), 1)
    axes = zip(input_size, kernel_size, stride, padding, output_padding, strict=True)
    return [(n - 1) * s - 2 * p + k + extra for n, k, s, p, extra in axes]


@torch.compiler.disable
def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Sizes,
    algo: Any,
    ksize: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    out_padding: Sizes,
    subm: bool = False,
    transpose: bool = False,
    num_out_act_bound: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """int32 output rows `[M, 1 + D]`, pairs `[2, K, N]` (inputs, then outputs) and their counts `[K]`."""
    if num_out_act_bound > 0:
        raise OptionError("num_out_act_bound is not supported: every output voxel is kept.", "Leave it out.")
    geometry = spconv_geometry(*map(tuple, (ksize, stride, padding, dilation, out_padding)), subm, transpose)
    check_indices(indices, spatial_shape)
    cells = Cells.copy_of(indices, (int(batch_size), *map(int, spatial_shape)), indices.device)
    engine = engine_for(indices)
    found, target = (cells.submanifold(geometry, engine), cells) if subm else cells.strided(geometry, engine)
    table = found.table
    offset, outputs = (table.sources >= 0).nonzero().unbind(1)
    place = (
        torch.arange(len(offset), device=offset.device) - (table.counter.cumsum(0) - table.counter)[offset]
    )
    pairs = indices.new_full((2, geometry.volume, len(indices)), -1)
    pairs[:, offset, place] = torch.stack([table.sources[offset, outputs], outputs.int()])
    return indices if subm else target.coords, pairs, table.counter
