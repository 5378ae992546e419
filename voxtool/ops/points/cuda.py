"""Between points and voxels on a GPU, for CuPy or a framework.

Arrays are C-contiguous, of whatever kind the `Stream` takes, and results come from its allocator. `rows` is
int32 `[Q]` or `[K, Q]`, and links each of Q points to voxels. Any `weights` have its shape, and are float32
or float64. A row that is neither a voxel's nor -1 counts as -1, and sets any int64 at the address `fault`.
"""

from math import prod

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.groups import CROWD, Groups
from voxtool.backends.cuda.numbers import piece_spec, span_of
from voxtool.backends.cuda.numbers.divisor import divisor
from voxtool.backends.cuda.streams import Stream
from voxtool.backends.cuda.structs import read_struct
from voxtool.core.limits import check_rows
from voxtool.core.results import Array
from voxtool.ops.rulebook.cuda import index_level
from voxtool.ops.rulebook.cuda.search import cell_index
from voxtool.ops.rulebook.cuda.walk import lookup_defines
from voxtool.ops.rulebook.level import Level

_CORNERS, _GATHER, _SCATTER = (f"ops/points/{name}.cu" for name in ("corners", "gather", "scatter"))
_pack_links = read_struct("ops/points/links.cuh", "Links").pack
_FOLDS = {"sum": "TOTAL", "mean": "MEAN", "max": "MAXIMUM"}
_THREADS, _MOST_CROWD_BLOCKS = 256, 512
_INT32 = np.dtype(np.int32)


def corners(
    stream: Stream, level: Level, positions: Array, dtype: str, fault: int = 0
) -> tuple[Array, Array]:
    """The `rows` and `weights` `[2**D, Q]` that interpolate at float32 or float64 positions `[Q, 1 + D]`.

    It waits only if the level has no index yet.
    """
    index_level(level, stream)
    count, dims = positions.shape[0], len(level.shape)
    name = f"find_corners<{'double' if dtype == 'float64' else 'float'}>"
    kernel, shape = runtime.kernel(_CORNERS, name, lookup_defines(dims)), (1 << dims, count)
    (first, rows), (second, weights) = stream.empty(shape, _INT32), stream.floats(shape, dtype)
    job = kernel.pack(
        positions=stream.address(positions),
        count=count,
        rows=first,
        weights=second,
        fault=fault,
        cells=cell_index(level),
    )
    kernel.for_each(count, stream.handle, job)
    return rows, weights


def _links(stream: Stream, rows: Array, weights: Array | None, voxels: int, fault: int) -> bytes:
    return _pack_links(
        rows=stream.address(rows),
        weights=0 if weights is None else stream.address(weights),
        wide=weights is not None and weights.itemsize == 8,
        fault=fault,
        points=divisor(rows.shape[-1]),
        per_point=prod(rows.shape[:-1]),
        voxels=voxels,
    )


def gather_rows(
    stream: Stream, features: Array, dtype: str, rows: Array, weights: Array | None = None, fault: int = 0
) -> Array:
    """`[Q, C]`: the sum over each point's links of the weight times the voxel's features."""
    (voxels, channels), points, address = features.shape, rows.shape[-1], stream.address(features)
    outputs, result = stream.floats((points, channels), dtype)
    if points and channels:
        span, name = (
            span_of(dtype, channels, address),
            f"gather_rows<{4 if prod(rows.shape) > points else 1}>",
        )
        kernel, links = (
            runtime.loaded(piece_spec(_GATHER, name, dtype, span)),
            _links(stream, rows, weights, voxels, fault),
        )
        job = kernel.pack(links=links, features=address, outputs=outputs, pieces=divisor(channels // span))
        kernel.for_each(points * channels // span, stream.handle, job)
    return result


def scatter_rows(
    stream: Stream,
    values: Array,
    dtype: str,
    rows: Array,
    count: int,
    weights: Array | None = None,
    reduce: str = "sum",
    fault: int = 0,
) -> Array:
    """`[count, C]`: the `sum`, `mean` or `max` over each voxel's links of the point's weighted values.

    A voxel with no link gets zeros.
    """
    channels, address = values.shape[1], stream.address(values)
    check_rows(links := prod(rows.shape), "links between points and voxels")
    outputs, result = stream.floats((count, channels), dtype)
    if not (links and channels):
        stream.fill(outputs, count * channels * result.itemsize)
        return result
    groups, on = Groups(links, count, ordered=True, stream=stream), stream.handle
    span = span_of(dtype, channels, address)
    pieces, crowd_blocks = channels // span, min(links // CROWD, _MOST_CROWD_BLOCKS)
    kernel = runtime.loaded(piece_spec(_SCATTER, f"scatter_rows<{_FOLDS[reduce]}>", dtype, span))
    job = kernel.pack(
        links=_links(stream, rows, weights, count, fault),
        keys=groups.row_keys(),
        groups=groups.packed,
        values=address,
        outputs=outputs,
        pieces=divisor(pieces),
        crowd_blocks=crowd_blocks,
        lanes=min(1 << (pieces - 1).bit_length(), _THREADS),
    )
    groups.clear(on)
    runtime.loaded(piece_spec(_SCATTER, "link_keys", "float32", 1)).for_each(links, on, job)
    groups.enqueue(on)
    kernel.for_each(_THREADS * crowd_blocks + count * pieces, on, job)
    return result


def share_gradient(
    stream: Stream, values: Array, dtype: str, rows: Array, maxima: Array | None, dy: Array, fault: int = 0
) -> Array:
    """The gradient of an unweighted mean of `scatter_rows`, or of its `maxima`, for `rows` `[Q]`.

    The points that make up a mean, or that tie for a maximum, share it evenly.
    """
    points, channels = values.shape
    outputs, result = stream.floats((points, channels), dtype)
    if not (points and channels):
        return result
    own, largest, gradient = (0 if each is None else stream.address(each) for each in (values, maxima, dy))
    span = span_of(dtype, channels, own | largest | gradient)
    voxels, pieces = dy.shape[0], channels // span
    sharers, _owner = stream.scratch(nbytes := 4 * voxels * (1 if maxima is None else channels))
    stream.fill(sharers, nbytes)
    arrays = {"values": own, "maxima": largest, "gradient": gradient, "sharers": sharers, "outputs": outputs}
    for counts, each in (("true", 1 if maxima is None else pieces), ("false", pieces)):
        kernel = runtime.loaded(piece_spec(_GATHER, f"share_gradient<{counts}>", dtype, span))
        job = kernel.pack(links=_links(stream, rows, None, voxels, fault), pieces=divisor(each), **arrays)
        kernel.for_each(points * each, stream.handle, job)
    return result
