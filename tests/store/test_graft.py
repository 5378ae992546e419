"""Adding a result to an existing file."""

import os
import subprocess
import sys

import h5py
import numpy as np
import pytest

import voxtool
from tests.helpers.examples import assert_same, example, flip, needs
from voxtool import FileError
from voxtool.core.progress import listening


def users_file(path, **options):
    with h5py.File(path, "w", **options) as file:
        file.attrs["note"] = "mine"
        file.create_dataset("scan/coords", data=np.arange(4000).reshape(-1, 4), compression="lzf")
        file["names"] = ["a", "bc"]
        file["reference"] = file["scan"].ref
        file["alias"] = h5py.SoftLink("/scan")
        file["elsewhere"] = h5py.ExternalLink("other.h5", "/")
    return path


def assert_users_data(path):
    with h5py.File(path) as file:
        assert (dict(file.attrs), file["names"][:].tolist()) == ({"note": "mine"}, [b"a", b"bc"])
        np.testing.assert_array_equal(file[file["reference"][()]]["coords"][:].ravel(), np.arange(4000))


@pytest.fixture
def path(tmp_path):
    return users_file(tmp_path / "mine.h5")


@pytest.mark.parametrize("compress", ["none", "gzip", "zstd"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"libver": "latest"},
        {"userblock_size": 512},
        {"track_order": True},
        {"fs_strategy": "page", "fs_persist": True},
    ],
    ids=str,
)
def test_a_group_joins_any_kind_of_file(tmp_path, options, compress):
    needs(compress)
    path = users_file(tmp_path / "mine.h5", **options)
    if "userblock_size" in options:
        with open(path, "r+b") as file:
            file.write(b"MATLAB 7.3")
    head = path.read_bytes()[:8]
    for address in "scan/größe/net", "net":
        voxtool.save(example("network-table"), f"{path}::/{address}", compress=compress)
        assert_same(voxtool.load(f"{path}::/{address}"), example("network-table"))
    assert_users_data(path)
    assert (path.read_bytes()[:8], os.listdir(tmp_path)) == (head, ["mine.h5"])
    with h5py.File(path) as file:
        assert file["net/layers/down/coords"] == file["net/coords"]


def test_bytes_repeat_and_a_rerun_mends_damage(tmp_path):
    first, second = users_file(tmp_path / "a.h5"), users_file(tmp_path / "b.h5")
    for path in first, second, second:
        voxtool.save(example("conv"), f"{path}::/result")
    assert first.read_bytes() == second.read_bytes()
    with h5py.File(first) as file:
        offset = file["result/features"].id.get_offset()
    flip(first, offset)
    voxtool.save(example("conv"), f"{first}::/result")
    assert_same(voxtool.load(first), example("conv"))


def test_zstd_needs_no_plugin_to_be_written(path):
    pytest.importorskip("zstandard")
    code = (
        "import sys; sys.modules['hdf5plugin'] = None; import voxtool\n"
        "for _ in range(2): voxtool.save(voxtool.triu_indices(50), sys.argv[1], compress='zstd')"
    )
    subprocess.run([sys.executable, "-c", code, f"{path}::/z"], check=True)
    needs("zstd")
    assert_same(voxtool.load(path), voxtool.triu_indices(50))


@pytest.mark.parametrize(
    ("group", "force", "words"),
    [
        ("scan", False, "is not a voxtool result"),
        ("elsewhere", False, "is not a voxtool result"),
        ("names/a", True, "/names is not a group"),
        ("alias/a", True, "/alias is a link to /scan"),
        ("elsewhere/a", True, "/elsewhere is a link to other.h5::/"),
    ],
)
def test_places_that_are_refused(path, group, force, words):
    other = users_file(path.with_name("other.h5"))
    before = path.read_bytes(), other.read_bytes()
    with pytest.raises(FileError, match=words):
        voxtool.save(example("conv"), f"{path}::/{group}", force=force)
    assert (path.read_bytes(), other.read_bytes()) == before


def test_force_replaces_a_link_and_not_what_it_leads_to(path):
    other = users_file(path.with_name("other.h5"))
    before = other.read_bytes()
    for name in "elsewhere", "alias":
        voxtool.save(example("conv"), f"{path}::/{name}", force=True)
    assert other.read_bytes() == before
    assert_users_data(path)


def test_a_file_that_is_not_hdf5_is_kept_even_with_force(tmp_path):
    (tmp_path / "notes").write_text("words " * 100)
    with pytest.raises(FileError, match="not an HDF5 file"):
        voxtool.save(example("conv"), f"{tmp_path / 'notes'}::/a", force=True)
    assert (tmp_path / "notes").read_text() == "words " * 100


def test_a_file_that_is_being_written_is_left_alone(path):
    with h5py.File(path, "r+"), pytest.raises(FileError, match="open for writing"):
        voxtool.save(example("conv"), f"{path}::/a")


def test_a_change_by_a_program_that_takes_no_lock_is_kept(path):
    def append(task, *_):
        if task == "Copying":
            with open(path, "ab") as file:
                file.write(b"more")

    with listening(append), pytest.raises(FileError, match="changed while"):
        voxtool.save(example("conv"), f"{path}::/a")
    assert path.read_bytes().endswith(b"more")


def test_stopping_inside_libhdf5(path):
    def stop(task, *_):
        if task == "Adding the group":
            raise KeyboardInterrupt

    before = path.read_bytes()
    with listening(stop), pytest.raises(KeyboardInterrupt):
        voxtool.save(example("conv"), f"{path}::/a")
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


@pytest.mark.parametrize("exists", [True, False])
def test_concurrent_writers_lose_nothing(tmp_path, exists):
    path = users_file(tmp_path / "mine.h5") if exists else tmp_path / "mine.h5"
    code = (
        "import sys; from voxtool import save, triu_indices; print(flush=True); input()\n"
        "for size in range(5): save(triu_indices(size), f'{sys.argv[1]}/{size}')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", code, f"{path}::/{name}"], **pipes) for name in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        os.write(writer.stdin.fileno(), b"\n")
    for writer in writers:
        writer.communicate(timeout=120)
    assert [writer.returncode for writer in writers] == [0, 0, 0]
    for name in "abc":
        for size in range(5):
            assert_same(voxtool.load(f"{path}::/{name}/{size}"), voxtool.triu_indices(size))
    if exists:
        assert_users_data(path)
