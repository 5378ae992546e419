"""Where a caller's arrays live, and moving arrays between host and GPU."""

import sys
from collections.abc import Sequence
from importlib import import_module
from types import TracebackType
from typing import Any

import numpy as np

from voxtool.core.dtypes import bfloat16, native
from voxtool.core.errors import DataError, LimitError, gpu_failure
from voxtool.core.limits import USE_LESS_MEMORY
from voxtool.core.results import Array

_DLPACK_CUDA = (2, 13)  # kDLCUDA and kDLCUDAManaged


def on_gpu(array: Array) -> bool:
    """Whether an array from `operands` or from a result is on a GPU."""
    return not isinstance(array, np.ndarray)


def to_host(array: Array) -> np.ndarray:
    """`array` in host memory, waiting for the GPU if it is there."""
    return array.get() if on_gpu(array) else array


def beside(array: np.ndarray, other: Array) -> Array:
    """A host array, moved to where `other` lives. Call it inside `operands(other)`."""
    if not on_gpu(other):
        return array
    from voxtool.backends.cuda import runtime

    return runtime.upload(array)


def empty_beside(array: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """A new array where `array` lives. Call it inside `operands(array)`."""
    return type(array)(shape, dtype) if on_gpu(array) else np.empty(shape, dtype)


def _gpu_of(value: Any) -> int | None:
    if value is None or isinstance(value, np.ndarray):
        return None
    if hasattr(value, "tocoo") or (hasattr(value, "is_sparse_coo") and value.is_sparse()):
        # Paddle's would crash the process.
        raise DataError(
            "A sparse tensor cannot be used as a dense array.", "Give its values, or make it dense."
        )
    try:
        kind, index = value.__dlpack_device__()
    except (AttributeError, TypeError, ValueError):  # Such as a list, or a tensor that has no memory.
        return None
    return index if kind in _DLPACK_CUDA else None


def _as_numpy(value: Any) -> np.ndarray | None:
    if value is None:
        return None
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise DataError("A masked array's hidden values would be used.", "Fill them or drop them first.")
    try:
        if hasattr(value, "resolve_neg"):  # A torch tensor, which may defer a conjugation or a negation.
            value = value.detach().resolve_conj().resolve_neg()
            if value.dtype == (torch := sys.modules["torch"]).bfloat16:  # Its `numpy` refuses these.
                value = value.view(torch.int16).numpy().view(bfloat16())
        elif hasattr(value, "detach"):
            value = value.detach()
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"A {type(value).__name__} cannot be used as an array: {error}", "Convert it to NumPy first."
        ) from None
    return native(array)


class operands:
    """`with operands(a, b) as (a, b)` gives NumPy arrays, or CuPy arrays if any operand is on a GPU.

    GPU operands are not copied, host operands beside them are uploaded, and None stays None. Inside the
    block, the operands' GPU and stream are current, running out of memory raises `LimitError`, and any other
    failure of CUDA raises `DeviceError`.
    """

    __slots__ = ("_scope", "_values")

    def __init__(self, *values: Any) -> None:
        self._values = values
        self._scope: Any = None

    def __enter__(self) -> Sequence[Array]:
        if _scopes and (arrays := _scopes.at_hand(self._values)) is not None:
            return arrays
        gpus = [_gpu_of(value) for value in self._values]
        used = set(gpus) - {None}
        if not used:
            return [_as_numpy(value) for value in self._values]
        if len(used) > 1:
            raise DataError(
                f"The arrays are on different GPUs, {sorted(map(str, used))}.", "Move them to one."
            )
        (gpu,) = used
        scope = self._scope = _load_scopes().Scope(gpu, self._values)
        try:
            return [
                scope.adopt(_as_numpy(value) if where is None else value)
                for value, where in zip(self._values, gpus, strict=True)
            ]
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None and self._scope is None:
            return
        try:
            if isinstance(error, MemoryError):
                raise _out_of_memory(error) from None
            if error is not None and (failure := gpu_failure(error)):
                raise failure from error
        finally:
            if self._scope is not None:
                self._scope.close()


class on_device(operands):
    """As `operands`, for work that has no array: the GPU with this number is current, if it is not None."""

    __slots__ = ("_gpu",)

    def __init__(self, gpu: int | None) -> None:
        self._gpu, self._scope = gpu, None

    def __enter__(self) -> Sequence[Array]:
        if self._gpu is not None:
            self._scope = (_scopes or _load_scopes()).scope_for(self._gpu)
        return ()


def _out_of_memory(error: MemoryError) -> LimitError:
    on_device = _scopes.out_of_memory(error) if _scopes else None
    cause = str(error) or "an allocation failed"
    return on_device or LimitError(f"Out of host memory: {cause}.", USE_LESS_MEMORY)


_scopes: Any = None
"""The module `cuda.scope`, once a GPU has been used. An import statement would cost time on every call."""


def _load_scopes() -> Any:
    global _scopes
    _scopes = _scopes or import_module("voxtool.backends.cuda.scope")
    return _scopes


def gpu_scope(gpu: int) -> Any:
    """Make a GPU current until the result's `close`."""
    return _load_scopes().Scope(gpu)
