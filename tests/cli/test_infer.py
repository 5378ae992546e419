"""`infer` and `batch infer` give what `load_model` gives, and the other commands understand models."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

import voxtool
from tests.fixtures.test_version_1_models import FOLDER
from tests.helpers.running import read, refuse, succeed, voxtool as command, write


def cloud(seed, *shape):
    return np.random.default_rng(seed).random((*(shape or (300,)), 4), "f4")


@pytest.fixture(autouse=True)
def _files(_in_an_empty_folder):
    for name in ("unet", "several"):
        shutil.copy(FOLDER / f"{name}.h5", ".")
    np.save("scan.npy", cloud(0))


def retrain(path):
    stored = voxtool.load(path)
    voxtool.save(replace(stored, weights={k: -v for k, v in stored.weights.items()}), path, force=True)


def test_one_sparse_result_is_an_input_to_the_next_command(device, backend):
    summary = succeed("infer scan.npy --model unet.h5", device)
    expected, found = voxtool.load_model("unet.h5", device=backend.name)(cloud(0)), read("scan.infer.h5")
    for name in ("coords", "features", "inverse"):
        np.testing.assert_array_equal(found[name], getattr(expected, name))
    assert summary["voxels_in"] == len(expected.coords)
    assert succeed("rulebook scan.infer.h5 --kernel 3 --subm")["voxels_in"] == len(expected.coords)

    assert "labels [" in command("infer scan.npy --model unet.h5 --classes -o classes.h5", device).out
    classes = voxtool.load("classes.h5")
    assert classes.features is None
    np.testing.assert_array_equal(
        classes.to_points(classes.labels), expected.to_points(expected.features).argmax(1)
    )

    succeed("voxelize scan.npy --voxel-size 0.125")
    succeed("infer scan.voxelize.h5 --model unet.h5 -o again.h5", device)
    np.testing.assert_array_equal(read("again.h5")["features"], expected.features)
    succeed("verify scan.infer.h5 classes.h5 again.h5 unet.h5 several.h5")


def test_several_results_of_several_frames(device, backend):
    np.save("drive.npy", points := cloud(1, 3, 1500))
    succeed("infer drive.npy --model several.h5 --compress gzip", device)
    model = voxtool.load_model("several.h5", device=backend.name)
    expected, frames = model(points).outputs, voxtool.frames("drive.infer.h5")
    np.testing.assert_array_equal(read("drive.infer.h5", "outputs/bev")["dense"], expected["bev"].dense)
    assert succeed("rulebook drive.infer.h5::/outputs/pooled --kernel 3 --subm")["grid"] == [2, 4, 4]
    succeed("verify drive.infer.h5")
    assert len(frames) == 3
    for frame, alone in zip(frames, map(model, points), strict=True):
        np.testing.assert_array_equal(frame.outputs["bev"].dense, alone.outputs["bev"].dense)
        for name in ("coords", "inverse", "point_voxels"):
            np.testing.assert_array_equal(*(getattr(each.outputs["scores"], name) for each in (frame, alone)))
    joined = voxtool.collate(frames).outputs
    np.testing.assert_array_equal(joined["bev"].dense, expected["bev"].dense)
    np.testing.assert_array_equal(joined["scores"].inverse, expected["scores"].inverse)
    np.testing.assert_array_equal(joined["pooled"].coords, expected["pooled"].coords)


def test_a_changed_model_makes_outputs_out_of_date(device):
    Path("scans").mkdir()
    for seed in range(3):
        np.save(f"scans/{seed}.npy", cloud(seed))
    np.save("scans/narrow.npy", cloud(0)[:, :3])
    line = f"batch infer scans -o out --model unet.h5 --classes {device} --json"

    def counts():
        facts = command(line).json
        return facts["written"], facts["up_to_date"], facts["failed"]

    assert [counts(), counts()] == [(3, 0, 1), (0, 3, 1)]
    assert "takes 4 features, but the input has 3" in Path("out/report.jsonl").read_text()
    before = read("out/0.infer.h5")["labels"]
    succeed("infer scan.npy --model unet.h5 --classes", device)
    retrain("unet.h5")
    succeed("batch infer scans --include 1.npy -o out --model unet.h5 --classes", device)
    with pytest.raises(voxtool.FileError, match="another model"):
        voxtool.frames("out", incomplete=True)
    assert counts() == (2, 1, 1)
    succeed("infer scan.npy --model unet.h5 --classes", device)
    np.testing.assert_array_equal(after := read("out/0.infer.h5")["labels"], read("scan.infer.h5")["labels"])
    assert (before != after).any()
    assert len(voxtool.collate(voxtool.frames("out", incomplete=True)).labels) > 600
    assert "other options" in refuse("batch infer scans -o out --model several.h5 --classes", device)


def test_info_plot_and_config_understand_a_model():
    text = command("info several.h5").out
    assert all(
        part in text for part in ("4 features", "4 x 8 x 8", "bev: [frames, 8, 4, 4] float32", "3x3x3")
    )
    assert succeed("info unet.h5")["model"]["outputs"] == {"output": "[input voxels, 5] float32"}
    layers = succeed("network scan.npy --config unet.h5")["layers"]
    assert [layer["mode"] for layer in layers] == ["submanifold", "regular", "inverse"]
    succeed("stats scan.npy --config several.h5")
    assert "no saved model" in refuse("network scan.npy --config scan.network.h5 -o other.h5")
    pytest.importorskip("matplotlib")
    succeed("infer scan.npy --model several.h5 --classes")
    for name in ("several", "scan.infer"):
        succeed(f"plot {name}.h5 -o {name}.png")


def test_what_is_refused():
    np.save("wide.npy", np.tile(cloud(0), 2))
    assert "takes 4 features, but the input has 8" in refuse("infer wide.npy --model unet.h5")
    assert "would replace the input" in refuse("infer scan.npy --model unet.h5 -o unet.h5 --force")
    assert "no such file" in refuse("infer scan.npy --model none.h5").lower()
    assert "--classes" in refuse("infer scan.npy --model unet.h5 -o scan.las", code=2)
    assert "no LAS or LAZ" in refuse("batch infer scan.npy --model unet.h5 --classes -o scan.laz", code=2)
    assert "Only a LAS" in refuse("infer scan.npy --model unet.h5 --classes -o scan.las")
    assert "saved model" in refuse("infer unet.h5 --model several.h5")
    succeed("voxelize scan.npy --voxel-size 0.5")
    assert "0.125" in refuse("infer scan.voxelize.h5 --model unet.h5")


@pytest.mark.parametrize(("point_format", "name"), [(3, "out.las"), (7, "out.LAZ")])
def test_classes_go_into_a_copy_of_a_las_file(device, point_format, name):
    laspy = pytest.importorskip("laspy")
    pytest.importorskip("lazrs")
    las, points = laspy.create(point_format=point_format), cloud(0)
    las.x, las.y, las.z = points[:, :3].T
    las.intensity, las.classification = points[:, 3] * 3, np.full(300, 9)
    las.synthetic, las.withheld = np.arange(300) % 2, np.arange(300) < 5
    las.vlrs.append(laspy.VLR("survey", 1, record_data=b"kept"))
    las.write("scan.laz")
    line = f"infer scan.laz --model unet.h5 --classes --features intensity {device}"
    assert "no class: 5 withheld." in refuse(line, "-o", name)
    assert "for a LAS or LAZ" in refuse(line, "--unclassified 1", code=2)
    succeed(line, "-o other.las --unclassified 30")
    assert np.array(laspy.read("other.las").classification[:5]).tolist() == [30] * 5
    assert point_format > 5 or "up to 31" in refuse(line, "-o", name, "--unclassified 32")
    succeed(line)
    succeed(line := f"{line} --unclassified keep", "-o", name)
    result, copy = voxtool.load("scan.infer.h5"), laspy.read(name)
    las.classification = result.to_points(result.labels, 9)
    assert len(set(np.array(las.classification))) > 2
    assert copy.points.array.tobytes() == las.points.array.tobytes()
    assert (copy.vlrs[0].record_data, copy.header.are_points_compressed) == (b"kept", point_format == 7)
    assert "--force" in refuse(line, "-o", name)
    assert "would replace the input" in refuse(line, "-o scan.laz --force")
    succeed(line, "-o", name, "--force")


@pytest.mark.parametrize("tiling", ["", " --tile 4"])
@pytest.mark.parametrize("as_voxels", [False, True])
def test_a_nan_feature_gives_no_made_up_class(device, as_voxels, tiling):
    for name, value in (("gap", np.nan), ("filled", 0.5), ("huge", np.inf)):
        if as_voxels:
            voxels = voxtool.voxelize(cloud(0), 0.125)
            voxels.features[7, 3] = value
            write(f"{name}.h5", coords=voxels.coords, features=voxels.features)
        else:
            (points := cloud(0))[7, 3], points[8] = value, np.nan
            write(f"{name}.h5", points=points)
    line = f"--model unet.h5 --classes {device}{tiling}"
    assert "NaN or empty values in column 3." in refuse("infer gap.h5", line)
    assert "NaN or infinite" in refuse("infer huge.h5 --fill-nan 0", line)
    assert command("batch infer gap.h5 -o out --json", line).json["failed"]
    succeed("infer gap.h5 --fill-nan 0.5", line)
    succeed("infer filled.h5", line)
    for name in ("coords", "labels"):
        np.testing.assert_array_equal(read("gap.infer.h5")[name], read("filled.infer.h5")[name])
    assert "other options" in refuse("infer gap.h5 --fill-nan 0", line)


def test_scores_that_are_not_finite_have_the_label_minus_1(backend):
    (points := cloud(0))[7, 3], stored = np.nan, voxtool.load("unet.h5")
    last = {"kind": "across_channels", "function": "argmax", "dtype": "int64", "shape": [], "epsilon": 0.0}
    operations = np.append(stored.operations, json.dumps(last | {"source": int(stored.output_values[0])}))
    voxtool.save(replace(stored, operations=operations, output_values=(len(operations),)), "argmax.h5")
    model, with_argmax = (voxtool.load_model(name, device=backend.name) for name in ("unet.h5", "argmax.h5"))
    scores = model(points).features
    expected = np.where(np.isnan(scores).any(axis=1), -1, scores.argmax(1))
    assert 0 < np.count_nonzero(expected < 0) < len(expected)
    np.testing.assert_array_equal(model(points, classes=True).labels, expected)
    np.testing.assert_array_equal(with_argmax(points).labels, expected)


@pytest.mark.parametrize("name", ["whole.npy", "whole.las"])
@pytest.mark.parametrize("count", [0, 50])
def test_floats_are_points_even_if_whole_or_none(name, count):
    points = np.floor(cloud(0, count) * 4)
    if name.endswith(".las"):
        las = pytest.importorskip("laspy").create(point_format=0)
        las.x, las.y, las.z, las.intensity = points.T
        las.write(name)
    else:
        np.save(name, points)
    succeed(f"infer {name} --model unet.h5 --device cpu" + " --features intensity" * name.endswith(".las"))
    found, expected = read("whole.infer.h5"), voxtool.load_model("unet.h5", device="cpu")(points)
    for each in ("coords", "features", "inverse"):
        np.testing.assert_array_equal(found[each], getattr(expected, each))


def test_whole_numbers_in_text_are_voxels():
    Path("voxels.csv").write_text("z,y,x,a,b,c,d\n1,2,3,.1,.2,.3,.4\n")
    succeed("infer voxels.csv --model unet.h5 --features a,b,c,d")
    assert read("voxels.infer.h5")["coords"].tolist() == [[0, 1, 2, 3]]


def test_an_empty_frame_of_floats_among_voxels_is_voxels():
    with h5py.File("drive.h5", "w") as file:
        file["0/coords"], file["0/features"] = [[1, 2, 3]], cloud(0, 1)
        file["1/coords"], file["1/features"] = np.zeros((0, 3)), cloud(0, 0)
    summary = succeed("infer drive.h5::/*/coords --model unet.h5 -o out.h5")
    assert (summary["frames"], summary["voxels_in"]) == (2, 1)


def test_a_single_score_is_not_taken_for_class_0():
    stored = voxtool.load("unet.h5")
    first = {"kind": "selection", "dtype": "float32", "shape": [1], "source": 0, "channels": [0]}
    stored = replace(stored, operations=np.append(stored.operations, json.dumps(first)))
    values = len(stored.operations), *stored.output_values
    voxtool.save(replace(stored, output_values=values[:1]), "one.h5")
    assert "no classes" in refuse("infer scan.npy --model one.h5 --classes", code=2)

    voxtool.save(replace(stored, output_values=values, output_names=("one", "five")), "both.h5")
    outputs = voxtool.load_model("both.h5", device="cpu")(cloud(0), classes=True).outputs
    assert (outputs["one"].labels, outputs["five"].features) == (None, None)
