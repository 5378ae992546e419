"""Datasets as they are published: labels and notes beside the scans, and many frames in a file."""

import os
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.helpers.batches import contents, report, versions
from tests.helpers.running import read, refuse, succeed, voxtool
from voxtool import FileError, VoxtoolWarning
from voxtool.backends.device import Device, calling
from voxtool.inputs import ReadOptions
from voxtool.jobs.batch.folder import BatchFolder
from voxtool.jobs.batch.inputs import find_inputs
from voxtool.jobs.batch.report import Report
from voxtool.jobs.batch.run import Batch

OUT = Path("out")
KITTI = "batch voxelize sequences -o out --voxel-size 1 --labels ../labels/{stem}.label --device cpu"
SIZE = "--voxel-size 0.1 --range 0 0 0 4 4 4 --device cpu"


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def finished_outputs(folder, incomplete=False):
    return BatchFolder.around(folder).outputs(incomplete)


def scan(seed, *frames):
    return np.random.default_rng(seed).uniform(0, 4, (*frames, 50, 4)).astype(np.float32)


def touch(names):
    for name in names.split():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


@pytest.fixture
def sequences():
    for number, name in enumerate(["00/velodyne/9", "00/velodyne/10", "01/velodyne/0"]):
        label = f"sequences/{name.replace('velodyne', 'labels')}.label"
        touch(
            f"sequences/{name}.bin {label} "
            + " ".join(f"sequences/{name[:2]}/{n}.txt" for n in ("calib", "times"))
        )
        scan(number).tofile(f"sequences/{name}.bin")
        np.full(50, number, np.uint32).tofile(label)


def found(*arguments, **options):
    return " ".join(str(address).removeprefix("d/") for address in find_inputs(arguments, **options))


def test_text_is_skipped_only_among_other_scans_and_only_in_folders():
    touch("d/a/0.bin d/a/poses.TXT d/b/1.txt d/b/2.csv d/c/3.xyz d/c/list.txt")
    assert found("d/b") == "b/1.txt b/2.csv"
    assert found("d/a/*", "d/b") == "a/0.bin a/poses.TXT b/1.txt b/2.csv"
    with pytest.warns(VoxtoolWarning, match=r"Skipped 4 text .*: poses.TXT, 1.txt, 2.csv, \.\.\."):
        assert found("d") == "a/0.bin c/3.xyz"


def test_include_chooses_the_files_of_folders():
    touch("d/a/0.bin d/a/1.txt d/b/2.bin d/b/3.dat d/b/.4.dat")
    assert found("d", include=["*.txt", "**/*.dat"]) == "a/1.txt b/3.dat"
    assert found("d", "d/a/1.txt", include=["b/*.bin"]) == "a/1.txt b/2.bin"
    with pytest.raises(FileError, match=r"No file in d matches \*.ply"):
        found("d", include=["*.ply"])
    assert voxtool("stats d --preset second-kitti --include", Path()).code == 2


def test_label_files_are_not_inputs_and_a_scene_is_one():
    touch("d/points/0.npy d/seg/0.npy d/room/coord.npy d/room/color.npy d/room.voxelize.h5")
    assert found("d") == "points/0.npy room seg/0.npy"
    assert found("d/points", "d/room") == "points/0.npy room"
    assert found("d", options=ReadOptions(labels="../seg/{stem}.npy")) == "points/0.npy room"


@pytest.mark.usefixtures("quickly")
def test_a_batchs_folder_inside_a_dataset_repeats_no_frame():
    Path("d").mkdir()
    np.save("d/one.npy", scan(0))
    np.save("d/many.npy", scan(1, 3))
    for step in (1, 3):  # The first cut's files stay on the disk.
        succeed("batch voxelize d -o d/made/voxels --frames-per-file", step, SIZE)
    assert found("d") == "many.npy one.npy"
    assert succeed("stats d --preset second-kitti --device cpu")["frames"] == 4
    assert found("d/made") == found("d/made/voxels") == found("d", include=["*.h5"])
    assert found("d/made") == "made/voxels/many.frame000000.voxelize.h5 made/voxels/one.voxelize.h5"


@pytest.mark.usefixtures("quickly")
@pytest.mark.parametrize("argument", ["d", "d/room"])
def test_a_scene_is_redone_when_one_of_its_arrays_changes(argument):
    touch("d/room/coord.npy")
    np.save("d/room/coord.npy", scan(0)[:, :3])
    for seed, written in ((0, 1), (None, 0), (1, 1)):
        if seed is not None:
            np.save("d/room/color.npy", scan(seed)[:, :3])
        assert succeed("batch voxelize", argument, "-o out", SIZE)["written"] == written
    assert list(contents(OUT)) == ["room.voxelize.h5"]


