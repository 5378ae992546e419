"""Bringing the frames of a batch onto one grid, or saying how they differ."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from voxtool.backends.arrays import to_host
from voxtool.backends.dispatch import primitives
from voxtool.core.errors import DataError
from voxtool.core.limits import check_grid, format_shape
from voxtool.core.results import VOXEL_ATTRS, Array, Inferred, Voxels
from voxtool.ops.rulebook import Network, Rulebook

SAME_GRID = "Make every frame with the same voxel size, range and shape."


def agree(what: str, values: Sequence[Any], remedy: str) -> None:
    """Refuse frames whose `values` of `what` are not all equal."""
    for number, value in enumerate(values):
        if value != values[0]:
            raise DataError(
                f"The frames differ in {what}: {values[0]} in frame 0, and {value} in frame {number}.", remedy
            )


def facts_of(frame: Any) -> dict[str, Any]:
    """`attrs`, with the fields of `Voxels` that a rulebook keeps there, and the grid."""
    facts = {name: tuple(value) if isinstance(value, list) else value for name, value in frame.attrs.items()}
    names = ("spatial_shape", *VOXEL_ATTRS) if isinstance(frame, Voxels) else ("spatial_shape",)
    return facts | {name: getattr(frame, name) for name in names}


def share_grid(frames: Sequence[Any], facts: Sequence[dict[str, Any]]) -> list[Array]:
    """The frames' coordinates on one grid. Those that may be moved are, and other grids are refused."""
    coords, remedy = [frame.coords for frame in frames], SAME_GRID
    if isinstance(frames[0], Rulebook | Network):
        remedy += " Or collate the voxels, and build on the batch."
    for name in ("voxel_size", "axes", "cylindrical", "shift"):
        agree(f"their grid's {name}", [each.get(name) for each in facts], remedy)
    if _may_move(frames, facts):
        _move_to_one_grid(coords := [rows.copy() for rows in coords], facts)
    agree("their grid's origin", [each.get("origin") for each in facts], remedy)
    agree("their grid", [format_shape(each["spatial_shape"]) for each in facts], remedy)
    return coords


def _may_move(frames: Sequence[Any], facts: Sequence[dict[str, Any]]) -> bool:
    """Whether the grids only fit the points, and no stride has made anything depend on where they begin."""
    movable = isinstance(frames[0], Voxels | Inferred) or getattr(frames[0], "mode", "") == "submanifold"
    return movable and all("fitted" in each and "origin" in each and "shift" not in each for each in facts)


def _move_to_one_grid(coords: Sequence[Array], facts: Sequence[dict[str, Any]]) -> None:
    """Such origins are whole numbers of voxels, so the cells are the same and only their numbers change."""
    occupied = [each for each, rows in zip(facts, coords, strict=True) if len(rows)] or facts[:1]
    origin = tuple(np.min([each["origin"] for each in occupied], axis=0).tolist())
    is_given = any(each["fitted"] == "origin" for each in facts)
    shape = facts[0]["spatial_shape"] if is_given else (0, 0, 0)
    for each, rows in zip(facts, coords, strict=True):
        if len(rows):
            move = np.rint(np.subtract(each["origin"], origin) / each["voxel_size"])
            move = [int(cells) for cells in (move[::-1] if each["axes"] == "zyx" else move)]
            ends = to_host(rows)[:, 1:].max(axis=0) + 1 if is_given else each["spatial_shape"]
            needed = tuple(
                max(size, cells + int(end)) for size, cells, end in zip(shape, move, ends, strict=True)
            )
            if is_given and needed != shape:
                cause = (
                    f"The frames together need a grid of {format_shape(needed)}, not {format_shape(shape)}."
                )
                raise DataError(cause, "Give a larger shape, or a range.")
            check_grid(shape := needed)
            for column, cells in enumerate(move, 1):
                primitives("joining", rows).add_to_column(rows, column, cells)
    for each in facts:
        each.update(origin=origin, spatial_shape=each["spatial_shape"] if is_given else shape)
