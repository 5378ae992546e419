"""One layer's tables in buffers of a fixed capacity, with their counts on the GPU.

Making a `FixedLayer` plans and allocates. Enqueueing it neither allocates nor waits, so a CUDA graph can
capture it. A level that overflows or has bad rows is left empty, as are those that follow it.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.occupancy import Buffers
from voxtool.core.geometry import Geometry, Shape
from voxtool.core.results import Array
from voxtool.ops.rulebook.cuda.plan import GridWalk
from voxtool.ops.rulebook.cuda.walk import FIXED_SOURCE, FIXED_THREADS, TILE, plan_walk
from voxtool.ops.rulebook.level import Level

_INT32 = np.dtype(np.int32)
_ROWS_FOR_ALL_BLOCKS = 1 << 19
"""Below this, a survey takes one block a multiprocessor: barriers are quicker, and others have room."""


class Buffer(NamedTuple):
    """An array and its address. The default is none."""

    address: int = 0
    array: Array = None


class _Index(NamedTuple):
    """Fields of `Layer`."""

    packed: bytes
    row_of: int = 0
    leaf_of: int = 0
    outcome: int = 0


class FixedLevel(Level):
    """A level whose `coords` are a `buffer` of `rows.capacity` rows, padded with -1.

    Their number is on the GPU, at `rows.count`. `index` has an `_Index` for each overlap.

    If the grid changes from call to call, `extents` are the largest, and a call's own are the int32 at the
    address `true_extents`. A layer's outputs stay within those, but its check of the input does not see them.
    """

    def __init__(
        self,
        buffers: Buffers,
        extents: Shape,
        capacity: int,
        path: tuple[Geometry, ...] = (),
        true_extents: int = 0,
    ) -> None:
        self.true_extents = true_extents
        self.buffer = Buffer(*buffers.array((capacity, len(extents)), _INT32, -1))
        self.rows = buffers.bounded(capacity)
        super().__init__(self.buffer.array, extents, self.buffer.array, index={}, path=path)


def layer_specs(geometry: Geometry, keep_index: bool, changing_grid: bool = False) -> list[KernelSpec]:
    """The survey, then the kernel that writes the tables."""
    defines = plan_walk(geometry, keep_index).defines
    if changing_grid and geometry.mode != "submanifold":  # A submanifold reaches only cells that are there.
        defines += "\n#define CHANGING_GRID"
    return [KernelSpec(FIXED_SOURCE, name, defines) for name in ("survey_fixed", "write_fixed")]


class FixedTables(ABC):
    """int32 `pair_fwd` `[K, target capacity]`, `pair_bwd` `[K, source capacity]` and their uint32 masks.

    Of these, it makes the `wanted`.
    """

    leaves_room = False
    """Whether the input's check may run beside its survey, which then takes at most half the GPU."""

    def __init__(
        self,
        buffers: Buffers,
        source: FixedLevel,
        target: FixedLevel,
        geometry: Geometry,
        wanted: Collection[str],
    ) -> None:
        self.source, self.target, self.volume = source, target, geometry.volume
        inputs, outputs, words = source.rows.capacity, target.rows.capacity, -(-geometry.volume // 32)

        def buffer(name: str, shape: Shape, dtype: str, padding: int) -> Buffer:
            return Buffer(*buffers.array(shape, dtype, padding)) if name in wanted else Buffer()

        self.pair_fwd = buffer("pair_fwd", (geometry.volume, outputs), "int32", -1)
        self.pair_bwd = buffer("pair_bwd", (geometry.volume, inputs), "int32", -1)
        self.mask = buffer("mask", (outputs, words), "uint32", 0)
        self.mask_bwd = buffer("mask_bwd", (inputs, words), "uint32", 0)

    @abstractmethod
    def enqueue_survey(self, on: int) -> bool:
        """Find the target's rows and count. A chain's surveys must run in the order of its `layers`.

        Returns whether the tables must wait for that stream.
        """

    @abstractmethod
    def enqueue_tables(self, on: int) -> None:
        """Write the tables, after this layer's survey. Later surveys may run meanwhile, on another stream."""


class FixedLayer(FixedTables):
    """The tables of a geometry that is not `searched`. With none, it only finds and indexes its outputs.

    `capacity` and `true_extents` are those of the output, unless the layer is a submanifold.
    """

    def __init__(
        self,
        buffers: Buffers,
        source: FixedLevel,
        geometry: Geometry,
        wanted: Collection[str] = (),
        capacity: int = 0,
        keep_index: bool = False,
        true_extents: int = 0,
    ) -> None:
        walked, tables = GridWalk(geometry, source.extents, keep_index), bool(wanted)
        target = (
            source
            if walked.subm
            else FixedLevel(buffers, walked.out_extents, capacity, (*source.path, geometry), true_extents)
        )
        super().__init__(buffers, source, target, geometry, wanted)
        inputs = source.rows.capacity
        survey, write = layer_specs(geometry, keep_index, bool(true_extents))
        self._survey: Any = None
        self.leaves_room = True
        if (index := target.index.get(walked.walk.overlap)) is None:
            self._survey = runtime.loaded(survey)
            index = target.index[walked.walk.overlap] = _new_index(buffers, walked, inputs)
            most, resident = self._survey.cooperative_blocks(TILE), self._survey.resident_blocks(TILE)
            self._survey_blocks = min(runtime.blocks_for(max(inputs, walked.leaf_ids // 128), TILE), most)
            if inputs < _ROWS_FOR_ALL_BLOCKS:
                self._survey_blocks = self._survey.one_per_multiprocessor(self._survey_blocks)
            self.leaves_room = 2 * self._survey_blocks <= resident
        self._writer = runtime.loaded(write) if tables else None
        kernel = self._writer or self._survey
        self._write_blocks = min(
            runtime.blocks_for(inputs, FIXED_THREADS), 2 * kernel.resident_blocks(FIXED_THREADS)
        )
        unused = ("rows", "tiles", "known", "count", "findings", "starts", "claims", "notes")
        layer = walked.pack(
            "Layer",
            grids=walked.grids,
            coords=source.buffer.address,
            state=buffers.grid_state if tables else buffers.scratch(runtime.GRID_STATE_BYTES, 0),
            outcome=index.outcome,
            leaf_of=index.leaf_of,
            staging=walked.unstaged,
            index=index.packed,
            row_of=index.row_of,
            **dict.fromkeys(unused, 0),
        )
        self._arguments = kernel.pack(
            layer=layer,
            input=source.rows.packed,
            output=target.rows.packed,
            out_indices=target.buffer.address,
            pair_fwd=self.pair_fwd.address,
            pair_bwd=self.pair_bwd.address,
            mask=self.mask.address,
            mask_bwd=self.mask_bwd.address,
            true_extents=target.true_extents,
        )

    def enqueue_survey(self, on: int) -> bool:
        if self._survey:
            self._survey.launch(self._survey_blocks, TILE, on, self._arguments, True)
        return self._survey is not None

    def enqueue_tables(self, on: int) -> None:
        if self._writer:
            self._writer.launch(self._write_blocks, FIXED_THREADS, on, self._arguments)


def _new_index(buffers: Buffers, walked: GridWalk, rows: int) -> _Index:
    parts = walked.index_parts(0, rows)
    base = buffers.scratch(parts.size)
    assert parts.sizes
    if not walked.subm:
        return _Index(parts.sizes.at(base + parts.nodes, base + parts.ids))
    packed, outcome = parts.sizes.at(base + parts.nodes, 0), buffers.scratch(16)
    return _Index(packed, base + parts.per_row, parts.leaf_of and base + parts.leaf_of, outcome)
