"""Convolution and pooling on a rulebook that the caller gives, for code that rewrites spconv's layers.

`ops` and `functional` both export these. They take spconv's arguments, and all have gradients. Arguments that
only steer spconv's kernels, such as `algo`, `timer` and the masks, are ignored. Each call checks its
rulebook, which waits for the GPU.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from voxtool.core.errors import DataError
from voxtool.ops.pool import Reduction
from voxtool.torch.activation import activated
from voxtool.torch.conv import FLOATS, in_compute_type, refuse_int8
from voxtool.torch.pair_lists import map_of_pair_lists, map_of_table
from voxtool.torch.sparse import functions
from voxtool.torch.sparse.maps import KernelMap


def _map(
    features: Tensor, pairs: Tensor, counts: Tensor, outputs: int, inverse: bool, subm: bool
) -> KernelMap:
    pairs = pairs.to(features.device)
    return map_of_pair_lists(pairs.flip(0) if inverse else pairs, counts, len(features), int(outputs), subm)


def _convolve(features: Tensor, filters: Tensor, bias: Tensor | None, found: KernelMap) -> Tensor:
    offsets = len(found.table.sources)
    if (
        filters.dim() < 3
        or (prod(filters.shape[1:-1]), filters.shape[-1:]) != (offsets, features.shape[1:])
        or (bias is not None and (bias.shape, bias.device) != (filters.shape[:1], filters.device))
    ):
        raise DataError(
            f"The features have the shape {list(features.shape)}, and the filters {list(filters.shape)}.",
            f"Give [N, Cin], filters [Cout, *kernel, Cin] with {offsets} offsets, and any bias [Cout].",
        )
    functions.refuse_tangents(filters, bias)
    features = in_compute_type(features, filters).contiguous()
    return functions.convolve(
        features, filters.contiguous(), bias, found, functions.direct_engine(features), None
    )


def _pool(features: Tensor, reduction: Reduction, found: KernelMap) -> Tensor:
    if features.dim() != 2 or features.dtype not in FLOATS:
        raise DataError(
            f"The features are {features.dtype} of the shape {list(features.shape)}.",
            "Give [N, C] of a float type.",
        )
    return functions.pool(features, reduction, found, functions.direct_engine(features), None)


@torch.compiler.disable
def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
    algo: Any = None,
    timer: Any = None,
    bias: Tensor | None = None,
    act_alpha: float = 0.0,
    act_beta: float = 0.0,
    act_type: Any = None,
) -> Tensor:
    """`[num_activate_out, Cout]`, from `[N, Cin]` and filters `[Cout, *kernel, Cin]`, by pair lists."""
    found = _map(features, indice_pairs, indice_pair_num, num_activate_out, inverse, subm)
    return activated(_convolve(features, filters, bias, found), act_type, act_alpha)


def indice_conv_backward(
    features: Tensor,
    filters: Tensor,
    out_bp: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    inverse: bool = False,
    subm: bool = False,
    algo: Any = None,
    timer: Any = None,
) -> tuple[Tensor, ...]:
    """The gradients of `indice_conv`'s features and filters, given that of its result."""
    operands = features.detach().requires_grad_(), filters.detach().requires_grad_()
    with torch.enable_grad():
        output = indice_conv(*operands, indice_pairs, indice_pair_num, len(out_bp), inverse, subm)
    return torch.autograd.grad(output, operands, out_bp)


@torch.compiler.disable
def implicit_gemm(
    features: Tensor,
    filters: Tensor,
    pair_fwd: Tensor,
    pair_mask_fwd_splits: Any,
    mask_argsort_fwd_splits: Any,
    num_activate_out: int,
    masks: Any,
    is_train: bool,
    is_subm: bool,
    timer: Any = None,
    fp32_accum: bool | None = None,
    bias: Tensor | None = None,
    act_alpha: float = 0.0,
    act_beta: float = 0.0,
    act_type: Any = None,
    output_scale: float = 1.0,
    scale: Tensor | None = None,
    output_add: Tensor | None = None,
    output_add_scale: float = 0.0,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, int]:
    """As `indice_conv`, by a table. Two placeholders follow, for what spconv keeps for its backward pass."""
    if output_scale != 1 or scale is not None or output_add is not None:
        refuse_int8()
    found = map_of_table(pair_fwd.to(features.device), len(features), int(num_activate_out))
    output = activated(_convolve(features, filters, bias, found), act_type, act_alpha)
    return output.to(output_dtype or output.dtype), pair_fwd.new_empty(0), 0


@torch.compiler.disable
def indice_maxpool(
    features: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int
) -> Tensor:
    """`[num_activate_out, C]`: the maximum of 0 and of the rows that each output is paired with."""
    found = _map(features, indice_pairs, indice_pair_num, num_activate_out, False, False)
    return _pool(features, "maximum_from_zero", found)


def indice_maxpool_backward(
    features: Tensor, out_features: Tensor, out_bp: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor
) -> Tensor:
    """The gradient of `indice_maxpool`'s features, given that of its result."""
    features = features.detach().requires_grad_()
    with torch.enable_grad():
        output = indice_maxpool(features, indice_pairs, indice_pair_num, len(out_features))
    return torch.autograd.grad(output, features, out_bp)[0]


@torch.compiler.disable
def indice_maxpool_implicit_gemm(features: Tensor, indice_pairs: Tensor, num_activate_out: int) -> Tensor:
    """As `indice_maxpool`, by a table."""
    found = map_of_table(indice_pairs.to(features.device), len(features), int(num_activate_out))
    return _pool(features, "maximum_from_zero", found)


@torch.compiler.disable
def indice_avgpool_implicit_gemm(
    features: Tensor, indice_pairs: Tensor, num_activate_out: int, calc_count: bool
) -> tuple[Tensor, Tensor]:
    """The mean of the rows that each output reads in a table, and their int32 numbers."""
    found = map_of_table(indice_pairs.to(features.device), len(features), int(num_activate_out))
    return _pool(features, "mean", found), found.table.reads_per_row()[:, 0].int()
