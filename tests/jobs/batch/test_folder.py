"""A batch's folder gives a training loop every frame once, or refuses."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import voxtool
from tests.helpers.batches import contents, report, versions
from tests.helpers.results import assert_same_result
from tests.helpers.running import ROOT, refuse, succeed, voxtool as run

GRID = "--voxel-size 1 --range 0 0 0 3 3 3 --device cpu"
OUT = Path("out")
pytestmark = pytest.mark.usefixtures("quickly")


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, split in enumerate(["train"] * 3 + ["val"]):
        Path("data", split).mkdir(parents=True, exist_ok=True)
        np.save(f"data/{split}/{number}.npy", np.random.default_rng(number).random((20, 4)) * 3)


def batch(arguments="data", *more):
    return run("batch voxelize", arguments, "-o out", GRID, *more)


def sources(folder="out", **options):
    """The first letter of each frame's input. A frame that was cut from several names none."""
    return "".join(frame.attrs.get("source", "-")[0] for frame in voxtool.frames(folder, **options))


def test_a_shard_that_never_ran_shows_everywhere():
    assert batch("data --shard 0/2").code == 0
    with pytest.raises(voxtool.FileError, match=r"2 of the batch's 4 .*: 2 pending.\n.*incomplete=True"):
        voxtool.frames("out")
    assert sources(incomplete=True) == "02"
    assert run("verify out").code == run("verify out/val").code == 1
    assert succeed("info out")["batch"]["pending"] == 2
    for command in ("stats out --preset second-kitti", "batch rulebook out -o next --kernel 3"):
        assert re.search("2 pending.*\n.*--include", refuse(command, code=2))
    assert batch("data --shard 1/2").code == batch("data --shard 0/2").code == run("verify out").code == 0
    assert sources() == "0123"


@pytest.mark.parametrize("fault", ["failed", "missing"])
def test_lost_work_stops_only_the_folders_that_it_belongs_to(fault):
    if fault == "failed":
        Path("data/train/1.npy").write_text("junk")
    batch()
    Path("out/train/1.voxelize.h5").unlink(missing_ok=True)
    for folder in ("out", "out/train"):
        with pytest.raises(voxtool.FileError, match=f": 1 {fault}"):
            voxtool.frames(folder)
    assert (sources("out/val"), sources(incomplete=True)) == ("3", "023")


@pytest.mark.parametrize("arguments", ["data", "data/train data/val", "data/*/*.npy", "@list.txt", "files"])
@pytest.mark.parametrize("shards", [1, 2])
def test_a_moved_scan_leaves_its_old_split_and_no_file_is_deleted(arguments, shards):
    def rerun():
        files = " ".join(map(str, Path("data").glob("*/*")))
        Path("list.txt").write_text(files.replace(" ", "\n"))
        for shard in range(shards):
            assert batch(files if arguments == "files" else arguments, f"--shard {shard}/{shards}").code == 0

    rerun()
    before = contents(OUT)
    os.rename("data/train/2.npy", "data/val/2.npy")
    rerun()
    assert (sources("out/train"), sources("out/val")) == ("01", "23")
    assert succeed("stats out --preset second-kitti --shape 64 --device cpu")["frames"] == 4
    os.remove("data/train/0.npy")
    rerun()
    assert sources() == ("0123" if arguments == "files" else "123")
    assert contents(OUT).items() > before.items()


def test_a_folder_above_several_batches_is_held_to_the_same_rules():
    def shard(number, *more):
        succeed(f"batch voxelize data -o out/{number} --shard {number}/2", GRID, *more)

    shard(0)
    with pytest.raises(voxtool.FileError, match=r"2 pending.\n.*incomplete=True"):
        voxtool.frames("out")
    assert sources(incomplete=True) == "02"
    assert "2 pending" in refuse("batch rulebook out -o next --kernel 3", code=2)
    shard(1)
    assert sources() == "0213"
    shard(1, "--reduce max --force")
    with pytest.raises(voxtool.FileError, match="other options"):
        voxtool.frames("out")


def test_an_unfinished_batch_among_its_own_scans_does_not_stop_them():
    succeed("batch voxelize data -o data/out --shard 0/2", GRID)
    assert len(voxtool.frames("data")) == 4


