"""Each layer against its definition, with distinct and with repeated cells."""

import numpy as np
import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed

torch, sp, layers = (
    OnFirstUse("torch"),
    OnFirstUse("voxtool.torch"),
    OnFirstUse("tests.helpers.sparse_layers"),
)
pytestmark = installed("torch")

SHAPES = {1: (150,), 2: (17, 19), 3: (9, 10, 11), 4: (5, 6, 5, 7)}
CONVOLUTIONS = [
    ("SubMConv1d", (5,)),
    ("SubMConv2d", (3, 2, 7, 2)),  # The stride and the padding are ignored.
    ("SubMConv3d", (3,)),
    ("SubMConv3d", (5,)),
    ("SubMConv4d", ((3, 1, 3, 3),)),
    ("SparseConv1d", (1, 2)),
    ("SparseConv2d", (3, 1, 1)),
    ("SparseConv3d", (3, 2, 1)),
    ("SparseConv4d", (2, 2)),
    ("SparseConvTranspose2d", (3, 2, 1)),
]
REPEATS = pytest.mark.parametrize("repeats", [0, 40])


def check(layer, x, triples, indices, shape):
    y = layer(x)
    assert (y.spatial_shape, y.batch_size, y.features.dtype) == (list(shape), 2, x.features.dtype)
    assert torch.equal(y.indices.cpu(), indices)
    inputs = [x.features, layer.weight, layer.bias]
    exact = layers.exact(*inputs)
    weight = exact[1]
    if layer.conv1x1:
        weight = weight.view(layer.in_channels, -1).T[:, None]
    expected = layers.convolve(triples, len(indices), exact[0], weight, exact[2])
    layers.assert_all_close(
        [y.features, *layers.gradients(y.features, inputs)],
        [expected, *layers.gradients(expected, exact)],
        x.features.dtype,
    )
    return y.replace_feature(y.features.detach().requires_grad_())


@REPEATS
@pytest.mark.parametrize(("name", "settings"), CONVOLUTIONS)
def test_convolutions_and_their_inverses(name, settings, repeats, device):
    torch.manual_seed(0)
    layer = getattr(sp, name)(5, 7, *settings, indice_key="key").to(device)
    shape = SHAPES[layer.ndim]
    indices = layers.voxels(shape=shape, repeats=repeats)
    rule = layers.Definition(indices, shape, layer)
    y = check(layer, layers.sparse(indices, 5, device, shape=shape), rule.triples, rule.indices, rule.shape)
    if not layer.subm:
        inverse = getattr(sp, f"SparseInverseConv{layer.ndim}d")(7, 5, settings[0], "key").to(device)
        check(inverse, y, rule.inverse_triples, indices, shape)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_every_float_type(dtype, device):
    torch.manual_seed(0)
    dtype, indices = getattr(torch, dtype), layers.voxels(repeats=40)
    layer = sp.SubMConv3d(8, 8, 3).to(device, dtype)
    rule = layers.Definition(indices, layers.SHAPE, layer)
    check(layer, layers.sparse(indices, 8, device, dtype), rule.triples, indices, layers.SHAPE)


def test_a_strided_layer_is_torchs_dense_convolution(device):
    layer, x = (
        sp.SparseConv3d(5, 7, 3, 2, 1, bias=False).to(device),
        layers.sparse(layers.voxels(), 5, device),
    )
    dense, weight = layers.exact(x.dense(), layer.weight.movedim(-1, 1))
    layers.assert_close(layer(x).dense(), torch.conv3d(dense, weight, None, 2, 1), torch.float32)


def test_a_1x1_layer_reads_its_weight_untransposed(device):
    layer, x = (
        sp.SubMConv3d(2, 3, 1, padding=1, bias=False).to(device),
        layers.sparse(layers.voxels(), 2, device),
    )
    layer.weight.data.view(-1).copy_(torch.arange(6))
    expected = x.features @ torch.tensor([[0.0, 1, 2], [3, 4, 5]], device=device)
    layers.assert_close(layer(x).features, expected, torch.float32)


