"""`SparseConvTensor`, and the rulebooks that it carries."""

import copy
import pickle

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


def subm(device, key=None):
    torch.manual_seed(0)
    return sp.SubMConv3d(8, 8, 3, indice_key=key).to(device)


def down_and_up(device):
    torch.manual_seed(0)
    down = sp.SparseConv3d(8, 8, 3, 2, 1, indice_key="down")
    return down.to(device), sp.SparseInverseConv3d(8, 8, 3, "down").to(device)


def afresh(x):
    return sp.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)


def test_the_grid_is_kept_as_a_list_of_ints():
    for shape in (np.array([9, 10, 11]), [torch.tensor(size) for size in (9, 10, 11)]):
        x = sp.SparseConvTensor(torch.ones(0, 1), layers.voxels()[:0], shape, torch.tensor(2))
        assert [(size, type(size)) for size in x.spatial_shape] == [(9, int), (10, int), (11, int)]
        assert x.spatial_size == 990


def test_malformed_tensors_are_refused():
    features, indices = torch.ones(1, 1), torch.zeros(1, 4, dtype=torch.int32)
    for arguments, message in (
        ((features, indices.long(), (2, 2, 2), 1), "not torch.int32"),
        ((features, indices, (2, 2), 1), "has 2 axes"),
        ((features[0], indices, (2, 2, 2), 1), "features has the shape"),
        ((features, indices, (2, 2, 2), 0), "batch_size is 0"),
    ):
        with pytest.raises(voxtool.DataError, match=message):
            sp.SparseConvTensor(*arguments)
    with pytest.raises(ValueError, match="replace_feature"):
        layers.sparse(indices, 1).features = features


@pytest.mark.parametrize("repeats", [0, 40])
def test_dense_takes_each_cells_first_row(repeats, device):
    x = layers.sparse(layers.voxels(repeats=repeats), 3, device)
    expected = x.features.new_zeros(2, *layers.SHAPE, 3)
    for cell, row in reversed(list(zip(x.indices.tolist(), x.features, strict=True))):
        expected[tuple(cell)] = row
    for found, wanted in ((x.dense(False), expected), (x.dense(), expected.movedim(-1, 1))):
        assert found.is_contiguous()
        assert torch.equal(found, wanted)
    wanted = layers.gradients(expected.movedim(-1, 1), x.features)
    layers.assert_all_equal(layers.gradients(x.dense(), x.features), wanted)
    assert torch.equal(sp.SparseConvTensor.from_dense(expected).dense(False), expected)


@pytest.mark.parametrize("repeats", [0, 40])
@pytest.mark.parametrize("row", [(0, -1, 0, 0), (0, 0, 0, 11), (2, 0, 0, 0)])
def test_rows_off_the_grid_are_refused_by_whatever_comes_first(row, repeats, device):
    indices = torch.cat([layers.voxels(repeats=repeats), torch.tensor([row], dtype=torch.int32)])
    pointwise = sp.SubMConv3d(8, 8, 1).to(device)
    for first in (subm(device), down_and_up(device)[0], pointwise, sp.ToDense(), sp.SparseGlobalMaxPool()):
        with pytest.raises(voxtool.DataError, match=f"The first is row {len(indices) - 1}") as error:
            first(layers.sparse(indices, 8, device))
        assert "batch_size and spatial_shape" in error.value.remedy


def test_layers_share_a_table_and_leave_their_input_alone(device):
    x = layers.sparse(layers.voxels(), 8, device)
    y = subm(device, "b")(subm(device, "a")(x))
    assert y.indices is x.indices
    assert x.indice_dict == {}
    assert y.indice_dict["a"].kernel_map is y.find_indice_pair("b").kernel_map
    assert torch.equal(
        y.indice_dict["a"].pair_fwd[13].cpu(), torch.arange(len(x.features), dtype=torch.int32)
    )


