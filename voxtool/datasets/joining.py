"""`voxtool.collate`: one batch from the results of several frames."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from voxtool.backends.arrays import beside, empty_beside, on_gpu, operands, to_host
from voxtool.backends.dispatch import primitives
from voxtool.core.errors import DataError
from voxtool.core.geometry import PER_AXIS, SWITCHES
from voxtool.core.limits import check_grid, check_rows, format_shape
from voxtool.core.results import (
    DROPS,
    PER_POINT,
    UNKNOWN,
    VOXEL_ATTRS,
    Array,
    FromPoints,
    Pruned,
    Result,
    stored_inverse,
)
from voxtool.datasets.cutting import PER_VOXEL
from voxtool.datasets.grids import SAME_GRID, agree, facts_of, share_grid
from voxtool.ops.rulebook import Network, Rulebook
from voxtool.ops.rulebook.layouts import layout_named
from voxtool.ops.rulebook.padded import unpadded
from voxtool.ops.sources import without_job
from voxtool.ops.voxelize.per_frame import check_column_order, joined_per_frame

Frame = TypeVar("Frame", bound=Result)
_Known = dict[tuple[int, ...], tuple[Array, Sequence[Array]]]
"""The coordinates that have been joined, which layers share. By their parts' ids, and with those parts."""


def collate(frames: Iterable[Frame]) -> Frame:
    """Join `Voxels`, `Rulebook`s or `Network`s into the result that the whole batch would have given.

    The frames are numbered in their order, and per-point arrays follow one another. They must share a grid,
    except that voxels made without a range move to the grid that holds them all. The arrays are on the first
    frame's device. This suits a `DataLoader` as its `collate_fn`.
    """
    if isinstance(frames, Result) or not (given := list(frames)):
        raise DataError("collate needs a list of one or more frames.", "Give it results in a list.")
    for number, frame in enumerate(given):
        if not isinstance(frame, Result) or getattr(frame, "batch_size", None) is None:
            raise DataError(
                f"Frame {number} is a {type(frame).__name__}, and not a result with a batch column.",
                "Give Voxels, Rulebooks or Networks. `voxtool.voxelize` makes the first from points.",
            )
    given = [unpadded(frame) for frame in given]
    agree("the kind", [frame.kind for frame in given], "Join results of one kind.")
    with operands(first := _main_array(given[0])):
        return _joined([_beside(frame, first) for frame in given], {})


def _gpu_of(array: Array) -> int | None:
    return array.data.device_id if on_gpu(array) else None


def _beside(frame: Any, other: Array) -> Any:
    """A frame on the device of `other`. Its frames' names and values stay on the host."""
    if _gpu_of(_main_array(frame)) == _gpu_of(other):
        return frame
    on_host = {name: getattr(frame, name) for name in ("batch_ids", "frame_values")}
    moved = replace(frame, **dict.fromkeys(on_host)).map_arrays(lambda array: beside(to_host(array), other))
    return replace(moved, **on_host)


def _concatenated(parts: Sequence[Array]) -> Array:
    return primitives("joining", parts[0]).concatenate(parts)


def _main_array(frame: Any) -> Any:
    if frame.coords is not None:
        return frame.coords
    return _main_array(next(iter(frame.outputs.values()))) if frame.outputs else frame.dense


def _joined_outputs(frames: Sequence[Any], known: _Known) -> Any:
    """A model's dense results, or its several."""
    agree(
        "their outputs", [list(frame.outputs or ()) for frame in frames], "Make every frame with one model."
    )
    outputs = {
        name: _joined([each.outputs[name] for each in frames], known) for name in frames[0].outputs or ()
    }
    dense = None if outputs else _concatenated(_arrays("dense", [frame.dense for frame in frames]))
    whole = joined_per_frame(frames) | {"attrs": _common([dict(frame.attrs) for frame in frames])}
    return replace(frames[0], dense=dense, outputs=outputs or None, batch_size=None, **whole)


def _joined(frames: Sequence[Any], known: _Known) -> Any:
    if any(frame.coords is None for frame in frames):
        return _joined_outputs(frames, known)
    facts = [facts_of(frame) for frame in frames]
    coords = share_grid(frames, facts)
    check_column_order(frames)
    _check_reductions(frames, facts)
    batch_starts = [0, *accumulate(frame.batch_size for frame in frames)]
    row_starts = [0, *accumulate(map(len, coords))]
    check_rows(row_starts[-1], "voxels")
    check_grid((batch_starts[-1], *facts[0]["spatial_shape"]))

    changes: dict[str, Any] = {
        "coords": _numbered(coords, batch_starts, known),
        "batch_size": batch_starts[-1],
    }
    for name in (*PER_VOXEL, *PER_POINT, "source_rows"):
        if parts := _arrays(name, [vars(frame).get(name) for frame in frames]):
            changes[name] = _renumbered(parts, row_starts) if name in PER_POINT else _end_to_end(name, parts)
    changes |= joined_per_frame(frames)
    if isinstance(frames[0], FromPoints) and "voxel_size" in facts[0]:
        changes["point_batch"] = _point_batch(frames, batch_starts)
    if isinstance(frames[0], Pruned):
        changes["rows"] = None
    elif isinstance(frames[0], Rulebook):
        changes |= _pairs(frames, changes, batch_starts, known)
    elif isinstance(frames[0], Network):
        changes["layers"] = _layers(frames, known)

    common = _common(facts)
    changes |= {name: common.pop(name) for name in ("spatial_shape", *VOXEL_ATTRS) if name in vars(frames[0])}
    if isinstance(frames[0], Rulebook) and frames[0].mode == "submanifold":
        changes["out_shape"] = changes["spatial_shape"]
    return replace(frames[0], attrs=common, **changes)


