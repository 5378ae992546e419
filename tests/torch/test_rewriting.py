"""Code that subclasses, traces or converts layers."""

import copy

import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed

torch, sp, nn = OnFirstUse("torch"), OnFirstUse("voxtool.torch"), OnFirstUse("torch.nn")
layers, activation = OnFirstUse("tests.helpers.sparse_layers"), OnFirstUse("voxtool.torch.activation")
pytestmark = installed("torch")


def test_a_subclass_convolves_with_a_weight_of_its_own(device):
    class Calling(sp.SubMConv3d):
        def forward(self, x):
            return self._conv_forward(self.training, x, self.weight.relu(), self.bias)

    class Replacing(sp.SubMConv3d):
        def _conv_forward(self, training, x, weight, *args, **keywords):
            return super()._conv_forward(training, x, weight.relu(), *args, **keywords)

    def model(kind):
        torch.manual_seed(0)
        return layers.unit(kind(4, 8, 3, bias=False)).to(device)

    plain, x = model(sp.SubMConv3d), layers.sparse(layers.voxels(), 4, device)
    plain[0].weight.data.relu_()
    for kind in (Calling, Replacing):
        layers.assert_close(model(kind)(x).features, plain(x).features, 1e-5)


def test_a_layer_has_no_activation_by_name_and_refuses_int8():
    layer, x = copy.deepcopy(sp.SubMConv3d(4, 8, 3)), layers.sparse(layers.voxels(), 4)
    assert (layer.act_type.name, layer.act_type) == ("None_", activation.Activation.None_)
    with pytest.raises(voxtool.OptionError, match="int8 is not supported"):
        layer(x.replace_feature(x.features.to(torch.int8)))
    with pytest.raises(voxtool.OptionError, match="int8 is not supported"):
        layer._conv_forward(False, x, layer.weight, None, output_scale=0.5)


def traceable():
    class Doubled(sp.SubMConv3d):
        def forward(self, x):
            return super().forward(x.replace_feature(2 * x.features))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = layers.unet()
            self.branches = sp.ConcatTable().add(Doubled(3, 3, 3)).add(sp.SubMConv3d(3, 3, 1))
            self.branches._modules["1"].register_forward_hook(lambda _, inputs, y: y.minus())
            self.join = sp.JoinTable()
            self.head = sp.SparseSequential(
                sp.SparseBatchNorm(6),
                sp.SparseMaxPool3d(2),
                nn.Tanh(),
                sp.SparseGlobalAvgPool(),
                nn.Linear(6, 2),
            )

        def forward(self, features, indices, batch_size):
            x = self.body(sp.SparseConvTensor(features, indices, layers.SHAPE, batch_size))
            return self.head(self.join(self.branches(sp.functional.sparse_add(x, x))))

    return Model()


def test_a_symbolic_trace_has_the_layers_as_nodes_and_gives_the_models_results():
    model = traceable()
    traced = copy.deepcopy(torch.fx.symbolic_trace(model))
    called = [node.target for node in traced.graph.nodes if node.op == "call_module"]
    assert {"body.stem.0", "body.stem.1", "body.up.0", "join", "head.0", "head.1", "head.3"} <= set(called)
    for seed in (0, 1):
        x = layers.sparse(layers.voxels(seed, 150 + 50 * seed), 4)
        assert torch.equal(traced(x.features, x.indices, 2), model(x.features, x.indices, 2))
    with pytest.raises(voxtool.OptionError, match="SparseSequential"):
        torch.fx.symbolic_trace(sp.SparseMaxPool3d(2))


def test_a_tracer_written_for_spconv_sees_each_batch_norm_straight_after_its_convolution():
    class Tracer(torch.fx.Tracer):
        def is_leaf_module(self, module, name):
            return sp.modules.is_sparse_conv(module) or super().is_leaf_module(module, name)

    model = layers.unit(sp.SubMConv3d(4, 8, 3))
    nodes = [node for node in Tracer().trace(model).nodes if node.op == "call_module"]
    assert [(node.args[0].target, node.target) for node in nodes] == [("input", "0"), ("0", "1"), ("1", "2")]


@pytest.mark.parametrize(("saved", "version"), [((1, 2, 3, 4, 0), "1.x"), ((1, 2, 3, 0, 4), "2.1")])
def test_a_weight_in_an_older_layout_gets_the_permutation_that_converts_it(saved, version):
    model = sp.SparseSequential(sp.SparseConv3d(4, 8, (3, 1, 2), bias=False))
    old = model[0].weight.detach().permute(saved)
    with pytest.raises(RuntimeError, match=f"0.weight fits the layout of spconv {version}") as caught:
        model.load_state_dict({"0.weight": old})
    order = str(caught.value).rpartition("permute(")[2].partition(")")[0]
    assert torch.equal(old.permute([int(axis) for axis in order.split(",")]), model[0].weight)
    with pytest.raises(RuntimeError, match="size mismatch") as caught:
        model.load_state_dict({"0.weight": torch.ones(8, 3, 1, 2, 5)})
    assert "layout" not in str(caught.value)
