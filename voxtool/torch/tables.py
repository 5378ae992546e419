"""Modules that take or give lists of sparse tensors."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import nn

from voxtool.core.errors import DataError
from voxtool.torch.core import SparseConvTensor, aligned_features
from voxtool.torch.functional import sparse_add
from voxtool.torch.fx import fx_leaf
from voxtool.torch.layer import SparseModule


class _Table(SparseModule):
    def input_spatial_size(self, out_size: Any) -> Any:
        return out_size

    def _aligned(self, tensors: Sequence[SparseConvTensor]) -> list[torch.Tensor]:
        """The tensors' features, once it is certain that they have the same rows."""
        first, remedy = (
            tensors[0],
            f"Give {type(self).__name__} equal indices, or add with AddTableMisaligned.",
        )
        if any((x.batch_size, *x.spatial_shape) != (first.batch_size, *first.spatial_shape) for x in tensors):
            raise DataError("The tensors have different voxels, on different grids.", remedy)
        return [aligned_features(x, first, remedy) for x in tensors]


class JoinTable(_Table):
    """Concatenates the channels of tensors with the same rows."""

    @fx_leaf
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(torch.cat(self._aligned(input), 1))


class AddTable(_Table):
    """Adds tensors with the same rows."""

    @fx_leaf
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        first, *others = self._aligned(input)
        return input[0].replace_feature(sum(others, first))


class AddTableMisaligned(_Table):
    """Adds tensors with any rows, as `functional.sparse_add` does."""

    @fx_leaf
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class ConcatTable(SparseModule):
    """Gives one input to each of its modules, and returns the list of their outputs."""

    _modules: dict[str, Any]

    def add(self, module: nn.Module) -> Self:
        """Append a module."""
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values()]

    def input_spatial_size(self, out_size: Any) -> Any:
        return self._modules["0"].input_spatial_size(out_size)
