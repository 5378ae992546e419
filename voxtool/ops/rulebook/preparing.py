"""What may happen to voxels before rulebooks are built on them, and doubts about how they were given."""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from voxtool.backends.arrays import beside, operands, to_host
from voxtool.backends.reductions import ReductionOverflowError
from voxtool.core.errors import Wording
from voxtool.core.geometry import Geometry, Shape
from voxtool.core.limits import check_grid, format_shape
from voxtool.core.results import Array, FromPoints, Prepared
from voxtool.core.warnings import warn
from voxtool.ops.coalesce import NegativeRowsError, coalesce, vote
from voxtool.ops.sources import KEPT

Built = TypeVar("Built", bound=FromPoints)

_FEW_FRAMES, _MANY_FRAMES, _UNEVEN = 8, 1024, 30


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


def shifted(voxels: Prepared, fixed_grid: bool) -> Prepared:
    """Each axis's minimum moved to 0. This runs on the host, before int64 coordinates are narrowed."""
    coords, shape = to_host(voxels.coords), voxels.spatial_shape
    low = (0,) * (coords.shape[1] - 1)
    if len(coords):
        low, high = zip(*((int(axis.min()), int(axis.max())) for axis in coords.T[1:]), strict=True)
        spans = tuple(last - first + 1 for first, last in zip(low, high, strict=True))
        check_grid(spans)
        coords = coords if coords.itemsize >= 4 else coords.astype(np.int32)  # A span may need more bits.
        coords = coords - np.array([0, *low], coords.dtype)
        shape = shape if fixed_grid else spans
    earlier = voxels.attrs.get("shift", [0] * len(low))
    attrs = {
        **voxels.attrs,
        "shift": [int(first + second) for first, second in zip(earlier, low, strict=True)],
    }
    return replace(voxels, coords=beside(coords, voxels.coords), spatial_shape=shape, attrs=attrs)


def merged(voxels: Prepared, reduce: str, ignore_label: int | None = None) -> Prepared:
    """Equal rows made one, in sorted order, with their features reduced and their labels voted on."""
    extents = (voxels.batch_size or 0, *(voxels.spatial_shape or ())) if len(voxels.coords) else None
    try:
        result = coalesce(voxels.coords, voxels.features, shape=extents, reduce=reduce)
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
    return replace(
        voxels,
        # The paddle layout takes its dtype from the coordinates.
        coords=result.coords.astype(voxels.coords.dtype, copy=False),
        features=result.features,
        labels=None if voxels.labels is None else vote(result, voxels.labels, ignore_label),
        input_inverse=result.inverse,
        attrs={**voxels.attrs, "reduce": reduce},
    )


def built_on(voxels: Prepared, result: Built) -> Built:
    """A new rulebook or network, given what it keeps of its voxels."""
    # In place, because `replace` would outlast a small rulebook's kernels.
    vars(result).update(
        {name: getattr(voxels, name) for name in KEPT}, attrs={**result.attrs, **voxels.attrs}
    )
    return result


def adopted(voxels: Prepared, arrays: list[Array]) -> Prepared:
    """`voxels` with the coordinates, features and labels that `operands_of` gave."""
    return replace(voxels, coords=arrays[0], features=arrays[1], labels=arrays[2])


def operands_of(voxels: Prepared) -> Any:
    """`operands` for the arrays that may come from another library."""
    return operands(voxels.coords, voxels.features, voxels.labels)


def warn_unless_batched(first_column: Array, frames: int) -> None:
    """For rows of three columns, which x, y, z alone are too."""
    if frames <= _FEW_FRAMES:
        return
    if frames <= _MANY_FRAMES:
        column = to_host(first_column)
        counts = np.bincount(column.astype(np.int64).clip(0))
        if (column[1:] >= column[:-1]).all() and counts.max() <= _UNEVEN * counts.min():
            return
    warn(
        f"The rows have 3 columns, so they are read as 2-D voxels in {frames:,} frames, but the first column "
        "does not look like frame numbers.",
        "For 3-D voxels, put a column of zeros first. For 2-D ones, give batch_size.",
    )


def warn_of_cut_edge(geometry: Geometry, shape: Shape) -> bool:
    """On a grid that ends at its last voxels: warn if those reach no output, but would on a larger grid."""
    if geometry.mode != "regular" or max(geometry.stride) == 1 or not any(shape):
        return False
    settings = geometry.kernel, geometry.stride, geometry.padding, geometry.dilation
    enough = list(shape)
    for axis, (size, outputs, k, s, p, d) in enumerate(
        zip(shape, geometry.output_shape(shape), *settings, strict=True)
    ):
        reached = [place // s for tap in range(k) if (place := size - 1 + p - tap * d) >= 0 and not place % s]
        if reached and min(reached) >= outputs:
            enough[axis] = min(reached) * s + d * (k - 1) + 1 - 2 * p
    if is_cut := tuple(enough) != shape:
        warn(
            f"The voxels at the far edge of the grid {format_shape(shape)}, which was inferred from them, "
            "reach no output of a strided layer.",
            lambda option: (
                f"Give a larger {option('shape')}, or more padding, to keep them."
                f" That layer needs {format_shape(enough)}."
            ),
        )
    return is_cut
