"""Results that are written as they are computed."""

import os
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import voxtool
from tests.helpers.examples import assert_same, needs
from voxtool.core.progress import listening
from voxtool.store import datasets
from voxtool.store.blocks import LazyArray
from voxtool.store.results import write_result
from voxtool.store.safe import DiskFullError


def write_slabs(result, path, sizes, put=np.asarray, **options):
    def slabs():
        start, reused = 0, np.empty_like(result.coords)
        for size in sizes:
            coords = result.coords[start : start + size]
            reused[: len(coords)] = coords
            yield {
                "coords": put(reused[: len(coords)]),
                "features": put(result.features[start : start + size]),
            }
            start += size
        model.attrs["source_checksum"] = "known at the end"

    model = replace(result, coords=result.coords[:0], features=result.features[:0], attrs={})
    write_result(model, path, rows=slabs(), sync=False, **options)
    return path.read_bytes()


@pytest.mark.parametrize("compress", ["none", "gzip", "zstd"])
@pytest.mark.parametrize("count", [0, 1, 9, 10, 11, 20, 1000])
def test_rows_of_unknown_number(tmp_path, monkeypatch, backend, count, compress):
    needs(compress)
    monkeypatch.setattr(datasets, "CHUNK_BYTES", 10 * 16)
    cells = np.arange(1000, dtype=np.float32).reshape(40, 25) + 1
    result = voxtool.nonzero(np.where(cells <= count, cells, 0), values=True)
    whole = write_slabs(result, tmp_path / "a.h5", [1000], compress=compress, threads=1)
    pieces = write_slabs(
        result, tmp_path / "b.h5", [0, 3, 7, 0, 25, 965], backend.put, compress=compress, threads=3
    )
    assert whole == pieces
    assert_same(
        voxtool.load(tmp_path / "a.h5"), replace(result, attrs={"source_checksum": "known at the end"})
    )


def test_streamed_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "CHUNK_BYTES", 16)
    result = voxtool.nonzero(np.arange(9).astype(pytest.importorskip("ml_dtypes").bfloat16), values=True)
    write_slabs(result, tmp_path / "a.h5", [3, 6])
    assert_same(voxtool.load(tmp_path / "a.h5"), result)


@pytest.mark.parametrize("compress", ["none", "gzip"])
def test_a_lazy_array_is_stored_like_a_real_one(tmp_path, compress):
    result = voxtool.triu_indices(600)
    lazy = LazyArray(result.indices.shape, result.indices.dtype, result.indices.__getitem__)
    voxtool.save(result, tmp_path / "a.h5", compress=compress)
    voxtool.save(replace(result, indices=lazy), tmp_path / "b.h5", compress=compress)
    assert (tmp_path / "a.h5").read_bytes() == (tmp_path / "b.h5").read_bytes()
    assert_same(voxtool.load(tmp_path / "b.h5"), result)


def zeros(pairs):
    def read(index):
        return np.zeros([axis.stop - axis.start for axis in index], np.int64)

    return voxtool.TriuIndices(indices=LazyArray((2, pairs), np.dtype(np.int64), read))


@pytest.mark.parametrize("compress", ["none", "gzip"])
@pytest.mark.parametrize("by_rows", [False, True])
def test_memory_is_bounded(tmp_path, by_rows, compress):
    result, rows = zeros(10 << 20), None
    if by_rows:
        result = voxtool.Nonzero(coords=np.zeros((0, 2), np.int64), shape=(1, 1))
        rows = ({"coords": np.zeros((1 << 18, 2), np.int64)} for _ in range(40))
    tracemalloc.start()
    try:
        write_result(result, tmp_path / "a.h5", rows=rows, compress=compress, threads=2, sync=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    os.unlink(tmp_path / "a.h5")
    assert peak < 50 << 20  # of 160 MiB


@pytest.mark.parametrize("compress", ["none", "gzip"])
def test_too_large_for_the_disk_is_refused_at_once(tmp_path, compress):
    with pytest.raises(DiskFullError, match=r"needs at least .*iB, but its disk has .* free"):
        voxtool.save(zeros(1 << 58), tmp_path / "a.h5", compress=compress)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("compress", ["none", "gzip"])
def test_a_listener_can_stop_the_write(tmp_path, compress):
    def stop(task, done, total):
        assert (task, total) == ("Writing", 256 << 20)
        assert 0 < done <= 16 << 20
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), listening(stop):
        voxtool.save(zeros(16 << 20), tmp_path / "a.h5", compress=compress)
    assert not os.listdir(tmp_path)
