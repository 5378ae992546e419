"""Launching kernels, and the few memory operations around them. All act on the current GPU and stream."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, get_current_stream, runtime as cudart

from voxtool.backends.cuda.compiler import Binary, KernelSpec, compile_kernels
from voxtool.backends.cuda.structs import Struct, kernel_arguments
from voxtool.core.results import Array

MAX_GRID_BLOCKS = 1024
GRID_STATE_BYTES = 128 + 8 * MAX_GRID_BLOCKS
"""The size of `GridState` in grid.cuh."""

empty = cupy.ndarray
"""`empty(shape, dtype)`, without the wrapper that `cupy.empty` adds."""


class _PerThread(threading.local):
    """What a thread reuses. A kernel's arguments go through one buffer, which the launch copies."""

    def __init__(self) -> None:
        buffer = ctypes.create_string_buffer(4096)
        self.arguments = memoryview(buffer).cast("B")
        self.parameters = ctypes.c_void_p(ctypes.addressof(buffer))
        self.address = ctypes.addressof(self.parameters)
        self.mailbox: Mailbox | None = None
        self.has_context = False
        self.absent: AbsentGpu | None = None


_thread = _PerThread()


def _packed(layout: Struct, fields: dict[str, Any]) -> bytes:
    """`layout.pack`, which here also takes C-contiguous arrays, None for no array, and dicts for structs."""
    for name, value in fields.items():
        if value is None:
            fields[name] = 0
        elif isinstance(value, cupy.ndarray):
            if not value.flags.c_contiguous:
                raise TypeError(f"The kernel argument {name} must be C-contiguous.")
            fields[name] = value.data.ptr
        elif type(value) is dict and (nested := layout.fields[name].nested):
            fields[name] = _packed(nested, dict(value))
    return layout.pack(**fields)


class Lane(int):
    """Stands in for a stream's handle while a `Schedule` is written. What is launched on it is only noted."""

    note: Callable[["Kernel", int, int, bytes, bool], None]
    note_fill: Callable[[int, int, int], None]


