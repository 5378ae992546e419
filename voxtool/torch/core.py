"""The sparse tensor."""

from collections.abc import Iterable
from enum import Enum
from math import prod
from typing import Any, Self

import torch
from torch import Tensor

from voxtool.core.errors import DataError, OptionError
from voxtool.torch import watching
from voxtool.torch.engines import engine_for
from voxtool.torch.rulebooks.books import Book
from voxtool.torch.rulebooks.rows import GridRows, check_indices


class ConvAlgo(Enum):
    """spconv's algorithms. Layers accept any of them, and voxtool chooses its own kernels."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class SparseConvTensor:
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

    grid = torch.empty(0)
    benchmark = False
    thrust_allocator = _timer = int8_scale = None
    is_quantized = False
    _rows: GridRows | None = None
    """Set on a layer's outputs only. A model's input has none, so each pass builds its own rulebooks."""

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Iterable[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, Book] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        if benchmark or enable_timer:
            name = "benchmark" if benchmark else "enable_timer"
            raise OptionError(f"{name}=True is not supported.", "Leave it out, and use torch.profiler.")
        self.spatial_shape, self.batch_size = [int(size) for size in spatial_shape], int(batch_size)
        check_indices(indices, self.spatial_shape)
        if features.dim() != 2:
            raise DataError(f"features has the shape {list(features.shape)}.", "Give [N, C].")
        if self.batch_size < 1:
            raise DataError(f"batch_size is {batch_size}.", "Give 1 or more, even where there are no voxels.")
        self._features, self._indices = features, indices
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
        return self._indices if self._rows is None else self._rows.indices()

    @indices.setter
    def indices(self, value: Tensor) -> None:
        self._indices, self._rows = value, None

    @property
    def spatial_size(self) -> int:
        """The number of cells in one grid."""
        return prod(self.spatial_shape)

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        """A tensor with these features, and the same coordinates and cached rulebooks."""
        new = object.__new__(SparseConvTensor)
        new.__dict__.update(self.__dict__)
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

    def find_indice_pair(self, key: Any) -> Book | None:
        """The cached rulebook of an `indice_key`, if there is one."""
        return self.indice_dict.get(key)

    @torch.compiler.disable
    def dense(self, channels_first: bool = True) -> Tensor:
        """Contiguous `[B, C, *shape]` or `[B, *shape, C]`, zero elsewhere. A cell takes its first row."""
        if watching.thread.watcher:
            return watching.watch(("dense", channels_first), self, lambda: self.dense(channels_first))
        features, rows = self._features, rows_of(self)
        check_row_counts(features, rows)
        rows.check(engine_for(features))
        coords, channels = rows.coords, features.shape[1:]
        if rows.repeats:
            coords, features = coords[rows.repeats.first], features[rows.repeats.first]
        if not channels_first:
            return features.new_zeros((*rows.extents, *channels)).index_put_(coords.unbind(1), features)
        batch, *cells = coords.unbind(1)
        dense = features.new_zeros((rows.extents[0], *channels, *rows.shape))
        dense[batch, ..., *cells] = features
        return dense

    def minus(self) -> "SparseConvTensor":
        """The negated features."""
        return self.replace_feature(-self._features)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        return self.replace_feature(self._features + getattr(other, "features", other))

    __radd__ = __add__

    def __iadd__(self, other: "SparseConvTensor | Tensor") -> Self:
        self._features += getattr(other, "features", other)
        return self

    def __getstate__(self) -> dict[str, Any]:
        if self._rows is not None and self._rows.edited():
            return {**vars(self), "_indices": self.indices, "_rows": None}
        return vars(self)

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"


def known_rows(x: SparseConvTensor) -> GridRows | None:
    """The rows that a layer gave `x`, unless the model has changed them or their grid since."""
    rows = x._rows
    if rows is None or rows.edited() or (x.batch_size, *x.spatial_shape) != rows.extents:
        return None
    return rows if rows.coords.device == x._features.device else None


def rows_of(x: SparseConvTensor) -> GridRows:
    """The rows of `x` as they are now."""
    return known_rows(x) or GridRows.of(
        x.indices, (int(x.batch_size), *map(int, x.spatial_shape)), x._features
    )


def on_rows(
    x: SparseConvTensor, features: Tensor, rows: GridRows, books: dict[Any, Book]
) -> SparseConvTensor:
    """A layer's output."""
    new = object.__new__(SparseConvTensor)
    new.__dict__.update(
        x.__dict__,
        _features=features,
        _rows=rows,
        _indices=None,
        spatial_shape=[*rows.shape],
        indice_dict=books,
    )
    return new


def check_row_counts(features: Tensor, rows: GridRows) -> None:
    """Refuse features that are not one per row."""
    if features.shape[0] != rows.count:
        raise DataError(
            f"features has {features.shape[0]:,} rows, but indices has {rows.count:,}.",
            "Change both together.",
        )
