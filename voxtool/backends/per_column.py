"""Reducing some columns of the features in one way, and others in another."""

from collections.abc import Sequence
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

from voxtool.backends.arrays import empty_beside
from voxtool.backends.reductions import reduced_dtype
from voxtool.core.results import Array

Reduction = str | tuple[str, ...]
"""One of `REDUCTIONS` for all the features, or one for each column. Results record it as `reduce`."""


def per_column(reduce: str, features: Array, categorical: Sequence[int]) -> Reduction:
    """`reduce`, but the majority for the `categorical` columns."""
    if not categorical:
        return reduce
    each = tuple(
        "majority" if column in categorical else reduce for column in range(prod(features.shape[1:]))
    )
    return each if reduce in each else "majority"


def reduce_groups(groups: Any, features: Array, reduction: Reduction, dtype: np.dtype | None = None) -> Array:
    """Each group's features, on either backend. Neighbouring columns of one reduction go together."""
    if isinstance(reduction, str):
        return groups.reduce(features, reduction, reduced_dtype(features.dtype, reduction, dtype))
    widest = "mean" if "mean" in reduction else reduction[0]
    dtype = reduced_dtype(features.dtype, widest, dtype)
    table = features.reshape(len(features), len(reduction))
    reduced, first = empty_beside(features, (groups.size, len(reduction)), dtype), 0
    for reduce, run in groupby(reduction):
        columns = slice(first, first := first + len(list(run)))
        reduced[:, columns] = reduce_groups(groups, table[:, columns], reduce, dtype)
    return reduced.reshape(groups.size, *features.shape[1:])
