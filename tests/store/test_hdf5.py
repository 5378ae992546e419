"""Our HDF5 structures, as libhdf5 sees them."""

import shutil
import subprocess
from contextlib import closing

import h5py
import numpy as np
import pytest

from tests.helpers.examples import needs
from voxtool import DataError, LimitError
from voxtool.store import datasets
from voxtool.store.compression import ChunkEncoder
from voxtool.store.datasets import DatasetWriter, NewDataset
from voxtool.store.encoder.file import FileWriter, ObjectHeader
from voxtool.store.safe import replacing

DTYPES = [*"?bhiqBHIQefdFD", "S3", ">i4", ">f8"]
ATTRIBUTES = {
    "text": "plain",
    "empty": "",
    "größe [/x]": "Köln 東京",
    "undecodable": "a\udcffb",
    "long": "x" * 100_000,
    "names": ("a", "", "ü"),
    "whole": -(2**63),
    "huge": 2**64 - 1,
    "real": 0.1,
    "flag": True,
    "wholes": (1, 2, 3),
    "reals": [0.5, 1],
    "none": (),
}


def write(path, arrays, compression="none", attrs=None):
    with replacing(path, sync=False) as out, closing(ChunkEncoder(compression, 1)) as encoder:
        file = FileWriter(out)
        writer = DatasetWriter(file, encoder, 0)
        members = {name: writer.add(NewDataset(array, name, {})).node for name, array in arrays.items()}
        file.finish(ObjectHeader(attrs or {}, members=members))
    return path


def random_array(shape, dtype, seed=0):
    values = np.random.default_rng(seed).normal(0, 40, shape)
    if np.dtype(dtype).kind == "c":
        return np.asarray(values + 1j / values, dtype)
    return np.asarray(values if np.dtype(dtype).kind == "f" else np.asarray(values).astype(int)).astype(dtype)


@pytest.mark.parametrize("compression", ["none", "gzip", "zstd"])
def test_every_dtype_and_shape_reads_back(tmp_path, monkeypatch, compression):
    needs(compression)
    monkeypatch.setattr(datasets, "CHUNK_BYTES", 500)
    shapes = [
        (),
        (0,),
        (5, 0),
        (0, 4),
        (1,),
        (1, 1),
        (4099,),
        (2, 301),
        (301, 4),
        (2, 7, 131),
        (3, 2, 2, 2, 2),
    ]
    arrays = {f"{dtype} {shape}": random_array(shape, dtype) for dtype in DTYPES for shape in shapes}
    with h5py.File(write(tmp_path / "a.h5", arrays, compression)) as file:
        assert set(file) == set(arrays)
        for name, array in arrays.items():
            assert file[name].dtype == array.dtype.newbyteorder("=")
            assert file[name].shape == array.shape
            np.testing.assert_array_equal(file[name][()], array)
            if array.dtype.kind != "S":
                assert file[name].id.get_type() == h5py.h5t.py_create(file[name].dtype, logical=True)


