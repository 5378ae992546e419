"""Labels and chosen features, and the formats that labelled datasets come in."""

from pathlib import Path

import numpy as np
import pytest

import voxtool
from tests.helpers.making import POINTS, VOXELS, hdf5, read, refusal, same, text
from voxtool.inputs import ReadOptions, companions, is_one_input
from voxtool.inputs.address import Address

LABELS = np.arange(70) % 9 * 30
COLOURS = (np.arange(210).reshape(70, 3)).astype("u1")
TABLE = dict(zip(("x", "y", "z", "intensity"), POINTS.T, strict=True)) | {"kind": LABELS, "ring": LABELS + 1}


@pytest.fixture
def scan():
    for folder in ("00/velodyne", "00/labels"):
        Path(folder).mkdir(parents=True)
    POINTS.tofile("00/velodyne/007.bin")
    return "00/velodyne/007.bin"


@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        (".label", (LABELS + (np.arange(70) * 900 << 16)).astype("<u4").tofile),
        (".bin", LABELS.astype("u1").tofile),
        (".bin", LABELS.astype("<i8").tofile),
        (".npy", lambda path: np.save(path, LABELS[:, None] * 1.0)),
        (".npz", lambda path: np.savez(path, instance=LABELS + 1, segment=LABELS)),
        (".labels", lambda path: np.savetxt(path, LABELS, "%d")),
        (
            ".csv",
            lambda path: np.savetxt(path, np.c_[-LABELS, LABELS], "%d", ",", header="id,label", comments=""),
        ),
        (".h5::/b", lambda path: hdf5({"a": LABELS + 1, "b": LABELS.astype(">i2")}, path)),
    ],
)
def test_labels_in_a_file_named_after_the_input(scan, suffix, save):
    save(path := "00/labels/007" + suffix.partition("::")[0])
    source = "../labels/{stem}" + suffix
    found = voxtool.read(scan, labels=source)
    same(found.labels, LABELS)
    same(found.points, POINTS)
    assert found.labels.dtype.kind in "iu"
    assert [found.inputs[-1].file] == companions(scan, ReadOptions(labels=source)) == [Path(path)]
    assert found.found["labels"].startswith("007")


def test_a_stem_may_hold_two_colons():
    np.save("a::b.npy", POINTS)
    LABELS.astype("<u4").tofile("a::b.label")
    same(voxtool.read("a::b.npy", labels="{stem}.label").labels, LABELS)


def test_wrong_labels_name_both_sides(scan):
    options = {"as_points": True, "labels": "../labels/{stem}.label"}
    assert "00/labels/007.label, does not exist" in refusal(scan, **options)
    assert companions(scan, ReadOptions(labels=options["labels"])) == [Path("00/labels/007.label")]
    LABELS[:69].astype("<u4").tofile("00/labels/007.label")
    assert "It has 70 points, but 00/labels/007.label has 69 labels" in refusal(scan, **options)
    np.save("half.npy", LABELS + 0.5)
    assert "half.npy, have 0.5 in row 0" in refusal(scan, True, labels="half.npy")
    np.save("pairs.npy", np.c_[LABELS, LABELS])
    assert "not one number a row" in refusal(scan, True, labels="pairs.npy")
    assert "Line 3, field 4" in refusal(text("x,y,z,k\n1,2,3,4\n1,2,3,\n1,2,3,4\n"), True, labels="k")
    assert "holds x, y, z, k" in refusal("in.csv", True, labels="class")


@pytest.mark.parametrize("shape", [(7, 10), (35, 2), (5, 7, 2), (3, 9)])
def test_labels_of_the_wrong_shape_are_not_counted(scan, shape):
    np.save("labels.npy", np.zeros(shape, "u1"))
    sizes = " x ".join(map(str, shape))
    message = refusal(scan, True, labels="labels.npy")
    assert f"It has 70 points, but its labels, labels.npy ({sizes} uint8), have another shape" in message


def test_changed_labels_change_the_checksum():
    sums = {
        voxtool.read(hdf5(TABLE | {"kind": LABELS + n}), labels="kind").source_checksum for n in (0, 0, 1)
    }
    assert len(sums) == 2


@pytest.mark.parametrize("source", ["kind", "KIND", "/t/kind", "4"])
def test_labels_are_never_features(source):
    found = voxtool.read(hdf5({"t": np.rec.fromarrays(TABLE.values(), names=list(TABLE))}), labels=source)
    same(found.labels, LABELS)
    assert found.feature_names == ["x", "y", "z", "intensity", "ring"]
    assert "both labels and features" in refusal("in.h5", True, labels=source, features="ring,kind")