def _check_reductions(frames: Sequence[Any], facts: Sequence[dict[str, Any]]) -> None:
    """Refuse features that were reduced in different ways, among the frames that have any and say how."""
    known = [
        each.get("reduce") if frame.features is not None and len(frame.features) else None
        for frame, each in zip(frames, facts, strict=True)
    ]
    first = next(filter(None, known), None)
    agree("their reduce", [each or first for each in known], "Make every frame with the same reduce.")
    agree("their xyz", [each.get("xyz", "absolute") for each in facts], "Make every frame with the same xyz.")


def _common(facts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """What holds of every frame, and the totals of their dropped points."""
    common = without_job(facts[0])
    for name, value in list(common.items()):
        values = [each.get(name, ()) for each in facts]
        if name in DROPS and () not in values:
            common[name] = UNKNOWN if UNKNOWN in values else sum(values)
        elif not all(each is value or np.array_equal(each, value) for each in values[1:]):
            del common[name]
    return common


def _renumbered(parts: Sequence[Array], starts: Sequence[int]) -> Array:
    """Each frame's row numbers as the batch's, end to end. -1 stays."""
    dtype, add_to_rows = (
        np.result_type(*(part.dtype for part in parts)),
        primitives("joining", parts[0]).add_to_rows,
    )
    joined, at = empty_beside(parts[0], (sum(map(len, parts)),), dtype), 0
    for part, start in zip(parts, starts, strict=False):
        add_to_rows(part, start, joined[at : (at := at + len(part))])
    return joined


def _numbered(coords: Sequence[Array], batch_starts: Sequence[int], known: _Known) -> Array:
    """The frames' coordinates end to end, with their numbers in the batch."""
    if (key := tuple(map(id, coords))) not in known:
        joined, at = _concatenated(coords), 0
        for part, start in zip(coords, batch_starts, strict=False):
            primitives("joining", joined).add_to_column(joined[at : (at := at + len(part))], 0, start)
        known[key] = joined, coords
    return known[key][0]


def _arrays(name: str, parts: Sequence[Any]) -> list[Array]:
    """The frames' arrays, if they can be joined; none if no frame has one."""
    forms = [
        "none"
        if part is None
        else f"rows of shape {part.shape[1:]}"
        if part.ndim > 1
        else "rows of one value"
        for part in parts
    ]
    agree(f"their {name}", forms, "Make every frame with the same options, from the same columns.")
    return [] if parts[0] is None else list(parts)


def _end_to_end(name: str, parts: Sequence[Array]) -> Array:
    """In a type that holds them all. An empty frame has no say in that."""
    joined = _concatenated([part for part in parts if len(part)] or parts)
    if name == "labels" and joined.dtype.kind == "f":  # No integer holds both uint64 and a signed type.
        agree("their labels' type", [part.dtype.name for part in parts], "Convert them to one type.")
    return joined


def _zeros(count: int, other: Array) -> Array:
    primitives("joining", other).fill(zeros := empty_beside(other, (count,), np.dtype(np.int32)), 0)
    return zeros


def _point_batch(frames: Sequence[Any], batch_starts: Sequence[int]) -> Array | None:
    """Each point's frame, if there are several frames and all of them record their points."""
    parts = [
        _zeros(len(inverse), inverse) if frame.batch_size <= 1 and inverse is not None else frame.point_batch
        for frame, inverse in zip(frames, map(stored_inverse, frames), strict=True)
    ]
    is_known = batch_starts[-1] > 1 and all(part is not None for part in parts)
    return _renumbered(parts, batch_starts) if is_known else None


def _pairs(
    books: Sequence[Rulebook], joined: dict[str, Any], batch_starts: Sequence[int], known: _Known
) -> dict[str, Any]:
    for name in ("layout", "mode", *PER_AXIS, *SWITCHES):
        agree(
            f"their {name}",
            [getattr(book, name) for book in books],
            "Build every frame with the same options.",
        )
    check_rows(sum(book.num_outputs for book in books), "output voxels")
    if books[0].mode == "submanifold":
        out_coords = joined["coords"]
    else:
        agree("their output grid", [format_shape(book.out_shape) for book in books], SAME_GRID)
        out_coords = _numbered([book.out_coords for book in books], batch_starts, known)
    arrays = layout_named(books[0].layout).join(books, out_coords)
    return {**arrays, "num_pairs": sum(book.num_pairs for book in books)}


def _layers(networks: Sequence[Network], known: _Known) -> dict[str, Rulebook]:
    agree(
        "their layers", [list(network.layers) for network in networks], "Build every frame with one network."
    )
    done: dict[tuple[int, ...], Rulebook] = {}
    layers = {}
    for name in networks[0].layers:
        books = [network.layers[name] for network in networks]
        if (key := tuple(map(id, books))) not in done:
            try:
                done[key] = _joined(books, known)
            except DataError as error:
                raise error.at(f"layer {name!r}") from None
        layers[name] = done[key]
    return layers