@pytest.mark.usefixtures("sequences", "quickly")
def test_labels_outdate_and_fail_only_their_own_frame():
    first = voxtool(KITTI, "-q")
    assert (first.code, len(first.err.splitlines())) == (0, 1)
    assert "Skipped 4 text file(s) of notes beside the scans: calib.txt, times.txt." in first.err
    assert succeed(KITTI)["up_to_date"] == 3
    np.full(50, 7, np.uint32).tofile("sequences/00/labels/9.label")
    assert succeed(KITTI)["written"] == 1
    assert set(read("out/00/velodyne/9.voxelize.h5")["labels"]) == {7}

    np.zeros(49, np.uint32).tofile("sequences/00/labels/9.label")
    Path("sequences/01/labels/0.label").unlink()
    assert voxtool(KITTI).code == 1
    whole, short, missing = (line["error"] for line in report(OUT))
    assert whole is None
    assert all(word in short for word in ("9.label", "9.bin", "49", "50"))
    assert all(word in missing for word in ("0.label", "0.bin"))


@pytest.mark.usefixtures("quickly")
def test_a_label_file_of_the_same_name_in_another_working_folder_needs_force(tmp_path, monkeypatch):
    np.save("scan.npy", scan(0))
    for label in (1, 2):
        (folder := tmp_path / str(label)).mkdir()
        monkeypatch.chdir(folder)
        np.save("classes.npy", np.full(50, label))
        command = "batch voxelize", tmp_path / "scan.npy", "-o ../out --labels classes.npy", SIZE
        if label == 2:
            assert "labels from other files" in refuse(*command)
        succeed(*command, *["--force"] * (label == 2))
        assert set(read("../out/scan.voxelize.h5")["labels"]) == {label}


@pytest.mark.usefixtures("sequences", "quickly")
def test_verify_info_and_plot_take_a_batchs_folder():
    succeed(KITTI)
    assert [path.name[:2] for path, _ in finished_outputs(OUT)] == ["9.", "10", "0."]
    assert voxtool("verify out").out.startswith("out: ok (3 files, ")
    assert succeed("info out")["batch"] | {"bytes": 0} == {
        **{"commands": ["voxelize"], "done": 3, "failed": 0, "pending": 0, "frames": 3, "bytes": 0},
        **{"first_output": "out/00/velodyne/9.voxelize.h5", "first_error": None},
        **{"missing": 0, "mixture": None},
    }
    plotted = voxtool("plot out -o first.png")
    assert "9.voxelize.h5, the first of 3" in plotted.out or "'plot' extra" in plotted.err

    Path("sequences/01/labels/0.label").unlink()
    voxtool(KITTI)
    Path("out/00/velodyne/10.voxelize.h5").unlink()
    checked = voxtool("verify out --json")
    assert (checked.code, [file["ok"] for file in checked.json["files"]]) == (1, [True, False, False])
    assert "Only 1 of the batch's 3 outputs are done: 1 failed, 1 missing." in checked.err
    assert "1 done, 1 failed, 0 pending, 1 missing" in (shown := voxtool("info out").out)
    assert "0.label" in shown
    for command in ("verify", "plot -o first.png"):
        assert "has no report.jsonl" in voxtool(command, "sequences").err


@pytest.mark.usefixtures("sequences", "quickly")
@pytest.mark.filterwarnings("error")
def test_outputs_that_a_change_of_options_left_behind_are_refused():
    succeed(KITTI)
    succeed(KITTI, "--compress gzip --shard 2/3")
    assert len(finished_outputs(OUT)) == 3
    succeed(KITTI, "--ignore-label 0 --shard 2/3 --force")
    with pytest.raises(
        FileError, match=r"00/velodyne/.* other options than 01/velodyne/0.* \(ignore_label unset"
    ):
        finished_outputs(OUT, incomplete=True)
    assert "other options" in succeed("info out")["batch"]["mixture"]
    assert len(finished_outputs(OUT / "00")) == 2
    succeed(KITTI, "--ignore-label 0 --force")
    assert len(finished_outputs(OUT)) == 3