def test_a_dataset_that_moved_with_its_outputs_may_lose_and_change_scans():
    os.renames("data", "before/data")
    line = "batch voxelize {0}/data -o {0}/out " + GRID
    succeed(line.format("before"))
    os.rename("before", "after")
    os.remove("after/data/train/0.npy")
    if can_tell := bool(os.listxattr("after/out/train/1.voxelize.h5")):
        np.save("after/data/train/1.npy", np.full((1, 4), 0.5))
    assert succeed(line.format("after"))["written"] == can_tell
    assert sources("after/out") == "123"


def test_inputs_that_are_gone_from_elsewhere_stay():
    batch("data/train")
    shutil.rmtree("data/train")
    batch("data/val")
    assert sources() == "0123"


def test_an_input_under_two_names_is_refused_until_a_batch_forces_one_out():
    batch("data/val")
    batch()
    with pytest.raises(voxtool.FileError, match=r"both made from .*val/3.npy.\n.*--force"):
        voxtool.frames("out", incomplete=True)
    assert sources("out/train") == "012"
    batch("data --force")
    assert sources() == "0123"


@pytest.mark.parametrize(
    "line",
    [
        "batch voxelize data --voxel-size 1 -o URL",
        "batch voxelize URL --voxel-size 1 -o out",
        "batch voxelize @URL --voxel-size 1 -o out",
        "voxelize URL --voxel-size 1",
        "voxelize data/val/3.npy --voxel-size 1 -o URL",
        "voxelize data/val/3.npy --voxel-size 1 --labels URL",
        "network data/val/3.npy --config URL",
        "stats data --preset second-kitti --write-capacity URL",
        "plot URL -o a.png",
        "info URL",
    ],
)
def test_commands_refuse_an_unknown_scheme(line):
    assert "its scheme, nosuch, is not known" in refuse(line.replace("URL", "nosuch://bucket/a.toml"), code=2)


@pytest.mark.parametrize("url", ["nosuch://bucket/a.h5", Path("nosuch://bucket/a.h5"), "cache::nosuch://a"])
def test_functions_refuse_an_unknown_scheme(url):
    result = voxtool.voxelize(np.ones((1, 3)), 1)
    for call in (voxtool.read, voxtool.load, voxtool.frames, lambda path: voxtool.save(result, path)):
        with pytest.raises(voxtool.OptionError, match="is a URL"):
            call(url)
    Path("nosuch:").mkdir()
    voxtool.save(result, "./nosuch:/a.h5")


def stored_by_0_1(name):
    """A copy of a folder that version 0.1.0 wrote from /data/scans. Never write those again."""
    for folder in ("scans", name):
        shutil.copytree(ROOT / "tests/fixtures/v1-batch" / folder, folder)
    lines = Path(name, "report.jsonl")
    lines.write_text(lines.read_text().replace('"/data/', f'"{Path.cwd()}/'))
    assert run("verify", name).code == 0
    return Path(name)


def test_a_sharded_folder_of_version_0_1_opens_and_resumes():
    folder, command = stored_by_0_1("voxels"), f"batch voxelize scans --frames-per-file 3 {GRID}"
    old = versions(folder)
    assert sources(folder) == "ab-----"
    assert succeed(command, "-o voxels --shard 2/3")["written"] == 1
    assert sources(folder) == "abc-----"
    assert succeed(command, "-o voxels")["up_to_date"] == 5
    assert versions(folder).items() > old.items()
    succeed(command, "-o new")
    for found, expected in zip(voxtool.frames(folder), voxtool.frames("new"), strict=True):
        assert_same_result(found, expected)
    assert "--force" in refuse(command, "-o voxels --reduce sum")


@pytest.mark.parametrize(
    ("name", "command", "written"),
    [
        ("networks", "network scans/drive.npy --preset second-kitti --compress gzip", 0),
        ("strided", "rulebook scans/a.npy --voxel-size 1 --kernel 2 --stride 2", 1),
        ("classes", "voxelize scans/c.xyz --voxel-size 1", 1),
    ],
)
def test_an_output_of_version_0_1_is_redone_only_if_its_values_change(name, command, written):
    folder = stored_by_0_1(name)
    assert len(list(voxtool.frames(folder))) == report(folder)[0]["frames"]
    assert succeed("batch", command, "--device cpu -o", name)["written"] == written
    succeed("batch", command, "--device cpu -o new")
    for found, expected in zip(voxtool.frames(folder), voxtool.frames("new"), strict=True):
        assert_same_result(found, expected)
