"""Tiles resume, shard and spread like files, and leave no scratch."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import voxtool
from tests.helpers.batches import contents, report, started, versions, wait_until
from tests.helpers.running import ROOT, refuse, succeed, voxtool as run
from tests.helpers.terrain import CORNER, terrain, write_terrain
from voxtool.jobs.scenes import scratch, survey
from voxtool.parallel import Processes
from voxtool.store.safe import replacing

BATCH = "batch rulebook a.npy --voxel-size 1 --kernel 3 --subm --device cpu"
TILED = f"{BATCH} --tile 16"
OUT = Path("out")


@pytest.fixture
def expected():
    write_terrain("a.npy")
    assert succeed(TILED, "-o unbroken")["written"] == 9
    return contents(Path("unbroken"))


@pytest.fixture
def passes(monkeypatch):
    """Gains an item each time that a scene is read."""
    found, read = [], survey.read_pieces
    monkeypatch.setattr(
        survey, "read_pieces", lambda *given, **named: found.append(1) or read(*given, **named)
    )
    return found


def test_the_input_is_read_three_times_for_any_number_of_tiles_and_not_at_all_once_done(passes):
    write_terrain("a.npy")
    assert (succeed(BATCH, "--tile 5 -o out")["written"], len(passes)) == (64, 3)
    assert (succeed(BATCH, "--tile 5 -o out")["up_to_date"], len(passes)) == (64, 3)


def test_a_rerun_does_only_what_is_missing_or_changed(expected):
    succeed(TILED, "-o out")
    Path("out/a.tile0_1_1.rulebook.h5").unlink()
    assert succeed(TILED, "-o out")["written"] == 1
    assert contents(OUT) == expected
    points, before = terrain(), versions(OUT)
    points[np.argmin(points[:, :2].sum(axis=1)), 3] += 1
    np.save("a.npy", points)
    succeed(TILED, "-o out")
    assert [name for name, now in versions(OUT).items() if now != before[name]] == ["a.tile0_0_0.rulebook.h5"]


def test_tiles_that_a_scene_has_lost_leave_the_report(expected):
    points = terrain()
    np.save("a.npy", points[points[:, 0] < CORNER[0] + 16])
    succeed(TILED, "-o unbroken")
    assert len(voxtool.frames("unbroken")) == 3


def test_shards(expected):
    for shard in range(3):
        assert run("verify out").code == 1
        assert succeed(TILED, f"-o out --shard {shard}/3")["written"] == 3
        assert len(report(OUT)) == 9
    assert contents(OUT) == expected
    succeed("verify out")


@pytest.mark.parametrize("flags", ["", "--tile 20", "--tile 16 --halo 2", "--tile 16 --xyz none"])
def test_another_cut_needs_force_and_then_replaces_the_first(expected, flags):
    assert "--force" in refuse(*f"{BATCH} -o unbroken {flags}".split())
    written = succeed(*f"{BATCH} -o unbroken --force {flags}".split())["written"]
    assert len(voxtool.frames("unbroken")) == written
    assert "--force" in refuse(TILED, "-o unbroken")
    succeed(TILED, "-o unbroken --force")
    assert [line["output"] for line in report(Path("unbroken"))] == sorted(expected)


def test_a_bad_scene_fails_alone_until_it_is_mended(expected):
    Path("b.npy").write_bytes(Path("a.npy").read_bytes()[:-9])
    assert run(TILED, "-o out b.npy").code == 1
    assert (contents(OUT), report(OUT)[-1]["status"]) == (expected, "failed")
    shutil.copy("a.npy", "b.npy")
    assert succeed(TILED, "-o out b.npy")["written"] == 9
    assert len(voxtool.frames("out")) == 18


def test_a_scene_that_changes_between_passes_fails(expected, monkeypatch):
    fill = scratch.Scratch.fill
    with monkeypatch.context() as patch:
        changed = terrain() + np.array([0, 0, 0, 1, 0])
        patch.setattr(scratch.Scratch, "fill", lambda *given: np.save("a.npy", changed) or fill(*given))
        assert "changed while" in run(TILED, "-o out").err
    assert not contents(OUT)


def test_a_full_disk_leaves_no_scratch(expected, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", full)
        assert "The disk is full" in run(TILED, "-o out").err
    assert not contents(OUT)
    succeed(TILED, "-o out")
    assert contents(OUT) == expected


@pytest.mark.parametrize("rerun", ["--tile 16", "--tile 20 --force"])
def test_a_rerun_removes_the_scratch_of_a_killed_batch(expected, rerun):
    OUT.mkdir()
    with replacing(OUT / min(expected)) as held:  # The batch waits for this writer.
        held.wanted = False
        with started("voxtool", *TILED.split(), "-o", "out", env=os.environ | {"PYTHONPATH": str(ROOT)}):
            wait_until(lambda: list(OUT.glob(".*-tiles")))
            succeed(
                BATCH, "--tile 16 -o out --shard 8/9"
            )  # Another batch leaves it alone while it is in use.
            assert list(OUT.glob(".*-tiles"))
    succeed(BATCH, rerun, "-o out")
    assert not list(OUT.glob(".*voxtool-[lt][ei]*"))
    assert "force" in rerun or contents(OUT) == expected


@pytest.mark.parametrize("flags", ["--compress none", "--workers 2"])
def test_other_processes_write_the_same_bytes(expected, monkeypatch, flags):
    if "workers" in flags:
        pytest.importorskip("distributed")
    monkeypatch.setattr("voxtool.cli.batch.Processes", Processes)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    succeed(TILED, "-o out", flags)
    assert contents(OUT) == expected
