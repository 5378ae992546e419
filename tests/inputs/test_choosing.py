"""Which dataset holds the coordinates, and which the features."""

import h5py
import numpy as np
import pytest

from tests.helpers.making import POINTS, VOXELS, hdf5, read, refusal, same, text
from voxtool.inputs import ReadOptions, describe, read_array, read_rows
from voxtool.inputs.address import Address

FEATURES = np.arange(12.0).reshape(6, 2)


@pytest.mark.parametrize(
    ("contents", "chosen"),
    [
        ({"COORDS": VOXELS, "other": VOXELS + 1}, "/COORDS"),
        ({"a/Indices": VOXELS, "a/b/coords": VOXELS + 1}, "/a/Indices"),
        ({"cells": VOXELS, "_i_table/x/indices": VOXELS + 1, "unused": VOXELS[:0]}, "/cells"),
        ({"data/voxels": VOXELS}, "/data/voxels"),
        ({"data": "a title", "cells": VOXELS}, "/cells"),
        ({"cells": VOXELS, "labels": np.arange(6), "features": FEATURES}, "/cells"),
        ({"cells": VOXELS, "image": np.zeros((99, 99))}, "/cells"),
        ({"cells": VOXELS, "out/coords": VOXELS + 1, "out@format": "voxtool"}, "/cells"),
        ({"cells": VOXELS, "out/coords": VOXELS + 1, "out@format": np.bytes_("voxtool")}, "/cells"),
        ({"g/cells": VOXELS, "g/loop": h5py.SoftLink("/g"), "gone": h5py.SoftLink("/no")}, "/g/cells"),
    ],
)
def test_the_dataset_is_found(contents, chosen):
    found = read(hdf5(contents))
    assert found.source == f"in.h5::{chosen}"
    same(found.coords, VOXELS)


@pytest.mark.parametrize(
    "contents",
    [
        {"coords": VOXELS, "points": POINTS},
        {"a/coords": VOXELS, "b/coords": VOXELS},
        {"first": VOXELS, "second": VOXELS},
        {"voxels": np.zeros((6, 5, 4), "f4"), "voxel_coords": VOXELS},
    ],
)
def test_an_ambiguous_file_lists_its_candidates(contents):
    message = refusal(hdf5(contents))
    assert all(f"/{name} (" in message for name in contents)
    assert "FILE::/" in message


def test_an_address_names_a_dataset_or_a_group():
    hdf5({"a/coords": VOXELS + 1, "b/coords": VOXELS})
    for address in ("in.h5::/b/coords", "in.h5::/b", "in.h5::B/Coords"):
        same(read(address).coords, VOXELS)
    assert "/a/coords (6 x 4 int32)" in refusal("in.h5::/c")


def test_a_broken_link_is_not_passed_over_for_another_dataset():
    assert "target is missing" in refusal(
        hdf5({"coords": h5py.ExternalLink("gone.h5", "/c"), "other": VOXELS})
    )


def test_the_values_of_a_scipy_matrix_are_not_coordinates():
    np.savez("m.npz", row=[0, 1], col=[2, 3], data=[7, 8], shape=[4, 5])
    assert "--columns" in refusal("m.npz")
    found = read("m.npz", columns=("row", "col"), features="/data")
    assert (found.coords.tolist(), found.features.tolist()) == ([[0, 0, 2], [0, 1, 3]], [7, 8])
    assert found.spatial_shape == (4, 5)


def test_a_dense_volume_is_sent_to_nonzero():
    assert "voxtool nonzero" in refusal(hdf5({"voxels": np.ones((32, 32, 32), "u1")}))
    assert "voxtool nonzero" in refusal(hdf5({"mask": np.ones((8, 8, 8), bool)}))


@pytest.mark.parametrize("name", ["features", "Values"])
def test_features_beside_the_coordinates(name):
    same(read(hdf5({"g/coords": VOXELS, f"g/{name}": FEATURES, "features": -FEATURES})).features, FEATURES)


