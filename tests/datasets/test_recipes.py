"""The recipes of the manual's page on datasets, as they are written there, on generated data."""

import json
import re
import shlex
from contextlib import chdir
from dataclasses import asdict
from pathlib import Path

import h5py
import numpy as np
import pytest

import voxtool
from tests.helpers.reference import most_frequent
from tests.helpers.results import assert_same_result, cloud
from tests.helpers.running import ROOT, succeed, voxtool as run
from voxtool.cli import main

SECTIONS = dict(
    section.split("\n", 1) for section in (ROOT / "docs" / "datasets.md").read_text().split("\n## ")[1:]
)
SCANS = ["00/000000", "00/000001", "00/000002", "01/000000"]
pytestmark = pytest.mark.filterwarnings("ignore:This (DataLoader will create|process .* is multi-threaded)")


def follow(title, names):
    """Run a section's commands and scripts. `names` are the scripts' variables."""
    for language, text in re.findall(
        r"^```(sh|python)\n(.*?)^```", SECTIONS[title], re.MULTILINE | re.DOTALL
    ):
        if language == "python":
            exec(text, names)
        for line in text.splitlines() * (language == "sh"):
            assert main(shlex.split(line)[1:]) == 0, line
    return names


def scan(number):
    """Close together, so that voxels of 0.05 hold several."""
    points, labels = cloud(number, 600 + 50 * number, classes=3)
    return points * np.float32([0.2, 0.2, 0.2, 1]) + np.float32([5 + number, 0, 0, 0]), labels.astype(
        np.int32
    ) * 10


