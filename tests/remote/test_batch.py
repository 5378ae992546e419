"""Batches from bucket to bucket."""

import json
import os
import re
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import voxtool
from tests.helpers.batches import wait_until
from tests.helpers.running import refuse, start, succeed, voxtool as run
from voxtool.jobs.batch import lease
from voxtool.jobs.batch.inputs import find_inputs
from voxtool.jobs.batch.remote_report import RemoteReport
from voxtool.jobs.batch.report import ReportEntry
from voxtool.remote.paths import as_path

OUTPUTS = ["a/0.voxelize.h5", "a/1.voxelize.h5", "b/2.voxelize.h5"]


@pytest.fixture
def line(bucket):
    bucket.upload("scans")
    return f"batch voxelize {bucket}/scans -o {bucket}/out --device cpu --voxel-size 1"


def counts(line):
    summary = succeed(line)
    return summary["written"], summary["up_to_date"]


def test_bucket_to_bucket_and_again(bucket, line):
    process = start(line)
    assert process.wait() == 0, process.communicate()
    assert not list(Path(tempfile.gettempdir()).glob("*/*"))
    assert sum(bool(re.search(r"/1\.(npy|vox)", request)) for request in bucket.proxy.requests) == 3
    succeed("batch voxelize scans -o out --voxel-size 1")
    assert bucket.names("out") == [*OUTPUTS, "report.jsonl"]
    assert [bucket[f"out/{name}"] for name in OUTPUTS] == [Path("out", name).read_bytes() for name in OUTPUTS]
    assert json.loads(bucket["out/report.jsonl"].splitlines()[0])["input"] == f"{bucket}/scans/a/0.npy"
    assert (
        len(succeed(f"verify {bucket}/out")["files"]) == succeed(f"info {bucket}/out")["batch"]["done"] == 3
    )
    for folder, part in (("out", "coords"), ("out/a", "coords"), ("scans", "points")):
        ours, theirs = voxtool.frames(f"{bucket}/{folder}"), voxtool.frames(folder)
        assert [getattr(each, part).tolist() for each in ours] == [
            getattr(each, part).tolist() for each in theirs
        ]

    bucket.proxy.requests.clear()
    assert counts(line) == (0, 3)
    assert not [each for each in bucket.proxy.requests if re.match(r"PUT|.*/\d\.(npy|vox)", each)]
    assert "other options" in refuse(f"{line}.5")
    bucket["scans/a/0.npy"] = bucket["scans/b/2.npy"]
    bucket.client.rm_file(f"{bucket}/scans/b/2.npy")
    assert counts(line) == (1, 1)
    assert [len(frame.coords) for frame in voxtool.frames(f"{bucket}/out")] == [
        len(voxtool.load(f"out/{name}").coords) for name in OUTPUTS[:0:-1]
    ]


def test_an_output_that_appears_during_a_batch_is_left_alone(bucket, line):
    name = "out/a/0.voxelize.h5"
    bucket.proxy.before = lambda request: request.endswith("0.npy") and bucket.__setitem__(name, b"theirs")
    failed = run(line.replace("/scans", "/scans/*/0.npy"), "--json")
    assert (failed.code, failed.json["failed"], bucket[name]) == (1, 1, b"theirs")


def test_bad_inputs_and_foreign_outputs_fail_alone(bucket, line):
    bucket["scans/b/2.npy"], bucket["out/a/0.voxelize.h5"] = b"", b"mine"
    failed = run(line, "--json")
    assert (failed.code, failed.json["written"], failed.json["failed"]) == (1, 1, 2)
    assert bucket["out/a/0.voxelize.h5"] == b"mine"
    assert "2 failed" in run(f"verify {bucket}/out").err
    bucket.upload("scans")
    assert counts(f"{line} --force") == (2, 1)


def test_a_batch_resumes_after_its_server_died(bucket, line):
    bucket.proxy.dies_in = "PUT .*2.voxelize.h5"
    assert "The storage failed" in refuse(line)
    assert OUTPUTS[2] not in (whole := set(bucket.names("out")) & set(OUTPUTS))
    bucket.proxy.start()
    assert run(f"verify {bucket}/out").code == 1
    assert counts(line) == (3 - len(whole), len(whole))
    assert bucket.names("out") == [*OUTPUTS, "report.jsonl"]
    assert succeed(f"verify {bucket}/out")["ok"]


def test_a_rerun_removes_the_copies_that_a_kill_left(bucket, line):
    process = start(single := f"voxelize {bucket}/scans/a/0.npy --voxel-size 1")
    bucket.proxy.before = lambda request: request.startswith("PUT") and process.kill()
    process.communicate()
    assert list(Path(tempfile.gettempdir()).glob("*/*"))
    bucket.proxy.before = lambda request: None
    start(single).communicate()
    assert not list(Path(tempfile.gettempdir()).glob("*/*"))


def test_shards_share_a_folder(bucket, line):
    succeed(f"{line} --shard 0/3")
    assert "2 pending" in run(f"verify {bucket}/out").err
    shards = [start(f"{line} --shard {number}/3") for number in (1, 2)]
    assert [shard.communicate() and shard.returncode for shard in shards] == [0, 0]
    assert len(voxtool.frames(f"{bucket}/out")) == 3


