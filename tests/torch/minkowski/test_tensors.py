"""Tensors, fields, and the layers on whole frames, against their definitions."""

import copy
import gc
import operator
import weakref

import pytest

from tests.helpers.optional import OnFirstUse, installed
from voxtool.core.errors import DataError, LimitError, OptionError

torch, ME, oracle = map(OnFirstUse, ("torch", "voxtool.minkowski", "tests.helpers.minkowski_oracle"))
pytestmark = installed("torch")
DIMS = pytest.mark.parametrize("dims", [2, 3, 4])
MERGES = {
    "RANDOM_SUBSAMPLE": lambda rows: rows[0],
    "UNWEIGHTED_AVERAGE": lambda rows: rows.mean(0),
    "UNWEIGHTED_SUM": lambda rows: rows.sum(0),
    "MAX_POOL": lambda rows: rows.max(0).values,
}


def tensor(device, dims=3, seed=0, stride=1, coordinates=None, **options):
    coordinates = oracle.cells(seed, dims, unit=stride) if coordinates is None else coordinates
    features = oracle.noise(len(coordinates), 3, seed=seed).requires_grad_()
    return ME.SparseTensor(features, coordinates, stride, device=device, **options), features


def points(dims, count=90, reach=2):
    places = (reach * oracle.noise(count, 1 + dims, seed=3)).float()
    places[:, 0] = places[:, 0] > 0
    return places


@pytest.mark.parametrize("mode", MERGES)
@pytest.mark.parametrize("kind", ["tensor", "field", "field onto a key"])
def test_repeated_cells_merge_in_first_seen_order(mode, kind, device):
    places, stride = points(2), 1 if kind == "tensor" else 2
    features = oracle.noise(len(places), 3).round().requires_grad_()  # Maxima tie.
    cell_of = [oracle.parent(cell, (stride, stride)) for cell in oracle.listed(places.floor().int())]
    cells, options = (
        list(dict.fromkeys(cell_of)),
        {"quantization_mode": ME.SparseTensorQuantizationMode[mode]},
    )
    if kind == "tensor":
        source = x = ME.SparseTensor(features, places, device=device, **options)
        assert x.unique_index.tolist() == [cell_of.index(cell) for cell in cells]
        assert x.inverse_mapping.tolist() == [cells.index(cell) for cell in cell_of]
    else:
        source = ME.TensorField(features, places, device=device, **options)
        x = source.sparse(2)
        x = x if kind == "field" else source.sparse(coordinate_map_key=x.coordinate_map_key)
    assert oracle.listed(x.C) == cells
    expected = torch.stack([MERGES[mode](features[[each == cell for each in cell_of]]) for cell in cells])
    oracle.assert_same(x.F, expected, [features])
    oracle.assert_same(x.slice(source).F, expected[[cells.index(cell) for cell in cell_of]], [features])


def test_which_fields_inherit_the_quantization_mode(device):
    first, positions = ME.SparseTensorQuantizationMode.RANDOM_SUBSAMPLE, torch.tensor([[0, 0], [0, 1]])
    field = ME.TensorField(torch.tensor([[1.0], [3.0]]), positions, quantization_mode=first, device=device)
    x = field.sparse()
    for each in (ME.MinkowskiReLU()(field), x.slice(field), x.cat_slice(field), x.slice(x)):
        assert each.sparse(2).F[0, 0] == 1
    for each in (ME.cat(field, field), ME.mean(field, field), x.interpolate(field)):
        assert each.sparse(2).F[0, 0] == 2


def test_a_new_fields_coordinates_keep_their_type_and_gradient(device):
    x = tensor(device)[0]
    assert x.slice(x).C.dtype == torch.int32
    positions = points(2).requires_grad_()
    ME.TensorField(torch.ones(90, 1), positions, device=device).C.sum().backward()
    assert torch.equal(positions.grad, torch.ones(90, 3))


def test_the_managers_frames_of_a_field(device):
    field = ME.TensorField(torch.ones(3, 1), torch.tensor([[2, 0.5], [0, 1], [2, -4]]), device=device)
    manager = field.coordinate_manager
    frames, rows = manager.origin_field_map(field.coordinate_field_map_key)
    assert (frames.tolist(), [each.tolist() for each in rows]) == ([0, 2], [[1], [], [0, 2]])
    assert manager.origin_field() == ME.MinkowskiGlobalMaxPooling()(field).coordinate_map_key


