"""`torch.compile` and `torch.export` see whole models, for any number of rows."""

import copy
import io

import numpy as np
import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed

torch, sp, layers, backbones = (
    OnFirstUse("torch"),
    OnFirstUse("voxtool.torch"),
    OnFirstUse("tests.helpers.sparse_layers"),
    OnFirstUse("tests.helpers.backbones"),
)
pytestmark = installed("torch")
WHERE = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def frame(device, seed=0, count=200, channels=4, shape=None, **options):
    shape = shape or layers.SHAPE
    return layers.sparse(layers.voxels(seed, count, shape, **options), channels, device, shape=shape)


def exported(model, x):
    rows = torch.export.Dim("rows")
    return torch.export.export(model, (x,), dynamic_shapes=([{0: rows}, {0: rows}],))


@WHERE
def test_a_unet_trains_as_one_graph_for_any_rows(where):
    from torch._dynamo.testing import CompileCounterWithBackend

    model = layers.unet(activation=torch.nn.Tanh).to(where)
    twin, counter = (
        copy.deepcopy(model),
        CompileCounterWithBackend("inductor" if where == "cuda" else "aot_eager"),
    )
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for seed, (count, repeats) in enumerate([(200, 0), (300, 0), (50, 20), (400, 0)]):
        found, expected = (
            layers.step(each, frame(where, seed, count, repeats=repeats)) for each in (compiled, twin)
        )
        layers.assert_all_close([*found, *model.buffers()], [*expected, *twin.buffers()], 1e-4)
    assert counter.frame_count == 2  # torch tries the first sizes as constants.


@WHERE
def test_every_other_layer_has_its_gradient(where):
    down, up = sp.SparseMaxPool3d(3, 2, 1, indice_key="a"), sp.SparseInverseConv3d(4, 4, 3, "a").to(where)
    grow, mean = sp.SparseConvTranspose3d(4, 4, 3, 1, 1).to(where), sp.SparseAvgPool3d(2)
    add, cat = sp.functional.sparse_add, torch.cat
    overall = sp.SparseGlobalMaxPool(), sp.SparseGlobalAvgPool()

    def model(x):
        coarse = down(x)
        y = up(add(coarse, coarse)) + x
        union = add(grow(y), x)
        parts = [y.dense(), mean(union).dense(False), *(each(union) for each in overall)]
        return cat([each.flatten() for each in parts])

    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend="inductor" if where == "cuda" else "aot_eager"
    )
    for x in (frame(where), frame(where, 1, 60, repeats=20)):
        found, expected = (
            [y, *layers.gradients(y, [x.features, up.weight])] for y in (compiled(x), model(x))
        )
        layers.assert_all_close(found, expected, 1e-5)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("through", ["indices", "an earlier reference"])
def test_compiled_code_sees_edits_and_refuses_other_rows(through, fullgraph):
    first, second, keyed = (
        sp.SubMConv3d(4, 4, 3, indice_key="a"),
        sp.SubMConv3d(4, 4, 3),
        sp.SubMConv3d(4, 4, 3, indice_key="a"),
    )

    def model(x, last):
        rows = x.indices
        y = first(x)
        rows = y.indices if through == "indices" else rows
        rows[:, 1] = 8 - rows[:, 1]
        return last(y).features

    compiled = torch.compile(model, fullgraph=fullgraph, backend="aot_eager")
    layers.assert_close(compiled(frame("cpu"), second), model(frame("cpu"), second), 1e-6)
    with pytest.raises(voxtool.DataError, match="built for other voxels"):
        compiled(frame("cpu"), keyed)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_grid_may_be_a_numpy_array_or_follow_the_rows(fullgraph):
    """OpenPCDet has the first, and Pointcept the second."""
    down, neck, make = layers.unit(sp.SparseConv3d(4, 4, 3, 2)), torch.nn.Conv3d(4, 1, 3), sp.SparseConvTensor
    grid, add = np.array(layers.SHAPE), torch.add

    def model(features, indices):
        fitted = add(indices[:, 1:].amax(0), 96).tolist()
        return neck(down(make(features, indices, grid, 2)).dense()), down(
            make(features, indices, fitted, 2)
        ).features

    compiled = torch.compile(model, fullgraph=fullgraph, dynamic=True, backend="aot_eager")
    for x in (frame("cpu"), frame("cpu", 1, 90, shape=(5, 5, 5))):
        layers.assert_all_close(compiled(x.features, x.indices), model(x.features, x.indices), 1e-5)


@WHERE
def test_compiled_and_eager_parts_share_their_rulebooks(where):
    expected = layers.step(layers.unet(activation=torch.nn.Tanh).to(where), frame(where, repeats=20))
    for name in ("down", "up"):
        model = layers.unet(activation=torch.nn.Tanh).to(where)
        getattr(model, name).compile(fullgraph=True, backend="aot_eager")
        layers.assert_all_close(layers.step(model, frame(where, repeats=20)), expected, 1e-4)


@WHERE
def test_autocast_is_compiled_in(where):
    model, x = layers.unet(activation=torch.nn.Tanh).to(where), frame(where)
    with torch.autocast(where, torch.bfloat16):
        found = layers.step(torch.compile(model, fullgraph=True, backend="aot_eager"), x)
    assert [each.dtype for each in found[:3]] == [torch.bfloat16, torch.float32, torch.float32]
    layers.assert_all_close(found, layers.step(model, x), 10 * layers.TOLERANCE[torch.bfloat16])


@WHERE
def test_an_exported_unet_is_saved_and_takes_any_frame(where):
    model, file = layers.unet().to(where).eval(), io.BytesIO()
    program = exported(model, frame(where))
    program.example_inputs = None
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    for x in (frame(where, 1, 500), frame(where, 2, 30, repeats=9), frame(where, 3, 1)):
        found, expected = loaded(x), model(x)
        assert (found.spatial_shape, found.batch_size) == (expected.spatial_shape, expected.batch_size)
        torch.testing.assert_close([found.features, found.indices], [expected.features, expected.indices])
    with pytest.raises((RuntimeError, AssertionError), match=">= 1"):
        loaded(frame(where, 4, 0))


@WHERE
@pytest.mark.parametrize(("name", "channels"), [("centerpoint", 5), ("spunet", 6)])
def test_whole_backbones_compile_and_export(name, channels, where):
    torch.manual_seed(0)
    model = getattr(backbones, name)(sp).to(where).eval()
    frames = [frame(where, seed, 300 + 100 * seed, channels, (41, 16, 16)) for seed in range(2)]
    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend="inductor" if where == "cuda" else "eager"
    )
    with torch.no_grad():
        for run in (compiled, exported(model, frames[0]).module()):
            for x in frames:
                found, expected = run(x), model(x)
                assert torch.equal(found.indices, expected.indices)
                layers.assert_close(found.features, expected.features, 1e-4)


def test_a_strict_export_takes_and_gives_sparse_tensors():
    model, rows = sp.SparseSequential(sp.SparseConv3d(4, 4, 3, 2)), torch.export.Dim("rows")
    program = torch.export.export(model, (frame("cpu"),), dynamic_shapes=([{0: rows}] * 2,), strict=True)
    x = frame("cpu", 1, 90)
    layers.assert_close(program.module()(x).dense(), model(x).dense(), 1e-6)


def test_compiled_code_skips_batch_norm_on_an_empty_frame():
    model = layers.unit(sp.SubMConv3d(4, 4, 3))
    assert torch.compile(model, backend="eager")(frame("cpu", count=0)).features.shape == (0, 4)
    assert model[1].num_batches_tracked == 0
