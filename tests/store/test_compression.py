import mmap
import threading
import zlib

import numpy as np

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
