"""The command, in real processes."""

import json
import os
import pty
import signal
import subprocess
import time
from contextlib import ExitStack, suppress

import h5py
import numpy as np
import pytest

from tests.helpers.batches import (
    CPU,
    SUBM,
    children,
    contents,
    report,
    started,
    versions,
    wait_until,
    write_frames,
)
from tests.helpers.results import read_with_h5py
from tests.helpers.running import voxtool, write, write_link


def write_inputs(folder, kind):
    folder.mkdir()
    for seed in range(3):
        rng = np.random.default_rng(seed)
        with h5py.File(folder / f"{seed}.h5", "w") as file:
            if kind == "points":
                file["points"] = rng.uniform(0, 1, (400, 4)).astype(np.float32)
            elif kind == "frames":
                file["points"] = rng.uniform(0, 1, (2, 400, 4)).astype(np.float32)
            elif kind == "volume":
                file["cells"] = rng.integers(0, 2, (9, 10, 11)) * rng.random((9, 10, 11))
            else:
                file["coords"], file["features"] = rng.integers(0, 9, (400, 3)), rng.random((400, 2))


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("frames", "network --preset second-kitti --compress gzip"),
        ("rows", "rulebook --kernel 3 3 3 --stride 2 --merge --layout paddle"),
        ("points", "rulebook --kernel 3 --subm --voxel-size 0.1 --layout table --compress zstd"),
        ("points", "network --preset second-kitti"),
        ("points", "network --preset second-kitti --compress gzip"),
        ("points", "network --preset second-kitti --compress gzip --layout pairs --capacity 4000"),
        ("rows", "rulebook --kernel 3 3 3 --merge --layout paddle --compress zstd"),
        ("points", "voxelize --voxel-size 0.1 --range -1 -1 -1 1 1 1 --max-points 2"),
        ("rows", "coalesce --reduce max --compress gzip"),
        ("volume", "nonzero --values"),
    ],
)
def test_every_command_writes_what_a_single_run_writes(backend, tmp_path, kind, line):
    if "zstd" in line:
        pytest.importorskip("zstandard")
    (command, *options), folder = line.split(), tmp_path / "in"
    write_inputs(folder, kind)
    done = voxtool(
        "batch", command, *options, folder, "-o", tmp_path / "out", "--device", backend.name, "--json"
    )
    assert (done.code, done.json["written"]) == (0, 3), done.err
    assert done.json["devices"] == [{"cpu": "cpu", "cuda": "cuda:0"}[backend.name]]
    for path in sorted(folder.iterdir()):
        assert voxtool(command, path, *options, *CPU).code == 0
    found, expected = contents(tmp_path / "out"), {k: v for k, v in contents(folder).items() if command in k}
    if backend.name == "cuda" and "gzip" in line:  # A GPU deflates in its own way.
        found = {name: read_with_h5py(tmp_path / "out" / name) for name in found}
        expected = {name: read_with_h5py(folder / name) for name in expected}
    assert found == expected


def test_a_failed_file_is_named_as_typed_and_gives_exit_code_1(tmp_path):
    write_frames(tmp_path, 2)
    (tmp_path / "[red]\x1b[2J.h5").write_text("junk")
    for counts in ("2 written, 0 up to date, 1 failed", "0 written, 2 up to date, 1 failed"):
        done = voxtool("batch", "rulebook", tmp_path, "-o", tmp_path / "out", *SUBM, *CPU)
        assert done.code == 1
        assert counts in done.out
        assert "files to do" in done.err
        assert r"[red]\x1b[2J.h5" in done.err
    assert sorted(line["status"] for line in report(tmp_path / "out")) == ["done", "done", "failed"]


def test_only_the_first_warnings_are_printed(tmp_path):
    write_frames(tmp_path / "in", 12)
    for command, rest in (
        (("batch network -o", tmp_path / "out"), "in the report"),
        (("stats",), "not shown"),
    ):
        done = voxtool(*command, tmp_path / "in", "--preset second-kitti --max-points 2 --shift -q", *CPU)
        assert (done.code, done.err.count("had no effect")) == (0, 10)
        assert done.err.endswith(f"2 more warnings are {rest}.\n")


def test_a_warning_is_shown_even_when_quiet_and_kept_in_the_report(backend, tmp_path):
    write_inputs(tmp_path / "in", "points")
    given, out = tmp_path / "in" / "0.h5", tmp_path / "out"
    done = voxtool(
        "batch voxelize", given, "-o", out, "--voxel-size 1 --range 5 5 5 6 6 6 -q --device", backend.name
    )
    assert (done.code, done.out) == (0, "")
    assert done.err.startswith(f"Warning: {given}:")
    assert done.err.count("0.h5") == len(report(out)[0]["warnings"]) == 1


@pytest.mark.parametrize(
    "flags",
    ["--shard 2/2", "--shard 1", "--shard -1/2", "--shard 0/0", "--workers 0", "--workers 1 --scheduler x",
     "--stride 2", "--device tpu", "--device tpu --workers 1", "drive0/0000.npy"],
)  # fmt: skip
def test_bad_usage_is_refused_before_any_work(tmp_path, monkeypatch, flags):
    if flags.endswith("--workers 1"):
        pytest.importorskip("distributed")
    monkeypatch.chdir(tmp_path)
    write_frames(tmp_path, 1)
    assert voxtool("batch", "rulebook", "drive0", "-o", "out", *SUBM, *flags.split()).code == 2
    assert not (tmp_path / "out").exists()


