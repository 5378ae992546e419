"""What spconv's own voxelizer cannot vouch for."""

import pytest

import voxtool
from tests.helpers.optional import OnFirstUse, installed

torch, sp = OnFirstUse("torch"), OnFirstUse("voxtool.torch")
pytestmark = installed("torch")
SETTINGS = [1, 1], [0, 0, 4, 2], 3, 10, 3


def test_bad_points_are_dropped_and_unused_places_take_the_mean(device):
    points = [
        [3.5, 0, 1],
        [torch.nan, 0, 9],
        [0, 1, 2],
        [3, 0.5, 4],
        [0, torch.inf, 9],
        [4, 0, 9],
        [-0.1, 0, 9],
    ]
    voxelizer = sp.PointToVoxel(*SETTINGS, device)
    voxels, cells, counts, ids = voxelizer.generate_voxel_with_id(
        torch.tensor(points, device=device), True, True
    )
    assert voxels.tolist() == [[points[0], points[3], [3.25, 0.25, 2.5]], [points[2]] * 3]
    assert (cells.tolist(), counts.tolist()) == ([[0, 3], [1, 0]], [2, 1])
    assert sp.utils.gather_features_by_pc_voxel_id(counts, ids, -7).tolist() == [2, -7, 1, 2, -7, -7, -7]


def test_no_points_give_no_voxels(device):
    for points in (torch.ones(0, 3), -torch.ones(5, 3)):
        found = sp.PointToVoxel(*SETTINGS, device)(points.to(device))
        assert [tensor.shape for tensor in found] == [(0, 3, 3), (0, 2), (0,)]


def test_bad_settings_and_points_are_refused():
    for settings in (([0, 1], [0, 0, 4, 2]), ([1, 1], [0, 0, 4]), ([1, 1], [4, 0, 0, 2])):
        with pytest.raises(voxtool.OptionError, match="coors_range_xyz"):
            sp.PointToVoxel(*settings, 3, 10, 3)
    with pytest.raises(voxtool.DataError, match="num_point_features=3"):
        sp.PointToVoxel(*SETTINGS)(torch.ones(5, 4))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_voxels_are_float32_whatever_the_points_are(dtype, device):
    points = torch.tensor([[3.5, 0, 1], [0, 1, 2], [3, 0.5, 4]], dtype=getattr(torch, dtype), device=device)
    found = sp.PointToVoxel(*SETTINGS, device).generate_voxel_with_id(
        points.T.contiguous().T.requires_grad_()
    )
    assert [each.dtype for each in found] == [torch.float32, torch.int32, torch.int32, torch.int64]
    assert found[0].tolist() == [[[3.5, 0, 1], [3, 0.5, 4], [0] * 3], [[0, 1, 2], [0] * 3, [0] * 3]]


def test_float64_points_keep_their_precision_for_the_cells(device):
    points = torch.tensor([[1 - 1e-12, 0, 0], [1, 0, 0]], dtype=torch.float64, device=device)
    assert sp.PointToVoxel(*SETTINGS, device)(points)[1].tolist() == [[0, 0], [0, 1]]


@pytest.mark.real_gpu
def test_a_side_stream_gives_the_cpus_voxels_in_torchs_memory(gpu):
    settings = [0.05, 0.05, 0.1], [0, -4, -3, 7, 4, 1], 4, 40_000, 5
    points = torch.randn(300_000, 4, generator=torch.Generator().manual_seed(0))
    voxelizer, late = sp.PointToVoxel(*settings, gpu), torch.zeros_like(points, device=gpu)
    voxelizer(source := points.to(gpu))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # Any other stream would still see zeros.
        before = torch.cuda.memory_allocated()
        found = voxelizer.generate_voxel_with_id(late.copy_(source))
        assert torch.cuda.memory_allocated() - before >= sum(each.nbytes for each in found)
        found = [each.cpu() for each in found]
    for ours, expected in zip(found, sp.PointToVoxel(*settings).generate_voxel_with_id(points), strict=True):
        assert torch.equal(ours, expected)
