"""Grouped layers against dense ones with zeros between the groups, however the model is run."""

import numpy as np
import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed

torch, sp, layers = (
    OnFirstUse("torch"),
    OnFirstUse("voxtool.torch"),
    OnFirstUse("tests.helpers.sparse_layers"),
)
graphed = OnFirstUse("tests.helpers.graphed")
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


def grouped_model(device="cpu"):
    """4 channels to 6, through every kind of grouped layer."""
    torch.manual_seed(0)
    convolutions = [
        sp.SubMConv3d(4, 16, 3, groups=4, indice_key="fine"),
        sp.SparseConv3d(16, 16, 2, 2, groups=16, indice_key="down"),
        sp.SparseInverseConv3d(16, 16, 2, "down", groups=2),
    ]
    units = (layers.unit(each, torch.nn.Tanh) for each in convolutions)
    return sp.SparseSequential(*units, sp.SubMConv3d(16, 6, 1, groups=2)).to(device)


def frame(device, seed=0, count=80):
    return layers.sparse(layers.voxels(seed, count), 4, device, seed=seed)


def test_the_first_weights_are_as_large_as_torchs():
    torch.manual_seed(0)
    ours, theirs = sp.SubMConv3d(64, 64, 3, groups=16), torch.nn.Conv3d(64, 64, 3, groups=16)
    assert ours.weight.abs().max().item() == pytest.approx(theirs.weight.abs().max().item(), rel=0.01)
    assert "groups=16" in repr(ours)


def test_features_of_another_width_are_not_taken_for_other_groups():
    with pytest.raises(voxtool.DataError, match=r"not \[N, 8\]"):
        sp.SubMConv3d(8, 8, 3, groups=4)(frame("cpu"))


@pytest.mark.parametrize(("channels", "groups"), [(24, 24), (8, 8), (32, 8)])
def test_a_nan_stays_in_its_group(device, channels, groups):
    layer = sp.SubMConv3d(channels, channels, 3, groups=groups).to(device).requires_grad_(False)
    x, width = layers.sparse(layers.voxels(count=60), channels, device), channels // groups
    poison = torch.zeros_like(x.features).index_fill(1, torch.tensor([0], device=device), torch.nan)
    y = layer(x).features
    gradients = (torch.autograd.grad(y, x.features, each, retain_graph=True)[0] for each in (y + poison, y))
    for found, clean in (layer(x.replace_feature(x.features + poison)).features, y), gradients:
        assert found[:, :width].isnan().all()
        assert torch.equal(found[:, width:], clean[:, width:])


def test_training_under_autocast_agrees_with_float64(device):
    model, x = grouped_model(device), frame(device)
    with torch.autocast(device, torch.bfloat16):
        found = layers.step(model, x)
    expected = layers.step(model.double(), x.replace_feature(x.features.detach().double().requires_grad_()))
    weights = [number for number, each in enumerate(expected) if each.dim() > 1]
    layers.assert_all_close(*([each[n] for n in weights] for each in (found, expected)), 5e-2)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_compiled_and_exported(where):
    torch.compiler.reset()
    model, rows = grouped_model(where).eval(), torch.export.Dim("rows")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    program = torch.export.export(model, (frame(where),), dynamic_shapes=([{0: rows}, {0: rows}],))
    x = frame(where, 1, 120)
    layers.assert_all_close(layers.step(compiled, x), layers.step(model, x), 1e-5)
    layers.assert_close(program.module()(x).features, model(x).features, 1e-5)


def test_frozen(device):
    model = grouped_model(device).eval()
    frozen, x = sp.freeze(model, frame(device)), frame(device, 1, 70)
    layers.assert_close(frozen(x).features, model(x).features, 1e-5)
    assert frozen._graph is None or frozen.ungraphed_calls == 0


def test_graphed(device):
    model = grouped_model()
    for unit in list(model)[:-1]:  # Before a BatchNorm, a bias's gradient is only rounding error.
        unit[0].bias.requires_grad_(False)
    twins = graphed.Twins(model, graphed.frame(device, count=80))
    twins.poison()
    twins.check(graphed.frame(device, 1, 70))


def test_saved(tmp_path, backend):
    model, options = grouped_model().eval(), {"voxel_size": 0.1, "range": (0, 0, 0, 0.8, 0.8, 0.8)}
    example, points = np.random.default_rng(0).random((2, 150, 4), "f4")
    sp.save_model(model, sp.tensor(voxtool.voxelize(example, **options)), tmp_path / "model.h5", **options)
    found = voxtool.load_model(tmp_path / "model.h5", device=backend.name)(points).features
    expected = model(sp.tensor(voxtool.voxelize(points, **options))).features
    layers.assert_close(torch.from_numpy(found), expected, 1e-5)
