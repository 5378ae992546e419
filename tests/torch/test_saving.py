"""A saved model gives what the model gives, on any frame and either device, or refuses to be saved."""

import shutil

import numpy as np
import pytest

import voxtool
from tests.helpers.generated import call, cmake_mock_options
from tests.helpers.optional import OnFirstUse, installed
from tests.helpers.running import refuse, succeed
from tests.torch.test_freezing import frame, trained
from tests.torch.test_training import run_example

torch, sp, layers = map(OnFirstUse, ("torch", "voxtool.torch", "tests.helpers.sparse_layers"))
nn, F = OnFirstUse("torch.nn"), OnFirstUse("torch.nn.functional")
pytestmark = installed("torch")

RANGED = {"voxel_size": 0.1, "range": (0, 0, 0, 1.2, 1.0, 0.8), "max_points": 3, "max_voxels": 500}


@pytest.fixture
def saved(tmp_path, backend):
    def save(model, example, **options):
        sp.save_model(model, example, tmp_path / "model.h5", force=True, **options)
        return voxtool.load_model(tmp_path / "model.h5", device=backend.name)

    return save


def cloud(seed, count, size=1.0):
    return (np.random.default_rng(seed).random((count, 4)) * size).astype("f4")


def assert_matches(found, expected, tolerance=1e-5):
    if isinstance(expected, dict):
        assert list(found.outputs) == list(expected)
        for name, each in expected.items():
            assert_matches(found.outputs[name], each, tolerance)
        return
    if isinstance(expected, sp.SparseConvTensor):
        np.testing.assert_array_equal(found.coords, expected.indices)
        assert (list(found.spatial_shape), found.batch_size) == (expected.spatial_shape, expected.batch_size)
        expected = expected.features
    (ours,) = (each for each in (found.features, found.dense, found.labels) if each is not None)
    assert (ours.shape, ours.dtype.name) == (expected.shape, str(expected.dtype).removeprefix("torch."))
    expected = expected.detach().double().numpy()
    scale = abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(initial=0)
    np.testing.assert_allclose(ours.astype("f8"), expected, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 5e-3), ("bfloat16", 5e-2)])
def test_a_unet_on_points_of_any_number(saved, backend, dtype, tolerance):
    dtype = getattr(torch, dtype)
    model = trained(layers.unet(), "cpu").to(dtype)
    loaded = saved(model, sp.tensor(voxtool.voxelize(cloud(0, 40), **RANGED), dtype=dtype), **RANGED)
    first = loaded(cloud(1, 100))
    for points in (cloud(2, 3), cloud(2, 0), cloud(3, 9) + 5, cloud(4, 1500), [cloud(5, 90), cloud(6, 0)]):
        voxels = voxtool.voxelize(points, **RANGED)
        found = loaded(points)
        assert_matches(found, model(sp.tensor(voxels, dtype=dtype)), tolerance)
        assert found.features.tobytes() == loaded(voxels).features.tobytes()
        np.testing.assert_array_equal(found.to_points(found.coords, -1), voxels.to_points(voxels.coords, -1))
    again = backend.get(loaded(backend.put(cloud(1, 100))))  # The buffers have grown since.
    assert again.features.tobytes() == first.features.tobytes()
    labels = loaded(cloud(1, 100), classes=True)
    assert labels.features is None
    np.testing.assert_array_equal(labels.labels, first.features.astype("f4").argmax(1))


def row_functions(dtype):
    torch.manual_seed(0)
    modules = [nn.BatchNorm1d(40), nn.LayerNorm(40), nn.LayerNorm(40, elementwise_affine=False), nn.PReLU(40)]
    modules += [
        nn.GELU(),
        nn.GELU("tanh"),
        nn.LeakyReLU(0.1, True),
        nn.ELU(0.7),
        nn.CELU(0.6),
        nn.Softplus(2, 3),
    ]
    names = "ReLU ReLU6 SELU SiLU Mish Hardswish Hardsigmoid Hardtanh Sigmoid LogSigmoid Tanh Softsign"
    modules += [
        nn.Softmax(1),
        nn.LogSoftmax(-1),
        nn.Linear(40, 3),
        *(getattr(nn, n)() for n in names.split()),
    ]
    for parameter in nn.ModuleList(modules).parameters():
        parameter.data.normal_()
    trained(nn.ModuleList(modules), "cpu").to(dtype)
    vector, picked = torch.rand(40, dtype=dtype), torch.tensor([5, 0, 5])
    return [
        *(lambda f, module=module: module(f.clone()) for module in modules),
        lambda f: (2 - f) * vector + f / 3 - f * f.sigmoid() + torch.add(f, vector, alpha=2),
        lambda f: f.abs().sqrt() + f.abs().log().exp() + (f**2 + 1).rsqrt() + 2**f - (-f).clamp(min=0.5),
        lambda f: torch.maximum(f[:, :20], f[:, 20:]) / torch.minimum(*f.exp().chunk(2, 1)),
        lambda f: torch.cat([f[:, 3:30:4], f[:, picked], f.flip(1).half(), torch.ones_like(f[:, :1])], 1),
        lambda f: F.normalize(f) * f.mean(1, keepdim=True) + f.amax(1)[:, None] + f[:, 7].unsqueeze(1),
        lambda f: f.new_full((len(f), 2), 3.0) + f.sum(1, keepdim=True),
        lambda f: f.view(-1, 4, 10),
        lambda f: f.max(1).values,
        lambda f: f.max(1).indices,
        lambda f: f.relu().clamp(max=1).argmax(1),
    ]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-13)])