def test_a_cached_rulebook_serves_only_its_own_rows(device):
    layer, (down, up) = subm(device, "a"), down_and_up(device)
    y = layer(layers.sparse(layers.voxels(), 8, device))
    for x, user in ((y, layer), (down(y), up)):
        rebuilt = afresh(x)
        rebuilt.indice_dict = x.indice_dict
        assert torch.equal(user(rebuilt).features, user(x).features)
        rebuilt.indices = x.indices.flip(0)
        with pytest.raises(voxtool.DataError, match="built for other voxels"):
            user(rebuilt)
    with pytest.raises(voxtool.DataError, match="built for other voxels"):
        layer(down(y))
    y.indices[0] = y.indices[1]
    with pytest.raises(voxtool.DataError, match="built for other voxels"):
        layer(y)


def test_keys_that_clash_or_are_missing_are_refused():
    down, up = down_and_up("cpu")
    x = subm("cpu", "a")(layers.sparse(layers.voxels(), 8))
    for run, message in (
        (lambda: sp.SubMConv3d(8, 8, 5, indice_key="a")(x), "already names a submanifold"),
        (lambda: down(down(x)), "already names a regular"),
        (lambda: up(x), "No earlier strided"),
        (lambda: sp.SparseInverseConv3d(8, 8, 3, "a")(x), "No earlier strided"),
        (lambda: sp.SparseInverseConv3d(8, 8, 2, "down")(down(x)), "same kernel_size"),
    ):
        with pytest.raises(voxtool.OptionError, match=message):
            run()


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_indices_edited_in_place_get_a_new_rulebook(mode, device):
    layer, (down, _) = subm(device), down_and_up(device)
    with getattr(torch, mode)():
        x = layers.sparse(layers.voxels(), 8, device)
        for y in (layer(x), layer(down(x))):
            before = layer(y).features
            y.indices[:, 1] = y.spatial_shape[0] - 1 - y.indices[:, 1]
            assert torch.equal(layer(y).features, layer(afresh(y)).features)
            assert not torch.equal(layer(y).features, before)


def test_edits_harm_neither_an_inverse_nor_a_backward_pass(device):
    down, up = down_and_up(device)

    def run(edit):
        x = layers.sparse(layers.voxels(), 8, device)
        y = down(x)
        if edit:
            x.indices[:, 1:] *= 2
        z = up(y)
        dense = y.dense()
        if edit:
            y.indices[:, 1:] *= 2
            y.indices = torch.cat([y.indices, y.indices])
        return [z.indices, *layers.gradients(z.features.sum() + dense.sum(), [x.features, down.weight])]

    layers.assert_all_equal(run(True), run(False))


def test_a_refilled_input_is_indexed_again(device):
    layer, x = subm(device, "a"), layers.sparse(layers.voxels(), 8, device)
    layer(x)
    x.indices.data.copy_(x.indices.flip(0))
    assert torch.equal(layer(x).features, layer(afresh(x)).features)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_tensor_is_copied_with_its_rulebooks(duplicate, device):
    down, up = down_and_up(device)
    with torch.no_grad():
        y = down(layers.sparse(layers.voxels(repeats=40), 8, device))
        twin = duplicate(y)
        assert torch.equal(up(subm(device)(twin)).features, up(subm(device)(y)).features)
        y.indices[:, 1:] *= 2
        assert torch.equal(duplicate(y).indices, y.indices)


def test_arithmetic_selection_and_tables(device):
    x = subm(device, "a")(layers.sparse(layers.voxels(), 8, device))
    twice, chosen = 2 * x.features, x.features[:, 0] > 0
    for found in (
        x + x,
        x.features + x,
        sp.AddTable()([x, afresh(x)]),
        sp.functional.sparse_add(x, x.minus(), x, x),
    ):
        assert torch.equal(found.dense(), x.replace_feature(twice).dense())
    joined = sp.SparseSequential(sp.ConcatTable().add(sp.Identity()).add(sp.SparseReLU()), sp.JoinTable())(x)
    assert torch.equal(joined.features, torch.cat([x.features, x.features.relu()], 1))
    some, others = x.select_by_index(chosen), x.select_by_index(~chosen)
    assert (some.indice_dict, list(x.indice_dict)) == ({}, ["a"])
    assert torch.equal(sp.tables.AddTableMisaligned()([some, others]).dense(), x.dense())
    with pytest.raises(voxtool.DataError, match="different voxels"):
        sp.AddTable()([x, x.select_by_index(torch.arange(len(twice), device=device).flip(0))])
    x += x
    assert torch.equal(x.features, twice)