def test_shards_at_once_cover_every_input_exactly_once(dataset, tmp_path):
    with ExitStack() as stack:
        commands = [dataset.command(tmp_path, "--shard", f"{index}/3", "--json") for index in range(3)]
        shards = [stack.enter_context(started(*command)) for command in commands]
        summaries = [json.loads(shard.communicate()[0]) for shard in shards]
    assert [summary["written"] for summary in summaries] == [dataset.count // 3] * 3
    assert [summary["inputs"] for summary in summaries] == [dataset.count // 3] * 3
    dataset.check(tmp_path)


@pytest.mark.parametrize("whole_group", [True, False])
def test_after_kill_9_a_rerun_gives_the_bytes_of_an_unbroken_run(dataset, tmp_path, whole_group):
    with dataset.holding_up(tmp_path), started(*dataset.command(tmp_path)) as process:
        wait_until(lambda: len(list(tmp_path.rglob("*.h5"))) >= 20)
        (os.killpg if whole_group else os.kill)(process.pid, signal.SIGKILL)
        process.communicate(timeout=60)  # The pipes close when the last worker has gone.
    survivors = versions(tmp_path)
    assert len(survivors) < dataset.count
    done = voxtool(*dataset.command(tmp_path, "--json")[1:])
    assert (done.code, done.json["up_to_date"]) == (0, len(survivors))
    assert versions(tmp_path).items() >= survivors.items()
    dataset.check(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_batch_and_leaves_only_whole_files(dataset, tmp_path, number):
    with dataset.holding_up(tmp_path), started(*dataset.command(tmp_path, "-q")) as process:
        wait_until(lambda: list(tmp_path.rglob("*.h5")))
        workers = [pid for child in children(process.pid) for pid in (child, *children(child))]
        os.killpg(process.pid, number)
        assert "".join(process.communicate(timeout=60)).strip() == "Interrupted."
    assert process.returncode == 128 + number
    assert workers
    assert not any(os.path.exists(f"/proc/{pid}") for pid in workers)
    assert contents(tmp_path).items() < dataset.expected.items()
    assert len(report(tmp_path)) == dataset.count


def test_a_full_disk_stops_the_batch_with_one_message(dataset, tmp_path):
    def mount(*options):
        with suppress(FileNotFoundError):
            return not subprocess.run(["mount", *options, tmp_path], capture_output=True).returncode

    if not mount("-t", "tmpfs", "-o", "size=2m", "tmpfs"):
        pytest.skip("needs the right to mount a small disk")
    try:
        done = voxtool(*dataset.command(tmp_path, "-q")[1:])
        assert (done.code, done.err.count("Error:")) == (1, 1)
        assert "disk is full" in done.err
        assert contents(tmp_path).items() < dataset.expected.items()
        assert mount("-o", "remount,size=256m")
        assert voxtool(*dataset.command(tmp_path)[1:]).code == 0
        dataset.check(tmp_path)
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_a_terminal_gets_a_bar_with_the_speed_and_the_time_left(dataset, tmp_path):
    ours, theirs = pty.openpty()
    shown, deadline = b"", time.monotonic() + 60
    terminal = {"stderr": theirs, "env": os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}}
    with dataset.holding_up(tmp_path), started(*dataset.command(tmp_path), **terminal):
        os.close(theirs)
        with suppress(OSError):
            while b" left" not in shown and time.monotonic() < deadline:
                shown += os.read(ours, 4096)
    os.close(ours)
    assert "━" in shown.decode(errors="replace")
    assert b"frames/s" in shown
    assert b" left" in shown


def test_batch_alone_prints_its_usage():
    done = voxtool("batch")
    assert (done.code, done.out) == (2, "")
    assert done.err.startswith("Usage: voxtool batch")


@pytest.mark.parametrize("kind", ["external", "virtual"])
def test_a_change_behind_a_link_is_redone(tmp_path, kind):
    write(tmp_path / "data.h5", coords=[[0, 1, 2]])
    write_link(tmp_path / "in.h5", kind, "data.h5", (1, 3))
    command = ("batch rulebook", tmp_path / "in.h5", "-o", tmp_path / "out", *SUBM, *CPU, "--json")
    assert [voxtool(*command).json["written"] for _ in range(2)] == [1, 0]
    write(tmp_path / "data.h5", coords=[[3, 4, 5]])
    assert voxtool(*command).json["written"] == 1


def test_count_is_checked_even_where_the_output_is_right(tmp_path):
    command = ("batch nonzero", write(tmp_path / "in.h5", cells=[0, 1, 1]), "-o", tmp_path / "out", *CPU)
    assert [voxtool(*command, *count).code for count in ((), ("--count 3",), ("--count 2",))] == [0, 1, 0]


def test_a_failed_input_leaves_the_report_once_it_is_removed(tmp_path):
    write_frames(tmp_path / "in", 1)
    (bad := tmp_path / "in" / "bad.h5").write_text("junk")
    options = ("-o", tmp_path / "out", *SUBM, *CPU)
    assert voxtool("batch rulebook", tmp_path / "in", *options).code == 1
    bad.unlink()
    # While it is still asked for, it has a line, whichever shard ends last.
    for shard, code in (("0/2", 1), ("1/2", 0)):
        assert voxtool("batch rulebook", tmp_path / "in", bad, *options, "--shard", shard).code == code
        assert [line["status"] for line in report(tmp_path / "out")] == ["failed", "done"]
    assert voxtool("batch rulebook", tmp_path / "in", *options).code == 0
    assert [line["status"] for line in report(tmp_path / "out")] == ["done"]
