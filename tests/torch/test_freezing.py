"""A frozen model gives what the model gives, on any frame, or refuses to be made."""

import gc

import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed

torch, sp, layers = (
    OnFirstUse("torch"),
    OnFirstUse("voxtool.torch"),
    OnFirstUse("tests.helpers.sparse_layers"),
)
nn = OnFirstUse("torch.nn")
pytestmark = installed("torch")


def trained(model, device):
    """In evaluation mode, with BatchNorms that do something."""
    torch.manual_seed(1)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                tensor.data.uniform_(0.2, 1)
    return model.to(device).eval()


def frame(device, seed=0, count=200, channels=4, batch=2, dtype=None, **options):
    indices = layers.voxels(seed, count, batch=batch, **options)
    return layers.sparse(indices, channels, device, dtype or torch.float32, seed=seed, batch=batch)


def assert_same(found, expected, tolerance=1e-5):
    assert type(found) is type(expected)
    if isinstance(expected, sp.SparseConvTensor):
        found, expected = ([x.features, x.indices, x.spatial_shape, x.batch_size] for x in (found, expected))
    elif isinstance(expected, dict):
        found, expected = list(found.items()), list(expected.items())
    if isinstance(expected, list | tuple):
        for ours, wanted in zip(found, expected, strict=True):
            assert_same(ours, wanted, tolerance)
    elif isinstance(expected, torch.Tensor):
        scale = (
            expected.nan_to_num().abs().max().item() * expected.is_floating_point() if expected.numel() else 0
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
    else:
        assert found == expected


def check(frozen, model, x, fits=True, tolerance=1e-5):
    """`fits` says whether a graph, where there is one, must take the frame."""
    before = frozen.ungraphed_calls
    with torch.no_grad():
        assert_same(frozen(x), model(x), tolerance)
    assert frozen.ungraphed_calls - before == (not fits or frozen._graph is None)


def test_a_unet_on_large_small_and_empty_frames(device):
    model = trained(layers.unet(), device)
    frozen = sp.freeze(model, frame(device))
    first = frozen(frame(device, 1))
    for seed, count in enumerate((280, 3, 0, 200)):
        check(frozen, model, frame(device, seed, count))
    assert_same(first, model(frame(device, 1)))
    assert not first.features.requires_grad
    if frozen._graph:
        kinds = [type(each).__name__ for each in frozen._graph.model.operations]
        assert [kind for kind in kinds if kind != "Convolution"] == ["Concatenation"]


def test_a_detector_that_makes_its_own_tensor_and_ends_dense(device):
    first = layers.unit(sp.SubMConv3d(4, 8, 3, indice_key="a"), lambda: nn.ReLU(inplace=True))
    last = sp.SparseSequential(
        sp.SparseMaxPool3d(2), layers.unit(sp.SparseConv3d(8, 8, 3, 2, 1)), sp.SparseAvgPool3d(3, 1, 1)
    )
    neck = nn.Sequential(nn.Conv2d(24, 2, 1), nn.BatchNorm2d(2), nn.ReLU(inplace=True))
    trained(nn.ModuleList([first, last, neck]), device)

    def model(x):
        fine = first(sp.SparseConvTensor(x.features, x.indices.int(), [11, 10, 11], x.batch_size))
        coarse = last(fine)
        dense = coarse.dense()
        frames, channels, depth, height, width = dense.shape
        flat = dense.view(frames, channels * depth, height, width)
        centres = (coarse.indices[:, 1:][:, [2, 1, 0]].float() + 0.5) * 0.1
        levels = {"fine": fine, "coarse": [coarse, coarse.dense(False)]}
        return {"bev": neck(flat), "levels": levels, "more": (centres, x.batch_size, 8, None)}

    frozen = sp.freeze(model, frame(device))
    with torch.backends.cudnn.flags(allow_tf32=False):
        check(frozen, model, frame(device, 1, 250), tolerance=1e-3)
        check(frozen, model, frame(device, 2, 10), tolerance=1e-3)
        check(frozen, model, frame(device, 3, batch=5), fits=False, tolerance=1e-3)


ROW_WISE = {
    "linear": lambda f, m: m.linear(m.linear(f).relu()),
    "norms": lambda f, m: m.norm(m.layer_norm(f).relu()) + nn.functional.group_norm(f, 2),
    "activations": lambda f, m: nn.functional.gelu(f) * f.sigmoid() + nn.functional.leaky_relu(f).softmax(1),
    "channels": lambda f, m: f.view(len(f), 4, -1).sum(2) + f[:, 2:6] + f.max(1, keepdim=True)[0],
    "in place": lambda f, m: m.linear(f).add_(f).mul_(2).relu_(),
    "reused": lambda f, m: torch.cat([f, (g := m.linear(f)), g.relu(), f + f, torch.cat([g, f], 1)], -1),
    "uneven parts": lambda f, m: (
        m.linear(torch.cat([f[:, :3], m.narrow(f)], 1)) + m.linear(f[:, :1].expand(-1, 8))
    ),
    "constant rows": lambda f, m: torch.cat(
        [f + torch.ones(f.shape, device=f.device), f.new_zeros(len(f), 2)], 1
    ),
    "host reads of weights": lambda f, m: f * m.linear.bias[0].item() + m.linear.bias.tolist()[1],
    "activation between layers": lambda f, m: m.linear(nn.functional.silu(m.linear(f).tanh())),
    "casts": lambda f, m: (f.double() * m.linear.bias).argmax(1),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_operations_within_rows(name, device):
    parts = {"conv": sp.SubMConv3d(4, 8, 3), "linear": nn.Linear(8, 8), "narrow": nn.Linear(8, 5)}
    parts = trained(nn.ModuleDict(parts | {"norm": nn.BatchNorm1d(8), "layer_norm": nn.LayerNorm(8)}), device)

    def model(x):
        return ROW_WISE[name](parts.conv(x).features, parts)

    check(sp.freeze(model, frame(device)), model, frame(device, 1, 150))


@pytest.mark.gpu
@pytest.mark.parametrize("with_features", [False, True])
def test_indices_are_read_only_after_their_rulebook(with_features, gpu):
    """Folding drops the layer that makes them, or moves it behind the operator that reads them."""
    down = sp.SparseConv3d(4, 4, 3, 2).to(gpu)

    def model(x):
        y = down(x)
        return y.indices * 2, with_features and y.features.relu()

    frozen = sp.freeze(model, frame(gpu))
    check(frozen, model, frame(gpu, 1))
    on_main = [type(entry).__name__ for lane, entry in frozen._graph._plan.schedule.entries if lane == 0]
    assert on_main[:3] == ["Signal", "Wait", "Foreign"]


def test_autocast_is_frozen_in(device):
    model, x = trained(layers.unet(), device), frame(device, 1)
    with torch.autocast(device, torch.float16), torch.inference_mode():
        frozen, expected = sp.freeze(model, frame(device)), model(x)
    assert_same(frozen(x), expected, 1e-2)


def test_exactly_full_and_one_over_at_every_level(device):
    model = trained(sp.SparseSequential(*(sp.SparseConv1d(4, 4, 2, 2) for _ in range(2))), device)

    def row(*cells):
        return layers.sparse(torch.tensor([(0, cell) for cell in cells]).int(), 4, device, shape=[99])

    frozen = sp.freeze(model, row(0, 1, 2, 4), headroom=1)
    assert frozen.capacities == [4, 3, 2]
    for over in (row(0, 1, 2, 3, 4), row(0, 2, 4, 6), row(0, 1, 4, 8)):
        check(frozen, model, over, fits=False)
        check(frozen, model, row(9, 8, 10, 14))


def test_a_frame_that_empties_a_level_between_two_full_ones(device):
    model, strays = trained(layers.unet(), device), torch.tensor([[0, 0, 9, 0], [1, 3, 9, 3]]).int()
    model.down[0][0].padding = [0, 0, 0]  # So the last cells of an even axis reach no output.
    frozen = sp.freeze(model, frame(device))
    for x in (frame(device, 1), layers.sparse(strays, 4, device), frame(device, 2)):
        check(frozen, model, x)


def test_repeats_bad_rows_and_nan_leave_no_trace(device):
    model = trained(layers.unet(), device)
    frozen, bad, poisoned = sp.freeze(model, frame(device, repeats=5)), frame(device), frame(device, 2, 250)
    check(frozen, model, frame(device, repeats=20), fits=False)
    bad.indices[7, 2] = -1
    with pytest.raises(voxtool.DataError, match="negative"):
        frozen(bad)
    poisoned.features.data[-1] = torch.nan
    check(frozen, model, poisoned)
    check(frozen, model, frame(device, 3, 50))
    with pytest.raises(voxtool.DataError, match="rows, but indices has"):
        frozen(poisoned.replace_feature(poisoned.features[1:]))


def test_a_result_shares_no_memory_with_the_input(device):
    frozen = sp.freeze(lambda x: (x.features, x.features[:, 1:]), frame(device))
    for x in (frame(device), frame(device, count=900)):
        found, expected = frozen(x), x.features.detach().clone()
        x.features.data.zero_()
        assert_same(found, (expected, expected[:, 1:]))
        assert not found[0].requires_grad


def test_later_changes_to_the_weights_are_not_seen(device):
    model = trained(layers.unet(), device)
    frozen, frames = sp.freeze(model, frame(device)), [frame(device), frame(device, count=900)]
    expected = [model(x) for x in frames]
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert_same([frozen(x) for x in frames], expected)


def edit_indices(x):
    x.indices[:, 1] = 8 - x.indices[:, 1]
    return x


def unseen(x):
    """As an extension module would."""
    from torch._C import DisableTorchFunction, _DisableTorchDispatch

    result = torch.zeros_like(x.features)
    with DisableTorchFunction(), _DisableTorchDispatch():
        result += x.features
    return result


def assign_data(x):
    x.features.data = x.features * 1.01
    return x


def edit_a_view(x):
    x.features[:, :2].mul_(2)
    return x.features + 1


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("mean", lambda x: x.features - x.features.mean(0)),
        ("sum", lambda x: x.features.sum()),
        ("index", lambda x: x.features[x.features[:, 0] > 0]),
        ("slice", lambda x: x.features[1:]),
        ("flip", lambda x: x.features.flip(0)),
        ("cat", lambda x: torch.cat([x.features, x.features])),
        ("view", lambda x: x.features.view(-1, 2)),
        ("t", lambda x: x.features @ x.features.t()),
        ("_softmax", lambda x: x.features.softmax(0)),
        ("div", lambda x: x.features / len(x.features)),
        ("An output", lambda x: len(x.features)),
        ("add", lambda x: x.features + torch.ones(200, 4)),
        ("arange", lambda x: x.features + torch.arange(len(x.features))[:, None]),
        ("The code at test_freezing.py, line \\d+", lambda x: [x.features for _ in range(len(x.features))]),
        ("tolist", lambda x: x.indices.tolist()),
        ("_local_scalar_dense", lambda x: x.dense().sum().item()),
        ("SparseGlobalMaxPool", lambda x: sp.SparseGlobalMaxPool()(x)),
        ("sparse_add", lambda x: sp.functional.sparse_add(x, x)),
        ("The model", unseen),
        ("copy_", edit_indices),
        ("add", edit_a_view),
        ("An assignment to data", assign_data),
        ("dense", lambda x: sp.SparseConvTensor(x.features, x.indices // 2, x.spatial_shape, 3).dense()),
        ("An output of the type object", lambda x: object()),
    ],
)
def test_what_cannot_be_frozen_is_refused_by_name(name, operation):
    conv = sp.SubMConv3d(4, 4, 3)
    with pytest.raises(voxtool.OptionError, match=f"^{name} cannot be frozen"):
        sp.freeze(lambda x: operation(conv(x)), frame("cpu"))


@pytest.mark.parametrize("cells", [(0, 4, 5, 8, 9, 10), (0, 1)])
def test_a_row_count_that_half_the_example_shares_is_not_taken_for_a_constant(cells):
    down = sp.SparseConv1d(4, 4, 9, 9)

    def model(x):
        return (features := down(x).features) / len(features)

    x = layers.sparse(torch.tensor([(0, cell) for cell in cells]).int(), 4, shape=[99], batch=1)
    with pytest.raises(voxtool.OptionError, match="div cannot be frozen"):
        sp.freeze(model, x)


def test_a_branch_on_the_number_of_rows_is_guarded(device):
    conv = sp.SubMConv3d(4, 4, 3).to(device)

    def model(x):
        dense = conv(x).dense()
        rows = len(x.features)
        if rows > 20:
            return dense.relu() if rows > 100 else dense.sigmoid()
        return dense + 1 if rows > 5 else dense * rows  # The last cannot be frozen.

    frozen, large = sp.freeze(model, frame(device)), frame(device, 1)
    for count in (101, 100, 21, 20, 6):
        check(frozen, model, large.select_by_index(slice(count)), fits=count > 100)
    with pytest.raises(voxtool.DataError, match=r"branches on a size at test_freezing\.py, line"):
        frozen(large.select_by_index(slice(5)))


def test_a_branch_on_a_later_level_or_on_the_batch_size_is_guarded(device):
    down = sp.SparseConv1d(4, 4, 2, 2).to(device)

    def model(x):
        y = down(x)
        dense = y.dense() + (1 if y.features.shape[0] > 2 else 2)
        return dense / x.batch_size if x.batch_size > 1 else -dense

    def row(*cells, batch=1):
        return layers.sparse(
            torch.tensor([(0, cell) for cell in cells]).int(), 4, device, shape=[99], batch=batch
        )

    frozen = sp.freeze(model, row(0, 2, 4, 6))
    check(frozen, model, row(0, 2, 4))
    check(frozen, model, row(0, 1, 2, 3), fits=False)
    check(frozen, model, row(0, 2, 4, batch=7), fits=False)


def test_a_loop_over_the_frames_takes_only_the_examples_batch_size(device):
    def model(x):
        return [x.dense()[each] for each in range(x.batch_size)]

    frozen = sp.freeze(model, frame(device))
    check(frozen, model, frame(device, 1))
    with pytest.raises(voxtool.DataError, match="was frozen for"):
        frozen(frame(device, batch=4))


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("memory", ["list", "attribute", "counter"])
def test_a_model_that_remembers_is_refused_and_left_as_it_was(memory, warm):
    conv, seen = sp.SubMConv3d(4, 4, 3), []
    conv.last = conv.calls = 0

    def model(x):
        dense = conv(x).dense()
        if memory == "list":
            seen.append(dense)
            return sum(seen[-2:])
        if memory == "counter":
            conv.calls += 1
            return dense * conv.calls
        before, conv.last = conv.last, dense
        return dense + before

    if warm:
        model(frame("cpu"))
    before = [conv.last, conv.calls, *seen]
    with pytest.raises(voxtool.OptionError, match=r"remembers an earlier frame|changes from one call"):
        sp.freeze(model, frame("cpu"))
    assert list(map(id, [conv.last, conv.calls, *seen])) == list(map(id, before))


def test_a_model_that_only_keeps_notes_freezes_and_is_left_as_it_was(device):
    down, log = sp.SparseConv3d(4, 4, 3, 2, record_voxel_count=True).to(device), []
    down.notes = {}

    def model(x):
        down.notes["result"] = down.latest = y = down(x)
        log.append(y.features)
        return y

    frozen = sp.freeze(model, frame(device))
    assert (down.notes, hasattr(down, "latest"), log, down.get_max_num_voxels()) == ({}, False, [], 0)
    assert down.record_voxel_count
    check(frozen, model, frame(device, 1))


def test_a_clone_and_a_constant_are_copies(device):
    constant = torch.ones(3, device=device)
    frozen = sp.freeze(lambda x: ((dense := x.dense()), dense.clone(), constant), frame(device))
    for x in (frame(device), frame(device, count=900)) * 2:
        first, second, third = frozen(x)
        first.zero_()
        assert second.any()
        assert third.add_(1).tolist() == [2] * 3


def test_sums_and_shared_keys_must_stay_on_one_level(device):
    one, other, grow = (sp.SparseConv3d(4, 4, 3, stride, 1).to(device) for stride in (2, 2, 1))

    def model(x):
        return one(x) + other(x)

    check(sp.freeze(model, frame(device)), model, frame(device, 1))
    with pytest.raises(voxtool.OptionError, match="may differ in other frames"):
        sp.freeze(
            lambda x: x + grow(x), sp.SparseConvTensor.from_dense(torch.ones(1, 3, 3, 3, 4, device=device))
        )


@pytest.mark.real_gpu
@pytest.mark.parametrize("frozen_at", ["highest", "high"])
def test_a_frame_that_outgrows_the_graph_keeps_the_frozen_precision(frozen_at, gpu):
    model = trained(sp.SparseSequential(sp.SubMConv3d(32, 32, 3), nn.Linear(32, 32)), gpu)
    x = frame(gpu, count=900, channels=32)
    try:
        torch.set_float32_matmul_precision(frozen_at)
        outgrown, expected = sp.freeze(model, frame(gpu, channels=32)), model(x).features
        torch.set_float32_matmul_precision(later := "high" if frozen_at == "highest" else "highest")
        assert torch.equal(outgrown(x).features, expected)
        assert torch.get_float32_matmul_precision() == later
    finally:
        torch.set_float32_matmul_precision("highest")


def test_training_is_refused_before_it_changes_anything():
    model = layers.unet()
    for callable_ in (model, lambda x: model(x), lambda x: nn.functional.dropout(x.features)):
        with pytest.raises(voxtool.OptionError, match=r"eval\(\)"):
            sp.freeze(callable_, frame("cpu"))
    assert (model.stem[1].num_batches_tracked, model.stem[1].running_mean.any()) == (0, False)


def test_bad_arguments_and_other_inputs_are_refused():
    model = layers.unet().eval()
    with pytest.raises(voxtool.OptionError, match="headroom"):
        sp.freeze(model, frame("cpu"), headroom=0.5)
    with pytest.raises(voxtool.DataError, match="no voxels"):
        sp.freeze(model, frame("cpu", count=0))
    with pytest.raises(voxtool.DataError, match="rows, but indices has"):
        sp.freeze(model, frame("cpu").replace_feature(torch.ones(999, 4)))
    frozen, elsewhere = sp.freeze(model, frame("cpu", count=1)), frame("cpu")
    elsewhere.spatial_shape[0] += 1
    for x in (elsewhere, frame("cpu", channels=5), frame("cpu", dtype=torch.float64)):
        with pytest.raises(voxtool.DataError, match="was frozen for"):
            frozen(x)


@pytest.mark.real_gpu
def test_ten_thousand_replays_on_two_streams_keep_memory_flat(gpu):
    model = trained(layers.unet(), gpu)
    frozen, frames = sp.freeze(model, frame(gpu)), [frame(gpu, seed, 20 * seed) for seed in range(10)]
    expected, streams = [frozen(x).features for x in frames], [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    gc.collect()
    before = torch.cuda.memory_allocated()
    for call in range(10_000):
        with torch.cuda.stream(streams[call // 7 % 2]):
            found = frozen(frames[call % 10]).features
            assert call % 101 or torch.equal(found, expected[call % 10])
    del found
    assert (torch.cuda.memory_allocated() <= before, frozen.ungraphed_calls) == (True, 0)
