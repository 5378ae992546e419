"""A graphed model gives the model's outputs, gradients and running statistics, whatever the frame."""

import gc
import pickle
import runpy
import weakref
from copy import deepcopy
from pathlib import Path

import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed

torch, nn, sp = OnFirstUse("torch"), OnFirstUse("torch.nn"), OnFirstUse("voxtool.torch")
layers, helpers = OnFirstUse("tests.helpers.sparse_layers"), OnFirstUse("tests.helpers.graphed")
pytestmark = installed("torch")
EXAMPLE = Path(__file__).parents[2] / "examples/train_segmentation.py"


def small_model():
    torch.manual_seed(0)
    return sp.SparseSequential(
        layers.unit(sp.SubMConv3d(4, 8, 3, bias=False)),
        layers.unit(sp.SparseConv3d(8, 8, 2, 2, bias=False)),
    )


def small(device, count=60, **options):
    return helpers.Twins(small_model(), helpers.frame(device, count=count), **options)


def test_a_unet_on_a_large_frame_and_then_small_ones_with_nan_in_the_unused_rows(device):
    twins = helpers.Twins(layers.unet(), helpers.frame(device, count=120))
    for seed, count in enumerate((170, 12, 120)):
        twins.poison()
        twins.check(helpers.frame(device, seed, count))
    with_nan = helpers.frame(device, 5, 170)
    with_nan.features.data.fill_(torch.nan)
    state = deepcopy(twins.model.state_dict())
    helpers.step(twins.fast, with_nan)
    twins.model.load_state_dict(state)
    twins.check(helpers.frame(device, 6, 30))


def test_batch_norm_residual_and_activation_fuse_wherever_they_are_written():
    fast = sp.graphed(layers.unet(), helpers.frame("cpu"))
    (variant,) = fast._variants.values()
    operations = variant.training.model.operations
    kinds = {type(each).__name__ for each in operations}
    assert not kinds & {"Call", "Elementwise"}
    norms = [each for each in operations if type(each).__name__ == "Normalization"]
    assert [(each.activation, each.residual is not None) for each in norms] == [
        ("relu", has_residual) for has_residual in (False, False, True, False, False, True)
    ]


@pytest.mark.gpu
def test_making_rows_again_for_a_weight_gradient_saves_memory_and_changes_no_bit(gpu, monkeypatch):
    x, sizes, results = helpers.frame(gpu, count=120), [], []
    for cached_bytes in (0, 1 << 20):
        monkeypatch.setattr("voxtool.networks.training.remaking._CACHED_BYTES", cached_bytes)
        model = sp.SparseSequential(*(layers.unit(sp.SubMConv3d(4, 4, 3), nn.SiLU) for _ in range(6)))
        torch.manual_seed(0)
        for each in model.parameters():
            each.data.normal_()
        fast = sp.graphed(model.to(gpu), x)
        results.append(layers.step(fast, x))
        sizes.append(sum(each.nbytes for each in next(iter(fast._variants.values()))._passes._plan._memory))
    layers.assert_all_equal(*results)
    assert sizes[1] < sizes[0]


def test_repeated_cells_stay_in_the_graph(device):
    twins = helpers.Twins(layers.unet(), helpers.frame(device, count=120))
    for seed, (count, repeats) in enumerate(((90, 30), (100, 0), (40, 3))):
        twins.check(helpers.frame(device, seed, count, repeats=repeats))
        twins.poison()


@pytest.mark.gpu
@pytest.mark.parametrize("favoured", [(0, 1, 2, 3), (0, 3, 2, 1), (3, 2, 1, 0)])
@pytest.mark.parametrize("memory", [0, 9], ids=["one aside", "two aside"])
def test_no_lane_depends_on_the_pace_of_another(gpu, monkeypatch, favoured, memory):
    """All lanes run on one stream, and each goes as far as its waits allow before a less favoured one."""
    from voxtool.backends.cuda.schedule import Schedule, Signal, Wait

    def run(schedule, on):
        lanes, reached = (
            [[entry for lane, entry in schedule.entries if lane == each] for each in favoured],
            [],
        )
        while any(lanes):
            free = (
                each for each in lanes if each and (type(each[0]) is not Wait or id(each[0].event) in reached)
            )
            if type(entry := next(free).pop(0)) is Signal:
                reached.append(id(entry.event))
            elif type(entry) is not Wait:
                entry.run(on)

    monkeypatch.setattr(Schedule, "run", run)
    monkeypatch.setattr("voxtool.networks.training.writer._MEMORY_FOR_OVERLAP", memory)
    model = layers.unet()
    nn.utils.parametrizations.weight_norm(model.head)
    twins = helpers.Twins(model, x := helpers.frame(gpu, count=60, repeats=9))
    twins.poison()
    twins.check(x)