def test_sequential_takes_modules_in_every_way():
    linear, conv = torch.nn.Linear(4, 8), subm("cpu")
    added = sp.SparseSequential(linear)
    added.add_module("conv", conv)
    x = layers.sparse(layers.voxels(), 4)
    expected = conv(x.replace_feature(linear(x.features))).features
    for model in (added, sp.SparseSequential({"a": linear, "b": conv}), sp.SparseSequential(linear, b=conv)):
        assert (len(model), model[-1], list(model[:1])) == (2, conv, [linear])
        assert torch.equal(model(x).features, expected)
    assert added(layers.sparse(layers.voxels()[:0], 4)).features.shape == (0, 8)


def test_an_empty_frame_gets_the_models_width_and_leaves_the_statistics_alone(device):
    norm = torch.nn.BatchNorm1d(8, momentum=None)
    model = sp.SparseSequential(sp.SubMConv3d(4, 8, 3), norm, torch.nn.Linear(8, 3), sp.ToDense()).to(device)
    assert model(layers.sparse(layers.voxels()[:0], 4, device)).shape == (2, 3, *layers.SHAPE)
    assert norm.num_batches_tracked == 0


def test_only_tensors_with_the_same_rows_are_added(device, monkeypatch):
    x, layer = layers.sparse(layers.voxels(), 8, device), subm(device)
    flipped = sp.SparseConvTensor(x.features.detach().flip(0), x.indices.flip(0), layers.SHAPE, 2)
    for add in (lambda: x + flipped, lambda: flipped.__iadd__(x), lambda: layer(x, add_input=flipped)):
        with pytest.raises(voxtool.DataError, match="different voxels"):
            add()
    assert torch.equal((x + afresh(x)).features, 2 * x.features)
    y = layer(x)
    coarse = down_and_up(device)[0](y)
    pairs = (x, y), (coarse, layer(coarse))
    monkeypatch.setattr(torch, "equal", None)
    for one, other in pairs:
        assert (one + other).features.eq(one.features + other.features).all()


@pytest.mark.parametrize("through", ["data", "numpy", "the input"])
def test_edits_that_torch_does_not_count_are_seen(through, device):
    if through == "numpy" and device != "cpu":
        pytest.skip("NumPy cannot see a GPU's memory")
    layer, x = subm(device), layers.sparse(layers.voxels(), 8, device)
    y = layer(x)
    rows = {
        "data": lambda: y.indices.data,
        "numpy": lambda: y.indices.numpy(),
        "the input": lambda: x.indices.data,
    }[through]()
    for _ in range(2):
        before = y.dense()
        rows[:, 1] = 8 - rows[:, 1]
        assert torch.equal(y.dense(), before.flip(2))
        assert torch.equal(layer(y).features, layer(afresh(y)).features)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_union_has_gradients_and_may_be_changed_in_place(dtype, device):
    a, b = (layers.sparse(layers.voxels(seed, 600), 3, device, getattr(torch, dtype)) for seed in range(2))
    found, expected = (
        sp.SparseReLU(inplace=True)(sp.functional.sparse_add(a, b)).dense(),
        (a.dense() + b.dense()).relu(),
    )
    inputs = [a.features, b.features]
    layers.assert_all_equal(
        [found, *layers.gradients(found, inputs)], [expected, *layers.gradients(expected, inputs)]
    )


def test_it_is_a_pytree_that_keeps_its_rulebooks(device):
    from torch.utils._pytree import tree_leaves, tree_map

    down, up = down_and_up(device)
    y = down(layers.sparse(layers.voxels(), 8, device))
    y.stamp = 7
    assert [id(each) for each in tree_leaves(y)] == [id(y.features), id(y.indices)]
    for twin in (tree_map(lambda each: each, y), tree_map(torch.clone, y)):
        assert twin.stamp == 7
        assert torch.equal(up(twin).features, up(y).features)
    with pytest.raises(voxtool.DataError, match="built for other voxels"):
        up(tree_map(lambda each: each.flip(0), y))
