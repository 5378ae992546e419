"""Pooling, broadcasts and instance normalization, against loops over the frames in float64."""

import numpy as np
import pytest

import voxtool
from tests.helpers.reference import dtype_named

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
CASES = {
    "shuffled": (700, 5, 8, "float32", False),
    "long frames": (5000, 3, 8, "float32", True),
    "one frame": (900, 1, 3, "float64", True),
    "many frames": (500, 260, 3, "float64", False),
    "wide": (20, 3, 259, "float64", False),
    "half": (600, 4, 24, "float16", True),
    "brain": (300, 3, 5, "bfloat16", False),
    "no rows": (0, 2, 8, "float32", True),
}


class Case:
    """Rows with negative cells, of which frame 1 has none."""

    def __init__(self, backend, rows, frames, channels, dtype, in_order):
        rng = np.random.default_rng(rows)
        self.frames, self.dtype, self.backend = frames, dtype_named(dtype), backend
        self.frame_of = rng.choice([each for each in range(frames) if each != 1], rows)
        self.frame_of = np.sort(self.frame_of) if in_order else self.frame_of
        self.coords = backend.put(np.column_stack([self.frame_of, rng.integers(-9, 9, (rows, 2))]))
        self.x, self.dy, self.own = (
            rng.normal(1, 2, (count, channels)).astype(self.dtype).astype(float)
            for count in (rows, rows, frames)
        )

    def put(self, *arrays):
        return [self.backend.put(array, self.dtype) for array in arrays]

    def each_frame(self, function, values):
        parts = (values[self.frame_of == frame] for frame in range(self.frames))
        return np.array(
            [function(part, axis=0) if len(part) else np.zeros(values.shape[1]) for part in parts]
        )

    def check(self, found, expected, dtype=None):
        found = self.backend.get(found)
        assert (found.dtype, found.shape) == (dtype or self.dtype, expected.shape)
        bound = TOLERANCES[self.dtype.name] * abs(expected).max(initial=1)
        np.testing.assert_allclose(found.astype(float), expected, rtol=0, atol=bound)


@pytest.fixture(params=CASES)
def case(request, backend):
    return Case(backend, *CASES[request.param])


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_pooling(case, reduce):
    x = np.round(case.x) - 9 if reduce == "max" else case.x  # Values tie, and most maxima are negative.
    expected = case.each_frame(getattr(np, reduce), x)
    case.check(
        voxtool.pool_frames(case.coords, *case.put(x), reduce=reduce, batch_size=case.frames), expected
    )
    takes_part = x == expected[case.frame_of] if reduce == "max" else np.ones_like(x)
    sharers = 1 if reduce == "sum" else case.each_frame(np.sum, takes_part)[case.frame_of]
    found = voxtool.pool_frames_gradient(case.coords, *case.put(x, case.own), reduce=reduce)
    case.check(found, takes_part * case.own[case.frame_of] / sharers)


@pytest.mark.parametrize("operation", ["add", "multiply"])
def test_broadcasts(case, operation):
    x, own, dy = case.put(case.x, case.own, case.dy)
    spread, multiplies = case.own[case.frame_of], operation == "multiply"
    case.check(
        voxtool.broadcast(case.coords, x, own, operation=operation), getattr(np, operation)(case.x, spread)
    )
    found = voxtool.broadcast_gradients(case.coords, x, own, dy, operation=operation)
    case.check(found.features, case.dy * spread**multiplies)
    case.check(found.per_frame, case.each_frame(np.sum, case.dy * case.x**multiplies))


def normalized(case, x, eps=1e-3):
    mean, variance = (case.each_frame(function, x)[case.frame_of] for function in (np.mean, np.var))
    return (x - mean) / np.sqrt(variance + eps), 1 / np.sqrt(variance + eps)


def test_instance_norm(case):
    weight, bias = np.linspace(-1, 2, 2 * case.x.shape[1]).reshape(2, -1)
    (unit, scale), (x, dy) = normalized(case, case.x), case.put(case.x, case.dy)
    options = {"eps": 1e-3, "batch_size": case.frames}
    case.check(voxtool.instance_norm(case.coords, x, **options), unit)
    case.check(voxtool.instance_norm(case.coords, x, weight, bias, **options), unit * weight + bias)
    found = voxtool.instance_norm_gradients(case.coords, x, dy, weight, **options)
    level, tilt = (case.each_frame(np.mean, each)[case.frame_of] for each in (case.dy, case.dy * unit))
    case.check(found.features, weight * scale * (case.dy - level - unit * tilt))
    wide = np.float64 if case.dtype == np.float64 else np.float32
    case.check(found.weight, (case.dy * unit).sum(0), wide)
    case.check(found.bias, case.dy.sum(0), wide)


