"""Points or voxels, orientation, frames and named columns."""

import pickle

import h5py
import numpy as np
import pytest

from tests.helpers.making import POINTS, VOXELS, hdf5, one_frame, ragged, read, refusal, same
from voxtool.inputs import PresetGrid, ReadOptions, read_coordinates, read_rows

X, Y, Z, INTENSITY = POINTS.T


@pytest.mark.parametrize("dtype", ["u1", ">i2", ">i4", "u4", "u8", "f2", ">f4", "f8", "i8", ">i8"])
def test_whole_numbers_of_any_type_are_voxels(dtype):
    found = read(hdf5({"coords": VOXELS.astype(dtype)}))
    same(found.coords, VOXELS)
    assert found.coords.dtype == (np.int64 if "i8" in dtype else np.int32)


@pytest.mark.parametrize("dtype", ["i8", "u8", "f8"])
def test_large_coordinates_are_never_clamped(dtype):
    assert read(hdf5({"coords": np.array([[2**32 + 1, 0, 0]], dtype)})).coords[0, 1] == 2**32 + 1


@pytest.mark.parametrize("value", [np.uint64(2**63), 1e30, -1e30])
def test_coordinates_past_int64_are_refused(value):
    assert "limit" in refusal(hdf5({"coords": np.full((1, 3), value)}))


@pytest.mark.parametrize("value", [0.5, np.nan, np.inf])
def test_other_floats_are_points_and_need_a_voxel_size(value):
    coords = np.zeros((100_000, 3))
    coords[-1, 2] = value
    message = refusal(hdf5({"coords": coords}))
    assert "--voxel-size" in message
    assert "row 99,999" in message
    assert read("in.h5", preset=PresetGrid(voxel_size=(1, 1, 1))).is_points


def test_a_voxel_size_makes_any_numbers_points_unless_they_have_a_grid():
    found = read(hdf5({"coords": VOXELS}), as_points=True)
    assert (found.is_points, found.coords.dtype, found.precision) == (True, np.float64, "float64")
    assert "already voxels" in refusal(hdf5({"coords": VOXELS, "coords@shape": [9, 9, 9]}), as_points=True)
    assert "whole numbers" in refusal(hdf5({"coords": POINTS, "coords@spatial_shape": [99, 99, 99]}))


@pytest.mark.parametrize(
    "attribute", [{"points@shape": POINTS.shape}, {"points@shape": "cone"}, {"@shape": [9] * 3}]
)
def test_other_attributes_called_shape_do_not_make_points_voxels(attribute):
    same(read(hdf5({"points": POINTS} | attribute), as_points=True).coords, POINTS)


@pytest.mark.parametrize(("dtype", "precision"), [("f2", "float32"), (">f4", "float32"), ("f8", "float64")])
def test_points_keep_their_type(dtype, precision):
    found = read(hdf5({"points": POINTS.astype(dtype)}), as_points=True)
    assert (found.coords.dtype, found.precision) == (np.dtype(dtype[-2:]), precision)


def test_width_decides_the_orientation():
    points = np.random.default_rng(0).random((3, 100_000))
    same(read(hdf5({"points": points}), as_points=True).coords, points.T)
    same(read(hdf5({"indices": VOXELS.T})).coords, VOXELS)
    same(read(hdf5({"indices": VOXELS.T.astype(float)})).coords, VOXELS)
    same(read_rows("in.h5").coords, VOXELS.T)
    assert "x, y and z" in refusal(hdf5({"points": POINTS[:50, :2]}), as_points=True)


@pytest.mark.parametrize(
    ("extra", "options", "turned"),
    [
        ({}, {}, False),
        ({}, {"by_column": True}, True),
        ({"values": np.ones(3)}, {}, True),
        ({"values": np.ones(4)}, {}, False),
        ({"indices@layout": np.bytes_("paddle")}, {}, True),
        ({"@layout": "paddle"}, {}, True),
        ({"@layout": "paddle", "@format": "voxtool"}, {}, False),
        ({"indices@MATLAB_class": np.bytes_("double")}, {}, True),
    ],
)
def test_where_both_orientations_fit(extra, options, turned):
    stored = VOXELS[:3].T
    same(read(hdf5({"indices": stored} | extra), **options).coords, stored.T if turned else one_frame(stored))


