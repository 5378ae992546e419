"""Operations on whole sparse tensors."""

import torch

from voxtool.core.errors import DataError
from voxtool.torch.core import SparseConvTensor, cells_of
from voxtool.torch.sparse import functions


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum of tensors on one grid, on the sorted union of their cells.

    The result keeps the cached rulebooks of a tensor that has exactly those rows.
    """
    parts, first = [cells_of(x) for x in tens], tens[0]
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