def test_other_options_are_refused_while_a_batch_is_at_work(bucket, line):
    reached, go_on = threading.Event(), threading.Event()

    def hold_an_upload(request):
        if re.match(r"PUT .*/0\.vox", request) and not reached.is_set():
            reached.set()
            go_on.wait(120)

    bucket.proxy.before = hold_an_upload
    first = start(line)
    try:
        assert reached.wait(120)
        assert "Another batch, with other options" in refuse(f"{line}.5 --force")
    finally:
        go_on.set()
    assert first.wait() == 0, first.communicate()
    first.communicate()
    assert bucket.names("out") == [*OUTPUTS, "report.jsonl"]
    assert {frame.voxel_size for frame in voxtool.frames(f"{bucket}/out")} == {(1, 1, 1)}
    assert counts(f"{line}.5 --force") == (3, 0)


def test_a_lease_is_renewed_and_a_killed_batchs_ends(bucket, monkeypatch):
    leases, pending = f"{bucket}/out/.report.jsonl.running", [ReportEntry("in", "a.h5", "pending", job="old")]
    bucket["out/report.jsonl"] = pending[0].line()
    bucket["out/.report.jsonl.running/old.1"] = b"%d" % time.time()
    with pytest.raises(voxtool.FileError, match="Another batch"), ExitStack() as stack:
        stack.enter_context(RemoteReport(as_path(f"{bucket}/out")).running("new", pending))
    bucket["out/.report.jsonl.running/old.1"] = b"%d" % (time.time() - lease.SECONDS - 1)
    monkeypatch.setattr(lease, "SECONDS", 1)
    with RemoteReport(as_path(f"{bucket}/out")).running("new", pending):
        (ours,) = bucket.client.find(leases)
        first = bucket.client.cat_file(ours)
        wait_until(lambda: bucket.client.cat_file(ours) != first)
    assert not bucket.client.find(leases)


def test_no_line_is_lost_when_shards_write_at_once(bucket):
    def shard(number):
        report = RemoteReport(as_path(f"{bucket}/out"))
        for line in range(3):
            report.append([ReportEntry("input", f"{number}.{line}.h5", "done")], sync=True)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(shard, range(4)))
    assert len(bucket["out/report.jsonl"].splitlines()) == 12


def test_a_listing_of_several_pages(bucket):
    names = [f"{bucket}/many/{number:04}.bin" for number in range(1010)]
    bucket.client.pipe(dict.fromkeys(names, b""), batch_size=8)
    Path("list.txt").write_text("\n".join(names))
    for argument in (f"{bucket}/many", "@list.txt"):
        bucket.proxy.requests.clear()
        assert list(map(str, find_inputs([argument]))) == names
        assert any("continuation-token" in request for request in bucket.proxy.requests)
        assert len(bucket.proxy.requests) < 25


def test_a_search_finds_what_it_finds_locally(bucket):
    Path("scans/scene").mkdir()
    Path("scans/.hidden").mkdir()
    for name in ("scene/coord", "scene/color", ".hidden/3", "4"):
        np.save(f"scans/{name}", np.ones((2, 3)))
    Path("scans/a/list.md").write_text("Not a scan.")
    bucket.upload("scans")
    marker = f"{bucket}/scans/a/".removeprefix("s3://data/")  # Consoles mark a folder like this.
    bucket.client.call_s3("put_object", Bucket="data", Key=marker)
    for pattern in ("", "/", "/*", "/**", "/**/*.npy", "/*/[01].npy", "/?/", "/scene", "/a/../b", "/.h*"):
        found = [str(each).removeprefix(f"{bucket}/") for each in find_inputs([f"{bucket}/scans{pattern}"])]
        expected = [str(each) for each in find_inputs([f"scans{pattern}"])]
        assert list(map(os.path.normpath, found)) == list(map(os.path.normpath, expected)), pattern
    assert "different kinds of storage" in refuse(
        f"batch voxelize scans {bucket}/scans -o o --voxel-size 1", code=2
    )


def test_tiles(bucket):
    bucket.upload(scan := "scans/a/0.npy")
    options = "--voxel-size 1 --kernel 3 --subm --tile 16"
    line = f"batch rulebook {bucket}/{scan} -o {bucket}/out {options}"
    written, _ = counts(f"batch rulebook {scan} -o out {options}")
    assert [counts(line), counts(line)] == [(written, 0), (0, written)]
    assert bucket.names("out") == sorted(os.listdir("out"))
    assert all(bucket[str(file)] == file.read_bytes() for file in Path("out").glob("*.h5"))


def test_outputs_inside_the_inputs_and_parts(bucket):
    np.save("drive.npy", np.random.default_rng(0).random((4, 50, 3)) * 9)
    bucket.upload("drive.npy")
    line = f"batch voxelize {bucket} -o {bucket}/out/ --voxel-size 1 --frames-per-file 2"
    assert [counts(line), counts(line)] == [(2, 0), (0, 2)]
    assert len(voxtool.frames(f"{bucket}/out")) == 4
