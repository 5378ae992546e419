"""How numbers.cuh names the real dtypes."""

from functools import cache

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.core.dtypes import DTYPE_NAMES
from voxtool.core.results import Array

_INTEGERS = ("signed char", "short", "int", "i64", "u8", "u16", "u32", "u64")
C_TYPES = ("Bool", *_INTEGERS, "Half", "BFloat", "float", "double")
"""In the order of `DTYPE_NAMES`."""


@cache
def dtype_code(dtype: np.dtype) -> int:
    """The value of `Dtype`."""
    return DTYPE_NAMES.index(dtype.name)


PIECES = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "uint4"}
"""By size in bytes, the types in which rows are copied."""


@cache
def c_type(dtype: np.dtype) -> str:
    """The template argument."""
    return C_TYPES[dtype_code(dtype)]


def as_floats(array: Array, dtype: np.dtype) -> Array:
    """A real array, C-contiguous and rounded once to a float type."""
    array = runtime.contiguous(array)
    if array.dtype == dtype:
        return array
    result = runtime.empty(array.shape, dtype)
    job = {"source": array, "target": result, "count": array.size, "dtype": dtype_code(dtype)}
    runtime.for_each("backends/cuda/numbers/numbers.cu", f"convert<{c_type(array.dtype)}>", array.size, **job)
    return result
