"""Chunk filters: byte shuffle, gzip or zstd at level 1, then Fletcher-32."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from struct import pack
from typing import Any, TypeVar

import numpy as np
from isal import isal_zlib

from voxtool.core.errors import OptionError
from voxtool.core.extras import require
from voxtool.core.geometry import Shape
from voxtool.host.cores import usable_cores
from voxtool.host.threads import Threads
from voxtool.store.blocks import as_bytes
from voxtool.store.encoder.messages import Filter

COMPRESSIONS = ("none", "gzip", "zstd")
FILTER_IDS = {"gzip": 1, "zstd": 32015}
_SHUFFLE_ID = 2
_FLETCHER32 = Filter(3, b"fletcher32", ())
_LEVEL = 1
_MOST_THREADS = 16

_Key = TypeVar("_Key")
_HostArray = np.ndarray[Any, Any]
_per_thread = threading.local()


def check_compression(name: str) -> None:
    """Refuse an unknown compression, or one whose extra is not installed."""
    if name not in COMPRESSIONS:
        raise OptionError(f"Unknown compression {name!r}.", f"Choose one of {', '.join(COMPRESSIONS)}.")
    if name == "zstd":
        _zstd_compressor()


def _zstd_compressor() -> Any:
    if not hasattr(_per_thread, "zstd"):
        zstd = require("zstandard", "compress", "zstd compression")
        # Row numbers repeat in short runs, which level 1 would otherwise pass over.
        parameters = zstd.ZstdCompressionParameters.from_level(_LEVEL, min_match=5)
        _per_thread.zstd = zstd.ZstdCompressor(compression_params=parameters)
    return _per_thread.zstd


def _deflate(data: memoryview) -> bytes:
    """A zlib stream, the same on every run.

    With no history yet, ISA-L's main loop hashes the address of its own state, which now and then changes a
    match. A first block too short for that loop gives it a history.
    """
    stream = isal_zlib.compressobj(_LEVEL)
    first = stream.compress(data[:16]) + stream.flush(isal_zlib.Z_SYNC_FLUSH)
    return b"".join([first, stream.compress(data[16:]), stream.flush()])


def _shuffle(data: _HostArray, itemsize: int) -> _HostArray:
    """Every element's first byte, then every element's second, and so on."""
    if itemsize not in (2, 4, 8):
        return data.reshape(-1, itemsize).T.ravel()
    # Byte i of an element is the low byte of the word that starts there. Narrowing such words is vectorised,
    # and four times as fast as transposing bytes. The last element's words would overrun.
    planes = np.empty((itemsize, len(data) // itemsize), np.uint8)
    words = np.ndarray(planes[:, :-1].shape, f"<u{itemsize}", data, strides=(1, itemsize))
    np.copyto(planes[:, :-1], words, casting="unsafe")
    planes[:, -1] = data[-itemsize:]
    return planes.ravel()


def _fletcher32(data: bytes) -> bytes:
    """HDF5's chunk checksum, with which any reader notices a changed byte before it decompresses.

    It is the sum of the big-endian words and the sum of their running sums, each folded into 1..65535.
    Leading zeros change neither, so the words form a matrix, whose row and column sums give both.
    Swapping a word's bytes multiplies it by 256 in this arithmetic, so that is left until the end.
    """
    words = np.frombuffer(data, "<u2", len(data) // 2)
    odd = len(data) % 2
    matrix = np.empty((len(words) + odd + 255) // 256 * 256, np.uint32)
    start = len(matrix) - len(words) - odd
    matrix[:start], matrix[-1] = 0, data[-1]
    matrix[start : start + len(words)] = words
    rows, columns = (matrix.reshape(-1, 256).sum(axis, np.uint32).cumsum(dtype=np.uint64) for axis in (1, 0))
    sums = int(rows[-1]), 256 * int(rows[:-1].sum()) + int(columns.sum())
    return pack("<2H", *((256 * total - 1) % 0xFFFF + 1 for total in sums))


class ChunkEncoder:
    """Turns parts of an array into stored chunks. The bytes do not depend on the number of threads."""

    def __init__(self, compression: str, threads: int | None) -> None:
        check_compression(compression)
        self.compression = compression
        self._threads = 1 if compression == "none" else threads or min(usable_cores(), _MOST_THREADS)
        self._pool = Threads(self._threads, "voxtool-compress") if self._threads > 1 else None

    def close(self) -> None:
        """Stop the threads."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def filters(self, itemsize: int) -> tuple[Filter, ...]:
        """How a reader undoes the encoding."""
        if self.compression == "none":
            return ()
        name = b"deflate" if self.compression == "gzip" else b"zstd"
        shuffle = Filter(_SHUFFLE_ID, b"shuffle", (itemsize,))
        return shuffle, Filter(FILTER_IDS[self.compression], name, (_LEVEL,)), _FLETCHER32

    def encode(self, items: Iterable[tuple[_Key, _HostArray, Shape]]) -> Iterator[tuple[_Key, Any]]:
        """For each (key, part, chunk shape), in order, the key and the chunk's bytes."""
        if self._pool is None:
            yield from (self._encode_one(*item) for item in items)
            return
        running: deque[Future[Any]] = deque()
        for key, part, chunk in items:
            running.append(self._pool.submit(self._encode_one, key, part, chunk))
            if len(running) > 2 * self._threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)

    def _encode_one(self, key: _Key, part: _HostArray, chunk: Shape) -> tuple[_Key, Any]:
        if part.shape != chunk:  # HDF5 stores a chunk at the edge whole.
            whole = np.zeros(chunk, part.dtype)
            whole[tuple(map(slice, part.shape))] = part
            part = whole
        data = as_bytes(part)
        if self.compression == "none":
            return key, data
        data = _shuffle(data, part.itemsize)
        packed = _deflate(data.data) if self.compression == "gzip" else _zstd_compressor().compress(data)
        return key, packed + _fletcher32(packed)
