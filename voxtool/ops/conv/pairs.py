"""A rulebook's pairs, which may come from a file and so are never trusted."""

import numpy as np

from voxtool.core.errors import DataError
from voxtool.core.results import Array
from voxtool.ops.rulebook import Rulebook
from voxtool.ops.rulebook.layouts import pair_lists


def unsound() -> DataError:
    """The error for a rulebook that no builder could have made."""
    return DataError(
        "The rulebook names pairs or rows that do not exist, or one row twice under one offset.",
        "Build it again.",
    )


def typed_pairs(book: Rulebook) -> tuple[Array, Array]:
    """`pair_lists`, with their types and shapes checked. Each backend checks their values."""
    pairs, offsets = pair_lists(book)
    if (pairs.dtype, offsets.dtype) != (np.int32, np.int64):
        raise DataError(
            f"The rulebook's pairs are {pairs.dtype} and its offsets {offsets.dtype}, not int32 and int64.",
            "Build it again.",
        )
    if offsets.shape != (len(book.counter) + 1,) or pairs.shape != (2, book.num_pairs):
        raise unsound()
    return pairs, offsets
