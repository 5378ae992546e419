"""Taking an array of any size, on any device, in row-major pieces."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from voxtool.backends.arrays import to_host
from voxtool.core.geometry import Shape
from voxtool.core.results import Array

BLOCK_BYTES = 16 << 20
Slices = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class LazyArray:
    """Stands for an array that is too large to hold, and computes the parts that the writer asks for."""

    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[Slices], Array]
    """Takes a slice per axis, each with start and stop. Returns that part, in memory it will not reuse."""

    def __getitem__(self, index: Slices) -> Array:
        return self.read(index)


def block_shape(shape: Shape, itemsize: int, limit: int = BLOCK_BYTES) -> Shape:
    """The shape of equal blocks of at most `limit` bytes, each one run of the row-major order."""
    for axis, extent in enumerate(shape):
        if (fit := limit // max(itemsize * prod(shape[axis + 1 :]), 1)) and extent:
            count = -(-extent // fit)
            return (1,) * axis + (-(-extent // count), *shape[axis + 1 :])
    return (1,) * len(shape)


def block_indices(shape: Shape, block: Shape) -> Iterator[Slices]:
    """Every block's slices, in row-major order. An array with no elements has no blocks."""
    if not shape:
        yield ()
    elif prod(shape):
        for start in range(0, shape[0], block[0]):
            for rest in block_indices(shape[1:], block[1:]):
                yield (slice(start, min(start + block[0], shape[0])), *rest)


def as_bytes(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """The row-major, little-endian bytes, as a flat uint8 array: a view wherever they already lie so."""
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return array.ravel().view(np.uint8)


def host_blocks(array: Array, block: Shape) -> Iterator[tuple[Shape, np.ndarray[Any, Any]]]:
    """Each block's corner, and its values in contiguous host memory."""
    if array.shape == block and not isinstance(array, LazyArray):
        yield (0,) * len(block), np.ascontiguousarray(to_host(array))
        return
    for index in block_indices(array.shape, block):
        yield tuple(axis.start for axis in index), np.ascontiguousarray(to_host(array[index]))


def byte_blocks(array: Array) -> Iterable[np.ndarray[Any, Any]]:
    """All of `as_bytes(array)`, in pieces."""
    if isinstance(array, np.ndarray) and array.nbytes <= BLOCK_BYTES:
        return (as_bytes(array),)
    return (as_bytes(part) for _, part in host_blocks(array, block_shape(array.shape, array.dtype.itemsize)))
