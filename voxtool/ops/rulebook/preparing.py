"""What may happen to voxels before rulebooks are built on them."""

from collections.abc import Sequence
from dataclasses import replace
from operator import sub
from typing import Any, TypeVar

import numpy as np

from voxtool.backends.arrays import beside, operands, to_host
from voxtool.backends.reductions import ReductionOverflowError
from voxtool.core.enlarging import LayerBetween, enlarged
from voxtool.core.errors import DataError, Wording
from voxtool.core.geometry import Geometry, Shape
from voxtool.core.limits import check_grid
from voxtool.core.results import Array, FromPoints, Prepared
from voxtool.ops.coalesce import NegativeRowsError, coalesce_with, merged_core, vote
from voxtool.ops.rulebook.level import Level
from voxtool.ops.sources import KEPT, noting_grid

Built = TypeVar("Built", bound=FromPoints)


def with_batch(voxels: Prepared, dims: int | None) -> Prepared:
    """Voxels that have one extent per column, with a batch first. Call it inside `operands`.

    The first column is the batch, unless the caller's options are for as many axes, `dims`, as there are
    columns, or the rows are those of a vector or a matrix.
    """
    if voxels.shape is None:
        return voxels
    coords, shape = voxels.coords, voxels.shape
    if len(shape) == dims or len(shape) == 1 or (len(shape) == 2 and dims is None):
        coords, shape = beside(np.pad(to_host(coords), [(0, 0), (1, 0)]), coords), (1, *shape)
    return replace(voxels, coords=coords, shape=None, spatial_shape=shape[1:], batch_size=shape[0])


def rounded_down(cell: Sequence[int], period: Shape | None) -> Shape:
    """The last multiple of the period that is not past the cell."""
    return tuple(each // step * step for each, step in zip(cell, period or (1,) * len(cell), strict=True))


def shifted(
    voxels: Prepared, fixed_grid: bool, bounds: np.ndarray | None = None, period: Shape | None = None
) -> Prepared:
    """Each axis's minimum moved to 0, or as near as a multiple of the `period` takes it.

    This runs on the host, before int64 coordinates are narrowed. For a part of a scene, `bounds` are the
    `[2, D]` minima and maxima of the whole.
    """
    coords, shape = to_host(voxels.coords), voxels.spatial_shape
    low = (0,) * (coords.shape[1] - 1)
    if len(coords):
        axes = coords.T[1:] if bounds is None else bounds.T
        least, high = zip(*((int(axis.min()), int(axis.max())) for axis in axes), strict=True)
        low = rounded_down(least, period)
        spans = tuple(last - first + 1 for first, last in zip(low, high, strict=True))
        check_grid(spans)
        coords = coords if coords.itemsize >= 4 else coords.astype(np.int32)  # A span may need more bits.
        coords = coords - np.array([0, *least], coords.dtype)
        if low != least:  # The rows' type may not hold `low` itself.
            coords += np.array([0, *map(sub, least, low)], coords.dtype)
        shape = shape if fixed_grid else spans
    earlier = voxels.attrs.get("shift", [0] * len(low))
    attrs = {
        **voxels.attrs,
        "shift": [int(first + second) for first, second in zip(earlier, low, strict=True)],
    }
    return replace(voxels, coords=beside(coords, voxels.coords), spatial_shape=shape, attrs=attrs)


def merged(
    voxels: Prepared, reduce: str | None, categorical: Sequence[int], ignore_label: int | None = None
) -> Prepared:
    """Equal rows made one, in sorted order, with their features reduced and their labels voted on.

    `ignore_label` defaults to the one that the voxels were made with.
    """
    extents = (voxels.batch_size or 0, *(voxels.spatial_shape or ())) if len(voxels.coords) else None
    try:
        result = coalesce_with(voxels.coords, voxels.features, extents, reduce, None, categorical)
    except ReductionOverflowError as error:
        remedy = Wording(
            "Choose another reduce, or call voxtool.coalesce with a dtype first.",
            "Choose another --reduce, or run `voxtool coalesce --dtype` first.",
        )
        raise error.with_remedy(remedy) from None
    except NegativeRowsError as error:
        raise error.with_remedy(
            lambda option: f"Move the coordinates to zero with {option('shift', True)}."
        ) from None
    ignore_label = voxels.attrs.get("ignore_label") if ignore_label is None else ignore_label
    ignored = {} if voxels.labels is None or ignore_label is None else {"ignore_label": ignore_label}
    return replace(
        voxels,
        core=merged_core(result, [voxels]),
        # The paddle layout takes its dtype from the coordinates.
        coords=result.coords.astype(voxels.coords.dtype, copy=False),
        features=result.features,
        labels=None if voxels.labels is None else vote(result, voxels.labels, ignore_label),
        input_inverse=result.inverse,
        attrs={**voxels.attrs, "reduce": result.attrs["reduce"], **ignored},
    )


def built_on(voxels: Prepared, result: Built, inferred: bool) -> Built:
    """A new rulebook or network, given what it keeps of its voxels, and whether its grid was inferred."""
    # In place, because `replace` would outlast a small rulebook's kernels.
    attrs = noting_grid({**result.attrs, **voxels.attrs}, inferred)
    vars(result).update({name: getattr(voxels, name) for name in KEPT}, attrs=attrs)
    return result


def adopted(voxels: Prepared, arrays: list[Array]) -> Prepared:
    """`voxels` with the coordinates, features and labels that `operands_of` gave."""
    return replace(voxels, coords=arrays[0], features=arrays[1], labels=arrays[2])


def operands_of(voxels: Prepared, *others: Any) -> Any:
    """`operands` for the arrays that may come from another library, and then for `others`."""
    return operands(voxels.coords, voxels.features, voxels.labels, *others)


def enlarged_for(level: Level, geometry: Geometry) -> Level:
    """A level whose grid was inferred, on the smallest grid on which this layer loses no voxel."""
    return level.on_grid(enlarged(level.shape, (LayerBetween(0, 1, geometry),)))


def check_not_xyz(level: Level) -> None:
    """For rows whose number of axes nothing has settled: three columns may well be x, y and z."""
    if len(level.shape) == 2 and level.batch_size > 1:
        raise DataError(
            f"The rows have 3 columns, which may be 3-D voxels, or 2-D ones in {level.batch_size:,} frames.",
            "For 3-D voxels, put a column of zeros first. For 2-D ones, give batch_size.",
        )
