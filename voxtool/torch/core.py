"""The sparse tensor."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from math import prod
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy
from torch.utils import _pytree as pytree

from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import PerAxis, per_axis
from voxtool.core.limits import MAX_EXTENT
from voxtool.torch.engines import Engine
from voxtool.torch.fx import call_node
from voxtool.torch.indice_data import (
    ImplicitGemmIndiceData as ImplicitGemmIndiceData,
    IndiceData as IndiceData,
)
from voxtool.torch.indices import Indices, check_indices
from voxtool.torch.sparse import functions
from voxtool.torch.sparse.cells import Cells


class ConvAlgo(Enum):
    """spconv's algorithms. Layers accept any of them, and voxtool chooses its own kernels."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


_ATTRIBUTES = (
    *("_features", "_indices", "spatial_shape", "batch_size", "indice_dict"),
    *("voxel_num", "force_algo", "benchmark_record"),
)


def _whole(size: Any) -> Any:
    return size if isinstance(size, torch.SymInt) else int(size)


def _grid(shape: Any) -> list[int]:
    """Dynamo takes a NumPy array, such as OpenPCDet's grid, for data. Dense layers need numbers."""
    sizes = [_whole(size) for size in shape]
    if torch.compiler.is_dynamo_compiling() and isinstance(shape, np.ndarray):
        for axis, size in enumerate(sizes):
            if functions.assume(size == (now := _value_now(torch.from_numpy(shape), axis))):
                sizes[axis] = now
    return sizes


@torch.compiler.assume_constant_result
def _value_now(sizes: Tensor, axis: int) -> int:
    return int(sizes[axis])


@dataclass(init=False, eq=False, repr=False)
class _Parts:
    """DistributedDataParallel and FSDP look for tensors in a dataclass, and in no other class."""

    features: Tensor
    indices: Tensor
    spatial_shape: list[int]
    batch_size: int
    indice_dict: dict[Any, IndiceData]


