"""Dense arrays, slab by slab."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from tests.helpers.making import hdf5, refusal, same
from voxtool.inputs import open_volume
from voxtool.inputs.formats import hdf5_tree
from voxtool.inputs.interpret import volume as volume_module


def nonzero(address, max_cells=1 << 22):
    with open_volume(address) as volume:
        slabs = list(volume.slabs(max_cells))
        assert all(cells.size <= max_cells and cells.flags.c_contiguous for _, cells in slabs)
        assert all(cells.dtype == volume.dtype and cells.dtype.isnative for _, cells in slabs)
        rows = [np.argwhere(cells) + np.array(corner, int) for corner, cells in slabs]
        return np.concatenate([np.empty((0, len(volume.shape)), int), *rows]), volume.checksum()


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), max_size=4),
    st.integers(1, 200),
    st.integers(2, 400),
)
def test_slabs_cover_any_array_in_row_major_order(monkeypatch, axes, max_cells, block_bytes):
    monkeypatch.setattr(volume_module, "_BLOCK_BYTES", block_bytes)
    shape, chunks = tuple(size for size, _ in axes), tuple(min(axis) for axis in axes)
    array = np.asarray(np.random.default_rng(0).integers(0, 2, shape), ">i2")
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("cells", data=array, chunks=chunks or None)
    np.save("c.npy", array)
    np.save("f.npy", array.copy("F"))
    np.savez_compressed("c.npz", array)
    np.savez("f.npz", array.copy("F"))
    checksums = {nonzero("c.npy")[1]}
    for name in ("in.h5", "c.npy", "f.npy", "c.npz", "f.npz"):
        rows, checksum = nonzero(name, max_cells)
        same(rows, np.argwhere(array))
        checksums.add(checksum)
    assert len(checksums) == 1


def test_each_chunk_is_read_once(monkeypatch):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("cells", data=np.ones((20, 8, 8), "u1"), chunks=(8, 4, 4))
    boxes, get = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda self, box: boxes.append(box) or get(self, box))
    nonzero("in.h5", 10)
    assert [(box[0].start, box[0].stop) for box in boxes] == [(0, 8), (8, 16), (16, 20)]


@pytest.mark.parametrize("shape", [(2**20, 2**20, 2**20), (3, 2**45, 5)])
def test_a_vast_volume_is_read_only_where_it_was_written(shape):
    cells = [[0, 0, 1], [0, 70, 0], [1, 0, 0], [size - 1 for size in shape]]
    with h5py.File("in.h5", "w") as file:
        dataset = file.create_dataset("cells", shape, "u1", chunks=(2, 4, 4))
        for cell in cells:
            dataset[tuple(cell)] = 1
    same(nonzero("in.h5", 1 << 12)[0], cells)


def test_unwritten_chunks_hold_the_fill_value(monkeypatch):
    monkeypatch.setattr(hdf5_tree, "_SKIPPED_ZERO_BYTES", 0)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("cells", (6,), "u1", chunks=(2,), fillvalue=7)[:2] = 0
    same(nonzero("in.h5", 2)[0], [[2], [3], [4], [5]])


def test_names_do_not_choose_a_volume():
    assert "/data (3 float64), /mask" in refusal(
        hdf5({"data": np.ones(3), "mask": np.ones(3)}), reader=nonzero
    )
    same(nonzero(hdf5({"mask": [False, True], "title": "text", "scale": 0.5}))[0], [[1]])
    assert nonzero(hdf5({"empty": np.ones((0, 2))}))[0].shape == (0, 2)


def test_bfloat16_and_matlab_complex():
    pytest.importorskip("ml_dtypes")
    same(nonzero(hdf5({"v": np.array([0x8000, 0x3F80], "u2"), "v@dtype": "bfloat16"}))[0], [[1]])
    same(nonzero(hdf5({"v": np.array([(0, 0), (0, 1)], [("real", "f8"), ("imag", "f8")])}))[0], [[1]])


def test_the_callers_errors_are_not_blamed_on_the_input():
    with pytest.raises(OSError, match="output"), open_volume(hdf5({"v": [1]})) as volume:  # noqa: PT012
        for _ in volume.slabs():
            raise OSError(28, "output")
