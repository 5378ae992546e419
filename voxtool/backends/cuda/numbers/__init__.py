"""How numbers.cuh names the real dtypes."""

from functools import cache

import numpy as np

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.core.dtypes import DTYPE_NAMES
from voxtool.core.results import Array

_INTEGERS = ("signed char", "short", "int", "i64", "u8", "u16", "u32", "u64")
C_TYPES = ("Bool", *_INTEGERS, "Half", "BFloat", "float", "double")
"""In the order of `DTYPE_NAMES`."""
_FLOATS_IN_16_BYTES = {"float16": 8, "bfloat16": 8, "float32": 4, "float64": 2}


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


def span_of(dtype: str, width: int, addresses: int) -> int:
    """How many of a row's `width` values a thread moves at once: 16 bytes of floats, or else one value.

    `addresses` is the bitwise OR of those of the arrays.
    """
    span = _FLOATS_IN_16_BYTES.get(dtype, 1)
    return 1 if width % span or addresses % 16 else span


@cache
def piece_spec(path: str, name: str, dtype: str, span: int) -> KernelSpec:
    """A kernel that is written for pieces.cuh."""
    return KernelSpec(path, name, f"#define Element {C_TYPES[DTYPE_NAMES.index(dtype)]}\n#define SPAN {span}")
