"""network, stats, presets, plot, info, verify and doctor, each through its command."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.helpers.running import read, refuse, succeed, voxtool, write
from voxtool.backends.device import choose_device
from voxtool.jobs import doctor

FEW = "--preset second-kitti --max-voxels 2000"


def test_network_from_points_or_their_voxels(samples, device):
    from_points = succeed("network points.h5", FEW, "-o a.h5", device)
    succeed("voxelize points.h5 --voxel-size .05 .05 .1 --range 0 -40 -3 70.4 40 1 --max-voxels 2000 -o v.h5")
    from_voxels = succeed("network v.h5 --preset second-kitti -o b.h5", device)
    assert from_points["layers"] == from_voxels["layers"]
    assert from_voxels["grid"] == from_points["grid"] == [41, 1600, 1408]
    assert [layer["name"] for layer in from_points["layers"]] == list(read("a.h5")["layers"])
    assert ("inverse" in read("a.h5"), "inverse" in read("b.h5")) == (True, False)
    assert succeed("verify a.h5 b.h5")["ok"]


def test_network_says_when_a_flag_had_no_effect(samples):
    assert "--max-voxels applies to points only" in refuse("network input.h5", FEW)
    summary = succeed("network input.h5 --preset second-kitti --max-points 3")
    assert "--max-points had no effect" in summary["warnings"][0]
    assert not succeed("network input.h5 --preset second-kitti --range 0 -40 -3 80 40 1 --force")["warnings"]


def test_a_printed_preset_is_a_config_and_an_edit_is_another_job(samples):
    assert "second-kitti" in voxtool("presets").out
    text = voxtool("presets second-kitti").out
    assert text == succeed("presets second-kitti")["toml"]
    Path("mine.toml").write_text(text)
    config = "network points.h5 --config mine.toml --max-voxels 2000"
    assert succeed(config)["layers"] == succeed("network points.h5", FEW, "-o preset.h5")["layers"]
    Path("mine.toml").write_text(text.replace("kernel = 3", "kernel = 5", 1))
    assert "--force" in refuse(config)
    assert "second-kitti" in refuse("presets third", code=2)


def test_stats_agree_with_network_and_a_bad_file_fails_alone(samples, device):
    Path("set").mkdir()
    shutil.copy("points.h5", "set")
    Path("set/bad.h5").touch()
    layers = succeed("network points.h5", FEW)["layers"]
    run = voxtool("stats set", FEW, "--json", device)
    assert run.code == 1
    assert "bad.h5" in run.err
    counted = [(layer["voxels"]["max"], layer["pairs"]["max"]) for layer in run.json["layers"]]
    assert counted == [(layer["voxels_out"], layer["pairs"]) for layer in layers]
    table = voxtool("stats set/points.h5", FEW, device)
    assert table.code == 0
    assert f"{layers[1]['pairs']:,}" in table.out


def test_plot():
    pytest.importorskip("matplotlib")
    succeed("rulebook", write("in.h5", coords=[[4, 4, 4]]), "--kernel 3")
    assert succeed("plot in.rulebook.h5 -o out.png")["output"] == "out.png"
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "job",
    [
        "rulebook duplicates.h5 --kernel 3 --merge --layout paddle",
        f"network points.h5 {FEW} --layout table",
        "voxelize points.h5 --voxel-size 1",
        "coalesce duplicates.h5",
        "nonzero volume.h5",
        "triu-indices 5 5",
    ],
)
def test_info_lists_every_kind_of_result(samples, job):
    summary = succeed(job, "-o out.h5")
    (result,) = succeed("info out.h5")["results"]
    text = voxtool("info out.h5").out
    assert result["kind"] == summary["command"]
    with h5py.File("out.h5") as file:
        for name in set(file) - {"layers", "block_checksums"}:
            assert f"{name} {list(file[name].shape)} " in " ".join(text.split())
    for book in summary.get("layers", [summary] if "kernel" in summary else []):
        assert f"{book['pairs']:,}" in text


def test_info_on_a_users_file_with_a_result_in_it(samples):
    reading = succeed("coalesce duplicates.h5 -o duplicates.h5::/merged")["source"]
    found = succeed("info duplicates.h5")
    assert [result["path"] for result in found["results"]] == ["/merged"]
    assert reading.endswith("/coords")
    assert "5,000 voxels" in found["contents"]["reading"]
    text = voxtool("info duplicates.h5").out
    assert all(part in text for part in ("/features", "5,000 voxels", "duplicates.h5::/merged"))
    assert "5,000" in voxtool("info duplicates.h5::/coords").out


def test_info_on_an_edited_result():
    succeed("rulebook", write("in.h5", coords=[[4, 4, 4]]), "--kernel 3 -o out.h5")
    with h5py.File("out.h5", "r+") as file:
        del file.attrs["kernel"]
    assert "out.h5" in refuse("info out.h5")


def test_info_on_other_formats_and_on_ambiguous_files():
    np.full((6, 5), 0.5, np.float32).tofile("scan.bin")
    assert "6 " in succeed("info scan.bin --width 5")["contents"]["reading"]
    write("two.h5", first=[[1, 2, 3]], second=[[1, 2, 3]])
    run = voxtool("info two.h5")
    assert run.code == 0
    assert "::" in run.out


def test_verify_fails_each_bad_file_alone():
    write("in.h5", coords=[[4, 4, 4], [4, 4, 5]])
    for name in ("good.h5", "bad.h5"):
        succeed("rulebook in.h5 --kernel 3 --subm -o", name)
    with h5py.File("bad.h5", "r+") as file:
        file["rulebook"][0, 0] ^= 1
    run = voxtool("verify bad.h5 absent.h5 in.h5 good.h5")
    assert run.code == 1
    assert [line.split()[1] for line in run.out.splitlines()] == ["FAILED", "FAILED", "FAILED", "ok"]
    assert "bad.h5: /rulebook" in run.err
    assert [file["ok"] for file in voxtool("verify bad.h5 good.h5 --json").json["files"]] == [False, True]
    quiet = voxtool("verify good.h5 -q")
    assert (quiet.code, quiet.out, quiet.err) == (0, "", "")


def test_doctor_agrees_with_the_automatic_choice():
    found = succeed("doctor")
    assert found["gpu_usable"] == (choose_device("auto").gpu is not None) == (found["problem"] is None)
    assert voxtool("doctor --device cuda").code == (not found["gpu_usable"])
    assert voxtool("doctor --device cuda:999").code == 1


def test_doctor_says_what_to_install(monkeypatch):
    monkeypatch.setattr(doctor, "find_spec", lambda name: name not in ("cupy", "matplotlib"))
    text = voxtool("doctor --device cuda:999").out
    assert "pip install '.[cuda1" in text
    assert "pip install '.[plot]'" in text


@pytest.mark.gpu
def test_doctor_notices_a_wrong_answer(monkeypatch):
    to_host = doctor.to_host
    monkeypatch.setattr(doctor, "to_host", lambda array: to_host(array) + (not isinstance(array, np.ndarray)))
    assert "wrong rulebook" in succeed("doctor")["problem"]


def test_info_takes_the_features_option():
    write("in.h5", coords=[[0, 1, 2]], colour=[0.5])
    assert "features from /colour" in succeed("info in.h5 --features /colour")["contents"]["reading"]


def test_info_gives_valid_json_for_attributes_that_are_not_finite():
    succeed("triu-indices 2 2 -o out.h5")
    with h5py.File("out.h5", "r+") as file:
        file.attrs["loss"] = [np.nan, np.inf, 0.5]
    assert succeed("info out.h5")["results"][0]["attrs"]["loss"] == ["nan", "inf", 0.5]