@REPEATS
@pytest.mark.parametrize("kind", ["Max", "TrueMax", "Avg"])
@pytest.mark.parametrize(("dims", "settings"), [(1, (1, 2)), (2, (3, 1, 1)), (3, (3, 2, 1)), (4, (2,))])
def test_pooling(kind, dims, settings, repeats, device):
    options, shape = {"true_maximum": True} if kind == "TrueMax" else {}, SHAPES[dims]
    layer = getattr(sp, f"Sparse{kind[-3:]}Pool{dims}d")(*settings, indice_key="key", **options)
    indices = layers.voxels(shape=shape, repeats=repeats)
    x, rule = layers.sparse(indices, 5, device, shape=shape), layers.Definition(indices, shape, layer)
    y, (exact,) = layer(x), layers.exact(x.features)
    assert torch.equal(y.indices.cpu(), rule.indices)
    _, source, target = torch.tensor(rule.triples).T
    expected = exact.new_zeros(len(rule.indices), 5).scatter_reduce(
        0,
        target[:, None].expand(-1, 5),
        exact[source],
        "mean" if kind == "Avg" else "amax",
        include_self=kind == "Max",
    )
    layers.assert_all_close(
        [y.features, *layers.gradients(y.features, x.features)],
        [expected, *layers.gradients(expected, exact)],
        torch.float32,
    )
    inverse = getattr(sp, f"SparseInverseConv{dims}d")(5, 7, settings[0], "key").to(device)
    check(
        inverse, y.replace_feature(y.features.detach().requires_grad_()), rule.inverse_triples, indices, shape
    )


def test_global_pooling_gives_each_frame_a_row(device):
    x = layers.sparse(layers.voxels(), 5, device, batch=3)
    frames = [x.features[x.indices[:, 0] == frame] for frame in range(2)]
    for layer, reduce in ((sp.SparseGlobalAvgPool(), torch.mean), (sp.SparseGlobalMaxPool(), torch.amax)):
        expected = torch.stack([*(reduce(frame, 0) for frame in frames), x.features.new_zeros(5)])
        layers.assert_close(layer(x), expected, torch.float32)
        assert layer(x).requires_grad


def test_torchs_gradient_check_passes_with_repeated_cells():
    torch.manual_seed(0)
    model = sp.SparseSequential(
        sp.SubMConv2d(2, 2, 3),
        sp.SparseConv2d(2, 2, 3, 2, 1, indice_key="down"),
        sp.SparseInverseConv2d(2, 2, 3, "down"),
        sp.SparseAvgPool2d(2),
    ).double()
    x = layers.sparse(layers.voxels(0, 20, (5, 5), 6), 2, dtype=torch.float64, shape=(5, 5))
    assert torch.autograd.gradcheck(lambda features: model(x.replace_feature(features)).dense(), x.features)


def test_empty_input_and_empty_output(device):
    model = layers.unet().to(device)
    y = model(layers.sparse(layers.voxels()[:0], 4, device))
    assert (y.features.shape, y.indices.shape) == ((0, 3), (0, 4))
    y.features.sum().backward()
    assert not model.stem[0].weight.grad.any()

    down, up = sp.SparseConv1d(5, 7, 1, 2, indice_key="key"), sp.SparseInverseConv1d(7, 5, 1, "key")
    x = layers.sparse(torch.tensor([[0, 1], [1, 3]], dtype=torch.int32), 5, device, shape=SHAPES[1])
    between = down.to(device)(x)
    assert between.dense().shape == (2, 7, 75)
    assert sp.SparseMaxPool1d(2)(between).features.shape == (0, 7)
    y = up.to(device)(between)
    assert torch.equal(y.features, up.bias.expand(2, 5))
    assert not layers.gradients(y.features, x.features)[0].any()


def test_add_input_comes_before_the_activation(device):
    from voxtool.torch.standin.cumm.tensorview import Activation

    x = layers.sparse(layers.voxels(), 8, device)
    layer = sp.conv.SparseConvolution(3, 8, 8, subm=True, act_type=Activation.LeakyReLU, act_alpha=0.25).to(
        device
    )
    found = layer(x, x).features
    layer.act_type = Activation.None_
    assert torch.equal(found, torch.nn.functional.leaky_relu(layer(x).features + x.features, 0.25))