def test_the_gradient_of_instance_norm_is_its_slope(backend):
    case = Case(backend, 30, 3, 3, "float64", False)
    step = 1e-6 * np.random.default_rng(1).normal(size=case.x.shape)
    rise = (case.dy * (normalized(case, case.x + step)[0] - normalized(case, case.x - step)[0])).sum()
    found = voxtool.instance_norm_gradients(case.coords, *case.put(case.x, case.dy), eps=1e-3).features
    assert (backend.get(found) * 2 * step).sum() == pytest.approx(rise, rel=1e-6)


@pytest.mark.parametrize("first", [1000.0, 0.0], ids=["like the rest", "far off"])
def test_a_large_mean_does_not_swamp_the_variance(backend, first):
    case = Case(backend, 6000, 1, 8, "float32", True)
    x = np.float32(1000 + case.x).astype(float)
    x[0] = first
    found, expected = (
        backend.get(voxtool.instance_norm(case.coords, *case.put(x), eps=1e-3)),
        normalized(case, x)[0],
    )
    np.testing.assert_allclose(found.std(axis=0, dtype=float), expected.std(axis=0), rtol=2e-6)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_result_brings_its_features_and_frames_and_a_nan_stays_in_its_frame(backend):
    points = np.float32([[0, 0, 0, 1], [3, 0, 0, np.nan], [0, 0, 0, 5], [0, 2, 0, 7]])
    voxels = voxtool.voxelize(backend.put(points), 1, batch=backend.put([0, 0, 1, 1]), batch_size=3)
    for reduce, middle in (("max", 7), ("mean", 6)):
        found = backend.get(voxtool.pool_frames(voxels, reduce=reduce))
        np.testing.assert_array_equal(found[:, 3], [np.nan, middle, 0])


def test_frames_alone_and_integer_features(backend):
    found = backend.get(voxtool.pool_frames(backend.put([2, 0, 2], "u1"), backend.put([[1], [4], [2]])))
    np.testing.assert_array_equal(found, np.array([[4], [0], [1.5]]), strict=True)


@pytest.mark.parametrize("frame", [-1, 2, 2**40])
def test_a_frame_out_of_range_is_refused(backend, frame):
    coords, x = backend.put([[0, 0], [frame, 0]]), backend.put(np.ones((2, 8), np.float32))
    calls = [
        lambda: voxtool.pool_frames(coords, x, batch_size=2),
        lambda: voxtool.pool_frames(coords, x, batch_size=1),
        lambda: voxtool.pool_frames_gradient(coords, x, x, reduce="sum"),
        lambda: voxtool.broadcast(coords, x, x),
        lambda: voxtool.instance_norm(coords, x, batch_size=2),
    ]
    for call in calls:
        with pytest.raises(voxtool.DataError, match=f"Row 1 is in frame {frame}"):
            call()


ROWS, X = np.zeros((3, 2), int), np.ones((3, 4))
SLIPS = {
    "features": (lambda: voxtool.pool_frames(ROWS, X[:2]), r"\[3, any\], not \[2, 4\]"),
    "no features": (lambda: voxtool.pool_frames(ROWS), "not None"),
    "float frames": (lambda: voxtool.pool_frames(X, X), "integers"),
    "reduction": (lambda: voxtool.pool_frames(ROWS, X, reduce="min"), "mean, sum, max"),
    "channels": (lambda: voxtool.broadcast(ROWS, X, X[:, :1]), r"per_frame must have the shape \[any, 4\]"),
    "no frames": (lambda: voxtool.broadcast(ROWS, X, X[:0]), "there are 0 frames"),
    "weight": (lambda: voxtool.instance_norm(ROWS, X, X[:1]), r"weight must have the shape \[4\]"),
    "eps": (lambda: voxtool.instance_norm(ROWS, X, eps=-1), "eps is -1"),
}


@pytest.mark.parametrize("name", SLIPS)
def test_slips_are_refused(name):
    with pytest.raises(voxtool.VoxtoolError, match=SLIPS[name][1]):
        SLIPS[name][0]()


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_many_rows_give_the_same_bits_on_every_run():
    from tests.helpers.backend import Backend

    case = Case(Backend("cuda"), 400_000, 7, 32, "float32", False)
    x, dy = case.put(case.x, case.dy)
    case.check(voxtool.instance_norm(case.coords, x, eps=1e-3), normalized(case, case.x)[0])
    runs = [voxtool.instance_norm_gradients(case.coords, x, dy) for _ in range(4)]
    assert len({b"".join(case.backend.get(each).tobytes() for each in run) for run in runs}) == 1
