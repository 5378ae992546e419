"""Testing cells by their bits, which no floating-point mode can disturb."""

from functools import cache

import numpy as np

from voxtool.core.dtypes import kind_of, real_dtype


@cache
def significant_bits(dtype: np.dtype) -> int:
    """The bits that make a cell nonzero: all but the signs of floats. In complex128, those of each part."""
    bits = 2 ** (8 * real_dtype(dtype).itemsize - (kind_of(dtype) in "fc")) - 1
    return bits << 32 | bits if dtype == np.complex64 else bits
