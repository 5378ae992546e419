"""Containers, and torch's modules for sparse tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.fx.experimental.symbolic_shapes import statically_known_true

from voxtool.core.errors import OptionError
from voxtool.torch.conv import SparseConvolution
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.fusion import run_fused
from voxtool.torch.fx import fx_leaf, trace_plain
from voxtool.torch.identity import Identity
from voxtool.torch.layer import SparseModule
from voxtool.torch.sparse.functions import is_traced

__all__ = [
    "Identity",
    "RemoveGrid",
    "SparseBatchNorm",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseSyncBatchNorm",
    "ToDense",
    "assign_name_for_sparse_modules",
    "is_sparse_conv",
    "is_spconv_module",
]


class SparseSequential(SparseModule):
    """Runs modules in order: given one by one, in a dict, or by keyword.

    Plain modules get a sparse tensor's features. Where it has no rows, BatchNorm and InstanceNorm are
    skipped, except in a distributed job, whose ranks must all run the same modules.
    """

    _modules: dict[str, Any]

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        named = args[0].items() if len(args) == 1 and isinstance(args[0], Mapping) else enumerate(args)
        for name, module in [*named, *kwargs.items()]:
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> None:
        """Append a module."""
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise OptionError(f"There is already a module named {name!r}.", "Choose another name.")
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._modules.values())

    def __getitem__(self, index: int | slice) -> nn.Module:
        named = list(self._modules.items())
        return SparseSequential(dict(named[index])) if isinstance(index, slice) else named[index][1]

    def forward(self, input: Any) -> Any:
        """The last module's output."""
        x, waiting = input, list(self._modules.values())
        traced = is_traced()
        while waiting:
            module = waiting.pop(0)
            if not isinstance(x, SparseConvTensor):
                plain = isinstance(x, Proxy) and not isinstance(module, _TAKE_SPARSE)
                x = trace_plain(module, x, SparseConvolution) if plain else module(x)
            elif waiting and not traced and (fused := run_fused(module, waiting, x)) is not None:
                x = fused
            elif isinstance(module, _TAKE_SPARSE):
                x = module(x)
            elif (_may_have_rows(x) if traced else x._features.shape[0]) or not _needs_rows(module):
                x = x.replace_feature(module(x._features))
        return x


def _may_have_rows(x: SparseConvTensor) -> bool:
    """For a number of rows that may be a symbol, on which a plain `if` would be a branch of the model."""
    return not statically_known_true(x._features.shape[0] == 0)


def _needs_rows(module: nn.Module) -> bool:
    """Whether to skip a module on an empty frame. These keep the width, and have no statistics to take."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return isinstance(module, nn.BatchNorm1d | nn.InstanceNorm1d) and not distributed


class _OnFeatures(nn.Module):
    @fx_leaf
    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    """`BatchNorm1d` for a sparse or dense tensor."""


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    """`SyncBatchNorm` for a sparse or dense tensor."""


class SparseReLU(_OnFeatures, nn.ReLU):
    """`ReLU` for a sparse or dense tensor."""


class SparseIdentity(_OnFeatures, nn.Identity):
    """`Identity` for a sparse or dense tensor."""


class ToDense(SparseModule):
    """`x.dense()`."""

    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    """Drops a tensor's `grid`."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


_TAKE_SPARSE = (SparseModule, SparseBatchNorm, SparseReLU)


def is_spconv_module(module: nn.Module) -> bool:
    """Whether `SparseSequential` gives a module the sparse tensor itself."""
    return isinstance(module, _TAKE_SPARSE)


def is_sparse_conv(module: nn.Module) -> bool:
    """Whether a module is a sparse convolution."""
    return isinstance(module, SparseConvolution)


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    """Make errors name each sparse layer by its path in `module`."""
    for name, child in module.named_modules():
        if isinstance(child, SparseModule):
            child._sparse_unique_name = name
