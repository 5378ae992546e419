"""`SparseTensor` and `TensorField`, each of which can be made from the other."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from operator import add, sub
from typing import Any, Self

import torch
from torch import Tensor

from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import PerAxis, per_axis
from voxtool.minkowski import dense
from voxtool.minkowski.grids import floored, row_of
from voxtool.minkowski.manager import CoordinateManager, CoordinateMapKey, Merging, manager_for
from voxtool.minkowski.maps import CoordinateMap
from voxtool.minkowski.options import SparseTensorQuantizationMode as Mode
from voxtool.minkowski.rows import (
    Rows,
    check_mode,
    check_row_count,
    check_tensor,
    check_unchanged,
    merged,
    placed,
)
from voxtool.torch.sparse import functions


@dataclass(init=False, eq=False, repr=False)
class _TensorParts:
    """DistributedDataParallel and FSDP look for tensors in a dataclass, and remake it from its fields."""

    features: Tensor
    coordinate_map_key: CoordinateMapKey
    coordinate_manager: CoordinateManager


@dataclass(init=False, eq=False, repr=False)
class _FieldParts:
    features: Tensor
    coordinate_field_map_key: CoordinateMapKey
    coordinate_manager: CoordinateManager
    quantization_mode: Mode


class SparseTensor(Rows, _TensorParts):
    """Features at some cells, which may be negative.

    Args:
        features: `[N, C]`. With coordinates they are copied, unless the mode is `NO_QUANTIZATION`.
        coordinates: `[N, 1 + D]`, rows `(batch, x, y, ...)` in any order. Floats are floored.
        tensor_stride: The distance between neighbouring cells, in the units of the coordinates.
        coordinate_map_key: In place of coordinates, cells that `coordinate_manager` has already.
        coordinate_manager: Tensors must share one to be combined.
        quantization_mode: How rows of one cell are merged. The cells keep their first-seen order.
        allocator_type, minkowski_algorithm: Hints for MinkowskiEngine's kernels.
        requires_grad: Whether the merged features get a gradient.
        device: Where to move the features. The coordinates follow them.
    """

    _map: CoordinateMap
    _merging: Merging | None = None

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: PerAxis = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.RANDOM_SUBSAMPLE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        features, coordinates = placed(features, coordinates, coordinate_map_key, device)
        self.quantization_mode = check_mode(quantization_mode)
        self._manager = manager = manager_for(
            coordinate_manager, coordinates, allocator_type, minkowski_algorithm
        )
        if coordinates is None:
            self._map = manager.find(coordinate_map_key)
            _check_beside(features, self._map.cells.coords)
            _check_stride(tensor_stride, self._map.stride)
        else:
            stride = per_axis("tensor_stride", tensor_stride, manager.D, 0)
            self._map, self._merging = manager.insert(coordinates, stride)
            features = _one_for_each_cell(features, quantization_mode, self._merging)
        self._F = features if requires_grad is None else features.requires_grad_(requires_grad)

    def with_features(self, features: Tensor) -> Self:
        new: Any = object.__new__(SparseTensor)  # As `on_cells`, less a call for every layer.
        new._F, new._map, new._manager = features, self._map, self._manager
        return new

    @property
    def coordinate_map_key(self) -> CoordinateMapKey:
        """What names the cells within the manager."""
        return CoordinateMapKey(*self._map.name)

    @coordinate_map_key.setter
    def coordinate_map_key(self, value: CoordinateMapKey) -> None:
        check_unchanged("coordinate_map_key", value, self.coordinate_map_key)

    coordinate_key = coordinate_map_key

    def _coordinates(self) -> Tensor:
        return self._manager.coordinates_of(self._map)

    def frame_rows(self) -> Tensor:
        return self._map.rows()

    def has_rows_of(self, other: Any) -> bool:
        return isinstance(other, SparseTensor) and other._map is self._map

    @property
    def unique_index(self) -> Tensor:
        """int64: for each cell, its first row among those that this tensor was made from."""
        return self._every_row() if self._merging is None else self._merging[0]

    @property
    def inverse_mapping(self) -> Tensor:
        """int64: the cell of each row that this tensor was made from."""
        return self._every_row() if self._merging is None else self._merging[1]

    def _every_row(self) -> Tensor:
        return torch.arange(self._F.shape[0], device=self._F.device)

    def dense(
        self, shape: torch.Size | None = None, min_coordinate: Any = None, contract_stride: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`[B, C, *sizes]`, the least coordinates, and the tensor stride.

        The array starts at `min_coordinate`, or at 0 without one. `shape` is its size, but for the channels.
        """
        return dense.dense(
            self._F, self._coordinates(), self._map.stride, shape, min_coordinate, contract_stride
        )

    def sparse(
        self, min_coords: Any = None, max_coords: Any = None, contract_coords: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """torch's COO tensor `[B, *sizes, C]`, the coordinates at which it starts, and the tensor stride."""
        return dense.coo(
            self._F, self._coordinates(), self._map.stride, min_coords, max_coords, contract_coords
        )

    def features_at_coordinates(self, query_coordinates: Tensor) -> Tensor:
        """`[Q, C]`, interpolated at positions `[Q, 1 + D]`. A missing corner counts as 0."""
        check_row_count(self._F, self._map.cells.coords)
        return functions.gather_rows(self._F, *self._manager.corners(self._map, query_coordinates))

    def interpolate(self, X: "TensorField") -> "TensorField":
        """The features at a field's positions."""
        check_tensor(X, TensorField, "interpolate")
        return X.with_default_mode(self.features_at_coordinates(X.frame_rows()))

    def slice(self, X: "TensorField | SparseTensor") -> "TensorField":
        """Each point of a field, or each row that a tensor was made from, with its cell's features."""
        check_tensor(X, Rows, "slice")
        self.check_manager(X)
        if isinstance(X, TensorField):
            return X.with_features(self._gathered(X.inverse_mapping(self.coordinate_map_key)))
        X.aligned(self)
        rows, mode = X.inverse_mapping, self.quantization_mode
        return TensorField(
            self._gathered(rows), self.C[rows], coordinate_manager=self._manager, quantization_mode=mode
        )

    def cat_slice(self, X: "TensorField") -> "TensorField":
        """`slice`, followed by the field's own features."""
        check_tensor(X, TensorField, "cat_slice")
        return X.with_features(torch.cat([self.slice(X).F, X.F], 1))

    def _gathered(self, rows: Tensor) -> Tensor:
        check_row_count(self._F, self._map.cells.coords)
        if not self._F.is_floating_point():
            return self._F[rows]
        return functions.gather_rows(self._F, rows.int(), None)

    def _combine(self, other: Any, function: Callable[[Any, Any], Tensor]) -> Self:
        """On a union of cells, a missing left side is 0, and a missing right side does nothing."""
        if not isinstance(other, SparseTensor) or other._map is self._map:
            return super()._combine(other, function)
        self.check_manager(other)
        parts, pad = [self._map, other._map], torch.nn.functional.pad
        left, right, width = self._F, other._F.expand(-1, self._F.shape[1]), self._F.shape[1]
        if function in (add, sub):
            cells, features = self._manager.union(parts, [left, right if function is add else -right])
        else:
            side_by_side = [pad(left, (0, width + 1)), pad(pad(right, (width, 0)), (0, 1), value=1)]
            cells, both = self._manager.union(parts, side_by_side)
            features = function(both[:, :width], both[:, width:-1].where(both[:, -1:] > 0, 1))
        return on_cells(features, cells, self._manager)  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"SparseTensor(\n  coordinates={self.C}\n  features={self.F}\n  {self.coordinate_map_key})"


def on_cells(features: Tensor, cells: CoordinateMap, manager: CoordinateManager) -> SparseTensor:
    """A layer's output, which needs no checks."""
    new = object.__new__(SparseTensor)
    new._F, new._map, new._manager = features, cells, manager
    return new


def _one_for_each_cell(features: Tensor, mode: Mode, merging: Merging | None) -> Tensor:
    """A copy even if no cell repeats, so that a layer that works in place leaves the caller's rows alone."""
    if merging is not None:
        return merged(features, mode, *merging)
    return features if mode is Mode.NO_QUANTIZATION else features.clone()


def _check_beside(features: Tensor, rows: Tensor) -> None:
    check_row_count(features, rows)
    if features.device != rows.device:
        raise DataError(
            f"The features are on {features.device}, but the key's cells are on {rows.device}.",
            "Move the features, or give coordinates in place of the key.",
        )


def _check_stride(given: PerAxis, stride: tuple[int, ...]) -> None:
    if per_axis("tensor_stride", given, len(stride), 0) not in ((1,) * len(stride), stride):
        raise OptionError(f"tensor_stride is {given}, but the key's is {list(stride)}.", "Leave it out.")


class TensorField(Rows, _FieldParts):
    """Features at points, `[N, 1 + D]` floats in units of cells. The arguments are as for `SparseTensor`."""

    quantization_mode = Mode.UNWEIGHTED_AVERAGE

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: PerAxis = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.UNWEIGHTED_AVERAGE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        features, coordinates = placed(features, coordinates, coordinate_field_map_key, device)
        self.quantization_mode = check_mode(quantization_mode)
        self._manager = manager = manager_for(
            coordinate_manager, coordinates, allocator_type, minkowski_algorithm
        )
        key: Any = (
            coordinate_field_map_key
            if coordinates is None
            else manager.insert_field(coordinates, tensor_stride)
        )
        _check_beside(features, manager.positions_of(key))
        _check_stride(tensor_stride, key.name[0])
        self.coordinate_field_map_key: CoordinateMapKey = key
        self._C = None if coordinates is None else coordinates.clone()  # With their type and their gradient.
        self._F = features if requires_grad is None else features.requires_grad_(requires_grad)

    def with_features(self, features: Tensor) -> Self:
        new = object.__new__(TensorField)
        new._F, new._manager, new.quantization_mode = features, self._manager, self.quantization_mode
        new.coordinate_field_map_key = self.coordinate_field_map_key
        return new  # type: ignore[return-value]

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return self.coordinate_field_map_key

    def _coordinates(self) -> Tensor:
        return self.frame_rows().clone()

    def frame_rows(self) -> Tensor:
        return self._manager.positions_of(self.coordinate_field_map_key)

    def has_rows_of(self, other: Any) -> bool:
        return isinstance(other, TensorField) and other.frame_rows() is self.frame_rows()

    def sparse(
        self,
        tensor_stride: PerAxis = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: Mode | None = None,
    ) -> SparseTensor:
        """The points merged into their cells, in first-seen order, or into those of a key."""
        mode = self.quantization_mode if quantization_mode is None else check_mode(quantization_mode)
        manager, coordinates, features = self._manager, floored(self.frame_rows()), self._F
        check_row_count(features, coordinates)
        if coordinate_map_key is None:
            stride = per_axis("tensor_stride", tensor_stride, self.D, 1)
            if max(stride) > 1:
                coordinates = coordinates - coordinates.remainder(row_of(1, stride, coordinates))
            cells, merging = manager.insert(coordinates, stride)
            return on_cells(_one_for_each_cell(features, mode, merging), cells, manager)
        cells = manager.find(coordinate_map_key)
        _check_stride(tensor_stride, cells.stride)
        rows, count = manager.rows_in(cells, coordinates).long(), cells.cells.coords.shape[0]
        if mode is Mode.NO_QUANTIZATION:
            raise OptionError(
                "NO_QUANTIZATION does not go with a coordinate_map_key.", "Choose another mode."
            )
        every_row = torch.arange(total := rows.shape[0], device=rows.device)
        first_rows = rows.new_full((count + 1,), total).scatter_reduce(0, rows + 1, every_row, "amin")[1:]
        if mode is Mode.RANDOM_SUBSAMPLE:  # A cell with no point gets this row of zeros.
            features = torch.nn.functional.pad(features, (0, 0, 0, 1))
        return on_cells(merged(features, mode, first_rows, rows), cells, manager)

    def splat(self) -> SparseTensor:
        """Each point's features, shared among the cells around it by their interpolation weights."""
        positions = self.frame_rows()
        check_row_count(self._F, positions)
        steps = torch.tensor([(0, *each) for each in product((0, 1), repeat=self.D)], device=positions.device)
        cells = self._manager.insert(
            (floored(positions)[:, None] + steps.int()).flatten(0, 1), (1,) * self.D
        )[0]
        rows, weights = self._manager.corners(cells, positions)
        features = functions.scatter_rows(self._F, rows, cells.cells.coords.shape[0], weights, "sum")
        return on_cells(features, cells, self._manager)

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> Tensor:
        """int64: each point's row among the cells of a key, of any tensor stride."""
        rows = self._manager.rows_in(self._manager.find(sparse_tensor_map_key), floored(self.frame_rows()))
        cause = "Some points of the field lie in no cell of the tensor, as after pruning."
        remedy = "Use interpolate(), which takes a missing cell for zeros."
        return functions.on_same_rows(rows, rows.clamp(min=0), rows, cause, remedy).long()

    def __repr__(self) -> str:
        return (
            f"TensorField(\n  coordinates={self.C}\n  features={self.F}\n  {self.coordinate_field_map_key})"
        )
