"""Reading a layer's rulebook as spconv's pairs, and computing with a rulebook that the caller gives."""

import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed

torch, sp = OnFirstUse("torch"), OnFirstUse("voxtool.torch")
layers, activation = OnFirstUse("tests.helpers.sparse_layers"), OnFirstUse("voxtool.torch.activation")
pytestmark = installed("torch")

MAKERS = {
    "submanifold": lambda library: library.SubMConv3d(4, 6, 3, dilation=(1, 2, 1), indice_key="key"),
    "strided": lambda library: library.SparseConv3d(4, 6, (3, 2, 3), 2, 1, indice_key="key"),
    "transposed": lambda library: library.SparseConvTranspose3d(4, 6, 2, 2, indice_key="key"),
}


def run(kind, device="cpu", repeats=0, library=sp):
    torch.manual_seed(0)
    layer = MAKERS[kind](library).to(device)
    x = layers.sparse(layers.voxels(repeats=repeats), 4, device, library=library)
    y = layer(x)
    return layer, x, y, y.indice_dict["key"]


def settings(layer):
    axes = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.output_padding
    return 2, layers.SHAPE, sp.ConvAlgo.Native, *axes, layer.subm, layer.transposed


def assert_same_step(found, expected, inputs):
    results = ([each, *layers.gradients(each, inputs)] for each in (found, expected))
    layers.assert_all_close(*results, 1e-5)


def test_a_rulebooks_pair_lists():
    layer = sp.SparseConv3d(1, 1, 2, 2, indice_key="down", algo=sp.ConvAlgo.Native)
    indices = torch.tensor([[0, 0, 0, 0], [0, 1, 1, 1]], dtype=torch.int32)
    data = layer(sp.SparseConvTensor(torch.ones(2, 1), indices, [4, 4, 4], 1)).indice_dict["down"]
    assert isinstance(data, sp.core.IndiceData)
    assert data.algo is sp.ConvAlgo.Native
    assert (data.indice_pairs[0] >= 0).sum() == 2


@pytest.mark.parametrize("repeats", [0, 30])
@pytest.mark.parametrize("kind", MAKERS)
def test_the_pairs_are_those_of_the_definition(kind, repeats, device):
    layer, x, _, data = run(kind, device, repeats)
    pairs, counts = data.indice_pairs.cpu(), data.indice_pair_num.tolist()
    assert (pairs.dtype, pairs.shape) == (torch.int32, (2, len(counts), len(x.features)))
    triples = [(k, i, o) for k, count in enumerate(counts) for i, o in pairs[:, k, :count].T.tolist()]
    assert sorted(triples) == sorted(layers.Definition(x.indices.cpu(), layers.SHAPE, layer).triples)
    assert (pairs != -1).sum() == 2 * len(triples)
    if not repeats:
        forward, backward = data.pair_fwd.tolist(), data.pair_bwd.tolist()
        assert all(forward[k][o] == i and backward[k][i] == o for k, i, o in triples)


@pytest.mark.parametrize("kind", MAKERS)
def test_pair_lists_and_tables_give_the_layers_results(kind, device):
    layer, x, y, _ = run(kind, device)
    operands, rows, relu = (x.features, layer.weight), len(y.features), activation.Activation.ReLU
    _, pairs, counts = sp.ops.get_indice_pairs(x.indices, *settings(layer))
    function = sp.functional.indice_subm_conv if layer.subm else sp.functional.indice_conv
    found = function(*operands, pairs, counts, rows, layer.algo, None, layer.bias, 0, 0, relu)
    assert_same_step(found, layer(x).features.relu(), [*operands, layer.bias])

    outputs, _, *tables, masks = sp.ops.get_indice_pairs_implicit_gemm(x.indices, *settings(layer))
    found = sp.functional.implicit_gemm(
        *operands, *tables, rows, masks, True, layer.subm, None, None, layer.bias
    )
    assert torch.equal(outputs, y.indices)
    assert_same_step(found, layer(x).features, [*operands, layer.bias])

    with torch.no_grad():
        gradient = y.features.sin()
        found = sp.ops.indice_conv_backward(*operands, gradient, pairs, counts, False, layer.subm)
    layers.assert_all_close(found, torch.autograd.grad(y.features, operands, gradient), 1e-5)


