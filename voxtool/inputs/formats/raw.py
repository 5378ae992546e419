"""Files with no header: `.bin` scans, and labels as `.label` or `.bin`."""

from typing import IO

import numpy as np

from voxtool.core.errors import DataError
from voxtool.inputs.formats import raw_rows
from voxtool.inputs.formats.files import size_of
from voxtool.inputs.formats.numpy_files import RawArray
from voxtool.inputs.names import without_gz
from voxtool.inputs.options import ReadOptions, advice
from voxtool.inputs.tree import Entry, listing


def _sample(stream: IO[bytes], dtype: np.dtype, width: int) -> np.ndarray:
    """Values from a third of the way in, past any blank rows at the start. They start at an even row."""
    block, two_rows = raw_rows.SAMPLE_VALUES * dtype.itemsize, 2 * width * dtype.itemsize
    stream.seek(size_of(stream) // 3 // block * block // two_rows * two_rows)
    data = stream.read(block)
    stream.seek(0)
    return np.frombuffer(data, dtype, len(data) // dtype.itemsize)


def read_bin(stream: IO[bytes], options: ReadOptions) -> Entry:
    """Little-endian rows with no header, as KITTI and nuScenes store them. Defaults must suit the values."""
    width, size = (
        options.width or (5 if without_gz(stream.name).lower().endswith(".pcd.bin") else 4),
        size_of(stream),
    )
    sample = _sample(stream, dtype := np.dtype(options.bin_dtype or "float32").newbyteorder("<"), width)
    if not options.bin_dtype and (likely := raw_rows.other_type(sample, width)) is not None:
        raise DataError(
            f"Its values look like {likely}, not float32."
            if likely
            else "Its values do not look like float32.",
            lambda option: f"Say what they are, as in {option('bin_dtype', likely or 'float64')}.",
        )
    fitting = [other for other in raw_rows.WIDTHS if not size % (dtype.itemsize * other)]
    found = options.width or raw_rows.likely_width(sample, width, fitting)
    if found and found != width:
        raise DataError(
            f"Its values look like rows of {found}, not of {width}.",
            lambda option: f"Give {option('width', found)}, or {option('width', width)} if that is right.",
        )
    # Only bare x, y and z, with or without normals, make columns that are all alike.
    if not found and width == 4 and {3, 4} <= set(fitting):
        widths = listing(other for other in fitting if other <= 6)
        cause = f"Its columns are all alike, so nothing shows which of {widths} values make a row."
        raise DataError(cause, advice("Say how many with {width}."))
    if size % (dtype.itemsize * width):
        cause = f"Its {size:,} bytes are not whole rows of {width} {dtype.name} values."
        if fitting:
            raise DataError(cause, lambda option: f"Give {option('width')}: {listing(fitting)} would fit.")
        raise DataError(cause, "It may be truncated.")
    entry = RawArray(stream, False, "", None, (size // (dtype.itemsize * width), width), dtype)
    entry.by_column, entry.note = False, f"{dtype.name} rows of width {width}"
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
