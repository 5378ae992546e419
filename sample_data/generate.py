"""Writes the sample files: `python -m sample_data.generate [FOLDER]`, from the project's root.

Everything is synthetic and seeded. The files are plain h5py ones, as a user's own would be.
"""

import sys
from pathlib import Path

import h5py
import numpy as np

import voxtool
from tests.helpers.scenes import lidar_points

VOXEL_SIZE = (0.05, 0.05, 0.1)
RANGE = (0, -40, -3, 70.4, 40, 1)
GRID = (41, 1600, 1408)
"""With the two above, the settings of the `second-kitti` preset."""


def points() -> np.ndarray:
    """The forward half of a LiDAR sweep, as x, y, z and intensity. Some returns are recorded twice."""
    rng = np.random.default_rng(1)
    xyz = lidar_points(seed=8, steps=1600) - (0, 0, 2.1)
    xyz = xyz[xyz[:, 0] > 0]
    cloud = np.column_stack([xyz.round(3), rng.integers(0, 100, len(xyz)) / 100]).astype(np.float32)
    return np.repeat(cloud, 1 + (rng.random(len(cloud)) < 0.05), axis=0)


def duplicates() -> tuple[np.ndarray, np.ndarray]:
    """Unsorted rows (batch, z, y, x) in two frames, most of them repeated, and four features for each."""
    rng = np.random.default_rng(2)
    coords = rng.integers(0, (2, 8, 16, 16), (5000, 4)).astype(np.int32)
    return coords, (rng.integers(-64, 64, (5000, 4)) / 16).astype(np.float32)


def volume() -> np.ndarray:
    """A hollow ball in a 96-cell cube, whose values rise along the first axis."""
    z, y, x = np.ogrid[-48:48, -48:48, -48:48]
    squared = z * z + y * y + x * x
    return np.where((squared >= 38**2) & (squared < 40**2), (z + 49) / 32, 0).astype(np.float32)


def weights(channels_in: int, channels_out: int) -> np.ndarray:
    """For a 3x3x3 kernel."""
    rng = np.random.default_rng(3)
    return (rng.integers(-128, 128, (27, channels_in, channels_out)) / 1024).astype(np.float32)


def write(path: Path, attrs: dict[str, object], **datasets: np.ndarray) -> None:
    """One file, with `attrs` on its first dataset."""
    with h5py.File(path, "w") as file:
        for name, data in datasets.items():
            file.create_dataset(name, data=data, compression="gzip", shuffle=True, track_times=False)
        file[next(iter(datasets))].attrs.update(attrs)


def generate(folder: Path) -> None:
    """Write every sample file into `folder`."""
    cloud = points()
    voxels = voxtool.voxelize(cloud, VOXEL_SIZE, RANGE, max_points=5)
    write(folder / "points.h5", {}, points=cloud)
    write(folder / "input.h5", {"spatial_shape": GRID}, coords=voxels.coords, features=voxels.features)
    coords, features = duplicates()
    write(folder / "duplicates.h5", {"spatial_shape": (8, 16, 16)}, coords=coords, features=features)
    write(folder / "volume.h5", {}, volume=volume())
    write(folder / "weights.h5", {}, weights=weights(4, 16), one_channel=weights(1, 4))


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
