"""The CUDA engine's work on whole frames. `coords` are contiguous int32, and features contiguous `[N, C]`."""

from collections.abc import Sequence
from math import gcd, prod

import numpy as np
import torch
from torch import Tensor

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.groups import Features, Groups
from voxtool.backends.cuda.numbers import PIECES
from voxtool.backends.cuda.numbers.divisor import divisor
from voxtool.backends.cuda.rows import rows_at
from voxtool.backends.cuda.structs import read_struct
from voxtool.core.dtypes import DTYPE_NAMES
from voxtool.core.geometry import Shape
from voxtool.core.limits import check_rows
from voxtool.ops.coalesce.cuda import enqueue_keys
from voxtool.ops.frames import cuda as per_frame
from voxtool.ops.voxelize.first_seen.cuda import voxels_on
from voxtool.ops.voxelize.lattice import Lattice
from voxtool.torch.engines.cuda.stream import TorchStream
from voxtool.torch.engines.precision import PRECISIONS

SOURCE = "torch/engines/cuda/frames.cu"
_pack_rows = read_struct(SOURCE, "Rows").pack
_CHANNELS_PER_THREAD = 16
_INT32, _FLOAT32, _FLOAT64 = np.dtype(np.int32), np.dtype(np.float32), np.dtype(np.float64)


def _rows(stream: TorchStream, coords: Tensor, extents: Shape) -> bytes:
    count, columns = coords.shape
    return _pack_rows(coords=stream.address(coords), count=count, columns=columns, extents=extents)


def _visit(stream: TorchStream, coords: Tensor, extents: Shape, fault: int, first_rows: int) -> None:
    kernel = runtime.kernel(SOURCE, "visit_cells")
    job = kernel.pack(rows=_rows(stream, coords, extents), fault=fault, first_rows=first_rows)
    kernel.for_each(coords.shape[0], stream.handle, job)


def all_inside(stream: TorchStream, coords: Tensor, extents: Shape, first_rows: int = 0) -> bool:
    """Whether every row lies in the grid. It waits for the GPU."""
    mailbox = runtime.mailbox()
    mailbox.values[0] = 0
    try:
        _visit(stream, coords, extents, mailbox.address, first_rows)
    finally:
        stream.wait()
    return not mailbox.values[0]


def first_rows(stream: TorchStream, coords: Tensor, extents: Shape, check: bool) -> Tensor | None:
    """For every cell of the grid, its first row or -1. With `check`, None if a row is outside the grid."""
    address, rows = stream.empty((cells := prod(extents),), _INT32)
    stream.fill(address, 4 * cells, 0xFF)
    if check:
        return rows if all_inside(stream, coords, extents, address) else None
    _visit(stream, coords, extents, 0, address)
    return rows


def dense(
    stream: TorchStream, features: Tensor, first_rows: Tensor, extents: Shape, channels_first: bool
) -> Tensor:
    """See `sparse.frames.dense`. The features have values, and may be `[N, ...]`."""
    channels, address = features.shape[1:], stream.address(features)
    result = features.new_empty(
        (extents[0], *channels, *extents[1:]) if channels_first else (*extents, *channels)
    )
    width, piece = prod(channels), features.element_size()
    if channels_first:
        inner, per_thread = prod(extents[1:]), _CHANNELS_PER_THREAD
    else:
        row_bytes, inner, per_thread = width * piece, 1, 1
        width = row_bytes // (piece := gcd(16, row_bytes, address))
    kernel, groups = runtime.kernel(SOURCE, f"fill_dense<{PIECES[piece]}>"), -(-width // per_thread)
    job = kernel.pack(
        features=address,
        first_rows=first_rows.data_ptr(),
        dense=result.data_ptr(),
        threads=(threads := prod(extents) * groups),
        channels=width,
        per_thread=per_thread,
        inner=divisor(inner),
        groups=divisor(groups),
    )
    kernel.for_each(threads, stream.handle, job)
    return result


def dense_rows(
    stream: TorchStream, array: Tensor, coords: Tensor, extents: Shape, first_rows: Tensor
) -> Tensor:
    """The rows' values in `[B, *shape, C]` of any strides. Only a cell's first row gets them."""
    (*strides, channel_stride), channels = array.stride(), array.shape[-1]
    result = array.new_empty(coords.shape[0], channels)
    if not result.numel():
        return result
    kernel = runtime.kernel(SOURCE, f"take_rows<{PIECES[array.element_size()]}>")
    job = kernel.pack(
        rows=_rows(stream, coords, extents),
        dense=stream.address(array),
        first_rows=first_rows.data_ptr(),
        features=result.data_ptr(),
        strides=strides,
        channel_stride=channel_stride,
        channels=divisor(channels),
    )
    kernel.for_each(result.numel(), stream.handle, job)
    return result


def pool_frames(
    stream: TorchStream, features: Tensor, coords: Tensor, frames: int, mean: bool
) -> tuple[Tensor, Tensor | None]:
    """Each frame's mean or maximum, and the `order` that its gradient needs."""
    rows, reduce = per_frame.frame_rows(stream, coords, frames), "mean" if mean else "max"
    return per_frame.pool(stream, features, PRECISIONS[features.dtype], rows, reduce), rows.order


def pool_frames_gradient(
    stream: TorchStream,
    features: Tensor,
    coords: Tensor,
    order: Tensor | None,
    maxima: Tensor | None,
    dy: Tensor,
) -> Tensor:
    """The gradient of `pool_frames`. A mean has no `maxima`."""
    rows, reduce = per_frame.FrameRows(coords, order, dy.shape[0]), "mean" if maxima is None else "max"
    return per_frame.pool_gradient(stream, features, PRECISIONS[features.dtype], rows, reduce, maxima, dy)


def union(
    stream: TorchStream, features: Sequence[Tensor], parts: Sequence[Tensor], extents: Shape
) -> tuple[Tensor, Tensor, Tensor] | None:
    """See `sparse.frames.union`. The features are floats of one type. None if a row is outside the grid."""
    sizes, on, columns = [part.shape[0] for part in parts], stream.handle, len(extents)
    check_rows(rows := sum(sizes))
    groups, done = Groups(rows, prod(extents), ordered=True, stream=stream), 0
    groups.clear(on)
    for part, size in zip(parts, sizes, strict=True):
        coords = rows_at(stream.address(part), (size, columns), (4 * columns, 4))
        enqueue_keys(groups, done, size, coords, _INT32, extents)
        done += size
    first, *others = features
    rest = torch.cat(others) if len(others) > 1 else features[-1]
    dtype = DTYPE_NAMES.index(PRECISIONS[first.dtype])
    values = Features(stream.address(first), prod(first.shape[1:]), dtype, sizes[0], stream.address(rest))
    groups.finish()
    sums = first.new_empty((groups.size, *first.shape[1:]))
    address, cells = stream.empty((groups.size, columns), _INT32)
    groups.enqueue_cells(on, extents, address, 0)
    if groups.members < rows:
        return None
    groups.enqueue_reduction_at(on, values, "sum", sums.data_ptr(), dtype)
    return sums, cells, groups.inverse


def first_seen_voxels(
    stream: TorchStream, points: Tensor, positions: Tensor, lattice: Lattice, max_voxels: int, max_points: int
) -> tuple[Tensor, ...]:
    """The fields of `FirstSeen`, for contiguous float32 points, and float32 or float64 positions."""
    dtype = _FLOAT64 if positions.dtype is torch.float64 else _FLOAT32
    return voxels_on(stream, points, positions, dtype, lattice, max_voxels, max_points)
