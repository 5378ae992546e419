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
from voxtool.torch.on_rulebooks import (
    implicit_gemm,
    indice_avgpool_implicit_gemm,
    indice_conv,
    indice_conv_backward,
    indice_maxpool,
    indice_maxpool_backward,
    indice_maxpool_implicit_gemm,
)
from voxtool.torch.pair_lists import backward_table, pair_lists
from voxtool.torch.sparse.cells import Cells
from voxtool.torch.sparse.maps import KernelMap

__all__ = [
    "ConvAlgo",
    "get_conv_output_size",
    "get_deconv_output_size",
    "get_indice_pairs",
    "get_indice_pairs_implicit_gemm",
    "implicit_gemm",
    "indice_avgpool_implicit_gemm",
    "indice_conv",
    "indice_conv_backward",
    "indice_maxpool",
    "indice_maxpool_backward",
    "indice_maxpool_implicit_gemm",
]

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
    settings = ksize, stride, padding, dilation, out_padding
    outputs, found = _built(indices, batch_size, spatial_shape, settings, subm, transpose, num_out_act_bound)
    return outputs, pair_lists(found), found.table.counter


@torch.compiler.disable
def get_indice_pairs_implicit_gemm(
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
    is_train: bool = True,
    alloc: Any = None,
    timer: Any = None,
    num_out_act_bound: int = -1,
    direct_table: bool = True,
    do_sort: bool = True,
) -> tuple[Any, ...]:
    """int32 output rows, counts `[K]`, and the tables `pair_fwd` `[K, M]` and `pair_bwd` `[K, N]`.

    Five empty lists follow, in place of the masks that only spconv's kernels read.
    """
    settings = ksize, stride, padding, dilation, out_padding
    outputs, found = _built(indices, batch_size, spatial_shape, settings, subm, transpose, num_out_act_bound)
    return outputs, found.table.counter, found.table.sources, backward_table(found), [], [], [], [], []


def _built(
    indices: Tensor,
    batch_size: int,
    shape: Sizes,
    settings: Sequence[Sizes],
    subm: bool,
    transpose: bool,
    bound: int,
) -> tuple[Tensor, KernelMap]:
    """A layer's output rows and its map."""
    if bound > 0:
        raise OptionError("num_out_act_bound is not supported: every output voxel is kept.", "Leave it out.")
    geometry = spconv_geometry(*map(tuple, settings), subm, transpose)
    check_indices(indices, shape)
    cells = Cells.copy_of(indices, (int(batch_size), *map(int, shape)), indices.device)
    if subm:
        return indices, cells.submanifold(geometry, engine_for(indices))
    found, target = cells.strided(geometry, engine_for(indices))
    return target.coords, found
