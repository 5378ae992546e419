"""`voxtool.collate`: one batch from the results of several frames."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from voxtool.backends.arrays import beside, on_gpu, operands, to_host
from voxtool.core.errors import DataError
from voxtool.core.geometry import PER_AXIS
from voxtool.core.limits import check_grid, check_rows, format_shape
from voxtool.core.results import DROPS, UNKNOWN, VOXEL_ATTRS, Result, Voxels
from voxtool.datasets.cutting import PER_POINT, PER_VOXEL
from voxtool.ops.rulebook import Network, Rulebook
from voxtool.ops.rulebook.layouts import layout_named
from voxtool.ops.sources import without_job

Frame = TypeVar("Frame", bound=Result)

_SAME_GRID = "Make every frame with the same voxel size, range and shape."


def collate(frames: Iterable[Frame]) -> Frame:
    """Join `Voxels`, `Rulebook`s or `Network`s into the result that the whole batch would have given.

    The frames are numbered in their order, and per-point arrays follow one another. They must share a grid,
    except that voxels made without a range move to the grid that holds them all. The arrays are
    on the first frame's device. This suits a `DataLoader` as its `collate_fn`.
    """
    if isinstance(frames, Result) or not (given := list(frames)):
        raise DataError("collate needs a list of one or more frames.", "Give it results in a list.")
    for number, frame in enumerate(given):
        if not isinstance(frame, Result) or getattr(frame, "batch_size", None) is None:
            raise DataError(
                f"Frame {number} is a {type(frame).__name__}, and not a result with a batch column.",
                "Give Voxels, Rulebooks or Networks. `voxtool.voxelize` makes the first from points.",
            )
    _agree("the kind", [frame.kind for frame in given], "Join results of one kind.")
    first = vars(given[0])["coords"]
    joined = _joined(
        [frame.map_arrays(to_host) if on_gpu(vars(frame)["coords"]) else frame for frame in given]
    )
    if not on_gpu(first):
        return joined
    with operands(first):
        on_host = {name: getattr(joined, name) for name in ("batch_ids", "frame_values")}
        moved = replace(joined, **dict.fromkeys(on_host)).map_arrays(lambda array: beside(array, first))
        return replace(moved, **on_host)


def _agree(what: str, values: Sequence[Any], remedy: str) -> None:
    for number, value in enumerate(values):
        if value != values[0]:
            raise DataError(
                f"The frames differ in {what}: {values[0]} in frame 0, and {value} in frame {number}.", remedy
            )


def _facts(frame: Any) -> dict[str, Any]:
    """`attrs`, with the fields of `Voxels` that a rulebook keeps there, and the grid."""
    facts = {name: tuple(value) if isinstance(value, list) else value for name, value in frame.attrs.items()}
    names = ("spatial_shape", *VOXEL_ATTRS) if isinstance(frame, Voxels) else ("spatial_shape",)
    return facts | {name: getattr(frame, name) for name in names}


def _joined(frames: Sequence[Any]) -> Any:
    facts, coords = [_facts(frame) for frame in frames], [frame.coords.copy() for frame in frames]
    _share_grid(frames, coords, facts)
    batch_starts = [0, *accumulate(frame.batch_size for frame in frames)]
    row_starts = [0, *accumulate(map(len, coords))]
    check_rows(row_starts[-1], "voxels")
    check_grid((batch_starts[-1], *facts[0]["spatial_shape"]))

    changes: dict[str, Any] = {"coords": _numbered(coords, batch_starts), "batch_size": batch_starts[-1]}
    for name in (*PER_VOXEL, *PER_POINT):
        if parts := _arrays(name, [vars(frame).get(name) for frame in frames]):
            if name in PER_POINT:
                parts = [
                    np.where(part < 0, part, part + start)
                    for part, start in zip(parts, row_starts, strict=False)
                ]
            changes[name] = np.concatenate(parts)
    changes |= _per_frame(frames, facts, batch_starts)
    if isinstance(frames[0], Rulebook):
        changes |= _pairs(frames, changes, batch_starts, row_starts)
    elif isinstance(frames[0], Network):
        changes["layers"] = _layers(frames)

    common = _common(facts)
    changes |= {name: common.pop(name) for name in ("spatial_shape", *VOXEL_ATTRS) if name in vars(frames[0])}
    if isinstance(frames[0], Rulebook) and frames[0].mode == "submanifold":
        changes["out_shape"] = changes["spatial_shape"]
    return replace(frames[0], attrs=common, **changes)


def _common(facts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """What holds of every frame, and the totals of their dropped points."""
    common = without_job(facts[0])
    for name, value in list(common.items()):
        values = [each.get(name, ()) for each in facts]
        if name in DROPS and () not in values:
            common[name] = UNKNOWN if UNKNOWN in values else sum(values)
        elif not all(np.array_equal(each, value) for each in values):
            del common[name]
    return common


def _share_grid(frames: Sequence[Any], coords: Sequence[np.ndarray], facts: Sequence[dict[str, Any]]) -> None:
    """Refuse frames on different grids, after moving those that may be moved."""
    remedy = _SAME_GRID
    if isinstance(frames[0], Rulebook | Network):
        remedy += " Or collate the voxels, and build on the batch."
    for name in ("voxel_size", "axes", "cylindrical", "shift"):
        _agree(f"their grid's {name}", [each.get(name) for each in facts], remedy)
    if _may_move(frames, facts):
        _move_to_one_grid(coords, facts)
    _agree("their grid's origin", [each.get("origin") for each in facts], remedy)
    _agree("their grid", [format_shape(each["spatial_shape"]) for each in facts], remedy)


def _may_move(frames: Sequence[Any], facts: Sequence[dict[str, Any]]) -> bool:
    """Whether the grids only fit the points, and no stride has made anything depend on where they begin."""
    movable = isinstance(frames[0], Voxels) or getattr(frames[0], "mode", "") == "submanifold"
    return movable and all("fitted" in each and "origin" in each and "shift" not in each for each in facts)


def _move_to_one_grid(coords: Sequence[np.ndarray], facts: Sequence[dict[str, Any]]) -> None:
    """Such origins are whole numbers of voxels, so the cells are the same and only their numbers change."""
    occupied = [each for each, rows in zip(facts, coords, strict=True) if len(rows)] or facts[:1]
    origin = tuple(np.min([each["origin"] for each in occupied], axis=0).tolist())
    is_given = any(each["fitted"] == "origin" for each in facts)
    shape = facts[0]["spatial_shape"] if is_given else (0, 0, 0)
    for each, rows in zip(facts, coords, strict=True):
        if len(rows):
            move = np.rint(np.subtract(each["origin"], origin) / each["voxel_size"])
            move = [int(cells) for cells in (move[::-1] if each["axes"] == "zyx" else move)]
            ends = rows[:, 1:].max(axis=0) + 1 if is_given else each["spatial_shape"]
            needed = tuple(
                max(size, cells + int(end)) for size, cells, end in zip(shape, move, ends, strict=True)
            )
            if is_given and needed != shape:
                cause = (
                    f"The frames together need a grid of {format_shape(needed)}, not {format_shape(shape)}."
                )
                raise DataError(cause, "Give a larger shape, or a range.")
            check_grid(shape := needed)
            rows[:, 1:] += np.array(move, np.int32)
    for each in facts:
        each.update(origin=origin, spatial_shape=each["spatial_shape"] if is_given else shape)


def _numbered(coords: Sequence[np.ndarray], batch_starts: Sequence[int]) -> np.ndarray:
    joined = np.concatenate(coords)
    joined[:, 0] += np.repeat(batch_starts[:-1], list(map(len, coords))).astype(joined.dtype)
    return joined


def _arrays(name: str, parts: Sequence[Any]) -> list[np.ndarray]:
    """The frames' arrays, if they can be joined; none if no frame has one."""
    forms = ["none" if part is None else f"rows of shape {part.shape[1:]}" for part in parts]
    _agree(f"their {name}", forms, "Make every frame with the same options, from the same columns.")
    return [] if parts[0] is None else list(parts)