def test_every_function_of_rows(saved, dtype, tolerance):
    functions = row_functions(dtype := getattr(torch, dtype))

    def model(x):
        return {str(number): function(x.features) for number, function in enumerate(functions)}

    loaded, x = saved(model, frame("cpu", channels=40, dtype=dtype)), frame("cpu", 1, 30, 40, 1, dtype)
    x.features.data[0] *= 4
    x.features.data[1, 35] = torch.nan
    for output in (expected := model(x)).values():
        if not output.is_floating_point():  # These become labels, and torch would name the NaN's channel.
            output[1] = -1
    assert_matches(loaded(x), expected, tolerance)


def test_pooling_and_dense_outputs_for_any_batch_size(saved, tmp_path):
    conv = trained(sp.SparseConv3d(4, 6, 3, 2, 1), "cpu")
    pools = sp.SparseMaxPool3d(2), sp.SparseAvgPool3d(3, 2, 1), sp.SparseMaxPool3d(2, true_maximum=True)
    up = trained(sp.SparseConvTranspose3d(6, 2, 3, 2), "cpu")

    def model(x):
        y = conv(x)
        dense = y.dense()
        frames, channels, depth, height, width = dense.shape
        flat = dense.view(frames, channels * depth, height, width)
        outputs = {"bev": flat, "last": y.dense(False), "turned": flat.permute(0, 2, 3, 1), "up": up(y)}
        outputs |= {"scores": (dense.flatten(1) * 2).sigmoid(), "swapped": dense.transpose(1, 3)}
        return outputs | {f"pool{number}": pool(x) for number, pool in enumerate(pools)}

    loaded = saved(model, frame("cpu", batch=1))
    for seed, count, batch in ((1, 500, 3), (2, 0, 2), (3, 20, 1)):
        x = frame("cpu", seed, count, batch=batch)
        assert_matches(result := loaded(x), model(x))
        voxtool.save(result, tmp_path / "out.h5", force=True)
        assert_matches(voxtool.load(tmp_path / "out.h5"), model(x))


def test_without_a_range_no_edge_of_the_grid_cuts_anything_off(saved):
    model = trained(sp.SparseSequential(sp.SparseConv3d(4, 4, 3, 2, 1), sp.SparseConv3d(4, 4, 3, 2)), "cpu")
    loaded = saved(model, frame("cpu"), voxel_size=0.1)
    for seed, size in enumerate((0.1, 0.6, 30, 0.8)):
        points = cloud(seed, 200, size) - 7
        found, expected = loaded(points), model(sp.tensor(voxtool.voxelize(points, 0.1, shape=999)))
        expected.spatial_shape = list(found.spatial_shape)
        assert (found.coords[:, 1:] < found.spatial_shape).all()
        assert_matches(found, expected)
    assert len(loaded(cloud(0, 0)).coords) == 0
    assert_matches(loaded(x := frame("cpu", 1)), model(x))  # A grid that is stated is kept.


def test_a_level_may_be_empty(saved):
    model = trained(sp.SparseSequential(sp.SparseConv3d(4, 4, 2, 3), nn.BatchNorm1d(4), sp.ToDense()), "cpu")
    x = frame("cpu")
    missed = x.select_by_index(x.indices[:, 1] % 3 == 2)
    assert_matches(saved(model, x)(missed), model(missed))


def test_a_model_may_skip_work_on_no_rows(saved):
    def model(x):
        return (x.replace_feature(x.features.exp()) if len(x.features) else x).dense()

    loaded = saved(model, frame("cpu"))
    for count in (0, 1, 50):
        assert_matches(loaded(x := frame("cpu", 1, count)), model(x))


def test_nested_outputs_are_named_and_numbers_are_left_out(saved):
    def model(x):
        return {"a": (x.features * 2, [x]), "stride": 8, "coords": x.indices}

    x = frame("cpu")
    assert_matches(saved(model, x)(x), {"a.0": x.features * 2, "a.1.0": x})


