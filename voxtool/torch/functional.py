"""`spconv.pytorch.functional`: sums of sparse tensors, and layers on a caller's rulebook."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from voxtool.core.errors import DataError
from voxtool.torch import on_rulebooks
from voxtool.torch.core import SparseConvTensor, cells_to_read
from voxtool.torch.fx import call_node
from voxtool.torch.sparse import functions


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum of tensors on one grid, on the sorted union of their cells.

    The result keeps the cached rulebooks of a tensor that has exactly those rows.
    """
    if isinstance(tens[0], Proxy):
        return call_node(tens[0], sparse_add, *tens)
    parts, first = [cells_to_read(x, for_gradient=False) for x in tens], tens[0]
    for x, cells in zip(tens, parts, strict=True):
        if cells.extents != parts[0].extents or x.features.shape[1] != first.features.shape[1]:
            raise DataError(
                "The tensors differ in batch_size, spatial_shape or channels.", "Add only tensors that agree."
            )
    features, coords = functions.union([x.features for x in tens], parts)
    functions.expect_rows(coords, features.requires_grad)
    total = SparseConvTensor(features, coords, first.spatial_shape, first.batch_size)
    if functions.is_traced():
        # The rows are not known yet. An inverse layer checks them as it runs, and others build anew.
        for x in reversed(tens):
            total.indice_dict.update({key: data for key, data in x.indice_dict.items() if not data.is_subm})
        return total
    for x, cells in zip(tens, parts, strict=True):
        if torch.equal(cells.coords, coords):
            return x.replace_feature(features)
    return total


sparse_add_hash_based = sparse_add


# In spconv these are autograd functions, which take their arguments only by position.


def indice_conv(*args: Any) -> Tensor:
    """`ops.indice_conv` for a strided layer. It takes that function's arguments but `inverse` and `subm`."""
    return on_rulebooks.indice_conv(*args[:5], False, False, *args[5:])


def indice_inverse_conv(*args: Any) -> Tensor:
    """As `indice_conv`, from the pairs' output rows back to their input rows."""
    return on_rulebooks.indice_conv(*args[:5], True, False, *args[5:])


def indice_subm_conv(*args: Any) -> Tensor:
    """As `indice_conv`, for a submanifold layer."""
    return on_rulebooks.indice_conv(*args[:5], False, True, *args[5:])


def implicit_gemm(
    features: Tensor,
    filters: Tensor,
    pair_fwd: Tensor,
    pair_bwd: Any,
    masks_fwd: Any,
    masks_bwd: Any,
    argsort_fwd: Any,
    argsort_bwd: Any,
    *args: Any,
) -> Tensor:
    """The features of `ops.implicit_gemm`, whose arguments from `num_activate_out` on follow these."""
    return on_rulebooks.implicit_gemm(features, filters, pair_fwd, masks_fwd, argsort_fwd, *args)[0]


indice_maxpool = on_rulebooks.indice_maxpool


def indice_maxpool_implicit_gemm(features: Tensor, pair_fwd: Tensor, pair_bwd: Any, outputs: int) -> Tensor:
    """As in `ops`."""
    return on_rulebooks.indice_maxpool_implicit_gemm(features, pair_fwd, outputs)


def indice_avgpool_implicit_gemm(
    features: Tensor, pair_fwd: Tensor, pair_bwd: Any, outputs: int, calc_count: bool
) -> Tensor:
    """The means of the function in `ops`."""
    return on_rulebooks.indice_avgpool_implicit_gemm(features, pair_fwd, outputs, calc_count)[0]
