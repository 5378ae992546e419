"""Unmodified spconv models, with voxtool's rulebooks and with their own."""

import gc
import os
import tomllib
from contextlib import nullcontext

import numpy as np
import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed
from tests.helpers.oracle import brute_force_rulebook, in_layout, random_voxels
from voxtool.adapters.spconv import use_voxtool
from voxtool.networks.config import load_config

torch, spconv = OnFirstUse("torch"), OnFirstUse("spconv.pytorch")
models = OnFirstUse("tests.helpers.spconv_models")
layers = OnFirstUse("tests.helpers.sparse_layers")
pytestmark = [pytest.mark.peer, installed("torch", "spconv")]

SHAPE = (41, 24, 28)
WIDTHS = (16,) * 6
GPU = pytest.mark.real_gpu
DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]
NATIVE_AND_GEMM = [
    ("cpu", "Native"),
    pytest.param("cuda", "Native", marks=GPU),
    pytest.param("cuda", "MaskImplicitGemm", marks=GPU),
]


@pytest.fixture(autouse=True)
def _one_thread(request):
    if request.node.get_closest_marker("real_gpu") and spconv.conv.CPU_ONLY_BUILD:
        pytest.skip("needs spconv's GPU build")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # spconv's CPU code gives wrong rows with more.
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def algo(request):
    return getattr(spconv.ConvAlgo, request.param)


def voxels(seed=0, shape=SHAPE, count=3000):
    return random_voxels(np.random.default_rng(seed), count, 2, shape)


def sparse(coords, device="cpu", shape=SHAPE):
    features = torch.randn(len(coords), 16, generator=torch.Generator().manual_seed(1))
    return spconv.SparseConvTensor(features.to(device), torch.tensor(coords, device=device), shape, 2)


def others(algo):
    """Transposed, dilated, pooling and unnamed layers."""
    options = {"bias": False, "algo": algo}
    return spconv.SparseSequential(
        spconv.SubMConv3d(16, 16, (1, 3, 3), dilation=2, **options),
        spconv.SparseMaxPool3d(2, 2, indice_key="pool", algo=algo),
        spconv.SparseConv3d(16, 16, 3, (2, 2, 1), 1, dilation=(1, 2, 1), **options),
        spconv.SubMConv3d(16, 16, 1, **options),
        spconv.SparseConvTranspose3d(16, 16, 3, 2, 1, **options),
    )


MAKERS = {
    "second": lambda algo: models.second(WIDTHS, algo),
    "unet": lambda algo: models.UNet(WIDTHS[:4], algo),
    "others": others,
}


def make(name, algo, device="cpu"):
    torch.manual_seed(0)
    return MAKERS[name](algo).to(device).eval()


def assert_close(found, expected):
    scale = expected.abs().max().item()
    assert scale > 0
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 * scale)


def assert_same(found, expected):
    (rows, features), (expected_rows, expected_features) = map(models.by_coordinate, (found, expected))
    assert found.spatial_shape == expected.spatial_shape
    assert torch.equal(rows, expected_rows)
    assert_close(features, expected_features)


def assert_unchanged_by_adapter(model, make_input, **options):
    with torch.no_grad():
        expected = model(make_input())
        with use_voxtool(**options):
            assert_same(model(make_input()), expected)


@pytest.mark.parametrize(("device", "algo"), NATIVE_AND_GEMM, indirect=["algo"])
@pytest.mark.parametrize("name", MAKERS)
def test_outputs_are_spconvs_own_in_an_order_that_repeats(name, device, algo):
    model, coords = make(name, algo, device), voxels()
    with torch.no_grad():
        expected = model(sparse(coords, device))
    with use_voxtool(), torch.inference_mode():
        first, again = model(sparse(coords, device)), model(sparse(coords, device))
    assert_same(first, expected)
    assert torch.equal(first.indices, again.indices)
    rows = first.indices.tolist()
    assert rows == (coords.tolist() if name == "unet" else sorted(rows))


