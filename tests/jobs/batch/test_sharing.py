"""An output folder that uploaders, other datasets and other batches also use."""

import errno
import fcntl
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tests.helpers.batches import contents, report, versions, write_frame, write_frames
from voxtool.backends.device import Device
from voxtool.core.errors import FileError
from voxtool.core.progress import listening
from voxtool.jobs.batch import lease
from voxtool.jobs.batch.report import Report, ReportEntry
from voxtool.jobs.batch.run import Batch
from voxtool.jobs.batch.task import Recipe
from voxtool.jobs.rulebook import RulebookJob
from voxtool.parallel import InProcess

JOB, OTHER = RulebookJob(kernel=(3,), subm=True), RulebookJob(kernel=(1,))


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["training/0.h5", "training/1.h5", "testing/0.h5", "testing/2.h5"]):
        write_frame(tmp_path / name, seed)
    return tmp_path / "out"


def finish(batch, tick=lambda: None):
    batch.run(InProcess(Device(None)), tick)
    return batch.progress.written, batch.progress.up_to_date, batch.progress.failed


def run(folder, out, job=JOB, **options):
    return finish(Batch(Recipe(job, out, **options), [folder]))


def test_an_output_that_is_taken_away_harms_no_other(tmp_path, out):
    class Uploaded(Recipe):
        def settle(self, value):
            if (name := value[0].output).startswith("drive0"):
                shutil.move(out / name, tmp_path / "uploaded")
            return super().settle(value)

    write_frames(tmp_path / "in", 10)
    (tmp_path / "uploaded").mkdir()
    assert finish(Batch(Uploaded(JOB, out), ["in"])) == (10, 0, 0)
    assert len(contents(out)) == len(contents(tmp_path / "uploaded")) == 5
    assert run("in", out) == (5, 5, 0)


def test_a_failed_sync_removes_only_its_own_file(out, monkeypatch):
    def fsync(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("/0.rulebook.h5"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fsync)
    assert run("training", out) == (1, 0, 1)
    assert list(contents(out)) == ["1.rulebook.h5"]


@pytest.mark.parametrize(("job", "with_report"), [(JOB, True), (JOB, False), (OTHER, False)])
def test_another_dataset_with_the_same_names_needs_force(out, job, with_report):
    run("training", out)
    first = contents(out)
    if not with_report:
        (out / "report.jsonl").unlink()
    assert [run("testing", out, job) for _ in range(2)] == [(1, 0, 1), (0, 1, 1)]
    assert contents(out).items() >= first.items()
    error = report(out)[0]["error"]
    assert "--force" in error
    assert ("training/0.h5" in error) == with_report
    assert run("testing", out, job, force=True) == (1, 1, 0)
    assert run("training/0.h5", out, job) == (0, 0, 1)


def test_a_moved_dataset_stays_up_to_date_and_then_follows_its_changes(tmp_path, out):
    run("training", out)
    before = versions(out)
    os.rename("training", "moved")
    assert run("moved", out) == (0, 2, 0)
    assert versions(out) == before
    os.symlink("moved", "link")
    write_frame(tmp_path / "moved/0.h5", seed=9)
    assert run("link", out) == (1, 1, 0)


def test_an_input_that_failed_for_a_while_still_owns_its_output(tmp_path, out):
    run("training", out)
    (tmp_path / "training/0.h5").write_text("junk")
    assert run("training", out) == (0, 1, 1)
    write_frame(tmp_path / "training/0.h5", seed=9)
    assert run("training", out) == (1, 1, 0)


def test_other_options_are_refused_while_a_batch_is_at_work_on_those_outputs(out):
    def meanwhile():
        with pytest.raises(FileError, match="Another batch, with other options"):
            run("training", out, OTHER, force=True)
        assert run("testing/2.h5", out, OTHER)[2] == 0

    assert finish(Batch(Recipe(JOB, out), ["training"]), meanwhile) == (2, 0, 0)
    assert run("training", out, OTHER, force=True) == (2, 0, 0)


@pytest.mark.parametrize(
    ("folder", "job", "counts"), [("training", OTHER, (0, 0, 2)), ("testing", JOB, (1, 0, 1))]
)
def test_what_another_job_wrote_since_the_batch_began_is_left(out, folder, job, counts):
    late = Batch(Recipe(job, out), [folder])
    run("training", out)
    first = contents(out)
    assert finish(late) == counts
    assert contents(out).items() >= first.items()


@pytest.mark.parametrize(("job", "counts"), [(JOB, (0, 1, 0)), (OTHER, (0, 0, 1))])
def test_an_output_that_appears_while_it_is_computed_is_judged_again(tmp_path, out, job, counts):
    @dataclass(frozen=True, kw_only=True)
    class Overtaken(RulebookJob):
        def compute_through(self, loaded, call, **options):
            shutil.copy(tmp_path / "theirs/0.rulebook.h5", out)
            return super().compute_through(loaded, call, **options)

    run("training/0.h5", tmp_path / "theirs", job)
    assert run("training/0.h5", out, Overtaken(kernel=(3,), subm=True)) == counts
    assert contents(out) == contents(tmp_path / "theirs")


@pytest.fixture
def local_locks(monkeypatch):
    """As if each holder of a lease were on a machine of its own, whose locks no other sees."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(lease, "this_machine", lambda: os.urandom(8))


@pytest.mark.usefixtures("local_locks")
def test_shards_lose_no_line_where_locks_are_local(tmp_path):
    def shard(number):
        for index in range(25):
            Report(tmp_path).append([ReportEntry("in", f"{number}/{index}", "done")])
            if index % 3 == number % 3:
                Report(tmp_path).compact()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(shard, range(4)))
    assert len(report(tmp_path)) == len(Report(tmp_path).read()) == 100


def test_a_dead_batchs_lease_ends_at_once_here_and_by_its_age_elsewhere(tmp_path):
    path, waits = tmp_path / "lease", []

    def grow_old(task, *_):
        waits.append(task)
        os.utime(path, (time.time() - lease.SECONDS - 1,) * 2)

    for machine, expected in ((lease.this_machine(), 0), (b"another", 1)):
        path.write_bytes(machine)
        with listening(grow_old), lease.holding(path):
            assert lease.is_held(path)
        assert (len(waits), path.exists()) == (expected, False)
