"""CUDA tensors go in as they are, and give what the same NumPy arrays give."""

import numpy as np
import pytest

import voxtool
from tests.helpers.reference import assert_same_bits, dtype_named

pytestmark = pytest.mark.real_gpu


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    return torch


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32"])
def test_every_operation_on_a_side_stream(torch, name):
    rng, dtype = np.random.default_rng(0), dtype_named(name)
    numbers, by_column = rng.integers(-3, 4, (5000, 4)), rng.integers(0, 9, (3, 5000))
    book = voxtool.rulebook(np.stack([np.zeros(5000, int), np.arange(5000)], axis=1), kernel=3, subm=True)

    def results(values, indices):
        return [
            voxtool.coalesce(indices.T, values, reduce="mean").features,
            voxtool.voxelize(values, 2).features,
            voxtool.voxelize(values[:, 1:], 2, batch=indices[0]).features,
            voxtool.nonzero(values.T, values=True).features,
            voxtool.gather(values, indices),
            voxtool.conv(values, values[:12].reshape(3, 4, 4), book).features,
        ]

    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.tensor(numbers, device="cuda").to(getattr(torch, name)).requires_grad_()
        found = results(tensor, torch.tensor(by_column, device="cuda"))
    torch.cuda.synchronize()
    for array, expected in zip(found, results(numbers.astype(dtype), by_column), strict=True):
        assert_same_bits(array.get(), expected)
    assert torch.from_dlpack(found[0]).dtype == tensor.dtype


@pytest.mark.parametrize("layout", ["spconv", "table"])
def test_conv_lists_the_pairs_on_the_stream_that_reads_them(torch, layout):
    def line(voxels):
        rows = np.stack([np.zeros(voxels, int), np.arange(voxels)], axis=1)
        return voxtool.rulebook(torch.tensor(rows, device="cuda"), kernel=3, subm=True, layout=layout)

    first, second, side = line(1000), line(990), torch.cuda.Stream()
    features, weights = torch.ones(1000, 1, device="cuda"), torch.ones(3, 1, 1, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side):  # Loading kernels would wait for every stream.
        voxtool.conv(features, weights, first)
    torch.cuda._sleep(10**8)  # Anything queued on the default stream is now late.
    with torch.cuda.stream(side):
        found = voxtool.conv(features[:990], weights, second).features
    torch.cuda.synchronize()
    assert found.get().ravel().tolist() == [2, *[3] * 988, 2]
