"""Signed cells with a stride, as rows from 0 on a grid, which is what the kernels take."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from voxtool.core.errors import DataError, LimitError
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_CELLS, format_shape
from voxtool.torch.sparse import functions
from voxtool.torch.sparse.cells import Cells

MAX_COORDINATE = 2**29
MAX_FRAMES = 2**16
ALIGNMENT = 256
"""A grid starts and ends at multiples of this, so that up to eight strides of 2 need no other grid."""
TRACED_FRAMES = 1024
TRACED_REACH = {1: 2**29, 2: 2**24, 3: 2**16, 4: 2**12}
"""Compiled code cannot look at its coordinates, so its grid reaches this far each way, by dimension."""

Bounds = tuple[Sequence[int], Sequence[int]]
"""Each column's least and greatest value, the batch first."""


class Grid(NamedTuple):
    """The row `(b, *c)` stands for the coordinates `(b, *(c + origin) * unit)`."""

    origin: Shape
    unit: Shape
    extents: Shape
    """The number of frames, then of cells on each axis."""

    @classmethod
    def around(cls, bounds: Bounds, unit: Shape) -> "Grid":
        """The grid for these coordinates. Its sizes are powers of 2, so that frames share their plans."""
        (_, *lows), (last_frame, *highs) = bounds
        origin = tuple(low // (ALIGNMENT * u) * ALIGNMENT for low, u in zip(lows, unit, strict=True))
        spans = (high // u - start for high, u, start in zip(highs, unit, origin, strict=True))
        return cls(
            origin, unit, (last_frame + 1, *(max(1 << span.bit_length(), ALIGNMENT) for span in spans))
        )

    @classmethod
    def widest(cls, dims: int) -> "Grid":
        """The grid for coordinates that cannot be looked at."""
        reach = TRACED_REACH[dims]
        return cls((-reach,) * dims, (1,) * dims, (TRACED_FRAMES, *(2 * reach,) * dims))

    def starts(self) -> list[int]:
        """The first coordinate on each axis."""
        return [start * u for start, u in zip(self.origin, self.unit, strict=True)]

    def ends(self) -> list[int]:
        """The coordinate after the last cell on each axis."""
        axes = zip(self.origin, self.extents[1:], self.unit, strict=True)
        return [(start + size) * u for start, size, u in axes]

    def coordinates(self, rows: Tensor) -> Tensor:
        """What rows of this grid stand for, in a new tensor."""
        return moved(rows, self.unit, self.starts())

    def rows(self, coordinates: Tensor) -> Tensor:
        """The rows of the cells in which integer coordinates lie."""
        if max(self.unit) > 1:
            coordinates = coordinates.div(row_of(1, self.unit, coordinates), rounding_mode="floor")
        return coordinates - row_of(0, self.origin, coordinates)

    def cells(self, rows: Tensor) -> Cells:
        """Int32 rows of this grid, which nothing else holds."""
        if functions.is_traced():
            return functions.cells_of(rows, self.extents, rows.device, None)
        if prod(self.extents) > MAX_CELLS:
            raise LimitError(
                f"The coordinates need a grid of {format_shape(self.extents)} cells (batch first); "
                "the limit is 2**63 - 1 cells.",
                "Use larger voxels or fewer frames, or remove the outliers.",
            )
        return Cells.owning(rows.contiguous(), self.extents)


def covering(grids: Sequence[Grid], unit: Sequence[int], step: Sequence[int]) -> Grid:
    """The grid of this `unit` that holds all the others, and starts at a multiple of `step`."""
    starts, ends = [grid.starts() for grid in grids], [grid.ends() for grid in grids]
    origin, extents = [], [max([grid.extents[0] for grid in grids])]
    for axis, (u, s) in enumerate(zip(unit, step, strict=True)):
        origin.append(min([each[axis] for each in starts]) // s * (s // u))
        extents.append((max([each[axis] for each in ends]) + u - 1) // u - origin[-1])
    return Grid(tuple(origin), tuple(unit), tuple(extents))


@lru_cache(maxsize=512)
def _constant(values: Shape, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.int32, device=device)


def row_of(frame: int, values: Sequence[int], beside: Tensor) -> Tensor:
    """An int32 row that may not be changed. Most are kept, because a copy to the GPU waits for it."""
    if functions.is_traced():
        return torch.tensor([frame, *values], dtype=torch.int32, device=beside.device)
    return _constant((frame, *values), beside.device)


def moved(rows: Tensor, scale: Sequence[int], shift: Sequence[int]) -> Tensor:
    """`rows * scale + shift` on the spatial axes, in a new tensor."""
    return (rows * row_of(1, scale, rows) if max(scale) > 1 else rows) + row_of(0, shift, rows)


def check_coordinates(coordinates: Tensor, dims: int | None = None) -> None:
    """Refuse what is not a matrix with a batch column."""
    if not isinstance(coordinates, Tensor):
        raise DataError(f"The coordinates are a {type(coordinates).__name__}.", "Give a torch.Tensor.")
    if coordinates.dim() != 2 or coordinates.shape[1] - 1 != (dims or max(coordinates.shape[1] - 1, 1)):
        raise DataError(
            f"The coordinates have the shape {list(coordinates.shape)}.",
            f"Give [N, {dims + 1 if dims else '1 + D'}], with the batch number first.",
        )


def floored(coordinates: Tensor) -> Tensor:
    """As int32. What that cannot hold, NaN included, becomes a value past the limit."""
    if coordinates.is_floating_point():
        wide = coordinates.detach().to(torch.promote_types(coordinates.dtype, torch.float32))
        coordinates = wide.floor().nan_to_num(2 * MAX_COORDINATE)
    if coordinates.is_floating_point() or coordinates.dtype == torch.int64:
        coordinates = coordinates.clamp(-2 * MAX_COORDINATE, 2 * MAX_COORDINATE)
    return coordinates.int()


def whole_cells(coordinates: Tensor) -> Tensor:
    """`floored`, for coordinates with no batch column, which must be within the limit."""
    cells = floored(coordinates)
    if ((cells < -MAX_COORDINATE) | (cells >= MAX_COORDINATE)).any():
        _refuse_far_coordinates()
    return cells


def bounds_of(coordinates: Tensor) -> Bounds:
    """Of int32 coordinates, which must be within the limits. It waits for the GPU."""
    if not coordinates.shape[0]:
        return [0] * coordinates.shape[1], [0] * coordinates.shape[1]
    return checked_bounds(*torch.stack(coordinates.aminmax(dim=0)).tolist())


def checked_bounds(lows: Sequence[int], highs: Sequence[int]) -> Bounds:
    """The bounds, which must be within the limits."""
    if lows[0] < 0 or highs[0] >= MAX_FRAMES:
        raise LimitError(
            f"The batch numbers run from {lows[0]:,} to {highs[0]:,}; the limit is 0 to {MAX_FRAMES - 1:,}.",
            "Put the batch number in the first column, and number the frames from 0.",
        )
    if min(lows) < -MAX_COORDINATE or max(highs) >= MAX_COORDINATE:
        _refuse_far_coordinates()
    return lows, highs


def _refuse_far_coordinates() -> NoReturn:
    raise LimitError(
        "A coordinate is not finite, or is past the limit of -2**29 to 2**29 - 1.",
        "Remove such points, use larger voxels, or move the coordinates towards zero.",
    )
