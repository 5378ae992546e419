"""Evenly spaced integers."""

from typing import Any

import numpy as np

from voxtool.backends.device import Device
from voxtool.backends.dispatch import backend_and_device
from voxtool.core.arguments import check_addressable, remembered, whole_number
from voxtool.core.dtypes import parse_dtype
from voxtool.core.errors import OptionError
from voxtool.core.results import Array


def iota(n: int, start: int = 0, step: int = 1, dtype: Any = "int64", device: str | Device = "cpu") -> Array:
    """The `n` integers `start`, `start + step`, and so on, as an array `[n]` of `dtype`.

    Args:
        n: How many.
        start: The first.
        step: The difference between neighbours; it may be zero or negative.
        dtype: An integer type that holds them all.
        device: `cpu`, `cuda`, `cuda:N` or `auto`. A GPU works on CuPy's current stream.
    """
    checked, (backend, device) = _checked(n, start, step, dtype), backend_and_device(__name__, device)
    with device.current():
        return backend.iota(*checked)


@remembered
def _checked(n: int, start: int, step: int, dtype: Any) -> tuple[int, int, int, np.dtype]:
    n, start, step = whole_number("n", n, 0), whole_number("start", start), whole_number("step", step)
    dtype = parse_dtype(dtype)
    if dtype.kind not in "iu":
        raise OptionError(f"iota fills integers, not {dtype}.", "Use a type such as int64.")
    limits, last = np.iinfo(dtype), start + (n - 1) * step
    if n and not (limits.min <= start <= limits.max and limits.min <= last <= limits.max):
        raise OptionError(
            f"The values from {start:,} to {last:,} do not fit in {dtype}.", "Use a wider type."
        )
    check_addressable(n * dtype.itemsize, f"An array of {n:,} integers")
    # Every value fits, so arithmetic that wraps at the type's width gives it exactly.
    modulus = 256**dtype.itemsize
    return n, start % modulus, step % modulus, dtype
