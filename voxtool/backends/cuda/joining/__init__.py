"""Putting the arrays of several frames end to end, as in cpu/joining.py."""

from collections.abc import Sequence

import numpy as np
from cupy.cuda import runtime as cudart

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.numbers import c_type
from voxtool.core.results import Array

SOURCE = "backends/cuda/joining/joining.cu"


def concatenate(parts: Sequence[Array]) -> Array:
    """As on the CPU. Parts of different types are converted there, since CuPy would flush subnormals."""
    if len({part.dtype for part in parts}) > 1:
        return runtime.upload(np.concatenate([part.get() for part in parts]))
    joined, done = runtime.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype), 0
    for part in (runtime.contiguous(part) for part in parts if part.size):
        place, kind = joined.data.ptr + done, cudart.memcpyDeviceToDevice
        cudart.memcpyAsync(place, part.data.ptr, part.nbytes, kind, runtime.stream())
        done += part.nbytes
    return joined


def fill(array: Array, value: int) -> None:
    """As on the CPU."""
    if array.size:
        runtime.fill(runtime.stream(), array.data.ptr, array.nbytes, value & 0xFF)


def _as_source(array: Array, out: Array) -> Array:
    """Integers in the type of `out`, with adjacent entries along the last axis."""
    array = array.astype(out.dtype, copy=False)
    return array if array.strides[-1] == array.itemsize else runtime.contiguous(array)


def _pitch(array: Array) -> int:
    return array.strides[0] // array.itemsize


def add_to_column(rows: Array, column: int, number: int) -> None:
    """As on the CPU."""
    if number:
        _add(lines := rows[:, column : column + 1], number, lines)


def add_to_rows(table: Array, number: int, out: Array) -> None:
    """As on the CPU, for one axis or two. The entries of `out` are adjacent along the last."""
    _add(_as_source(table, out), number, out)


def _add(table: Array, number: int, out: Array) -> None:
    lines, width = (1, *table.shape)[-2:]
    runtime.for_each(
        SOURCE,
        f"add_to_rows<{c_type(out.dtype)}>",
        lines * width,
        source=table.data.ptr,
        target=out.data.ptr,
        lines=lines,
        width=width,
        source_pitch=_pitch(table),
        target_pitch=_pitch(out),
        number=number,
    )


def copy_runs(pairs: Array, runs: np.ndarray, shift: np.ndarray, out: Array) -> None:
    """As on the CPU. `runs` and `shift` are on the host."""
    starts, places, counts = runs
    if total := int(counts.sum()):
        pairs = _as_source(pairs, out)
        table = runtime.upload(np.array([starts, places, np.cumsum(counts) - counts], np.int64))
        runtime.for_each(
            SOURCE,
            f"copy_runs<{c_type(out.dtype)}>",
            total,
            source=pairs.data.ptr,
            target=out.data.ptr,
            runs=table,
            run_count=len(counts),
            pairs=total,
            source_pitch=_pitch(pairs),
            target_pitch=_pitch(out),
            input_shift=int(shift[0]),
            output_shift=int(shift[1]),
        )
