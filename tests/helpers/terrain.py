"""An aerial scan at map coordinates, in each format that is read in pieces."""

from pathlib import Path

import h5py
import numpy as np
import pytest

CORNER = np.array([500_000, 4_000_000, 100])


def terrain(count=3000, seed=0, side=40):
    """Rows of x, y, z, an intensity and a class, in whole centimetres."""
    rng = np.random.default_rng(seed)
    xyz = rng.integers(0, [100 * side, 100 * side, 500], (count, 3)) * 0.01 + CORNER
    return np.column_stack([xyz, rng.integers(0, 999, count), rng.integers(1, 5, count)])


def write_las(path, points, point_format=3, withheld=()):
    laspy = pytest.importorskip("laspy")
    cloud = laspy.create(point_format=point_format)
    cloud.header.offsets, cloud.header.scales = CORNER, [0.01] * 3
    cloud.x, cloud.y, cloud.z = points.T[:3]
    cloud.intensity, cloud.classification = points.T[3:].astype(np.uint16)
    cloud.withheld = np.isin(np.arange(len(points)), withheld)
    cloud.write(path)


def _write_parquet(path, points):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = dict(zip(("x", "y", "z", "intensity", "label"), points.T, strict=True))
    # Only the last rows show that the intensity is not all integers, and that `id` is no category.
    late = np.arange(len(points)) == len(points) - 1
    columns["intensity"] = arrow.array(points[:, 3].astype(np.int16), mask=late)
    parquet.write_table(arrow.table(columns | {"id": points[:, 4] + late / 2}), path, row_group_size=700)


def _write_hdf5(path, **datasets):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, compression="gzip")


FORMATS = {
    "a.las": lambda path, points: write_las(path, points, withheld=range(0, len(points), 97)),
    "a.laz": write_las,
    "b.laz": lambda path, points: write_las(path, points, 6, withheld=[3, 2000]),
    "a.parquet": _write_parquet,
    "a.h5": lambda path, points: _write_hdf5(path, points=points[:, :3], features=points[:, 3:]),
    "by_column.h5": lambda path, points: _write_hdf5(path, points=points.T),
    "a.npy": np.save,
    "fortran.npy": lambda path, points: np.save(path, np.asfortranarray(points)),
    "by_column.npy": lambda path, points: np.save(path, points.T.copy()),
    "turned.npy": lambda path, points: np.save(path, points.T),
    "a.bin": lambda path, points: points[:, :4].astype(np.float32).tofile(path),
    "a.csv": lambda path, points: np.savetxt(path, points, "%.2f", ",", header="x,y,z,i,class", comments=""),
}


def write_terrain(name, points=None):
    FORMATS[name](name, terrain() if points is None else points)
    return Path(name)
