"""Voxelize on the GPU."""

from functools import cache, lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from voxtool.backends.cuda import rows as cuda_rows, runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.groups import Groups
from voxtool.backends.cuda.numbers import c_type
from voxtool.backends.cuda.structs import read_struct
from voxtool.core.results import Array
from voxtool.ops.voxelize.lattice import Lattice
from voxtool.ops.voxelize.options import VoxelOptions

SOURCE = "ops/voxelize/kernels.cu"
_BOUNDS_THREADS = 512 * 256
_REALS = {"float32": "float", "float64": "double"}

PointsAt = tuple[int, int, np.dtype]
"""The address of C-contiguous points, their number of columns, and their type."""


def count_frames(batch: Array) -> int:
    """The largest frame number + 1, or 0 without points."""
    return cuda_rows.infer_extents(cuda_rows.narrow(batch[:, None]), batch[:, None])[0]


def finite_bounds(points: Array) -> np.ndarray | None:
    """The float64 `[2, 3]` minima and maxima of the finite points, or None if there are none."""
    bounds = runtime.filled((2, 3), np.int64)
    job = {
        "points": runtime.contiguous(points),
        "rows": len(points),
        "width": points.shape[1],
        "bounds": bounds,
    }
    runtime.for_each(
        SOURCE, f"finite_bounds<{c_type(points.dtype)}>", min(len(points), _BOUNDS_THREADS), **job
    )
    ordinals = bounds.get()
    if not ordinals.any():
        return None
    bits = np.where(ordinals < 0, ordinals & 2**63 - 1, ~ordinals)
    return bits.view(np.float64) * [[-1], [1]]


class VoxelCap(NamedTuple):
    """Keeps the first `max_voxels` of each frame's `voxels` to be seen, by grouping twice more."""

    voxels: Groups
    frame_cells: int
    max_voxels: int

    def enqueue_arrival_keys(self, on: int, arrivals: Groups) -> None:
        """Clear `arrivals`, and give it keys that order the voxels by frame and first point."""
        self._enqueue(on, "arrival_keys", arrivals, 0)

    def enqueue_early_keys(self, on: int, arrivals: Groups, early: Groups) -> None:
        """Clear `early`, and give it the keys of the points whose voxels arrived in time."""
        self._enqueue(on, "early_keys", early, arrivals.inverse.data.ptr)

    def _enqueue(self, on: int, name: str, target: Groups, arrivals: int) -> None:
        kernel, voxels = runtime.kernel(SOURCE, name), self.voxels
        job = kernel.pack(
            voxels=voxels.packed,
            inverse=voxels.row_groups.data.ptr,
            arrivals=arrivals,
            size=voxels.size,
            rows=voxels.rows,
            max_voxels=self.max_voxels,
            frame_cells=self.frame_cells,
            keys=target.row_keys(),
        )
        target.clear(on)
        kernel.for_each(target.rows, on, job)


@lru_cache(maxsize=64)
def _packed(lattice: Lattice) -> bytes:
    layout = read_struct(SOURCE, "Lattice")
    return layout.pack(**{name: getattr(lattice, name) for name in layout.fields})


@cache
def keys_spec(dtype: np.dtype, precision: str) -> KernelSpec:
    """The kernel that `enqueue_keys` needs."""
    return KernelSpec(SOURCE, f"point_keys<{c_type(dtype)}, {_REALS[precision]}>")


def enqueue_keys(
    on: int, groups: Groups, points: Array, batch: int, frames: int, frame_rows: int, lattice: Lattice
) -> None:
    """Give cleared `groups` the keys of C-contiguous points. `batch` is the address of their frames, or 0."""
    enqueue_keys_at(
        on, groups, (points.data.ptr, points.shape[1], points.dtype), batch, frames, frame_rows, lattice
    )


def enqueue_keys_at(
    on: int, groups: Groups, points: PointsAt, batch: int, frames: int, frame_rows: int, lattice: Lattice
) -> None:
    """The same for points in another library's memory."""
    address, width, dtype = points
    kernel = runtime.loaded(keys_spec(dtype, lattice.precision))
    job = kernel.pack(
        points=address,
        rows=groups.rows,
        width=width,
        bounded_rows=groups.bounded_rows,
        batch=batch,
        frames=frames,
        frame_rows=frame_rows,
        keys=groups.row_keys(),
        tallies=groups.tallies,
        lattice=_packed(lattice),
    )
    kernel.for_each(groups.rows, on, job)


def group_points(
    points: Array,
    batch: Array | None,
    frames: int,
    frame_rows: int,
    lattice: Lattice,
    options: VoxelOptions,
    ordered: bool,
) -> tuple[Groups, int, int, int]:
    """The points by voxel, and how many are not finite, out of range, and in a frame that does not exist."""
    points, frame_cells = runtime.contiguous(points), prod(lattice.shape)
    if batch is not None:
        batch = cuda_rows.narrow(batch[:, None])
    cap = options.max_voxels
    groups = Groups(len(points), frames * frame_cells, options.max_points, ordered or cap is not None)
    groups.clear(on := groups.stream.handle)
    enqueue_keys(on, groups, points, 0 if batch is None else batch.data.ptr, frames, frame_rows, lattice)
    not_finite, out_of_range, strays = groups.finish()
    if cap is not None and groups.size > cap:
        capping, arrivals = VoxelCap(groups, frame_cells, cap), Groups(groups.size, frames * len(points))
        capping.enqueue_arrival_keys(on, arrivals)
        arrivals.finish()
        groups = Groups(len(points), frames * frame_cells, options.max_points, ordered)
        capping.enqueue_early_keys(on, arrivals, groups)
        groups.finish()
    return groups, not_finite, out_of_range, strays


def cylindrical(points: Array) -> Array:
    """float64 `[N, 3]`: each point's radius, its angle from -pi to pi, and its z."""
    (rows, width), positions = points.shape, runtime.empty((len(points), 3), np.float64)
    job = {"points": runtime.contiguous(points), "positions": positions, "rows": rows, "width": width}
    runtime.for_each("ops/voxelize/cylinder.cu", f"cylindrical<{c_type(points.dtype)}>", rows, **job)
    return positions


def as_int32(batch: Array) -> Array:
    """A copy of the points' frame numbers. CuPy's `astype` would have to load a kernel of its own."""
    numbers, source = runtime.empty(batch.shape, np.int32), cuda_rows.strided_rows(batch[:, None])
    cuda_rows.enqueue_narrowing(runtime.stream(), source, batch.dtype, len(batch), numbers.data.ptr)
    return numbers


def frame_numbers(frames: int, frame_rows: int) -> Array:
    """Each point's frame, for frames of equal length."""
    numbers = runtime.empty((frames, frame_rows), np.int32)
    numbers[:] = runtime.upload(np.arange(frames, dtype=np.int32))[:, None]
    return numbers.reshape(frames * frame_rows)
