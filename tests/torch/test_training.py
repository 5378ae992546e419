"""Whole models among torch's other features."""

import copy
import gc
import io
import runpy
import sys
import weakref
from pathlib import Path

import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed

torch, sp, layers = (
    OnFirstUse("torch"),
    OnFirstUse("voxtool.torch"),
    OnFirstUse("tests.helpers.sparse_layers"),
)
pytestmark = installed("torch")


def smooth_unet(device):
    """Without ReLU's kink, where rounding would switch whole gradients on and off."""
    return layers.unet(activation=torch.nn.Tanh).to(device)


def frame(device, seed=0, **options):
    return layers.sparse(layers.voxels(seed, repeats=20), 4, device, **options)


def test_two_runs_give_the_same_bits(device):
    layers.assert_all_equal(*(layers.step(layers.unet().to(device), frame(device)) for _ in range(2)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_autocast_uses_the_type_that_was_asked_for(dtype, device):
    model, dtype = smooth_unet(device), getattr(torch, dtype)
    expected = layers.step(model, frame(device))
    with torch.autocast(device, dtype):
        found = layers.step(model, frame(device))
        with torch.no_grad():
            assert model.eval().stem(frame(device)).features.dtype == dtype
    assert [each.dtype for each in found] == [dtype] + [torch.float32] * (len(found) - 1)
    layers.assert_all_close(found, expected, 10 * layers.TOLERANCE[dtype])


def test_a_gradient_scaler_skips_the_steps_that_overflow(device):
    model = layers.unet().to(device)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler(device, 2.0**40, 2, 2**-30),
    )
    moved = []
    for _ in range(2):
        before = model.stem[0].weight.clone()
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = model(frame(device)).features.float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(before, model.stem[0].weight))
    assert moved == [False, True]
    assert model.stem[0].weight.isfinite().all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(reentrant, device):
    from torch.utils.checkpoint import checkpoint

    def run(wrap):
        model, x = layers.unet().to(device), frame(device)
        wrap(
            lambda features: model(x.replace_feature(features)).features, x.features
        ).square().sum().backward()
        return [x.features.grad, *(parameter.grad for parameter in model.parameters())]

    layers.assert_all_equal(
        run(lambda *arguments: checkpoint(*arguments, use_reentrant=reentrant)),
        run(lambda f, features: f(features)),
    )


def test_a_compiled_model_follows_changing_frames(device):
    model, graphs = smooth_unet(device), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for seed in range(3):
        layers.assert_all_close(
            layers.step(compiled, frame(device, seed)), layers.step(model, frame(device, seed)), 1e-5
        )
    assert graphs


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_compiled_code_can_build_a_rulebook(where):
    def table(indices):
        book = voxtool.rulebook(indices, layers.SHAPE, kernel=3, stride=2, layout="table").inverse()
        return torch.from_dlpack(book.pair_fwd) + 1

    indices = layers.voxels().to(where)
    assert torch.equal(torch.compile(table, backend="eager")(indices), table(indices))


def test_inference_mode_then_training(device):
    model = layers.unet().to(device).eval()
    with torch.inference_mode():
        found = model(frame(device)).features
    layers.assert_close(found, layers.step(model, frame(device))[0], torch.float32)


def test_copies_and_pickles_of_a_model_that_has_run(device):
    model, file = layers.unet().to(device).stem, io.BytesIO()
    model(frame(device))
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        layers.assert_all_equal(layers.step(twin, frame(device)), layers.step(model, frame(device)))


def test_frozen_weights_get_no_gradient_and_change_no_other(device):
    model = layers.unet().to(device)
    names = ["output", "input", *dict(model.named_parameters())]
    expected = dict(zip(names, layers.step(model, frame(device)), strict=True))
    for name in ("stem.0.weight", "up.1.weight", "up.1.bias"):
        model.get_parameter(name).requires_grad_(False)
        del expected[name]
    layers.assert_all_equal(layers.step(model, frame(device)), expected.values())


def test_a_weight_changed_behind_torchs_back_is_used(device):
    layer = sp.SubMConv3d(4, 8, 3, bias=False).to(device)
    with torch.no_grad():
        before = layer(frame(device)).features
        layer.weight.data.mul_(2)
        assert torch.equal(layer(frame(device)).features, 2 * before)