def test_a_gradient_penalty_is_refused_and_not_taken_for_a_constant():
    x = layers.sparse(layers.voxels(), 4)
    for layer in (sp.SubMConv3d(4, 4, 3), sp.SparseMaxPool3d(2)):
        loss = layer(x).features.square().sum()
        (gradient,) = torch.autograd.grad(loss, x.features, create_graph=True)
        assert torch.equal(gradient, *torch.autograd.grad(loss, x.features, retain_graph=True))
        with pytest.raises(RuntimeError, match="differentiate twice"):
            (loss + gradient.square().sum()).backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="differentiate twice"):
            torch.autograd.grad(loss + gradient.square().sum(), x.features)


@pytest.mark.filterwarnings("ignore:.*trace")
def test_torchs_tracer_is_refused():
    pool = sp.SparseMaxPool3d(2)
    with pytest.raises(voxtool.OptionError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda indices: pool(layers.sparse(indices, 4)).features, layers.voxels())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("dual", ["features", "weight"])
def test_forward_mode_tangents_are_refused_and_not_dropped(dual, device):
    from torch.autograd import forward_ad

    model, x = (
        layers.unit(sp.SubMConv3d(4, 4, 3)).to(device).eval(),
        layers.sparse(layers.voxels(), 4, device),
    )
    frozen, weight = sp.freeze(model, x), model[0].weight
    with torch.no_grad(), forward_ad.dual_level():
        if dual == "features":
            x = x.replace_feature(forward_ad.make_dual(x.features, torch.ones_like(x.features)))
        else:
            model[0]._parameters["weight"] = forward_ad.make_dual(weight, torch.ones_like(weight))
        for call in (model, frozen) if dual == "features" else (model,):
            with pytest.raises(voxtool.OptionError, match="forward-mode"):
                call(x)


def test_a_gradient_that_has_no_memory_counts_as_zero(device):
    for layer in (sp.SubMConv3d(4, 4, 3), layers.unit(sp.SubMConv3d(4, 4, 3)), sp.SparseMaxPool3d(2)):
        x = layers.sparse(layers.voxels(), 4, device)
        layer.to(device)(x).features.sgn().sum().backward()
        assert not any(each.grad.any() for each in (x.features, *layer.parameters()))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["0.weight", "0.bias", "1.weight", "features"])
def test_a_tensor_whose_memory_was_freed_reaches_no_kernel(name, gpu):
    model, x = layers.unit(sp.SubMConv3d(4, 4, 3)).to(gpu), layers.sparse(layers.voxels(), 4, gpu)
    freed = x.features if name == "features" else model.get_parameter(name)
    freed.data = torch.ones(64 + freed.numel(), device=gpu)[64:].view_as(freed)  # As in FSDP's flat buffer.
    freed.untyped_storage().resize_(0)
    try:
        with pytest.raises(voxtool.DataError, match="has no memory"):
            model(x)
    finally:
        freed.untyped_storage().resize_(4 * (64 + freed.numel()))


@pytest.mark.real_gpu
def test_a_bias_on_another_device_reaches_no_kernel(gpu):
    layer = sp.SubMConv3d(4, 4, 3).to(gpu)
    layer.bias = torch.nn.Parameter(torch.ones(4))
    with pytest.raises(voxtool.DataError, match="is on cpu"):
        layer(layers.sparse(layers.voxels(), 4, gpu))


def test_a_grid_may_be_assigned_as_an_array():
    layer = sp.SubMConv3d(4, 4, 3, indice_key="a")
    y = layer(layers.sparse(layers.voxels(), 4))
    expected, y.spatial_shape = layer(y).dense(), np.array(layers.SHAPE)
    assert torch.equal(layer(y).dense(), expected)


def test_the_most_voxels_are_recorded():
    layer = sp.SparseConv3d(4, 4, 3, 2, record_voxel_count=True)
    layer.load_state_dict(sp.SparseConv3d(4, 4, 3, 2).state_dict())
    counts = [len(layer(layers.sparse(layers.voxels(count=count), 4)).features) for count in (20, 200, 50)]
    assert layer.get_max_num_voxels().tolist() == [max(counts)]


