"""`spconv.pytorch.spatial`."""

import torch

from voxtool.torch.core import SparseConvTensor
from voxtool.torch.fx import fx_leaf
from voxtool.torch.modules import SparseModule


class RemoveDuplicate(SparseModule):
    """Keeps the first row of each cell. The result is sorted by cell, and has no cached rulebooks."""

    @fx_leaf
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        cells, cell_of_row = x.indices.unique(dim=0, return_inverse=True)
        rows = torch.arange(len(cell_of_row), device=cells.device)
        first = rows.new_empty(len(cells)).scatter_reduce_(0, cell_of_row, rows, "amin", include_self=False)
        return SparseConvTensor(x.features[first], cells, x.spatial_shape, x.batch_size, x.grid)
