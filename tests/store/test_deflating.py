import zlib
from math import prod

import numpy as np
import pytest
from isal import isal_zlib

import voxtool
from tests.helpers.backend import Backend
from tests.helpers.results import read_with_h5py
from tests.helpers.scenes import shell
from voxtool.backends.arrays import to_host
from voxtool.parallel.transfer import SharedMemory, pack
from voxtool.store import datasets
from voxtool.store.blocks import block_indices
from voxtool.store.checksums import checksum
from voxtool.store.cuda import DeflatedArray, deflate
from voxtool.store.deflating import deflate_results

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


def check(arrays, chunks=None):
    """Two inflaters must give each chunk's shuffled bytes. Returns each array's streams."""
    chunks = chunks or [array.shape for array in arrays]
    found = on_the_host(
        deflate([(GPU.put(array), chunk) for array, chunk in zip(arrays, chunks, strict=True)])
    )
    for array, chunk, deflated in zip(arrays, chunks, found, strict=True):
        assert deflated.checksum == checksum(array)
        for index, stream in zip(block_indices(array.shape, chunk), deflated.streams(), strict=True):
            whole = np.zeros(chunk, array.dtype)
            whole[tuple(map(slice, array[index].shape))] = array[index]
            expected = whole.ravel().view(np.uint8).reshape(prod(chunk), -1).T.tobytes()
            inflater = zlib.decompressobj()
            assert inflater.decompress(stream) == isal_zlib.decompress(stream) == expected
            assert (inflater.eof, inflater.unused_data) == (True, b"")
    return [b"".join(deflated.streams()) for deflated in found]


def test_every_length_around_a_stripe_a_span_and_a_segment():
    rng = np.random.default_rng(0)
    lengths = [*range(61, 82), *range(254, 275), *range(510, 515), *range(16383, 16390)]
    bounds = [(1, 2, 257, 2**16, 2**31)[length % 5] for length in lengths]
    check([rng.integers(bound, size=n, dtype=np.int32) for n, bound in zip(lengths, bounds, strict=True)])


def test_matches_of_every_length_and_far_back():
    rng = np.random.default_rng(0)
    runs = np.repeat(np.arange(296, dtype=np.uint16).astype(np.uint8), np.arange(1, 297))
    pieces = [rng.integers(256, size=size, dtype=np.uint8) for size in range(1, 297)]
    twice = np.concatenate([np.tile(piece, 2) for piece in pieces])
    apart = [
        np.concatenate([pieces[63], np.zeros(4 * int(1.4**n), np.uint8), pieces[63]]) for n in range(11, 25)
    ]
    sizes = list(map(len, check([runs, twice, *apart])))
    assert sizes[0] < len(runs) / 20
    assert sizes[1] < 0.6 * len(twice)


def test_a_code_that_would_be_too_deep_and_bytes_that_do_not_compress():
    rng = np.random.default_rng(0)
    counts = [1, 2]
    while sum(counts) < 4000:
        counts.append(counts[-1] + counts[-2] + 1)
    # Each byte lies between random ones, so that it stays a literal.
    skewed = rng.integers(128, 256, (4 * (sum(counts) // 4), 3), dtype=np.uint8)
    skewed[:, 0] = rng.permutation(np.repeat(np.arange(len(counts)), counts))[: len(skewed)]
    noise = rng.integers(256, size=40_000, dtype=np.uint8)
    streams = check([skewed.ravel(), noise])
    assert len(streams[1]) < 1.02 * len(noise)
    assert check([skewed.ravel(), noise]) == streams


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "f4", "i8", "c16"])
def test_chunks_of_any_shape_and_type(dtype):
    rng = np.random.default_rng(0)
    cases = {
        (500,): (167,),
        (2, 302): (1, 101),
        (101, 4): (51, 1),
        (103, 4): (26, 4),
        (3, 7, 12): (1, 3, 12),
        (3, 2, 50): (1, 1, 17),
        (5, 4, 14): (2, 4, 14),
    }
    check([rng.integers(-9, 9, shape).astype(dtype) for shape in cases], list(cases.values()))


@pytest.mark.parametrize("layout", ["pairs", "paddle", "spconv", "table"])
def test_a_network_is_stored_as_the_host_stores_it(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(datasets, "CHUNK_BYTES", 50_000)
    rows, options = shell(16)[0], {"preset": "spunet-scannet", "layout": layout}
    result = voxtool.network(GPU.put(rows), **options)
    deflate_results([result])
    assert any(
        type(value) is DeflatedArray for book in result.layers.values() for value in vars(book).values()
    )
    voxtool.save(on_the_host(result), ours := tmp_path / "gpu.h5", compress="gzip")
    voxtool.save(voxtool.network(rows, **options), theirs := tmp_path / "cpu.h5", compress="gzip")
    assert read_with_h5py(ours) == read_with_h5py(theirs)
    assert ours.stat().st_size <= 1.2 * theirs.stat().st_size
    voxtool.load(ours)


def test_arrays_stay_whole_if_the_gpu_has_no_room_to_deflate_them(monkeypatch):
    from voxtool.backends.cuda import runtime

    book = voxtool.rulebook(GPU.put(shell(32)[0]), kernel=3, subm=True)
    pairs, empty = book.rulebook, runtime.empty
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "empty", lambda size, dtype: empty(1 << 45, dtype))
        deflate_results([book])
    assert book.rulebook is pairs
    deflate_results([book])
    assert type(book.rulebook) is DeflatedArray
