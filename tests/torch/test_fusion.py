"""BatchNorm and ReLU behind `SparseSequential`: the kernels against torch's, and when they step aside."""

import copy

import pytest

from tests.helpers.optional import OnFirstUse, installed

torch, sp, layers = (
    OnFirstUse("torch"),
    OnFirstUse("voxtool.torch"),
    OnFirstUse("tests.helpers.sparse_layers"),
)
pytestmark = [pytest.mark.gpu, installed("torch")]


def unit(device, channels=8, kernel=3, relu=True, **options):
    torch.manual_seed(0)
    norm = torch.nn.BatchNorm1d(channels, **{"eps": 1e-3, "momentum": 0.3} | options)
    for tensor in (*norm.parameters(), norm.running_mean):
        if tensor is not None:
            tensor.data.normal_()
    return sp.SparseSequential(sp.SubMConv3d(4, channels, kernel), norm, *[torch.nn.ReLU()] * relu).to(device)


def one_by_one(model, x):
    features = model[0](x).features
    for module in model[1:]:
        features = module(features)
    return features


def is_fused(features):
    return "ConvolveAndNormalize" in features.grad_fn.name()


@pytest.mark.parametrize(
    ("channels", "kernel", "relu", "count"),
    [(8, 3, True, 200), (7, 3, False, 200), (24, 1, True, 3000), (1028, 1, True, 30), (8, 3, True, 3)],
)
def test_training_and_evaluation_match_torchs_modules(channels, kernel, relu, count, gpu):
    model, x = unit(gpu, channels, kernel, relu), layers.sparse(layers.voxels(count=count), 4, gpu)
    twin, wanted = copy.deepcopy(model), ("0.weight", "1.weight", "1.bias")
    found, expected = model(x).features, one_by_one(twin, x)
    assert is_fused(found)
    layers.assert_all_close(
        [found, *layers.gradients(found, [x.features, *map(model.get_parameter, wanted)]), *model.buffers()],
        [
            expected,
            *layers.gradients(expected, [x.features, *map(twin.get_parameter, wanted)]),
            *twin.buffers(),
        ],
        1e-4,
    )
    with torch.no_grad():
        layers.assert_close(model.eval()(x).features, one_by_one(twin.eval(), x), 1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_model_in_16_bits(dtype, gpu):
    dtype = getattr(torch, dtype)
    model, x = unit(gpu, relu=False).to(dtype), layers.sparse(layers.voxels(), 4, gpu, dtype)
    twin, exact = copy.deepcopy(model).float(), x.replace_feature(x.features.float())
    found, expected = model(x).features, one_by_one(twin, exact)
    assert is_fused(found)
    layers.assert_all_close(
        [found, *layers.gradients(found, [x.features, *model[1].parameters()]), *model.buffers()],
        [expected, *layers.gradients(expected, [x.features, *twin[1].parameters()]), *twin.buffers()],
        dtype,
    )


def test_values_far_from_zero_keep_their_variance(gpu):
    model, x = unit(gpu, relu=False), layers.sparse(layers.voxels(), 4, gpu)
    model[0].bias.data.fill_(1000)
    expected = copy.deepcopy(model[1]).double()(model[0](x).features.double())
    layers.assert_close(model(x).features, expected, 1e-3)


@pytest.mark.parametrize("row", [0, 1, -1])
def test_an_outlier_in_any_row_leaves_the_variance_exact(row, gpu):
    shape = (100, 100, 100)
    x = layers.sparse(
        layers.voxels(count=20_000 if gpu == "cpu" else 500_000, shape=shape), 4, gpu, shape=shape
    )
    model = unit(gpu, 16, 1, momentum=1.0)
    x.features.data[row] = 1000
    assert is_fused(model(x).features)
    assert (model[1].running_var / model[0](x).features.double().var(0) - 1).abs().max() < 1e-5


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize("hook", ["forward_hook", "forward_pre_hook", "subclass", "method", "global"])
def test_whatever_could_notice_still_runs(hook, position, gpu):
    model, x, seen = unit(gpu), layers.sparse(layers.voxels(), 4, gpu), []
    expected, module = model(x).features, model[position]
    forward = type(module).forward

    def noting(self, value):
        seen.append(self)
        return forward(self, value)

    handle = None
    if hook == "subclass":
        module.__class__ = type("Noting", (type(module),), {"forward": noting})
    elif hook == "method":
        module.forward = lambda value: noting(module, value)
    elif hook == "global":
        handle = torch.nn.modules.module.register_module_forward_hook(lambda each, *_: seen.append(each))
    else:
        handle = getattr(module, f"register_{hook}")(lambda each, *_: seen.append(each))
    try:
        layers.assert_close(model(x).features, expected, 1e-5)
    finally:
        if handle:
            handle.remove()
    assert seen.count(module) == 1


@pytest.mark.parametrize(
    "options", [{"affine": False}, {"momentum": None}, {"track_running_stats": False}, {}]
)
def test_other_batch_norms_are_left_to_torch(options, gpu):
    model, x = unit(gpu, **options).train(bool(options)), layers.sparse(layers.voxels(), 4, gpu)
    twin = copy.deepcopy(model)
    layers.assert_all_equal([model(x).features, *model.buffers()], [one_by_one(twin, x), *twin.buffers()])


def test_an_inverse_layer_with_nothing_to_read_is_still_normalized(gpu):
    down = sp.SparseConv3d(4, 4, 3, 2, indice_key="key").to(gpu)
    model = sp.SparseSequential(sp.SparseInverseConv3d(4, 8, 3, "key"), *unit(gpu)[1:]).to(gpu).eval()
    with torch.no_grad():
        x = down(layers.sparse(torch.tensor([[0, 0, 9, 0], [1, 3, 9, 3]]).int(), 4, gpu))
        assert not len(x.features)
        layers.assert_close(model(x).features, one_by_one(model, x), 1e-5)


def test_one_row_in_training_gets_torchs_error(gpu):
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        unit(gpu)(layers.sparse(layers.voxels(count=1), 4, gpu))
