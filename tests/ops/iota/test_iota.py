import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import voxtool


@pytest.mark.parametrize("dtype", [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)])
@settings(max_examples=20)
@given(n=st.integers(0, 5000), data=st.data())
def test_any_values_that_fit(backend, dtype, n, data):
    limits = np.iinfo(dtype)
    start, gaps = data.draw(st.integers(limits.min, limits.max)), max(n - 1, 1)
    step = data.draw(st.integers(-((start - limits.min) // gaps), (limits.max - start) // gaps))
    values = backend.get(voxtool.iota(n, start, step, dtype, backend.name))
    np.testing.assert_array_equal(values, np.array([start + i * step for i in range(n)], dtype), strict=True)


def test_the_whole_range_of_a_type(backend):
    assert backend.get(voxtool.iota(256, 127, -1, "int8", backend.name)).tolist() == list(
        range(127, -129, -1)
    )


def test_defaults():
    np.testing.assert_array_equal(voxtool.iota(3), np.array([0, 1, 2], np.int64), strict=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n": -1}, voxtool.OptionError, "at least 0"),
        ({"n": 2, "step": 0.5}, voxtool.OptionError, "whole number"),
        ({"n": 2, "dtype": "float32"}, voxtool.OptionError, "integers"),
        ({"n": 129, "dtype": "int8"}, voxtool.OptionError, "0 to 128 do not fit"),
        ({"n": 2, "start": -1, "dtype": "uint64"}, voxtool.OptionError, "do not fit"),
        ({"n": 2**45}, voxtool.LimitError, "memory"),
        ({"n": 2**70, "step": 0}, voxtool.LimitError, "memory"),
        ({"n": 2, "device": "tpu"}, voxtool.OptionError, "Unknown device"),
    ],
)
def test_bad_input(backend, options, error, message):
    with pytest.raises(error, match=message):
        voxtool.iota(**{"device": backend.name, **options})
