"""Work on whole frames on a GPU, for CuPy or a framework. Nothing here waits.

Arrays are C-contiguous, of whatever kind the `Stream` takes, and results come from its allocator. Features
are `[N, C]`, of the float type `dtype`. Weights, biases and moments are float32, or float64 beside float64.
"""

from typing import NamedTuple

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.numbers import piece_spec, span_of
from voxtool.backends.cuda.numbers.divisor import divisor
from voxtool.backends.cuda.streams import Stream
from voxtool.backends.cuda.structs import read_struct
from voxtool.core.dtypes import sum_type
from voxtool.core.results import Array

_SORT, _SUMS, _SPREAD = (f"ops/frames/{name}.cu" for name in ("sort", "sums", "spread"))
_pack_rows = read_struct("ops/frames/frames.cuh", "FrameRows").pack
_THREADS, _MOST_PARTS, _FEWEST_PIECES = 256, 1024, 2048
_ROWS_PER_SORTING_BLOCK, _MOST_SORTING_BLOCKS = 1024, 384
_POOLS = {"sum": "TOTAL", "mean": "MEAN", "max": "MAXIMUM"}
_INT32 = np.dtype(np.int32)


class FrameRows(NamedTuple):
    """As in frames.cuh."""

    coords: Array
    """int32 `[N, columns]`, with each row's frame first."""
    order: Array | None
    frames: int
    fault: int = 0

    def packed(self, stream: Stream) -> bytes:
        """The struct."""
        (rows, columns), order = self.coords.shape, _address(stream, self.order)
        sizes = {"rows": rows, "columns": columns, "frames": self.frames}
        return _pack_rows(coords=stream.address(self.coords), order=order, fault=self.fault, **sizes)


def _address(stream: Stream, array: Array | None) -> int:
    return 0 if array is None else stream.address(array)


