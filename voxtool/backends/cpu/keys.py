"""Row-major keys of cells, and sorting them."""

from collections.abc import Sequence
from math import prod

import numpy as np


def infer_extents(coords: np.ndarray) -> tuple[int, ...]:
    """Each column's maximum + 1, or 0 without rows."""
    return tuple(max(int(column.max()) + 1, 1) if len(column) else 0 for column in coords.T)


def key_strides(shape: Sequence[int]) -> list[int]:
    """How far a key moves for one step along the batch, then along each axis."""
    return [prod(shape[axis:]) for axis in range(len(shape) + 1)]


def flatten(coords: np.ndarray, extents: Sequence[int]) -> np.ndarray:
    """Each row's int64 key. The rows must lie in a grid of fewer than 2**63 cells."""
    keys = coords[:, 0].astype(np.int64)
    for column, extent in enumerate(extents[1:], 1):
        keys *= extent
        np.add(keys, coords[:, column], out=keys, dtype=np.int64, casting="unsafe")
    return keys


def unflatten(keys: np.ndarray, extents: Sequence[int]) -> np.ndarray:
    """The int32 rows that `keys` stand for."""
    coords = np.empty((len(keys), len(extents)), np.int32)
    for column in range(len(extents) - 1, 0, -1):
        quotient = keys // max(extents[column], 1)  # Several times faster than divmod.
        coords[:, column] = keys - quotient * extents[column]
        keys = quotient
    coords[:, 0] = keys
    return coords


def sort_keys(
    keys: np.ndarray, rows: np.ndarray | None = None, in_runs: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Non-negative int64 keys in ascending order, and their rows, in order among equal keys.

    `rows` ascend, and default to the keys' places. Keys `in_runs` are a few ascending lists, end to end,
    which are merged. That is five times as fast where NumPy's vectorised sort is slow, as on AMD's Zen 4.
    """
    if rows is None:
        rows = np.arange(len(keys), dtype=np.min_scalar_type(-len(keys) - 1))
    row_bits = int(rows[-1]).bit_length() if len(rows) else 0
    if int(keys.max(initial=0)).bit_length() + row_bits > 63:
        order = np.argsort(keys, kind="stable")
        return keys[order], rows[order].astype(np.int64, copy=False)
    # Sorting values is vectorised and argsort is not, so carry the row in the low bits.
    packed = keys << row_bits
    packed |= rows
    packed.sort(kind="stable" if in_runs else None)
    order = packed & ((1 << row_bits) - 1)
    packed >>= row_bits
    return packed, order


def run_starts(ordered: np.ndarray) -> np.ndarray:
    """True where a sorted array's value differs from the one before."""
    starts = np.empty(len(ordered), bool)
    starts[:1] = True
    np.not_equal(ordered[1:], ordered[:-1], out=starts[1:])
    return starts


def runs_of(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal values starts in a sorted array, and its length."""
    starts = run_starts(ordered).nonzero()[0]
    lengths = np.empty_like(starts)
    np.subtract(starts[1:], starts[:-1], out=lengths[:-1])
    lengths[-1:] = len(ordered) - starts[-1:]
    return starts, lengths


def run_numbers(starts: np.ndarray, total: int) -> np.ndarray:
    """The run that each of `total` places is in. `numpy.repeat` is slower for short runs."""
    numbers = np.zeros(total, np.intp)
    numbers[starts[1:]] = 1
    return numbers.cumsum(out=numbers)


def rank_keys(keys: np.ndarray, in_runs: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys in ascending order, and each key's int32 position among them."""
    ordered, order = sort_keys(keys, in_runs=in_runs)
    starts = run_starts(ordered)
    ranks = np.empty(len(keys), np.int32)
    ranks[order] = np.cumsum(starts, dtype=np.int32)
    ranks -= 1
    return ordered.compress(starts), ranks
