"""ROS' `sensor_msgs/PointCloud2`: packed rows of typed fields, as in a binary PCD file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from voxtool.core.errors import FileError
from voxtool.core.limits import check_rows
from voxtool.inputs.formats.clouds import Field, add_fields
from voxtool.inputs.formats.counts import settle_count
from voxtool.inputs.formats.files import damaged
from voxtool.inputs.options import ReadOptions, advice
from voxtool.inputs.tree import Entry

TYPE_NAME = "sensor_msgs/msg/PointCloud2"
_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "u1"), 1))
"""By `PointField.datatype`. The last is a bool."""


def _point_bytes(message: Any, label: str, options: ReadOptions) -> np.ndarray:
    """uint8 `[points, point_step]`, without the padding that may end each row of an organised cloud."""
    data, height, step = message.data, message.height, message.point_step
    count, row_bytes = height * message.width, message.width * step
    check_rows(count, "points")
    if (
        height <= 1 or len(data) == count * step
    ):  # Drivers often leave `row_step` wrong where it says nothing.
        stride = row_bytes
    elif (stride := message.row_step) < row_bytes:
        raise damaged(f"{label} has rows of {row_bytes:,} bytes, but a row_step of {stride:,}")
    end = (height - 1) * stride + row_bytes if count else 0
    if len(data) < end or (count and not step):
        raise damaged(f"{label} has {len(data):,} bytes for {count:,} points of {step} bytes")
    extra = (len(data) - max(height * message.row_step, end)) // step if step else 0
    more = settle_count(count, extra, options, label) - count if extra > 0 and data[end:].any() else 0
    rows = np.lib.stride_tricks.as_strided(data, (height, row_bytes), (stride, 1), writeable=False)
    points = rows.reshape(count, step)
    return np.vstack([points, data[len(data) - extra * step :].reshape(more, step)]) if more else points


class Cloud(Entry):
    """One message as a table of points, with its header's time as the attribute `stamp`, in nanoseconds.

    A message with no points has the `usual` fields, since it often lists none.
    """

    is_table = holds_points = True

    def __init__(
        self, name: str, topic: Entry, message: Any, usual: Sequence[Any], options: ReadOptions
    ) -> None:
        super().__init__(name, topic)
        self.label = f"message {name} of {topic.path}"
        self._stamp = message.header.stamp.sec * 10**9 + message.header.stamp.nanosec
        points = _point_bytes(message, self.label, options)
        for declared in message.fields if len(points) else usual:
            if declared.datatype in _TYPES:
                dtype = np.dtype("<>"[bool(message.is_bigendian)] + _TYPES[declared.datatype])
                self._add_field(Field(declared.name, dtype, declared.count or 1), declared.offset, points)
            elif declared.name != "_":
                cause = f"The field {declared.name} of {self.label} has the unknown type {declared.datatype}."
                entry = self.adopt(Entry(declared.name, self, (len(points),), np.uint8))
                entry.fault = FileError(cause, advice("Name the other fields with {features}."))

    def _add_field(self, field: Field, offset: int, points: np.ndarray) -> None:
        size = field.dtype.itemsize * field.repeats
        if len(points) and offset + size > points.shape[1]:
            raise damaged(
                f"the field {field.name} of {self.label} lies outside its {points.shape[1]}-byte points"
            )
        stored = points[:, offset : offset + size] if len(points) else np.empty((0, size), np.uint8)
        add_fields(self, [field], [stored.view(field.dtype)])

    def release(self) -> None:
        """Let go of the message's bytes now. Entries refer to each other, so they are freed only late."""
        for member in self._members.values():
            member._load = None

    def attribute_names(self) -> list[str]:
        return ["stamp"]

    def attribute(self, name: str) -> Any:
        return self._stamp if name == "stamp" else None
