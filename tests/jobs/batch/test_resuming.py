"""Resuming and failing, through the same processes for each device, as starting them is the slow part."""

import errno
import os
import shutil
import signal
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.helpers.batches import (
    children,
    contents,
    is_running,
    report,
    versions,
    wait_until,
    write_frame,
    write_frames,
)
from tests.helpers.faulty_job import FaultyJob
from voxtool.backends.device import choose_device
from voxtool.core.errors import FileError
from voxtool.inputs import ReadOptions
from voxtool.inputs.address import Address
from voxtool.jobs.batch.report import Report
from voxtool.jobs.batch.run import Batch
from voxtool.jobs.batch.task import Recipe
from voxtool.jobs.intake import Intake
from voxtool.jobs.network import NetworkJob
from voxtool.jobs.rulebook import RulebookJob
from voxtool.jobs.run import run_job
from voxtool.parallel import Processes
from voxtool.store.safe import DiskFullError

JOB = RulebookJob(kernel=(3,), subm=True)
FAULTY = FaultyJob(kernel=(3,), subm=True)


@pytest.fixture(scope="module")
def processes(backend):
    with Processes(choose_device(backend.name), cores=2) as processes:
        yield processes


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def frames(tmp_path):
    return write_frames(tmp_path / "in", 4)


@pytest.fixture
def run(processes, tmp_path, out):
    """Runs a batch, and returns how many files were (written, up to date, failed)."""

    def run(job=JOB, tick=lambda: None, **options):
        batch = Batch(Recipe(job, out, **options), [str(tmp_path / "in")])
        batch.run(processes, tick)
        return batch.progress.written, batch.progress.up_to_date, batch.progress.failed

    return run


def unmark(out):
    """Make the report what it is when a run dies before its first sync."""
    Report(out).append(
        type(entry)(entry.input, entry.output, "pending", owned=True) for entry in Report(out).read().values()
    )


def test_outputs_of_all_sizes_equal_single_runs(run, tmp_path, out):
    sizes = [1, 9000, 0, 300, 13000, 2]
    inputs = [write_frame(tmp_path / "in" / f"{i}.h5", i, voxels) for i, voxels in enumerate(sizes)]
    assert run() == (len(sizes), 0, 0)
    for path in inputs:
        run_job(JOB, Address(path), Address(tmp_path / "single.h5"), "cpu", force=True)
        assert (out / f"{path.stem}.rulebook.h5").read_bytes() == (tmp_path / "single.h5").read_bytes()


def test_a_rerun_reads_nothing(run, frames, out):
    run()
    assert Batch(Recipe(JOB, out), [str(frames[0].parents[1])]).tasks == []
    assert run() == (0, 4, 0)
    assert [line["status"] for line in report(out)] == ["done"] * 4


def test_a_rerun_does_what_is_missing_new_or_changed(run, frames, out):
    run()
    before = versions(out)
    (out / "drive0/0000.rulebook.h5").unlink()
    status = frames[1].stat()
    write_frame(frames[1], seed=99)
    os.utime(frames[1], ns=(status.st_atime_ns, status.st_mtime_ns))
    assert frames[1].stat().st_size == status.st_size
    frames[2].touch()
    write_frame(frames[0].with_name("new.h5"), seed=100)
    assert run() == (3, 2, 0)
    assert {name[:4] for name, version in versions(out).items() if before.get(name) == version} == {
        "0002",
        "0003",
    }


def test_other_options_need_force_and_another_compression_does_not(run, frames, out):
    run()
    first, lines = contents(out), report(out)
    with pytest.raises(FileError, match=r"other options \(mode .*\n.*--force"):
        run(RulebookJob(kernel=(3,)))
    assert (contents(out), report(out)) == (first, lines)
    assert run(RulebookJob(kernel=(3, 3, 3), subm=True)) == (0, 4, 0)
    assert run(RulebookJob(kernel=(3,)), force=True) == (4, 0, 0)
    (out / "report.jsonl").unlink()
    assert run() == (0, 0, 4)
    assert run(force=True) == (4, 0, 0)
    assert run(compress="gzip") == (4, 0, 0)
    assert run(compress="gzip") == (0, 4, 0)
    assert run() == (4, 0, 0)
    assert contents(out) == first


def test_an_edited_network_file_is_other_options(run, frames, tmp_path):
    def job(kernel):
        (tmp_path / "net.toml").write_text(
            f'[[layers]]\nname = "a"\nmode = "submanifold"\nkernel = {kernel}\n'
        )
        return NetworkJob(config=str(tmp_path / "net.toml"))

    assert [run(job(3)), run(job(3))] == [(4, 0, 0), (0, 4, 0)]
    with pytest.raises(FileError, match="other options"):
        run(job(1))
    assert run(job(1), force=True) == (4, 0, 0)


