"""On float32 points, voxelize is spconv's PointToVoxel."""

import numpy as np
import pytest

import voxtool

KITTI = (0.05, 0.05, 0.1), (0, -40, -3, 70.4, 40, 1)
NUSCENES = (0.1, 0.1, 0.2), (-51.2, -51.2, -5, 51.2, 51.2, 3)
FRAMES = [("kitti_000000_full.bin", 4, KITTI, 41_281), ("nuscenes_lidar_top.pcd.bin", 5, NUSCENES, 15_307)]


def compare(backend, points, grid, max_points, max_voxels):
    torch, utils = pytest.importorskip("torch"), pytest.importorskip("spconv.pytorch.utils")
    peer = utils.PointToVoxel(*map(list, grid), points.shape[1], max_voxels, max_points)
    padded, cells, counts = (tensor.numpy() for tensor in peer(torch.from_numpy(points)))
    order = np.lexsort(cells.T[::-1])

    ours = voxtool.voxelize(
        backend.put(points), *grid, reduce="sum", max_points=max_points, max_voxels=max_voxels
    )
    ours = backend.get(ours)
    assert list(ours.spatial_shape) == list(peer.grid_size)
    np.testing.assert_array_equal(ours.coords[:, 1:], cells[order])
    np.testing.assert_array_equal(ours.counts, counts[order])
    np.testing.assert_array_equal(
        ours.features, padded[order].sum(axis=1, dtype=np.float64).astype(np.float32)
    )


@pytest.mark.peer
@pytest.mark.parametrize("max_voxels", [1000, 10_000])
def test_points_on_the_faces_of_voxels(backend, max_voxels):
    points = np.round(np.random.default_rng(0).uniform(-6, 6, (6000, 4)), 1).astype(np.float32)
    compare(backend, np.concatenate([points, points[::-2], points[::3]]), NUSCENES, 2, max_voxels)


@pytest.mark.peer
@pytest.mark.parametrize("max_voxels", [12_000, 60_000])
@pytest.mark.parametrize(("name", "width", "grid", "voxels"), FRAMES)
def test_driving_frames_equal_spconv(backend, real_data, name, width, grid, voxels, max_voxels):
    compare(backend, np.fromfile(real_data(name), np.float32).reshape(-1, width), grid, 5, max_voxels)


@pytest.mark.parametrize(("name", "width", "grid", "voxels"), FRAMES)
def test_driving_frames_give_the_same_bits_everywhere(backend, real_data, name, width, grid, voxels):
    points = np.fromfile(real_data(name), np.float32).reshape(-1, width)
    result, on_cpu = (
        backend.get(voxtool.voxelize(backend.put(points), *grid)),
        voxtool.voxelize(points, *grid),
    )
    assert len(result.coords) == voxels
    for field in ("coords", "features", "inverse", "counts"):
        assert getattr(result, field).tobytes() == getattr(on_cpu, field).tobytes()