@pytest.fixture
def kitti(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(SCANS):
        (points, labels), (sequence, stem) = scan(number), name.split("/")
        folder = Path("sequences", sequence)
        for part in ("velodyne", "labels"):
            (folder / part).mkdir(parents=True, exist_ok=True)
        points.tofile(folder / f"velodyne/{stem}.bin")
        (labels + (np.arange(len(labels)) << 16)).astype("<u4").tofile(folder / f"labels/{stem}.label")
        (folder / "calib.txt").write_text("P0: 7.1e+02 0 6.0e+02 0\nTr: 4.2e-04 -1 0.5 0\n")
        (folder / "poses.txt").write_text("1 0.5 0 0 0 1 0 0 0 0 1 0\n" * 3)
        (folder / "times.txt").write_text("0.0\n0.1\n0.2\n")


def test_semantic_kitti(kitti):
    pytest.importorskip("torch")
    names = follow("SemanticKITTI", {})
    points, labels = zip(scan(2), scan(3), strict=True)
    assert len(names["loader"]) == 2
    assert_same_result(names["batch"], voxtool.voxelize(points, 0.05, labels=labels))
    labels, inverse = np.concatenate(labels), names["batch"].inverse
    assert names["batch"].counts.max() > 3
    assert names["per_point"].tolist() == [most_frequent(labels[inverse == row].tolist()) for row in inverse]


def test_augmentation(kitti):
    pytest.importorskip("torch")
    names = follow("Augmentation", {})
    batch, points = names["batch"], np.concatenate([scan(2)[0], scan(3)[0]])
    assert (len(names["loader"]), batch.batch_size, set(batch.labels.tolist())) == (2, 2, {0, 10, 20})
    ratios = np.linalg.norm(batch.to_points(batch.features)[:, :3], axis=1) / np.linalg.norm(
        points[:, :3], axis=1
    )
    assert ((ratios > 0.93) & (ratios < 1.07)).all()
    assert not np.array_equal(names["scans"][0].features, names["scans"][0].features)


def test_a_folder_inside_a_batch_gives_its_own_frames(kitti):
    succeed("batch voxelize sequences -o out --voxel-size 0.05")
    for folder, numbers in (("out/00", [0, 1, 2]), ("out/01/velodyne", [3]), ("out/01/..", [0, 1, 2, 3])):
        found = [(frame.attrs["source"], len(frame.inverse)) for frame in voxtool.frames(folder)]
        assert found == [(f"{SCANS[number][3:]}.bin", len(scan(number)[0])) for number in numbers]
    Path("out/0").mkdir()
    with pytest.raises(voxtool.FileError, match=r"No input was found in .*out/0"):
        voxtool.frames("out/0")


def test_a_bad_label_file_fails_only_its_frame_and_a_changed_one_is_read_again(kitti):
    command = (
        "batch network sequences -o out --preset second-kitti --labels ../labels/{stem}.label --padded --json"
    )
    Path("sequences/00/labels/000000.label").unlink()
    np.zeros(7, "<u4").tofile("sequences/00/labels/000001.label")
    failed = run(command)
    assert failed.code == 1
    assert re.search(r"000000\.bin.*000000\.label", failed.err)
    assert re.search(r"000001\.bin(?=.*000001\.label)(?=.*\b7\b)(?=.*\b650\b)", failed.err)
    assert len(voxtool.frames("out", incomplete=True)) == 2
    for number in range(3):
        np.full(len(scan(number)[0]), 40, "<u4").tofile(f"sequences/00/labels/00000{number}.label")
    assert run(command).json["written"] == 3
    frames = voxtool.frames("out")
    assert [set(frame.labels.tolist()) for frame in frames] == [{40}] * 3 + [{0, 10, 20}]
    assert voxtool.collate(frames).voxel_points.shape[1:] == (5, 4)
    succeed("verify out")


def test_many_frames(tmp_path):
    rng = np.random.default_rng(0)
    shapes, classes = (
        rng.uniform(-1.01, 1.01, (70, 30, 3)).astype("f4"),
        rng.integers(40, size=(70, 1), dtype="u1"),
    )
    hits = np.zeros(900, [("event", "i4"), ("x", "f4"), ("y", "f4"), ("z", "f4")])
    hits["event"], hits["x"] = np.arange(900) // 30 * 7, rng.normal(size=900)
    with chdir(tmp_path):
        with (
            h5py.File("modelnet.h5", "w") as model,
            h5py.File("drive.h5", "w") as drive,
            h5py.File("hits.h5", "w") as table,
        ):
            model["data"], model["label"], table["hits"] = shapes, classes, hits
            for number in range(130):
                drive[f"frame{number}/points"] = cloud(number, 20)[0]
        names = follow("One file of many frames", {"voxtool": voxtool})
        whole = voxtool.voxelize(shapes[:32], 0.0625, (-1, -1, -1, 1, 1, 1), clamp=True)
        assert_same_result(names["batch"], whole, ("attrs", "frame_values"))
        np.testing.assert_array_equal(names["classes"], classes[:32], strict=True)
        np.testing.assert_array_equal(names["points"], cloud(0, 20)[0], strict=True)
        parts, expected = (
            voxtool.frames("parts"),
            voxtool.voxelize([cloud(n, 20)[0] for n in range(130)], 0.2),
        )
        assert_same_result(voxtool.collate(parts), expected, ("attrs", "batch_ids"))
        assert voxtool.load("hits.voxelize.h5").batch_ids.tolist() == list(range(70, 140, 7))
        read = voxtool.voxelize(
            list(voxtool.frames("modelnet.h5")[:32]), 0.0625, (-1, -1, -1, 1, 1, 1), clamp=True
        )
        assert_same_result(read, names["batch"])
        assert "options" not in {**names["batch"].attrs, **names["shapes"][0].attrs}
        succeed("coalesce shapes.h5 -o merged.h5")
        assert voxtool.frames("merged.h5")[69].frame_values["label"].tolist() == classes[69:].tolist()
        succeed("verify shapes.h5 merged.h5 parts")


def test_pillars_cylinders_and_sparse_tensors(kitti):
    names = follow("PointPillars and Cylinder3D", {"voxtool": voxtool})
    assert names["padded"].shape == (len(names["points_per_pillar"]), 32, 4)
    assert (names["cylinder"].inverse >= 0).all()
    assert set(names["cylinder"].labels.tolist()) == {0, 10, 20}
    pytest.importorskip("scipy")
    names = follow("Sparse tensors", names | {"torch": pytest.importorskip("torch")})
    assert names["book"].labels is names["pillars"].labels
    assert names["merged"].features[:, 0].tolist() == names["from_tensor"].features[:, 0].tolist() == [2, 1]
    assert_same_result(names["from_indices"], names["from_tensor"], ("attrs", "features"))
    assert (names["from_matrix"].spatial_shape, names["from_matrix"].num_pairs) == ((5, 5), 13)


def test_argoverse_and_pointcept(tmp_path):
    feather, parquet = pytest.importorskip("pyarrow.feather"), pytest.importorskip("pyarrow.parquet")
    (points, labels), pyarrow = scan(0), pytest.importorskip("pyarrow")
    columns = dict(zip("xyz", points.T[:3].astype("f2"), strict=True))
    columns |= {"intensity": (points[:, 3] * 255).astype("u1"), "laser_number": labels.astype("u1")}
    scene = {
        "coord": points[:, :3],
        "color": np.tile(columns["intensity"][:, None], 3),
        "segment": labels.astype("i2") - 1,
    }
    with chdir(tmp_path):
        Path("lidar").mkdir()
        feather.write_feather(pyarrow.table(columns), "lidar/1.feather")
        parquet.write_table(pyarrow.table(columns), "lidar/2.parquet")
        np.savez("room.npz", **scene)
        for name in ("scene0000_00", "scene0001_00"):
            Path("scannet", name).mkdir(parents=True)
            for key, array in scene.items():
                np.save(f"scannet/{name}/{key}.npy", array)
        follow("Argoverse and Pointcept", {})
        sweep = voxtool.voxelize(points[:, :3].astype("f2"), 0.1, features=columns["intensity"])
        for frame in voxtool.frames("sweeps"):
            assert_same_result(frame, sweep)
        options = {"features": scene["color"], "labels": scene["segment"]}
        expected = voxtool.voxelize(scene["coord"], 0.02, axes="xyz", ignore_label=-1, **options)
        scenes = voxtool.frames("scenes")
        assert len(scenes) == 2
        assert_same_result(scenes[1], expected)
        assert_same_result(
            voxtool.load("room.network.h5"),
            voxtool.network(scene["coord"], preset="spunet-scannet", **options),
        )


@pytest.mark.parametrize(
    "flags",
    [
        "--cylindrical --clamp --range 0 -3 -1 9 3 1 --ignore-label 0",
        "--max-points 2 --padded --reduce majority",
    ],
)
def test_the_commands_give_what_python_does(kitti, backend, flags):
    options = {"cylindrical": True, "clamp": True, "range": (0, -3, -1, 9, 3, 1), "ignore_label": 0}
    options = options if "clamp" in flags else {"max_points": 2, "padded": True, "reduce": "majority"}
    voxels = voxtool.voxelize(scan(0)[0], 0.125, labels=scan(0)[1], **options)
    given = f"sequences/00/velodyne/000000.bin --voxel-size 0.125 --labels ../labels/{{stem}}.label {flags}"
    succeed(f"voxelize {given} --device {backend.name} -o voxels.h5")
    succeed(f"rulebook {given} --kernel 3 --subm --device {backend.name} -o book.h5")
    succeed(
        f"rulebook voxels.h5 --kernel 3 --subm --merge --reduce first --device {backend.name} -o again.h5"
    )
    assert_same_result(voxtool.load("voxels.h5"), voxels)
    assert_same_result(voxtool.load("book.h5"), voxtool.rulebook(voxels, kernel=3, subm=True))
    assert voxtool.load("again.h5").labels.tolist() == voxels.labels.tolist()
    kept = {name: voxels.attrs.get(name) for name in ("cylindrical", "fitted")}
    assert {name: voxtool.load("again.h5").attrs.get(name) for name in kept} == kept
    succeed("verify voxels.h5 book.h5 again.h5")


def test_stats_in_python_are_the_commands(kitti):
    Path("sequences/00/velodyne/torn.bin").write_bytes(bytes(7))
    options = {"preset": "second-kitti", "max_voxels": 100, "width": 4, "device": "cpu", "include": "*.bin"}
    with pytest.raises(voxtool.DataError, match=r"torn\.bin.*\n.*incomplete=True"):
        voxtool.stats(Path("sequences"), **options)
    found = voxtool.stats(Path("sequences"), incomplete=True, **options)
    expected = run("stats sequences --preset second-kitti --max-voxels 100 --width 4 --json").json
    assert json.loads(json.dumps(asdict(found))).items() <= expected.items()
    assert (found.frames, found.input.max) == (4, 100)


def test_stats_in_python_name_arguments_and_no_flags(kitti):
    Path("sequences/00/velodyne/three.bin").write_bytes(bytes(36))
    with pytest.warns(voxtool.VoxtoolWarning):
        (failure,) = voxtool.stats("sequences", preset="second-kitti", device="cpu", incomplete=True).failures
    assert "Give width: 3, 9" in failure.error
    with pytest.raises(voxtool.DataError, match="Give width: 3, 9"):
        voxtool.stats(failure.file, preset="second-kitti", device="cpu")
    assert "Give --width: 3, 9" in run("stats", Path(failure.file), "--preset second-kitti").err
    np.save("voxels.npy", np.zeros((1, 4), np.int32))
    with pytest.warns(voxtool.VoxtoolWarning, match="so max_points had no effect"):
        voxtool.stats("voxels.npy", preset="second-kitti", max_points=3, shift=True, device="cpu")