def test_a_changed_features_file_outdates_everything(run, frames, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = RulebookJob(kernel=(3,), subm=True, intake=Intake(ReadOptions(features="features.npy")))
    for width in (1, 2):
        np.save("features.npy", np.ones((200, width), np.float32))
        assert run(job) == (4, 0, 0)
        assert run(job) == (0, 4, 0)


def test_without_the_report_whole_outputs_are_kept(run, frames, out):
    run()
    before = versions(out)
    (out / "report.jsonl").unlink()
    assert run() == (0, 4, 0)
    assert versions(out) == before


def test_what_a_power_cut_leaves_of_unmarked_files_is_redone(run, tmp_path, out):
    write_frames(tmp_path / "in", 7)
    run()
    whole = contents(out)
    unmark(out)
    damages = [
        lambda data: b"",
        lambda data: bytes(len(data)),
        lambda data: data[: len(data) // 2],
        lambda data: data[:4096] + bytes(len(data) - 4096),
        lambda data: data[:1024] + bytes(1024) + data[2048:],
        lambda data: data[: (at := data.rindex(b"GCOL") + 40)] + bytes(512) + data[at + 512 :],
    ]
    for name, damage in zip(whole, damages, strict=False):
        (out / name).write_bytes(damage(whole[name]))
    (out / name).with_name(f".{Path(name).name}.voxtool-tmp").write_text("left by a killed writer")
    assert run() == (6, 1, 0)
    assert contents(out) == whole


def test_files_that_the_batch_did_not_make_are_replaced_only_by_force(run, frames, out):
    (out / "drive0").mkdir(parents=True)
    (out / "drive0/0000.rulebook.h5").write_bytes(frames[0].read_bytes()[:1000])
    assert run() == (3, 0, 1)
    (out / "drive1/0001.rulebook.h5").write_text("notes")
    shutil.copy(frames[2], out / "drive0/0002.rulebook.h5")
    with h5py.File(out / "drive1/0003.rulebook.h5", "a") as file:
        file["labels"] = [1, 2]
    theirs = contents(out)
    write_frame(frames[3], seed=99)
    assert run() == (0, 0, 4)
    assert contents(out) == theirs
    assert all("--force" in line["error"] for line in report(out))
    assert run(force=True)[2] == 0


def test_bad_files_fail_alone_and_are_tried_again(run, frames, out):
    frames[0].write_bytes(b"junk")
    with h5py.File(frames[1], "w") as file:
        file["coords"] = np.zeros((2, 4), np.int32)
    write_frame(frames[0].with_name("bug.h5"), 0)
    assert run(FAULTY) == (2, 0, 3)
    errors = {Path(line["input"]).name: line["error"] for line in report(out) if line["status"] == "failed"}
    assert "HDF5" in errors["0000.h5"]
    assert "--merge" in errors["0001.h5"]
    assert "KeyError" in errors["bug.h5"]
    assert all(name in error for name, error in errors.items())
    assert len(contents(out)) == 2
    write_frame(frames[0], 0)
    assert run(FAULTY) == (1, 2, 2)


def test_a_file_that_kills_its_process_fails_alone(run, frames, out):
    for name in ("0-crash-always.h5", "0-crash-once.h5"):
        write_frame(frames[0].with_name(name), 0)
    assert run(FAULTY) == (5, 0, 1)
    (failed,) = (line for line in report(out) if line["status"] == "failed")
    assert "crash-always" in failed["input"]
    assert "died" in failed["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="forks only on Linux")
def test_no_file_fails_because_the_workers_leader_was_killed(frames, out):
    others = set(children(os.getpid()))
    with Processes("cpu", cores=2) as processes:
        Batch(Recipe(JOB, out), list(map(str, frames[1:]))).run(processes)
        (leader,) = set(children(os.getpid())) - others
        workers = children(leader)
        os.kill(leader, signal.SIGKILL)
        wait_until(lambda: not children(leader))
        (batch := Batch(Recipe(JOB, out), [str(frames[0])])).run(processes)
    assert (batch.progress.written, batch.progress.failed) == (1, 0)
    wait_until(lambda: not any(map(is_running, workers)))


def test_a_full_disk_stops_the_run_and_what_was_written_counts(run, tmp_path, out):
    frames = write_frames(tmp_path / "in", 12)
    write_frame(frames[0].with_name("no-space.h5"), 0)
    with pytest.raises(DiskFullError, match="of 13 files are done"):
        run(FAULTY)
    statuses = [line["status"] for line in report(out)]
    assert set(statuses) == {"done", "pending"}
    assert statuses.count("done") >= 5
    assert sum(run(FAULTY)[:2]) == 13


def test_stopping_in_mid_write_leaves_no_file_and_no_process(run, processes, tmp_path, out):
    def stop_once_writing():
        if list(out.glob(".*.h5.voxtool-tmp")):
            raise KeyboardInterrupt

    processes.close()
    others = set(children(os.getpid()))
    write_frame(tmp_path / "in" / "hang.h5", 0)
    with pytest.raises(KeyboardInterrupt):
        run(FAULTY, stop_once_writing)
    assert contents(out) == {}
    assert [line["status"] for line in report(out)] == ["pending"]
    assert set(children(os.getpid())) <= others


def test_a_file_is_synced_before_it_is_marked_done(run, frames, out, monkeypatch):
    real_fsync, marks_at_sync = os.fsync, {}

    def fsync(descriptor):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        if path.suffix == ".h5":
            marks_at_sync[path.name] = Report(out).read()[str(path.relative_to(out))].status
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    run()
    assert marks_at_sync == dict.fromkeys(versions(out), "pending")


def test_a_file_whose_sync_failed_is_not_trusted(run, frames, out, monkeypatch):
    def fail(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".h5"):
            raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        code = errno.EIO
        assert run() == (0, 0, 4)
        assert contents(out) == {}
        code = errno.ENOSPC
        with pytest.raises(DiskFullError, match="0 of 4 files are done"):
            run()
    assert sum(run()[:2]) == len(contents(out)) == 4