def test_a_field_slices_any_coarser_tensor_but_not_a_pruned_one(device):
    field = ME.TensorField(oracle.noise(90, 2), points(3), device=device)
    y = ME.MinkowskiAvgPooling(4, 4, dimension=3)(field.sparse())
    cells = oracle.listed(y.C)
    rows = [cells.index(oracle.parent(cell, (4,) * 3)) for cell in oracle.listed(field.C.floor().int())]
    assert torch.equal(y.cat_slice(field).F, torch.cat([y.F[rows], field.F], 1))
    with pytest.raises(DataError, match="in no cell"):
        ME.MinkowskiPruning()(y, y.C[:, 1] < 0).slice(field)


@DIMS
@pytest.mark.parametrize(("stride", "unit"), [(1, 1), (2, 2), (2, 1)])
def test_interpolation(dims, stride, unit, device):
    x, features = tensor(device, stride=stride, coordinates=oracle.cells(0, dims, 200, unit=unit))
    places = torch.cat([points(dims), torch.tensor([[0] + [1e9] * dims, [7] + [0] * dims])])
    weights = oracle.corner_weights(oracle.listed(x.C), places, [stride] * dims)
    assert weights.any()
    found, (rows, samples), shares = ME.MinkowskiInterpolation(True, True)(x, places.to(device))
    oracle.assert_same(found, weights @ features, [features])
    torch.testing.assert_close(shares.cpu(), weights[samples.cpu(), rows.cpu()].float())


def test_a_splat_is_the_transpose_of_interpolation(device):
    features = oracle.noise(90, 2).requires_grad_()
    field = ME.TensorField(features, points(3), device=device)
    x = field.splat()
    weights = oracle.corner_weights(oracle.listed(x.C), points(3), [1] * 3)
    torch.testing.assert_close(weights.sum(1), torch.ones(90).double())
    oracle.assert_same(x.F, weights.T @ features, [features])
    oracle.assert_same(x.interpolate(field).F, weights @ weights.T @ features, [features])


@DIMS
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "union"])
def test_arithmetic_takes_the_union(dims, name, device):
    a, left = tensor(device, dims)
    others = torch.cat([oracle.cells(1, dims, unit=2), torch.tensor([[3] + [-900] * dims]).int()])
    b, right = tensor(device, seed=1, stride=2, coordinates=others, coordinate_manager=a.coordinate_manager)
    function = getattr(operator, name, operator.add)
    c = ME.MinkowskiUnion()(a, b) if name == "union" else function(a, b)
    rows = dict(zip(oracle.listed(a.C), left, strict=True))
    rows |= {
        cell: function(rows.get(cell, 0), row) for cell, row in zip(oracle.listed(b.C), right, strict=True)
    }
    assert (oracle.listed(c.C), c.tensor_stride) == (sorted(rows), [1] * dims)
    oracle.assert_same(c.F, torch.stack([rows[cell] for cell in sorted(rows)]), [left, right])
    key = ME.CoordinateMapKey(dims + 1)
    pairs = a.coordinate_manager.union_map([a.coordinate_map_key, b.coordinate_map_key], key)
    assert torch.equal(a.coordinate_manager.get_coordinates(key)[pairs[1][1]], b.C)


def test_tensors_of_other_managers_or_keys_do_not_mix():
    (a, _), (b, _) = tensor("cpu"), tensor("cpu")
    for combine in (operator.add, operator.iadd, ME.cat, ME.MinkowskiUnion()):
        with pytest.raises(DataError, match="different coordinate managers"):
            combine(a, b)
    for combine in (operator.iadd, ME.cat):
        with pytest.raises(DataError, match="different cells"):
            combine(a, tensor("cpu", coordinate_manager=a.coordinate_manager)[0])
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        assert len(tensor("cpu")[0] + tensor("cpu")[0]) == len(a)
    finally:
        ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER)
        ME.clear_global_coordinate_manager()


def test_pruning_keeps_the_order_and_the_stride(device):
    x, features = tensor(device, stride=4)
    y = ME.MinkowskiPruning()(x, mask := x.F[:, 0] > 0)
    assert (y.C.tolist(), y.tensor_stride) == (x.C[mask].tolist(), [4] * 3)
    assert y.coordinate_map_key != x.coordinate_map_key
    oracle.assert_same(y.F, features[mask.cpu()], [features])
    with pytest.raises(DataError, match="The mask has"):
        ME.MinkowskiPruning()(x, mask[1:])


