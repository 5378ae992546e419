"""What a graphed model may be made of, and what is refused by name."""

import random
from copy import deepcopy

import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed

torch, nn, sp = OnFirstUse("torch"), OnFirstUse("torch.nn"), OnFirstUse("voxtool.torch")
layers, helpers = OnFirstUse("tests.helpers.sparse_layers"), OnFirstUse("tests.helpers.graphed")
F = OnFirstUse("torch.nn.functional")
pytestmark = installed("torch")


def on_features(function):
    """A layer, and then `function(features, modules)`."""
    torch.manual_seed(0)
    return helpers.Around(
        lambda self, x: function(self.conv(x).features, self),
        conv=sp.SubMConv3d(4, 8, 3),
        linear=nn.Linear(8, 8),
        narrow=nn.Linear(8, 3, bias=False),
        norm=nn.BatchNorm1d(8),
        other_norm=nn.BatchNorm1d(8, momentum=0.3, eps=0.1),
        bare_norm=nn.BatchNorm1d(8, affine=False, track_running_stats=False),
        odd_norm=nn.BatchNorm1d(3),
        layer_norm=nn.LayerNorm(8),
        prelu=nn.PReLU(8),
        scale=nn.Parameter(torch.rand(8) + 0.5),
        by_columns=nn.Parameter(torch.randn(8, 8).T),
        normed=nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    )


def kinds_in(fast):
    (variant,) = fast._variants.values()
    return [type(each).__name__ for each in variant.training.model.operations]


