"""Rulebooks on the GPU: a survey, one wait to learn the result's size, and a kernel that writes it.

`build` strings together four steps: a `Plan`, a `Workspace`, enqueueing its launches, and checking their
findings. On a single frame this code takes longer than the kernels. So it passes raw addresses, caches what
does not depend on the rows, and does what it can while the GPU is busy.

A `searched` geometry uses those steps only to index its inputs and to find its outputs. See search.py.
"""

from collections.abc import Collection
from contextlib import suppress

import numpy as np
from cupy.cuda import runtime as cudart

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.streams import Stream, current_stream
from voxtool.core.errors import DataError, LimitError, gpu_failure
from voxtool.core.geometry import Geometry
from voxtool.core.limits import MAX_ROWS, check_rows
from voxtool.core.results import Array
from voxtool.ops.rulebook.checks import check_inside, explain_fault
from voxtool.ops.rulebook.cuda.plan import Plan, plan_for
from voxtool.ops.rulebook.cuda.search import search_tables
from voxtool.ops.rulebook.cuda.tables import in_layout, wanted_for
from voxtool.ops.rulebook.cuda.walk import SHARED_OVERLAP, centre_only
from voxtool.ops.rulebook.cuda.workspace import (
    DUPLICATES,
    FAULTS,
    INDEXED,
    TOO_LARGE,
    UNSORTED,
    Findings,
    Workspace,
)
from voxtool.ops.rulebook.layouts import layout_named
from voxtool.ops.rulebook.level import Level, output_extents

Built = tuple[dict[str, Array], int, Level]
_NOTHING, _FIELDS = Findings(), len(Findings._fields)
_INT32 = np.dtype(np.int32)
_CHECKED_FIELDS = Findings._fields.index("pairs")
"""Those that a survey writes before it counts anything."""
_GUESS_BELOW_ROWS = 1 << 21
"""Guessing a size keeps the GPU busy while the host learns it, which beside more rows hardly counts."""
_TOO_MANY_CELLS = 1 << 62


class _RepeatedRows(Exception):
    """Ends a lean build, which leaves repeated rows to its caller."""


def _without_rows(level: Level, geometry: Geometry, layout: str) -> Built:
    shape, level.checked = output_extents(geometry, level.extents)[1:], True
    output = (
        level if geometry.mode == "submanifold" else level.leading_to(geometry, level.coords, shape, None)
    )
    if layout == "counts":
        return {"counts": runtime.filled((2, level.batch_size), np.int64)}, 0, output
    none = np.empty(level.coords.shape, np.int32)
    arrays = layout_named(layout).arrange([(none[:, 0], none[:, 0])] * geometry.volume, 0, none, level.wide)
    return {name: runtime.upload(array) for name, array in arrays.items()}, 0, output


def _check(
    mailbox: runtime.Mailbox, level: Level, stream: Stream, lean: Collection[str], fields: int = _FIELDS
) -> Findings:
    """Wait for the first `fields` of the findings, and raise the error for any fault."""
    found = tuple.__new__(Findings, mailbox.receive(fields, stream.handle))
    if found.flags & FAULTS:
        if lean and found.flags & FAULTS == DUPLICATES:
            raise _RepeatedRows
        if not found.flags & TOO_LARGE:
            explain_fault(stream.to_host(level.given), level.extents)
        if found.outputs == _TOO_MANY_CELLS:
            raise LimitError("The output's index would exceed 2**32 nodes.", "Split the input.")
        check_rows(found.outputs, "output voxels")
    return found


def _run(plan: Plan, level: Level, stream: Stream, lean: Collection[str]) -> Built:
    mailbox, found = runtime.mailbox(), _NOTHING
    if (
        lean and plan.subm and level.index and level.index.overlap == plan.walk.overlap
    ):  # Nothing is left to check.
        work = Workspace(plan, level, stream, 0, lean)
        work.enqueue_survey()
        work.enqueue_emit(found)
        return work.arrays(), 0, level
    work = Workspace(plan, level, stream, mailbox.address, lean)
    mailbox.expect()
    work.enqueue_survey()
    if plan.size_known:
        work.enqueue_emit(found)
    elif plan.pairs_per_row and work.rows < _GUESS_BELOW_ROWS:
        work.enqueue_guess(plan.pairs_per_row * work.rows)
        work.settle_guess(found := _check(mailbox, level, stream, lean))
    else:
        found = _check(mailbox, level, stream, lean)
        # Ascending rows are distinct, and a submanifold's survey has compared any others.
        level.checked = level.checked or plan.subm or not found.flags & UNSORTED
        work.enqueue_emit(found)
    if plan.guesses:
        latest, usual = found.pairs / work.rows, plan.pairs_per_row
        plan.pairs_per_row = (latest + 3 * usual) / 4 if abs(latest - usual) < usual / 4 else latest
    arrays, index = work.arrays(), work.index
    if plan.subm:
        if plan.size_known:
            found = _check(mailbox, level, stream, lean)
        if index is not level.index:
            plan.expects_order = not found.flags & UNSORTED
        output, level.index, index.flags = level, index, INDEXED | found.flags
    else:
        index.flags = INDEXED
        output = level.leading_to(
            plan.geometry, arrays["out_indices"], plan.out_shape, index if plan.keep_index else None
        )
        if not level.checked:  # The emit is still looking for duplicates.
            stream.wait()
            _check(mailbox, level, stream, lean)
    level.checked = True
    if plan.layout == "spconv":
        arrays["pair_num"] = arrays["counter"]
    elif plan.layout == "paddle":
        arrays["out_indices"] = arrays.pop("out_columns")
    return arrays, found.pairs, output