@pytest.mark.parametrize("numbers", [(0, 1), (1, 4)])
@pytest.mark.parametrize("reduction", ["Avg", "Sum", "Max"])
def test_global_pooling_and_broadcasts(numbers, reduction, device):
    coordinates = oracle.cells(0, 2)
    place = coordinates[:, 0].long()
    coordinates[:, 0] = torch.tensor(numbers)[place]
    x, features = tensor(device, coordinates=coordinates)
    reduce, pool = (
        {"Avg": torch.mean, "Sum": torch.sum, "Max": torch.amax}[reduction],
        getattr(ME, f"MinkowskiGlobal{reduction}Pooling")(),
    )
    expected = torch.stack([reduce(features[place == each], 0) for each in (0, 1)])
    for y in (pool(ME.TensorField(features, coordinates, device=device)), pool(x)):
        assert (y.C.tolist(), y.tensor_stride) == ([[each, 0, 0] for each in numbers], [0, 0])
        oracle.assert_same(y.F, expected, [features])
    spread = expected[place]
    wanted = {"": spread, "Addition": features + spread, "Multiplication": features * spread}
    for name, result in (wanted | {"Concatenation": torch.cat([features, spread], 1)}).items():
        oracle.assert_same(getattr(ME, f"MinkowskiBroadcast{name}")()(x, y).F, result, [features])
    with pytest.raises(DataError, match="one row for each frame"):
        ME.MinkowskiBroadcastAddition()(x, x)


def test_a_tensor_of_stride_0_can_be_remade_from_its_parts(device):
    x = tensor(device)[0]
    convolution = ME.MinkowskiConvolution(3, 3, 3, dimension=3).double().to(device)
    for y in (ME.MinkowskiGlobalAvgPooling()(x), convolution(x, x.C)):
        copied = ME.SparseTensor(y.F, y.C, y.tensor_stride)
        assert (copied.tensor_stride, copied.C.tolist()) == ([0, 0, 0], y.C.tolist())


def test_a_broadcast_takes_any_tensor_with_a_row_for_each_frame(device):
    x, features = tensor(device)
    values, add = oracle.noise(2, features.shape[1], seed=1).requires_grad_(), ME.MinkowskiBroadcastAddition()
    cells = torch.tensor([[1, 0, 0, 0], [0, 0, 0, 0]])
    whole = ME.SparseTensor(values, cells, coordinate_manager=x.coordinate_manager, device=device)
    oracle.assert_same(add(x, whole).F, features + values[1 - x.C[:, 0].cpu()], [features, values])
    for each in (whole, ME.MinkowskiGlobalAvgPooling()(x)):
        with pytest.raises(DataError, match="one row for each frame"):
            add(x, ME.MinkowskiPruning()(each, torch.tensor([True, False])))


def test_a_layer_in_place_leaves_the_callers_features_alone(device):
    features, cells = torch.full((2, 1), -1.0, device=device), torch.tensor([[0, 1], [0, 2]])
    assert not ME.MinkowskiReLU(inplace=True)(ME.SparseTensor(features, cells)).F.any()
    assert ME.SparseTensor(features, cells, requires_grad=True).F.is_leaf
    assert (features.tolist(), features.requires_grad) == ([[-1], [-1]], False)


def test_instance_norm(device):
    x, features = tensor(device)
    norm, frames = ME.MinkowskiInstanceNorm(3).double().to(device), x.C[:, 0].cpu().long()
    norm.load_state_dict({"weight": oracle.noise(1, 3, seed=1), "bias": oracle.noise(1, 3, seed=2)})
    small = features * 1e-4  # The epsilon shows.
    parts = [torch.var_mean(small[frames == each], 0, correction=0) for each in (0, 1)]
    variance, mean = (torch.stack(each)[frames] for each in zip(*parts, strict=True))
    expected = (small - mean) / (variance + 1e-8).sqrt() * norm.weight.cpu() + norm.bias.cpu()
    oracle.assert_same(norm(x * 1e-4).F, expected, [features, *norm.parameters()])


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_is_torchs(training, device):
    x, features = tensor(device)
    norm = ME.MinkowskiBatchNorm(3, momentum=0.3).to(device).train(training)
    twin = copy.deepcopy(norm.bn)
    oracle.assert_same(norm(x.float()).F, twin(x.F), [features], 1e-5)
    torch.testing.assert_close(norm.bn.state_dict(), twin.state_dict())
    norm.bn.register_forward_hook(lambda module, inputs, output: output * 0)
    assert not norm(x).F.any()
    synced = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(torch.nn.Sequential(norm))[0]
    assert isinstance(synced.bn, torch.nn.SyncBatchNorm)
    assert (synced.bn.weight is norm.bn.weight, synced.bn.training, synced.bn.momentum) == (
        True,
        training,
        0.3,
    )


