"""The checksums that a voxtool result carries, and checking against them whatever is read from it.

Each is a 64-bit XXH3. There is one for every dataset and attribute. In a result of several frames, a large
dataset also has one for every block of its bytes, so that a frame can be checked without reading the rest.
"""

import json
from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

import h5py
import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_64_intdigest

from voxtool.core.errors import FileError
from voxtool.inputs.formats.hdf5 import check_dataset, read_attribute

BLOCK_GROUP = "block_checksums"
BLOCK_SIZE = 8192
"""In bytes. The format fixes it."""
OF_ATTRIBUTES = "attribute_checksums"
TYPE_KEY = ""
"""In place of an attribute's name there, this stands for a dataset's type, which its bytes do not show."""
_STEP_BYTES = 16 << 20


def broken(where: h5py.HLObject | str, problem: str) -> FileError:
    """The error for a result that is not as it was written."""
    name = where if isinstance(where, str) else where.name
    return FileError(f"{name} {problem}.", "The result is damaged or was edited: make it again.")


def mismatch(dataset: h5py.Dataset | str) -> FileError:
    """The error for a dataset whose values have changed."""
    return broken(dataset, "does not match its checksum")


def read_checksums(group: h5py.Group) -> dict[str, str]:
    """The checksum of each dataset that the result was written with, by its path from `group`."""
    try:
        listed = json.loads(read_attribute(group, "checksums"))
    except (TypeError, ValueError):
        listed = None
    if not isinstance(listed, dict) or not listed:
        raise broken(group, "has no valid checksums attribute")
    return listed


def attribute_checksums(holders: Mapping[str, Mapping[str, Any]]) -> str:
    """The attribute `OF_ATTRIBUTES`, from the attributes of a group (".") and of its datasets, by path."""
    return json.dumps(
        {
            path: {name: _of_attribute(value) for name, value in attrs.items()}
            for path, attrs in holders.items()
        }
    )


def _of_attribute(value: Any) -> str:
    """Equal for a value that is about to be written, and for that value as it is read back."""
    if isinstance(value, str):
        return xxh3_64_hexdigest(value.encode(errors="surrogateescape"))
    try:
        text = json.dumps(value if type(value) is int else np.asarray(value).tolist(), default=float)
    except (TypeError, ValueError):  # No such value can be stored, which the encoder will say.
        return ""
    return xxh3_64_hexdigest(text.encode())


def check_attributes(group: h5py.Group) -> None:
    """Refuse a result whose attributes, or those of its datasets, have changed. Added ones are ignored."""
    text = read_attribute(group, OF_ATTRIBUTES)
    # Version 0.1.0 wrote no such attribute, but copied it from any result that it had loaded.
    if text is None or read_attribute(group, "generator") == "voxtool 0.1.0":
        return
    try:
        listed = {path: dict(checksums) for path, checksums in json.loads(text).items()}
    except (TypeError, ValueError, AttributeError):
        raise broken(group, f"has no valid {OF_ATTRIBUTES} attribute") from None
    for path, checksums in listed.items():
        if (holder := group if path == "." else group.get(path)) is None:
            raise broken(group, f"lacks the dataset {path}")
        for name, expected in checksums.items():
            value = holder.dtype.name if name == TYPE_KEY else read_attribute(holder, name)
            if _of_attribute(value) != expected:
                what = "a type" if name == TYPE_KEY else f"an attribute, {name},"
                raise broken(holder, f"has {what} that does not match its checksum")


def blocks_path(path: str) -> str:
    """Where the checksums of a dataset's blocks are. Both paths start from the result's group."""
    return f"{BLOCK_GROUP}/{path.replace('/', '.')}"


def block_checksums(pieces: Iterable[np.ndarray]) -> np.ndarray:
    """uint64: the checksum of each block of the bytes that come in `pieces`. The last block may be short."""
    found: list[int] = []
    rest = memoryview(b"")
    for piece in pieces:
        data = memoryview(b"".join((rest, piece.data))) if rest else piece.data
        end = len(data) - len(data) % BLOCK_SIZE
        found += [xxh3_64_intdigest(data[at : at + BLOCK_SIZE]) for at in range(0, end, BLOCK_SIZE)]
        rest = data[end:]
    return np.array(found + [xxh3_64_intdigest(rest)] * bool(rest), np.uint64)


def _bytes_of(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, values.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)


class ResultDataset:
    """Checks the reading of a dataset that is part of a result, where that result is a command's input."""

    def __init__(self, dataset: h5py.Dataset, expected: str, blocks: h5py.Dataset | None) -> None:
        self._dataset, self._expected, self.blocks = dataset, expected, blocks
        self._row_bytes = prod(dataset.shape[1:]) * dataset.dtype.itemsize

    def check(self, values: np.ndarray | None = None) -> None:
        """Check all the dataset's `values`. Without them, it is read a piece at a time."""
        dataset, digest = self._dataset, xxh3_64()
        if values is None and dataset.shape:
            check_dataset(dataset)
            step = max(_STEP_BYTES // max(self._row_bytes, 1), 1)
            for start in range(0, len(dataset), step):
                digest.update(_bytes_of(dataset[start : start + step]).data)
        else:
            digest.update(_bytes_of(dataset[...] if values is None else values).data)
        if digest.hexdigest() != self._expected:
            raise mismatch(dataset)

    def read_rows(self, part: slice) -> np.ndarray:
        """Some rows of a dataset that has `blocks`, after checking the blocks that they lie in."""
        assert self.blocks is not None
        rows, size = range(len(self._dataset))[part], self._row_bytes
        first, end = rows.start * size // BLOCK_SIZE, -(-rows.stop * size // BLOCK_SIZE)
        low = first * BLOCK_SIZE // size
        values = self._dataset[low : -(-end * BLOCK_SIZE // size)]
        data = _bytes_of(values)[first * BLOCK_SIZE - low * size : end * BLOCK_SIZE - low * size]
        if not np.array_equal(block_checksums([data]), self.blocks[first:end]):
            raise mismatch(self._dataset)
        return values[rows.start - low : rows.stop - low].copy()
