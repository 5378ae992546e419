"""`freeze`, `graphed`, `record`, `save_model` and `torch.compile` on models of signed cells."""

import copy

import numpy as np
import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed
from tests.helpers.running import refuse, succeed, write
from voxtool.core.errors import DataError, LimitError, OptionError

torch, sp, oracle, unets = map(
    OnFirstUse, ("torch", "voxtool.torch", "tests.helpers.minkowski_oracle", "tests.helpers.minkunet")
)
pytestmark = installed("torch")
WHERE = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])


@pytest.fixture
def ME():
    return pytest.importorskip("voxtool.minkowski")


@pytest.fixture
def frame(ME):
    def make(device="cpu", seed=0, count=300, shift=0, outlier=None, channels=4, **options):
        coordinates = oracle.cells(seed, 3, count, -14, 12, **options)
        coordinates[:, 1:] += torch.tensor(shift, dtype=torch.int32)
        if outlier:
            coordinates[0, 1] = outlier
        return ME.SparseTensor(
            oracle.noise(len(coordinates), channels, seed=seed).float(), coordinates, device=device
        )

    return make


@pytest.fixture
def unet(ME):
    torch.manual_seed(0)
    return unets.minkunet(ME)


NEW_FRAMES = [
    {"seed": 1},
    {"seed": 2, "count": 200, "shift": (-1001, 3, 77_777)},
    {"seed": 3, "count": 250, "shift": 253, "frames": 1},
    {"seed": 4, "outlier": -9000},
    {"seed": 5, "frames": 4, "count": 900},
]


def assert_same(found, expected):
    assert found.tensor_stride == expected.tensor_stride
    assert torch.equal(found.C, expected.C)
    torch.testing.assert_close(found.F, expected.F, rtol=1e-4, atol=1e-4)


def step(model, x):
    model.zero_grad()
    y = model(x)
    y.F.tanh().sum().backward()
    return y, [each.grad for each in model.parameters()], list(model.buffers())


def assert_same_step(model, twin, make):
    (y, *found), (expected_y, *expected) = step(model, make()), step(twin, make())
    assert_same(y, expected_y)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_minkunet_is_spconvs_layers_on_a_moved_grid(unet, frame, device):
    x, twin = frame(device), unets.spconv_twin(sp, unet).to(device)
    rows = x.C + torch.tensor([0, 16, 16, 16], dtype=torch.int32, device=device)
    expected = twin(sp.SparseConvTensor(x.F, rows, [32] * 3, 2)).features
    torch.testing.assert_close(unet.to(device)(x).F, expected, rtol=1e-4, atol=1e-4)


def test_a_frozen_minkunet_takes_frames_anywhere(unet, frame, device, request):
    unet = unet.to(device).eval()
    frozen = sp.freeze(unet, frame(device))
    for number, options in enumerate(NEW_FRAMES):
        y = frozen(x := frame(device, **options))
        assert_same(y, unet(frame(device, **options)))
        assert (y.coordinate_manager, y.coordinate_map_key) == (x.coordinate_manager, x.coordinate_map_key)
        if request.node.get_closest_marker("gpu"):
            assert frozen.ungraphed_calls == max(number - 2, 0)
    with pytest.raises(LimitError, match="A frozen model takes frames within"):
        frozen(frame(device, outlier=10**6))


def test_layers_go_on_from_a_frozen_encoder(ME, frame, device):
    downs = [ME.MinkowskiConvolution(4, 4, stride, stride, dimension=3) for stride in (2, 3)]
    ups = [ME.MinkowskiConvolutionTranspose(4, 4, stride, stride, dimension=3) for stride in (3, 2)]
    encoder, decoder = (torch.nn.Sequential(*each).to(device).eval() for each in (downs, ups))
    frozen = sp.freeze(lambda x: {"deep": encoder(x)}, frame(device))
    for options in NEW_FRAMES[1:4]:
        found, expected = frozen(frame(device, **options))["deep"], encoder(frame(device, **options))
        assert_same(found, expected)
        assert_same(decoder(found), decoder(expected))
    with pytest.raises(DataError, match="had before the call"):
        sp.freeze(decoder, expected)


