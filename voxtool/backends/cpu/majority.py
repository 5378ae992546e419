"""The most frequent value of each group. cuda/groups/majority.cu does the same."""

import numpy as np

from voxtool.backends.cpu.keys import run_starts

_SMALL_SPAN = 1 << 16


def _ranked(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ascending candidates that include all the values, and each value's place among them."""
    if values.dtype.kind in "iu" and (span := int(values.max()) - int(low := values.min())) < _SMALL_SPAN:
        ranks = np.subtract(values, low, dtype=np.int32, casting="unsafe")
        return np.arange(span + 1).astype(values.dtype) + low, ranks
    comparable = values if values.dtype.kind in "biu" else values.astype(np.float64)
    distinct, ranks = np.unique(comparable, return_inverse=True)  # Every NaN is one value, and the largest.
    return distinct.astype(values.dtype), ranks


def majority(
    values: np.ndarray, groups: np.ndarray, starts: np.ndarray, ignored: int | None = None
) -> np.ndarray:
    """Each group's most frequent value, the smallest on a tie. `ignored` wins only where it is alone.

    `values` are in the order of their `groups`, whose runs begin at `starts`.
    """
    winners = values.take(starts)
    # Most groups are unanimous, and need no count.
    disputed = np.zeros(len(starts), bool)
    disputed[groups[1:].compress((values[1:] != values[:-1]) & (groups[1:] == groups[:-1]))] = True
    voting = disputed.take(groups)
    if ignored is not None:
        voting &= values != ignored
    if not len(places := np.flatnonzero(voting)):
        return winners
    values, groups = values.take(places), groups.take(places)
    candidates, ranks = _ranked(values)
    bits = (len(candidates) - 1).bit_length()
    keys: np.ndarray = groups.astype(np.int32 if len(starts) << bits < 2**31 else np.int64)
    keys <<= bits
    keys |= ranks
    keys.sort()
    runs = np.flatnonzero(run_starts(keys))
    # The longest run of a group has the highest score, and among equals the one of the smallest value.
    keys, low_bits = keys.take(runs), (1 << bits) - 1
    scores = np.diff(runs, append=len(places))
    scores <<= bits
    scores -= keys & low_bits
    firsts = np.flatnonzero(run_starts(keys >> bits))
    winners[keys.take(firsts) >> bits] = candidates.take(-np.maximum.reduceat(scores, firsts) & low_bits)
    if values.dtype.kind not in "biu":  # Of 0.0 and -0.0, the first stays: backwards, it is stored last.
        zeros = np.flatnonzero((values == 0) & (winners.take(groups) == 0))[::-1]
        winners[groups.take(zeros)] = values.take(zeros)
    return winners