def gradients(model, coords, context):
    model.zero_grad()
    x = sparse(coords, "cuda")
    x.features.requires_grad_()
    with context:
        _, features = models.by_coordinate(model(x))
    # The backward pass runs after the block, on rulebooks whose memory nothing may have reused.
    gc.collect()
    voxtool.network(torch.tensor(voxels(5), device="cuda"), preset="second-kitti", layout="table")
    weights = torch.randn(features.shape, generator=torch.Generator().manual_seed(2)).cuda()
    (features * weights).sum().backward()
    return [features.detach(), x.features.grad, *(p.grad.clone() for p in model.parameters())]


def smooth(model):
    """Without ReLU's kink, where rounding would switch whole gradients on and off."""
    for module in model.modules():
        for name, child in module.named_children():
            if isinstance(child, torch.nn.ReLU):
                module.add_module(name, torch.nn.Tanh())
    return model.train()


@GPU
@pytest.mark.parametrize("algo", ["Native", "MaskImplicitGemm"], indirect=True)
@pytest.mark.parametrize("name", MAKERS)
def test_gradients_are_spconvs_own(name, algo):
    model, coords = smooth(make(name, algo, "cuda")), voxels()
    expected = gradients(model, coords, nullcontext())
    for found, wanted in zip(gradients(model, coords, use_voxtool()), expected, strict=True):
        assert_close(found, wanted)


@pytest.fixture
def trainable(request, monkeypatch):
    """A device on which spconv's backward pass runs. On the CPU, it only needs not to ask for a stream."""
    if request.param == "cpu":
        if not spconv.conv.CPU_ONLY_BUILD:
            pytest.skip("needs spconv's CPU build")
        monkeypatch.setattr("spconv.pytorch.ops.get_current_stream", lambda: 0)
    return request.param


def small_step(library, device, repeats=0, wrap=lambda model: model):
    """The output and all gradients of a small U-Net. `wrap` changes how it runs forward."""
    model = layers.unet(library, torch.nn.Tanh, 16).to(device)
    x = layers.sparse(layers.voxels(repeats=repeats), 4, device, library=library)
    features = wrap(lambda features: model(x.replace_feature(features)).features)(x.features)
    features.square().sum().backward()
    return [features, x.features.grad, *(parameter.grad for parameter in model.parameters())]


@pytest.mark.parametrize("trainable", DEVICES, indirect=True)
def test_repeated_cells_follow_the_rule_of_voxtools_layers(trainable):
    found = small_step(spconv, trainable, 40, use_voxtool())
    layers.assert_all_close(found, small_step(layers.sp, trainable, 40), 1e-4)


@pytest.mark.parametrize("trainable", DEVICES, indirect=True)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_recomputed_with_the_same_rows_after_the_block(reentrant, trainable):
    from torch.utils.checkpoint import checkpoint

    def run(wrap):
        torch.manual_seed(0)
        layer = spconv.SparseConv3d(16, 16, 3, 2, 1, bias=False).to(trainable)
        x = layers.sparse(layers.voxels(), 16, trainable, library=spconv)
        with use_voxtool():
            features = wrap(lambda features: layer(x.replace_feature(features)).features.tanh(), x.features)
        features.backward(torch.linspace(-1, 1, features.numel(), device=trainable).view_as(features))
        return x.features.grad, layer.weight.grad

    before = spconv.ops.get_indice_pairs
    found = run(lambda *arguments: checkpoint(*arguments, use_reentrant=reentrant))
    layers.assert_all_close(found, run(lambda function, features: function(features)), 1e-5)
    assert spconv.ops.get_indice_pairs is before


@pytest.mark.parametrize("trainable", DEVICES, indirect=True)
def test_a_compiled_model(trainable):
    found = small_step(
        spconv, trainable, wrap=lambda model: use_voxtool()(torch.compile(model, backend="eager"))
    )
    layers.assert_all_close(found, small_step(spconv, trainable), 1e-4)


