"""The number of axes, and the grid."""

import numpy as np
import pytest

from tests.helpers.making import VOXELS, hdf5, one_frame, read, refusal, same
from voxtool.cli import main
from voxtool.core.errors import OptionError
from voxtool.inputs import PresetGrid, ReadOptions, read_rows

KERNEL_2D, KERNEL_3D = {"kernel": (3, 3)}, {"kernel": (3, 3, 3)}


@pytest.mark.parametrize(
    ("columns", "options", "dims"),
    [
        (1, {}, 1),
        (2, {}, 2),
        (3, {}, 3),
        (4, {"per_axis": {"kernel": (3,)}}, 3),
        (3, {"per_axis": KERNEL_2D}, 2),
        (3, {"shape": (9, 9)}, 2),
        (2, {"dims": 1}, 1),
        (4, {"dims": 4}, 4),
    ],
)
def test_dimensions_from_options(columns, options, dims):
    stored = VOXELS[:, :columns]
    found = read(hdf5({"coords": stored}), **options)
    same(found.coords, stored if columns > dims else one_frame(stored))
    assert found.batch_size == (2 if columns > dims else 1)


def test_other_column_counts_are_refused():
    assert "--dims" in refusal(hdf5({"coords": one_frame(VOXELS)}))
    assert "--kernel" in refusal(hdf5({"coords": VOXELS}), per_axis=KERNEL_2D)
    with pytest.raises(OptionError, match="dims is for 2 axes, but kernel is for 3"):
        read("in.h5", dims=2, per_axis=KERNEL_3D)


@pytest.mark.parametrize("name", ["spatial_shape", "shape"])
def test_an_attribute_fixes_the_dimensions(name):
    hdf5({"coords": VOXELS[:, :3], f"coords@{name}": [10, 12]})
    assert read("in.h5", per_axis={"kernel": (3,)}).spatial_shape == (10, 12)
    for options in ({"per_axis": KERNEL_3D}, {"dims": 3}, {"shape": (9, 9, 9)}):
        assert "--dims and --shape" in refusal("in.h5", **options)
    assert read("in.h5", dims=3, shape=(9,)).spatial_shape == (9, 9, 9)


@pytest.mark.parametrize("holder", ["g/coords", "g", ""])
@pytest.mark.parametrize(
    "value",
    [[10, 11, 12], np.array([[10.0], [11], [12]]), "(10, 11, 12)", np.bytes_("10x11x12"), ["10", "11", "12"]],
)
def test_a_grid_attribute_in_any_form_and_place(holder, value):
    found = read(hdf5({"g/coords": VOXELS, f"{holder}@spatial_shape": value}))
    assert (found.spatial_shape, found.grid_source) == ((10, 11, 12), "attribute")


def test_the_grids_order_of_precedence():
    preset = PresetGrid(shape=(30, 30, 30))
    hdf5({"coords": VOXELS, "coords@shape": [5, 20, 20, 20], "@spatial_shape": [15, 15, 15]})
    assert read("in.h5", shape=(40,), preset=preset).spatial_shape == (40, 40, 40)
    assert read("in.h5", preset=preset).spatial_shape == (30, 30, 30)
    assert (read("in.h5").spatial_shape, read("in.h5").batch_size) == ((20, 20, 20), 5)
    found = read(hdf5({"coords": VOXELS}))
    assert found.description == "/coords: 6 voxels, 2 frames (batch column first), grid 8 x 9 x 10 (inferred)"


@pytest.mark.parametrize(
    "attribute", [{"@shape": [9, 9]}, {"@spatial_shape": "large"}, {"@spatial_shape": [1.5] * 3}]
)
def test_an_attribute_that_does_not_suit(attribute):
    assert "--shape" in refusal(hdf5({"coords": VOXELS} | attribute))
    assert read("in.h5", dims=3, shape=(10,)).spatial_shape == (10, 10, 10)


def test_no_rows_and_no_grid():
    assert read(hdf5({"coords": VOXELS[:0]})).spatial_shape == (0, 0, 0)