@pytest.mark.parametrize("chunks", [1, 63, 64, 65, 128, 64 * 64, 64 * 64 + 1])
@pytest.mark.parametrize("width", [(), (2,)])
def test_chunk_index_of_any_depth(tmp_path, monkeypatch, chunks, width):
    array = random_array((chunks * 2, *width), "i8")
    monkeypatch.setattr(datasets, "CHUNK_BYTES", array[:2].nbytes)
    monkeypatch.setattr(datasets, "_SMALL_VECTOR", 1)
    path = write(tmp_path / "a.h5", {"a": array}, "gzip")
    with h5py.File(path, "r+") as file:
        assert file["a"].id.get_num_chunks() == chunks
        np.testing.assert_array_equal(file["a"][:], array)
        array[::61] = file["a"][::61] = np.iinfo("i8").max - 12345  # Chunks grow, so libhdf5 edits the tree.
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["a"][:], array)


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_whole_chunks_that_do_not_shrink(tmp_path, compression):
    needs(compression)
    array = np.random.default_rng(0).integers(0, 2**64, datasets.CHUNK_BYTES // 4, np.uint64)
    with h5py.File(write(tmp_path / "a.h5", {"a": array}, compression)) as file:
        assert file["a"].fletcher32
        np.testing.assert_array_equal(file["a"][:], array)


def test_attributes_read_as_h5py_would_have_written_them(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", {}, attrs=ATTRIBUTES)) as file:
        assert set(file.attrs) == set(ATTRIBUTES)
        for name, value in ATTRIBUTES.items():
            found = file.attrs[name]
            found = found if isinstance(found, str) else found.tolist()
            assert found == (list(value) if isinstance(value, tuple) else value)
        assert file.attrs["flag"].dtype == bool


@pytest.mark.parametrize("length", range(4030, 4070, 4))
def test_heap_that_is_nearly_full(tmp_path, length):
    path = write(tmp_path / "a.h5", {}, attrs={"a": "x" * length})
    with h5py.File(path, "r+") as file:
        file.attrs["b"] = file.attrs["a"] + "y"
    with h5py.File(path) as file:
        assert dict(file.attrs) == {"a": "x" * length, "b": "x" * length + "y"}


@pytest.mark.parametrize(
    ("value", "error"),
    [
        ("a\0b", DataError),
        ("\ud800", DataError),
        ({}, DataError),
        (2**70, DataError),
        (np.ones(9000), LimitError),
    ],
)
def test_attributes_that_hdf5_cannot_hold(tmp_path, value, error):
    with pytest.raises(error):
        write(tmp_path / "a.h5", {}, attrs={"a": value})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_h5py_can_edit_the_file(tmp_path, libver):
    arrays = {f"d{i}": random_array((50, 3), "i4", i) for i in range(12)}
    path = write(tmp_path / "a.h5", arrays, "gzip", {"one": "same", "two": "same"})
    with h5py.File(path, "r+", libver=libver) as file:
        file.attrs.modify("one", "changed")
        del file["d0"], arrays["d0"]
        for i in range(40):
            file[f"new{i}"] = arrays[f"new{i}"] = np.arange(i)
            file["d1"].attrs[f"note{i}"] = "text" * i
    with h5py.File(path) as file:
        assert dict(file.attrs) == {"one": "changed", "two": "same"}
        assert set(file) == set(arrays)
        assert all(np.array_equal(file[name], array) for name, array in arrays.items())


def test_hard_links_are_counted(tmp_path):
    with replacing(tmp_path / "a.h5") as out:
        leaf = ObjectHeader({"value": 7})
        twice = ObjectHeader({}, members={"leaf": leaf})
        FileWriter(out).finish(ObjectHeader({}, members={"a": twice, "b": twice, "leaf": leaf}))
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        assert [h5py.h5o.get_info(file[name].id).rc for name in ("/", "a", "leaf")] == [1, 2, 2]
        del file["a"], file["leaf"]
        assert file["b/leaf"].attrs["value"] == 7


def test_plain_data_can_be_memory_mapped(tmp_path):
    arrays = {"odd": random_array(3, "i1"), "a": random_array((9, 4), "f8")}
    with h5py.File(write(tmp_path / "a.h5", arrays)) as file:
        offset = file["a"].id.get_offset()
    assert offset % 64 == 0
    np.testing.assert_array_equal(np.memmap(tmp_path / "a.h5", "f8", "r", offset, (9, 4)), arrays["a"])


@pytest.mark.skipif(not shutil.which("h5diff"), reason="needs the HDF5 command-line tools")
@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_the_systems_hdf5_agrees(tmp_path, monkeypatch, compression):
    """Its library is usually years older than h5py's."""
    monkeypatch.setattr(datasets, "CHUNK_BYTES", 100)
    arrays = {dtype: random_array((700, 3), dtype) for dtype in DTYPES if dtype[0] not in "S>"}
    write(tmp_path / "ours.h5", arrays, compression, {"text": "é", "wholes": (1, 2)})
    with h5py.File(tmp_path / "theirs.h5", "w") as file:
        file.update(arrays)
        file.attrs.update(text="é", wholes=(1, 2))
    done = subprocess.run(["h5diff", "-c", "ours.h5", "theirs.h5"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
