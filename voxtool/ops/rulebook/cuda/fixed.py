"""Tables in buffers of a fixed capacity, with their counts on the GPU.

Making a `FixedChain` plans, compiles and allocates. Enqueueing it neither allocates nor waits, so a CUDA
graph can capture it. A level that overflows or has bad rows is left empty, as are those that follow it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.occupancy import OPEN, UNBOUNDED, Bounded, Buffers, Count, open_call
from voxtool.backends.cuda.rows import enqueue_narrowing, narrowing_spec
from voxtool.core.geometry import Geometry, Shape
from voxtool.core.results import Array
from voxtool.ops.rulebook.cuda.plan import GridWalk
from voxtool.ops.rulebook.cuda.walk import FIXED_SOURCE, FIXED_THREADS, TILE, plan_walk

_INT32 = np.dtype(np.int32)
_ROWS_FOR_ALL_BLOCKS = 1 << 19
"""Below this, a survey takes one block a multiprocessor: barriers are quicker, and others have room."""


class Buffer(NamedTuple):
    """An array and its address. The default is none."""

    address: int = 0
    array: Array = None


class FixedStep(NamedTuple):
    """One layer of a chain."""

    source: int
    """Its input: 0 for the chain's, or n + 1 for the output of step n."""
    geometry: Geometry
    capacity: int = 0
    """The most outputs, unless it is a submanifold."""
    backward: bool = False
    """Whether to make `pair_bwd`, which is also the forward table of the layer's inverse."""
    mask: bool = False
    mask_bwd: bool = False
    """Whether to make the masks of the two tables."""


class _Index(NamedTuple):
    """Fields of `Layer`."""

    packed: bytes
    row_of: int = 0
    leaf_of: int = 0
    verdict: int = 0


@dataclass(eq=False)
class FixedLevel:
    """int32 `coords` `[rows.capacity, 1 + D]`, padded with -1. Their number is at `rows.count`."""

    extents: Shape
    rows: Bounded
    coords: Buffer
    indexes: dict[int, _Index] = field(default_factory=dict)
    """By halo."""


def _level(buffers: Buffers, extents: Shape, capacity: int) -> FixedLevel:
    coords = Buffer(*buffers.array((capacity, len(extents)), _INT32, -1))
    return FixedLevel(extents, buffers.bounded(capacity), coords)


def _specs(geometry: Geometry, keep_index: bool) -> list[KernelSpec]:
    defines = plan_walk(geometry, keep_index).defines
    return [KernelSpec(FIXED_SOURCE, name, defines) for name in ("survey_fixed", "write_fixed")]


