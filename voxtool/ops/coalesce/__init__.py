"""Sorting COO rows and merging the equal ones."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from voxtool.backends.arrays import beside, operands, to_host
from voxtool.backends.dispatch import backend_of
from voxtool.backends.per_column import Reduction, per_column, reduce_groups
from voxtool.backends.reductions import REDUCTIONS
from voxtool.core.arguments import check_choice, flag, remembered
from voxtool.core.dtypes import check_dtype, parse_dtype
from voxtool.core.errors import DataError, OptionError, worded
from voxtool.core.geometry import PerAxis, Shape, per_axis
from voxtool.core.limits import check_grid, check_rows, format_shape
from voxtool.core.results import TILE_ATTRS, Array, Coalesced, Prepared
from voxtool.ops.sources import categorical_columns, has_inferred_grid, noting_grid, unpack

MAX_COLUMNS = 9


class NegativeRowsError(DataError):
    """Some rows have a negative coordinate."""


def coalesce(
    coords: Array,
    features: Array | None = None,
    *,
    shape: PerAxis | None = None,
    reduce: str | None = None,
    dtype: Any = None,
    by_column: bool = False,
) -> Coalesced:
    """Sort index rows and merge the equal ones.

    Args:
        coords: Integers `[N, 1 to 9]`, in any order. No column is special. Or a result, or a sparse
            tensor of torch, SciPy or Paddle, which brings its own features and grid. Each row gets the most
            frequent of a result's labels, and a tile's `core` is kept.
        features: `[N, ...]` bools, integers, floats or complex numbers.
        shape: One extent per column. The default is each column's maximum + 1.
        reduce: `sum`, `mean`, `max`, `min`, `first` or `majority`. The default is the sum, but the
            majority for a `Reading`'s classes, instance numbers and flags. Sums run in row order, in float64
            or as exact integers, and are rounded once.
        dtype: The dtype of the merged features. The default is their own; float64 for a mean of integers.
            It may be of the same kind or a later one, in the order bool, integer, float, complex: `int32`
            counts true bools. On a GPU, checking that an integer result fits costs a second wait.
        by_column: The array is `[columns, N]`, as Paddle's and torch's indices are.

    These rules hold for `voxelize` too. A float sum starts from +0.0, and becomes infinity if it is too
    large for its type. Rows that sum to zero stay in the result. Of 0.0 and -0.0, `max` and `min` keep the
    first. `majority` counts NaN as the largest value. Complex numbers have no `max`, `min` or `majority`.

    Returns:
        For M distinct rows: int32 `coords` `[M, columns]`, `inverse` `[N]` and `counts` `[M]`, and `features`
        `[M, ...]`.
    """
    if reduce is not None:
        check_choice("reduction", reduce, REDUCTIONS)
    dtype = None if dtype is None else parse_dtype(dtype)
    if (source := unpack(coords)) is None:
        with operands(coords, features) as (coords, features):
            coords = coords.T if flag("by_column", by_column) and coords is not None else coords
            result = _coalesce(coords, features, shape, reduce, dtype, ())
        return result if shape is not None else replace(result, attrs=noting_grid(result.attrs, True))

    # The rows are on the source's grid, unless `shape` gives another.
    extents = shape
    if shape is None:
        extents = (source.batch_size or 0, *source.spatial_shape) if source.spatial_shape else source.shape
    if features is None:
        result = coalesce_with(
            source.coords, source.features, extents, reduce, dtype, categorical_columns(coords)
        )
    else:
        result = coalesce_with(source.coords, features, extents, reduce, dtype)
    result = with_labels_and_core(result, source)
    result = replace(
        result, attrs=noting_grid(result.attrs, shape is None and has_inferred_grid(coords, source))
    )
    if shape is None and source.spatial_shape is not None:
        kept = ("spatial_shape", "batch_size", "batch_ids", "frame_values")
        return replace(result, shape=None, **{name: getattr(source, name) for name in kept})
    return result


def coalesce_with(
    coords: Array,
    features: Array | None,
    shape: PerAxis | None,
    reduce: str | None,
    dtype: np.dtype | None,
    categorical: Sequence[int] = (),
) -> Coalesced:
    """`coalesce` of arrays. By default, `categorical` columns get their majority, and others their sum."""
    with operands(coords, features) as (coords, features):
        return _coalesce(coords, features, shape, reduce, dtype, categorical)


def _coalesce(
    coords: Array,
    features: Array | None,
    shape: PerAxis | None,
    reduce: str | None,
    dtype: np.dtype | None,
    categorical: Sequence[int],
) -> Coalesced:
    _check_arrays(coords, features)
    reduction: Reduction = reduce or "sum"
    if features is not None:
        check_dtype(features, "Features")
        reduction = reduce or per_column("sum", features, categorical)
    backend = backend_of(__name__, coords)
    if shape is None:
        check_grid(extents := backend.infer_extents(coords))
    else:
        extents = _given_extents(shape, coords.shape[1], len(coords) > 0)
    groups = backend.group_rows(coords, extents, features is not None)
    cells, counts = groups.cells(extents)
    if groups.members < len(coords):
        raise _outside(to_host(coords), extents)
    return Coalesced(
        coords=cells,
        features=None if features is None else reduce_groups(groups, features, reduction, dtype),
        inverse=groups.inverse,
        counts=counts,
        shape=extents,
        attrs={"reduce": reduction},
    )


def vote(rows: Coalesced, labels: Array, ignored: int | None) -> Array:
    """For each of the merged `rows`, the most frequent of its `labels`. Call it inside `operands`."""
    groups = backend_of(__name__, labels).group_rows(rows.inverse[:, None], (len(rows.coords),), ordered=True)
    return groups.vote(labels, ignored)


def merged_core(result: Coalesced, parts: Sequence[Prepared]) -> np.ndarray | None:
    """For the merged rows of the parts: whether each is core in any. None if no part is a tile."""
    if all(part.core is None for part in parts):
        return None
    own = [np.zeros(len(part.coords), bool) if part.core is None else to_host(part.core) for part in parts]
    core = np.zeros(len(result.coords), bool)
    core[to_host(result.inverse)[np.concatenate(own)]] = True
    return core


def with_labels_and_core(result: Coalesced, source: Prepared) -> Coalesced:
    """`result`, with any labels and `core` of the rows that it merged."""
    if source.labels is None and source.core is None:
        return result
    with operands(result.coords, source.labels) as (coords, labels):
        core = merged_core(result, [source])
        kept = {name: source.attrs[name] for name in (*TILE_ATTRS, "ignore_label") if name in source.attrs}
        return replace(
            result,
            labels=None if labels is None else vote(result, labels, source.attrs.get("ignore_label")),
            core=None if core is None else beside(core, coords),
            attrs={**result.attrs, **kept},
        )


def _check_arrays(coords: Array, features: Array | None) -> None:
    check_dtype(coords, "Coordinates", "iu")
    if coords.ndim != 2 or not 1 <= coords.shape[1] <= MAX_COLUMNS:
        raise DataError(
            f"Coordinates must be rows of 1 to {MAX_COLUMNS} columns, not an array of shape {coords.shape}.",
            lambda option: f"Give {option('by_column', True)} if they are stored by column.",
        )
    check_rows(len(coords))
    if features is not None and features.shape[:1] != coords.shape[:1]:
        raise DataError(
            f"There are {len(coords):,} coordinate rows, but the features have shape {features.shape}.",
            "Give one row of features for each.",
        )


@remembered
def _given_extents(shape: PerAxis, columns: int, has_rows: bool) -> Shape:
    if isinstance(shape, list | tuple) and len(shape) not in (1, columns):
        raise OptionError(
            f"shape has {len(shape)} values, but the coordinates have {columns} columns.",
            "Give one extent per column.",
        )
    check_grid(extents := per_axis("shape", shape, columns, int(has_rows)))
    return extents


def _outside(coords: np.ndarray, extents: Shape) -> DataError:
    bad = (coords < 0).any(axis=1)
    kind: type[DataError] = NegativeRowsError
    problem, remedy = "a negative coordinate", worded("Subtract each column's minimum first.")
    if not bad.any():
        kind, bad = DataError, (coords >= np.array(extents, np.uint32)).any(axis=1)
        problem = f"a coordinate outside the grid {format_shape(extents)}"
        remedy = worded(lambda option: f"Give a larger {option('shape')}, or leave it out.")
    count, row = int(bad.sum()), int(bad.argmax())
    return kind(
        f"{count:,} {'row has' if count == 1 else 'rows have'} {problem}; "
        f"the first is row {row}, {tuple(coords[row].tolist())}.",
        remedy,
    )