@pytest.mark.parametrize(
    ("rows", "channels", "dtype"),
    [(1, 3, "float32"), (700, 96, "float16"), (9, 2056, "bfloat16"), (5, 301, "float32")],
)
def test_batch_norm_in_inference(rows, channels, dtype, device):
    norm, dtype = ME.MinkowskiBatchNorm(channels).eval().to(device), getattr(torch, dtype)
    for seed, each in enumerate(list(norm.state_dict().values())[:4]):
        each.copy_(oracle.noise(channels, seed=seed).abs() + 0.5)
    x = ME.TensorField(oracle.noise(rows, channels).to(dtype), torch.zeros(rows, 2), device=device)
    with torch.no_grad():
        torch.testing.assert_close(norm(x).F, norm.bn(x.F.float()).to(dtype))


@pytest.mark.parametrize("dims", [1, 4])
def test_one_repeat_among_many_rows_is_found(dims, device):
    coordinates = torch.randperm(3000)[:, None] * torch.tensor([0, *[-7, 1, 0, 3][:dims]])
    for rows in (coordinates, torch.cat([coordinates, coordinates[1500:1501]])):
        x = ME.SparseTensor(torch.ones(len(rows), 1), rows, device=device)
        assert x.C.tolist() == coordinates.tolist()
        assert x._map.bounds == (coordinates.amin(0).tolist(), coordinates.amax(0).tolist())


def test_decomposition_keeps_a_place_for_every_frame(device):
    x, _ = tensor(device, coordinates=oracle.cells(0, 3, frames=3))
    y = ME.MinkowskiPruning()(x, x.C[:, 0] == 1)
    assert [each.tolist() for each in x.decomposition_permutations] == [
        (x.C[:, 0] == each).nonzero()[:, 0].tolist() for each in range(3)
    ]
    coordinates, features = y.decomposed_coordinates_and_features
    assert list(map(len, features)) == [0, len(y), 0]
    assert torch.equal(coordinates[1], x.coordinates_at(1))
    assert torch.equal(features[1], x.decomposed_features[1])


def test_dense_and_back(device):
    x, features = tensor(device, 2, stride=2)
    array, start, stride = x.dense(min_coordinate=torch.IntTensor([-16, -20]))
    assert (start.tolist(), stride.tolist()) == ([[-16, -20]], [2, 2])
    cells = (x.C.cpu() + torch.tensor([0, 16, 20])) // torch.tensor([1, 2, 2])
    expected = features.new_zeros(*(cells.amax(0) + 1), 3).index_put(cells.unbind(1), features)
    oracle.assert_same(array, expected.movedim(-1, 1), [features])
    assert sorted(cells.tolist()) == ME.to_sparse(array).C.tolist()
    assert torch.equal(ME.MinkowskiToDenseTensor()(ME.to_sparse_all(array)), array)
    assert torch.equal(x.sparse(torch.IntTensor([-16, -20]))[0].to_dense().cpu(), expected)
    assert x.dense(torch.Size([3, 1, 50, 60]), start, contract_stride=False)[0].shape == (3, 3, 50, 60)
    with pytest.raises(DataError, match="min_coordinate"):
        x.dense()
    with pytest.raises(DataError, match="larger array"):
        x.dense(torch.Size([2, 3, 4, 4]), start)


