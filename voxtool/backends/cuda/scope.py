"""Running on the GPU and the stream that a caller's arrays belong to."""

import ctypes
import sys
from functools import cache
from typing import Any

import cupy
import numpy as np
from cupy.cuda import get_current_stream, runtime as cudart

from voxtool.backends.cuda import runtime
from voxtool.core.errors import DataError, LimitError, or_use_cpu
from voxtool.core.limits import format_bytes
from voxtool.core.results import Array


class _ForeignStream:
    """Another library's stream, in the CUDA stream protocol."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


@cache
def _cupy_stream(gpu: int, handle: int) -> Any:
    return cupy.cuda.Stream.from_external(_ForeignStream(handle)) if handle else cupy.cuda.Stream.null


def _torch_stream(gpu: int, values: tuple[Any, ...]) -> int | None:
    """torch's current stream, if any value is a torch tensor."""
    for value in values:
        if type(value) is not cupy.ndarray and (torch := sys.modules.get("torch")) and torch.is_tensor(value):
            return torch._C._cuda_getCurrentRawStream(gpu)  # The public call takes twenty times as long.
    return None


_in_use: set[int] = set()


def _has_context(gpu: int) -> bool:
    """Whether this process has opened a GPU. Asking the runtime would open it."""
    if gpu not in _in_use:
        flags, active = ctypes.c_uint(), ctypes.c_int()
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        driver.cuDevicePrimaryCtxGetState(gpu, ctypes.byref(flags), ctypes.byref(active))
        if active.value:
            _in_use.add(gpu)
    return gpu in _in_use


class Scope:
    """Makes a GPU current until `close`. With torch tensors among `values`, torch's stream is current too."""

    __slots__ = ("_gpu", "_previous_gpu", "_stream", "_tied")

    def __init__(self, gpu: int, values: tuple[Any, ...] = ()) -> None:
        self._gpu, self._previous_gpu, self._stream = gpu, cudart.getDevice(), None
        if gpu != self._previous_gpu:
            cudart.setDevice(gpu)
        handle = _torch_stream(gpu, values)
        if handle is not None and handle != runtime.stream():
            self._stream = _cupy_stream(gpu, handle)
            # Work that is being captured in a graph may have no ties to other streams.
            self._tied = not self._stream.is_capturing()
            if self._tied and any(type(value) is cupy.ndarray for value in values):
                self._stream.wait_event(cupy.cuda.get_current_stream().record())
            self._stream.__enter__()

    def adopt(self, value: Any) -> Array:
        """`value` as a CuPy array: shared if it is on the GPU, uploaded if it is a NumPy array."""
        if value is None or isinstance(value, cupy.ndarray):
            return value
        if isinstance(value, np.ndarray):
            return runtime.upload(value)
        try:
            value = value.detach() if getattr(value, "requires_grad", False) else value
            if (torch := sys.modules.get("torch")) and torch.is_tensor(value):
                value = value.resolve_conj().resolve_neg()  # DLPack has no place for these lazy flags.
                # torch's stream is current, so the bare capsule will do; the protocol's handshake is slow.
                return cupy.from_dlpack(torch.utils.dlpack.to_dlpack(value))
            return cupy.from_dlpack(value)
        except (TypeError, BufferError, RuntimeError) as error:
            raise DataError(
                f"A {type(value).__name__} cannot be shared through DLPack: {error}",
                "Convert it to a dense CuPy array first.",
            ) from None

    def close(self) -> None:
        """Restore the previous stream, and the previous GPU unless that would open it for nothing."""
        if self._stream is not None:
            self._stream.__exit__(None, None, None)
            # Results are CuPy arrays, so a call that is given only those runs on CuPy's stream.
            if self._tied:
                cupy.cuda.get_current_stream().wait_event(self._stream.record())
        if self._gpu != self._previous_gpu and _has_context(self._previous_gpu):
            cudart.setDevice(self._previous_gpu)


def at_hand(values: tuple[Any, ...]) -> list[Array] | None:
    """The values as CuPy arrays, if all are on the current GPU and stream, and so need no `Scope`."""
    arrays = []
    for value in values:
        if type(value) is cupy.ndarray:
            if value.data.device_id != cudart.getDevice():
                return None
        elif value is not None and (value := _shared_tensor(value)) is None:
            return None
        arrays.append(value)
    return arrays


def _shared_tensor(value: Any) -> Array | None:
    """A plain torch tensor as a CuPy array, if its GPU and stream are the current ones."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or not value.is_cuda:
        return None
    gpu = value.get_device()
    if gpu != cudart.getDevice() or value.is_conj() or value.is_neg():
        return None
    if torch._C._cuda_getCurrentRawStream(gpu) != get_current_stream(gpu).ptr:
        return None
    try:
        return cupy.from_dlpack(torch._C._to_dlpack(value.detach() if value.requires_grad else value))
    except (TypeError, BufferError, RuntimeError):
        return None  # A `Scope` gives the cause.


def scope_for(gpu: int) -> Scope | None:
    """A `Scope` that makes a GPU current, unless it already is."""
    return None if gpu == cudart.getDevice() else Scope(gpu)


def out_of_memory(error: MemoryError) -> LimitError | None:
    """The error to raise, with the sizes, if it is the current GPU's memory that has run out."""
    if not isinstance(error, cupy.cuda.memory.OutOfMemoryError):
        return None
    free, total = cudart.memGetInfo()
    return LimitError(
        f"cuda:{cudart.getDevice()} has {format_bytes(free)} free of {format_bytes(total)}. {error}",
        or_use_cpu("Split the input, as --tile does, free the GPU of other work"),
    )