def write_groups(count, bad=()):
    with h5py.File("many.h5", "w") as file:
        for number in range(count):
            file[f"{number}/points"] = np.c_[scan(number), np.full(50, number, np.float32)]
            file[f"{number}/label"] = np.full(50 - (number in bad), number)


def cut(step, *more):
    return voxtool(
        "batch voxelize many.h5::/*/points --labels /*/label -o out --json",
        SIZE,
        "--frames-per-file",
        step,
        *more,
    )


def stored_frames(incomplete=False):
    """The number that each frame of the finished outputs carries as a feature."""
    outputs = finished_outputs(OUT, incomplete)
    return [int(label) for path, _ in outputs for label in np.unique(read(path)["features"][:, 4])]


@pytest.mark.parametrize("line", ["voxelize", "rulebook --kernel 3 --subm", "network --preset second-kitti"])
def test_parts_equal_single_commands_on_their_frames(line):
    np.save("many.npy", scan(0, 5))
    np.save("one.npy", scan(1))
    summary = succeed("batch", line, "many.npy one.npy -o out --frames-per-file 2", SIZE)
    assert (summary["written"], summary["frames"]) == (4, 6)
    *parts, (whole, _) = outputs = finished_outputs(OUT)
    assert ([frames for _, frames in outputs], whole.name) == ([2, 2, 1, 1], f"one.{line.split()[0]}.h5")
    for (path, _), frames in zip(parts, ["0:2", "2:4", "4:5"], strict=True):
        succeed(line, "many.npy --force -o single.h5 --frames", frames, SIZE)
        assert path.read_bytes() == Path("single.h5").read_bytes()


@pytest.mark.usefixtures("quickly")
def test_parts_shard_resume_and_follow_a_growing_file():
    write_groups(11)
    assert [cut(2, "--shard", shard).json["written"] for shard in ("0/2", "1/2", "1/2")] == [3, 3, 0]
    before = versions(OUT)
    write_groups(13)
    assert cut(2).json["written"] == 2
    assert len(before.items() & versions(OUT).items()) == 5
    assert stored_frames() == list(range(13))


@pytest.mark.usefixtures("quickly")
def test_cutting_anew_lists_every_frame_once():
    write_groups(7)
    for step in (2, 5, 1, 100, 3):
        assert cut(step).code == 0
        assert stored_frames() == list(range(7))
    assert cut(2, "--frames 3:6").code == 0
    assert [line["part"] for line in report(OUT)] == [[0, 3], [3, 5], [5, 6], [6, 7]]
    assert stored_frames() == list(range(7))
    assert "holds frames 0:3, not all of which" in cut(2, "--frames 0:2").err
    assert stored_frames() == list(range(7))


@pytest.mark.usefixtures("quickly")
def test_frames_that_an_input_has_lost_leave_the_report():
    write_groups(7, bad=[6])
    assert cut(2).code == 1
    for count in (3, 6):
        write_groups(count)
        assert cut(2).code == voxtool("verify out").code == 0
        assert stored_frames() == list(range(count))


@pytest.mark.usefixtures("quickly")
@pytest.mark.parametrize("earlier", ["", " --frames-per-file 2"])
def test_cutting_anew_by_another_route_lists_every_frame_once(earlier):
    write_groups(7)
    Path("link").symlink_to(".")
    succeed(f"batch voxelize link/many.h5::/*/points --labels /*/label -o out{earlier}", SIZE)
    assert cut(3).code == 0
    assert stored_frames() == list(range(7))


@pytest.mark.usefixtures("quickly")
def test_another_input_of_that_name_is_refused_until_it_is_forced_out():
    write_groups(3)
    Path("old").mkdir()
    Path("many.h5").rename("old/many.h5")
    succeed("batch voxelize old/many.h5::/*/points --labels /*/label -o out", SIZE)
    write_groups(4)
    assert cut(2).code == 0
    with pytest.raises(FileError, match=r"frames of both .*old/many.h5"):
        stored_frames()
    assert cut(2, "--force").code == 0
    assert stored_frames() == [0, 1, 2, 3]
    assert Path("out/many.voxelize.h5").exists()


@pytest.mark.usefixtures("quickly")
def test_a_bad_frame_fails_alone_and_its_part_is_whole_once_it_is_mended():
    write_groups(7, bad=[4])
    for written in (4, 0):
        done = cut(3)
        assert (done.code, done.json["written"], done.json["failed"]) == (1, written, 1)
        assert done.err.count("Error: ") == done.err.count("Error: Frame 4: ") == 1
        with pytest.raises(FileError, match="4 of the batch's 5 outputs are done: 1 failed"):
            stored_frames()
        assert stored_frames(incomplete=True) == [0, 1, 2, 3, 5, 6]
    write_groups(7)
    assert cut(3).code == 0
    assert [line["part"] for line in report(OUT)] == [[0, 3], [3, 6], [6, 7]]


