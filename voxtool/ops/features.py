"""What the operations on rows of float features share: taking their arguments, and calling either backend."""

from collections.abc import Callable
from functools import cache
from types import TracebackType
from typing import Any, Self

import numpy as np

from voxtool.backends.arrays import on_gpu
from voxtool.backends.dispatch import backend_of, primitives
from voxtool.core.dtypes import check_dtype
from voxtool.core.errors import DataError, DeviceError
from voxtool.core.results import Array


def check_features(array: Array, what: str, shape: tuple[int | None, ...], meaning: str) -> None:
    """Refuse an array, called `what`, that is not real numbers of this shape, in which None is any size."""
    check_dtype(array, what, "biuf")
    if array.ndim != len(shape) or any(
        size not in (None, own) for size, own in zip(shape, array.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise DataError(
            f"{what} must have the shape [{wanted}], not {list(array.shape)}.", f"Give {meaning}."
        )


def as_floats(array: Array, dtype: np.dtype) -> Array:
    """A real array, C-contiguous and of this float type. None stays None."""
    if array is None or not on_gpu(array):
        return array if array is None else np.ascontiguousarray(array, dtype)
    return primitives("numbers", array).as_floats(array, dtype)


def as_int32(rows: Array) -> Array:
    """Integers with two axes, as a backend takes them. On a GPU, values that do not fit in int32 saturate."""
    return primitives("rows", rows).narrow(rows) if on_gpu(rows) else rows


@cache
def _name_of(dtype: np.dtype) -> str:
    return dtype.name


class Backend:
    """The `cpu` or the `cuda` module of an operation, whose functions differ by a stream and a type's name.

    `check` raises the error for bad values, on the host. It runs first on the CPU. A GPU's kernels get
    `watch`, with which they report such values; the block then ends by waiting for them.
    """

    _SLOT = 15
    """The mailbox's last value, which nothing else uses."""

    def __init__(self, package: str, array: Array, check: Callable[[], None] | None = None) -> None:
        self._module, self._check = backend_of(package, array), check
        self._stream = primitives("streams", array).current_stream() if on_gpu(array) else None
        self._mailbox = primitives("runtime", array).mailbox() if self._stream and check else None
        self.watch = {"fault": self._mailbox.address + 8 * self._SLOT} if self._mailbox else {}

    def __enter__(self) -> Self:
        if self._mailbox:
            self._mailbox.values[self._SLOT] = 0
        elif self._check:
            self._check()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._stream and self._mailbox and self._check:
            self._stream.wait()
            if error is None and self._mailbox.values[self._SLOT] == 1:
                self._check()
                raise DeviceError(
                    "The GPU rejected values that are now valid.", "Do not change them while a call runs."
                )

    def call(self, name: str, *arguments: Any, **options: Any) -> Any:
        """One of the module's functions."""
        function = getattr(self._module, name)
        return (
            function(self._stream, *arguments, **options) if self._stream else function(*arguments, **options)
        )

    def typed(self, array: Array) -> tuple[Any, ...]:
        """The arguments that stand for a float array."""
        return (array, _name_of(array.dtype)) if self._stream else (array,)