def test_a_frozen_model_that_reads_coordinates(ME, frame):
    pool = ME.MinkowskiSumPooling(2, 2, dimension=3)

    def model(x):
        y = pool(x)
        return y * y.C.float()

    frozen = sp.freeze(model, frame())
    for options in ({"seed": 1}, {"shift": 16}, {"shift": -3001}):
        assert_same(frozen(frame(**options)), model(frame(**options)))


@pytest.mark.parametrize("tool", ["freeze", "graphed", "save_model", "record"])
def test_pruning_is_refused_by_name(ME, frame, tool, tmp_path):
    layer = ME.MinkowskiConvolution(4, 4, 3, dimension=3).eval()

    def model(x):
        return layer(ME.MinkowskiPruning()(x, x.F[:, 0] > 0))

    with pytest.raises(voxtool.VoxtoolError, match=r"(?i)pruning"):
        getattr(sp, tool)(model, frame(), *[tmp_path / "file"] * (tool in ("save_model", "record")))


def test_other_refusals_name_the_layer(ME, frame):
    models = {
        "MinkowskiGlobalMaxPooling": ME.MinkowskiGlobalMaxPooling().eval(),
        "MinkowskiInstanceNorm": ME.MinkowskiInstanceNorm(4).eval(),
        "Interpolation": lambda x: x.features_at_coordinates(x.C.float()),
        "union": lambda x: x + ME.MinkowskiSumPooling(2, 2, dimension=3)(x),
        "expand_coordinates": ME.MinkowskiConvolution(4, 4, 3, expand_coordinates=True, dimension=3).eval(),
    }
    for name, model in models.items():
        with pytest.raises(OptionError, match=name):
            sp.freeze(model, frame())


def test_a_graphed_minkunet_trains_on_frames_anywhere(unet, frame, device, request):
    twin = copy.deepcopy(unet.to(device))
    fast = sp.graphed(unet, frame(device))
    assert fast.module is unet
    for number, options in enumerate(NEW_FRAMES[:4]):
        assert_same_step(fast, twin, lambda options=options: frame(device, **options))
        if request.node.get_closest_marker("gpu") and number < 2:
            assert not fast.ungraphed_calls
    assert_same(fast.eval()(frame(device)), twin.eval()(frame(device)))


def classifier_trunk(ME):
    """Parent strides, two layers onto one level, a cross, an even kernel, groups, pooling and unpooling."""
    cross, axes = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=3), {"dimension": 3}
    shortcut = ME.MinkowskiConvolution(4, 4, 1, 2, **axes)
    return torch.nn.Sequential(
        ME.MinkowskiConvolution(4, 4, kernel_generator=cross, **axes),
        ME.MinkowskiMaxPooling(2, 2, **axes),
        ME.modules.resnet_block.BasicBlock(4, 4, 2, downsample=shortcut, **axes),
        ME.MinkowskiChannelwiseConvolution(4, 2, **axes),
        ME.MinkowskiConvolutionTranspose(4, 4, 3, 2, **axes),
        ME.MinkowskiPoolingTranspose(2, 2, **axes),
    )


def test_other_kernels_are_graphed_and_frozen(ME, frame, device):
    twin = copy.deepcopy(model := classifier_trunk(ME).to(device))
    fast = sp.graphed(model, frame(device))
    assert_same_step(fast, twin, lambda: frame(device, **NEW_FRAMES[1]))
    frozen = sp.freeze(model.eval(), frame(device))
    assert_same(frozen(frame(device, **NEW_FRAMES[1])), model(frame(device, **NEW_FRAMES[1])))