def test_a_few_points_stored_by_column_are_not_guessed_at():
    name = hdf5({"points": POINTS[:50, :3].T})
    assert "Give --by-column or --width 50" in refusal(name, True)
    same(read(name, True, by_column=True).coords, POINTS[:50, :3])
    same(read(name, True, width=50).coords, POINTS[:50, :3].T)
    wide = np.tile(POINTS, 5)
    same(read(hdf5({"0": wide[:3], "1": wide[3:]}) + "::/*", True).coords, wide)


def test_features_may_be_turned_with_the_coordinates():
    features = np.arange(24.0).reshape(6, 4)
    for stored in (features, features.T):
        same(read(hdf5({"indices": VOXELS.T, "values": stored})).features, features)


def test_matlab_files():
    square = np.arange(36.0).reshape(6, 6)
    marks = {f"{name}@MATLAB_class": np.bytes_("double") for name in ("coords", "features")}
    found = read(
        hdf5({"coords": VOXELS.T * 1.0, "features": square.T, "#refs#/data": VOXELS} | marks, "in.mat")
    )
    same(found.coords, VOXELS)
    same(found.features, square)
    same(read(hdf5({"x": X[None], "y": Y[None], "z": Z[:, None]}), as_points=True).coords, POINTS[:, :3])


@pytest.mark.parametrize("shape", [[0, 0], [0, 3], [3, 0]])
def test_a_matlab_empty_array_is_not_read_as_its_shape(shape):
    hdf5(
        {"coords": np.array(shape, "u8"), "coords@MATLAB_empty": np.uint8(1), "coords@MATLAB_class": "double"}
    )
    assert read("in.h5").coords.shape == (0, 4)
    assert read("in.h5", as_points=True).coords.shape == (0, 3)


@pytest.mark.parametrize("turned", [False, True])
def test_rank_3_points_are_frames(turned):
    frames = np.stack([POINTS, -POINTS])
    found = read(
        hdf5({"data": frames.swapaxes(1, 2) if turned else frames, "label": [[1], [2]]}), as_points=True
    )
    same(found.coords, frames.reshape(-1, 4))
    same(found.batch, np.repeat([0, 1], 70))
    assert found.batch_size == 2


def test_variable_length_rows_are_frames():
    cuts = [30, 30, 69]
    records = (
        np.rec.fromarrays(POINTS.T, names="x,y,z,i").view(np.ndarray).astype([(n, "f4") for n in "xyzi"])
    )
    forms = [
        {"points": ragged([part.ravel() for part in np.split(POINTS, cuts)])},
        {"events": ragged(np.split(records, cuts))},
        {
            f"hits/{name}": ragged(np.split(values, cuts))
            for name, values in zip("xyzt", POINTS.T, strict=True)
        },
    ]
    for contents in forms:
        found = read(hdf5(contents), as_points=True)
        same(found.coords, POINTS)
        same(found.batch, np.repeat([0, 2, 3], [30, 39, 1]))
        assert found.batch_size == 4


def test_flat_frames_need_a_width_where_several_fit():
    hdf5({"points": ragged([POINTS[:3].ravel(), POINTS[3:9].ravel()])})
    assert "--width" in refusal("in.h5", as_points=True)
    assert "--width" in refusal("in.h5", as_points=True, width=5)
    same(read("in.h5", as_points=True, width=4).coords, POINTS[:9])


def test_columns_whose_frames_disagree_are_refused():
    contents = {name: ragged(np.split(X, [cut])) for name, cut in zip("xyz", (5, 5, 6), strict=True)}
    assert "/z" in refusal(hdf5(contents), as_points=True)


def test_a_table_with_an_event_column():
    table = np.zeros(
        70, [("event", ">i8"), ("Z", "f4"), ("name", "S4"), ("X", ">f4"), ("Y", "f4"), ("t", "f8")]
    )
    table["X"], table["Y"], table["Z"], table["t"] = X, Y, Z, 1e9 + 0.25
    table["event"], table["name"] = np.tile([2**60 + 1, 2**60], 35), b"hit"
    found = read(hdf5({"MC/hits": table}), as_points=True, batch_column="EVENT")
    same(found.coords, np.column_stack([X, Y, Z, table["t"]]))
    assert (found.precision, found.attrs["feature_names"]) == ("float32", ["X", "Y", "Z", "t"])
    same(found.batch, np.tile([1, 0], 35))
    same(found.batch_ids, [2**60, 2**60 + 1])
    same(read("in.h5", as_points=True, batch_column="name").batch_ids, [b"hit"])
    assert read_coordinates("in.h5", as_points=True, with_features=False).coords.dtype == np.float32
    assert "event, Z, name" in refusal("in.h5::/MC/hits", columns=("X", "Y", "depth"))