def _per_frame(
    frames: Sequence[Any], facts: Sequence[dict[str, Any]], batch_starts: Sequence[int]
) -> dict[str, Any]:
    ids = [frame.batch_ids for frame in frames]
    alike = all(each is not None for each in ids) and len({each.dtype.kind for each in ids}) == 1
    changes: dict[str, Any] = {"batch_ids": np.concatenate(ids) if alike else None}
    values = [frame.frame_values or {} for frame in frames]
    if names := dict.fromkeys(name for each in values for name in each):
        parts = {name: _arrays(name, [each.get(name) for each in values]) for name in names}
        changes["frame_values"] = {name: np.concatenate(each) for name, each in parts.items()}
    inverses = [vars(frame).get("input_inverse", vars(frame).get("inverse")) for frame in frames]
    if "voxel_size" in facts[0] and hasattr(frames[0], "point_batch") and inverses[0] is not None:
        own = [
            np.zeros(len(inverse), np.int32) if frame.batch_size <= 1 else frame.point_batch
            for frame, inverse in zip(frames, inverses, strict=True)
        ]
        is_known = batch_starts[-1] > 1 and all(each is not None for each in own)
        changes["point_batch"] = (
            np.concatenate([each + start for each, start in zip(own, batch_starts, strict=False)])
            if is_known
            else None
        )
    return changes


def _pairs(
    books: Sequence[Rulebook], joined: dict[str, Any], batch_starts: Sequence[int], row_starts: Sequence[int]
) -> dict[str, Any]:
    for name in ("layout", "mode", *PER_AXIS):
        _agree(
            f"their {name}",
            [getattr(book, name) for book in books],
            "Build every frame with the same options.",
        )
    layout, out_starts = layout_named(books[0].layout), [0, *accumulate(book.num_outputs for book in books)]
    check_rows(out_starts[-1], "output voxels")
    if books[0].mode == "submanifold":
        out_coords = joined["coords"]
    else:
        _agree("their output grid", [format_shape(book.out_shape) for book in books], _SAME_GRID)
        out_coords = _numbered([book.out_coords for book in books], batch_starts)
    pairs: list[Any] = []
    for number in range(len(books[0].counter)):
        lists = [
            layout.pairs_between(book, number, 0, max(book.num_inputs, book.num_outputs)) for book in books
        ]
        sides = enumerate((row_starts, out_starts))
        pairs.append(
            [
                np.concatenate([each[side] + start for each, start in zip(lists, starts, strict=False)])
                for side, starts in sides
            ]
        )
    wide = any(book.out_indices.dtype == np.int64 for book in books)
    return {
        **layout.arrange(pairs, row_starts[-1], out_coords, wide),
        "num_pairs": sum(book.num_pairs for book in books),
    }


def _layers(networks: Sequence[Network]) -> dict[str, Rulebook]:
    _agree(
        "their layers", [list(network.layers) for network in networks], "Build every frame with one network."
    )
    done: dict[tuple[int, ...], Rulebook] = {}
    layers = {}
    for name in networks[0].layers:
        books = [network.layers[name] for network in networks]
        if (key := tuple(map(id, books))) not in done:
            try:
                done[key] = _joined(books)
            except DataError as error:
                raise error.at(f"layer {name!r}") from None
        layers[name] = done[key]
    return layers
