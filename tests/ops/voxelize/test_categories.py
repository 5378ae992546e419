"""Classes, instance numbers and flags get their majority, unless a reduction is asked for."""

from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import voxtool
from tests.helpers.chains import toml
from tests.helpers.running import refuse, succeed
from voxtool.core.categories import is_categorical

ROWS = [[2, 10, 7, 0.25], [6, 20, 9, 0.5], [6, 60, 7, 0.75]]
NAMES = "Classification,intensity,instance_id,class_1"
MIXED = ["majority", "mean", "majority", "mean"]


@pytest.fixture(autouse=True)
def _files(tmp_path):
    with chdir(tmp_path):
        for name, cell in (("points.csv", 0.5), ("voxels.csv", 1)):
            rows = [[cell] * 3 + row for row in ROWS]
            np.savetxt(name, rows, "%g", ",", header=f"x,y,z,{NAMES}", comments="")
        Path("net.toml").write_text(toml([{"name": "a", "mode": "submanifold", "kernel": 3}], voxel_size=1))
        yield


@pytest.mark.parametrize(
    "command",
    [
        "voxelize points.csv --voxel-size 1",
        "rulebook points.csv --voxel-size 1 --kernel 3 --subm",
        "network points.csv --config net.toml",
        "network points.csv --config net.toml --capacity 4",
        "network points.csv --preset spunet-scannet",
    ],
)
def test_commands_on_points(backend, command):
    command += f" --device {backend.name} -o out.h5"
    assert not succeed(command)["warnings"]
    result = voxtool.load("out.h5")
    assert result.features[0, 3:].tolist() == [6, 30, 7, 0.5]
    assert list(result.attrs["reduce"]) == ["mean"] * 3 + MIXED
    assert "--force" in refuse(command, "--reduce mean")
    succeed(command, "--reduce mean --force")
    result = voxtool.load("out.h5")
    assert (result.features[0, 3], result.attrs["reduce"]) == (pytest.approx(14 / 3), "mean")


@pytest.mark.parametrize("command", ["coalesce", "rulebook --merge --kernel=1"])
def test_commands_on_equal_rows(backend, command):
    command += f" voxels.csv --features {NAMES} --device {backend.name} -o out.h5"
    succeed(command)
    result = voxtool.load("out.h5")
    assert result.features.tolist() == [[6, 90, 7, 1.5]]
    assert list(result.attrs["reduce"]) == ["majority", "sum", "majority", "sum"]
    succeed(command, "--reduce sum --force")
    assert voxtool.load("out.h5").features.tolist() == [[14, 90, 23, 1.5]]


def test_a_batch():
    succeed("batch voxelize points.csv --voxel-size 1 -o out")
    assert voxtool.frames("out")[0].features[0, 3:].tolist() == [6, 30, 7, 0.5]


def test_readings_in_python(backend):
    points, voxels = voxtool.read("points.csv"), voxtool.read("voxels.csv", features=NAMES)
    for result in (
        voxtool.voxelize(points, 1),
        voxtool.voxelize([points, points], 1),
        voxtool.network(points, config="net.toml"),
    ):
        assert result.features[-1, 3:].tolist() == [6, 30, 7, 0.5]
    assert voxtool.voxelize(points, 1, reduce="max").features[0, 3:].tolist() == [6, 60, 9, 0.75]
    voxels = replace(voxels, coords=backend.put(voxels.coords))
    for result in (voxtool.coalesce(voxels), voxtool.rulebook(voxels, kernel=1, merge=True)):
        assert backend.get(result.features).tolist() == [[6, 90, 7, 1.5]]


def test_bools_beside_points(backend):
    points, flags = backend.put(np.zeros((3, 3), np.float32)), backend.put([True, False, True])
    assert backend.get(voxtool.voxelize(points, 1, features=flags).features).tolist() == [[0, 0, 0, 1]]
    np.savez("scan.npz", points=np.full((3, 3), 0.5), picked=[True, False, True])
    assert voxtool.voxelize(voxtool.read("scan.npz", features="picked"), 1).features[0, 3] == 1


def test_every_flag_and_class_of_a_las_file_keeps_a_value_that_a_point_has():
    laspy = pytest.importorskip("laspy")
    cloud, rng = laspy.create(point_format=6, file_version="1.4"), np.random.default_rng(0)
    cloud.x, cloud.y, cloud.z = rng.random((3, 99))
    cloud.classification, cloud.point_source_id = np.tile([2, 6, 6], 33), np.tile([1, 1, 40], 33)
    cloud.return_number, cloud.intensity = np.tile([1, 2, 1], 33), np.tile([0, 0, 3], 33)
    cloud.write("scan.las")
    succeed("voxelize scan.las --voxel-size 10 -o out.h5")
    voxels = voxtool.load("out.h5")
    found = dict(zip(voxels.attrs["feature_names"], voxels.features[0], strict=True))
    wanted = {"classification": 6, "point_source_id": 1, "return_number": 1, "intensity": 1}
    assert {name: found[name] for name in wanted} == wanted


def test_names():
    def found(names):
        return [
            name for name in names.split() if is_categorical(name, np.dtype("f4"), np.float32([1, np.nan]))
        ]

    names = (
        "label semantic_label TreeID scalar_Classification is_ground ReturnNumber scan_direction_flag ring"
        " label_pred semantic_gt20 prediction class_code ObjIdx return_num"
    )
    assert found(names) == names.split()
    assert not found("subclassed intensity grid centroid red gps_time scan_angle bearing features")


def test_a_result_keeps_its_classes_when_an_axis_is_left_out():
    Path("pillar.csv").write_text(
        "x,y,z,label\n" + "".join(f"0.5,0.5,{z}.5,{z // 2 + 6}\n" for z in range(3))
    )
    succeed("voxelize pillar.csv --voxel-size 1 -o voxels.h5")
    for line in ("coalesce", "rulebook --kernel 1 --merge --dims 2"):
        succeed(line, "voxels.h5 --columns 0,2,3 -o flat.h5 --force")
        assert voxtool.load("flat.h5").features[:, 3].tolist() == [6]


def test_a_data_frames_names_count():
    frame = pytest.importorskip("pandas").read_csv("points.csv")
    for points in (frame, [frame, frame]):
        assert voxtool.voxelize(points, 1).features[-1, 3:].tolist() == [6, 30, 7, 0.5]
    with pytest.raises(voxtool.DataError, match=r"starts with intensity, x, y.*\n.*voxtool.read"):
        voxtool.voxelize(frame[["intensity", "x", "y", "z"]], 1)


def test_an_empty_frame_joins_others_whatever_its_columns_seemed_to_be():
    Path("empty.csv").write_text(f"x,y,z,{NAMES}\n")
    scans = [voxtool.read(name, as_points=True) for name in ("empty.csv", "points.csv")]
    batch = voxtool.collate([voxtool.voxelize(scan, 1, (0, 0, 0, 1, 1, 1)) for scan in scans])
    assert (batch.batch_size, batch.features[:, 3:].tolist()) == (2, [[6, 30, 7, 0.5]])
