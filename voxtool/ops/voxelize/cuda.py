"""Voxelize on the GPU."""

from functools import lru_cache
from math import prod

import numpy as np

from voxtool.backends.cuda import rows as cuda_rows, runtime
from voxtool.backends.cuda.groups import Groups
from voxtool.backends.cuda.numbers import c_type
from voxtool.backends.cuda.structs import read_struct
from voxtool.core.results import Array
from voxtool.ops.voxelize.lattice import Lattice
from voxtool.ops.voxelize.options import VoxelOptions

SOURCE = "ops/voxelize/kernels.cu"
_BOUNDS_THREADS = 512 * 256
_REALS = {"float32": "float", "float64": "double"}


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


def _first_voxels(
    voxels: Groups, frames: int, frame_cells: int, options: VoxelOptions, ordered: bool
) -> Groups:
    """The first `max_voxels` voxels seen in each frame."""
    rows = len(voxels.inverse)
    job = {"voxels": voxels.packed, "inverse": voxels.row_groups, "size": voxels.size, "rows": rows}
    job |= {"max_voxels": options.max_voxels, "frame_cells": frame_cells}
    arrivals = Groups(voxels.size, frames * rows)
    arrivals.clear()
    runtime.for_each(SOURCE, "arrival_keys", voxels.size, **job, arrivals=None, keys=arrivals.row_keys)
    arrivals.finish()
    early = Groups(rows, frames * frame_cells, options.max_points, ordered)
    early.clear()
    runtime.for_each(SOURCE, "early_keys", rows, **job, arrivals=arrivals.inverse, keys=early.row_keys)
    early.finish()
    return early


@lru_cache(maxsize=64)
def _packed(lattice: Lattice) -> bytes:
    layout = read_struct(SOURCE, "Lattice")
    return layout.pack(**{name: getattr(lattice, name) for name in layout.fields})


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
    groups.clear()
    runtime.for_each(
        SOURCE,
        f"point_keys<{c_type(points.dtype)}, {_REALS[lattice.precision]}>",
        len(points),
        points=points,
        rows=len(points),
        width=points.shape[1],
        batch=batch,
        frames=frames,
        frame_rows=frame_rows,
        keys=groups.row_keys,
        tallies=groups.tallies,
        lattice=_packed(lattice),
    )
    not_finite, out_of_range, strays = groups.finish()
    if cap is not None and groups.size > cap:
        groups = _first_voxels(groups, frames, frame_cells, options, ordered)
    return groups, not_finite, out_of_range, strays


def cylindrical(points: Array) -> Array:
    """float64 `[N, 3]`: each point's radius, its angle from -pi to pi, and its z."""
    (rows, width), positions = points.shape, runtime.empty((len(points), 3), np.float64)
    job = {"points": runtime.contiguous(points), "positions": positions, "rows": rows, "width": width}
    runtime.for_each("ops/voxelize/cylinder.cu", f"cylindrical<{c_type(points.dtype)}>", rows, **job)
    return positions


def frame_numbers(frames: int, frame_rows: int) -> Array:
    """Each point's frame, for frames of equal length."""
    numbers = runtime.empty((frames, frame_rows), np.int32)
    numbers[:] = runtime.upload(np.arange(frames, dtype=np.int32))[:, None]
    return numbers.reshape(frames * frame_rows)