@pytest.mark.parametrize(("channels", "groups"), [(4, 1), (4, 4), (32, 2), (128, 2)])
def test_a_graph_reads_each_kernel_where_it_lies(ME, frame, device, channels, groups):
    """So no step reorders a kernel's offsets or those of its gradient."""
    cross = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=3)
    options = {"dimension": 3, "groups": groups, "bias": True}
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        ME.MinkowskiConvolution(channels, channels, kernel_generator=cross, **options),
        ME.MinkowskiConvolution(channels, channels, (3, 1, 3), **options),
        ME.MinkowskiConvolutionTranspose(channels, channels, (1, 3, 3), **options),
        ME.MinkowskiConvolution(channels, channels, 2, 2, **options),
    ).to(device)
    twin, fast = copy.deepcopy(model), sp.graphed(model, frame(device, count=60, channels=channels))
    (variant,) = fast._graphed[0]._variants.values()
    kinds = {type(each).__name__ for each in variant.training.model.operations}
    assert kinds == {"LearnedConvolution", "Turn", "WeightGradient", "BiasGradient"}

    def dense_frame():
        cells = oracle.cells(1, 3, 60, -2, 2)
        return ME.SparseTensor(oracle.noise(len(cells), channels).float(), cells, device=device)

    assert_same_step(fast, twin, dense_frame)
    assert fast.ungraphed_calls == (variant._passes is None)


def test_other_kernels_are_recorded_and_saved(ME, frame, tmp_path):
    model, x = classifier_trunk(ME).eval(), frame(**NEW_FRAMES[1])
    text = sp.record(model, frame(), tmp_path / "network.toml").read_text()
    assert all(words in text for words in ('mode = "parent"', "cross = true", "onto = "))
    result = voxtool.load_model(saved(model, frame(), tmp_path), device="cpu")(x)
    np.testing.assert_allclose(result.features, model(x).F.detach(), 1e-4, 1e-4)


def test_record(unet, frame, tmp_path):
    unet(x := frame(seed=1))
    path = sp.record(unet, frame(), tmp_path / "network.toml")
    network = voxtool.network(x.C.numpy() + np.array([0, 16, 16, 16], np.int32), config=path)
    sizes = [len(x.coordinate_manager.get_coordinates(stride)) for stride in (1, 2, 4)]
    assert {book.num_outputs for book in network.layers.values()} == set(sizes)
    assert [book.mode for book in network.layers.values()].count("inverse") == 2


def saved(model, example, folder, **options):
    sp.save_model(model, example, path := folder / "model.h5", **options)
    return path


def test_a_saved_minkunet_takes_negative_cells(unet, frame, backend, tmp_path):
    def model(x):
        return {"fine": unet(x), "coarse": unet.resample[0](unet.stem(x))}

    unet.eval()
    loaded = voxtool.load_model(saved(model, frame(), tmp_path), device=backend.name)
    for options in NEW_FRAMES:
        x = frame(**options)
        results = loaded(x.C.numpy(), x.F.numpy()).outputs
        for name, y in model(x).items():
            np.testing.assert_array_equal(results[name].coords * [1, *y.tensor_stride], y.C)
            np.testing.assert_allclose(results[name].features, y.F.detach(), 1e-4, 1e-4)
    np.testing.assert_array_equal(loaded(x).outputs["fine"].features, results["fine"].features)


