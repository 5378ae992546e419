"""Launches search.cu, which finds the pairs between two indexed levels. Nothing here waits."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.rank_index import IndexSizes
from voxtool.backends.cuda.streams import Stream
from voxtool.backends.cuda.structs import Pack, read_struct
from voxtool.core.geometry import Geometry, Shape
from voxtool.core.results import Array
from voxtool.ops.rulebook.cuda.plan import search_spec
from voxtool.ops.rulebook.cuda.walk import (
    SEARCH_SOURCE,
    SHARED_OVERLAP,
    leaf_strides,
    lookup_defines,
    search_defines,
)
from voxtool.ops.rulebook.cuda.workspace import UNSORTED
from voxtool.ops.rulebook.level import Level

_LOOKUP_SOURCE = "ops/rulebook/cuda/kernels/lookup.cuh"
_THREADS = 128
_NO_INDEX = IndexSizes(0, 0, 0).at(0, 0)
_INT32, _UINT32, _INT64 = np.dtype(np.int32), np.dtype(np.uint32), np.dtype(np.int64)


@lru_cache(maxsize=1024)
def cell_index_on(extents: Shape) -> Pack:
    """What packs the `CellIndex` of a level on this grid, given its `index` and its `row_of`."""
    struct = read_struct(_LOOKUP_SOURCE, "CellIndex", lookup_defines(len(extents) - 1))
    strides = leaf_strides(extents, SHARED_OVERLAP)[1:]
    return struct.given(extent=extents, leaf_stride=strides, flags=0, occupancy=0)


def cell_index(level: Level) -> bytes:
    """The `CellIndex` of a level, after `index_level`."""
    if not level.coords.shape[0]:
        return cell_index_on((0,) * len(level.extents))(index=_NO_INDEX, row_of=0)
    index = level.index
    return cell_index_on(level.extents)(index=index.packed, row_of=index.flags & UNSORTED and index.row_of)


class Side(NamedTuple):
    """As in search.cu."""

    others: bytes
    coords: int
    width: int
    table: int = 0
    mask: int = 0
    counter: int = 0
    frame_totals: int = 0
    frames: int = 0
    occupancy: int = 0


class Search:
    """One launch, which writes the forward table, the backward one, or both."""

    def __init__(self, geometry: Geometry, forward: Side, backward: Side) -> None:
        self._kernel = kernel = runtime.loaded(search_spec(geometry))
        pack = read_struct(SEARCH_SOURCE, "Side", search_defines(geometry)).pack
        first = runtime.blocks_for(forward.width, _THREADS)
        self._blocks = first + runtime.blocks_for(backward.width, _THREADS)
        self._arguments = kernel.pack(
            forward=pack(**forward._asdict()), backward=pack(**backward._asdict()), forward_blocks=first
        )

    def enqueue(self, on: int) -> None:
        """Launch it on a stream, after the surveys of both levels."""
        if self._blocks:
            self._kernel.launch(self._blocks, _THREADS, on, self._arguments)


def search_tables(
    stream: Stream, source: Level, target: Level, geometry: Geometry, wanted: set[str]
) -> dict[str, Array]:
    """The `wanted` arrays among `pair_fwd`, `pair_bwd`, `mask`, `counter` and `counts`, after `index_level`.

    `counts` is int64 `[2, batch_size]`: each frame's output voxels and pairs.
    """
    volume, inputs, outputs = geometry.volume, source.coords.shape[0], target.coords.shape[0]
    arrays: dict[str, Array] = {}

    def made(name: str, shape: Shape, dtype: np.dtype, zeroed_bytes: int = 0) -> int:
        if name not in wanted:
            return 0
        address, arrays[name] = stream.empty(shape, dtype)
        stream.fill(address, zeroed_bytes)
        return address

    goes_forward, counter = (
        "pair_fwd" in wanted or "counts" in wanted,
        made("counter", (volume,), _INT32, 4 * volume),
    )
    forward = Side(
        cell_index(source),
        stream.address(target.coords),
        outputs if goes_forward else 0,
        made("pair_fwd", (volume, outputs), _INT32),
        made("mask", (outputs, -(-volume // 32)), _UINT32),
        counter,
        made("counts", (2, target.batch_size), _INT64, 16 * target.batch_size),
        target.batch_size,
    )
    backward = Side(
        cell_index(target),
        stream.address(source.coords),
        inputs if "pair_bwd" in wanted else 0,
        made("pair_bwd", (volume, inputs), _INT32),
        counter=0 if goes_forward else counter,
    )
    Search(geometry, forward, backward).enqueue(stream.handle)
    return arrays
