"""What HDF5's shuffle, deflate and Fletcher-32 filters do to one chunk's bytes."""

from collections.abc import Sequence
from functools import cache
from struct import pack
from typing import Any

import numpy as np
from isal import isal_zlib

LEVEL = 1
_WORD_SIZES = (2, 4, 8)
_ZLIB_HEADER, _LAST_BLOCK = b"\x78\x01", b"\x03\x00"
_ADLER_MODULUS = 65521
_RUN_OF_ZEROS = 1 << 16
_ONES, _COLUMNS = np.ones(256, np.uint64), np.arange(256, dtype=np.uint64)

_Bytes = np.ndarray[Any, Any]


def shuffle(data: _Bytes, itemsize: int) -> _Bytes:
    """The byte planes: every element's first byte, then every element's second, and so on.

    Row numbers and coordinates leave their high bytes zero, and those planes are left out.
    """
    if itemsize not in _WORD_SIZES:
        return np.ascontiguousarray(data.reshape(-1, itemsize).T)
    bits = int(np.bitwise_or.reduce(data.view(f"<u{itemsize}"))).bit_length()
    planes = np.empty((-(-bits // 8) or 1, len(data) // itemsize), np.uint8)
    # Byte i of an element is the low byte of the word that starts there. Narrowing such words is vectorised,
    # and four times as fast as transposing bytes. The last element's words would overrun.
    words = np.ndarray(planes[:, :-1].shape, f"<u{itemsize}", data, strides=(1, itemsize))
    np.copyto(planes[:, :-1], words, casting="unsafe")
    planes[:, -1] = data[-itemsize:][: len(planes)]
    return planes


def unshuffle(planes: _Bytes, out: _Bytes) -> None:
    """Put elements together from their byte planes, `[itemsize, *out.shape]`."""
    if out.itemsize not in _WORD_SIZES:
        out[..., None].view(np.uint8)[...] = np.moveaxis(planes, 0, -1)
        return
    # Shifting whole words is vectorised, unlike placing bytes. The words are as narrow as the values allow.
    *lower, highest = _without_zero_planes(planes)
    words = highest.astype(f"<u{1 << len(lower).bit_length()}")
    for plane in reversed(lower):
        words <<= 8
        words |= plane
    out.view(f"<u{out.itemsize}")[...] = words


def _without_zero_planes(planes: _Bytes) -> _Bytes:
    """Those of a word's `planes` that `shuffle` would have made."""
    while len(planes) > 1 and not planes[-1].max():
        planes = planes[:-1]
    return planes


def padded(planes: _Bytes, count: int, length: int) -> _Bytes:
    """`planes`, filled up with zeros to `[count, length]`."""
    if planes.shape == (count, length):
        return planes
    whole, (made, filled) = np.empty((count, length), np.uint8), planes.shape
    whole[:made, :filled], whole[:made, filled:], whole[made:] = planes, 0, 0
    return whole


def deflate(planes: _Bytes, size: int) -> bytes:
    """A zlib stream of `planes`, and then zeros up to `size` bytes.

    Each plane of a word gets a Huffman code of its own, since their bytes are spread differently.
    """
    parts = [plane.data for plane in (planes if len(planes) <= max(_WORD_SIZES) else [planes.ravel()])]
    zeros, adler = size - planes.size, 1
    for part in parts:
        adler = isal_zlib.adler32(part, adler)
    (runs, rest), (sum_of_sums, total) = divmod(zeros, _RUN_OF_ZEROS), divmod(adler, 1 << 16)
    trailer = pack(">2H", (sum_of_sums + zeros * total) % _ADLER_MODULUS, total)
    return b"".join([_ZLIB_HEADER, *_blocks(parts, rest), _run_of_zeros() * runs, _LAST_BLOCK, trailer])


def _blocks(parts: Sequence[memoryview], zeros: int) -> list[bytes]:
    """Deflate blocks for each part, the last with `zeros` added. They end on a byte, so others may follow.

    With no history yet, ISA-L's main loop hashes the address of its own state, which now and then changes a
    match. A first block too short for that loop gives it a history, and so the same bytes on every run.
    """
    stream, blocks = isal_zlib.compressobj(LEVEL, wbits=-15), []
    *others, last = parts[0][:16], parts[0][16:], *parts[1:]
    for part in others:
        blocks += [stream.compress(part), stream.flush(isal_zlib.Z_SYNC_FLUSH)]
    return [
        *blocks,
        stream.compress(last),
        stream.compress(bytes(zeros)),
        stream.flush(isal_zlib.Z_SYNC_FLUSH),
    ]


@cache
def _run_of_zeros() -> bytes:
    return b"".join(_blocks([memoryview(bytes(_RUN_OF_ZEROS))], 0))


def fletcher32(data: bytes | memoryview) -> bytes:
    """HDF5's chunk checksum, with which any reader notices a changed byte before it decompresses.

    It is the sum of the big-endian words and the sum of their running sums, each folded into 1..65535.
    Leading zeros change neither, so the words form a matrix, whose row and column sums give both.
    Swapping a word's bytes multiplies it by 256 in this arithmetic, so that is left until the end.
    """
    odd = len(data) % 2
    words = np.frombuffer(b"".join([bytes(-(len(data) + odd) % 512), data, bytes(odd)]), "<u2")
    matrix = words.astype(np.uint32).reshape(-1, 256)
    rows, columns = np.add.reduce(matrix, 1, np.uint32), np.add.reduce(matrix, 0, np.uint32)
    total = int(columns @ _ONES)
    weighted = 256 * int(rows @ np.arange(len(rows), dtype=np.uint64)) + int(columns @ _COLUMNS)
    first, second = 256 * total, 256 * (len(words) * total - weighted)
    return pack("<2H", (first - 1) % 0xFFFF + 1, (second - 1) % 0xFFFF + 1)