def frame_rows(stream: Stream, coords: Array, frames: int, ordered: bool = True, fault: int = 0) -> FrameRows:
    """The rows and their frames. `broadcast` does not need them `ordered`.

    A frame out of range counts as the last, and sets any int64 at the address `fault`.
    """
    if not ordered or (frames <= 1 and not fault):
        return FrameRows(coords, None, frames, fault)
    count, kernel = coords.shape[0], runtime.kernel(_SORT, "sort_by_frame")
    rows = FrameRows(coords, stream.empty((count + frames + 1,), _INT32)[1], frames, fault)
    wanted = max(count // _ROWS_PER_SORTING_BLOCK, frames // _THREADS) + 1
    blocks = min(wanted, _MOST_SORTING_BLOCKS, kernel.cooperative_blocks(_THREADS))
    spare, _owner = stream.scratch(4 * (count + blocks * _THREADS))
    job = kernel.pack(
        rows=rows.packed(stream),
        spare=spare,
        totals=spare + 4 * count,
        state=stream.grid_state,
        passes=runtime.blocks_for((frames - 1).bit_length(), 8),
    )
    kernel.launch(blocks, _THREADS, stream.handle, job, True)
    return rows


def _sums(
    stream: Stream,
    summed: str,
    features: Array,
    dtype: str,
    rows: FrameRows,
    others: Array | None = None,
    given: Array | None = None,
    epsilon: float = 0,
) -> Array:
    """The results of sums.cu. The number of parts is the same on every card, and so are the sums."""
    (count, channels), frames = features.shape, rows.frames
    lines = (2,) if summed in ("MOMENTS", "SLOPES") else ()
    kind = sum_type(dtype) if lines or summed == "TIES" else dtype
    address, results = stream.floats((frames, *lines, channels), kind)
    if not (frames and channels):
        return results
    values, paired, known = stream.address(features), _address(stream, others), _address(stream, given)
    span = span_of(dtype, channels, values | paired | known)
    pieces = channels // span
    parts = max(min(_MOST_PARTS, count * pieces // _FEWEST_PIECES) // frames, 1)
    partials, _owner = stream.scratch(8 * max(lines, default=1) * frames * channels * parts)
    first = runtime.loaded(piece_spec(_SUMS, f"sum_parts<{summed}>", dtype, span))
    job = first.pack(
        rows=rows.packed(stream),
        values=values,
        others=paired,
        given=known,
        partials=partials,
        results=address,
        epsilon=epsilon,
        pieces=pieces,
        parts=parts,
        lanes=min(1 << (pieces - 1).bit_length(), _THREADS),
    )
    first.launch(frames * parts, _THREADS, stream.handle, job)
    second = runtime.loaded(piece_spec(_SUMS, f"join_parts<{summed}>", dtype, span))
    second.for_each(32 * frames * channels, stream.handle, job)
    return results


def _spread(
    stream: Stream,
    spread: str,
    features: Array,
    dtype: str,
    rows: FrameRows,
    *,
    others: Array | None = None,
    per_frame: Array | None = None,
    given: Array | None = None,
    sums: Array | None = None,
    affine: tuple[Array | None, Array | None] = (None, None),
    gradients: tuple[int, int] = (0, 0),
) -> Array:
    """The outputs of spread.cu."""
    count, channels = features.shape
    outputs, result = stream.floats((count, channels), dtype)
    values, paired, own, known = (_address(stream, each) for each in (features, others, per_frame, given))
    span = span_of(dtype, channels, values | paired | own | known)
    kernel = runtime.loaded(piece_spec(_SPREAD, f"spread<{spread}>", dtype, span))
    job = kernel.pack(
        rows=rows.packed(stream),
        values=values,
        others=paired,
        per_frame=own,
        given=known,
        sums=_address(stream, sums),
        weight=_address(stream, affine[0]),
        bias=_address(stream, affine[1]),
        outputs=outputs,
        weight_gradient=gradients[0],
        bias_gradient=gradients[1],
        pieces=divisor(channels // span or 1),
    )
    kernel.for_each(max(count * channels // span, gradients[0] and channels), stream.handle, job)
    return result


def pool(stream: Stream, features: Array, dtype: str, rows: FrameRows, reduce: str) -> Array:
    """`[B, C]`: each frame's `sum`, `mean` or `max`. A frame with no rows gives zeros."""
    return _sums(stream, _POOLS[reduce], features, dtype, rows)


def pool_products(stream: Stream, features: Array, dtype: str, rows: FrameRows, others: Array) -> Array:
    """`[B, C]`: each frame's sum of `features * others`, which a multiplying broadcast's gradient needs."""
    return _sums(stream, "PRODUCTS", features, dtype, rows, others)


def pool_gradient(
    stream: Stream, features: Array, dtype: str, rows: FrameRows, reduce: str, pooled: Array | None, dy: Array
) -> Array:
    """The gradient of `pool`. Only a maximum needs `pooled`, and the rows that tie for it share it evenly."""
    if reduce != "max":
        return _spread(stream, f"{reduce.upper()}_GRADIENT", features, dtype, rows, per_frame=dy)
    ties = _sums(stream, "TIES", features, dtype, rows, given=pooled)
    return _spread(stream, "MAX_GRADIENT", features, dtype, rows, per_frame=dy, given=pooled, sums=ties)


def broadcast(
    stream: Stream, features: Array, dtype: str, rows: FrameRows, per_frame: Array, operation: str
) -> Array:
    """Each row with its frame's row of `per_frame` `[B, C]`, by `add` or `multiply`."""
    return _spread(stream, operation.upper(), features, dtype, rows, per_frame=per_frame)


def moments_of(stream: Stream, features: Array, dtype: str, rows: FrameRows, eps: float) -> Array:
    """`[B, 2, C]`: each frame's mean, and 1 / sqrt(biased variance + eps)."""
    return _sums(stream, "MOMENTS", features, dtype, rows, epsilon=eps)


def normalize(
    stream: Stream,
    features: Array,
    dtype: str,
    rows: FrameRows,
    weight: Array | None,
    bias: Array | None,
    eps: float,
) -> tuple[Array, Array]:
    """Instance normalization, and the `moments_of` the features, which its gradients need."""
    moments = moments_of(stream, features, dtype, rows, eps)
    return _spread(stream, "NORMALIZE", features, dtype, rows, given=moments, affine=(weight, bias)), moments


def normalize_gradients(
    stream: Stream,
    features: Array,
    dtype: str,
    rows: FrameRows,
    weight: Array | None,
    moments: Array,
    dy: Array,
) -> tuple[Array, Array, Array]:
    """The gradients of `normalize` with respect to the features, the weight and the bias."""
    slopes = _sums(stream, "SLOPES", features, dtype, rows, dy, moments)
    (first, dweight), (second, dbias) = (
        stream.floats((features.shape[1],), sum_type(dtype)) for _ in range(2)
    )
    operands = {"others": dy, "given": moments, "sums": slopes}
    dx = _spread(
        stream,
        "NORMALIZE_GRADIENT",
        features,
        dtype,
        rows,
        affine=(weight, None),
        gradients=(first, second),
        **operands,
    )
    return dx, dweight, dbias
