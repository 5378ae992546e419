"""The fields of a `Divisor` (divisor.cuh)."""


def divisor(value: int) -> tuple[int, int, int]:
    """For a value from 1 to 2**63 - 1, as three int64 kernel arguments."""
    shift = (value - 1).bit_length()
    magic = -(-(1 << 63 + shift) // value)
    return value, magic - 2**64, shift  # The magic number's top bit is always set.
