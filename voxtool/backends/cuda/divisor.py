"""The fields of a `Divisor` (divisor.cuh)."""

from functools import lru_cache


@lru_cache(maxsize=256)
def divisors(*values: int) -> tuple[int, ...]:
    """Three int64 kernel arguments for each value, from 1 to 2**63 - 1."""
    fields: tuple[int, ...] = ()
    for value in values:
        shift = (value - 1).bit_length()
        magic = -(-(1 << 63 + shift) // value)
        fields += (value, magic - 2**64, shift)  # The magic number's top bit is always set.
    return fields
