"""From signed cells to torch's dense and COO tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import Shape, per_axis
from voxtool.minkowski.grids import MAX_COORDINATE, Grid, bounds_of, row_of
from voxtool.torch.sparse import functions


def _corner(name: str, given: Any, stride: Shape) -> Shape:
    values = given.flatten().tolist() if isinstance(given, Tensor) else given
    corner = per_axis(name, values, len(stride), -MAX_COORDINATE)
    if any(value % max(step, 1) for value, step in zip(corner, stride, strict=True)):
        raise OptionError(
            f"{name} is {list(corner)}, which is no multiple of the tensor stride {list(stride)}.",
            "Round it.",
        )
    return corner


def _grid(
    coordinates: Tensor,
    stride: Shape,
    start: Shape,
    extents: Sequence[int] | None,
    contract: bool,
    names: str,
) -> Grid:
    """The grid of an array that starts at `start`, and that must hold the coordinates."""
    unit = tuple(max(step, 1) if contract else 1 for step in stride)
    origin = tuple(value // u for value, u in zip(start, unit, strict=True))
    if extents is not None and (functions.is_traced() or not coordinates.shape[0]):
        return Grid(origin, unit, tuple(extents))  # The operator checks the rows.
    lows, highs = bounds_of(coordinates)
    needed = highs[0] + 1, *(high // u - o + 1 for high, u, o in zip(highs[1:], unit, origin, strict=True))
    if any(low < value for low, value in zip(lows[1:], start, strict=True)):
        raise DataError(
            f"The coordinates go down to {list(lows[1:])}, but the array starts at {list(start)}.",
            f"Give a lower {names}.",
        )
    if extents is not None and any(size < least for size, least in zip(extents, needed, strict=True)):
        raise DataError(
            f"The cells need {list(needed)} (batch first), but the array has {list(extents)}.",
            "Ask for a larger array.",
        )
    return Grid(origin, unit, needed if extents is None else tuple(extents))


def dense(
    features: Tensor, coordinates: Tensor, stride: Shape, shape: Any, min_coordinate: Any, contract: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """See `SparseTensor.dense`."""
    dims, is_empty = len(stride), not functions.assume(features.shape[0] > 0)
    if (is_empty and shape is None) or (shape is not None and len(shape) != dims + 2):
        raise OptionError(f"shape is {shape}.", f"Give the batch size, the channels and {dims} sizes.")
    start = (0,) * dims if min_coordinate is None else _corner("min_coordinate", min_coordinate, stride)
    extents = None if shape is None else (shape[0], *shape[2:])
    grid = _grid(coordinates, stride, start, extents, contract, "min_coordinate")
    array = functions.dense(features, grid.cells(grid.rows(coordinates)), True)
    if min_coordinate is None and not is_empty:
        least = coordinates[:, 1:].amin(0, keepdim=True)
    else:
        least = row_of(0, start, coordinates)[None, 1:].clone()
    return array, least, torch.tensor(stride, dtype=torch.int32)


def coo(
    features: Tensor, coordinates: Tensor, stride: Shape, min_coords: Any, max_coords: Any, contract: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """See `SparseTensor.sparse`."""
    lows, highs = bounds_of(coordinates)
    start, extents = _corner("min_coords", lows[1:] if min_coords is None else min_coords, stride), None
    if max_coords is not None:
        axes = zip(start, _corner("max_coords", max_coords, stride), stride, strict=True)
        extents = (
            highs[0] + 1,
            *((last - first) // (max(s, 1) if contract else 1) + 1 for first, last, s in axes),
        )
    grid = _grid(coordinates, stride, start, extents, contract, "min_coords")
    size = *grid.extents, features.shape[1]
    array = torch.sparse_coo_tensor(grid.rows(coordinates).T.long(), features, size, check_invariants=False)
    return array, coordinates.new_tensor([grid.origin]), torch.tensor(stride, dtype=torch.int32)
