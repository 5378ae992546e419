"""The fields of a `Divisor` (divisor.cuh)."""

from functools import lru_cache

from voxtool.backends.cuda.structs import read_struct


@lru_cache(maxsize=256)
def divisor(value: int) -> bytes:
    """The `Divisor` for a value from 1 to 2**63 - 1."""
    shift = (value - 1).bit_length()
    pack = read_struct("backends/cuda/numbers/divisor.cuh", "Divisor").pack
    return pack(value=value, magic=-(-(1 << 63 + shift) // value), shift=shift)


@lru_cache(maxsize=256)
def divisors(values: tuple[int, ...], length: int) -> tuple[bytes, ...]:
    """An array of `length` of them, which begins with those of `values`. A value of 0 counts as 1."""
    return tuple(divisor(value or 1) for value in (*values, *[1] * (length - len(values))))