def test_a_cell_with_hundreds_of_rows(device):
    indices = layers.voxels(0, 50)
    x = layers.sparse(torch.cat([indices[7:8].expand(300, -1), indices]), 4, device)
    helpers.Twins(small_model(), x).check(x)


def test_the_grid_and_the_batch_size_may_change(device):
    """On an odd grid, the strided layer leaves out the last cells."""
    twins = small(device, 100)
    grids = [((5, 7, 9), 2), ((9, 10, 11), 1), ((6, 5, 5), 3), ((13, 3, 40), 2), ((4, 4, 45), 4)]
    for seed, (shape, batch) in enumerate(grids):
        twins.check(helpers.frame(device, seed, 90, shape=shape, batch=batch))
    (variant,) = twins.fast._variants.values()
    assert not twins.has_graphs or variant.room.extents == (5, 20, 10, 60)


def test_a_grid_at_the_limit_gets_no_headroom(device):
    twins, x = small(device), helpers.frame(device, 1, 50)
    x.spatial_shape = [2**20, 2**20, 2**22 - 2]
    twins.check(x)


def test_bad_frames_get_the_models_errors_and_change_nothing(device):
    twins = small(device)
    outside, flat = helpers.frame(device, count=60), helpers.frame(device, count=60, shape=(1, 10, 11))
    outside.spatial_shape = [9, 10, 5]
    for x, message in ((outside, "outside"), (flat, "size 0")):
        for model in twins:
            with pytest.raises(voxtool.DataError, match=message):
                model(x)
    with pytest.raises(voxtool.DataError, match=r"not \[N, 4]"):
        twins.fast(helpers.frame(device, channels=5))
    with pytest.raises(voxtool.DataError, match="is a Tensor"):
        twins.fast(outside.features)
    twins.check(helpers.frame(device, 1, 60))


def test_an_empty_frame_and_a_single_row_run_step_by_step(device):
    twins = small(device)
    twins.check(helpers.frame(device, count=0), ungraphed=1, work=lambda model, x: model(x).features.shape)
    with pytest.raises(ValueError, match="more than 1 value"):
        twins.fast(layers.sparse(torch.zeros(1, 4, dtype=torch.int32), 4, device))


def test_a_frame_that_does_not_fit_runs_step_by_step_until_the_capacity_grows(device):
    twins = small(device, headroom=1.2)
    before = twins.fast.capacities
    assert before[0] == 72
    for seed, (count, ungraphed) in enumerate(((100, 1), (50, 0), (110, 1), (90, 0), (120, 0))):
        twins.check(helpers.frame(device, seed, count), ungraphed=ungraphed)
    assert twins.fast.capacities[0] == (132 if twins.has_graphs else 72)


def test_overflow_of_a_later_level_counts_once_in_the_running_statistics(device):
    crowded = helpers.frame(device, count=60, shape=(4, 4, 4))
    crowded.spatial_shape = list(layers.SHAPE)
    helpers.Twins(small_model(), crowded).check(helpers.frame(device, 1, 60), ungraphed=1)


def test_several_forward_passes_before_their_backward_passes(device):
    def together(model, *frames):
        results = [model(x) for x in frames]
        helpers.loss_of(results).backward()
        return results

    def in_their_order(model, *frames):
        indices = [x.indices.clone() for x in frames]
        results = [model(x).features for x in frames]
        for x in frames:
            x.indices.zero_()
        for result in results:
            helpers.loss_of(result).backward()
        for x, before in zip(frames, indices, strict=True):
            x.indices.copy_(before)

    twins = small(device)
    frames = helpers.frame(device, 1, 70), helpers.frame(device, 2, 20, shape=(5, 5, 5))
    twins.check(*frames, work=together)
    twins.check(*frames, work=in_their_order)


