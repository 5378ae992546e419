"""The messages of a ROS 1 bag, a ROS 2 bag or an MCAP file, by topic and number, through rosbags."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from voxtool.core.errors import FileError, first_line
from voxtool.core.extras import require
from voxtool.core.progress import report
from voxtool.inputs.formats.bag_files import readable_bag
from voxtool.inputs.formats.files import parsing

_NEAR = 16
"""Reading past this many messages is quicker than finding every message's time."""
_ZSTD = b"\x28\xb5\x2f\xfd"
"""How zstd's data starts. A plain ROS 2 message starts with a zero."""
_REPAIR = "If its recording was cut short, run `rosbag reindex`, `ros2 bag reindex` or `mcap recover`."


@cache
def _decoder(is_ros_1: bool) -> Any:
    """The standard messages never change, so a bag's own definitions need not be parsed, or be there."""
    from rosbags.typesys import Stores, get_typestore

    store = get_typestore(Stores.ROS1_NOETIC if is_ros_1 else Stores.ROS2_HUMBLE)
    return store.deserialize_ros1 if is_ros_1 else store.deserialize_cdr


def _unpacked(message: bytes) -> bytes:
    """Only a ROS 2 bag's folder says that its messages are compressed, and one file may be named alone."""
    if message[:4] != _ZSTD:
        return message
    zstandard = require("zstandard", "ros", "Reading a compressed ROS 2 bag")
    return zstandard.ZstdDecompressor().decompressobj().decompress(message)


@contextmanager
def _library_errors() -> Iterator[None]:
    from rosbags import rosbag1, rosbag2

    with parsing():
        try:
            yield
        except (rosbag1.ReaderError, rosbag2.ReaderError) as error:
            raise FileError(f"It cannot be read as a ROS bag: {first_line(error)}.", _REPAIR) from error


def _close(stack: ExitStack) -> None:
    with suppress(Exception):  # Nothing was written, and nobody is left to tell.
        stack.close()


class Messages:
    """One topic's messages, in the order of their recording. Reading them in turn takes one pass."""

    def __init__(self, reader: Any, connections: list[Any], is_ros_1: bool, lock: threading.Lock) -> None:
        self._reader, self._connections, self._is_ros_1, self._lock = reader, connections, is_ros_1, lock
        self.topic, self.type_name = connections[0].topic, connections[0].msgtype
        self.count = sum(connection.msgcount for connection in connections)
        self._times: np.ndarray | None = None
        self._cursor: Iterator[Any] | None = None
        self._next = self._earliest = 0
        """The number of the cursor's next message, and the time before which it leaves messages out."""
        self._last: tuple[int, Any] = -1, None

    def _miscounted(self, how: str) -> FileError:
        return FileError(f"Its index gives {self.topic} {self.count:,} messages, but it has {how}.", _REPAIR)

    def _find_times(self) -> np.ndarray:
        """When each message was recorded, which is all that rosbags can seek by."""
        if self._is_ros_1:
            indexes = (self._reader.indexes[connection.id] for connection in self._connections)
            return np.sort(np.fromiter((entry.time for index in indexes for entry in index), np.uint64))
        times = []
        for _, time, _ in self._reader.messages(self._connections):
            times.append(time)
            report("Indexing", len(times), self.count)
        if len(times) != self.count:
            raise self._miscounted(f"{len(times):,}")
        return np.array(times, np.uint64)

    def _seek(self, number: int) -> Iterator[Any]:
        """An iterator whose next message is `number`. Times may repeat, or go back between a bag's files."""
        cursor, self._cursor, skipped = self._cursor, None, number - self._next
        has_all = self._times is None or (self._times[self._next : number + 1] >= self._earliest).all()
        if cursor and has_all and 0 <= skipped < _NEAR:
            return _after(cursor, skipped)
        if number < _NEAR:
            self._earliest = 0
            return _after(self._reader.messages(self._connections), number)
        if self._times is None:
            self._times = self._find_times()
        self._earliest = int(self._times[number])
        skipped = int((self._times[:number] >= self._earliest).sum())
        return _after(self._reader.messages(self._connections, start=self._earliest), skipped)

    def read(self, number: int) -> Any:
        """A message, decoded."""
        with self._lock, _library_errors():
            if self._last[0] != number:
                cursor = self._seek(number)
                if (found := next(cursor, None)) is None:
                    raise self._miscounted("fewer")
                if number == self.count - 1 and next(cursor, None):
                    raise self._miscounted("more")
                data = found[2] if self._is_ros_1 else _unpacked(found[2])
                self._last = number, _decoder(self._is_ros_1)(data, self.type_name)
                self._cursor, self._next = cursor, number + 1
            return self._last[1]


def _after(messages: Iterator[Any], skipped: int) -> Iterator[Any]:
    next(islice(messages, skipped, skipped), None)
    return messages


class Recording:
    """An open bag, which closes when nothing refers to it. Threads may share it."""

    def __init__(self, path: Path) -> None:
        require("rosbags", "ros", "Reading ROS bags and MCAP")
        from rosbags import rosbag1, rosbag2

        stack, lock, topics = ExitStack(), threading.Lock(), dict[tuple[str, str], list[Any]]()
        self.close = weakref.finalize(self, _close, stack)
        with _library_errors():
            readable, is_ros_1 = readable_bag(path, stack)
            reader = stack.enter_context((rosbag1 if is_ros_1 else rosbag2).Reader(readable))
        for connection in reader.connections:  # ROS 1 records `points` as typed, and plays it as `/points`.
            topics.setdefault((connection.topic.strip("/"), connection.msgtype), []).append(connection)
        self.topics = [Messages(reader, topics[key], is_ros_1, lock) for key in sorted(topics)]