class Kernel:
    """A loaded kernel. Its only parameter is the struct `arguments`, which `pack` fills."""

    def __init__(self, spec: KernelSpec, binary: Binary, gpu: int) -> None:
        self._gpu, self._shared = gpu, spec.shared
        self.arguments = kernel_arguments(*spec[:3])
        self.pack = self.arguments.pack
        self._resident: dict[int, int] = {}
        self._load(spec, binary)

    def _load(self, spec: KernelSpec, binary: Binary) -> None:
        _open_context(self._gpu)
        self._function = driver.moduleGetFunction(driver.moduleLoadData(binary.image), binary.symbol)
        if spec.shared:
            driver.funcSetAttribute(
                self._function, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, spec.shared
            )

    def resident_blocks(self, threads: int) -> int:
        """How many blocks fit on the GPU at once, up to `MAX_GRID_BLOCKS`."""
        return min(self._fitting_blocks(threads), MAX_GRID_BLOCKS)

    def cooperative_blocks(self, threads: int) -> int:
        """The most blocks to give a cooperative launch.

        Such a launch starts only when all its blocks fit. If it filled the GPU, it would wait for any kernel
        on another stream, such as NCCL's, so it leaves a sixteenth free.
        """
        fitting = self._fitting_blocks(threads)
        return min(fitting - fitting // 16, MAX_GRID_BLOCKS)

    def one_per_multiprocessor(self, blocks: int) -> int:
        """`blocks`, or fewer if the GPU has fewer multiprocessors."""
        return min(blocks, multiprocessors(self._gpu))

    def _fitting_blocks(self, threads: int) -> int:
        if threads not in self._resident:
            if not _thread.has_context:
                _open_context(self._gpu)
            each = driver.occupancyMaxActiveBlocksPerMultiprocessor(self._function, threads, self._shared)
            self._resident[threads] = each * multiprocessors(self._gpu)
        return self._resident[threads]

    def __call__(self, blocks: int, threads: int, /, cooperative: bool = False, **fields: Any) -> None:
        """Launch on the current stream, with arrays for pointers. Zero blocks launch nothing."""
        if blocks:
            self.launch(blocks, threads, stream(), _packed(self.arguments, fields), cooperative)

    def for_each(self, items: int, on: int, arguments: bytes) -> None:
        """`launch` with at least one thread per item."""
        if items:
            self.launch((items + 255) >> 8, 256, on, arguments)

    def launch(self, blocks: int, threads: int, on: int, arguments: bytes, cooperative: bool = False) -> None:
        """The form for hot paths: `on` is a stream's handle, and `arguments` is what `pack` gave."""
        if type(on) is Lane:
            on.note(self, blocks, threads, arguments, cooperative)
            return
        thread = _thread
        thread.arguments[: self.arguments.size] = arguments
        if not thread.has_context:
            _open_context(self._gpu)
        function, shared = self._function, self._shared
        if cooperative:
            driver.launchCooperativeKernel(function, blocks, 1, 1, threads, 1, 1, shared, on, thread.address)
        else:
            driver.launchKernel(function, blocks, 1, 1, threads, 1, 1, shared, on, thread.address, 0)


class AbsentGpu(int):
    """Stands in for a GPU's number while a `Schedule` is written for a kind of card that need not be here."""

    architecture: int
    multiprocessors: int
    shared_bytes: int

    @classmethod
    def of(cls, architecture: int, multiprocessors: int, shared_bytes: int) -> "AbsentGpu":
        """Its number is negative, so that caches keep it apart from real GPUs."""
        gpu = cls(-architecture)
        gpu.architecture, gpu.multiprocessors, gpu.shared_bytes = architecture, multiprocessors, shared_bytes
        return gpu

    @contextmanager
    def current(self) -> Iterator[None]:
        """Meanwhile, this thread's kernels are compiled for this card, and are `AbsentKernel`s."""
        previous, _thread.absent = _thread.absent, self
        try:
            yield
        finally:
            _thread.absent = previous


class ResidentBlocks(int):
    """A number of blocks, to be cut to those that fit at once on the card that runs the launch."""


class OnePerMultiprocessor(int):
    """A number of blocks, to be cut to the multiprocessors of the card that runs the launch."""


class AbsentKernel(Kernel):
    """It is compiled, but can be launched only on a `Lane`.

    It claims room for `MAX_GRID_BLOCKS`, so whatever runs a cooperative launch must cut it to what fits.
    """

    def _load(self, spec: KernelSpec, binary: Binary) -> None:
        self.spec, self.binary = spec, binary

    def resident_blocks(self, threads: int) -> int:
        return ResidentBlocks(super().resident_blocks(threads))

    def one_per_multiprocessor(self, blocks: int) -> int:
        return OnePerMultiprocessor(super().one_per_multiprocessor(blocks))

    def _fitting_blocks(self, threads: int) -> int:
        return 2 * MAX_GRID_BLOCKS


def _open_context(gpu: int) -> None:
    """The driver's calls need a context on this thread, which only a runtime call provides."""
    cudart.setDevice(gpu)
    cudart.free(0)
    _thread.has_context = True


_loaded: dict[tuple[tuple[Any, ...], int], Kernel] = {}


def kernels(wanted: Sequence[KernelSpec]) -> list[Kernel]:
    """The kernels, on the current GPU. New ones compile side by side, which is quicker than in turn."""
    gpu, kind = _thread.absent or cudart.getDevice(), AbsentKernel if _thread.absent else Kernel
    if new := [each for each in dict.fromkeys(wanted) if (each, gpu) not in _loaded]:
        for each, binary in zip(new, compile_kernels(new, architecture(gpu)), strict=True):
            _loaded.setdefault((each, gpu), kind(each, binary, gpu))
    return [_loaded[each, gpu] for each in wanted]


def loaded(spec: KernelSpec) -> Kernel:
    """One of `kernels`."""
    return _loaded.get((spec, _thread.absent or cudart.getDevice())) or kernels([spec])[0]


def kernel(
    path: str, name: str, defines: str = "", fma: bool = False, target: str = "", shared: int = 0
) -> Kernel:
    """`loaded`, by the fields of its `KernelSpec`."""
    wanted = path, name, defines, fma, target, shared
    return _loaded.get((wanted, _thread.absent or cudart.getDevice())) or kernels([KernelSpec(*wanted)])[0]


@cache
def architecture(gpu: int) -> int:
    """The compute capability as one number, such as 90."""
    return gpu.architecture if isinstance(gpu, AbsentGpu) else int(cupy.cuda.Device(gpu).compute_capability)


@cache
def multiprocessors(gpu: int) -> int:
    """The number of multiprocessors."""
    if isinstance(gpu, AbsentGpu):
        return gpu.multiprocessors
    return cudart.deviceGetAttribute(cudart.cudaDevAttrMultiProcessorCount, gpu)


@cache
def shared_memory_limit(gpu: int) -> int:
    """The most bytes of shared memory that one block can have, static and dynamic together."""
    if isinstance(gpu, AbsentGpu):
        return gpu.shared_bytes
    return cudart.deviceGetAttribute(cudart.cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu)


def stream() -> int:
    """The current stream's handle."""
    return get_current_stream().ptr


def wait() -> None:
    """Block until the current stream has finished."""
    cudart.streamSynchronize(stream())


def blocks_for(items: int, per_block: int) -> int:
    """The number of blocks that cover `items`."""
    return -(-items // per_block)


def for_each(path: str, name: str, items: int, /, **fields: Any) -> None:
    """Launch a kernel with at least one thread per item."""
    if items:
        kernel(path, name)(blocks_for(items, 256), 256, **fields)


def fill(on: int, address: int, nbytes: int, byte: int = 0) -> None:
    """Set every byte, on a stream or a `Lane`."""
    if type(on) is Lane:
        on.note_fill(address, nbytes, byte)
    else:
        cudart.memsetAsync(address, byte, nbytes, on)


def filled(shape: int | tuple[int, ...], dtype: Any, byte: int = 0) -> Array:
    """A new array with every byte set: 0 gives zeros, 0xFF gives -1."""
    array = empty(shape, dtype)
    if array.size:
        cudart.memsetAsync(array.data.ptr, byte, array.nbytes, stream())
    return array


def upload(array: np.ndarray) -> Array:
    """A C-contiguous copy on the GPU."""
    array = np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")
    copy = empty(array.shape, array.dtype)
    if array.size:
        copy.set(array)
    return copy


def contiguous(array: Array, alignment: int = 1) -> Array:
    """`array` itself if it is C-contiguous and its address a multiple of `alignment`, else such a copy."""
    if array.flags.c_contiguous and array.data.ptr % alignment == 0:
        return array
    return array.copy(order="C")


def pinned(nbytes: int) -> np.ndarray:
    """Page-locked host bytes, which copies reach at full speed. Slow to allocate: reuse them."""
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)


class Mailbox:
    """A few int64 values in host memory that a kernel writes directly, which saves a copy."""

    SIZE = 16
    _PENDING = memoryview(np.full(SIZE, -1).tobytes()).cast("q")
    _POLLS = 20_000
    """About a millisecond."""

    def __init__(self) -> None:
        memory = pinned(8 * self.SIZE)
        self.address: int = memory.ctypes.data
        self.values = memory.data.cast("q")
        self.awaited: LateValues | None = None

    def expect(self) -> None:
        """Before a launch, mark every value as not yet written. `receive` must follow, or else `wait`."""
        self.values[:] = self._PENDING

    def receive(self, count: int, on: int) -> list[int]:
        """The first `count` values, none negative, as soon as the stream `on` has written each once.

        Watching memory answers sooner than a synchronisation, but holds the GIL, so it is kept short.
        """
        values, last = self.values, count - 1
        try:
            for _ in range(self._POLLS):
                if values[last] >= 0 and min(received := values[:count].tolist()) >= 0:
                    return received
        except BaseException:
            cudart.streamSynchronize(on)  # After an interrupt, late values must not reach the next call.
            raise
        cudart.streamSynchronize(on)
        return values[:count].tolist()


class LateValues:
    """The first `count` values of a mailbox, which the host need not wait for until it needs them."""

    def __init__(self, box: Mailbox, count: int, on: int) -> None:
        self._box, self._count, self._on = box, count, on
        self._values: list[int] = []
        box.awaited = self

    def receive(self) -> list[int]:
        """As `Mailbox.receive`. Any other use of the mailbox calls this first."""
        if self._box.awaited is self:
            self._box.awaited = None
            self._values = self._box.receive(self._count, self._on)
        return self._values


def mailbox() -> Mailbox:
    """This thread's mailbox. It holds stale values: `wait` for the kernel that writes it, then read."""
    if (box := _thread.mailbox) is None:
        box = _thread.mailbox = Mailbox()
    elif box.awaited:
        box.awaited.receive()
    return box