ACTIVATIONS = {
    "leaky_relu": lambda f: F.leaky_relu(f, 0.2, inplace=True),
    "relu6": lambda f: F.relu6(f),
    "gelu": lambda f: F.gelu(f),
    "gelu_tanh": lambda f: F.gelu(f, approximate="tanh"),
    "elu": lambda f: F.elu(f, 0.7),
    "celu": lambda f: F.celu(f, 0.7),
    "softplus": lambda f: F.softplus(f, 2, 3),
    **{
        name: lambda f, name=name: getattr(F, name)(f)
        for name in ("silu", "mish", "selu", "hardswish", "hardsigmoid", "tanh", "sigmoid")
    },
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_fuses_with_a_batch_norm_and_a_residual(device, name):
    model = on_features(lambda f, m: ACTIVATIONS[name](m.linear(f * 8) + m.norm(f)))
    twins = helpers.Twins(model, helpers.frame(device, count=40))
    twins.check(helpers.frame(device, 1, 50))
    assert kinds_in(twins.fast).count("Call") == 2  # The product, and its gradient.


def without_gradients(f, m):
    with torch.no_grad():
        fixed = m.linear(f).relu_()
    return fixed * f + m.layer_norm(f).detach() + m.scale.data * f


def unchanged_by_no_grad(f, m):
    with torch.no_grad():
        same = f.float().contiguous()
    return same * m.scale


ROW_WISE = {
    "shared weights": lambda f, m: m.norm(m.linear(m.norm(m.linear(f)).relu())) * m.linear.bias,
    "two norms": lambda f, m: (m.norm(f) + m.other_norm(f.sin())).relu() + m.bare_norm(f.cos()),
    "a norm read twice": lambda f, m: (g := m.norm(f)).relu() + g + g,
    "weights on rows": lambda f, m: m.prelu(m.layer_norm(f)) + m.scale / (f.abs() + (f != 0) * 0.1),
    "a weight as rows": lambda f, m: f * m.scale.expand(len(f), -1) + m.linear(f.new_ones(len(f), 8)),
    "computed weights": lambda f, m: m.normed(f) @ m.by_columns + f @ (m.linear.weight * 2).T,
    "rearranged weights": lambda f, m: (
        f @ (w := m.linear.weight).flip(0)
        + f @ w.view(2, 4, 8).transpose(0, 1).reshape(8, 8)
        + f @ torch.stack([w.unbind()[row] for row in (0, 1, 2, 3, 4, 5, 6, 6)])
        + f @ torch.stack(w.unbind(1))
        + torch.addmm(m.scale.flip(0), f[:, :4], w.view(2, 4, 8).unbind()[0])
    ),
    "channels": lambda f, m: (
        f.view(len(f), 4, -1).sum(2) * f[:, 2:6] + f.max(1, keepdim=True)[0] + f[:, [0, 3, 3, 1]]
    ),
    "uneven parts": lambda f, m: torch.cat(
        [m.odd_norm(m.narrow(f)).relu(), g := m.norm(f).relu(), f, g, m.linear(g)], 1
    ),
    "no gradients": without_gradients,
    "a tensor that no_grad gives back": unchanged_by_no_grad,
    "casts": lambda f, m: m.linear(f.double().softmax(1).float()),
    "several outputs": lambda f, m: {"a": f, "b": [f, m.narrow(f).argmax(1)], "c": m.scale, "d": m.scale * 2},
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_operators_on_rows_keep_the_unused_rows_out_of_every_gradient(device, name):
    model = on_features(ROW_WISE[name])
    model.conv.bias = None  # Before a BatchNorm, its gradient would be only rounding.
    model.linear.bias.requires_grad_(name != "shared weights")
    twins = helpers.Twins(model, helpers.frame(device, count=60))
    for seed, count in enumerate((80, 20)):
        twins.poison()
        twins.check(helpers.frame(device, seed, count))


def test_parameters_that_reach_only_unused_outputs_get_no_gradient(device):
    model = on_features(lambda f, m: (m.linear(f), m.narrow(f)))
    twins = helpers.Twins(model, x := helpers.frame(device, count=30))
    twins.check(x, work=lambda model, x: model(x)[1].sum().backward())
    assert model.linear.weight.grad is None
    assert model.narrow.weight.grad.any()


def test_only_the_parameters_that_reach_the_loss_have_their_hooks_called(device):
    def work(model, x):
        called, outputs = [], model(x)
        hooks = [
            each.register_hook(lambda gradient, number=number: called.append(number) or gradient.clamp(-1, 1))
            for number, each in enumerate(model.parameters())
        ]
        for used in (outputs[1:], outputs[:1], outputs):
            called.append(-1)
            helpers.loss_of(used).backward(retain_graph=True)
        for hook in hooks:
            hook.remove()
        return sorted(called)

    model = on_features(lambda f, m: (m.linear(f), m.narrow(f)))
    helpers.Twins(model, x := helpers.frame(device, count=30)).check(x, work=work)


@pytest.mark.gpu
@pytest.mark.parametrize("late", [False, True])
def test_one_replay_serves_all_outputs_unless_a_gradient_comes_late(gpu, monkeypatch, late):
    def work(model, x):
        first, second = model(x)
        second = second * 2
        if late:  # As if it came from another device, after everything that does not wait for it.
            second.grad_fn._set_sequence_nr(0)
        helpers.loss_of((first, second)).backward()

    twins = helpers.Twins(
        on_features(lambda f, m: (m.linear(f), m.narrow(f))), x := helpers.frame(gpu, count=30)
    )
    passes, replays = next(iter(twins.fast._variants.values()))._passes, []
    backward = passes.backward
    monkeypatch.setattr(passes, "backward", lambda *given: replays.append(1) or backward(*given))
    twins.check(x, work=work)
    assert len(replays) == 1 + late


def test_an_unused_output_with_an_infinite_derivative_adds_nothing_to_a_gradient(device):
    def function(f, m):
        return m.linear(f), (f * 0).sqrt() * m.scale, f.sin(), m.norm((f * 0).log()).tanh()

    model = on_features(function)
    model.norm.track_running_stats = False
    twins = helpers.Twins(model, x := helpers.frame(device, count=30))
    for used in ([0], [2], [0, 2], [0]):
        twins.check(x, work=lambda model, x, used=used: sum(model(x)[n].sum() for n in used).backward())


def test_float64_keeps_its_precision(device):
    x = helpers.frame(device, count=60, dtype=torch.float64, repeats=5)
    helpers.Twins(layers.unet().double(), x, 1e-11).check(x)


def test_a_detector_that_pools_and_ends_in_dense_layers(device):
    def function(self, x):
        fine = self.first(sp.SparseConvTensor(x.features, x.indices.int(), [11, 10, 11], x.batch_size))
        coarse = self.last(fine)
        dense = coarse.dense()
        flat = dense.view(len(dense), -1, *dense.shape[3:])
        centres = (fine.indices[:, 1:][:, [2, 1, 0]].float() + 0.5) * 0.1
        return {
            "bev": self.neck(flat),
            "levels": [fine, coarse, fine.dense(False)],
            "more": (centres, 8, None),
        }

    torch.manual_seed(0)
    strided = sp.SparseConv3d(8, 8, 3, 2, 1, bias=False, record_voxel_count=True)
    model = helpers.Around(
        function,
        first=layers.unit(sp.SubMConv3d(4, 8, 3, bias=False), lambda: nn.ReLU(inplace=True)),
        last=sp.SparseSequential(sp.SparseMaxPool3d(2), layers.unit(strided), sp.SparseAvgPool3d(3, 1, 1)),
        neck=nn.Sequential(nn.Conv2d(24, 2, 1, bias=False), nn.BatchNorm2d(2), nn.ReLU(inplace=True)),
    )
    with torch.backends.cudnn.flags(allow_tf32=False):
        twins = helpers.Twins(model, helpers.frame(device, count=100))
        twins.check(helpers.frame(device, 1, 120))
        twins.check(helpers.frame(device, 2, 30, repeats=10))
        for ungraphed in (1, 1, 0):  # The dense tensors have another shape.
            twins.check(helpers.frame(device, 3, 100, batch=3), ungraphed=ungraphed)


def test_grouped_and_transposed_layers(device):
    torch.manual_seed(0)
    model = sp.SparseSequential(
        sp.SubMConv3d(4, 8, 3, groups=4),
        sp.SparseConv3d(8, 8, 2, 2, groups=2),
        sp.SparseConvTranspose3d(8, 8, 2, 2),
    )
    twins = helpers.Twins(model, helpers.frame(device, count=30))
    twins.check(helpers.frame(device, 1, 25, shape=(4, 5, 7), repeats=4))


def test_a_model_that_computes_with_the_grid_is_traced_for_that_grid(device):
    def function(self, x):
        return self.conv(x).features / x.spatial_shape[0]

    twins = helpers.Twins(
        helpers.Around(function, conv=sp.SubMConv3d(4, 8, 3)), helpers.frame(device, count=30)
    )
    twins.check(helpers.frame(device, 1, 30))
    twins.check(helpers.frame(device, 1, 30, shape=(5, 5, 5)), ungraphed=1)


def test_a_frame_that_takes_another_branch_runs_step_by_step(device):
    model = on_features(lambda f, m: m.linear(f) if len(f) > 20 else f.relu())
    twins = helpers.Twins(model, helpers.frame(device, count=30))
    twins.check(helpers.frame(device, 1, 10), ungraphed=1)
    twins.check(helpers.frame(device, 1, 35))


def test_dropout_draws_anew_and_its_gradient_follows_its_own_draw(device):
    def function(self, x):
        kept_rows = x.features.new_empty(len(x.features), 1).bernoulli_(0.5)
        return F.dropout(x.features * self.scale, 0.25, self.training) * kept_rows

    model = helpers.Around(function, scale=nn.Parameter(torch.ones(4))).to(device)
    fast, x = sp.graphed(model, helpers.frame(device, count=900)), helpers.frame(device, 1, 1000)
    first, second = fast(x), fast(x)
    assert not torch.equal(first, second)
    for result in (first, second):
        assert 0.33 < (result != 0).float().mean() < 0.42
        (gradient,) = torch.autograd.grad(result.sum(), x.features)
        torch.testing.assert_close(gradient, (result != 0) / 0.75)
    assert not torch.equal(fast(x), first)
    assert not torch.equal(fast(x), second)


@pytest.mark.real_gpu
def test_a_number_on_the_host_is_followed_and_a_draw_there_is_refused():
    model = on_features(lambda f, m: f * (1 - m.number))
    model.number = torch.tensor(0.25)
    twins, x = helpers.Twins(model, helpers.frame("cuda")), helpers.frame("cuda", 1)
    twins.check(x)
    for each in (model, twins.eager):
        each.number.data.fill_(0.5)
    twins.check(x, ungraphed=1)
    with pytest.raises(voxtool.OptionError, match="rand cannot be graphed, because it draws on another"):
        sp.graphed(lambda x: x.features * torch.rand(()), x)


def test_a_checkpointed_block(device):
    from torch.utils.checkpoint import checkpoint

    model = on_features(lambda f, m: checkpoint(lambda g: m.linear(g).sin(), f, use_reentrant=False))
    helpers.Twins(model, x := helpers.frame(device, count=30)).check(x)


def reversing(f):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, f: f * 1)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    return Reverse.apply(f)


def keeping(f, m):
    m.features = f
    return f


def counting(f, m):
    m.calls = getattr(m, "calls", 0) + 1
    return f


def with_hook(f, m):
    f.register_hook(lambda gradient: gradient * 2)
    return f


def clamping_a_weight(f, m):
    m.scale.data.clamp_(0, 10)
    return f * m.scale


def freezing_for_a_while(f, m):
    result = m.linear.requires_grad_(False)(f)
    m.linear.requires_grad_(True)
    return result


def freezing_by_assignment(f, m):
    m.scale.requires_grad = False
    result, m.scale.requires_grad = f * m.scale, True
    return result


REFUSED = {
    "detach_ cannot be graphed": lambda f, m: (f * 2).detach_() * f,
    "requires_grad_ cannot be graphed": freezing_for_a_while,
    "requires_grad_ cannot be graphed, because it changes in place": freezing_by_assignment,
    "mean cannot be graphed, because it mixes": lambda f, m: f - f.mean(0),
    "Reverse cannot be graphed, because it has a backward pass": lambda f, m: reversing(f).relu(),
    "keeps a tensor of the frame": keeping,
    "changes from one call to the next": counting,
    "draws random numbers from Python": lambda f, m: m.linear(f) if random.random() < 0.999 else f,
    "register_hook cannot be graphed": with_hook,
    "clamp_ cannot be graphed": clamping_a_weight,
    "item cannot be graphed": lambda f, m: f * m.scale[0].item(),
    "tolist cannot be graphed": lambda f, m: f * m.scale.tolist()[0],
    "reads a buffer that it also changes": lambda f, m: m.norm(f) - m.norm.running_mean,
    "rrelu_with_noise.* cannot be graphed": lambda f, m: F.rrelu(f, training=True),
    "BatchNorm cannot be graphed": lambda f, m: m.norm(f[:, :, None]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_graphed_is_refused_by_name(message):
    model = on_features(REFUSED[message])
    before = deepcopy(model.state_dict())
    with pytest.raises(voxtool.OptionError, match=message) as caught:
        sp.graphed(model, helpers.frame("cpu", count=30))
    assert "reeze" not in str(caught.value)
    helpers.assert_near(model.state_dict(), before, 0)


def test_modules_and_arguments_that_are_refused():
    x, hooked = helpers.frame("cpu", count=30), sp.SubMConv3d(4, 8, 3)
    hooked.register_full_backward_hook(lambda *_: None)
    averaging = sp.SparseSequential(nn.BatchNorm1d(4, momentum=None))
    for model, message in (
        (sp.SparseGlobalAvgPool(), "SparseGlobalAvgPool cannot be graphed"),
        (averaging, "BatchNorm1d cannot be graphed, because it has no momentum"),
        (hooked, "SubMConv3d cannot be graphed, because it has a backward hook"),
    ):
        with pytest.raises(voxtool.OptionError, match=message):
            sp.graphed(model, x)
    with pytest.raises(voxtool.OptionError, match="headroom"):
        sp.graphed(hooked, x, headroom=0.5)
    with pytest.raises(voxtool.DataError, match="no voxels"):
        sp.graphed(hooked, helpers.frame("cpu", count=0))