@pytest.mark.usefixtures("quickly")
@pytest.mark.parametrize(("before", "step"), [(None, 3), (3, 3), (None, 1), (2, 7)])
@pytest.mark.parametrize("written", [0, 2])
def test_after_a_kill_another_cut_finishes(monkeypatch, before, step, written):
    def killed(batch, tasks, *_):
        for task in tasks[:written]:
            batch._recipe.run([task], calling(Device(None)), 1)

    write_groups(7)
    if before:
        cut(before)
    with monkeypatch.context() as patch:
        patch.setattr(Batch, "_work", killed)
        patch.setattr(Report, "compact", lambda *_, **__: None)
        cut(2 if before != 2 else 4)
    assert "pending" in {line["status"] for line in report(OUT)}
    assert cut(step).code == voxtool("verify out").code == 0
    assert stored_frames() == list(range(7))


@pytest.mark.usefixtures("quickly")
@pytest.mark.parametrize("before", [None, 1, 3, 5, 100])
@pytest.mark.parametrize("first", [0, 1])
def test_a_shard_of_another_cut_hides_no_frame(before, first):
    write_groups(11)
    if before:
        cut(before)
    assert cut(2, "--shard", f"{first}/2").code == 0
    assert voxtool("verify out").code == 1 or stored_frames() == list(range(11))
    assert cut(2, "--shard", f"{1 - first}/2").code == voxtool("verify out").code == 0
    assert stored_frames() == list(range(11))


@pytest.mark.usefixtures("quickly")
def test_a_huge_batch_number_fails_alone_before_any_part_is_made():
    np.save("stray.npy", np.int32([[0, 1, 1, 1], [2**31 - 2, 1, 1, 1]]))
    np.save("fine.npy", np.int32([[0, 1, 1, 1], [2, 1, 1, 1]]))
    command = "batch rulebook stray.npy fine.npy -o out --kernel 3 --subm --frames-per-file 2 --json"
    done = voxtool(command)
    assert (done.code, done.json["written"], done.json["failed"]) == (1, 2, 1)
    assert re.search("stray.npy: .*2,147,483,647 frames, of which only 2 .*\n.*--batch-column", done.err)
    assert "the limit is 1,048,576" in voxtool(command, "--frames 0:").err


@pytest.mark.parametrize(
    ("name", "text", "is_scan"),
    [
        ("1.txt", "0.5 1 2\n", True),
        ("scans/1.csv", "x,y,z\n-1e-3,2,.5\n", True),
        ("1.e57", "", True),
        ("1.h5.gz", "", True),
        ("0.e57", "", False),
        ("0.bin.gz", "", False),
        ("train.txt", "000001\n000002\n", False),
        ("scene0000_00.txt", "axisAlignment = 1 0 0 0\n", False),
        ("poses.txt", "1 0 0 0\n", False),
        ("label_2/0.txt", "Car 0.0 0 -1.5 587.0\n", False),
        ("oxts/data/0.txt", "49.0 8.4 112.9\n", False),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.filterwarnings("ignore:Skipped")
def test_what_may_be_a_scan_is_never_passed_over(name, text, is_scan, encoding):
    touch(f"d/0.bin d/{name}")
    Path("d", name).write_text(text, encoding)
    assert found("d", include=["*.bin"]) == "0.bin"
    if is_scan:
        assert re.search(f"d/{name} .*\n.*--include", refuse("batch voxelize d -o out", SIZE, code=2))
    else:
        assert found("d") == "0.bin"


def test_notes_beside_scans_that_are_text():
    for name in ("0.txt", "1.csv", "README.txt", "poses.txt"):
        touch(f"d/{name}")
        Path("d", name).write_text("1 0 0.5\n")
    with pytest.warns(VoxtoolWarning, match="README.txt, poses.txt"):
        assert found("d") == "0.txt 1.csv"
    Path("d/t_pose.txt").write_text("1 0 0.5\n")
    assert re.search(
        "t_pose.txt may be a scan.*\n.*--include", refuse("batch voxelize d -o out", SIZE, code=2)
    )
    os.renames("d/t_pose.txt", "poses/0.txt")
    assert len(find_inputs(["poses"])) == 1
