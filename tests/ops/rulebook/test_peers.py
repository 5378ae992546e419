"""Bit for bit against Paddle, and pair for pair against spconv."""

import numpy as np
import pytest

import voxtool
from tests.helpers.oracle import random_voxels

pytestmark = pytest.mark.peer


def random_layer(seed, subm, dilate):
    rng = np.random.default_rng(seed)
    shape = rng.integers(9, 15, 3).tolist()
    options = {
        "kernel": (rng.choice([1, 3, 5], 3) if subm else rng.integers(1, 4, 3)).tolist(),
        "stride": [1] * 3 if subm else rng.integers(1, 4, 3).tolist(),
        "padding": rng.integers(0, 3, 3).tolist(),
        "dilation": rng.integers(1, 3, 3).tolist() if dilate else [1] * 3,
    }
    return random_voxels(rng, 400, 2, shape), shape, options


@pytest.mark.parametrize("seed", range(12))
def test_the_paddle_layout_is_paddles(backend, seed):
    paddle = pytest.importorskip("paddle")
    subm = seed % 2 == 1
    coords, shape, options = random_layer(seed, subm, dilate=not subm)
    coords = coords.astype(np.int64 if seed % 3 else np.int32)
    if subm:  # Paddle is right only on sorted rows.
        coords = np.unique(coords, axis=0)

    x = paddle.sparse.sparse_coo_tensor(coords.T, np.ones((len(coords), 1), "f4"), (2, *shape, 1))
    weight, saved = paddle.ones([*options["kernel"], 1, 1]), []
    weight.stop_gradient = False
    with paddle.autograd.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    ):
        geometry = (options["padding"], options["dilation"], options["stride"])
        out = paddle._C_ops.sparse_conv3d(x, weight, *geometry, 1, subm, "")

    book = backend.get(voxtool.rulebook(backend.put(coords), shape, subm=subm, layout="paddle", **options))
    np.testing.assert_array_equal(book.rulebook, saved[-2].numpy(), strict=True)
    np.testing.assert_array_equal(book.counter, saved[-1].numpy(), strict=True)
    np.testing.assert_array_equal(book.out_indices, out.indices().numpy(), strict=True)


def by_coordinate(pair, out_indices):
    return {
        (offset, source, tuple(out_indices[target]))
        for offset in range(pair.shape[1])
        for source, target in pair[:, offset].T.tolist()
        if source >= 0
    }


@pytest.mark.parametrize("seed", range(12))
def test_the_pairs_are_spconvs(backend, seed):
    torch = pytest.importorskip("torch")
    ops = pytest.importorskip("spconv.pytorch.ops")
    if backend.name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    subm, transposed = seed % 3 == 1, seed % 3 == 2
    coords, shape, options = random_layer(seed, subm, dilate=not transposed)  # spconv ignores that dilation.

    rows = torch.from_numpy(coords).to(backend.name)
    out_indices, pair, _ = ops.get_indice_pairs(
        rows, 2, shape, ops.ConvAlgo.Native, *options.values(), [0] * 3, subm, transposed
    )
    modes = {"subm": subm, "transposed": transposed}
    book = backend.get(voxtool.rulebook(backend.put(coords), shape, layout="spconv", **modes, **options))
    assert sorted(book.out_indices.tolist()) == sorted(out_indices.tolist())
    assert book.pair.shape == pair.shape
    assert by_coordinate(book.pair, book.out_indices.tolist()) == by_coordinate(
        pair.cpu().numpy(), out_indices.tolist()
    )
