"""Sets of cells: looking some up, their union, and pruning."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from voxtool.backends.arrays import beside, empty_beside, operands, to_host
from voxtool.backends.dispatch import backend_of
from voxtool.core.arguments import flag
from voxtool.core.dtypes import check_dtype, float_dtype, kind_of
from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import PerAxis, Shape
from voxtool.core.limits import check_rows
from voxtool.core.results import TILE_ATTRS, Array, Coalesced, Prepared, Pruned
from voxtool.ops.coalesce import coalesce, merged_core, vote
from voxtool.ops.features import Backend, as_int32
from voxtool.ops.rulebook.level import Level, check_rows_of
from voxtool.ops.rulebook.preparing import with_batch
from voxtool.ops.sources import has_inferred_grid, noting_grid, unpack

_PLACEMENT = ("origin", "voxel_size", "axes", "cylindrical", "shift")
"""The attributes that say where cells lie in space."""


def voxels_in(value: Any, features: Any = None) -> Prepared:
    """A result, a sparse tensor or an array of rows, with `features` in place of any of its own."""
    voxels = unpack(value) or Prepared(coords=value)
    return voxels if features is None else replace(voxels, features=features)


def level_beside(
    voxels: Prepared, coords: Array, wanted: Array, what: str, shape: PerAxis | None, batch_size: int | None
) -> Level:
    """The checked level of `voxels`, in which to look for the rows `wanted`. Call it inside `operands`."""
    if voxels.shape is not None and wanted.ndim == 2:
        voxels = with_batch(replace(voxels, coords=coords), wanted.shape[1] - 1)
        coords = voxels.coords
    try:
        level = Level.of(
            coords,
            voxels.spatial_shape if shape is None else shape,
            voxels.batch_size if batch_size is None else batch_size,
        )
        check_rows_of(level)
    except DataError as error:
        raise error.with_remedy(
            "Give distinct integer rows (batch, c1 .. cD) within the grid; coalesce merges equal ones. "
            f"If any are negative, subtract each axis's minimum from them and from the {what}."
        ) from None
    if wanted.shape[1:] != (len(level.extents),):
        raise DataError(
            f"The {what} have the shape {list(wanted.shape)}, "
            f"but the voxels have {len(level.extents)} columns.",
            f"Give rows of the batch number and {len(level.shape)} coordinates.",
        )
    check_rows(len(wanted), what)
    return level


def lookup(coords: Any, cells: Any, *, shape: PerAxis | None = None, batch_size: int | None = None) -> Array:
    """int32 `[Q]`: the row of `coords` that each of the `cells` is, or -1.

    Args:
        coords: Distinct integer rows `[N, 1 + D]`, or a result or a sparse tensor, as for `rulebook`.
        cells: Integers `[Q, 1 + D]`, or a result. They may repeat, be negative or lie outside the grid.
        shape, batch_size: The grid of `coords`. On a GPU, inferring it costs a pass and a wait.
    """
    voxels, wanted = voxels_in(coords), voxels_in(cells)
    check_same_cells([voxels, wanted])
    with operands(voxels.coords, wanted.coords) as (coords, cells):
        check_dtype(cells, "The cells", "iu")
        level = level_beside(voxels, coords, cells, "cells", shape, batch_size)
        return Backend(__name__, cells).call("find_rows", level, as_int32(cells))


def check_same_cells(parts: list[Prepared]) -> dict[str, Any]:
    """Refuse sets whose equal rows are known to be different places or frames. Returns where they lie."""
    common: dict[str, Any] = {}
    for part in parts:
        facts = {name: part.attrs[name] for name in _PLACEMENT if name in part.attrs}
        if "origin" in facts:
            facts.setdefault("shift", [0] * (part.coords.shape[1] - 1))
        for name, value in (
            facts | ({} if part.batch_ids is None else {"batch_ids": to_host(part.batch_ids)})
        ).items():
            if not np.array_equal(common.setdefault(name, value), value):
                raise DataError(
                    f"The voxels differ in their {name}: {common[name]} and {value}.",
                    "Make all of them with the same voxel size and range, from the same frames.",
                )
    return {name: common[name] for name in _PLACEMENT if all(name in part.attrs for part in parts)}


def union(*parts: Any, shape: PerAxis | None = None, reduce: str = "sum", labels: bool = True) -> Coalesced:
    """The sorted cells that are in any of the parts, with the features of equal cells added.

    Args:
        parts: Each is a result or a sparse tensor, a tuple `(coords, features)`, or an array of rows.
        shape: One extent per column, as for `coalesce`. The default holds the parts' grids, or their rows.
        reduce: Any of `coalesce`'s reductions. A part that lacks a cell has no say in it.
        labels: Whether to keep the parts' labels, as the most frequent one of each cell.

    If any part is a tile, a cell is `core` where it is so in any part.

    `inverse` has each row's place in the result, for one part after another. So the gradient of a sum with
    respect to the parts' features is `gather(output_gradient, inverse)`, cut into their lengths.
    """
    if not parts:
        raise OptionError("union needs at least one set of cells.", "Give each as an argument.")
    sets = [
        voxels_in(*part) if isinstance(part, tuple) and len(part) == 2 else voxels_in(part) for part in parts
    ]
    placement = check_same_cells(sets)
    labelled = [each.labels for each in sets if each.labels is not None] if flag("labels", labels) else []
    if 0 < len(labelled) < len(sets):
        raise DataError(
            f"Only {len(labelled)} of the {len(sets)} parts have labels.",
            "Label every part, or give labels=False.",
        )
    with operands(*(each.coords for each in sets), *(each.features for each in sets), *labelled) as arrays:
        rows, values, classes = (arrays[n * len(sets) : (n + 1) * len(sets)] for n in range(3))
        for number, (coords, features) in enumerate(zip(rows, values, strict=True)):
            _check_part(number, coords, features, rows[0], values[0])
        extents = _common_extents(sets) if shape is None else shape
        features = None if values[0] is None else _end_to_end(values)
        result = coalesce(_end_to_end(rows), features, shape=extents, reduce=reduce)
        if classes:
            ignored = _ignored_label(sets)
            attrs = result.attrs if ignored is None else {**result.attrs, "ignore_label": ignored}
            result = replace(result, labels=vote(result, _end_to_end(classes), ignored), attrs=attrs)
        if (core := merged_core(result, sets)) is not None:
            result = replace(result, core=beside(core, result.coords))
    inferred = shape is None and any(map(has_inferred_grid, parts, map(unpack, parts)))
    result = replace(result, attrs=noting_grid({**result.attrs, **placement, **_common_tile(sets)}, inferred))
    if result.shape and all(each.spatial_shape is not None for each in sets):
        ids = next((each.batch_ids for each in sets if each.batch_size == result.shape[0]), None)
        return replace(
            result, shape=None, spatial_shape=result.shape[1:], batch_size=result.shape[0], batch_ids=ids
        )
    return result


def _ignored_label(sets: list[Prepared]) -> int | None:
    """The `ignore_label` that the parts were made with."""
    found = {each.attrs["ignore_label"] for each in sets if "ignore_label" in each.attrs}
    if len(found) > 1:
        raise DataError(
            f"The parts ignore different labels, {sorted(map(int, found))}.",
            "Make them with one ignore_label, or give labels=False.",
        )
    return next(iter(found), None)


def _common_tile(sets: list[Prepared]) -> dict[str, Any]:
    """The attributes on which all the parts that are tiles agree."""
    first, *others = [each.attrs for each in sets if each.core is not None] or [{}]
    common = {
        name: first[name]
        for name in TILE_ATTRS
        if name in first and all(np.array_equal(first[name], each.get(name, ())) for each in others)
    }
    if others and not np.any(common.get("halo", 0)):  # The cores of several tiles make a scene again.
        common.pop("halo", None)
    return common


def _check_part(
    number: int, coords: Array, features: Array, first_coords: Array, first_features: Array
) -> None:
    check_dtype(coords, f"The coordinates of part {number}", "iu")
    if coords.ndim != 2 or coords.shape[1] != first_coords.shape[1]:
        raise DataError(
            f"The coordinates of part {number} have the shape {list(coords.shape)}.",
            "Give every part as rows with the same columns.",
        )
    if features is None and first_features is None:
        return
    if (
        features is None
        or first_features is None
        or features.shape != (len(coords), *first_features.shape[1:])
    ):
        found = ("none" if each is None else list(each.shape) for each in (features, first_features))
        raise DataError(
            "Part {} has {:,} rows and the features {}, and part 0 has the features {}.".format(
                number, len(coords), *found
            ),
            "Give every part a row of the same channels for each cell, or give none of them features.",
        )
    check_dtype(features, f"The features of part {number}")


def _common_extents(sets: list[Prepared]) -> Shape | None:
    grids = [
        each.shape if each.spatial_shape is None else (each.batch_size or 0, *each.spatial_shape)
        for each in sets
    ]
    return None if None in grids else tuple(map(max, zip(*grids, strict=True)))


def _end_to_end(arrays: Sequence[Array]) -> Array:
    """The arrays joined, in a type that holds them all."""
    kinds = {kind_of(array.dtype) for array in arrays}
    dtype = (
        float_dtype(*arrays)
        if "f" in kinds and "c" not in kinds
        else np.result_type(*(each.dtype for each in arrays))
    )
    if "f" not in kinds and dtype.kind == "f":
        raise DataError(
            "No integer type holds both uint64 and signed values.", "Convert the parts to one type."
        )
    joined, end = empty_beside(arrays[0], (sum(map(len, arrays)), *arrays[0].shape[1:]), dtype), 0
    for array in arrays:
        joined[end : (end := end + len(array))] = array
    return joined


def prune(coords: Any, keep: Array, features: Any = None) -> Pruned:
    """The rows where `keep` is true, in their order, with their features, their labels and a tile's `core`.

    Args:
        coords: Integer rows `[N, columns]`, or a result or a sparse tensor, whose grid the result keeps.
        keep: Bools `[N]`.
        features: `[N, ...]` of any type, in place of those of `coords`.

    The result's `rows` are the kept rows' numbers. So the gradient with respect to the features is
    `to_voxels(output_gradient, rows, N)`.
    """
    voxels = voxels_in(coords, features)
    with operands(voxels.coords, voxels.features, voxels.labels, keep) as (*arrays, keep):
        check_dtype(arrays[0], "Coordinates", "iu")
        if arrays[0].ndim != 2:
            raise DataError(
                f"Coordinates have the shape {list(arrays[0].shape)}.", "Give one row for each voxel."
            )
        count = len(arrays[0])
        if keep is None or keep.dtype != bool or keep.shape != (count,):
            found = "None" if keep is None else f"{keep.dtype} of the shape {list(keep.shape)}"
            raise DataError(f"keep is {found}, not {count:,} bools.", "Give one bool for each row.")
        arrays.append(None if voxels.core is None else beside(to_host(voxels.core), keep))
        given = {
            name: array
            for name, array in zip(("coords", "features", "labels", "core"), arrays, strict=True)
            if array is not None
        }
        for name, array in given.items():
            check_dtype(array, f"The {name}")
            if array.shape[:1] != (count,):
                raise DataError(
                    f"There are {count:,} voxels, but the {name} have the shape {list(array.shape)}.",
                    "Give one row for each voxel.",
                )
        rows, kept = backend_of(__name__, keep).kept_rows(keep, list(given.values()))
    same = {
        name: getattr(voxels, name)
        for name in ("shape", "spatial_shape", "batch_size", "batch_ids", "frame_values")
    }
    names = (
        *_PLACEMENT,
        *TILE_ATTRS,
        "fitted",
        "xyz",
        "ignore_label",
        *("feature_names",) * (features is None),
    )
    attrs = {name: voxels.attrs[name] for name in names if name in voxels.attrs}
    left = dict(zip(given, kept, strict=True))
    if "halo" in attrs and _lost_its_halo(voxels.core, left.get("core")):
        attrs["halo"] = (0,) * len(attrs["halo"])
    return Pruned(**left, rows=rows, **same, attrs=attrs)


def _lost_its_halo(core: Array | None, kept: Array | None) -> bool:
    return core is not None and bool(to_host(kept).all() and not to_host(core).all())
