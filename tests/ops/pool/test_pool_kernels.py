"""The pooling kernels on a table in which some rows read nothing, and some values tie."""

import numpy as np
import pytest

import voxtool
from tests.helpers.backend import Backend
from tests.helpers.oracle import random_voxels

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("channels", [3, 8])
def test_reductions_and_the_gradient_of_a_first_maximum(channels):
    from voxtool.backends.cuda import runtime
    from voxtool.ops.conv.cuda.plans import TableView
    from voxtool.ops.pool import cuda

    rng, backend = np.random.default_rng(0), Backend("cuda")
    coords, cells = random_voxels(rng, 60, 1, (9, 9)), random_voxels(rng, 80, 1, (14, 9))
    book = voxtool.rulebook(coords, 9, kernel=3, padding=1, onto=cells, layout="table")
    x, dy = (np.float32(rng.integers(-4, 0, (len(rows), channels))) for rows in (coords, cells))
    x[5, 0] = np.nan
    reads = [column[column >= 0] for column in book.pair_fwd.T]
    assert min(map(len, reads)) == 0
    arrays = [backend.put(each) for each in (book.pair_fwd, book.pair_bwd, x, dy, dy, x, dy)]
    forward, backward, values, gradient, pooled, dx, winners = (each.data.ptr for each in arrays)
    tables = TableView(forward, len(dy), len(x), len(dy)), TableView(backward, len(x), len(dy), len(x))

    for reduction, function in {"sum": np.sum, "mean": np.mean, "first_maximum": np.max}.items():
        cuda.pool(runtime.stream(), reduction, "float32", tables[0], (9, channels), values, pooled)
        expected = [function(x[rows], axis=0) if len(rows) else np.zeros(channels) for rows in reads]
        np.testing.assert_allclose(backend.get(arrays[4]), expected, rtol=1e-6)

    cuda.first_maximum_gradient(
        runtime.stream(), "float32", tables, (9, channels), values, gradient, dx, winners
    )
    expected = np.zeros_like(x)
    for rows, own in zip(reads, dy, strict=True):
        if len(rows):
            expected[rows[x[rows].argmax(axis=0)], range(channels)] += own
    np.testing.assert_array_equal(backend.get(arrays[5]), expected)