def test_labels_by_number_or_under_the_features_name():
    found = voxtool.read(hdf5({"points": np.insert(POINTS, 3, LABELS, axis=1)}), labels=3)
    same(found.points, POINTS)
    same(found.labels, LABELS)
    same(voxtool.read(hdf5({"points": POINTS, "values": LABELS}), labels="values").points, POINTS)
    found = voxtool.read(hdf5({"coords": np.c_[VOXELS, LABELS[:6]]}), labels=4)
    same(found.coords, VOXELS)
    same(found.labels, LABELS[:6])


@pytest.mark.parametrize(
    ("features", "names"),
    [
        ("", []),
        ("intensity", ["intensity"]),
        ("ring, x,intensity", ["ring", "intensity"]),
        (["/kind"], ["kind"]),
    ],
)
def test_points_get_just_the_features_that_are_named(features, names):
    found = voxtool.read(hdf5(TABLE), features=features)
    assert found.feature_names == ["x", "y", "z", *names]
    same(found.points, np.column_stack([TABLE[name] for name in found.feature_names]))


def test_chosen_features_of_a_plain_array():
    hdf5({"points": np.c_[POINTS, LABELS], "colours": COLOURS})
    np.save("a,b.npy", LABELS)
    xyz = POINTS[:, :3]
    for features, expected in {"": [], "4,3": [LABELS, POINTS[:, 3]], "colours,4": [COLOURS, LABELS]}.items():
        same(voxtool.read("in.h5", features=features).points, np.column_stack([xyz, *expected]))
    same(voxtool.read("in.h5", features=Path("a,b.npy")).points, np.c_[xyz, LABELS])
    POINTS.tofile("in.bin")
    same(voxtool.read("in.bin", features="").points, xyz)
    same(voxtool.read("in.bin", features="a,b.npy").points, np.c_[xyz, LABELS.astype("f4")])


def test_several_features_of_voxels_lie_side_by_side():
    same(read(text("x,y,a,b\n1,2,3,4\n"), features="b,a").features, [[4, 3]])


def test_one_feature_of_a_laz_file(real_data):
    pytest.importorskip("laspy")
    found = voxtool.read(real_data("autzen_trim.laz"), features="intensity", labels="classification")
    assert (found.points.shape, set(found.labels.tolist())) == ((110_000, 4), {1, 2})


def test_modelnets_label_stays_with_its_frame(real_data):
    frames = voxtool.frames(real_data("tfg_modelnet40_FAKE.h5"))
    assert (len(frames), frames[7].points.shape, frames[7].frame_values["label"].shape) == (
        8,
        (2048, 3),
        (1, 1),
    )


@pytest.mark.parametrize("name", ["scene.npz", "scene"])
def test_a_scene_of_coord_color_and_segment(name):
    arrays = {
        "coord": POINTS[:, :3],
        "color": COLOURS,
        "normal": -POINTS[:, :3],
        "segment20": LABELS[:, None],
    }
    np.savez("scene.npz", **arrays)
    Path("scene").mkdir()
    for key, values in arrays.items():
        np.save(f"scene/{key}.npy", values)
    found = voxtool.read(name, labels="segment20")
    same(found.points, np.c_[POINTS[:, :3], COLOURS])
    same(found.labels, LABELS)
    same(voxtool.frames(name, labels="segment20")[0].labels, LABELS)
    assert (found.source, found.feature_names[2:4]) == (f"{name}::/coord", ["z", "color_0"])
    same(voxtool.read(f"{name}::/coord").points, POINTS[:, :3])
    same(voxtool.read(name, features="normal,color").points[:, 3:], np.c_[-POINTS[:, :3], COLOURS])
    assert (
        is_one_input(Path(name))
        == (len(companions(Address(Path(name)), ReadOptions())) == 4)
        == (name == "scene")
    )


def test_python_is_told_of_keywords():
    with pytest.raises(voxtool.DataError, match="with columns") as caught:
        voxtool.read(text("east,north,up\n1,2,3\n"))
    assert (caught.value.place, "--columns" in caught.value.command_message) == ("in.csv", True)
    same(voxtool.read("in.csv", columns=["up", "east"], shape=9).coords, [[0, 3, 1]])
    assert voxtool.read("in.csv", columns="0,1,2", as_points=True).points.tolist() == [[1, 2, 3]]
    with pytest.raises(voxtool.OptionError, match="no input option colums"):
        voxtool.read("in.csv", colums="x")