@pytest.mark.parametrize("other", [{"voxel_size": (0.1, 0.1, 0.1)}, {"origin": (0, 0, 0)}, {"axes": "xyz"}])
def test_voxels_made_for_another_grid_than_the_presets(other):
    made = {"voxel_size": (0.05, 0.05, 0.1), "origin": (0, -40, -3), "axes": "zyx"}
    hdf5({"coords": VOXELS, "@format": "voxtool"} | {f"@{name}": value for name, value in made.items()})
    found = read("in.h5", preset=PresetGrid(shape=(41, 50, 50), **made))
    assert (found.is_points, found.spatial_shape) == (False, (41, 50, 50))
    assert made.items() <= found.attrs.items()
    assert "not the network's" in refusal("in.h5", preset=PresetGrid(shape=(41, 50, 50), **made | other))


def test_rows_for_coalescing_have_one_extent_per_column():
    wide = np.arange(90).reshape(10, 9)
    found = read_rows(hdf5({"coords": wide}))
    same(found.coords, wide)
    assert (found.shape, found.spatial_shape) == (tuple(range(82, 91)), None)
    found = read_rows(hdf5({"coords": VOXELS, "coords@spatial_shape": [20, 21, 22], "coords@batch_size": 4}))
    assert (found.shape, found.spatial_shape, found.batch_size) == ((4, 20, 21, 22), (20, 21, 22), 4)
    assert read_rows("in.h5", ReadOptions(shape=(2, 10, 10, 10))).spatial_shape == (10, 10, 10)
    assert read_rows(hdf5({"coords": VOXELS, "@shape": [9, 9, 9, 10]})).shape == (9, 9, 9, 10)
    assert "voxelize" in refusal(hdf5({"coords": VOXELS / 2}), reader=read_rows)


def test_a_grid_attribute_however_it_is_spelled():
    for attributes in (
        {"coords@Spatial_Shape": [20, 30, 40]},
        {"@SHAPE": "torch.Size([2, 20, 30, 40])"},
        {"@Shape": [50, 50, 50], "@shape": [20, 30, 40]},
    ):
        assert read(hdf5({"coords": VOXELS} | attributes)).spatial_shape == (20, 30, 40)
    np.savez("in.npz", coords=VOXELS, Shape=[20, 30, 40])
    assert read("in.npz").spatial_shape == (20, 30, 40)


def test_the_grid_follows_columns_that_are_picked_by_number():
    hdf5({"coords": VOXELS, "coords@shape": [2, 20, 30, 40]})
    assert read("in.h5", columns=("0", "3", "2", "1")).spatial_shape == (40, 30, 20)
    assert read("in.h5", batch_column="3").spatial_shape == (2, 20, 30)
    assert read_rows("in.h5", ReadOptions(columns=("2", "1"))).shape == (30, 20)
    hdf5({"coords": VOXELS, "coords@spatial_shape": [20, 30, 40], "@format": "voxtool", "@axes": "zyx"})
    turned = read("in.h5", columns=("0", "3", "2", "1"))
    assert (turned.spatial_shape, turned.attrs.get("axes")) == ((40, 30, 20), None)
    assert read("in.h5", columns=("1", "2", "3")).attrs["axes"] == "zyx"
    assert read("in.h5", columns=("0", "2", "3")).spatial_shape == (30, 40)


def test_a_sparse_tensors_shape_ends_with_its_channels():
    tensor = {"indices": VOXELS.T, "values": np.ones((6, 16)), "@shape": [3, 20, 30, 40, 16]}
    found = read(hdf5(tensor))
    assert (found.batch_size, found.spatial_shape) == (3, (20, 30, 40))
    assert read_rows("in.h5").shape == (3, 20, 30, 40)
    assert "does not suit" in refusal(hdf5(tensor | {"values": np.ones((6, 8))}))


def test_coalescing_does_not_turn_a_fourth_axis_into_the_batch():
    hdf5({"coords": VOXELS, "coords@spatial_shape": [9, 20, 30, 40]})
    assert main(["coalesce", "in.h5", "-o", "once.h5"]) == 0
    assert main(["coalesce", "once.h5", "-o", "twice.h5"]) == 0
    assert main(["verify", "twice.h5"]) == 0
    assert read("twice.h5", columns=("3", "2", "1")).spatial_shape == (40, 30, 20)
    found = read("twice.h5")
    assert found.spatial_shape == (9, 20, 30, 40)
    same(found.coords, one_frame(np.unique(VOXELS, axis=0)))