def index_level(level: Level, stream: Stream | None = None, lean: Collection[str] = ()) -> None:
    """Check a level's rows, and give it the index that lookups need. It waits, unless the level has that."""
    if not level.coords.shape[0] or (level.index and level.index.overlap == SHARED_OVERLAP):
        return
    stream = stream or current_stream()
    if 0 in level.extents:
        explain_fault(stream.to_host(level.given), level.extents)
    plan = plan_for(stream.gpu, centre_only(len(level.shape)), level.extents, "table", True, False, False)
    mailbox = runtime.mailbox()
    work = Workspace(plan, level, stream, mailbox.address, ("offsets",))
    mailbox.expect()
    try:
        work.enqueue_survey()
        work.index.flags = INDEXED | _check(mailbox, level, stream, lean, _CHECKED_FIELDS).flags
    except BaseException:
        stream.wait()  # Late findings must not reach the next call.
        raise
    level.index, level.checked = work.index, True


def _searched(
    level: Level, geometry: Geometry, layout: str, onto: Level | None, stream: Stream, lean: Collection[str]
) -> Built:
    index_level(level, stream, lean)
    output = onto or level
    if geometry.finds_outputs:
        output = _walked(level, geometry, "outputs", True, stream, ("offsets",))[2]
    index_level(output, stream, lean)
    wanted = wanted_for(layout, geometry).difference(lean)
    arrays = search_tables(stream, level, output, geometry, wanted) | {"out_indices": output.coords}
    if lean or layout == "counts":
        return arrays, 0, output
    return *in_layout(arrays, layout, level.wide), output


def build(
    level: Level,
    geometry: Geometry,
    layout: str,
    keep_index: bool,
    onto: Level | None = None,
    stream: Stream | None = None,
    lean: Collection[str] = (),
) -> Built:
    """A rulebook's arrays, its number of pairs, and the output level. The GPU may still be writing them."""
    if stream is None:
        if not (level.coords.size or onto):
            return _without_rows(level, geometry, layout)
        stream = current_stream(level.coords.data.device_id if level.coords.size else -1)
    if geometry.searched:
        return _searched(level, geometry, layout, onto, stream, lean)
    return _walked(level, geometry, layout, keep_index, stream, lean)


def _walked(
    level: Level,
    geometry: Geometry,
    layout: str,
    keep_index: bool,
    stream: Stream,
    lean: Collection[str],
    stage: bool = True,
) -> Built:
    if 0 in level.extents:
        explain_fault(stream.to_host(level.given), level.extents)
    try:
        plan = plan_for(stream.gpu, geometry, level.extents, layout, keep_index, level.wide, stage)
    except (DataError, LimitError):
        # As on the CPU, bad rows come before a bad output grid.
        check_inside(stream.to_host(level.given), level.extents)
        raise
    try:
        return _run(plan, level, stream, lean)
    except BaseException as error:
        stream.wait()  # Late findings must not reach the next call.
        if not (isinstance(error, MemoryError) and (plan.stage or plan.takes_notes or plan.guesses)):
            raise
    # Staging, notes and guessing only buy speed.
    return _walked(level, geometry, layout, keep_index, stream, lean, stage=False)


class Shortcut:
    """Repeats a `build` on other rows, without checking and looking up what does not depend on them.

    On one frame, that takes a tenth of the whole call. It gives None for rows that are not alike, or if the
    GPU fails or is full: `build` deals with those.
    """

    def __init__(self, level: Level, geometry: Geometry, layout: str, keep_index: bool) -> None:
        self._gpu, self._extents = level.coords.data.device_id, level.extents
        self._strides = 4 * len(level.extents), 4
        self._plan = plan_for(self._gpu, geometry, level.extents, layout, keep_index, level.wide, True)

    def on_rows(self, coords: Array) -> Built | None:
        """For a caller's CuPy array, if `Level.of` would take it as it is."""
        if (
            coords.strides != self._strides
            or coords.shape[1] != len(self._extents)
            or len(coords) > MAX_ROWS
            or coords.dtype != _INT32
            or coords.data.ptr % 16
            or cudart.getDevice() != self._gpu
        ):
            return None
        return self.on_level(Level(coords, self._extents, coords))

    def on_level(self, level: Level) -> Built | None:
        """For a level on the same grid."""
        if level.coords.data.device_id != self._gpu or not level.coords.size:
            return None
        stream = current_stream(self._gpu)
        try:
            return _run(self._plan, level, stream, ())
        except BaseException as error:
            with suppress(cudart.CUDARuntimeError):
                stream.wait()  # Late findings must not reach the next call.
            if isinstance(error, MemoryError) or gpu_failure(error):
                return None
            raise


def build_tables(
    level: Level, geometry: Geometry, stream: Stream, backward: bool = True, onto: Level | None = None
) -> tuple[dict[str, Array], Level] | None:
    """The least that a framework's layer needs, from `stream`'s allocator, and the output level.

    That is `pair_fwd`, `counter`, `out_indices` and, with `backward`, the `pair_bwd` of a layer that is not
    mirrored. The level must have rows, and if any repeat, the answer is None. A layer that finds no new
    outputs does not wait on levels that have been indexed by another, or that a layer led to.
    """
    lean = ("offsets", "mask") if backward else ("offsets", "mask", "pair_bwd")
    try:
        arrays, _, output = build(
            level, geometry.onto_cells() if onto else geometry, "table", True, onto, stream, lean
        )
    except _RepeatedRows:
        return None
    return arrays, output


def count(
    level: Level, geometry: Geometry, keep_index: bool, onto: Level | None = None
) -> tuple[Array, Level]:
    """Each frame's output voxels and pairs, and the output level."""
    arrays, _, output = build(level, geometry, "counts", keep_index, onto)
    return arrays["counts"], output