class SparseConvTensor(_Parts):
    """Features at some cells of a batch of grids.

    Args:
        features: `[N, C]`, of a float type.
        indices: int32 `[N, 1 + D]`, rows `(batch, c1 .. cD)` in any order. Cells may repeat.
        spatial_shape: The grid's D sizes.
        batch_size: The number of grids.
        indice_dict: The rulebooks of earlier layers, by `indice_key`.
        benchmark, enable_timer: Refused if true.
        grid, voxel_num, permanent_thrust_allocator, force_algo: Hints for spconv's kernels; results do not
            depend on them.
    """

    grid: Tensor | None = torch.empty(0)
    benchmark = False
    thrust_allocator = _timer = int8_scale = None
    is_quantized = False

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        features = args[0] if args else keywords.get("features")
        if isinstance(features, Proxy):  # torch.fx is tracing, and records the call.
            return call_node(features, cls, *args, **keywords)
        return object.__new__(cls)

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Iterable[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        if benchmark or enable_timer:
            name = "benchmark" if benchmark else "enable_timer"
            raise OptionError(f"{name}=True is not supported.", "Leave it out, and use torch.profiler.")
        self.spatial_shape, self.batch_size = _grid(spatial_shape), _whole(batch_size)
        check_indices(indices, self.spatial_shape)
        if features.dim() != 2:
            raise DataError(f"features has the shape {list(features.shape)}.", "Give [N, C].")
        if self.batch_size < 1:
            raise DataError(f"batch_size is {batch_size}.", "Give 1 or more, even where there are no voxels.")
        self._features, self._indices = features, Indices(indices)
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.voxel_num, self.force_algo = voxel_num, force_algo
        self.benchmark_record: dict[str, Any] = {}
        if grid is not None:
            self.grid = grid

    @classmethod
    def from_dense(cls, x: Tensor) -> Self:
        """The cells of `[B, *shape, C]` that have any nonzero channel, sorted."""
        indices = x.ne(0).any(-1).nonzero()
        return cls(x[indices.unbind(1)], indices.int().contiguous(), x.shape[1:-1], x.shape[0])

    @property
    def features(self) -> Tensor:
        """`[N, C]`. `replace_feature` gives a tensor with others."""
        return self._features

    @features.setter
    def features(self, value: Tensor) -> None:
        if value is not self._features:  # `x.features += y` sets the same tensor again.
            raise OptionError("features cannot be assigned.", "Write x = x.replace_feature(features).")

    @property
    def indices(self) -> Tensor:
        """int32 `[N, 1 + D]`. Editing or replacing them harms no cached rulebook and no backward pass."""
        return self._indices.lend()

    @indices.setter
    def indices(self, value: Tensor) -> None:
        self._indices = Indices(value)

    @property
    def spatial_size(self) -> int:
        """The number of cells in one grid."""
        return prod(self.spatial_shape)

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        """A tensor with these features, and the same coordinates and cached rulebooks."""
        new = _twin(self)
        new._features, new.spatial_shape = feature, [*self.spatial_shape]
        return new

    def shadow_copy(self) -> "SparseConvTensor":
        """A tensor that shares all of this one's members."""
        return self.replace_feature(self._features)

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        """Some of the rows, with no cached rulebooks."""
        new = self.replace_feature(self._features[valid_indices])
        new.indices, new.indice_dict = self.indices[valid_indices], {}
        return new

    def find_indice_pair(self, key: Any) -> IndiceData | None:
        """The cached rulebook of an `indice_key`, if there is one."""
        return self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        """Contiguous `[B, C, *shape]` or `[B, *shape, C]`, zero elsewhere. A cell takes its first row."""
        return functions.dense(self._features, cells_to_read(self), channels_first)

    def minus(self) -> "SparseConvTensor":
        """The negated features."""
        return self.replace_feature(-self._features)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        return self.replace_feature(self._features + _addend(self, other))

    __radd__ = __add__

    def __iadd__(self, other: "SparseConvTensor | Tensor") -> Self:
        self._features += _addend(self, other)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also takes a tensor that spconv pickled, which has its `indices` as a plain attribute."""
        vars(self).update(state)
        if "indices" in state:
            self.indices = vars(self).pop("indices")
            self.spatial_shape, self._timer = [*map(int, self.spatial_shape)], None

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"


def expand_nd(ndim: int, val: PerAxis) -> list[int]:
    """One whole number for each of `ndim` axes, from one number or from that many."""
    return list(per_axis("val", val, ndim, -MAX_EXTENT))


def scatter_nd(indices: Tensor, updates: Tensor, shape: Iterable[int]) -> Tensor:
    """Zeros of this shape, with `updates` at the distinct `indices` `[..., D]` of its first D axes."""
    result, axes = updates.new_zeros(tuple(shape)), indices.shape[-1]
    return result.index_put_(indices.unbind(-1), updates.reshape(*indices.shape[:-1], *result.shape[axes:]))


def _twin(x: SparseConvTensor) -> SparseConvTensor:
    """A shallow copy. Dynamo cannot list attributes, so there it has only those that spconv's would."""
    new = object.__new__(SparseConvTensor)
    if torch.compiler.is_dynamo_compiling():
        for name in _ATTRIBUTES:
            setattr(new, name, getattr(x, name))
    else:
        new.__dict__.update(x.__dict__)
    return new


def _addend(x: SparseConvTensor, other: Any) -> Any:
    if not isinstance(other, SparseConvTensor):
        return getattr(other, "features", other)
    return aligned_features(other, x, "Add them with functional.sparse_add, which takes the union.")


def aligned_features(x: SparseConvTensor, like: SparseConvTensor, remedy: str) -> Tensor:
    """The features of `x`, which must have the rows of `like`. The check is free if they share them."""
    ours, theirs = x._indices, like._indices
    if ours is theirs or (ours.tensor is not None and ours.tensor is theirs.tensor):
        return x._features
    if ours.cells is not None and ours.cells is theirs.cells and ours.is_unedited() and theirs.is_unedited():
        return x._features
    cause = "The tensors have different voxels, or have them in another order."
    return functions.on_same_rows(x._features, ours.rows(), theirs.rows(), cause, remedy)


def known_cells(x: SparseConvTensor) -> Cells | None:
    """The cells that a layer gave `x`, unless the model has changed them or their grid since."""
    cells = x._indices.cells
    if cells is None or (x.batch_size, *x.spatial_shape) != cells.extents:
        return None
    on_device = cells.coords.get_device() == x._features.get_device()
    return cells if on_device and (x._indices.tensor is None or x._indices.is_unedited()) else None


def with_cells(x: SparseConvTensor, engine: Engine | None) -> Indices:
    """The indices of `x`, with the cells that they hold now.

    A model's input is left without them, so each pass builds its own rulebooks.
    """
    if known_cells(x) is not None:
        return x._indices
    rows, extents = x._indices.rows(), (_whole(x.batch_size), *_grid(x.spatial_shape))
    check_indices(rows, extents[1:])
    return x._indices.holding(functions.cells_of(rows, extents, x._features.device, engine))


def cells_of(x: SparseConvTensor) -> Cells:
    """The cells of `x` as they are now."""
    cells = with_cells(x, functions.direct_engine(x._features)).cells
    assert cells is not None
    return cells


def cells_to_read(x: SparseConvTensor, for_gradient: bool = True) -> Cells:
    """As `cells_of`, for work that keeps them at most `for_gradient`. They may then be the model's own."""
    features = x._features
    is_kept = for_gradient and features.requires_grad and torch.is_grad_enabled()
    if is_kept or functions.direct_engine(features) is None or torch.jit.is_tracing():
        return cells_of(x)
    if (cells := known_cells(x)) is not None:
        return cells
    rows, extents = x._indices.rows(), (int(x.batch_size), *map(int, x.spatial_shape))
    check_indices(rows, extents[1:])
    return Cells.borrowing(rows, extents, features.device)


def layer_output(
    x: SparseConvTensor, features: Tensor, indices: Indices, indice_dict: dict[Any, IndiceData]
) -> SparseConvTensor:
    """What a layer makes of `x`."""
    assert indices.cells is not None
    new = _twin(x)
    new._features, new._indices, new.indice_dict = features, indices, indice_dict
    new.spatial_shape = [*indices.cells.extents[1:]]
    return new


_Grid = tuple[tuple[int, ...], int]
"""A pytree's context: the `spatial_shape` and the `batch_size`. A strict export needs a plain tuple."""


class _GridWithOthers(_Grid):
    """Outside a traced program, the context also carries the cached rulebooks and other attributes."""

    others: dict[str, Any]


def _flatten(x: SparseConvTensor) -> tuple[list[Tensor], _Grid]:
    grid = tuple(x.spatial_shape), x.batch_size
    if not functions.is_traced():
        grid = _GridWithOthers(grid)
        grid.others = {**vars(x), "_features": None}
    return [x._features, x._indices.own_tensor()], grid


def _flatten_with_keys(x: SparseConvTensor) -> tuple[list[tuple[Any, Tensor]], _Grid]:
    (features, indices), grid = _flatten(x)
    return [(pytree.GetAttrKey("features"), features), (pytree.GetAttrKey("indices"), indices)], grid


def _unflatten(leaves: Iterable[Any], grid: _Grid) -> SparseConvTensor:
    """The leaves may be anything, so nothing is checked."""
    (features, indices), others = leaves, {} if functions.is_traced() else getattr(grid, "others", {})
    new = object.__new__(SparseConvTensor)
    new.indice_dict, new.voxel_num, new.force_algo, new.benchmark_record = {}, None, None, {}
    for name, value in others.items():
        setattr(new, name, value)
    if not others or new._indices.tensor is not indices:
        new._indices = Indices(indices)
    new._features, new.spatial_shape, new.batch_size = features, [*grid[0]], grid[1]
    return new


pytree.register_pytree_node(
    SparseConvTensor,
    _flatten,
    _unflatten,
    serialized_type_name="voxtool.torch.SparseConvTensor",
    to_dumpable_context=lambda grid: [list(grid[0]), grid[1]],
    from_dumpable_context=lambda saved: (tuple(saved[0]), saved[1]),
    flatten_with_keys_fn=_flatten_with_keys,
)
