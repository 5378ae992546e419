"""Public files, through the command, with only the options that their voxel counts were taken with."""

import h5py
import pytest

from tests.helpers.running import succeed

KITTI = "--voxel-size .05 .05 .1 --range 0 -40 -3 70.4 40 1"
NUSCENES = "--voxel-size .1 .1 .2 --range -51.2 -51.2 -5 51.2 51.2 3"


@pytest.mark.parametrize(
    ("name", "command", "points", "voxels"),
    [
        ("kitti_000000_full.bin", f"voxelize {KITTI}", 115_384, 41_281),
        ("nuscenes_lidar_top.pcd.bin", f"voxelize {NUSCENES}", 34_688, 15_307),
        ("autzen_trim.laz", "voxelize --voxel-size 2", 110_000, 90_678),
        ("append-bug.laz", "voxelize --voxel-size 0.125", 37_805, 26_801),
        ("vegetation_1_3.las", "voxelize --voxel-size 0.125", 10_683, 3_059),
        ("pcl_office1.pcd", "voxelize --voxel-size 0.02", 307_200, 67_102),
        ("pcl_bunny.pcd", "voxelize --voxel-size 0.01", 397, 294),
        ("pdal_autzen-utm.pcd", "voxelize --voxel-size 32", 1_065, 779),
        ("pdal_autzen.h5", "voxelize --voxel-size 128", 1_065, 640),
        ("pdal_crlf_test.txt", "voxelize --voxel-size 1", 10, 6),
        ("small_gicp_source.ply", "voxelize --voxel-size 0.1", 69_792, 15_950),
        ("pyntcloud_mnist.npz", "voxelize --voxel-size 1", 25_250, 1_010),
        ("tfg_modelnet40_FAKE.h5", "voxelize --voxel-size 0.5", 16_384, 4_966),
        ("evlib_event.hdf5", "coalesce --columns x,y", 17, 17),
        ("gala_test-gt.lzf.h5", "nonzero", None, 912_002),
    ],
)
def test_counts(real_data, backend, name, command, points, voxels):
    if ".la" in name:
        pytest.importorskip("laspy")
    succeed(command, real_data(name), "-o out.h5 --device", backend.name)
    with h5py.File("out.h5") as file:
        assert len(file["coords"]) == voxels
        assert points is None or len(file["inverse"]) == points