def test_the_device_argument_places_the_whole_state():
    layer = sp.conv.SparseConvolution(3, 4, 4, record_voxel_count=True, device="meta")
    assert [tensor.is_meta for tensor in layer.state_dict().values()] == [True] * 3


def test_a_kernel_of_minus_one_spans_its_axis_or_is_refused():
    settings = [8, 8], [-1, 3], [1, 1], [0, 0], [1, 1]
    assert sp.ops.get_conv_output_size(*settings) == [1, 6]
    with pytest.raises(voxtool.OptionError, match="kernel_size"):
        sp.ops.get_deconv_output_size(*settings, [0, 0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sp.SubMConv3d(4, 4, 3, groups=3), "3 groups"),
        (lambda: sp.SubMConv3d(4, 4, 2), "needs a centre"),
        (lambda: sp.SubMConv3d(0, 4, 3), "in_channels"),
        (lambda: sp.SparseConv3d(4, 4, (3, 3)), "kernel_size has 2 values"),
        (lambda: sp.SparseConv3d(4, 4, 1, padding=1), "no padding"),
        (lambda: sp.SparseMaxPool3d(2, 0), "stride"),
        (lambda: sp.conv.SparseConvolution(3, 4, 4, output_padding=1), "output_padding"),
        (lambda: sp.conv.SparseConvolution(3, 4, 4, act_type="gelu"), "act_type"),
        (
            lambda: sp.SparseConvTensor(torch.ones(1, 1), layers.voxels(), (9, 9, 9), 1, benchmark=True),
            "benchmark",
        ),
    ],
)
def test_unsupported_arguments_are_refused_by_name(make, message):
    with pytest.raises(voxtool.OptionError, match=message):
        make()


@pytest.mark.parametrize(("name", "shape"), [("weight", (3, 3, 3, 4, 4)), ("weight", (4, 4)), ("bias", (3,))])
def test_a_parameter_replaced_by_one_of_another_shape_is_refused(name, shape, device):
    layer = sp.SubMConv3d(4, 4, 3, bias=name == "bias").to(device)
    getattr(layer, name).data = torch.ones(shape, device=device)
    with pytest.raises(voxtool.DataError, match=r"Give a weight \[Cout, 3, 3, 3, Cin\]"):
        layer(layers.sparse(layers.voxels(), 4, device))


def test_features_that_do_not_suit_the_layer_are_refused():
    layer, x = sp.SubMConv3d(4, 4, 3, indice_key="a"), layers.sparse(layers.voxels(), 4)
    for features, message in (
        (x.features[:, :3], r"not \[N, 4\]"),
        (x.features[1:], "rows, but indices has"),
        (x.features.double(), "float64 on cpu"),
        (x.features.int(), "int32 on cpu"),
    ):
        for tensor in (x, layer(x)):
            with pytest.raises(voxtool.DataError, match=f"SubMConv3d .indice_key 'a'.*{message}"):
                layer(tensor.replace_feature(features))
    with pytest.raises(voxtool.DataError, match="3 spatial axes, not 2"):
        sp.SubMConv2d(4, 4, 3)(x)
    with pytest.raises(voxtool.DataError, match=r"is a torch\.Tensor"):
        layer(x.features)


@pytest.mark.parametrize(
    ("channels", "dtype"), [(3, "float32"), (16, "float16"), (40, "bfloat16"), (261, "float64")]
)
def test_a_bias_gradient_is_the_plain_sum(channels, dtype, device):
    x = layers.sparse(layers.voxels(), 2, device)
    x = x.replace_feature(x.features.detach().to(dtype := getattr(torch, dtype)))
    layer = sp.SubMConv3d(2, channels, 3).to(device, dtype)
    layer.weight.requires_grad_(False)
    y = layer(x).features
    dy = torch.randint(-1, 2, y.shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    dy[5, 1] = torch.inf
    (found,) = torch.autograd.grad(y, layer.bias, dy)
    assert torch.equal(found, dy.double().sum(0).to(dtype))
