"""Voxelizing into buffers of a fixed capacity, with the counts left on the GPU."""

from math import prod

import numpy as np

from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.groups import CELLS, GROUP, Groups, reduction_spec
from voxtool.backends.cuda.occupancy import Bounded, Buffers, Count, open_call
from voxtool.backends.cuda.rows import enqueue_narrowing, strided_rows
from voxtool.core.results import Array
from voxtool.ops.voxelize.cuda import SOURCE, VoxelCap, enqueue_keys, keys_spec
from voxtool.ops.voxelize.lattice import ranged_lattice
from voxtool.ops.voxelize.options import VoxelOptions

_FLOAT32 = np.dtype(np.float32)
_FEATURE_BYTES = 64
"""For each voxel. Wider points get memory of their own when they are first seen."""


def voxelizer_specs(options: VoxelOptions) -> list[KernelSpec]:
    """The kernels for float32 points."""
    capping = [KernelSpec(SOURCE, name) for name in ("arrival_keys", "early_keys") if options.max_voxels]
    return [
        GROUP,
        reduction_spec(_FLOAT32),
        CELLS,
        keys_spec(_FLOAT32, options.precision_for(_FLOAT32)),
        *capping,
    ]


class FixedVoxelizer:
    """From `points` to `voxels`, whose rows go to the address `coords`. The options must have a range."""

    SLOTS = 2
    """How many of the buffers' slots it may take."""

    def __init__(
        self,
        buffers: Buffers,
        options: VoxelOptions,
        frames: int,
        points: Bounded,
        voxels: Bounded,
        coords: int,
    ) -> None:
        self._buffers, self._options, self._points, self._coords = buffers, options, points, coords
        self._extents = frames, *options.in_axes(options.xyz_shape or ())
        rows, cells, self._capacity = points.capacity, prod(self._extents), voxels.capacity
        self._cap: VoxelCap | None = None
        self._first = self._last = Groups(rows, cells, options.max_points, True, (buffers, points, voxels))
        if options.max_voxels:
            uncapped, arrivals = buffers.bounded(rows), buffers.bounded(rows)
            self._first = Groups(rows, cells, options.max_points, True, (buffers, points, uncapped))
            self._arrivals = Groups(rows, frames * rows, None, False, (buffers, uncapped, arrivals))
            self._cap = VoxelCap(self._first, cells // frames, options.max_voxels)
        self.per_point = {
            "input_inverse": self._last.inverse,
            "point_voxels": self._last.row_groups if options.max_points else None,
        }
        self._batch = buffers.scratch(4 * rows)
        _, self._features = buffers.array((self._capacity * _FEATURE_BYTES,), np.uint8, 0)

    def features(self, dtype: np.dtype, width: int) -> Array:
        """The `[capacity, width]` array for the features of such points."""
        if width * dtype.itemsize > _FEATURE_BYTES:
            return self._buffers.array((self._capacity, width), dtype, 0)[1]
        return (
            self._features[: self._capacity * width * dtype.itemsize]
            .view(dtype)
            .reshape(self._capacity, width)
        )

    def enqueue_voxels(
        self, on: int, points: Array, batch: Array | None, frame_rows: int, length: int, count: Count
    ) -> None:
        """Begin a call on C-contiguous `[N, C]` points: the first `length`, or `count`."""
        first, rows = self._first, self._points.capacity
        open_call(on, self._points, length, count, first.zeroed)
        if batch is not None:
            enqueue_narrowing(
                on, strided_rows(batch[:, None]), batch.dtype, rows, self._batch, self._points.packed
            )
        lattice = ranged_lattice(self._options, self._options.precision_for(points.dtype))
        enqueue_keys(
            on, first, points, 0 if batch is None else self._batch, self._extents[0], frame_rows, lattice
        )
        first.enqueue(on)
        if self._cap:
            self._cap.enqueue_arrival_keys(on, self._arrivals)
            self._arrivals.enqueue(on)
            self._cap.enqueue_early_keys(on, self._arrivals, self._last)
            self._last.enqueue(on)
        self._last.enqueue_cells(on, self._extents, self._coords, 0)

    def enqueue_features(self, on: int, points: Array, features: Array) -> None:
        """After `enqueue_voxels`, on any stream."""
        self._last.enqueue_reduction(on, points, self._options.reduce, features, 0)
