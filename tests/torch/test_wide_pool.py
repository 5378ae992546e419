"""Pools with more offsets than a rulebook may have."""

import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed

torch, sp = OnFirstUse("torch"), OnFirstUse("voxtool.torch")
layers = OnFirstUse("tests.helpers.sparse_layers")
pytestmark = installed("torch")

POOLS = {
    "mean": lambda *settings: sp.SparseAvgPool3d(*settings),
    "maximum": lambda *settings: sp.SparseMaxPool3d(*settings),
    "true maximum": lambda *settings: sp.SparseMaxPool3d(*settings, true_maximum=True),
}


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("settings", [(2,), (3, 2, 1), ((4, 1, 3), (1, 3, 2), (3, 0, 2), (2, 1, 3))])
def test_it_agrees_with_a_pool_that_has_a_rulebook(kind, settings, device, monkeypatch):
    def step():
        x = layers.sparse(layers.voxels(repeats=30), 3, device)
        y = POOLS[kind](*settings)(x.replace_feature(x.features + (x.features.round() - x.features).detach()))
        features = y.features.mul_(2)  # The rounding makes ties, and this is a change in place.
        return y.indices, torch.tensor(y.spatial_shape), features, *layers.gradients(features, [x.features])

    expected = step()
    monkeypatch.setattr("voxtool.torch.pool.MAX_OFFSETS", 1)
    layers.assert_all_close(step(), expected, 1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_pool_over_a_whole_grid(dtype, device):
    shape = [41, 1600, 1408]
    x = layers.sparse(layers.voxels(count=3000, shape=shape), 3, device, getattr(torch, dtype), shape)
    for kind, whole in (("true maximum", sp.SparseGlobalMaxPool()), ("mean", sp.SparseGlobalAvgPool())):
        y = POOLS[kind](shape)(x)
        assert (y.indices.tolist(), y.spatial_shape) == ([[0, 0, 0, 0], [1, 0, 0, 0]], [1, 1, 1])
        assert y.features.dtype == x.features.dtype
        layers.assert_close(y.dense().flatten(1), whole(x), x.features.dtype)
    empty = sp.SparseMaxPool3d(shape)(x.select_by_index(slice(0))).dense()
    empty.sum().backward()
    assert empty.tolist() == torch.zeros(2, 3, 1, 1, 1).tolist()


def test_it_compiles_with_a_break_and_is_not_frozen():
    pool, x = sp.SparseMaxPool3d(20), layers.sparse(layers.voxels(shape=[40] * 3), 3, shape=[40] * 3)
    assert torch.equal(torch.compile(pool, backend="eager")(x).features, pool(x).features)
    with pytest.raises(voxtool.VoxtoolError, match="more than 4,096 offsets"):
        sp.freeze(pool.eval(), x)