def test_gradients_accumulate_and_a_kept_graph_serves_twice(device):
    def work(model, first, second):
        helpers.step(model, first)
        loss = helpers.loss_of(model(second))
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()

    small(device).check(helpers.frame(device, 1, 70), helpers.frame(device, 2, 30), work=work)


def test_new_graphs_leave_an_earlier_pass_its_own(device):
    def work(model, first, second):
        results = model(first), model(second)
        helpers.loss_of(results).backward()

    small(device).check(helpers.frame(device, 1, 70), helpers.frame(device, 2, 40, repeats=5), work=work)


def test_evaluation_between_a_forward_and_its_backward_pass(device):
    def work(model, first, second):
        result = model.train()(first)
        with torch.inference_mode():
            evaluated = model.eval()(second).features
        helpers.loss_of(result).backward()
        return evaluated.clone()

    twins, frames = small(device), (helpers.frame(device, 1, 70), helpers.frame(device, 2, 30))
    twins.check(*frames, work=work)
    twins.check(*frames[::-1], work=work)
    twins.check(frames[0])  # In evaluation, with gradients.
    for model in (twins.model, twins.eager):
        model.train()[0][1].eval()
    twins.check(frames[1])


def test_an_optimizer_with_a_scaler_follows_the_model(device):
    def work(model, *frames):
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
        scaler = torch.amp.GradScaler(device)
        for number, x in enumerate(frames):
            optimizer.zero_grad(set_to_none=number % 2 == 0)
            scaler.scale(helpers.loss_of(model(x)) * (torch.inf if number == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            x.features.grad = None
        return scaler.get_scale(), list(model.parameters())

    twins = small(device)
    twins.check(*(helpers.frame(device, seed, 50) for seed in range(4)), work=work)
    assert not torch.equal(twins.model[0][0].weight.cpu(), small_model()[0][0].weight)


def test_a_change_to_the_model_is_followed_at_once_and_soon_graphed(device):
    def freeze_a_weight(model):
        model[0][0].weight.requires_grad_(False)

    def new_momentum(model):
        model[0][1].momentum = 0.5

    def new_memory(model):
        model[1][0].weight.data = model[1][0].weight.data * 2

    def new_layer(model):
        model[1].add_module("2", nn.Identity())

    twins, x = small(device, 20), helpers.frame(device, count=20)
    for change in (freeze_a_weight, new_momentum, new_memory, new_layer):
        change(twins.model), change(twins.eager)
        for ungraphed in (1, 1, 0):
            twins.check(x, ungraphed=ungraphed)


@pytest.mark.gpu
def test_an_attribute_that_changes_on_every_call_draws_a_warning(gpu, monkeypatch):
    def run():
        for model.step_number in range(4):
            fast(x)

    monkeypatch.setattr("voxtool.torch.graphing._WARN_AFTER", 4)
    model, x = sp.SubMConv3d(4, 8, 3).to(gpu), helpers.frame(gpu, count=20)
    fast = sp.graphed(model, x)
    with pytest.warns(voxtool.VoxtoolWarning, match="last 4 calls"):
        run()


@pytest.mark.gpu
def test_a_later_mode_that_cannot_be_graphed_runs_step_by_step(gpu):
    def function(self, x):
        features = self.layers(x).features
        return features if self.training else features - features.mean(0)

    x = helpers.frame(gpu, count=20)
    twins = helpers.Twins(helpers.Around(function, layers=small_model()), x)
    for model in twins:
        model.eval()
    with pytest.warns(voxtool.VoxtoolWarning, match="mean cannot be graphed"):
        twins.check(x, ungraphed=1)
    twins.check(x, ungraphed=1)


def test_hooks_on_parameters_and_a_checkpoint_around_the_model_work(device):
    def work(model, x):
        seen, weight = [], next(model.parameters())
        hook = weight.register_hook(lambda gradient: seen.append(gradient.clone()) or 2 * gradient)
        loss = helpers.loss_of(
            checkpoint(lambda f: model(x.replace_feature(f)).features, x.features, use_reentrant=False)
        )
        loss.backward()
        hook.remove()
        return seen

    from torch.utils.checkpoint import checkpoint

    twins = small(device)
    for seed in range(2):
        twins.check(helpers.frame(device, seed, 40), work=work)


def test_what_autograd_refuses_of_the_model_it_refuses_of_the_graph(device):
    fast, x = small(device).fast, helpers.frame(device, count=30)
    (gradient,) = torch.autograd.grad(helpers.loss_of(fast(x)), x.features, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()
    loss = helpers.loss_of(fast(x))
    with torch.no_grad():
        fast.module[1][0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_it_keeps_the_autocast_in_which_it_was_made(device):
    def work(model, x):
        with torch.autocast(device, torch.bfloat16, enabled=model is twins.eager):
            result = model(x)
        helpers.loss_of(result).backward()
        assert result.features.dtype == torch.bfloat16
        return result

    with torch.autocast(device, torch.bfloat16):
        twins = helpers.Twins(layers.unet(activation=nn.SiLU), helpers.frame(device, count=100), 0.06)
    twins.check(x := helpers.frame(device, 1, 100), work=work)
    twins.check(x.replace_feature(x.features.detach()), work=work)


@pytest.mark.gpu
def test_two_runs_give_the_same_bits_in_any_order_of_rows(gpu):
    fast, x = small(gpu).fast, helpers.frame(gpu, count=70)
    reordered = sp.SparseConvTensor(x.features.flip(0), x.indices.flip(0), x.spatial_shape, 2)
    runs = [torch.autograd.grad(helpers.loss_of(fast(each)), [*fast.parameters()]) for each in (x, reordered)]
    layers.assert_all_equal(*runs)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_the_example_follows_the_eager_loss_with_flat_memory(where):
    example, steps = runpy.run_path(str(EXAMPLE)), 300 if where == "cuda" else 3
    losses, held = [], []
    for graphed in (False, True):
        torch.manual_seed(0)
        model, scenes, found = example["UNet"](sp).to(where), torch.Generator().manual_seed(0), []
        for loss, _ in example["train"](model, sp, scenes, where, steps, graphed):
            found.append(loss.item())
            held += [torch.cuda.memory_allocated()] if graphed and where == "cuda" else []
        losses.append(torch.tensor(found))
    torch.testing.assert_close(losses[1][:10], losses[0][:10], rtol=1e-3, atol=0)
    # Later, rounding has led the runs apart, but they learn alike.
    means = [each.view(3, -1).mean(1) for each in losses]
    torch.testing.assert_close(means[1], means[0], rtol=0.05, atol=0)
    assert max(held[100:], default=0) <= max(held[:100], default=0) + 200_000


def test_a_copy_has_its_own_weights(device):
    twins, x = small(device, 20), helpers.frame(device, count=20)
    copies = deepcopy(twins.fast), pickle.loads(pickle.dumps(twins.fast))
    for copy in copies:
        twins.fast, twins.eager = copy, deepcopy(twins.model)
        twins.check(x)
    assert all(each.grad is None for each in twins.model.parameters())


def test_a_function_shows_the_modules_that_it_uses(device):
    model = small_model().to(device)
    fast = sp.graphed(lambda x: model(x).features, helpers.frame(device, count=20))
    assert [*map(id, fast.parameters())] == [*map(id, model.parameters())]
    assert not fast.eval().training
    assert not model.training


@pytest.mark.gpu
def test_the_buffers_go_at_once_with_the_graphed_model_though_a_loss_is_kept(gpu):
    fast = small(gpu).fast
    passes = weakref.ref(next(iter(fast._variants.values()))._passes)
    (loss := helpers.loss_of(fast(helpers.frame(gpu, count=20)))).backward()
    gc.disable()
    try:
        fast._variants.clear()
        assert passes() is None
    finally:
        gc.enable()
    assert loss.grad_fn