def test_voxel_columns_keep_file_order_or_the_order_asked_for():
    table = np.zeros(6, [(name, "i4") for name in ("z", "y", "x", "batch", "charge")])
    table["batch"], table["z"], table["y"], table["x"] = VOXELS.T
    found = read(hdf5({"t": table}))
    same(found.coords, VOXELS)
    assert found.features is None
    same(read("in.h5", columns=("x", "y")).coords, VOXELS[:, [0, 3, 2]])
    same(read("in.h5", columns=("batch", "z", "y", "x")).coords, VOXELS)
    same(read("in.h5", features="charge").features, table["charge"])
    same(read_rows("in.h5").coords, VOXELS)
    same(read_rows("in.h5", ReadOptions(columns=("x", "y"))).coords, VOXELS[:, [3, 2]])


def test_one_dataset_per_column():
    contents = {"X": X, "y": Y, "Z": Z, "Intensity": INTENSITY, "calibration": np.ones(9)}
    found = read(hdf5({f"scan/{name}": values for name, values in contents.items()}), as_points=True)
    same(found.coords, POINTS)
    assert "/z" in refusal(hdf5({"x": X, "y": Y, "z": Z[1:]}), as_points=True)
    same(read(hdf5({"X": [1], "y": [2], "Z": [3]})).coords, [[0, 1, 2, 3]])


def test_a_named_axis_is_never_taken_for_the_batch():
    assert "--columns" in refusal(hdf5({"x": [1], "y": [2], "z": [3]}), per_axis={"kernel": (3, 3)})


@pytest.mark.parametrize("batch", [[-1, 0], [0.5, 1], [0, 2**40]])
def test_a_batch_column_holds_frame_numbers(batch):
    assert "--batch-column" in refusal(hdf5({"x": [1, 2], "y": [1, 2], "batch": batch}))
    same(read("in.h5", batch_column="batch").coords[:, 0], [0, 1])


def test_a_batch_beside_an_array():
    same(read(hdf5({"coords": VOXELS[:, 1:], "batch": VOXELS[:, 0]})).coords, VOXELS)
    same(read(hdf5({"coords": VOXELS, "batch": VOXELS[:, 0]})).coords, VOXELS)
    same(read(hdf5({"coords": VOXELS[:, 1:], "run": VOXELS[:, 0] + 7}), batch_column="run").coords, VOXELS)


def test_columns_by_number():
    hdf5({"coords": np.roll(VOXELS, -1, axis=1)})
    same(read("in.h5", columns=("3", "0", "1", "2")).coords, VOXELS)
    same(read("in.h5", batch_column="3").coords, VOXELS)
    tall = np.tile(VOXELS, (20, 1))
    same(read(hdf5({"indices": tall.T}), columns=("0", "1", "2", "3")).coords, tall)
    same(
        read(hdf5({"points": POINTS}), as_points=True, columns=("1", "2", "3")).coords, np.roll(POINTS, -1, 1)
    )


def test_packed_colours_and_fields_of_several_values():
    table = np.zeros(1, [("xyz", "f4", 3), ("rgb", "f4"), ("normal", "f4", 2)])
    table["xyz"], table["normal"] = [0.5, 1.5, 2.5], [7, 8]
    table["rgb"] = np.array([0xFFC08040], "u4").view("f4")  # as a float, a NaN
    found = read(hdf5({"cloud": table}), as_points=True)
    same(found.coords, [[0.5, 1.5, 2.5, 192, 128, 64, 7, 8]])
    assert found.attrs["feature_names"][3:] == ["red", "green", "blue", "normal_0", "normal_1"]


def test_features_join_the_points_columns():
    same(read(hdf5({"points": POINTS[:, :3], "features": INTENSITY}), as_points=True).coords, POINTS)
    same(read(hdf5({"x": X, "y": Y, "z": Z, "values": INTENSITY}), as_points=True).coords, POINTS)


def test_a_pandas_frame_is_read_by_its_column_names():
    frame = {
        "axis0": np.array([b"id", b"z", b"y", b"x"]),
        "axis1": np.arange(70),
        "block0_items": np.array([b"z", b"y", b"x"]),
        "block0_values": POINTS[:, 2::-1],
        "block1_items": np.array([b"id"]),
        "block1_values": INTENSITY[:, None],
    }
    hdf5({f"df/{name}": values for name, values in frame.items()} | {"df@pandas_type": np.bytes_("frame")})
    same(read("in.h5", as_points=True).coords, POINTS)


