"""Files that h5py reads wrongly without an error, and files that are not what they seem."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.helpers.input_files import WRITERS, random_points
from tests.helpers.making import VOXELS, hdf5, ragged, read, refusal, same, text
from voxtool.core.progress import listening
from voxtool.inputs import SUFFIXES, open_volume
from voxtool.inputs.formats import hdf5 as hdf5_module
from voxtool.inputs.links import with_sources

LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 12345\n"


def scan(address):
    with open_volume(address) as volume:
        return volume.checksum()


both_ways = pytest.mark.parametrize("reader", [read, scan])


@pytest.mark.parametrize("suffix", sorted(SUFFIXES))
def test_files_without_data(suffix):
    assert "no such file" in refusal("in" + suffix)
    assert "empty" in refusal(text("", "in" + suffix))
    assert "Git LFS pointer" in refusal(text(LFS, "in" + suffix))


def test_things_that_are_not_files():
    os.mkdir("folder.h5")
    os.mkfifo("pipe.csv")
    assert "folder" in refusal("folder.h5")
    assert "pipe" in refusal("pipe.csv")
    assert "not an HDF5 file" in refusal(text("<html>Not found</html>", "in.h5"))
    assert "-v7.3" in refusal(text("MATLAB 5.0 MAT-file" + " " * 200, "in.mat"))
    assert ".npy" in refusal(text("v 1 2 3", "in.obj"))


@pytest.mark.parametrize("name", [name for name in WRITERS if not name.endswith((".csv", ".xyz"))])
@pytest.mark.parametrize("kept", [0.004, 0.5, 0.97])
def test_a_truncated_file_says_so(name, kept):
    if ".la" in name:
        pytest.importorskip("laspy")
    WRITERS[name](Path(name), random_points(500))
    os.truncate(name, int(os.path.getsize(name) * kept) | 1)
    message = refusal(name, as_points=True)
    assert "truncated" in message or ("ascii" in name and "Line " in message)


def virtual(source="source.h5", rows=6):
    layout = h5py.VirtualLayout((rows, 4), "i4")
    layout[:6] = h5py.VirtualSource(source, "part", (6, 4))
    with h5py.File("in.h5", "w") as file:
        file.create_virtual_dataset("coords", layout)
    return "in.h5"


def test_a_virtual_dataset_is_read_from_any_folder(tmp_path, monkeypatch):
    hdf5({"part": VOXELS}, "source.h5")
    virtual()
    monkeypatch.chdir(tmp_path.parent)
    same(read(tmp_path / "in.h5").coords, VOXELS)


@both_ways
def test_a_virtual_dataset_without_its_source(reader):
    assert "source.h5::part is missing" in refusal(virtual(), reader=reader)
    hdf5({"other": VOXELS}, "source.h5")
    assert "is missing" in refusal("in.h5", reader=reader)
    hdf5({"part": VOXELS[:5]}, "source.h5")
    assert "smaller" in refusal("in.h5", reader=reader)
    with h5py.File("source.h5", "w") as file:
        file.create_dataset("part", (6, 4), "i4")
    assert "never written" in refusal("in.h5", reader=reader)


def test_a_virtual_dataset_with_a_source_for_each_block():
    for block in range(3):
        hdf5({"part": VOXELS[2 * block : 2 * block + 2]}, f"100%_{block}.h5")
    with h5py.File("in.h5", "w") as file:
        space = h5py.h5s.create_simple((0, 4), (h5py.h5s.UNLIMITED, 4))
        space.select_hyperslab((0, 0), (h5py.h5s.UNLIMITED, 1), (2, 1), (2, 4))
        plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        plist.set_virtual(space, b"100%%_%b.h5", b"part", h5py.h5s.create_simple((2, 4)))
        h5py.h5d.create(file.id, b"coords", h5py.h5t.NATIVE_INT32, space, dcpl=plist)
    same((found := read("in.h5")).coords, VOXELS)
    assert "100%_2.h5::/part" in map(str, with_sources(found.inputs))
    os.remove("100%_1.h5")  # HDF5 alone would end the dataset here
    assert "100%_1.h5::part is missing" in refusal("in.h5")


def test_a_virtual_dataset_with_rows_that_have_no_source():
    hdf5({"part": VOXELS}, "source.h5")
    assert "only 24 of its 32" in refusal(virtual(rows=8))


@both_ways
def test_external_raw_storage(reader):
    VOXELS.tofile("raw")
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("coords", (6, 4), "i4", external="raw")
    assert "external raw storage" in refusal("in.h5", reader=reader)


@both_ways
@pytest.mark.parametrize("options", [{}, {"chunks": (2, 4)}, {"compression": "gzip"}])
@pytest.mark.parametrize("user_block", [0, 512])
def test_a_dataset_that_was_never_written(reader, options, user_block):
    with h5py.File("in.h5", "w", userblock_size=user_block) as file:
        file.create_dataset("coords", (6, 4), "i4", **options)
    assert "never written" in refusal("in.h5", reader=reader)


def test_coordinates_that_were_partly_written():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("coords", (6, 4), "i4", chunks=(2, 4), compression="lzf")[:4] = 1
    assert "2 of 3 chunks" in refusal("in.h5")


def test_big_endian_frames_are_right_or_refused():
    with h5py.File("in.h5", "w") as file:
        file["points"] = ragged([np.array([1.5, 2.5, 3.5], ">f4")])
    assert "big-endian" in refusal("in.h5", as_points=True)


@pytest.mark.parametrize("name", ["gzip", "lzf", "Blosc", "Zstd"])
def test_filters(name):
    options = {"compression": name} if name.islower() else getattr(pytest.importorskip("hdf5plugin"), name)()
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("coords", data=np.tile(VOXELS, (50, 1)), **options)
    script = "from voxtool.inputs import *; print(read_coordinates('in.h5').coords.sum())"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == f"{50 * VOXELS.sum()}\n", run.stderr


@pytest.mark.parametrize(("code", "name"), [(32001, "Blosc"), (32015, "zstd")])
@both_ways
def test_a_filter_without_its_plugin(code, name, reader, monkeypatch):
    with h5py.File("in.h5", "w") as file:
        dataset = file.create_dataset(
            "coords", (6, 4), "i4", chunks=(6, 4), compression=code, allow_unknown_filter=True
        )
        dataset.id.write_direct_chunk((0, 0), b"packed")
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    monkeypatch.setattr(h5py.h5z, "filter_avail", lambda code: False)
    message = refusal("in.h5", reader=reader)
    assert f"the {name} filter" in message
    assert "'compress' extra" in message


@both_ways
def test_a_corrupt_chunk(reader):
    with h5py.File("in.h5", "w") as file:
        dataset = file.create_dataset("coords", (6, 4), "i4", chunks=(6, 4), compression="gzip")
        dataset.id.write_direct_chunk((0, 0), b"not gzip")
    assert "damaged" in refusal("in.h5", reader=reader)


def test_a_flipped_bit_in_an_attributes_type_does_not_crash():
    data = Path(hdf5({"coords": VOXELS, "coords@layout": "rows"})).read_bytes()
    text_type = data.index(b"\x19\x01", data.index(b"layout"))
    same(read(text(data[: text_type + 1] + b"\x05" + data[text_type + 2 :], "in.h5")).coords, VOXELS)


@pytest.mark.parametrize("chunks", [None, (4, 2)])
def test_a_large_dataset_is_read_in_steps_with_progress(chunks, monkeypatch):
    monkeypatch.setattr(hdf5_module, "_STEP_BYTES", 32)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("coords", data=VOXELS.astype(">i4"), chunks=chunks)
    done = []
    with listening(lambda task, rows, total: done.append(rows)):
        same(read("in.h5").coords, VOXELS)
    assert done == ([4, 6] if chunks else [2, 4, 6])


def test_a_file_that_another_program_is_writing():
    if os.environ.get("HDF5_USE_FILE_LOCKING", "").upper() in ("FALSE", "0"):
        pytest.skip("HDF5's file locks are turned off")
    with open(hdf5({"coords": VOXELS}), "rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "open for writing" in refusal("in.h5")