SPCONV_COMPILES = pytest.mark.skipif(
    not os.environ.get("VOXTOOL_TEST_SPCONV_JIT"),
    reason="spconv compiles these kernels slowly, and needs the CUDA headers: set VOXTOOL_TEST_SPCONV_JIT=1",
)


@GPU
@pytest.mark.parametrize("kind", ["split", pytest.param("large", marks=SPCONV_COMPILES)])
def test_split_masks_and_large_kernels_agree_with_native(kind):
    def build(kernel, **options):
        torch.manual_seed(0)
        return spconv.SparseSequential(
            spconv.SubMConv3d(16, 16, kernel, bias=False, **options),
            spconv.SparseConv3d(16, 16, kernel, 2, 1, bias=False, indice_key="down", **options),
            spconv.SparseInverseConv3d(16, 16, kernel, "down", bias=False, **options),
        ).cuda()

    kernel = 3 if kind == "split" else 5
    options = (
        {"algo": spconv.ConvAlgo.MaskSplitImplicitGemm}
        if kind == "split"
        else {"large_kernel_fast_algo": True}
    )
    expected = gradients(build(kernel, algo=spconv.ConvAlgo.Native), voxels(), nullcontext())
    found = gradients(build(kernel, **options), voxels(), use_voxtool())
    for ours, wanted in zip(found, expected, strict=True):
        assert_close(ours, wanted)


@GPU
def test_a_side_stream_and_average_pooling():
    model = spconv.SparseSequential(spconv.SparseAvgPool3d(3, 1, 1), make("second", None, "cuda"))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_unchanged_by_adapter(model, lambda: sparse(voxels(), "cuda"))