def test_a_record_of_whole_columns_is_not_one_point():
    assert "/t/x" in refusal(hdf5({"t": np.ones(1, [(name, "f4", 5) for name in "xyz"])}), as_points=True)


def test_frames_named_by_text_of_any_length():
    table = np.array(
        [(1, 2, "b\xe9"), (3, 4, "a")], [("x", "i4"), ("y", "i4"), ("scan", h5py.string_dtype())]
    )
    for contents in ({"t": table}, {name: table[name] for name in table.dtype.names}):
        same(read(hdf5(contents), batch_column="scan").batch_ids, [b"a", "b\xe9".encode()])


def test_a_dataset_whose_elements_are_rows():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("coords", (6,), np.dtype((">i4", (4,))))[...] = VOXELS
    same(read("in.h5").coords, VOXELS)


@pytest.mark.parametrize("attribute", ["@spatial_shape", "scan@spatial_shape", "scan@shape"])
def test_voxels_on_their_groups_grid_are_not_voxelized_again(attribute):
    arrays = {"coords": VOXELS, "floats": VOXELS * 1.0, "metres": POINTS / 99, "millimetres": VOXELS * 100}
    hdf5({f"scan/{name}": values for name, values in arrays.items()} | {attribute: [8, 9, 10]})
    for name in ("coords", "floats"):
        assert "already voxels" in refusal(f"in.h5::/scan/{name}", as_points=True)
    for name in ("metres", "millimetres"):
        same(read(f"in.h5::/scan/{name}", as_points=True).coords, arrays[name])


def test_a_pandas_frame_in_table_format():
    fields = [("index", "i8"), ("values_block_0", "f4", 2), ("values_block_1", "f4", 1), ("y", "f4")]
    records = np.zeros(70, fields)
    records["values_block_0"], records["values_block_1"], records["y"] = POINTS[:, 2::-2], POINTS[:, 3:], Y
    pickled = {
        "df/table@values_block_0_kind": ["z", "x"],
        "df/table@values_block_1_kind": ["energy"],
        "df/table@y_kind": ["y"],
        "df@non_index_axes": [(1, ["energy", "z", "y", "x"])],
    }
    attributes = {name: np.bytes_(pickle.dumps(value, 0)) for name, value in pickled.items()}
    hdf5({"df/table": records, "df@pandas_type": np.bytes_("frame_table")} | attributes)
    found = read("in.h5", as_points=True)
    same(found.coords, POINTS)
    assert found.attrs["feature_names"] == ["x", "y", "z", "energy"]
    attributes["df@levels"] = np.bytes_(pickle.dumps(["energy", "y"], 0))  # an index of two levels
    hdf5({"df/table": records, "df@pandas_type": np.bytes_("frame_table")} | attributes)
    same(read("in.h5", as_points=True).coords, POINTS[:, :3])


@pytest.mark.parametrize("levels", [1, 2])
def test_a_pandas_index_is_a_column_but_no_feature(levels):
    scans = np.arange(70) // 40
    frame = {"df/axis0": [b"x", b"y", b"z"], "df/block0_items": [b"x", b"y", b"z"], "df@pandas_type": "frame"}
    frame["df/block0_values"] = POINTS[:, :3]
    if levels == 1:
        frame |= {"df/axis1": scans + 5, "df/axis1@name": "scan"}
    else:
        frame |= {"df/axis1_level0": [5, 6], "df/axis1_label0": scans, "df/axis1_level0@name": "scan"}
    same(read(hdf5(frame), as_points=True).coords, POINTS[:, :3])
    found = read("in.h5", as_points=True, batch_column="scan")
    assert (found.batch.tolist(), found.batch_ids.tolist()) == (scans.tolist(), [5, 6])


def test_an_empty_pandas_frame_is_not_read_as_its_placeholder():
    frame = {"df/axis0": [b"x", b"y", b"z"], "df@pandas_type": "frame"}
    for index, name in enumerate("xyz"):
        block = f"df/block{index}"
        frame |= {
            f"{block}_items": [name],
            f"{block}_values": [[0.5]],
            f"{block}_values@shape": "(I1\nI0\ntp0\n.",
        }
    assert read(hdf5(frame), as_points=True).coords.shape == (0, 3)