@pytest.mark.parametrize(
    ("row", "dtype", "words"),
    [
        ([0, 2**29, 0, 0], "int32", r"2\*\*29"),
        ([0, -(2**29) - 1, 0, 0], "int32", r"2\*\*29"),
        ([0, 2**32 + 1, 0, 0], "int64", r"2\*\*29"),
        ([0, float("nan"), 0, 0], "float32", "not finite"),
        ([0, float("-inf"), 0, 0], "float16", "not finite"),
        ([-1, 0, 0, 0], "int32", "batch numbers"),
        ([2**16, 0, 0, 0], "int32", "batch numbers"),
        ([0, 2**22, 2**22, 2**22], "int32", r"2\*\*63"),
    ],
)
def test_coordinates_past_a_limit(row, dtype, words, device):
    coordinates = torch.tensor([[0] * 4, row], dtype=getattr(torch, dtype))
    for make in (ME.SparseTensor, lambda *given, **options: ME.TensorField(*given, **options).sparse()):
        with pytest.raises(LimitError, match=words):
            make(torch.ones(2, 1), coordinates, device=device)


def test_the_widest_coordinates(device):
    coordinates = torch.tensor([[0, -(2**29), 2**29 - 1], [1, 2**29 - 1, -(2**29)]])
    x = ME.SparseTensor(torch.ones(2, 1), coordinates, device=device)
    assert ME.MinkowskiSumPooling(2, 2, dimension=2)(x).C.tolist() == [
        [0, -(2**29), 2**29 - 2],
        [1, 2**29 - 2, -(2**29)],
    ]


def test_bad_tensors():
    x, modes = tensor("cpu")[0], ME.SparseTensorQuantizationMode
    keyed = {"coordinate_map_key": x.coordinate_map_key, "coordinate_manager": x.coordinate_manager}
    with pytest.raises(DataError, match="rows of features"):
        ME.SparseTensor(x.F[1:], **keyed)
    with pytest.raises(OptionError, match="tensor_stride"):
        ME.SparseTensor(x.F, tensor_stride=2, **keyed)
    with pytest.raises(DataError, match="coordinates or a key"):
        ME.SparseTensor(x.F)
    with pytest.raises(DataError, match="NO_QUANTIZATION"):
        ME.SparseTensor(x.F, x.C * 0, quantization_mode=modes.NO_QUANTIZATION)
    with pytest.raises(OptionError, match="SPLAT"):
        ME.TensorField(x.F, x.C, quantization_mode=modes.SPLAT_LINEAR_INTERPOLATION)


def test_cells_from_inference_mode_serve_in_training():
    model = torch.nn.Sequential(ME.MinkowskiInstanceNorm(3), ME.MinkowskiGlobalSumPooling())
    with torch.inference_mode():
        model(x := tensor("cpu")[0])
    model(x.with_features(x.F.detach().clone())).F.sum().backward()
    assert model[0].bias.grad.tolist() == [[len(x)] * 3]


def test_distributed_wrappers_find_the_features():
    from torch.distributed.utils import _apply_to_tensors
    from torch.nn.parallel.distributed import _find_tensors

    for x in (tensor("cpu", stride=2)[0], ME.TensorField(torch.ones(90, 2), points(2))):
        assert [each is x.F for each in _find_tensors({"output": x})] == [True]
        doubled = _apply_to_tensors(lambda each: 2 * each, x)
        assert torch.equal((doubled - x).F, x.F)
        with pytest.raises(OptionError, match="coordinate_manager"):
            x.coordinate_manager = ME.CoordinateManager(3)


def test_editing_coordinates_moves_nothing():
    coordinates = oracle.cells(0, 3)
    x, before = ME.SparseTensor(torch.ones(len(coordinates), 1), coordinates), coordinates.clone()
    coordinates.zero_()
    x.C.zero_()
    assert torch.equal(ME.MinkowskiReLU()(x).C, before)


def test_a_manager_dies_with_its_tensors_and_can_be_copied():
    layers = [ME.MinkowskiSumPooling(3, 2, dimension=3), ME.MinkowskiPoolingTranspose(3, 2, dimension=3)]
    model = torch.nn.Sequential(*layers, ME.MinkowskiInstanceNorm(3))
    gc.disable()
    try:
        y = model(tensor("cpu")[0]).detach()
        assert torch.equal(model(copy.deepcopy(y)).F, model(y).F)
        manager, cells = weakref.ref(y.coordinate_manager), weakref.ref(y._map.cells)
        del y
        assert manager() is cells() is None
    finally:
        gc.enable()