@GPU
@pytest.mark.parametrize("subm", [True, False])
@pytest.mark.parametrize(
    ("kernel", "algo"),
    [(3, "MaskImplicitGemm"), (5, "MaskImplicitGemm"), (3, "MaskSplitImplicitGemm")],
    indirect=["algo"],
)
def test_implicit_gemm_gets_tables_and_sorted_masks(subm, kernel, algo):
    shape, stride = (7, 8, 9), 1 if subm else 2
    coords = voxels(shape=shape, count=150)
    settings = [[value] * 3 for value in (kernel, stride, 1, 1, 0)]
    with use_voxtool():
        indices = torch.tensor(coords, device="cuda")
        found = spconv.ops.get_indice_pairs_implicit_gemm(indices, 2, shape, algo, *settings, subm)
    book = brute_force_rulebook(coords, shape, kernel=kernel, stride=stride, padding=1, subm=subm)
    expected = in_layout(book, "table")
    for tensor, name in zip(found, ("out_indices", "counter", "pair_fwd", "pair_bwd"), strict=False):
        assert tensor.is_contiguous()
        np.testing.assert_array_equal(tensor.cpu().numpy(), expected[name], strict=True)
    sides = [("pair_fwd", found[4], found[6]), *([] if subm else [("pair_bwd", found[5], found[7])])]
    for name, masks, orders in sides:
        present = np.zeros(expected[name].T.shape, int)
        for mask, order, bits in zip(masks, orders, found[8], strict=True):
            assert (mask.dtype, order.dtype, bits.dtype) == (torch.int32, torch.int32, np.uint32)
            words = mask.cpu().numpy().view(np.uint32)
            assert (np.lexsort(words.T) == np.arange(len(words))).all()
            assert not (words & ~bits).any()
            present[order.cpu().numpy()] += np.unpackbits(words.view(np.uint8), 1, kernel**3, "little")
        np.testing.assert_array_equal(present, expected[name].T >= 0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_dilated_transposed_layer_keeps_spconvs_smaller_grid(device):
    layer = spconv.SparseConvTranspose2d(16, 16, 3, 2, 1, dilation=2, bias=False).to(device)
    assert_unchanged_by_adapter(layer, lambda: sparse(voxels(0, (9, 11), 90), device, (9, 11)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("mode", "uncounted"), [("no_grad", False), ("inference_mode", False), ("no_grad", True)]
)
def test_voxels_that_the_model_changes_in_place_are_indexed_again(device, mode, uncounted):
    down = spconv.SparseConv3d(16, 16, 2, 2, bias=False).to(device)
    subm = spconv.SubMConv3d(16, 16, 3, bias=False).to(device)

    def model(x):
        with getattr(torch, mode)():
            x = down(x)
            rows = x.indices.data if uncounted else x.indices
            rows[:, 1] = x.spatial_shape[0] - 1 - rows[:, 1]
            return subm(x)

    assert_unchanged_by_adapter(model, lambda: sparse(voxels(), device))


def test_bad_voxels_are_refused_and_spconv_is_restored():
    before = spconv.ops.get_indice_pairs, spconv.ops.get_indice_pairs_implicit_gemm
    layer = spconv.SparseConv3d(16, 16, 3, 2, bias=False, algo=spconv.ConvAlgo.Native)
    for coords, message in (
        ([[0, 1, -1, 1]], "negative"),
        ([[0, 0, 23, 0]], "no output voxels"),
    ):
        with pytest.raises(voxtool.DataError, match=message), use_voxtool():
            layer(sparse(np.array(coords, np.int32)))
    assert before == (spconv.ops.get_indice_pairs, spconv.ops.get_indice_pairs_implicit_gemm)


@pytest.mark.parametrize("trainable", ["cpu"], indirect=True)
def test_several_threads_give_the_results_of_one_even_after_the_block(trainable):
    def step(threads):
        torch.set_num_threads(threads)
        model, x = make("others", spconv.ConvAlgo.Native).train(), sparse(voxels(count=8000))
        x.features.requires_grad_()
        with use_voxtool():
            features = model(x).features
        features.square().sum().backward()
        assert torch.get_num_threads() == threads
        return [features, x.features.grad, *(p.grad for p in model.parameters() if p.grad is not None)]

    layers.assert_all_close(step(4), step(1), 1e-5)


@pytest.mark.parametrize("option", ["replay", "record"])
def test_voxtools_own_layers_refuse_to_replay_or_record(option, tmp_path):
    value = (
        voxtool.rulebook(voxels(), SHAPE, kernel=3, subm=True) if option == "replay" else tmp_path / "a.toml"
    )
    layer, x = layers.sp.SubMConv3d(4, 4, 3), layers.sparse(layers.voxels(), 4, "cpu")
    for model in (layer, layers.sp.SparseSequential(layer)):
        with pytest.raises(voxtool.OptionError, match="only spconv's layers"), use_voxtool(**{option: value}):
            model(x)
    with use_voxtool():
        assert len(layer(x).features) == len(x.features)


def test_untested_versions_are_named(monkeypatch):
    monkeypatch.setattr("spconv.__version__", "2.3.6")
    with pytest.warns(UserWarning, match=r"tested with spconv 2\.3\.8, not 2\.3\.6"), use_voxtool():
        pass
    monkeypatch.setattr("spconv.__version__", "2.1.25")
    with pytest.raises(voxtool.VoxtoolError, match=r"spconv 2\.1\.25 is installed"), use_voxtool():
        pass


def recorded(model, tmp_path, device="cpu"):
    with use_voxtool(record=tmp_path / "net.toml"), torch.no_grad():
        model(sparse(voxels(), device))
        model(sparse(voxels(1), device))
    return tmp_path / "net.toml"


@pytest.mark.parametrize(("device", "algo"), NATIVE_AND_GEMM, indirect=["algo"])
@pytest.mark.parametrize(
    ("name", "layout"), [("second", "pairs"), ("second", "spconv"), ("unet", "table"), ("others", "paddle")]
)
def test_a_recorded_network_is_stored_and_replayed(name, layout, device, algo, tmp_path, monkeypatch):
    model, coords = make(name, algo, device), voxels(2)
    network = voxtool.network(coords, config=recorded(model, tmp_path, device), layout=layout)
    voxtool.save(network, tmp_path / "frame.h5")
    monkeypatch.delattr("voxtool.adapters.spconv.sources.build")
    for replay in (tmp_path / "frame.h5", network):
        assert_unchanged_by_adapter(model, lambda: sparse(coords, device), replay=replay)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"coords": voxels()[::-1].copy()}, "another order"),
        ({"coords": voxels()[1:]}, "voxels that differ"),
        ({"shape": (42, 24, 28)}, "grids are: 42 x 24 x 28"),
        ({"dilation": 2}, r"geometries are: submanifold.*dilation \[2, 2, 2\]"),
        ({"subm": False, "padding": 1}, "geometries are: regular"),
    ],
)
def test_replay_refuses_another_layers_rulebook(change, message):
    book = voxtool.rulebook(**{"coords": voxels(), "shape": SHAPE, "kernel": 3, "subm": True} | change)
    with pytest.raises(voxtool.DataError, match=message), use_voxtool(book):
        spconv.SubMConv3d(16, 16, 3, bias=False, algo=spconv.ConvAlgo.Native)(sparse(voxels()))


