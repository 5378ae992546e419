"""Encoding and decoding chunks: byte shuffle, gzip or zstd at level 1, then Fletcher-32."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from math import prod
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
from voxtool.store.filters import LEVEL, deflate, fletcher32, padded, shuffle, unshuffle

COMPRESSIONS = ("none", "gzip", "zstd")
FILTER_IDS = {"gzip": 1, "zstd": 32015}
_SHUFFLE_ID = 2
_FLETCHER32 = Filter(3, b"fletcher32", ())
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
        parameters = zstd.ZstdCompressionParameters.from_level(LEVEL, min_match=5)
        _per_thread.zstd = zstd.ZstdCompressor(compression_params=parameters)
    return _per_thread.zstd


def filters_of(compression: str, itemsize: int) -> tuple[Filter, ...]:
    """How a reader undoes the encoding."""
    if compression == "none":
        return ()
    name = b"deflate" if compression == "gzip" else b"zstd"
    return (
        Filter(_SHUFFLE_ID, b"shuffle", (itemsize,)),
        Filter(FILTER_IDS[compression], name, (LEVEL,)),
        _FLETCHER32,
    )


def decode_chunk(data: bytes, compression: str, chunk: Shape, out: _HostArray) -> None:
    """Fill `out`, which is smaller than `chunk` at a dataset's edge. The Fletcher-32 sum is not checked."""
    nbytes, packed = prod(chunk) * out.itemsize, memoryview(data)[:-4]
    if compression == "gzip":
        raw = isal_zlib.decompress(packed, bufsize=nbytes)
    else:
        zstd = require("zstandard", "compress", "zstd compression")
        if not hasattr(_per_thread, "unzstd"):
            _per_thread.unzstd = zstd.ZstdDecompressor()
        # A damaged size would be allocated before anything is decoded.
        raw = _per_thread.unzstd.decompress(packed) if zstd.frame_content_size(packed) == nbytes else b""
    planes = np.frombuffer(raw, np.uint8).reshape(out.itemsize, *chunk)
    unshuffle(planes[(slice(None), *map(slice, out.shape))], out)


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
        # HDF5 stores a chunk at the edge whole. A part is one run of it, so zeros follow.
        itemsize, length = part.itemsize, prod(chunk)
        if self.compression == "none":
            return key, padded(as_bytes(part)[None], 1, itemsize * length)[0]
        planes = shuffle(as_bytes(part), itemsize)
        if self.compression == "gzip":
            packed = deflate(padded(planes, len(planes), length), itemsize * length)
        else:
            packed = _zstd_compressor().compress(padded(planes, itemsize, length).ravel())
        return key, packed + fletcher32(packed)
