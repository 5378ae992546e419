"""One resolution of a network: its voxels, their grid, and what is known about them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from voxtool.backends.cpu.keys import infer_extents
from voxtool.backends.dispatch import backend_of, primitives
from voxtool.core.dtypes import check_dtype
from voxtool.core.errors import DataError
from voxtool.core.geometry import Geometry, PerAxis, Shape, per_axis
from voxtool.core.limits import MAX_DIMS, MAX_ROWS, check_grid, check_rows
from voxtool.core.results import Array
from voxtool.ops.rulebook.checks import check_inside


@dataclass(slots=True, eq=False)
class Level:
    """Rows `(batch, c1 .. cD)` on a grid. Layers that start from one level share its checks and its index."""

    coords: Array
    """C-contiguous int32."""
    extents: Shape
    """The batch size, then the grid."""
    given: Array
    """The rows as the caller gave them, which errors quote."""
    wide: bool = False
    """Whether the caller's rows were int64, which the paddle layout follows."""
    checked: bool = False
    """Whether the rows are known to be distinct and inside the grid."""
    index: Any = None
    """The backend's search structure, once it has built one."""
    path: tuple[Geometry, ...] = ()
    """The layers, other than submanifolds, that led here from a network's input."""

    @classmethod
    def of(cls, coords: Array, shape: PerAxis | None = None, batch_size: int | None = None) -> "Level":
        """The level of an array from `operands`. The first layer built on it finishes checking the rows."""
        size, dtype = check_rows_array(coords)
        kernels = None if isinstance(coords, np.ndarray) else primitives("rows", coords)
        rows = kernels.narrow(coords) if kernels else coords
        if shape is None or batch_size is None:
            found = kernels.infer_extents(rows, coords) if kernels else infer_extents(coords)
            batch_size = found[0] if batch_size is None else batch_size
            shape = found[1:] if shape is None else shape
        try:
            extents = _extents(size[1] - 1, batch_size, tuple(shape) if type(shape) is list else shape)
        except TypeError:  # Arrays cannot be cache keys.
            extents = _extents.__wrapped__(size[1] - 1, batch_size, shape)
        if not kernels:
            check_inside(coords, extents)
            rows = np.ascontiguousarray(coords, np.int32)
        return cls(rows, extents, coords, dtype.itemsize == 8 and dtype.kind == "i")

    @property
    def batch_size(self) -> int:
        """The number of frames."""
        return self.extents[0]

    @property
    def shape(self) -> Shape:
        """The grid."""
        return self.extents[1:]

    def on_grid(self, shape: Shape) -> "Level":
        """This level on a larger grid. Call it before any layer is built on the level."""
        if shape == self.shape:
            return self
        return replace(self, extents=_extents(len(shape), self.batch_size, shape))

    @property
    def stride(self) -> tuple[Fraction, ...]:
        """The distance between neighbouring cells on each axis, in cells of the network's input."""
        return self._placement()[1]

    @property
    def origin(self) -> tuple[Fraction, ...]:
        """Where cell 0 lies among the input's cells. A cell lies at its kernel's centre, rounded down.

        A parent lies at the first of its cells.
        """
        return self._placement()[0]

    def _placement(self) -> tuple[tuple[Fraction, ...], tuple[Fraction, ...]]:
        origin, stride = [Fraction(0)] * len(self.shape), [Fraction(1)] * len(self.shape)
        for layer in self.path:
            for axis, kernel in enumerate(layer.kernel):
                centre = layer.dilation[axis] * ((kernel - 1) // 2) - layer.padding[axis]
                if layer.mode == "parent":
                    stride[axis] *= layer.stride[axis]
                elif layer.mode == "regular":
                    origin[axis] += centre * stride[axis]
                    stride[axis] *= layer.stride[axis]
                else:
                    stride[axis] /= layer.stride[axis]
                    origin[axis] -= centre * stride[axis]
        return tuple(origin), tuple(stride)

    def leading_to(self, geometry: Geometry, coords: Array, shape: Shape, index: Any) -> "Level":
        """The level of a layer's sorted output rows."""
        extents = self.extents[0], *shape
        return Level(coords, extents, coords, self.wide, True, index, (*self.path, geometry))


def check_rows_array(coords: Array) -> tuple[Shape, np.dtype]:
    """Refuse what is not integers `[N, 1 + D]`. Returns the array's shape and dtype."""
    if coords is None:
        check_dtype(coords, "Coordinates")
    size, dtype = coords.shape, coords.dtype
    if len(size) != 2 or not 2 <= size[1] <= MAX_DIMS + 1:
        raise DataError(
            f"Coordinates have the shape {list(size)}, not [N, 1 + D] with D from 1 to {MAX_DIMS}.",
            "Give one row per voxel, with the batch number first.",
        )
    if dtype.kind not in "iu":
        raise DataError(f"Coordinates are {dtype}, not integers.", "Voxelize points, or convert the array.")
    if size[0] > MAX_ROWS:
        check_rows(size[0], "voxels")
    return size, dtype


def check_rows_of(level: Level) -> None:
    """Refuse a level's repeated and out-of-grid rows now, and keep the index that this makes of them."""
    backend_of("voxtool.ops.rulebook", level.coords).index_level(level)


@lru_cache(maxsize=256)
def _extents(dims: int, batch_size: int, shape: int | Sequence[int]) -> Shape:
    extents = per_axis("batch_size", batch_size, 1, 0) + per_axis("shape", shape, dims, 0)
    check_grid(extents, "grid (batch first)")
    return extents


def output_extents(geometry: Geometry, extents: Shape) -> Shape:
    """The batch size and output grid of a layer, within the limits."""
    result = (extents[0], *geometry.output_shape(extents[1:]))
    check_grid(result, "output grid (batch first)")
    return result