def test_inputs_that_do_not_suit_are_refused(saved, tmp_path, monkeypatch):
    x = frame("cpu")
    loaded = saved(trained(layers.unet(), "cpu"), x)
    rows, features = x.indices.numpy(), x.features.detach().numpy()
    for arguments, message in (
        ((cloud(0, 5),), "no voxel_size"),
        ((rows, features[:, :3]), "takes 4 features, but the input has 3"),
        ((rows,), "the input has 0"),
        ((rows, features[1:]), "a row for each"),
        ((rows[:, 1:], features), "3 axes"),
        ((rows[[0, 0]], features[:2]), "repeat|duplicate|same"),
        ((rows + np.int32([0, 0, 0, 99]), features), "outside"),
    ):
        with pytest.raises(voxtool.DataError, match=message):
            loaded(*arguments)
    assert len(loaded(rows, features).coords) == len(rows)
    monkeypatch.chdir(tmp_path)
    np.save("scan.npy", cloud(0, 50))
    assert "again with a voxel_size" in refuse("infer scan.npy --model model.h5")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda x: x.features.cumsum(1), {}, "cumsum cannot be saved"),
        (lambda x: x.features.mean(0), {}, "mean cannot be saved, because it mixes"),
        (lambda x: F.max_pool3d(x.dense(), 2), {}, "max_pool3d.* cannot be saved"),
        (lambda x: x.dense().flatten(), {}, "frames as its first axis"),
        (lambda x: x.dense().transpose(0, 1), {}, "frames as its first axis"),
        (lambda x: x.features * x.batch_size, {}, "depends on the batch size"),
        (lambda x: x.features * (2 if len(x.features) > 9 else 3), {}, "branches on a size"),
        (lambda x: x.dense() + (1 if len(x.features) else 2), {}, "empty frame differently"),
        (lambda x: x.features * x.indices[:, :1], {}, "cannot be saved"),
        (lambda x: {"a/b": x}, {}, "no usable name"),
        (lambda x: (x, torch.ones(2)), {}, "does not depend on the input"),
        (lambda x: x, {"voxel_sise": 1}, "Did you mean 'voxel_size'"),
        (lambda x: x, {"range": RANGED["range"]}, "needs a voxel_size"),
        (lambda x: x, {"preset": "second-kitti"}, "example's grid does not suit"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_name(tmp_path, model, options, message):
    with pytest.raises(voxtool.OptionError, match=message):
        sp.save_model(model, frame("cpu"), tmp_path / "model.h5", **options)
    assert not list(tmp_path.iterdir())


def test_only_the_same_model_replaces_a_file(tmp_path):
    path, x = tmp_path / "model.h5", frame("cpu")
    for _ in range(2):
        sp.save_model(lambda x: x.features * 2, x, path)
    for other, options in ((3, {}), (2, {"voxel_size": 1})):
        with pytest.raises(voxtool.VoxtoolError, match="force=True"):
            sp.save_model(lambda x, factor=other: x.features * factor, x, path, **options)


def test_the_example_goes_on_to_infer_and_to_c(request, tmp_path, backend, capsys, monkeypatch):
    run_example(capsys, monkeypatch, "--device", "cpu", "--steps", "20", "--save", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    succeed("infer scan.bin --width 3 --model model.h5 --device", backend.name)
    result, expected = voxtool.load("scan.infer.h5"), np.load("classes.npy")
    assert len(set(expected)) == 3
    np.testing.assert_array_equal(result.to_points(result.labels), expected)
    if backend.name != "cpu" and shutil.which("cmake"):
        np.testing.assert_array_equal(classes_from_c(request.config.getoption("--emulate-gpu")), expected)


def classes_from_c(emulated):
    import cupy

    architecture = cupy.cuda.Device().compute_capability
    succeed(f"compile model.h5 -o c --arch {architecture} --points 10000 --capacity 10000")
    call("cmake", "-S", "c", "-B", "build", *(cmake_mock_options(".") if emulated else ()))
    call("cmake", "--build", "build")
    call("build/model_example", "scan.bin", "output", env={"LD_LIBRARY_PATH": "."} if emulated else None)
    return np.fromfile("output0.bin", np.int64)[np.fromfile("output2.bin", np.int32)]


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_model_that_computes_with_its_grid_needs_a_fixed_one(as_tensor, tmp_path):
    def model(x):
        return x.features / (torch.tensor([1, *x.spatial_shape]) if as_tensor else x.spatial_shape[0])

    x = sp.tensor(voxtool.voxelize(cloud(0, 300), **RANGED))
    with pytest.raises(voxtool.OptionError, match="computes with the grid's size"):
        sp.save_model(model, x, tmp_path / "model.h5", voxel_size=0.1)
    sp.save_model(model, x, tmp_path / "model.h5", **RANGED)
    assert_matches(voxtool.load_model(tmp_path / "model.h5", device="cpu")(cloud(0, 300)), model(x))