class FixedLayer:
    """int32 `pair_fwd` `[K, target capacity]`, `pair_bwd` `[K, source capacity]` and uint32 masks."""

    def __init__(
        self, buffers: Buffers, source: FixedLevel, step: FixedStep, keep_index: bool, tables: bool = True
    ) -> None:
        geometry, subm = step.geometry, step.geometry.mode == "submanifold"
        walked = GridWalk(geometry, source.extents, keep_index)
        self.source, self.volume = source, geometry.volume
        self.target = target = source if subm else _level(buffers, walked.out_extents, step.capacity)
        inputs, outputs, words = source.rows.capacity, target.rows.capacity, -(-geometry.volume // 32)

        def buffer(wanted: bool, shape: Shape, dtype: str, padding: int) -> Buffer:
            return Buffer(*buffers.array(shape, dtype, padding)) if wanted else Buffer()

        self.pair_fwd = buffer(tables, (geometry.volume, outputs), "int32", -1)
        self.pair_bwd = buffer(step.backward, (geometry.volume, inputs), "int32", -1)
        self.mask = buffer(step.mask, (outputs, words), "uint32", 0)
        self.mask_bwd = buffer(step.mask_bwd, (inputs, words), "uint32", 0)

        survey, write = _specs(geometry, keep_index)
        self._survey: Any = None
        self.leaves_room = True
        """Whether its survey takes at most half the GPU."""
        if (index := target.indexes.get(walked.walk.halo)) is None:
            self._survey = runtime.loaded(survey)
            index = target.indexes[walked.walk.halo] = _new_index(buffers, walked, inputs)
            most = resident = self._survey.resident_blocks(TILE)
            if inputs < _ROWS_FOR_ALL_BLOCKS:
                most = min(most, runtime.multiprocessors(buffers.stream.gpu))
            self._survey_blocks = min(runtime.blocks_for(max(inputs, walked.leaf_ids // 128), TILE), most)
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
            coords=source.coords.address,
            state=buffers.grid_state if tables else buffers.scratch(runtime.GRID_STATE_BYTES, 0),
            verdict=index.verdict,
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
            out_indices=target.coords.address,
            pair_fwd=self.pair_fwd.address,
            pair_bwd=self.pair_bwd.address,
            mask=self.mask.address,
            mask_bwd=self.mask_bwd.address,
        )

    def enqueue_survey(self, on: int) -> bool:
        """Find the target's rows and count. A chain's surveys must run in the order of its `layers`.

        Returns whether there was anything to launch.
        """
        if self._survey:
            self._survey.launch(self._survey_blocks, TILE, on, self._arguments, True)
        return self._survey is not None

    def enqueue_tables(self, on: int) -> None:
        """Write the tables, after this layer's survey. Later surveys may run meanwhile, on another stream."""
        if self._writer:
            self._writer.launch(self._write_blocks, FIXED_THREADS, on, self._arguments)


def _new_index(buffers: Buffers, walked: GridWalk, rows: int) -> _Index:
    parts = walked.index_parts(0, rows)
    base = buffers.scratch(parts.size)
    assert parts.sizes
    if not walked.subm:
        return _Index(parts.sizes.at(base + parts.nodes, base + parts.ids))
    packed, verdict = parts.sizes.at(base + parts.nodes, 0), buffers.scratch(16)
    return _Index(packed, base + parts.per_row, parts.leaf_of and base + parts.leaf_of, verdict)


class FixedChain:
    """Layers on up to `capacity` rows of the grid `extents`, batch size first. Its GPU must be current.

    `buffers` needs a slot for the input, and one for each step that is not a submanifold. `also` are
    kernels to compile beside the chain's own.
    """

    def __init__(
        self,
        buffers: Buffers,
        extents: Shape,
        capacity: int,
        steps: Sequence[FixedStep],
        also: Sequence[KernelSpec] = (),
    ) -> None:
        levels = list(range(1 + len(steps)))
        for number, step in enumerate(steps, 1):
            levels[number] = levels[step.source] if step.geometry.mode == "submanifold" else number
        searched = {levels[step.source] for step in steps if step.geometry.mode == "submanifold"}
        keeps = [number in searched for number in range(1, len(levels))]
        # Only a submanifold's survey checks the rows, so the input meets one first.
        first = next(
            (step for step in steps if not levels[step.source] and step.geometry.mode == "submanifold"), None
        )
        check = first.geometry if first else Geometry.create(len(extents) - 1, 1, subm=True)
        wanted = _specs(check, False)[:1]
        for step, keep in zip(steps, keeps, strict=True):
            indexed = step.geometry.mode == "submanifold" and levels[step.source]
            wanted += _specs(step.geometry, keep)[bool(indexed) :]
        runtime.kernels([*wanted, *also, OPEN, narrowing_spec(_INT32)])

        self.input = _level(buffers, extents, capacity)
        self._check = FixedLayer(buffers, self.input, FixedStep(0, check), False, tables=False)
        self.layers: list[FixedLayer] = []
        for step, keep in zip(steps, keeps, strict=True):
            source = self.layers[step.source - 1].target if step.source else self.input
            self.layers.append(FixedLayer(buffers, source, step, keep))
        self.checks_aside = all(layer.leaves_room for layer in (self._check, *self.layers))
        """Whether, for rows that are known to be good, `enqueue_check` may run beside the surveys."""

    def enqueue_input(
        self,
        on: int,
        rows: bytes,
        length: int,
        count: Count,
        dtype: np.dtype = _INT32,
        limit: Bounded | None = None,
    ) -> None:
        """Begin a call: copy and check the `StridedRows` `rows`: all `length`, or the first `count`.

        They may have to fit a `limit` of their own too.
        """
        open_call(
            on, limit or self.input.rows, length, count, voxels=self.input.rows.packed if limit else UNBOUNDED
        )
        size = self.input.rows.capacity * len(self.input.extents)
        enqueue_narrowing(on, rows, dtype, size, self.input.coords.address, self.input.rows.packed)
        self.enqueue_check(on)

    def enqueue_check(self, on: int) -> None:
        """Check and index the input, once it is in place."""
        self._check.enqueue_survey(on)

    def enqueue(self, on: int) -> None:
        """Every layer, in turn."""
        for layer in self.layers:
            layer.enqueue_survey(on)
            layer.enqueue_tables(on)
