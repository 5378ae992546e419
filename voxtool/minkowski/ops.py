"""Joining, pruning, interpolating and converting tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from voxtool.core.errors import DataError, OptionError
from voxtool.minkowski.layer import MinkowskiModuleBase
from voxtool.minkowski.rows import Rows, check_row_count, check_tensor
from voxtool.minkowski.tensor import SparseTensor, TensorField, on_cells
from voxtool.torch.sparse import rows as row_operators


def _joined(name: str, tensors: Sequence[Any], join: Callable[[list[Tensor]], Tensor]) -> Any:
    if len(tensors) == 1 and isinstance(tensors[0], tuple | list):
        tensors = tensors[0]
    if not tensors:
        raise DataError(f"{name} got no tensors.", "Give one or more.")
    for each in tensors:
        check_tensor(each, Rows, name)
    return tensors[0].with_default_mode(join([tensors[0].aligned(each) for each in tensors]))


def _mean(parts: list[Tensor]) -> Tensor:
    return reduce(torch.add, parts) / len(parts)


def _variance(parts: list[Tensor]) -> Tensor:
    centre = _mean(parts)
    return _mean([(each - centre) ** 2 for each in parts])


def cat(*sparse_tensors: Any) -> Any:
    """The channels of tensors with one key, side by side."""
    return _joined("cat", sparse_tensors, lambda parts: torch.cat(parts, 1))


def _sum(*sparse_tensors: Any) -> Any:
    """The sum of tensors with one key."""
    return _joined("sum", sparse_tensors, lambda parts: reduce(torch.add, parts))


def mean(*sparse_tensors: Any) -> Any:
    """The mean of tensors with one key."""
    return _joined("mean", sparse_tensors, _mean)


def var(*sparse_tensors: Any) -> Any:
    """The biased variance of tensors with one key."""
    return _joined("var", sparse_tensors, _variance)


class MinkowskiStackCat(nn.Sequential):
    """Runs each module on the input, and joins the results with `cat`."""

    def forward(self, x: Any) -> Any:
        return cat([module(x) for module in self])


class MinkowskiStackSum(nn.Sequential):
    """The same with `sum`."""

    def forward(self, x: Any) -> Any:
        return _sum([module(x) for module in self])


class MinkowskiStackMean(nn.Sequential):
    """The same with `mean`."""

    def forward(self, x: Any) -> Any:
        return mean([module(x) for module in self])


class MinkowskiStackVar(nn.Sequential):
    """The same with `var`."""

    def forward(self, x: Any) -> Any:
        return var([module(x) for module in self])


class MinkowskiNetwork(nn.Module, ABC):
    """A base for models, which keeps their number of spatial axes as `D`."""

    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D

    @abstractmethod
    def forward(self, x: Any) -> Any: ...


class MinkowskiPruning(MinkowskiModuleBase):
    """The rows where a bool `mask` `[N]` is true, in their order and with their stride, under a new key."""

    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        check_tensor(input, SparseTensor, self)
        if (
            not isinstance(mask, Tensor)
            or mask.dtype not in (torch.bool, torch.uint8)
            or mask.shape[1:] not in ((), (1,))
        ):
            raise DataError("The mask is not a vector of bools.", "Give one for each row.", self._get_name())
        check_row_count(input._F, input._map.cells.coords)
        mask = mask.reshape(-1).to(input.device)
        kept = row_operators.pruning(mask, input._F.shape[0])
        return on_cells(
            input._F.index_select(0, kept), input._manager.pruned(input._map, kept), input._manager
        )


class MinkowskiUnion(MinkowskiModuleBase):
    """The sum of tensors of one manager, on the sorted union of their cells."""

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        if not inputs:
            raise DataError("MinkowskiUnion got no tensors.", "Give one or more.")
        for each in inputs:
            check_tensor(each, SparseTensor, self)
            inputs[0].check_manager(each)
        cells, sums = inputs[0]._manager.union([each._map for each in inputs], [each._F for each in inputs])
        return on_cells(sums, cells, inputs[0]._manager)


class MinkowskiInterpolation(MinkowskiModuleBase):
    """`features_at_coordinates`, maybe followed by its pairs of rows and by their weights."""

    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    def forward(self, input: SparseTensor, tfield: Tensor) -> Any:
        check_tensor(input, SparseTensor, self)
        features = input.features_at_coordinates(tfield)
        if not (self.return_kernel_map or self.return_weights):
            return features
        *pairs, weights = input._manager.interpolation_map_weight(input.coordinate_map_key, tfield)
        return features, *[tuple(pairs)] * self.return_kernel_map, *[weights] * self.return_weights


def dense_coordinates(shape: Sequence[int]) -> Tensor:
    """Every cell of an array `[B, C, *sizes]`, sorted."""
    if len(shape) < 3:
        raise DataError(f"The shape is {list(shape)}.", "Give [B, C, *sizes].")
    return torch.cartesian_prod(*(torch.arange(size, dtype=torch.int32) for size in (shape[0], *shape[2:])))


def to_sparse(
    x: Tensor, format: str | None = None, coordinates: Any = None, device: Any = None
) -> SparseTensor:
    """The cells that have a nonzero channel. `format` names the axes, as `BCXXX` does, the default."""
    if coordinates is not None:
        raise OptionError("to_sparse does not take coordinates.", "Leave them out, or use to_sparse_all.")
    axes = format or "BC".ljust(x.dim(), "X")
    if x.dim() < 3 or len(axes) != x.dim() or axes.rfind("B") != 0 or axes.count("C") != 1:
        raise OptionError(
            f"format is {axes!r}, for the shape {list(x.shape)}.",
            "Give B first, one C, and an X for each other axis.",
        )
    x = x.movedim(axes.index("C"), -1)
    cells = x.ne(0).any(-1).nonzero()
    return SparseTensor(x[cells.unbind(1)], cells, device=device)


def to_sparse_all(dense_tensor: Tensor, coordinates: Tensor | None = None) -> SparseTensor:
    """Every cell of `[B, C, *sizes]`. `coordinates` may be kept from `dense_coordinates`."""
    cells = dense_coordinates(dense_tensor.shape) if coordinates is None else coordinates
    return SparseTensor(dense_tensor.movedim(1, -1).flatten(0, -2), cells)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """From a field or an array. As in MinkowskiEngine, zeros are removed only if there are `coordinates`."""

    def __init__(self, remove_zeros: bool = True, coordinates: Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | Tensor) -> SparseTensor:
        if not isinstance(input, Tensor):
            check_tensor(input, TensorField, self)
            return input.sparse()
        if self.remove_zeros and self.coordinates is not None:
            return to_sparse(input)
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    """The array that `dense` gives."""

    def __init__(self, shape: torch.Size | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> Tensor:
        check_tensor(input, SparseTensor, self)
        return input.dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    """The features alone."""

    def forward(self, x: Rows) -> Tensor:
        check_tensor(x, Rows, self)
        return x.F
