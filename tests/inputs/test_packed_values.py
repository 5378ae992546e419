"""`scale_factor`, `add_offset` and `_FillValue`, on every kind of dataset that can have them."""

import h5py
import numpy as np
import pytest

import voxtool
from tests.helpers.making import VOXELS, hdf5, ragged, read, refusal, same
from voxtool.inputs import open_volume, read_array

STORED = np.arange(-100, 110, dtype="i2").reshape(70, 3)
STORED[5] = -32768
XYZ = np.where(STORED == -32768, np.nan, STORED * 0.25 + 7)
PACKED = {"scale_factor": 0.25, "add_offset": 7.0, "_FillValue": np.int16(-32768)}
RECORDS = np.rec.fromarrays(STORED.T, names="x,y,z")
COLUMNS = dict(zip("xyz", STORED.T, strict=True))


def packed(datasets, **attributes):
    attributes = attributes or PACKED
    return datasets | {f"{name}@{key}": value for name in datasets for key, value in attributes.items()}


ARRANGEMENTS = {
    "rows": {"points": STORED},
    "big-endian": {"points": STORED.astype(">i2")},
    "by column": {"points": STORED.T},
    "columns": COLUMNS,
    "frames": {"points": STORED.reshape(2, 35, 3)},
    "records": {"points": RECORDS},
    "flat frames": {"points": ragged([STORED[:3].ravel(), STORED[3:].ravel()])},
    "frames of records": {"points": ragged([RECORDS[:3], RECORDS[3:]], np.dtype(RECORDS.dtype.descr))},
    "frames of columns": {name: ragged([axis[:3], axis[:0], axis[3:]]) for name, axis in COLUMNS.items()},
    "series": {"0/points": STORED[:30], "1/points": STORED[30:]},
}


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_every_arrangement_is_unpacked(name):
    address = hdf5(packed(ARRANGEMENTS[name])) + "::/*/points" * (name == "series")
    found = voxtool.read(address)
    same(found.points, XYZ)
    assert not found.frame_values
    same(np.concatenate([frame.points for frame in voxtool.frames(address)]), XYZ)


@pytest.mark.parametrize("stored", [STORED, STORED.T, STORED.reshape(2, 35, 3), RECORDS])
def test_a_scale_for_each_column(stored):
    scale, offset = [0.5, 0.25, 2], [4e6, 0, 1]
    name = hdf5(packed({"points": stored}, scale_factor=scale, add_offset=offset))
    same(np.concatenate([frame.points for frame in voxtool.frames(name)]), STORED * np.array(scale) + offset)


@pytest.mark.parametrize(
    ("stored", "attributes", "values"),
    [
        (np.int16([1, 2]), {"scale_factor": np.float32(0.1)}, np.float32([1, 2]) * np.float32(0.1)),
        (
            np.int16([1, 2]),
            {"scale_factor": np.float32(0.125), "add_offset": np.float32(4e6)},
            [4000000.125, 4000000.25],
        ),
        (np.int16([1, 2]), {"scale_factor": "0.5"}, [0.5, 1]),
        (np.int16([1, 2]), {"add_offset": [0.5]}, [1.5, 2.5]),
        (np.int16([1, 2]), {"scale_factor": 1.0, "_FillValue": 9}, np.int16([1, 2])),
        (np.int16([1, 2, 3]), {"missing_value": [1, 3]}, [np.nan, 2, np.nan]),
        (np.int16([1, 2, 3]), {"missing_value": "NA", "_FillValue": "3"}, [1, 2, np.nan]),
        (np.float32([1, -999.9]), {"_FillValue": -999.9}, np.float32([1, np.nan])),
        (np.int8([1, -2, -1]), {"_Unsigned": "true", "_FillValue": np.int8(-1)}, [1, 254, np.nan]),
        (np.uint8([1, 255]), {"_FillValue": -1}, np.uint8([1, 255])),
        (np.int16([-5, 2, 50]), {"scale_factor": 0.5, "valid_range": [0, 30]}, [np.nan, 1, np.nan]),
        (np.int16([-5, 2, 50]), {"scale_factor": 0.5, "valid_range": [0.0, 30.0]}, [np.nan, 1, 25]),
        (np.int16([-5, 2]), {"valid_min": 0}, [np.nan, 2]),
    ],
)
def test_each_attribute(stored, attributes, values):
    found = read_array(hdf5(packed({"weights": stored}, **attributes))).array
    same(found, values)
    assert found.dtype == np.asarray(values).dtype


@pytest.mark.parametrize("scale", ["a tenth", 0, np.nan, [1, 2]])
def test_a_senseless_scale_matters_only_where_it_is_used(scale):
    name = hdf5(packed({"points": STORED}, scale_factor=scale) | {"other": STORED})
    assert "The scale_factor of /points" in refusal(name, True)
    same(read(name + "::/other", True).coords, STORED)


def test_voxels_and_labels_stay_whole_numbers():
    name = hdf5(packed({"coords": VOXELS, "kind": np.int8([1, -1, 2, 3, -1, 0])}, _FillValue=-1))
    found = read(name, labels="kind")
    same(found.coords, VOXELS)
    same(found.labels, [1, -1, 2, 3, -1, 0])


def test_a_missing_cell_of_a_volume_is_empty():
    stored = np.int16([[-28, -32768], [4, -28]])
    with open_volume(hdf5(packed({"volume": stored}))) as volume:
        same([cells for _, cells in volume.slabs()], [[[0, 0], [8, 0]]])
        assert volume.dtype == np.float64


@pytest.mark.parametrize("has_index", [False, True])
def test_a_netcdf_dimension_is_no_feature(has_index):
    with h5py.File("in.nc", "w") as file:
        if has_index:
            file.create_dataset("points", data=np.arange(70)).make_scale("points")
        else:
            file.create_dataset("points", (70,), "f4")
            file["points"].make_scale("This is a netCDF dimension but not a netCDF variable.        70")
        for name, axis in zip("xyz", XYZ.T, strict=True):
            file[name] = np.nan_to_num(axis, nan=9.969209968386869e36).astype("f4")
            file[name].dims[0].attach_scale(file["points"])
    same(voxtool.read("in.nc").points, XYZ)
