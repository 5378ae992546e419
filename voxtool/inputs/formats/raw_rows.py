"""What the values in a file with no header say about their own type and the width of their rows."""

import numpy as np

WIDTHS = range(3, 17)
SAMPLE_VALUES = 1024


def _are_plausible(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (values == 0) | ((np.abs(values) > 1e-15) & (np.abs(values) < 1e15))


def _look_like_doubles(sample: np.ndarray, wild_share: float) -> bool:
    """A double's low half is noise, or all but its top three bits are zero if it was once a single."""
    doubles, (low, high) = sample.view("<f8"), sample.view("<u4").reshape(-1, 2).T
    if (_are_plausible(doubles) | np.isnan(doubles)).mean() <= 0.95:
        return False
    return bool(wild_share > 0.3 or (not (low << 3).any() and len(np.unique(high)) > 3))


def other_type(sample: np.ndarray, width: int) -> str | None:
    """The type that float32 values plainly are instead: "" if it is unknown, None if they may be float32.

    `sample` starts at a row of `width`. Columns after x, y and z may hold packed colours, ticks or padding.
    """
    if len(sample) < 12:
        return None
    is_wild = ~(_are_plausible(sample) | np.isnan(sample) | np.isinf(sample))
    is_axis = np.arange(len(sample)) % width < 3
    if not len(sample) % 2 and _look_like_doubles(sample, is_wild[::2][is_axis[::2]].mean()):
        return "float64"
    if is_wild[is_axis].sum() <= 0.4 * (sample[is_axis] != 0).sum():
        return None
    return "int32" if (np.abs(sample.view("<i4").astype(float)) < 2**23).all() else ""


def _ranks(values: np.ndarray) -> np.ndarray:
    """Each value's rank, shared between equal ones, scaled to a mean of 0 and a variance of 1."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - counts / 2)[inverse] - len(values) / 2
    return ranks / (ranks.std() or 1)


def _explained(ranks: np.ndarray, width: int) -> float:
    """The share of the variance of the values' ranks that their columns explain, in rows of `width`.

    Read at the right width, each column keeps to its own sizes, and so explains much. At another width the
    columns are mixed, and explain little.
    """
    rows = ranks[:, : ranks.shape[1] // width * width].reshape(2, -1, width)
    return float((rows.mean(1) ** 2).mean())


def likely_width(sample: np.ndarray, usual: int, fitting: list[int]) -> int | None:
    """The `usual` width, or the one of the `fitting` ones that the values plainly have in its place.

    None if all the columns are alike, so that nothing speaks for any width.
    """
    if not (others := [width for width in fitting if width != usual]) or len(sample) < 24:
        return usual
    ranks = np.stack([_ranks(sample), _ranks(np.abs(sample))])
    if (own := _explained(ranks, usual)) > 0.5 or not ranks.any():  # no other width can double that
        return usual
    shares = {width: _explained(ranks, width) for width in others}
    most = max(shares.values())  # A multiple of the true width explains as much, and by chance a little more.
    best = next(width for width in others if shares[width] >= max(0.8 * most, most - 40 / len(sample)))

    def by_chance(width: int) -> float:
        return (2 * width + 16) / len(sample)

    if shares[best] > max(2 * own, own + max(0.1, by_chance(best))):
        return best
    return usual if own > min(by_chance(usual), 0.15) else None
