"""What a `SparseTensor` and a `TensorField` share: features, one row for each cell or point."""

from collections.abc import Callable
from operator import add, mul, sub, truediv
from typing import Any, Self

import torch
from torch import Tensor

from voxtool.core.errors import DataError, OptionError
from voxtool.minkowski.manager import CoordinateManager, CoordinateMapKey
from voxtool.minkowski.options import SparseTensorQuantizationMode as Mode, member
from voxtool.torch.sparse import functions

_REDUCTIONS = {Mode.UNWEIGHTED_AVERAGE: "mean", Mode.UNWEIGHTED_SUM: "sum", Mode.MAX_POOL: "max"}


def check_mode(mode: Any) -> Mode:
    """A way of merging the rows of a cell."""
    if member("quantization_mode", mode, Mode) is Mode.SPLAT_LINEAR_INTERPOLATION:
        raise OptionError(
            "quantization_mode cannot be SPLAT_LINEAR_INTERPOLATION.", "Call TensorField.splat()."
        )
    return mode


def merged(features: Tensor, mode: Mode, first_rows: Tensor, cell_of: Tensor) -> Tensor:
    """One row for each cell. A row whose cell is -1 is left out."""
    if mode in _REDUCTIONS:
        return functions.scatter_rows(features, cell_of.int(), first_rows.shape[0], None, _REDUCTIONS[mode])
    if mode is Mode.NO_QUANTIZATION and not functions.assume(first_rows.shape[0] == features.shape[0]):
        raise DataError(
            "Some cells repeat, but quantization_mode is NO_QUANTIZATION.", "Choose a mode that merges them."
        )
    return features.index_select(0, first_rows)


def placed(features: Any, coordinates: Any, key: Any, device: Any) -> tuple[Tensor, Tensor | None]:
    """A new tensor's features and any coordinates, checked, and on one device."""
    if not isinstance(features, Tensor) or features.dim() != 2:
        found = (
            f"of the shape {list(features.shape)}"
            if isinstance(features, Tensor)
            else type(features).__name__
        )
        raise DataError(f"The features are {found}.", "Give a torch.Tensor [N, C].")
    if (coordinates is None) == (key is None):
        raise DataError("A tensor needs coordinates or a key, and not both.", "Give one of them.")
    if device is not None:
        features = features.to(device)
    if isinstance(coordinates, Tensor):
        check_row_count(features, coordinates)
        coordinates = coordinates.to(features.device)
    return features, coordinates


def check_unchanged(name: str, value: Any, own: Any) -> None:
    """Refuse an assignment that would put a tensor on other cells."""
    if value != own:
        raise OptionError(f"{name} cannot be changed.", "Make a new tensor.")


def check_row_count(features: Tensor, rows: Tensor) -> None:
    """Refuse features that are not one for each row."""
    if rows.dim() and not functions.assume(features.shape[0] == rows.shape[0]):
        raise DataError(
            f"There are {features.shape[0]:,} rows of features, but {rows.shape[0]:,} of coordinates.",
            "Give one row of features for each.",
        )


