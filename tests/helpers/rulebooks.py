"""The usual layers, and one rulebook against the oracle."""

import numpy as np
import pytest

import voxtool
from tests.helpers.oracle import assert_arrays, brute_force_rulebook, in_layout

MODES = {
    "submanifold": {"kernel": 3, "subm": True},
    "strided": {"kernel": 3, "stride": 2, "padding": 1},
    "pooling": {"kernel": 2, "stride": 2},
    "transposed": {"kernel": 3, "stride": 2, "padding": 1, "transposed": True, "output_padding": 1},
    "submanifold-5": {"kernel": 5, "subm": True},
}
SEARCHED = {
    "parents": {"kernel": 3, "stride": 2, "parents": True},
    "filled-parents": {"kernel": 2, "stride": 2, "parents": True},
    "even": {"kernel": (2, 3, 4), "subm": True},
    "cross": {"kernel": 3, "subm": True, "cross": True},
    "transposed-cross": {"kernel": 3, "stride": 2, "padding": 1, "transposed": True, "cross": True},
}
each_mode = pytest.mark.parametrize("options", MODES.values(), ids=MODES)


def check(backend, coords, shape, options, layout="pairs"):
    expected = brute_force_rulebook(coords, shape, **options)
    if expected is None:
        with pytest.raises(voxtool.DataError, match="on axis"):
            voxtool.rulebook(backend.put(coords), shape, **options)
        return None
    book = voxtool.rulebook(backend.put(coords), shape, layout=layout, **options)
    assert_arrays(backend.get(book), in_layout(expected, layout, coords.dtype == np.int64))
    assert (book.out_shape, book.num_pairs) == (expected.out_shape, expected.offsets[-1])
    return book, expected


def sorted_rows(coords):
    return coords[np.lexsort(coords.T[::-1])]
