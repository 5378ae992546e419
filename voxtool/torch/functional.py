"""Operations on whole sparse tensors."""

import torch

from voxtool.core.errors import DataError
from voxtool.torch import watching
from voxtool.torch.core import SparseConvTensor, check_row_counts, rows_of
from voxtool.torch.engines import engine_for
from voxtool.torch.rulebooks.repeats import RowsByKey, flatten


@torch.compiler.disable
def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum of tensors on one grid, on the sorted union of their cells.

    The result keeps the cached rulebooks of a tensor that has exactly those rows.
    """
    if watching.thread.watcher:
        return watching.watch(("sparse_add",), tens[0], lambda: sparse_add(*tens))
    rows = [rows_of(x) for x in tens]
    for x, each in zip(tens, rows, strict=True):
        if each.extents != rows[0].extents or x.features.shape[1] != tens[0].features.shape[1]:
            raise DataError(
                "The tensors differ in batch_size, spatial_shape or channels.", "Add only tensors that agree."
            )
        check_row_counts(x.features, each)
        each.check(engine_for(x.features))
    coords, features = torch.cat([each.coords for each in rows]), torch.cat([x.features for x in tens])
    if len(coords):
        groups = RowsByKey(flatten(coords, rows[0].extents))
        coords, features = coords[groups.first], groups.sums(features)
    for x, each in zip(tens, rows, strict=True):
        if each.same_as(coords):
            return x.replace_feature(features)
    return SparseConvTensor(features, coords, tens[0].spatial_shape, tens[0].batch_size)


sparse_add_hash_based = sparse_add