def test_pair_lists_invert_and_pool(device):
    _, x, y, data = run("strided", device)
    pairs, rows = (data.indice_pairs, data.indice_pair_num), len(y.features)
    up = sp.SparseInverseConv3d(6, 3, data.ksize, "key", bias=False).to(device)
    y = y.replace_feature(y.features.detach().requires_grad_())
    found = sp.functional.indice_inverse_conv(y.features, up.weight, *pairs, len(x.features), up.algo)
    assert_same_step(found, up(y).features, [y.features, up.weight])

    maximum, mean = (kind(data.ksize, 2, 1) for kind in (sp.SparseMaxPool3d, sp.SparseAvgPool3d))
    tables = x.features, data.pair_fwd, data.pair_bwd, rows
    for found, pool in (
        (sp.functional.indice_maxpool(x.features, *pairs, rows), maximum),
        (sp.functional.indice_maxpool_implicit_gemm(*tables), maximum),
        (sp.functional.indice_avgpool_implicit_gemm(*tables, True), mean),
    ):
        assert_same_step(found, pool(x).features, [x.features])
    pooled = maximum(x).features
    found = sp.ops.indice_maxpool_backward(x.features, pooled, pooled.cos(), *pairs)
    layers.assert_close(found, torch.autograd.grad(pooled, x.features, pooled.cos())[0], 1e-6)


@pytest.mark.peer
@pytest.mark.parametrize("kind", MAKERS)
def test_spconv_and_voxtool_compute_with_each_others_pairs(kind, spconv):
    for builder, user in ((spconv, sp), (sp, spconv)):
        with torch.no_grad():
            layer, x, y, _ = run(kind, library=builder)
            pairs = builder.ops.get_indice_pairs(
                x.indices, 2, layers.SHAPE, builder.ConvAlgo.Native, *settings(layer)[3:]
            )[1:]
            found = user.ops.indice_conv(x.features, layer.weight, *pairs, len(y.features), False, layer.subm)
        layers.assert_close(found + layer.bias, y.features, 1e-5)


def test_an_inverse_layer_takes_a_rulebook_that_the_model_made(device):
    layer, x, y, data = run("strided", device)
    up, rows = sp.SparseInverseConv3d(6, 3, data.ksize, "key").to(device), len(y.features)
    pairs = data.indice_pairs
    pairs[1] = pairs[1].where(pairs[1] < 0, rows - 1 - pairs[1])  # The model has its outputs in reverse.
    grids = (
        x.spatial_shape,
        y.spatial_shape,
        False,
        layer.algo,
        data.ksize,
        data.stride,
        data.dilation,
        data.padding,
    )
    ends = y.indices.flip(0), x.indices
    for made in (
        sp.core.IndiceData(*ends, pairs, data.indice_pair_num, *grids),
        sp.core.ImplicitGemmIndiceData(*ends, data.pair_fwd.flip(1), None, *[None] * 5, *grids),
    ):
        found = up(
            sp.SparseConvTensor(y.features.flip(0), ends[0], y.spatial_shape, 2, indice_dict={"key": made})
        )
        assert torch.equal(found.indices, x.indices)
        layers.assert_close(found.features, up(y).features, 1e-6)


def test_unsound_pairs_and_other_shapes_are_refused(device):
    layer, x, y, data = run("strided", device)
    good = {
        "features": x.features,
        "filters": layer.weight,
        "indice_pairs": data.indice_pairs,
        "indice_pair_num": data.indice_pair_num,
        "num_activate_out": len(y.features),
    }
    for change, message in (
        ({"features": x.features[:-1]}, "do not exist"),
        ({"num_activate_out": len(y.features) - 1}, "do not exist"),
        ({"indice_pairs": data.indice_pairs.clamp(max=3)}, "one row twice"),
        ({"indice_pair_num": data.indice_pair_num + 1}, "do not exist"),
        ({"indice_pair_num": data.indice_pair_num + 1000}, "more than the pairs hold"),
        ({"indice_pairs": data.indice_pairs.long()}, "int32"),
        ({"filters": layer.weight[:, 1:]}, "18 offsets"),
        ({"bias": layer.bias[1:]}, "any bias"),
        ({"features": x.features.double()}, "one float type"),
    ):
        with pytest.raises(voxtool.DataError, match=message):
            sp.ops.indice_conv(**good | change)


def test_the_helpers_of_core():
    assert [sp.core.expand_nd(2, value) for value in (3, (1, 2), torch.tensor([0, -1]).numpy())] == [
        [3, 3],
        [1, 2],
        [0, -1],
    ]
    x = layers.sparse(layers.voxels(), 4)
    assert torch.equal(
        sp.core.scatter_nd(x.indices.long(), x.features, [2, *layers.SHAPE, 4]), x.dense(False)
    )
