"""What the values in a file with no header say about their own type and the width of their rows."""

import numpy as np

WIDTHS = range(3, 11)
SAMPLE_VALUES = 1024


def _are_plausible(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (values == 0) | ((np.abs(values) > 1e-15) & (np.abs(values) < 1e15))


def other_type(sample: np.ndarray) -> str | None:
    """The type that float32 values plainly are instead: "" if it is unknown, None if they may be float32."""
    bits = sample.view("<u4")
    is_wild = ~(_are_plausible(sample) | np.isnan(sample) | np.isinf(sample))
    if len(sample) >= 12 and not len(sample) % 2:
        doubles, low = (
            sample.view("<f8"),
            bits[::2],
        )  # a double's low half is noise, or zeros if it was single
        is_padding = not (low << 3).any() and len(np.unique(bits[1::2])) > 3
        if (_are_plausible(doubles) | np.isnan(doubles)).mean() > 0.95 and (
            is_wild[::2].mean() > 0.3 or is_padding
        ):
            return "float64"
    if (
        len(sample) < 12 or is_wild.sum() <= 0.4 * (sample != 0).sum()
    ):  # a packed colour is one column in four
        return None
    return "int32" if (np.abs(sample.view("<i4").astype(float)) < 2**23).all() else ""


def _ranks(values: np.ndarray) -> np.ndarray:
    """Each value's rank, shared between equal ones, scaled to a mean of 0 and a variance of 1."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - counts / 2)[inverse] - len(values) / 2
    return ranks / (ranks.std() or 1)


def other_width(sample: np.ndarray, usual: int, fitting: list[int]) -> int | None:
    """The one of the `fitting` widths that the values plainly have in place of the `usual` one.

    Read at the right width, each column keeps to its own sizes, and so explains much of the variance of the
    values' ranks. At another width the columns are mixed, and explain little.
    """
    if not (others := [width for width in fitting if width != usual]) or len(sample) < 24:
        return None
    ranks = np.stack([_ranks(sample), _ranks(np.abs(sample))])

    def explained(width: int) -> float:
        rows = ranks[:, : len(sample) // width * width].reshape(2, -1, width)
        return float((rows.mean(1) ** 2).mean())

    if (own := explained(usual)) > 0.5:  # no other width can double that
        return None
    shares = {width: explained(width) for width in others}
    best = next(width for width in others if shares[width] >= 0.8 * max(shares.values()))
    by_chance = (2 * best + 16) / len(sample)
    return best if shares[best] > max(2 * own, own + max(0.1, by_chance)) else None
