"""One frame of a result that holds several. Only that frame's part of each array is read."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from voxtool.core.results import DROPS, PER_POINT, UNKNOWN, Array, Coalesced, Pruned, Result, Voxels
from voxtool.ops.rulebook import Network, Rulebook
from voxtool.ops.rulebook.layouts import layout_named
from voxtool.ops.sources import without_job
from voxtool.store import frame_lists

PER_VOXEL = ("features", "labels", "voxel_points", "counts", "core")


class FrameRows(NamedTuple):
    """The rows of one frame: those from `first` to `end`, or only the `chosen` ones among them."""

    first: int
    end: int
    chosen: np.ndarray | None = None

    def of(self, array: Array) -> np.ndarray:
        """A copy of these rows."""
        return np.array(array[self.first : self.end]) if self.chosen is None else array[self.chosen]

    def renumbered(self, rows: np.ndarray) -> np.ndarray:
        """The batch's numbers of some of these rows, as the frame's. -1 stays."""
        return np.where(rows < 0, -1, self.numbers_of(rows)).astype(np.int32, copy=False)

    def numbers_of(self, rows: np.ndarray) -> np.ndarray:
        """`renumbered`, where there is no -1."""
        return rows - self.first if self.chosen is None else self.chosen.searchsorted(rows)


Locate = Callable[[Result, str], FrameRows | None]
"""The frame's rows in one of `frame_index.PARTS` of a result or its layer, if the result records them."""


def cut_frame(result: Any, number: int, locate: Locate) -> Result:
    """Frame `number`, as if it had been computed alone on the batch's grid."""
    if result.coords is None:  # A model's dense result, or its several.
        outputs = {name: cut_frame(each, number, locate) for name, each in (result.outputs or {}).items()}
        dense = None if outputs else FrameRows(number, number + 1).of(result.dense)
        return replace(result, dense=dense, outputs=outputs or None, **_of_frame(result, number))
    rows, arrays = locate(result, "coords"), vars(result)
    assert rows
    changes: dict[str, Any] = {
        name: rows.of(arrays[name]) for name in PER_VOXEL if arrays.get(name) is not None
    }
    changes |= {"coords": _in_first_frame(rows.of(result.coords)), **_of_frame(result, number)}
    points: FrameRows | None = rows
    if per_point := [name for name in PER_POINT if arrays.get(name) is not None]:
        points = locate(result, "points")
        changes |= {name: points and rows.renumbered(points.of(arrays[name])) for name in per_point}
        changes |= _drops(result, changes)
    if arrays.get("source_rows") is not None:
        changes["source_rows"] = points and points.of(result.source_rows)
    if "point_batch" in arrays:
        changes["point_batch"] = None
    if isinstance(result, Pruned):
        changes["rows"] = None
    elif isinstance(result, Rulebook):
        changes |= _pairs(result, rows, locate, len(changes["coords"]))
    elif isinstance(result, Network):
        books = {id(book): book for book in result.layers.values()}
        cuts = {key: cut_frame(book, number, locate) for key, book in books.items()}
        changes["layers"] = {name: cuts[id(book)] for name, book in result.layers.items()}
    return replace(result, **changes)


def _of_frame(result: Result, number: int) -> dict[str, Any]:
    """The fields that describe a frame as a whole."""
    changes: dict[str, Any] = {"batch_size": 1, "attrs": without_job(result.attrs)}
    if result.batch_ids is not None:
        changes["batch_ids"] = np.array(result.batch_ids[number : number + 1])
    if result.frame_values:
        values = {name: _frame_value(each, number) for name, each in result.frame_values.items()}
        changes["frame_values"] = {name: each for name, each in values.items() if each is not None} or None
    return changes


def _frame_value(stored: Any, number: int) -> np.ndarray | None:
    """`[1, ...]`, from an array with a row for each frame, or from the two arrays that store a list."""
    if not isinstance(stored, dict):
        return np.array(stored[number : number + 1])
    value = frame_lists.item(stored[frame_lists.VALUES], stored[frame_lists.SHAPES][number : number + 1][0])
    return None if value is None else value[None]


def _in_first_frame(coords: np.ndarray) -> np.ndarray:
    coords[:, 0] = 0
    return coords


def _pairs(book: Rulebook, inputs: FrameRows, locate: Locate, count: int) -> dict[str, Any]:
    layout, outputs = layout_named(book.layout), locate(book, "out_indices")
    assert outputs
    side = book.mode == "inverse"
    leading, pairs = (inputs, outputs)[side], []
    for number in range(len(book.counter)):
        found = layout.pairs_between(book, number, leading.first, leading.end)
        if leading.chosen is not None:
            found = np.compress(np.isin(found[int(side)], leading.chosen), found, axis=1)
        pairs.append((inputs.numbers_of(found[0]), outputs.numbers_of(found[1])))
    if layout.by_column:
        span = np.array(book.out_indices[:, outputs.first : outputs.end]).T
        out_coords = span if outputs.chosen is None else span[outputs.chosen - outputs.first]
    else:
        out_coords = outputs.of(book.out_indices)
    arrays = layout.arrange(pairs, count, _in_first_frame(out_coords), book.out_indices.dtype == np.int64)
    return {**arrays, "num_pairs": sum(len(rows) for rows, _ in pairs)}


def _drops(result: Any, frame: dict[str, Any]) -> dict[str, Any]:
    """The frame's counts of dropped points. A cause's count is known where no other could have applied."""
    totals = vars(result) if isinstance(result, Voxels) else result.attrs
    if DROPS[0] not in totals:
        return {}
    counts = dict.fromkeys(DROPS, UNKNOWN)
    if (inverse := frame["inverse" if isinstance(result, Coalesced) else "input_inverse"]) is not None:
        lost = int(np.count_nonzero(frame.get("point_voxels", inverse) < 0))
        late = int(np.count_nonzero(inverse < 0)) - lost
        may_be_capped = "point_voxels" not in frame or len(frame["coords"]) == result.attrs.get("max_voxels")
        causes = [name for name in DROPS if lost and totals[name] and (name != "over_cap" or may_be_capped)]
        counts = dict.fromkeys(DROPS, 0) | dict.fromkeys(causes, lost if len(causes) == 1 else UNKNOWN)
        counts["over_cap"] += late * (counts["over_cap"] != UNKNOWN)
    return counts if isinstance(result, Voxels) else {"attrs": frame["attrs"] | counts}