def test_a_step_leaves_nothing_for_the_garbage_collector(device):
    model = layers.unet().to(device)
    layers.step(model, frame(device))
    gc.collect()
    gc.disable()
    try:
        layers.step(model, frame(device, 1))
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        assert not [each for each in gc.garbage if type(each) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


def test_a_kept_loss_keeps_its_rulebooks_only_while_its_graph_is_retained(device):
    model, x = layers.unet().to(device), frame(device)
    y = model(x)
    loss, maps = y.features.sum(), [weakref.ref(book.kernel_map) for book in y.indice_dict.values()]
    del y
    first = torch.autograd.grad(loss, x.features, retain_graph=True)
    layers.assert_all_equal(torch.autograd.grad(loss, x.features), first)
    assert [each() for each in maps] == [None] * 3


@pytest.mark.real_gpu
def test_memory_is_torchs_and_stays_flat(gpu):
    import cupy

    model, used = layers.unet().to(gpu), []
    frames = [layers.voxels(seed, 100 + 9 * seed, repeats=seed % 2 * 20) for seed in range(50)]
    gc.collect()
    gc.disable()
    try:
        pool = cupy.get_default_memory_pool().total_bytes()
        for number in range(500):
            # On a thread of its own, torch may hold the gradients for a moment after it has returned them.
            with torch.autograd.set_multithreading_enabled(False):
                layers.step(model, layers.sparse(frames[number % 50], 4, gpu))
            used.append(torch.cuda.memory_allocated())
    finally:
        gc.enable()
    assert max(used[50:]) <= max(used[:50])
    assert cupy.get_default_memory_pool().total_bytes() == pool


@pytest.mark.real_gpu
def test_side_streams_even_with_a_shared_rulebook(gpu):
    model, streams = layers.unet().to(gpu), [torch.cuda.Stream() for _ in range(2)]
    expected = layers.step(model, frame(gpu))
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]):
        x = frame(gpu)
        torch.cuda._sleep(10**7)
        layers.assert_all_equal(layers.step(model, x), expected)

    layer = sp.SubMConv3d(8, 8, 3).to(gpu)
    with torch.no_grad():
        coarse, twin = (model.down[0](model.stem(frame(gpu))) for _ in range(2))
        expected = layer(twin).features
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[0]):
            torch.cuda._sleep(10**8)
            first = layer(coarse)  # Its table is not built yet when the other stream wants it.
        with torch.cuda.stream(streams[1]):
            second = layer(coarse)
        torch.cuda.synchronize()
    layers.assert_all_equal([first.features, second.features], [expected, expected])


@pytest.mark.real_gpu
def test_tf32_follows_torchs_switch(gpu):
    layer, x = sp.SubMConv3d(32, 32, 3).to(gpu), layers.sparse(layers.voxels(), 32, gpu)
    full = layer(x).features
    torch.set_float32_matmul_precision("high")
    try:
        rounded = layer(x).features
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(layer(x).features, full)
    assert torch.equal(rounded, full) == (torch.cuda.get_device_capability() < (8, 0))
    layers.assert_close(rounded, full, 1e-3)


def run_example(capsys, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["train_segmentation.py", *arguments])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/train_segmentation.py"), run_name="__main__")
    *steps, digest = capsys.readouterr().out.splitlines()
    return [float(line.split()[3]) for line in steps], digest


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_the_example_learns_and_repeats(where, capsys, monkeypatch):
    first, second = (run_example(capsys, monkeypatch, "--device", where, "--steps", "10") for _ in range(2))
    assert first == second
    assert first[0][-1] < 0.6 * first[0][0]


@pytest.mark.peer
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_the_examples_loss_follows_spconvs(where, spconv, capsys, monkeypatch):
    if (where == "cpu") != spconv.conv.CPU_ONLY_BUILD:
        pytest.skip("needs spconv's build for this device")
    if where == "cpu":  # Its backward pass asks for a stream even there.
        monkeypatch.setattr("spconv.pytorch.ops.get_current_stream", lambda: 0)
    ours, theirs = (
        run_example(capsys, monkeypatch, "--library", name, "--device", where, "--steps", "20")[0]
        for name in ("voxtool", "spconv")
    )
    assert ours == pytest.approx(theirs, abs=0.005)
