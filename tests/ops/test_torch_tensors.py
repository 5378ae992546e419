"""CUDA tensors go in as they are, and give what the same NumPy arrays give."""

import numpy as np
import pytest

import voxtool
from tests.ops.reference import assert_same_bits, dtype_named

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