def test_replay_needs_rulebooks(tmp_path):
    voxtool.save(voxtool.coalesce(voxels()), tmp_path / "rows.h5")
    with pytest.raises(voxtool.DataError, match="holds a coalesce result"), use_voxtool(tmp_path / "rows.h5"):
        pass


def test_recording_second_gives_its_preset(tmp_path):
    config = load_config(
        config=recorded(models.second((16, 16, 32, 64, 64, 128), spconv.ConvAlgo.Native), tmp_path)
    )
    preset = load_config("second-kitti").chain
    assert config.shape == SHAPE
    assert config.chain.steps == preset.steps
    assert config.chain.layers[1:] == preset.layers[1:]
    assert config.chain.layers[0].macs_per_pair == 2 * 16 * 16


def test_recording_follows_branches_and_clashing_keys(tmp_path):
    options = {"bias": False, "algo": spconv.ConvAlgo.Native}
    left, right = (spconv.SparseConv3d(16, 16, size, 2, indice_key='a "b"', **options) for size in (2, 3))
    up = spconv.SparseInverseConv3d(16, 16, 3, 'a "b"', **options)
    odd = spconv.SubMConv3d(16, 16, 3, indice_key="x/y", **options)
    path = recorded(lambda x: (left(x), odd(up(right(x)))), tmp_path)
    names = [layer.name for layer in load_config(config=path).chain.layers]
    assert names == ['a "b"', 'a "b"_2', 'a "b"_2_inverse', "layer1"]
    assert [layer.get("from") for layer in tomllib.loads(path.read_text())["layers"]] == [
        None,
        "input",
        None,
        None,
    ]


def test_recording_refuses_what_it_cannot_describe_and_keeps_files(tmp_path):
    first, second = (spconv.SubMConv3d(16, 16, 3, bias=False, algo=spconv.ConvAlgo.Native) for _ in range(2))
    with pytest.raises(voxtool.DataError, match="neither the model's input"):
        recorded(lambda x: (first(x), second(sparse(voxels(9)))), tmp_path)
    with pytest.raises(voxtool.DataError, match="nothing to record"):
        recorded(lambda x: x, tmp_path)
    assert not list(tmp_path.iterdir())
    (tmp_path / "net.toml").write_text("mine")
    with pytest.raises(voxtool.FileError, match="force=True"):
        recorded(first, tmp_path)
    assert (tmp_path / "net.toml").read_text() == "mine"
    with use_voxtool(record=tmp_path / "net.toml", force=True):
        first(sparse(voxels()))
    assert len(load_config(config=tmp_path / "net.toml").chain.layers) == 1


def test_a_replayed_rulebook_keeps_no_array_of_its_stored_layout():
    from voxtool.adapters.spconv.sources import _in_layout

    book = _in_layout(voxtool.rulebook(voxels(), SHAPE, kernel=3, subm=True, layout="spconv"), "table")
    assert book.pair is book.pair_num is None
    assert book.pair_fwd.shape == (27, book.num_outputs)
