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