def test_features_by_option(tmp_path):
    hdf5({"coords": VOXELS, "features": -FEATURES, "g/f": FEATURES})
    hdf5({"f": FEATURES, "other": VOXELS}, "f.h5")
    np.save("f.npy", FEATURES)
    for where in ("/g/f", "f.h5::/f", "f.npy", str(tmp_path / "f.npy")):
        same(read("in.h5", features=where).features, FEATURES)
    assert Address.parse("f.h5::/f") in read("in.h5", features="f.h5::/f").inputs
    assert read("in.h5", features="").features is None
    assert "/g/f" in refusal("in.h5", features="/missing")


def test_features_of_another_length_are_refused():
    message = refusal(hdf5({"coords": VOXELS, "features": FEATURES[:5]}))
    assert "5 x 2" in message
    assert "6 rows" in message


def test_a_results_features_belong_to_its_coords():
    hdf5({"coords": VOXELS, "out_indices": VOXELS, "features": FEATURES, "@format": "voxtool"})
    same(read("in.h5").features, FEATURES)
    assert read("in.h5::/out_indices").features is None


def test_bfloat16_features():
    values = FEATURES.astype(pytest.importorskip("ml_dtypes").bfloat16)
    found = read(
        hdf5({"coords": VOXELS, "features": values.view("u2").astype(">u2"), "features@dtype": "bfloat16"})
    )
    assert found.features.dtype == values.dtype
    same(found.features, values)


def test_the_checksum_follows_what_was_read():
    def checksum(**changes):
        return read(hdf5({"coords": VOXELS, "features": FEATURES} | changes)).source_checksum

    usual = checksum()
    assert usual == checksum(coords=VOXELS.astype(">i4"), unrelated="text")
    changed = [{"coords": VOXELS[::-1]}, {"features": -FEATURES}, {"@spatial_shape": [20, 20, 20]}]
    assert len({usual, *(checksum(**change) for change in changed)}) == 4


def test_one_named_array():
    weights = np.arange(24.0).reshape(2, 3, 4)
    same(read_array(hdf5({"conv/weight": weights, "conv/bias": np.ones(4)})).array, weights)
    same(read_array(hdf5({"w": weights.T, "w@MATLAB_class": "double", "epoch": 3})).array, weights)
    assert "/b (" in refusal(hdf5({"a": weights, "b": weights}), reader=read_array)


def test_describing_a_file():
    found = describe(hdf5({"scan/points": POINTS, "title": "text"}))
    assert [(item.path, item.shape, item.dtype) for item in found.datasets] == [
        ("/title", (), "text"),
        ("/scan/points", (70, 4), "float32"),
    ]
    assert found.reading == "/scan/points: 70 points, 1 frame; needs --voxel-size"
    found = describe(hdf5({"a": VOXELS, "b": VOXELS}))
    assert (found.reading, found.volume) == (None, None)
    assert found.problem.startswith("More than one")


def test_arrays_beside_x_y_and_z():
    axes = dict(zip("xyz", POINTS.T, strict=False))
    same(read(hdf5(axes | {"normals": POINTS[:, :3] + 1}), as_points=True).coords, POINTS[:, :3])
    assert "FILE::/cells, or name the columns with --columns" in refusal(hdf5(axes | {"cells": VOXELS}))
    same(read("in.h5", as_points=True, columns=("x", "y", "z")).coords, POINTS[:, :3])


def test_features_by_column_number():
    entries = text("1 2 0.5\n3 4 1.5\n")
    found = read_rows(entries, ReadOptions(columns=("0", "1"), features="2"))
    same(found.coords, [[1, 2], [3, 4]])
    same(found.features, [0.5, 1.5])
    assert "no column 3 in the file, only 0, 1, 2" in refusal(entries, columns=("0", "1"), features="3")


def test_a_layer_has_its_networks_frame_names():
    network = {"batch_ids": [7, 9], "@format": "voxtool", "@kind": "network"}
    hdf5({"layers/down/out_indices": VOXELS, "layers/down@format": "voxtool"} | network)
    same(read("in.h5::/layers/down/out_indices").batch_ids, [7, 9])
