"""The most frequent value of each group. cuda/majority.cu does the same."""

import numpy as np

from voxtool.backends.cpu.keys import run_starts

_SMALL_SPAN = 1 << 31


def _ranked(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Numbers from 0 that order and equal each other as the values do, and a bound on them."""
    if values.dtype.kind in "iu" and (span := int(values.max()) - int(values.min())) < _SMALL_SPAN:
        return np.subtract(values, values.min(), dtype=np.int64, casting="unsafe"), span + 1
    comparable = values if values.dtype.kind in "biu" else values.astype(np.float64)
    distinct, ranks = np.unique(comparable, return_inverse=True)  # Every NaN is one value, and the largest.
    return ranks, len(distinct)


def majority(
    values: np.ndarray, groups: np.ndarray, starts: np.ndarray, ignored: int | None = None
) -> np.ndarray:
    """Each group's most frequent value, the smallest on a tie. `ignored` wins only where it is alone.

    `values` are in the order of their `groups`, whose runs begin at `starts`.
    """
    winners = values.take(starts)
    # Most groups agree with their first value, and need no count.
    disputed = np.zeros(len(starts), bool)
    disputed[groups[values != winners.take(groups)]] = True
    voting = disputed.take(groups)
    if ignored is not None:
        voting &= values != ignored
    if not len(places := np.flatnonzero(voting)):
        return winners
    ranks, bound = _ranked(values.take(places))
    keys = groups.take(places) * bound + ranks
    order = np.argsort(keys, kind="stable")  # Nearly sorted already, which this sort is quick at.
    runs = np.flatnonzero(run_starts(keys.take(order)))
    firsts = places.take(order.take(runs))
    # The longest run of a group has the highest score, and among equals the earliest.
    scores = np.diff(runs, append=len(keys)) << 32 | np.arange(len(runs), 0, -1)
    best = np.maximum.reduceat(scores, np.flatnonzero(run_starts(groups.take(firsts))))
    chosen = firsts.take(len(runs) - (best & 0xFFFFFFFF))
    winners[groups.take(chosen)] = values.take(chosen)
    return winners
