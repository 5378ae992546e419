"""Files with no header: `.bin` scans, and labels as `.label` or `.bin`."""

from typing import IO

import numpy as np

from voxtool.core.errors import DataError
from voxtool.inputs.formats.files import size_of
from voxtool.inputs.formats.numpy_files import RawArray
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Entry, listing


def read_bin(stream: IO[bytes], options: ReadOptions) -> Entry:
    """Rows of little-endian float32 with no header, as KITTI and nuScenes store them."""
    width, size = options.width or (5 if stream.name.lower().endswith(".pcd.bin") else 4), size_of(stream)
    if size % (4 * width):
        cause = f"Its {size:,} bytes are not whole rows of {width} float32 values."
        if fitting := [other for other in range(3, 10) if not size % (4 * other)]:
            raise DataError(cause, lambda option: f"Give {option('width')}: {listing(fitting)} would fit.")
        raise DataError(cause, "It may be truncated.")
    entry = RawArray(stream, False, "", None, (size // (4 * width), width), "<f4")
    entry.by_column, entry.note = False, f"float32 rows of width {width}"
    return entry


class _KittiLabels(RawArray):
    """The class is in the low 16 bits; the high ones number the instance."""

    def read(self) -> np.ndarray:
        return super().read() & 0xFFFF

    def read_part(self, part: slice) -> np.ndarray:
        return super().read_part(part) & 0xFFFF


def read_label(stream: IO[bytes], _options: ReadOptions) -> Entry:
    """SemanticKITTI's `.label` files, as int32."""
    if (size := size_of(stream)) % 4:
        raise DataError(f"Its {size:,} bytes are not whole uint32 labels.", "Copy or download it again.")
    return _KittiLabels(stream, False, "", None, (size // 4,), "<i4")


class RawLabels(RawArray):
    """Labels in a `.bin` file: bytes as in nuScenes, or int64 as in mmdetection3d. Only the size tells."""

    def fit(self, count: int) -> None:
        """Be int64 if that makes `count` labels."""
        if self.shape == (8 * count,) and self.dtype.itemsize == 1:
            self.shape, self.dtype = (count,), np.dtype("<i8")


def read_raw_labels(stream: IO[bytes], _options: ReadOptions) -> Entry:
    """A `.bin` file that was named as labels."""
    return RawLabels(stream, False, "", None, (size_of(stream),), np.uint8)
