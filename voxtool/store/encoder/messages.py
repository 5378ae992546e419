"""Object header messages, each as bytes. Everything is little-endian; addresses and lengths take 8 bytes."""

from collections.abc import Sequence
from functools import lru_cache
from struct import pack
from typing import Any, NamedTuple

import numpy as np

from voxtool.core.errors import DataError, LimitError
from voxtool.core.geometry import Shape

UNDEFINED = 2**64 - 1
"""The address of nothing."""

_DATASPACE, _LINK_INFO, _DATATYPE, _FILL_VALUE, _LINK = 1, 2, 3, 5, 6
_LAYOUT, _GROUP_INFO, _FILTERS, ATTRIBUTE = 8, 10, 11, 12
_LARGEST_MESSAGE = 2**16 - 8
_INTEGER, _FLOAT, _STRING, _COMPOUND, _ENUM, _VARIABLE_LENGTH = 0, 1, 3, 6, 8, 9
_UTF8 = 1


class Filter(NamedTuple):
    """One step that each chunk went through."""

    identifier: int
    name: bytes
    parameters: tuple[int, ...]


def padded(data: bytes) -> bytes:
    """`data` with zeros up to a multiple of 8 bytes."""
    return data + bytes(-len(data) % 8)


def encode_text(text: str) -> bytes:
    """UTF-8. The undecodable bytes of a file name pass through, as h5py reads them."""
    try:
        if "\0" not in text:
            return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        pass
    raise DataError(
        f"HDF5 cannot store the text {text!r}.", "Remove its NUL or unpaired surrogate characters."
    )


def _message(kind: int, body: bytes) -> bytes:
    if (size := (len(body) + 7) & ~7) > _LARGEST_MESSAGE:
        raise LimitError(
            f"A name or attribute of {len(body):,} bytes exceeds HDF5's limit of {_LARGEST_MESSAGE:,}.",
            "Shorten it, or leave it out.",
        )
    return pack("<HH4x", kind, size) + body.ljust(size, b"\0")


def _type(type_class: int, flags: int, size: int, properties: bytes = b"") -> bytes:
    return pack("<II", 0x10 | type_class | flags << 8, size) + properties


