"""Grouped layers against dense ones with zeros between the groups, however the model is run."""

import pytest

from tests.helpers.optional import OnFirstUse, installed

torch, sp, layers = (
    OnFirstUse("torch"),
    OnFirstUse("voxtool.torch"),
    OnFirstUse("tests.helpers.sparse_layers"),
)
pytestmark = installed("torch")


def spread(weight, groups):
    """The weight of the dense layer that does the same."""
    per_offset = [torch.block_diag(*each.chunk(groups)) for each in weight.flatten(1, -2).unbind(1)]
    return torch.stack(per_offset, 1)


def check(layer, x, triples):
    y, inputs = layer(x), [x.features, layer.weight, layer.bias]
    assert layer.weight.shape == (layer.out_channels, *layer.kernel_size, layer.in_channels // layer.groups)
    features, weight, bias = exact = layers.exact(*inputs)
    expected = layers.convolve(triples, len(y.features), features, spread(weight, layer.groups), bias)
    layers.assert_all_close(
        [y.features, *layers.gradients(y.features, inputs)],
        [expected, *layers.gradients(expected, exact)],
        x.features.dtype,
    )
    return y.replace_feature(y.features.detach().requires_grad_())


@pytest.mark.parametrize(
    ("name", "settings", "inputs", "outputs", "groups"),
    [
        ("SubMConv3d", (3,), 24, 24, 24),
        ("SubMConv3d", (3,), 32, 32, 4),
        ("SubMConv3d", (1,), 6, 9, 3),
        ("SparseConv3d", (1,), 6, 9, 3),
        ("SparseConv3d", (3, 2, 1), 6, 9, 3),
        ("SparseConvTranspose3d", (2, 2), 3, 6, 3),
    ],
)
def test_layers_and_their_inverses(name, settings, inputs, outputs, groups, device):
    torch.manual_seed(0)
    layer = getattr(sp, name)(inputs, outputs, *settings, groups=groups, indice_key="key").to(device)
    indices = layers.voxels(count=60, repeats=10)
    rule, x = layers.Definition(indices, layers.SHAPE, layer), layers.sparse(indices, inputs, device)
    y = check(layer, x, [(0, row, row) for row in range(len(indices))] if layer.conv1x1 else rule.triples)
    if not layer.subm and not layer.conv1x1:
        inverse = sp.SparseInverseConv3d(outputs, inputs, settings[0], "key", groups=groups)
        check(inverse.to(device), y, rule.inverse_triples)
