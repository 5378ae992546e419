"""Each way in which the CPU multiplies a layer's pairs gives the definition's answers, on any processor."""

import pytest

from tests.helpers.optional import OnFirstUse, installed

torch, sp, layers = map(OnFirstUse, ("torch", "voxtool.torch", "tests.helpers.sparse_layers"))
pytestmark = installed("torch")


@pytest.fixture(params=["mkl", "onednn"])
def library(request, monkeypatch):
    monkeypatch.setattr("voxtool.torch.engines.products._is_amd_with_avx512", lambda: request.param != "mkl")
    monkeypatch.setattr("voxtool.torch.engines.products._LEAST_PRODUCTS", 1)


@pytest.fixture(params=["joined", "by offset", "in steps"])
def way(request, monkeypatch):
    monkeypatch.setattr("voxtool.torch.engines.cpu._MOST_JOINED", 1 << 30 if request.param == "joined" else 0)
    if request.param == "in steps":
        monkeypatch.setattr("voxtool.torch.engines.cpu._VALUES_PER_STEP", 1)


@pytest.mark.usefixtures("library", "way")
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("count", [9, 600])
def test_a_layer_and_its_gradients(monkeypatch, stride, count):
    """Nine voxels leave most offsets with no pair, whose gradient must still be written."""
    monkeypatch.setattr(
        "voxtool.torch.engines.cpu.new_sums", lambda shape, like: like.new_full(shape, torch.nan)
    )
    torch.manual_seed(0)
    layer = sp.SubMConv3d(32, 72, 3) if stride == 1 else sp.SparseConv3d(32, 72, 3, 2)
    x = layers.sparse(indices := layers.voxels(0, count), 32)
    definition = layers.Definition(indices, layers.SHAPE, layer)
    exact = layers.exact(x.features, layer.weight, layer.bias)
    expected = layers.convolve(definition.triples, len(definition.indices), *exact)
    layers.assert_all_close(layers.step(layer, x), [expected, *layers.gradients(expected, exact)], 1e-5)


@pytest.mark.usefixtures("library", "way")
def test_a_nan_reaches_only_its_neighbours():
    layer, x = sp.SubMConv3d(32, 72, 3), layers.sparse(indices := layers.voxels(0, 600), 32)
    x.features.data[0, 0] = torch.nan
    triples = [each for each in layers.Definition(indices, layers.SHAPE, layer).triples if each[1] == 0]
    output, _, of_weight, _ = layers.step(layer, x)
    assert output.isnan().any(1).nonzero()[:, 0].tolist() == sorted(row for _, _, row in triples)
    assert of_weight.flatten(1, -2).isnan().any(0).nonzero().tolist() == sorted([k, 0] for k, _, _ in triples)
