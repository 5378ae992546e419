"""From voxtool's results to sparse tensors."""

from typing import Any

import torch

from voxtool.backends.arrays import operands
from voxtool.core.errors import DataError
from voxtool.ops.rulebook import Level, Network, Rulebook
from voxtool.ops.rulebook.padded import unpadded
from voxtool.ops.rulebook.preparing import with_batch
from voxtool.ops.sources import unpack
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.indices import Indices
from voxtool.torch.sparse.cells import Cells
from voxtool.torch.sparse.stored import copied, stored_on


def tensor(result: Any, *, device: Any = None, dtype: torch.dtype | None = None) -> SparseConvTensor:
    """A `SparseConvTensor` with copies of a result's voxels and features.

    A layer uses a rulebook that came with the result if the geometry, the grid and the rows are its own, and
    otherwise builds one.

    Args:
        result: Any result with voxels, such as `Voxels`, a `Rulebook` or a `Network`: stored, collated or
            fresh. Voxels without features get one channel of ones.
        device: The default is where the result's arrays are.
        dtype: Of the features. By default floats keep their type, and others get torch's default.
    """
    result = unpadded(result)
    if (voxels := unpack(result)) is None or isinstance(voxels.coords, torch.Tensor):
        raise DataError(
            f"A {type(result).__name__} is not a result with voxels.",
            "Give what voxelize, rulebook, network, load or collate returned.",
        )
    with operands(voxels.coords):
        voxels = with_batch(voxels, None)
        level = Level.of(voxels.coords, voxels.spatial_shape, voxels.batch_size)
        coords = copied(level.coords, None if device is None else torch.device(device))
    if voxels.features is None:
        features = torch.ones(len(coords), 1, device=coords.device)
    else:
        features = copied(voxels.features, coords.device).unsqueeze(-1).flatten(1)
    if features.is_complex():
        raise DataError("The features are complex.", "Give their real and imaginary parts as channels.")
    if dtype is not None or not features.is_floating_point():
        features = features.to(dtype or torch.get_default_dtype())
    x = SparseConvTensor(features, coords, level.shape, max(level.batch_size, 1))
    if isinstance(result, Network | Rulebook):
        books = dict.fromkeys(result.layers.values()) if isinstance(result, Network) else [result]
        cells = Cells.copy_of(coords, (x.batch_size, *x.spatial_shape), coords.device)
        cells.stored = stored_on(result.coords, cells.extents, books)
        x._indices = Indices(None, cells)
    return x
