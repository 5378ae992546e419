"""A described model runs as a plan on CuPy alone, and a level knows where its cells lie."""

from fractions import Fraction

import numpy as np
import pytest

import voxtool
from tests.helpers.backend import Backend
from tests.helpers.oracle import random_voxels
from voxtool.core.geometry import Geometry
from voxtool.networks.chain import StepList
from voxtool.networks.model import Concatenation, Convolution, Densifying, Model, Pooling, Value
from voxtool.ops.rulebook import Level, build

SHAPE = (9, 10, 11)


@pytest.mark.gpu
def test_a_plan_needs_no_torch_and_reuses_its_buffers_for_any_frame():
    from voxtool.backends.cuda.rows import strided_rows
    from voxtool.backends.cuda.streams import current_stream
    from voxtool.networks.model.cuda import Plan

    rng, steps, cuda = np.random.default_rng(0), StepList(), Backend("cuda")
    fine = steps.forward("fine", 0, Geometry.create(3, 3, subm=True))
    down = steps.forward("down", 0, Geometry.create(3, 3, 2, 1))
    up, level = steps.inverse("up", down), steps[down].target
    weights, shift = rng.normal(size=(2, 27, 4, 4)).astype("f4"), rng.normal(size=4).astype("f4")
    x, a, coarse, b, joined, dense = (
        Value(number, "float32", 4, *place)
        for number, place in enumerate(
            [(0, (4,)), (0, (4,)), (level, (4,)), (0, (4,)), (0, (12,)), (None, (2, *SHAPE, 12))]
        )
    )
    operations = [
        Convolution(a, x, weights[0], "float32", fine, shift, residual=x, relu=True),
        Pooling(coarse, a, down, "mean"),
        Convolution(b, coarse, weights[1], "float32", up),
        Concatenation(joined, (x, a, b)),
        Densifying(dense, joined, (0, 1, 2, 3, 4)),
    ]
    stream, capacities = current_stream(), {0: 300, level: 400}
    plan = Plan(stream, Model(x, (2, *SHAPE), steps.finished(), operations, [dense]), capacities, capacities)

    cells = random_voxels(rng, 400, 2, SHAPE)
    for count in (300, 20, 301, 150):
        rows, features = (
            rng.permutation(cells)[:count],
            rng.normal(size=(count, 4)).astype("f4"),
        )
        on_gpu = cuda.put(rows, np.int32)
        plan.begin(stream.handle, strided_rows(on_gpu), count)
        plan.features[: min(count, 300)] = cuda.put(features[:300])
        plan.schedule.run(stream.handle)
        if count > 300:
            assert plan.counts(stream) is None
            continue
        books = [
            voxtool.rulebook(rows, SHAPE, batch_size=2, kernel=3, **more)
            for more in ({"subm": True}, {"stride": 2, "padding": 1})
        ]
        assert plan.counts(stream) == {0: count, level: books[1].num_outputs}
        first = np.maximum(voxtool.conv(features, weights[0], books[0]).features + shift + features, 0)
        sums = voxtool.conv(first, np.tile(np.eye(4, dtype="f4"), (27, 1, 1)), books[1]).features
        means = (sums / np.bincount(books[1].rulebook[1])[:, None]).astype("f4")
        expected = np.zeros((2, *SHAPE, 12), "f4")
        expected[tuple(rows.T)] = np.hstack(
            [features, first, voxtool.conv(means, weights[1], books[1].inverse()).features]
        )
        np.testing.assert_allclose(plan.arrays[dense].get(), expected, atol=1e-5 * abs(expected).max())


def test_a_level_has_an_origin_and_a_stride(backend):
    level, found = Level.of(backend.put([[0, 5]], np.int32), 40, 1), []
    layers = [(3, 2, 1, False), (3, 2, 0, False), (2, 3, 0, False), (3, 8, 0, True)]
    for kernel, stride, padding, transposed in layers:
        level = build(level, Geometry.create(1, kernel, stride, padding, transposed=transposed))[1]
        found.append((*level.origin, *level.stride))
    assert found == [(0, 2), (2, 4), (2, 12), (Fraction(1, 2), Fraction(3, 2))]
