"""Other programs that hold, write or wait for an output."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import h5py
import pytest

import voxtool
from tests.helpers.examples import assert_same, example
from tests.helpers.running import start, write
from voxtool import FileError
from voxtool.core.progress import listening
from voxtool.store import locks, safe, writers
from voxtool.store.safe import replacing

WRITER = """
import h5py, sys
with h5py.File(sys.argv[1], "a", locking=False) as file:
    print(flush=True)
    input()
    file["theirs"] = [7]
"""


@contextmanager
def written_elsewhere(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, path], **pipes) as process:
        process.stdout.readline()
        try:
            yield process
        finally:
            process.communicate(b"\n", timeout=60)


def members(path):
    with h5py.File(path) as file:
        return set(file)


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"userblock_size": 2048}], ids=str)
def test_a_writer_without_locks_is_noticed_here_and_on_another_machine(tmp_path, monkeypatch, options):
    h5py.File(path := tmp_path / "mine.h5", "w", **options).close()
    with written_elsewhere(path) as process:
        with pytest.raises(FileError, match=f"open for writing.*process {process.pid}"):
            voxtool.save(example("network-table"), f"{path}::/net", force=True)
        monkeypatch.setattr(writers, "iglob", lambda _: [])
        with pytest.raises(FileError, match=r"(?s)open for writing.*h5clear"):
            voxtool.save(example("network-table"), f"{path}::/net", force=True)
    voxtool.save(example("network-table"), f"{path}::/net")
    assert (members(path), os.listdir(tmp_path)) == ({"theirs", "net"}, ["mine.h5"])


def test_a_writer_that_arrives_during_the_last_sync_is_noticed(tmp_path, monkeypatch):
    path, opened = write(tmp_path / "mine.h5", coords=[1]), []
    monkeypatch.setattr(os, "fsync", lambda _: opened.append(os.open(path, os.O_RDWR)))
    with pytest.raises(FileError, match="open for writing"):
        voxtool.save(example("network-table"), f"{path}::/net")
    os.close(*opened)
    assert members(path) == {"coords"}


def test_a_result_that_another_program_is_adding_to_is_not_rewritten(tmp_path):
    voxtool.save(example("network-table"), path := tmp_path / "out.h5")
    with written_elsewhere(path), pytest.raises(FileError, match="open for writing"):
        voxtool.save(example("network-table"), path)
    assert "theirs" in members(path)


def test_readers_and_the_flags_that_hdf5_1_6_leaves_are_no_obstacle(tmp_path):
    path = write(tmp_path / "mine.h5", coords=[1])
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), b"\3", 20)
    with open(path, "rb"):
        voxtool.save(example("network-table"), f"{path}::/net")
    assert members(path) == {"coords", "net"}


def test_a_writer_that_has_renamed_but_not_yet_closed_is_no_obstacle(tmp_path, monkeypatch):
    path, rename = tmp_path / "out.h5", os.replace

    def rename_and_be_overtaken(*paths):
        monkeypatch.undo()
        rename(*paths)
        voxtool.save(example("conv"), f"{path}::/second")

    monkeypatch.setattr(os, "replace", rename_and_be_overtaken)
    voxtool.save(example("conv"), f"{path}::/first")
    assert members(path) == {"first", "second"}


@pytest.mark.parametrize("group", ["", "::/net"])
def test_a_waiting_writer_that_opened_the_file_before_its_rename_is_no_obstacle(tmp_path, monkeypatch, group):
    path, try_lock = tmp_path / "out.h5", locks.try_lock
    voxtool.save(example("conv"), f"{(temporary := safe.temporary_path(path))}{group}")

    def be_overtaken_and_lock(descriptor):
        monkeypatch.undo()
        os.replace(temporary, path)
        voxtool.save(example("conv"), f"{path}{group}")
        return try_lock(descriptor)

    monkeypatch.setattr(locks, "try_lock", be_overtaken_and_lock)
    safe.discard_temporary(path)
    assert os.listdir(tmp_path) == ["out.h5"]
    assert_same(voxtool.load(path), example("conv"))


@pytest.mark.parametrize("flags", [os.O_WRONLY, os.O_RDWR | os.O_NONBLOCK, os.O_RDWR | os.O_NOFOLLOW])
def test_other_programs_ways_to_open_a_file_are_not_taken_for_ours(tmp_path, flags):
    path = write(tmp_path / "mine.h5", coords=[1])
    with open(os.open(path, flags), "wb"), pytest.raises(FileError, match="open for writing"):
        voxtool.save(example("conv"), f"{path}::/net")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("line", ["coalesce in.h5", "batch coalesce data/in.h5 -o out"])
def test_a_waiting_command_says_so_and_stops_at_the_first_signal(tmp_path, number, line):
    for folder in ("data", "out"):
        (tmp_path / folder).mkdir()
    write(tmp_path / "in.h5", coords=[[1, 2]])
    write(tmp_path / "data/in.h5", coords=[[1, 2]])
    with replacing(tmp_path / "in.coalesce.h5"), replacing(tmp_path / "out/in.coalesce.h5"):
        process = start(line, "--device cpu", cwd=tmp_path)
        try:
            said = next(text for text in process.stderr if "files to do" not in text)
            process.send_signal(number)
            assert process.wait(60) == 128 + number
        finally:
            process.kill()
            process.communicate()
    assert said.startswith("Waiting for another writer of")
    assert "in.coalesce.h5" in said


FORKING = """
import os, sys
from voxtool.store.safe import replacing
with replacing(sys.argv[1]) as out:
    if not os.fork():
        print(flush=True)
        input()
        os._exit(0)
    if sys.argv[2] == "killed":
        os._exit(1)
"""


@pytest.mark.parametrize("ending", ["finished", "killed"])
def test_a_child_forked_during_a_save_keeps_no_lock(tmp_path, ending):
    command = [sys.executable, "-c", FORKING, path := tmp_path / "out.h5", ending]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.wait(60)
        with open(path if ending == "finished" else safe.temporary_path(path), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with listening(lambda task, *_: pytest.fail(task)), replacing(path) as out:
            out.write(b"new")
        parent.communicate(b"\n")
    assert path.read_bytes() == b"new"


@pytest.mark.parametrize("refusal", [False, True])
def test_macos_gets_a_full_sync_where_the_file_system_has_one(tmp_path, monkeypatch, refusal):
    calls = []

    def full_sync(_descriptor, command):
        calls.append(command)
        if refusal:
            raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    with replacing(tmp_path / "out.h5"):
        pass
    safe.sync_file(tmp_path / "out.h5")
    assert calls == ([51, "fsync"] if refusal else [51]) * 4  # The file and its folder, twice.