@pytest.mark.parametrize("options", [{}, {"range": (-8, -10, -12, 7.5, 9, 12)}])
def test_a_saved_minkunet_takes_points(ME, unet, frame, options, tmp_path):
    points = np.random.default_rng(0).uniform((-2.4, -3.3, 1.1, 0), (4, 3, 5, 1), (900, 4)).astype(np.float32)
    path = saved(unet.eval(), frame(), tmp_path, voxel_size=0.5, **options)
    field = ME.TensorField(
        torch.from_numpy(points), ME.utils.batched_coordinates([points[:, :3] * 2], torch.float32)
    )
    expected = unet(field.sparse()).slice(field).F.detach()
    result = voxtool.load_model(path, device="cpu")(points)
    np.testing.assert_allclose(result.to_points(result.features), expected, 1e-4, 1e-4)
    np.save(scan := tmp_path / "scan.npy", points)
    for name, flags in {"whole.h5": (), "tiled.h5": ("--tile", 5)}.items():
        succeed("infer", scan, "--model", path, "-o", tmp_path / name, "--device", "cpu", *flags)
        result = voxtool.load(tmp_path / name)
        np.testing.assert_allclose(result.to_points(result.features), expected, 1e-4, 1e-4)


@pytest.mark.parametrize("flags", [(), ("--shift",), ("--shift", "--tile", 9)], ids=str)
def test_a_shift_leaves_a_saved_minkunets_results_as_they_are(unet, frame, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, x = saved(unet.eval(), frame(), tmp_path), frame(seed=1, shift=(-1001, 3, 778))
    write("in.h5", coords=x.C.numpy(), features=x.F.numpy())
    succeed("infer in.h5 -o out.h5 --device cpu --model", path, *flags)
    result = voxtool.load("out.h5")
    np.testing.assert_array_equal(result.coords[:, 1:] + result.attrs.get("shift", 0), x.C[:, 1:])
    np.testing.assert_allclose(result.features, unet(x).F.detach(), 1e-4, 1e-4)


def test_coarse_results_of_points_have_a_shift(ME, frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pool = ME.MinkowskiAvgPooling(4, 4, dimension=3).eval()
    path = saved(pool, frame(channels=3), tmp_path, voxel_size=1)
    points = np.random.default_rng(0).uniform(-9, 9, (50, 3)).astype(np.float32)
    np.save(scan := tmp_path / "scan.npy", points)
    succeed("infer", scan, "--model", path, "-o", tmp_path / "out.h5", "--device", "cpu")
    result = voxtool.load(tmp_path / "out.h5")
    np.testing.assert_array_equal(
        result.coords[:, 1:] + result.attrs["shift"], np.unique(points // 4, axis=0)
    )
    assert "cannot run on tiles" in refuse("infer", scan, "--model", path, "--tile", 8, code=2)
    with pytest.raises(OptionError, match=r"repeat every \[4, 4, 4\]"):
        saved(pool, frame(channels=3), tmp_path, voxel_size=1, range=(-50, -48, -48, 48, 48, 48))


@WHERE
def test_a_compiled_minkunet_is_one_graph(unet, frame, where):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    twin, counter = copy.deepcopy(unet.to(where)), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(unet, fullgraph=True, backend=counter, dynamic=True)
    for options in NEW_FRAMES[:2] + NEW_FRAMES[3:]:
        assert_same_step(compiled, twin, lambda options=options: frame(where, **options))
    assert counter.frame_count <= 2


def test_a_compiled_program_may_make_its_own_tensors(ME):
    torch.compiler.reset()
    cross = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=2)
    down, up = (
        kind(3, 3, 3, 2, dimension=2)
        for kind in (ME.MinkowskiConvolution, ME.MinkowskiGenerativeConvolutionTranspose)
    )
    same = ME.MinkowskiConvolutionTranspose(3, 3, kernel_generator=cross, dimension=2)
    layers = torch.nn.Sequential(
        same, down, ME.MinkowskiInstanceNorm(3), up, ME.MinkowskiMaxPooling(2, dimension=2)
    )
    prune, pool, scale = (
        ME.MinkowskiPruning(),
        ME.MinkowskiGlobalAvgPooling(),
        ME.MinkowskiBroadcastMultiplication(),
    )

    def program(features, positions):
        x = (field := ME.TensorField(features, positions)).sparse()
        y = layers(x) + x
        return prune(scale(y, pool(y)), y.F[:, 0] > 0).interpolate(field).F + x.slice(field).F

    compiled = torch.compile(program, fullgraph=True, backend="aot_eager", dynamic=True)
    for count in (60, 90):
        positions = oracle.cells(count, 2, count) * torch.tensor([1, 0.6, 0.6])
        features = oracle.noise(len(positions), 3).float().requires_grad_()
        found, expected = compiled(features, positions), program(features, positions)
        oracle.assert_same(found, expected, [features, *layers.parameters()], 1e-4, keep=False)
    with pytest.raises(LimitError, match="In compiled code"):
        compiled(features, positions * torch.tensor([1, 1e8, 1]))


def test_a_saved_model_refuses_a_tensor_with_a_stride(ME, frame, tmp_path):
    sp.save_model(ME.MinkowskiConvolution(4, 4, 3, dimension=3).eval(), frame(), tmp_path / "model.h5")
    with pytest.raises(DataError, match="tensor_stride"):
        voxtool.load_model(tmp_path / "model.h5", device="cpu")(
            ME.MinkowskiSumPooling(2, 2, dimension=3)(frame())
        )


def test_a_saved_models_strides_count_from_the_cell_0_wherever_the_grid_starts(ME, frame, tmp_path):
    path = saved(
        ME.MinkowskiAvgPooling((4, 2, 4), (4, 2, 4), dimension=3).eval(),
        frame(channels=3),
        tmp_path,
        voxel_size=1,
    )
    points = np.random.default_rng(0).uniform(-6.9, 9, (200, 3)).astype(np.float32)
    expected = np.unique(points // (4, 2, 4), axis=0)
    voxels = voxtool.voxelize(points, voxel_size=1, axes="xyz", range=(-9, -11, -10, 9, 9, 9))
    result = voxtool.load_model(path, device="cpu")(voxels)
    np.testing.assert_array_equal(result.coords[:, 1:] + result.attrs["shift"], expected)
    np.save(scan := tmp_path / "scan.npy", points)
    succeed("network", scan, "--config", path, "-o", tmp_path / "network.h5", "--device", "cpu")
    for network in (voxtool.network(points, config=path), voxtool.load(tmp_path / "network.h5")):
        np.testing.assert_array_equal(network.layers["layer1"].out_coords[:, 1:], expected - expected.min(0))
    assert voxtool.stats([scan], config=path, device="cpu").layers[0].voxels.total == len(expected)


def test_maps_that_no_layer_uses_forwards_are_recorded(ME, frame, tmp_path):
    pool, up = (
        ME.MinkowskiMaxPooling(3, 3, dimension=3),
        ME.MinkowskiConvolutionTranspose(4, 4, 2, 3, dimension=3),
    )
    path = sp.record(torch.nn.Sequential(pool, up), x := frame(), tmp_path / "network.toml")
    *_, last = voxtool.network(x.C.numpy() + np.array([0, 18, 18, 18], np.int32), config=path).layers.values()
    y = pool(x)
    pairs = x.coordinate_manager.kernel_map(
        y.coordinate_map_key, x.coordinate_map_key, 3, 2, is_transpose=True
    )
    assert (last.num_inputs, last.num_outputs) == (len(y), len(x))
    assert last.num_pairs == sum(each.shape[1] for each in pairs.values())


def test_compiled_code_pools_between_the_strides_and_broadcasts_given_rows(ME):
    pool, add = ME.MinkowskiSumPooling(2, 2, dimension=2), ME.MinkowskiBroadcastAddition()

    def program(features, cells, frames):
        y = pool(ME.SparseTensor(features, cells, 2))
        return add(y, ME.SparseTensor(features[:2], frames, coordinate_manager=y.coordinate_manager)).F

    cells = oracle.cells(0, 2)
    given = oracle.noise(len(cells), 2), cells, torch.tensor([[1, 0, 0], [0, 0, 0]], dtype=torch.int32)
    compiled = torch.compile(program, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*given), program(*given))
