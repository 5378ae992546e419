"""Where an operation's work goes, and where its memory comes from."""

import threading
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from cupy import cuda, ndarray
from cupy.cuda import alloc, get_current_stream, runtime as cudart

from voxtool.backends.cuda.runtime import GRID_STATE_BYTES, fill, pinned
from voxtool.core.dtypes import parse_dtype
from voxtool.core.geometry import Shape
from voxtool.core.results import Array


class Stream:
    """A CUDA stream on the current GPU, with an allocator that reuses memory in that stream's order.

    This one uses CuPy's pool and arrays. A framework overrides `scratch` to `to_host` to use its own.
    """

    shares_gpu = False
    """Whether other streams' long kernels are to be expected, as a framework's collectives are."""

    def __init__(self, gpu: int, handle: int) -> None:
        self.gpu, self.handle = gpu, handle
        self.packing_handle = handle
        """The stream on which a convolution packs its weights."""

    def scratch(self, nbytes: int) -> tuple[int, Any]:
        """New memory, aligned to 256 bytes: its address, and its owner. Too little raises `MemoryError`."""
        memory = alloc(nbytes)
        return memory.ptr, memory

    def packing_scratch(self, nbytes: int) -> tuple[int, Any]:
        """As `scratch`, for packed weights. They need only last until the next convolution is enqueued."""
        return self.scratch(nbytes)

    def reserve(self, shape: Shape, dtype: np.dtype) -> tuple[int, Any]:
        """As `scratch`, for an array. Making the array costs more, so that can wait until the GPU is busy."""
        memory = alloc(prod(shape) * dtype.itemsize)
        return memory.ptr, memory

    array: Any = staticmethod(ndarray)
    """`array(shape, dtype, owner)`: the array for what `reserve` gave."""

    def typed(self, owner: Any, shape: Shape, dtype: str) -> Array:
        """What `scratch` gave, as a C-contiguous array of the type with this name."""
        return ndarray(shape, parse_dtype(dtype), owner)

    def address(self, array: Array) -> int:
        """Where an array begins."""
        return array.data.ptr

    def to_host(self, array: Array) -> np.ndarray:
        """A copy of an array, after this stream's work so far."""
        return array.get()

    def empty(self, shape: Shape, dtype: np.dtype) -> tuple[int, Array]:
        """A new C-contiguous array, after its address."""
        address, owner = self.reserve(shape, dtype)
        return address, self.array(shape, dtype, owner)

    def floats(self, shape: Shape, dtype: str) -> tuple[int, Array]:
        """As `empty`, for the float type with this name, which NumPy need not know."""
        return self.empty(shape, parse_dtype(dtype))

    def fill(self, address: int, nbytes: int, byte: int = 0) -> None:
        """Set every byte: 0 gives zeros, 0xFF gives -1."""
        if nbytes:
            fill(self.handle, address, nbytes, byte)

    def upload(self, array: np.ndarray) -> tuple[int, Any]:
        """The address and the owner of a C-contiguous copy. It waits."""
        array = np.ascontiguousarray(array)
        address, owner = self.scratch(array.nbytes)
        cudart.memcpyAsync(address, array.ctypes.data, array.nbytes, cudart.memcpyHostToDevice, self.handle)
        self.wait()
        return address, owner

    def pinned(self, nbytes: int) -> np.ndarray:
        """Host bytes for a `Download` to fill."""
        return pinned(nbytes)

    def side(self, urgent: bool = False) -> "SideStream":
        """A new stream beside this one."""
        return SideStream(urgent)

    def wait(self) -> None:
        """Block until the work so far has finished."""
        cudart.streamSynchronize(self.handle)

    @cached_property
    def grid_state(self) -> int:
        """The address of a zeroed `GridState`, for this stream's kernels that end with `release()`."""
        address, self._grid_state = self.scratch(GRID_STATE_BYTES)
        self.fill(address, GRID_STATE_BYTES)
        return address


class SideStream:
    """A second stream, for work beside a caller's. In a CUDA graph, that work becomes a branch."""

    def __init__(self, urgent: bool = False) -> None:
        self._stream = cuda.Stream(non_blocking=True, priority=-1 if urgent else 0)
        self._event = self.new_event()
        self.handle: int = self._stream.ptr

    def new_event(self) -> Any:
        """An event that orders work between this stream and another."""
        return cuda.Event(disable_timing=True)

    def follow(self, on: int) -> None:
        """Its later work waits for what the stream `on` has been given so far."""
        cudart.eventRecord(self._event.ptr, on)
        cudart.streamWaitEvent(self.handle, self._event.ptr)


class _Latest(threading.local):
    stream = Stream(-1, 0)


_latest = _Latest()


def current_stream(gpu: int = -1) -> Stream:
    """CuPy's current stream on the current GPU. A caller that knows which that is saves time by saying."""
    gpu, stream = cudart.getDevice() if gpu < 0 else gpu, _latest.stream
    handle = get_current_stream(gpu).ptr
    if stream.handle != handle or stream.gpu != gpu:
        stream = _latest.stream = Stream(gpu, handle)
    return stream
