"""Finding damage to a file's strings on which libhdf5 would loop for ever, deaf to signals."""

import os
from contextlib import suppress
from struct import Struct, error as StructError

import h5py

from voxtool.core.errors import FileError

_FORMAT = bytes.fromhex(
    "0100070014000800666f726d617400001901010010000000100000000100000000000800000000000100000000000000"
)
"""The attribute that marks a result, up to the reference to its text."""
_HEADER_BYTES = 4096
"""Enough of a result's object header to hold that attribute."""
_HEADER, _REFERENCE, _HEAP, _OBJECT = map(Struct, ("<B7xI4x", "<4xQ4x", "<4s4xQ", "<H6xQ"))


def check_heap(group: h5py.Group) -> None:
    """Refuse a result whose global heap has zeros in place of an object, as a lost disk block leaves."""
    heap, at = _heap_of(group), _HEAP.size
    while at + _OBJECT.size <= len(heap):
        number, length = _OBJECT.unpack_from(heap, at)
        # Object 0 is free space, and its length includes its header.
        if not (step := _OBJECT.size + length + -length % 8 if number else length):
            raise FileError("The text of its attributes is damaged.", "Make the result again.")
        at += step


def _heap_of(group: h5py.Group) -> bytes:
    """Empty for a group that we did not write, and for damage that libhdf5 refuses by itself."""
    with suppress(StructError, OverflowError, OSError, NotImplementedError):
        descriptor = h5py.h5i.get_file_id(group.id).get_vfd_handle()
        header = os.pread(descriptor, _HEADER_BYTES, h5py.h5g.get_objinfo(group.id).objno[0])
        version, size = _HEADER.unpack_from(header)
        (start,) = _REFERENCE.unpack_from(header[: _HEADER.size + size].partition(_FORMAT)[2])
        signature, size = _HEAP.unpack(os.pread(descriptor, _HEAP.size, start))
        if (version, signature) == (1, b"GCOL") and start + size <= os.fstat(descriptor).st_size:
            return os.pread(descriptor, size, start)
    return b""
