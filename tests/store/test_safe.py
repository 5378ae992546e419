import errno
import fcntl
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from voxtool import FileError
from voxtool.core.progress import listening
from voxtool.store import safe
from voxtool.store.safe import DiskFullError, replacing


def write(path, data=b"new", **options):
    with replacing(path, **options) as out:
        out.write(data)


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def target(tmp_path):
    path = tmp_path / "out.h5"
    path.write_bytes(b"old")
    return path


def assert_untouched(target):
    assert target.read_bytes() == b"old"
    assert os.listdir(target.parent) == [target.name]


def test_the_target_changes_only_at_the_end(target):
    with replacing(target) as out:
        out.write(b"a", b"", np.array([[98, 99]], np.uint8), np.zeros((0, 3)))
        assert target.read_bytes() == b"old"
    assert target.read_bytes() == b"abc"
    assert os.listdir(target.parent) == [target.name]


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_the_callers_error_passes_and_leaves_nothing(target, error):
    with pytest.raises(error), replacing(target):
        raise error
    assert_untouched(target)


def test_short_writes_are_continued(target, monkeypatch):
    monkeypatch.setattr(os, "pwritev", lambda fd, buffers, at: os.pwrite(fd, b"".join(buffers)[:3], at))
    with replacing(target) as out:
        out.write(b"ab", b"cdefgh", b"i", b"jk")
    assert target.read_bytes() == b"abcdefghijk"


@pytest.mark.parametrize("call", ["pwritev", "fsync", "replace"])
@pytest.mark.parametrize(
    ("code", "error"), [(errno.ENOSPC, DiskFullError), (errno.EDQUOT, DiskFullError), (errno.EIO, FileError)]
)
def test_a_failed_call_is_reported(target, monkeypatch, call, code, error):
    monkeypatch.setattr(os, call, failing(code))
    with pytest.raises(error, match=rf"out\.h5: {os.strerror(code)}"):
        write(target)
    assert_untouched(target)


def test_data_is_synced_before_the_rename_or_later(target, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(target.read_bytes()))
    write(target)
    assert seen == [b"old", b"new"]  # The file, then its folder.
    write(target, b"later", sync=False)
    assert len(seen) == 2
    safe.sync_file(target)
    assert seen[2:] == [b"later", b"later"]


def test_permissions_are_kept_and_links_followed(target):
    target.chmod(0o640)
    link = target.with_name("link.h5")
    link.symlink_to(target.name)
    with replacing(link) as out:
        assert not os.fstat(out.descriptor).st_mode & 0o077
        out.write(b"new")
    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o640)


def test_a_new_file_follows_the_umask(tmp_path):
    write(tmp_path / "new")
    (tmp_path / "usual").touch()
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_targets_that_are_refused(target, tmp_path):
    target.chmod(0o444)
    os.mkfifo(tmp_path / "pipe")
    cases = {"out.h5": "read-only", "pipe": "pipe", ".": "folder", "absent/a": "Create the folder"}
    for name, words in cases.items():
        with pytest.raises(FileError, match=words):
            write(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["out.h5", "pipe"]


def test_a_read_only_folder_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, _: path != str(tmp_path))  # Modes do not stop root.
    with pytest.raises(FileError, match="its folder is read-only"):
        safe.check_target(tmp_path / "new.h5")


def test_the_longest_name(tmp_path):
    write(tmp_path / ("n" * 255))
    assert os.listdir(tmp_path) == ["n" * 255]


def test_writers_of_one_file_take_turns(target):
    def append(_):
        with replacing(target, sync=False) as out:
            out.write(target.read_bytes(), b"+")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(append, range(60)))
    assert target.read_bytes() == b"old" + b"+" * 60
    assert os.listdir(target.parent) == [target.name]


def test_a_waiting_writer_can_be_stopped(target):
    def stop(*_):
        raise threading.ThreadError

    with replacing(target) as out:
        with pytest.raises(threading.ThreadError), listening(stop):
            write(target)
        out.write(b"first")
    assert target.read_bytes() == b"first"


def test_only_stale_temporaries_are_removed(target, tmp_path):
    stale = tmp_path / ".gone.h5.voxtool-tmp"
    stale.touch()
    with replacing(target) as out:
        for path in (target, tmp_path / "gone.h5"):
            safe.discard_temporary(path)
        out.write(b"new")
    assert (stale.exists(), target.read_bytes()) == (False, b"new")


def test_without_locks_a_clash_is_an_error_and_no_mixture(target, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    first = replacing(target)
    first.__enter__().write(b"first")
    safe.discard_temporary(target)
    assert os.path.exists(safe.temporary_path(target))
    with replacing(target) as second:
        with pytest.raises(FileError, match="another process"):
            first.__exit__(None, None, None)
        second.write(b"second")
    assert target.read_bytes() == b"second"
