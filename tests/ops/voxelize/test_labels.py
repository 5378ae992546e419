"""Labels, padded voxels, clamping, cylindrical cells, and the forms that points come in."""

import math
from collections import defaultdict

import numpy as np
import pytest

import voxtool
from tests.helpers.optional import OnFirstUse
from tests.helpers.reference import assert_groups, assert_same_bits, dtype_named, most_frequent
from tests.helpers.results import BOX, assert_same_result, cloud
from voxtool.backends.dispatch import backend_of

torch = OnFirstUse("torch")


def run(backend, points, *arguments, **options):
    moved = {name: backend.put(value) for name, value in options.items() if isinstance(value, np.ndarray)}
    return backend.get(voxtool.voxelize(backend.put(points), *arguments, **options | moved))


def members(voxels):
    return [np.flatnonzero(voxels.inverse == row) for row in range(len(voxels.coords))]


@pytest.mark.parametrize("seed", range(8))
def test_labels_and_padding_follow_each_voxels_points(backend, seed):
    points, labels = cloud(seed, 1500)
    dtype = ("uint16", "int8", "int64", "uint64")[seed % 4]
    labels = (labels.astype(np.int64) - 1).astype(dtype)  # Unsigned types get their largest value.
    ignored = (None, int(labels[0]), 2**70, -1)[seed // 2]
    size = (0.4, 2.0, 4.0)[seed % 3]  # Up to a thousand points a voxel.
    caps = {"max_points": (3, 300)[seed % 2], "padded": True} if seed < 6 else {}
    caps |= {"max_voxels": 3} if seed in (3, 4) else {}
    voxels = run(backend, points, size, BOX, labels=labels, ignore_label=ignored, **caps)
    groups = members(voxels)
    assert_same_bits(
        voxels.labels, np.array([most_frequent(labels[rows].tolist(), ignored) for rows in groups], dtype)
    )
    assert_same_bits(voxels.features, run(backend, points, size, BOX, **caps).features)
    if caps:
        expected = np.zeros((len(groups), caps["max_points"], 4), np.float32)
        for voxel, rows in enumerate(groups):
            expected[voxel, : len(rows)] = points[rows]
        assert_same_bits(voxels.voxel_points, expected)


@pytest.mark.parametrize("copies", [1, 200])
def test_a_tie_goes_to_the_smallest_and_an_ignored_label_wins_only_alone(backend, copies):
    votes = [[7, 3, 3, 7], [0, 0, 0, 9], [0, 0], [5, 2, 8], [0, 0, 6, 4]]
    points = np.float32([[x, 0, 0] for x, each in enumerate(votes) for _ in each * copies])
    labels = np.int32([label for each in votes for label in each * copies])
    assert run(backend, points, 1, labels=labels).labels.tolist() == [3, 0, 0, 2, 0]
    assert run(backend, points, 1, labels=labels, ignore_label=0).labels.tolist() == [3, 9, 0, 2, 4]


@pytest.mark.parametrize("name", ["int8", "float16", "bfloat16", "float64"])
def test_padding_keeps_any_type(backend, name):
    points = np.array([[0, 0, 0], [3, 0, 0], [1, 1, 0], [0, 1, 1]], dtype_named(name))
    padded = run(backend, points, 2, max_points=2, padded=True, features=False).voxel_points
    assert_same_bits(padded, np.array([[[0, 0, 0], [1, 1, 0]], [[3, 0, 0], [0, 0, 0]]], points.dtype))


@pytest.mark.peer
def test_padded_voxels_are_spconvs(backend):
    utils, (points, _) = pytest.importorskip("spconv.pytorch.utils"), cloud(1, 3000)
    found = utils.PointToVoxel([0.25, 0.25, 2], list(BOX), 4, 150, 8)(torch.tensor(points))
    padded, cells, counts = (tensor.numpy() for tensor in found)
    voxels = run(backend, points, (0.25, 0.25, 2), BOX, max_points=8, max_voxels=150, padded=True)
    order = np.lexsort(cells.T[::-1])
    assert len(order) == 150
    for ours, theirs in (
        (voxels.voxel_points, padded),
        (voxels.coords[:, 1:], cells),
        (voxels.counts, counts),
    ):
        assert_same_bits(ours, theirs[order])


def test_clamping_keeps_every_finite_point(backend):
    points = np.float32(
        [[-9, 0.5, 0.5], [3e38, 1.5, -3e38], [2, 2, 2], [0.5, 0.5, 0.5], [np.inf, 0, 0], [0, np.nan, 0]]
    )
    voxels = run(backend, points, 0.5, (0, 0, 0, 2, 2, 2), clamp=True, axes="xyz")
    assert_groups(voxels, {(0, 0, 1, 1): [0], (0, 3, 3, 0): [1], (0, 3, 3, 3): [2], (0, 1, 1, 1): [3]}, 6, 4)
    assert (voxels.not_finite, voxels.out_of_range, voxels.features[0, 0]) == (2, 0, -9)


def test_angles_are_those_of_atan2_and_the_same_bits_on_both_devices(backend):
    edges = [0.0, -0.0, 1, -1, 5e-324, 1e150, -(2**0.5 - 1)]
    rng = np.random.default_rng(0)
    xy = np.concatenate(
        [
            [(x, y) for x in edges for y in edges],
            rng.normal(size=(3000, 2)) * 10.0 ** rng.integers(-3, 3, (3000, 2)),
        ]
    )
    points = np.column_stack([xy, xy[:, 0]])
    on_device = backend.put(points)
    found = backend.get(backend_of("voxtool.ops.voxelize", on_device).cylindrical(on_device))
    assert_same_bits(found, backend_of("voxtool.ops.voxelize", points).cylindrical(points))
    np.testing.assert_array_max_ulp(found[:, 1], np.arctan2(xy[:, 1], xy[:, 0]), 2)
    assert found[[2, 14, 16, 21], 1].tolist() == [math.pi / 2, 0, math.pi / 4, math.pi]


@pytest.mark.parametrize("clamp", [False, True])
def test_cylindrical_cells(backend, clamp):
    (points, _), low, size, shape = cloud(2), (0.5, -math.pi, -1), (0.25, math.pi / 6, 0.5), (8, 12, 4)
    points[7, 0] = np.nan
    groups = defaultdict(list)
    for row, (x, y, z, _) in enumerate(points.tolist()):
        if row != 7:
            cell = np.floor((np.array([math.hypot(x, y), math.atan2(y, x), z]) - low) / size).astype(int)
            if clamp or (cell == cell.clip(0, np.subtract(shape, 1))).all():
                groups[(0, *cell.clip(0, np.subtract(shape, 1)).tolist())].append(row)
    options = {"cylindrical": True, "clamp": clamp, "axes": "xyz", "reduce": "first"}
    voxels = run(backend, points, size, (*low, 2.5, math.pi, 1), **options)
    assert_groups(voxels, groups, len(points), 4)
    assert (voxels.spatial_shape, voxels.not_finite) == (shape, 1)
    assert_same_bits(voxels.features, points[[groups[cell][0] for cell in sorted(groups)]])


@pytest.mark.parametrize(("low", "high"), [(-180, 180), (0, 2 * math.pi), (-45, 45), (0, 4), (-4, 1)])
def test_angles_in_degrees_or_past_pi_are_refused(low, high):
    with pytest.raises(voxtool.OptionError, match=f"(?s)from {low} to {high:g}, but .* -pi to pi.*radians"):
        voxtool.voxelize(cloud(2)[0], 0.25, (0, low, -1, 3, high, 1), cylindrical=True)


@pytest.mark.parametrize(("low", "high"), [(-3.2, 3.2), (-4, 4), (0, 3.15)])
def test_a_range_of_angles_may_be_rounded_outwards(low, high):
    assert (
        len(voxtool.voxelize([[-1, 0.01, 0]], 0.05, (0, low, -1, 3, high, 1), cylindrical=True).coords) == 1
    )


@pytest.mark.parametrize("caps", [{}, {"max_points": 2}, {"max_points": 2, "max_voxels": 40}], ids=str)
def test_values_go_back_to_every_point(backend, caps):
    points, _ = cloud(3)
    voxels = voxtool.voxelize(backend.put(points), 0.5, BOX, **caps)
    cells = np.floor((points[:, :3] - np.float32(BOX[:3])) / np.float32(0.5)).astype(np.int32)[:, ::-1]
    kept = {tuple(cell) for cell in backend.get(voxels.coords)[:, 1:].tolist()}
    expected = np.int32([cell if tuple(cell) in kept else [-7] * 3 for cell in cells.tolist()])
    assert_same_bits(backend.get(voxels.to_points(voxels.coords[:, 1:], fill=-7)), expected)
    assert_same_bits(voxels.to_points(backend.get(voxels.coords)[:, 1:], fill=-7), expected)
    assert (expected[backend.get(voxels.inverse) < 0] >= 0).any() == bool(caps)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_a_tensor_goes_back_to_the_points_with_its_gradient(device):
    points = torch.tensor([[0.0, 0, 0], [0, 0, 0], [9, 0, 0], [1, 0, 0]])
    for source in (points, points.to(device)):
        voxels = voxtool.voxelize(source, 1, (0, 0, 0, 2, 2, 2), max_points=1)
        scores = torch.tensor([1.0, 2], device=device, requires_grad=True)
        (spread := voxels.to_points(scores, fill=-1)).sum().backward()
        assert (spread.tolist(), scores.grad.tolist(), spread.device.type) == ([1, 1, -1, 2], [2, 1], device)


def test_a_list_of_frames_with_features_and_labels_of_their_own(backend):
    points, labels = zip(*(cloud(seed, count) for seed, count in enumerate((90, 0, 200))), strict=True)
    batch = np.repeat([0, 1, 2], [90, 0, 200])
    expected = run(backend, np.concatenate(points), 0.5, batch=batch, labels=np.concatenate(labels))
    lists = [
        [backend.put(each) for each in arrays]
        for arrays in ([p[:, :3] for p in points], [p[:, 3] for p in points], labels)
    ]
    assert_same_result(
        backend.get(voxtool.voxelize(lists[0], 0.5, features=lists[1], labels=lists[2])), expected
    )
    assert expected.point_batch.tolist() == batch.tolist()


def test_stacked_frames_with_features_of_another_type(backend):
    points, labels = cloud(4, 60)
    colours = np.random.default_rng(0).integers(256, size=(60, 3), dtype=np.uint8)
    stacked = run(
        backend,
        points.reshape(3, 20, 4),
        0.5,
        features=colours.reshape(3, 20, 3),
        labels=labels.reshape(3, 20),
    )
    joined = np.column_stack([points, colours])
    assert_same_result(stacked, run(backend, joined, 0.5, batch=np.arange(60) // 20, labels=labels))


def test_wide_features_do_not_change_the_cells():
    voxels = voxtool.voxelize(np.float32([[0.7, 0, 0]]), 0.1, (0, 0, 0, 1, 1, 1), features=[2**40 + 1])
    assert (voxels.coords.tolist(), voxels.features[0, 3]) == ([[0, 0, 0, 7]], 2**40 + 1)


def test_a_preset_gives_the_voxels_of_its_network():
    points, labels = cloud(5)
    voxels = voxtool.voxelize(points, preset="second-kitti", labels=labels, max_points=1)
    network = voxtool.network(points, preset="second-kitti", labels=labels, max_points=1)
    assert voxels.spatial_shape == (41, 1600, 1408)
    indoors = [build(points, preset="spunet-scannet") for build in (voxtool.voxelize, voxtool.network)]
    assert indoors[0].spatial_shape == indoors[1].spatial_shape
    assert_same_result(voxtool.network(voxels, preset="second-kitti"), network)
    assert_same_bits(network.to_points(network.labels), voxels.to_points(voxels.labels))
    with pytest.raises(voxtool.DataError, match=r"voxel_size \(0.05, 0.05, 0.1\), but centerpoint-waymo has"):
        voxtool.network(voxels, preset="centerpoint-waymo")


POINTS = np.zeros((5, 3), np.float32)


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        (POINTS, {"labels": [1, 2, 3]}, "5 points, but 3 labels"),
        (POINTS, {"labels": np.zeros(5)}, "Labels must hold integers"),
        (POINTS, {"features": np.zeros((4, 2))}, r"5 points, but features of shape \(4, 2\)"),
        ([POINTS, POINTS], {"labels": [[0] * 5, [0] * 4]}, "frame 1: There are 5 points, but 4 labels"),
        ([POINTS, POINTS], {"labels": [[0] * 5]}, "2 frames of points, but 1 of labels"),
        ([POINTS, np.zeros((2, 4))], {}, r"\(5, 3\) in frame 0, and \(2, 4\) in frame 1"),
        ([POINTS], {"batch": [0] * 5}, "Leave out batch"),
        (POINTS, {"padded": True}, "padded needs max_points"),
        (POINTS, {"clamp": True}, "clamp needs range"),
        (np.tile(POINTS, 9000), {"padded": True, "max_points": 2**31 - 1}, "smaller max_points"),
    ],
)
def test_bad_input(points, options, message):
    with pytest.raises(voxtool.VoxtoolError, match=message):
        voxtool.voxelize(points, 1, **options)


def test_values_that_do_not_suit_the_voxels_are_refused():
    voxels = voxtool.voxelize(POINTS, 1)
    with pytest.raises(voxtool.DataError, match=r"1 voxels, but the values have shape \(5,\)"):
        voxels.to_points(np.zeros(5))
    for dtype, fill in (("uint8", -1), ("bool", -1), ("int64", np.nan), ("float32", None)):
        with pytest.raises(voxtool.OptionError, match=f"{fill} does not fit in {dtype}"):
            voxels.to_points(np.ones(1, dtype), fill=fill)


@pytest.mark.filterwarnings("error")
def test_half_a_voxel_is_a_warning_only_where_spconv_differs():
    with pytest.warns(voxtool.VoxtoolWarning, match="7 x 7 x 7 here, and 6 x 6 x 6 in spconv"):
        assert voxtool.voxelize(POINTS, 0.2, (0, 0, 0, 1.3, 1.3, 1.3)).spatial_shape == (7, 7, 7)
    assert voxtool.voxelize(POINTS, 1, (0, 0, 0, 2.5, 2.5, 2.5)).spatial_shape == (3, 3, 3)


@pytest.mark.peer
def test_spconvs_grid_is_predicted():
    from voxtool.ops.voxelize.options import spconv_shape

    utils = pytest.importorskip("spconv.utils")
    for size in (0.05, 0.1, 0.2, 0.3):
        for cells in range(1, 25, 3):
            corners = (
                -1.0,
                0.0,
                0.0,
                *(round(low + (cells + more) * size, 6) for low, more in ((-1, 0.5), (0, 1.5), (0, 2.5))),
            )
            theirs = utils.Point2VoxelCPU3d([size] * 3, list(corners), 3, 1, 1).grid_size
            assert spconv_shape(corners, (size,) * 3) == tuple(theirs[::-1])