@lru_cache(maxsize=256)
def datatype(dtype: np.dtype[Any]) -> bytes:
    """The type that h5py maps to `dtype`, but always little-endian."""
    size, bits = dtype.itemsize, 8 * dtype.itemsize
    if dtype.kind in "iu":
        return _type(_INTEGER, 0x08 if dtype.kind == "i" else 0, size, pack("<HH", 0, bits))
    if dtype.char in "efd":
        exponent, mantissa = np.finfo(dtype).nexp, np.finfo(dtype).nmant
        fields = pack("<HHBBBBI", 0, bits, mantissa, exponent, 0, mantissa, 2 ** (exponent - 1) - 1)
        return _type(_FLOAT, 0x20 | (bits - 1) << 8, size, fields)  # An implied leading 1; the sign's bit.
    if dtype.char in "FD":
        part = datatype(np.dtype(dtype.char.lower()))
        members = pack("<8sI28x", b"r", 0) + part + pack("<8sI28x", b"i", size // 2) + part
        return _type(_COMPOUND, 2, size, members)
    if dtype.kind == "b":
        return _type(_ENUM, 2, 1, datatype(np.dtype("i1")) + pack("<8s8sbb", b"FALSE", b"TRUE", 0, 1))
    if dtype.kind == "S":
        return _type(_STRING, 1 | _UTF8 << 4, size)  # Padded with NULs.
    raise DataError(f"Values of type {dtype} cannot be stored.", "Convert them to numbers or text.")


TEXT_TYPE = _type(_VARIABLE_LENGTH, 1 | _UTF8 << 8, 16, datatype(np.dtype("u1")))


def _dataspace(shape: Shape) -> bytes:
    return pack(f"<BB6x{len(shape)}Q", 1, len(shape), *shape)


@lru_cache(maxsize=1024)
def _attribute_head(name: str, value_type: bytes, shape: Shape) -> bytes:
    label, space = encode_text(name) + b"\0", _dataspace(shape)
    if not 1 < len(label) <= _LARGEST_MESSAGE:
        raise DataError(f"An attribute's name has {len(label) - 1:,} bytes.", "Give it a short name.")
    return (
        pack("<BxHHH", 1, len(label), len(value_type), len(space))
        + padded(label)
        + padded(value_type)
        + space
    )


def number_attribute(name: str, value: np.ndarray[Any, Any]) -> bytes:
    """An attribute that holds a number or an array of them."""
    return _message(ATTRIBUTE, _attribute_head(name, datatype(value.dtype), value.shape) + value.tobytes())


def text_attribute(name: str, shape: Shape, references: bytes) -> bytes:
    """An attribute that holds strings, given as `references` into the global heap."""
    return _message(ATTRIBUTE, _attribute_head(name, TEXT_TYPE, shape) + references)


GROUP = (_message(_LINK_INFO, pack("<2xQQ", UNDEFINED, UNDEFINED)), _message(_GROUP_INFO, bytes(2)))
"""What makes an object a group whose links are messages in its own header."""


def link(name: str, address: int) -> bytes:
    """A hard link to the object header at `address`."""
    label = encode_text(name)
    flags = 0x12  # A character set follows, then a 4-byte length.
    return _message(_LINK, pack("<BBBI", 1, flags, _UTF8, len(label)) + label + pack("<Q", address))


_LATE_FILL, _INCREMENTAL_FILL = (_message(_FILL_VALUE, pack("<4BI", 2, time, 2, 1, 0)) for time in (2, 3))
"""The default fill value, with libhdf5's default allocation time for contiguous and for chunked data."""


@lru_cache(maxsize=256)
def _array(shape: Shape, dtype: np.dtype[Any]) -> tuple[bytes, bytes]:
    return _message(_DATASPACE, _dataspace(shape)), _message(_DATATYPE, datatype(dtype))


def contiguous_dataset(shape: Shape, dtype: np.dtype[Any], address: int, nbytes: int) -> list[bytes]:
    """The messages of a dataset whose bytes lie at `address` in row-major order."""
    layout = pack("<BBQQ", 3, 1, address if nbytes else UNDEFINED, nbytes)
    return [*_array(shape, dtype), _LATE_FILL, _message(_LAYOUT, layout)]


def chunked_dataset(
    shape: Shape, dtype: np.dtype[Any], chunk: Shape, index: int, filters: Sequence[Filter]
) -> list[bytes]:
    """The messages of a dataset whose chunks are listed by the B-tree at `index`."""
    layout = pack(f"<BBBQ{len(chunk) + 1}I", 3, 2, len(chunk) + 1, index, *chunk, dtype.itemsize)
    pipeline = [_pipeline(tuple(filters))] if filters else []
    return [*_array(shape, dtype), _INCREMENTAL_FILL, *pipeline, _message(_LAYOUT, layout)]


@lru_cache(maxsize=64)
def _pipeline(filters: tuple[Filter, ...]) -> bytes:
    body = pack("<BB6x", 1, len(filters))
    for identifier, name, parameters in filters:
        label = padded(name + b"\0")
        body += pack("<HH2xH", identifier, len(label), len(parameters)) + label
        body += padded(pack(f"<{len(parameters)}I", *parameters))
    return _message(_FILTERS, body)


def object_header(messages: Sequence[bytes], links: int) -> bytes:
    """The header of an object that `links` hard links lead to."""
    if len(messages) >= 2**16:
        raise LimitError(
            f"An HDF5 object cannot hold {len(messages):,} members and attributes.", "Use fewer."
        )
    body = b"".join(messages)
    return pack("<BxHII4x", 1, len(messages), links, len(body)) + body
