import mmap
import threading
import zlib
from itertools import product

import numpy as np
import pytest

from voxtool.store.compression import ChunkEncoder


def test_gzip_does_not_depend_on_where_the_compressors_state_lies():
    # The four bytes from the third come again, and match only if their hash was the right one.
    data = np.random.default_rng(0).integers(256, size=400, dtype=np.uint8)
    data[20:60] = data[2:42]
    data[60:] = 0
    encoder, found, held = ChunkEncoder("gzip", 1), set(), []

    def encode():
        ((_, chunk),) = encoder.encode([(None, data, data.shape)])
        found.add(chunk)

    try:
        for number in range(3000):  # Each thread gets a new stack, and the heap moves on too.
            threading.stack_size((1 << 20) + 65536 * number)
            held += [mmap.mmap(-1, 65536), np.empty(100_000, np.uint8)]
            (thread := threading.Thread(target=encode)).start()
            thread.join()
    finally:
        threading.stack_size(0)
    (chunk,) = found
    assert zlib.decompress(chunk[:-4]) == data.tobytes()


@pytest.mark.parametrize("dtype", ["u1", "<i2", "<i4", ">i4", "<i8", "<f4", "<c16", "S3"])
@pytest.mark.parametrize("length", [1, 2, 16, 17, 1000, 2**15, 2**16, 70_001])
def test_a_gzip_chunk_is_zlib_of_the_padded_and_shuffled_values(dtype, length):
    dtype, rng, encoder = np.dtype(dtype), np.random.default_rng(length), ChunkEncoder("gzip", 1)
    for used, filled in product(range(min(dtype.itemsize, 8) + 1), {1, (length + 1) // 2, length}):
        whole = np.zeros((length, dtype.itemsize), np.uint8)
        whole[:filled, : max(used - 1, 0)] = rng.integers(4, size=(filled, max(used - 1, 0)))
        whole[filled - 1, :used] = 255  # Only the last element reaches the highest plane.
        part = whole[:filled].view(dtype.newbyteorder("<"))[:, 0].astype(dtype)
        ((_, chunk),) = encoder.encode([(None, part, (length,))])
        stream = zlib.decompressobj()
        assert stream.decompress(chunk) == whole.T.tobytes()
        assert (stream.eof, len(stream.unused_data)) == (True, 4)
