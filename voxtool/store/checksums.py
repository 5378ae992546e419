"""Checksums: the 64-bit XXH3 of values' row-major, little-endian bytes, as 16 hexadecimal digits."""

import xxhash

from voxtool.core.results import Array
from voxtool.store.blocks import byte_blocks


def checksum(*arrays: Array) -> str:
    """The checksum of arrays on any device, taken as one run of bytes."""
    digest = xxhash.xxh3_64()
    for array in arrays:
        for data in byte_blocks(array):
            digest.update(data.data)
    return digest.hexdigest()
