"""float32 keeps its precision at any magnitude, although tensor cores multiply it in parts."""

import numpy as np
import pytest

import voxtool
from tests.helpers.scenes import shell

CHANNELS = [(8, 16), (32, 32), (64, 96)]
MOST = np.finfo(np.float32).max


@pytest.fixture(scope="module")
def book():
    coords, _, shape = shell(7)
    return voxtool.rulebook(coords, shape, kernel=(1, 3, 3), subm=True, layout="table")


def results(backend, book, *arrays):
    features, weights, gradient = (backend.put(array.astype(np.float32)) for array in arrays)
    found = (
        voxtool.conv(features, weights, book).features,
        *voxtool.conv_gradients(features, weights, book, gradient),
    )
    return [backend.get(array) for array in found]


def by_definition(book, *arrays):
    features, weights, gradient = (array.astype(np.float32).astype(np.float64) for array in arrays)
    found = np.zeros_like(gradient), np.zeros_like(features), np.zeros_like(weights)
    for k, sources in enumerate(book.pair_fwd):
        (targets,) = np.nonzero(sources >= 0)
        found[0][targets] += np.einsum("ri,io->ro", features[sources[targets]], weights[k])
        found[1][sources[targets]] += np.einsum("ro,io->ri", gradient[targets], weights[k])
        found[2][k] = np.einsum("ri,ro->io", features[sources[targets]], gradient[targets])
    return found


def normal(book, channels):
    rng, rows = np.random.default_rng(0), book.num_inputs
    return [rng.normal(size=shape) for shape in ((rows, channels[0]), (9, *channels), (rows, channels[1]))]


def powers(rng, limit, *shape):
    return 10 ** rng.uniform(-limit, limit, shape)


def each_value(rng, features, weights, gradient):
    return features * powers(rng, 30, *features.shape), weights, gradient * powers(rng, 4, *gradient.shape)


def all_three(rng, *arrays):
    return [array * powers(rng, 15, *array.shape) for array in arrays]


def rows_that_cancel(rng, features, weights, gradient):
    """A row's gradient is as small as its features are large."""
    scale = powers(rng, 17, len(features), 1)
    return features * scale, weights, gradient / scale


def channels_that_cancel(rng, features, weights, gradient):
    scale = powers(rng, 30, features.shape[1])
    return features * scale, weights / scale[:, None], gradient


def constants(rng, *arrays):
    """Every product then errs in the same way. This value lies halfway between two of each shorter type."""
    return [np.full_like(array, 1 + 2**-8 + 2**-11 + 2**-20) for array in arrays]


def largest(rng, features, weights, gradient):
    return np.sign(features) * MOST, weights * 1e-20, gradient * 1e-20


@pytest.mark.parametrize("channels", CHANNELS, ids=str)
@pytest.mark.parametrize(
    "scaled", [each_value, all_three, rows_that_cancel, channels_that_cancel, constants, largest]
)
def test_each_result_is_precise_whatever_the_magnitudes(backend, book, channels, scaled):
    arrays = scaled(np.random.default_rng(1), *normal(book, channels))
    sizes = by_definition(book, *map(abs, arrays))
    for found, expected, size in zip(
        results(backend, book, *arrays), by_definition(book, *arrays), sizes, strict=True
    ):
        assert (abs(found - expected) <= 1e-5 * size).all()


@pytest.mark.parametrize("channels", CHANNELS, ids=str)
def test_an_infinity_keeps_its_sign_and_a_nan_its_place(backend, book, channels):
    features, _, gradient = arrays = normal(book, channels)
    features[[3, 40, 90], [0, 1, 2]] = gradient[[9, 60, 120], [2, 1, 0]] = np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        ours, exact = results(backend, book, *arrays), by_definition(book, *arrays)
    for found, expected in zip(ours, exact, strict=True):
        assert np.isinf(expected).any()
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_small_integers_are_exact(backend, book):
    arrays = [np.rint(array * 30) for array in normal(book, (32, 32))]
    for found, expected in zip(results(backend, book, *arrays), by_definition(book, *arrays), strict=True):
        np.testing.assert_array_equal(found, expected)
