"""The output cells that rows reach through a regular or transposed kernel."""

from collections.abc import Iterator
from functools import reduce
from math import prod
from operator import getitem
from typing import NamedTuple

import numpy as np

from voxtool.backends.cpu.keys import key_strides
from voxtool.core import progress
from voxtool.core.geometry import Geometry, Shape
from voxtool.host.memory import check_host_memory

TASK = "Building the rulebook"
_SORT_BYTES_PER_PAIR = 56


class _Tap(NamedTuple):
    valid: np.ndarray
    move: int


def axis_taps(cells: np.ndarray, geometry: Geometry, axis: int, size: int) -> tuple[np.ndarray, list[_Tap]]:
    """Along one axis, a row reaches the output cell `origin + move` through a tap where that is `valid`."""
    stride, padding, dilation = geometry.stride[axis], geometry.padding[axis], geometry.dilation[axis]
    shifts = [padding - tap * dilation for tap in range(geometry.kernel[axis])]
    if geometry.mode == "transposed":
        origin = cells.astype(np.int64) * stride
        return origin, [_Tap((origin >= shift) & (origin < size + shift), -shift) for shift in shifts]
    origin = cells // stride
    phase = cells - origin * stride
    taps = []
    for shift in shifts:
        move = -(-shift // stride)
        taps.append(_Tap((phase == -shift % stride) & (origin >= -move) & (origin < size - move), move))
    return origin, taps


class Reaching:
    """A kernel applied to rows, for outputs on the grid `extents`. Their frames must lie in that grid."""

    def __init__(self, coords: np.ndarray, geometry: Geometry, extents: Shape) -> None:
        check_host_memory(len(coords) * (sum(geometry.kernel) + 64), "Applying this kernel")
        batch, *columns = np.ascontiguousarray(coords.T)
        # These keys may lie off the grid and wrap, but adding a valid tap's step brings them back.
        origin_keys, self._axes = batch.astype(np.int64), []
        for axis, (cells, size) in enumerate(zip(columns, extents[1:], strict=True)):
            origin, taps = axis_taps(cells, geometry, axis, size)
            origin_keys *= size
            origin_keys += origin
            self._axes.append(taps)
        self._origin_keys, self._geometry = origin_keys.view(np.uint64), geometry
        self._strides = key_strides(extents[1:])[1:]

    def pairs(self) -> int:
        """How many cells of the grid the rows reach, counted once for each row."""
        if self._geometry.cross:
            return sum(len(rows) for rows, _ in self.offsets())
        taps_per_row = (np.sum([tap.valid for tap in taps], axis=0, dtype=np.int16) for taps in self._axes)
        return int(np.sum(prod(taps_per_row), dtype=np.int64))

    def offsets(self) -> Iterator[tuple[np.ndarray, int]]:
        """For each offset, the rows that reach the grid, and the step that `keys` needs."""
        for numbers in self._geometry.taps:
            taps = list(map(getitem, self._axes, numbers))
            rows = np.flatnonzero(reduce(np.logical_and, (tap.valid for tap in taps)))
            yield rows, sum(tap.move * stride for tap, stride in zip(taps, self._strides, strict=True))

    def keys(self, rows: np.ndarray, step: int, out: np.ndarray | None = None) -> np.ndarray:
        """The uint64 keys that one offset's rows reach."""
        return np.add(self._origin_keys.take(rows), np.uint64(step % 2**64), out=out)


def reached_keys(
    coords: np.ndarray, geometry: Geometry, extents: Shape
) -> tuple[list[np.ndarray], np.ndarray]:
    """For each offset, the input rows that reach the output grid, and all the keys that they reach."""
    total = (reaching := Reaching(coords, geometry, extents)).pairs()
    check_host_memory(_SORT_BYTES_PER_PAIR * total, f"Building a rulebook of {total:,} pairs")
    inputs: list[np.ndarray] = []
    keys, done = np.empty(total, np.uint64), 0
    for rows, step in reaching.offsets():
        reaching.keys(rows, step, keys[done : done + len(rows)])
        inputs.append(rows.astype(np.int32))
        done += len(rows)
        progress.report(TASK, len(inputs), 2 * geometry.volume)
    return inputs, keys.view(np.int64)
