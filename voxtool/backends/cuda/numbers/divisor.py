"""The fields of a `Divisor` (divisor.cuh)."""

from functools import lru_cache

from voxtool.backends.cuda.structs import read_struct


@lru_cache(maxsize=256)
def divisor(value: int) -> bytes:
    """The `Divisor` for a value from 1 to 2**63 - 1."""
    shift = (value - 1).bit_length()
    pack = read_struct("backends/cuda/numbers/divisor.cuh", "Divisor").pack
    return pack(value=value, magic=-(-(1 << 63 + shift) // value), shift=shift)
