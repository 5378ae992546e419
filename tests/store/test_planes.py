import numpy as np
import pytest

import voxtool
from tests.helpers.backend import Backend
from tests.helpers.scenes import shell
from voxtool.backends.arrays import to_host
from voxtool.parallel.transfer import SharedMemory, pack
from voxtool.store import datasets
from voxtool.store.checksums import checksum
from voxtool.store.planes import SplitArray, split, split_pairs

pytestmark = pytest.mark.gpu
GPU = Backend("cuda")


def on_the_host(value):
    def download(arrays, memory):
        for array, offset in arrays:
            np.ndarray(array.shape, array.dtype, memory, offset)[...] = to_host(array)

    memory = SharedMemory()
    try:
        return memory.unpack(memory.fill(pack(value), download))
    finally:
        memory.close()


def test_planes_and_checksums_of_every_length_around_a_stripe_and_a_span():
    rng = np.random.default_rng(0)
    lengths = [*range(61, 82), *range(239, 275), *range(510, 515), 32 * 256 + 1, 20_001]
    bounds = [(1, 256, 257, 2**16, 2**16 + 1, 2**24 + 1, 2**31)[length % 7] for length in lengths]
    arrays = [rng.integers(bound, size=n, dtype=np.int32) for n, bound in zip(lengths, bounds, strict=True)]
    for array, bound in zip(arrays, bounds, strict=True):
        array[-1] = bound - 1
    for array, found in zip(arrays, on_the_host(split(list(map(GPU.put, arrays)), bounds)), strict=True):
        planes = array.view(np.uint8).reshape(-1, 4).T
        assert np.array_equal(found.planes, planes[: found.count])
        assert not planes[found.count :].any()
        assert found.checksum == checksum(array)


@pytest.mark.parametrize("compress", ["gzip", "zstd"])
@pytest.mark.parametrize("layout", ["pairs", "paddle"])
@pytest.mark.parametrize("chunk_bytes", [1000, 2**20])
def test_split_pairs_give_the_same_file(tmp_path, monkeypatch, compress, layout, chunk_bytes):
    if compress == "zstd":
        pytest.importorskip("zstandard")
    monkeypatch.setattr(datasets, "CHUNK_BYTES", chunk_bytes)  # Then some chunks need fewer planes.
    rows, options = shell(16)[0], {"preset": "spunet-scannet", "layout": layout}
    result = voxtool.network(GPU.put(rows), **options)
    split_pairs(result)
    assert {type(book.rulebook) is SplitArray for book in result.layers.values()} == {True, False}
    voxtool.save(on_the_host(result), tmp_path / "split.h5", compress=compress)
    voxtool.save(voxtool.network(rows, **options), tmp_path / "plain.h5", compress=compress)
    assert (tmp_path / "split.h5").read_bytes() == (tmp_path / "plain.h5").read_bytes()


def test_a_kernel_with_more_offsets_than_rows_keeps_its_offset_numbers(tmp_path):
    rows = np.int32([[0, x, x, x] for x in range(9)])
    book = voxtool.rulebook(GPU.put(rows), kernel=9, subm=True, layout="paddle")
    expected = to_host(book.rulebook)
    split_pairs(book)
    assert isinstance(book.rulebook, SplitArray)
    voxtool.save(on_the_host(book), tmp_path / "book.h5", compress="gzip")
    assert expected.max() > 255
    assert np.array_equal(voxtool.load(tmp_path / "book.h5").rulebook, expected)


def test_pairs_stay_whole_if_the_gpu_has_no_room_for_their_planes(monkeypatch):
    from voxtool.backends.cuda import runtime

    book = voxtool.rulebook(GPU.put(shell(16)[0]), kernel=3, subm=True)
    pairs, empty = book.rulebook, runtime.empty
    monkeypatch.setattr(runtime, "empty", lambda size, dtype: empty(1 << 45, dtype))
    split_pairs(book)
    assert book.rulebook is pairs
