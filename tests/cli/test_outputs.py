"""Where results go, what may be replaced, and that the bytes depend on the input and the options alone."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.running import read, refuse, succeed, voxtool, write, write_link
from voxtool.jobs.job import Job
from voxtool.jobs.rulebook import RulebookJob

JOBS = [
    "rulebook duplicates.h5 --kernel 3 --subm --merge",
    "rulebook duplicates.h5 --kernel 3 --stride 2 --merge --shift --layout paddle --compress gzip",
    "rulebook duplicates.h5 --kernel 2 --stride 2 --transposed --merge --layout spconv",
    "rulebook points.h5 --kernel 3 --voxel-size 2 --layout table",
    "network points.h5 --preset second-kitti --max-voxels 2000",
    "voxelize points.h5 --voxel-size 1 --max-points 4",
    "coalesce duplicates.h5 --reduce mean",
    "nonzero volume.h5 --values",
    "triu-indices 300 200 --offset -3",
]


@pytest.mark.parametrize("job", JOBS)
def test_every_device_and_run_writes_the_same_bytes(samples, device, job):
    succeed(job, "-o out.h5 --device cpu")
    first = Path("out.h5").read_bytes()
    succeed(job, "-o out.h5", device)
    assert Path("out.h5").read_bytes() == first


def test_folders_and_spellings_leave_no_trace(tmp_path):
    Path("far").mkdir()
    write("in.h5", points=[[0.5, 1.5, 2.5]])
    np.save("extra.npy", [[7.0]])
    for name in ("in.h5", "extra.npy"):
        shutil.copy(name, "far")
    succeed("rulebook in.h5 --kernel 3 --subm --voxel-size 1 --features extra.npy")
    far = tmp_path / "far"
    options = "--kernel 3,3,3 --subm --stride 1 --padding 5 --voxel-size 1 1 1 --axes zyx --features"
    succeed("rulebook", far / "in.h5", options, far / "extra.npy")
    assert (far / "in.rulebook.h5").read_bytes() == Path("in.rulebook.h5").read_bytes()


@pytest.fixture
def no_work(monkeypatch):
    def forbid(name):
        owner = RulebookJob if name == "read" else Job
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail(f"{name} ran"))

    return forbid


def test_only_the_same_job_rewrites_an_output(no_work):
    write("in.h5", coords=[[4, 4, 4]])
    write("other.h5", coords=[[4, 4, 4]])
    Path("notes.txt").write_text("mine")
    succeed("rulebook in.h5 --kernel 3 -o out.h5")
    write("in.h5", coords=[[4, 4, 4], [5, 5, 5]])
    assert succeed("rulebook in.h5 --kernel 3 3 3 -o out.h5")["voxels_in"] == 2
    succeed("rulebook in.h5 --kernel 1 -o out.h5 --force")

    no_work("compute")
    assert "other options (kernel [1, 1, 1])" in refuse("rulebook in.h5 --kernel 3 -o out.h5")
    assert "made from in.h5" in refuse("rulebook other.h5 --kernel 1 -o out.h5")
    assert "--force" in refuse("coalesce in.h5 -o out.h5")
    assert "--force" in refuse("rulebook in.h5 --kernel 3 -o notes.txt")
    assert "--force" in refuse("rulebook in.h5 --kernel 3 -o other.h5")


@pytest.mark.parametrize("output", ["in.h5", "in.h5::/coords", "link.h5", "extra.h5", "extra.h5::/features"])
def test_not_even_force_replaces_an_input(no_work, output):
    write("in.h5", coords=[[4, 4, 4]])
    write("extra.h5", features=[1.0])
    Path("link.h5").symlink_to("in.h5")
    no_work("compute")
    message = refuse("rulebook in.h5 --kernel 3 --features extra.h5 --force -o", output)
    assert "would replace the input" in message


@pytest.mark.parametrize("output", ["missing/out.h5", "folder", "in.h5/out.h5"])
def test_an_impossible_output_is_refused_before_reading(no_work, output):
    write("in.h5", coords=[[4, 4, 4]])
    Path("folder").mkdir()
    no_work("read")
    assert output in refuse("rulebook in.h5 --kernel 3 -o", output)


@pytest.mark.parametrize("job", ["rulebook in.h5 --kernel 3", "nonzero in.h5::/coords"])
def test_a_result_can_join_its_input(job):
    write("in.h5", coords=[[4, 4, 4]])
    for _ in range(2):
        assert succeed(job, "-o in.h5::/result")["source"] == "in.h5::/coords"
    assert read("in.h5")["coords"].tolist() == [[4, 4, 4]]
    assert read("in.h5", "result")["kind"] == job.split()[0]


def test_the_default_output_stands_beside_the_input():
    Path("far").mkdir()
    write("far/scan.v2.h5", coords=[[4, 4, 4]])
    assert succeed("coalesce far/scan.v2.h5::/coords")["output"] == "far/scan.v2.coalesce.h5"
    assert read("far/scan.v2.coalesce.h5")["source"] == "scan.v2.h5::/coords"


@pytest.mark.parametrize("kind", ["external", "virtual"])
def test_the_files_behind_an_input_are_never_replaced(kind):
    write("data.h5", coords=[[0, 1, 2]])
    write_link("middle.h5", kind, "data.h5", (1, 3))
    write_link("in.h5", kind, "middle.h5", (1, 3))
    for output in ("data.h5", "data.h5::/coords"):
        assert "would replace the input" in refuse("rulebook in.h5 --kernel 1 --force -o", output)


@pytest.mark.parametrize("source", ["room", "points.npy --features room::/color"])
def test_the_arrays_of_a_scene_are_never_replaced(source):
    Path("room").mkdir()
    for name in ("room/coord", "room/color", "points"):
        np.save(name, np.full((5, 3), 0.5))
    for output in ("room/coord.npy", "room/color.npy"):
        assert "would replace the input" in refuse("voxelize", source, "--voxel-size 1 --force -o", output)


def test_a_network_file_is_never_replaced(samples):
    Path("net.toml").write_text(voxtool("presets second-kitti -q").out)
    assert "would replace the input" in refuse("network input.h5 --config net.toml -o net.toml --force")