class Rows:
    """Features `[N, C]` at coordinates that a manager owns."""

    _F: Tensor
    _manager: CoordinateManager
    _C: Tensor | None = None
    quantization_mode = Mode.RANDOM_SUBSAMPLE

    def with_features(self, features: Tensor) -> Self:
        """A tensor with other features on the same rows."""
        raise NotImplementedError

    def with_default_mode(self, features: Tensor) -> Self:
        """`with_features`, for the results to which MinkowskiEngine passes no `quantization_mode` on."""
        new = self.with_features(features)
        new.quantization_mode = type(self).quantization_mode
        return new

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        """What names the rows within the manager."""
        raise NotImplementedError

    def _coordinates(self) -> Tensor:
        raise NotImplementedError

    def frame_rows(self) -> Tensor:
        """Rows that have the batch number first, and may not be changed."""
        raise NotImplementedError

    def has_rows_of(self, other: Any) -> bool:
        """Whether the other tensor has the same manager and key."""
        raise NotImplementedError

    @property
    def F(self) -> Tensor:
        """`[N, C]`."""
        return self._F

    @property
    def C(self) -> Tensor:
        """`[N, 1 + D]`, with the batch number first. It is a copy, so editing it moves nothing."""
        if self._C is None:
            self._C = self._coordinates()
        return self._C

    coordinates = C

    @property
    def features(self) -> Tensor:
        """`F`. It can be set, as libraries do that move or detach the tensors of a dataclass."""
        return self._F

    @features.setter
    def features(self, value: Tensor) -> None:
        self._F = value

    @property
    def coordinate_manager(self) -> CoordinateManager:
        """The owner of the coordinates."""
        return self._manager

    @coordinate_manager.setter
    def coordinate_manager(self, value: CoordinateManager) -> None:
        check_unchanged("coordinate_manager", value, self._manager)

    @property
    def tensor_stride(self) -> list[int]:
        """The distance between neighbouring cells on each axis."""
        return self.coordinate_key.get_tensor_stride()

    @property
    def D(self) -> int:
        """The number of spatial axes."""
        return self._manager.D

    dimension = _D = D

    @property
    def decomposition_permutations(self) -> list[Tensor]:
        """Each frame's ascending rows."""
        return self._manager.rows_by_frame(self.frame_rows())

    _batchwise_row_indices = decomposition_permutations

    @property
    def decomposed_coordinates(self) -> list[Tensor]:
        """Each frame's coordinates, without the batch number."""
        return [self.C[rows, 1:] for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[Tensor]:
        """Each frame's features."""
        return [self._F.index_select(0, rows) for rows in self.decomposition_permutations]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[Tensor], list[Tensor]]:
        """Both of those."""
        frames = self.decomposition_permutations
        return [self.C[rows, 1:] for rows in frames], [self._F.index_select(0, rows) for rows in frames]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[Tensor, Tensor]:
        """Of one frame."""
        rows = self.decomposition_permutations[batch_index]
        return self.C[rows, 1:], self._F.index_select(0, rows)

    def coordinates_at(self, batch_index: int) -> Tensor:
        """Of one frame."""
        return self.C[self.decomposition_permutations[batch_index], 1:]

    def features_at(self, batch_index: int) -> Tensor:
        """Of one frame."""
        return self._F.index_select(0, self.decomposition_permutations[batch_index])

    # These ask the features.

    @property
    def requires_grad(self) -> bool:
        return self._F.requires_grad

    @property
    def shape(self) -> torch.Size:
        return self._F.shape

    @property
    def device(self) -> torch.device:
        return self._F.device

    @property
    def dtype(self) -> torch.dtype:
        return self._F.dtype

    def size(self) -> torch.Size:
        return self._F.size()

    def get_device(self) -> int:
        return self._F.get_device()

    def __len__(self) -> int:
        return self._F.shape[0]

    # As in MinkowskiEngine, these change this tensor, and return it.

    def _become(self, features: Tensor) -> Self:
        self._F = features
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self._become(self._F.requires_grad_(requires_grad))

    def detach(self) -> Self:
        return self._become(self._F.detach())

    def float(self) -> Self:
        return self._become(self._F.float())

    def double(self) -> Self:
        return self._become(self._F.double())

    def half(self) -> Self:
        return self._become(self._F.half())

    def bfloat16(self) -> Self:
        return self._become(self._F.bfloat16())

    # Arithmetic.

    def aligned(self, other: Any) -> Any:
        """A plain operand as it is, or the features of a tensor that must have these rows."""
        if not isinstance(other, Rows):
            return other
        if not self.has_rows_of(other):
            self.check_manager(other)
            raise DataError(
                f"The tensors have different cells: {self.coordinate_key!r} and {other.coordinate_key!r}.",
                "Use tensors with one key. `a + b` and MinkowskiUnion take the union of different ones.",
            )
        return other._F

    def check_manager(self, other: "Rows") -> None:
        """Refuse a tensor of another manager."""
        if self._manager is not other._manager:
            raise DataError(
                "The tensors have different coordinate managers.",
                "Make the second with coordinate_manager=first.coordinate_manager.",
            )

    def _combine(self, other: Any, function: Callable[[Any, Any], Tensor]) -> Self:
        return self.with_features(function(self._F, self.aligned(other)))

    def __add__(self, other: Any) -> Self:
        return self._combine(other, add)

    def __sub__(self, other: Any) -> Self:
        return self._combine(other, sub)

    def __mul__(self, other: Any) -> Self:
        return self._combine(other, mul)

    def __truediv__(self, other: Any) -> Self:
        return self._combine(other, truediv)

    def __pow__(self, power: Any) -> Self:
        return self.with_features(self._F**power)

    def __neg__(self) -> Self:
        return self.with_features(-self._F)

    __radd__, __rmul__ = __add__, __mul__

    def __iadd__(self, other: Any) -> Self:
        self._F += self.aligned(other)
        return self

    def __isub__(self, other: Any) -> Self:
        self._F -= self.aligned(other)
        return self

    def __imul__(self, other: Any) -> Self:
        self._F *= self.aligned(other)
        return self


def check_tensor(x: Any, kind: type[Rows], layer: Any) -> None:
    """Refuse an input that is not of this kind."""
    if not isinstance(x, kind):
        wanted = "SparseTensor or TensorField" if kind is Rows else kind.__name__
        place = layer if isinstance(layer, str) else type(layer).__name__
        raise DataError(
            f"The input is a {type(x).__module__}.{type(x).__name__}.",
            f"Give voxtool.minkowski's {wanted}.",
            place,
        )
