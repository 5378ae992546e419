"""A ROS bag as a tree: its topics, and in a topic of point clouds a table for each message."""

import os
from collections.abc import Hashable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from voxtool.core.errors import DataError, FileError
from voxtool.inputs.formats.point_cloud2 import TYPE_NAME, Cloud
from voxtool.inputs.formats.recording import Messages, Recording
from voxtool.inputs.options import ReadOptions
from voxtool.inputs.tree import Entry, counted, listing

_MOST_DAMAGED = 16
"""A topic that starts with this many damaged messages is given up."""


class Topic(Entry):
    """A topic's messages, numbered from 0."""

    def __init__(self, bag: Entry, messages: Messages, options: ReadOptions) -> None:
        super().__init__(messages.topic.strip("/"), bag, (messages.count,))
        self._messages, self._options, self.count = messages, options, messages.count
        self.has_clouds = messages.type_name == TYPE_NAME

    @property
    def type_name(self) -> str:
        return self._messages.type_name.replace("/msg/", "/")

    @cached_property
    def first_with_points(self) -> tuple[int, list[Any]]:
        """The number and the fields of the first sound message with points, which shows what all are like."""
        return self.remember("first with points", self._find_points)

    def _find_points(self) -> tuple[int, list[Any]]:
        faults = []
        for number in range(self.count):
            try:
                if (message := self._messages.read(number)).height * message.width:
                    Cloud(str(number), self, message, (), self._options).release()  # This checks its layout.
                    return number, message.fields
            except FileError as error:  # Whoever wants that frame gets the error then.
                faults.append(error)
                if len(faults) == _MOST_DAMAGED:
                    break
        if faults:
            raise faults[0]
        return 0, self._messages.read(0).fields

    def cloud(self, number: int) -> Cloud:
        """One message's points."""
        usual = self.first_with_points[1]
        return Cloud(str(number), self, self._messages.read(number), usual, self._options)


class Bag(Entry):
    """Its members are named by whole topics, slashes and all, since one topic may lie below another."""

    def __init__(self, recording: Recording, options: ReadOptions) -> None:
        super().__init__()
        self._recording = recording  # which stays open while this lives
        self._topics = [Topic(self, messages, options) for messages in recording.topics]
        for topic in self._topics:
            self.adopt(topic)

    def find(self, path: str) -> Entry | None:
        name = "/".join(filter(None, path.split("/")))
        return next((topic for topic in self._topics if topic.name == name), None) if name else self

    def clouds(self, path: str) -> Topic:
        """The topic of point clouds at `path`; or, for the root, the only one."""
        topics = [topic for topic in self._topics if topic.has_clouds and topic.count]
        named = [topic for topic in topics if path in ("/", topic.path)]
        if len(named) == 1:
            return named[0]
        if named:
            cause = f"It has {len(named)} topics of point clouds: {_described(named)}."
        elif topics:
            cause = f"It has no point clouds in {path}, but in {_described(topics)}."
        else:
            cause = (
                f"It has no PointCloud2 messages. Its topics: {_described(self._topics, len(self._topics))}."
            )
            raise DataError(
                cause, "Record the topic on which the sensor's driver publishes its point clouds."
            )
        raise DataError(cause, f"Name one, as in FILE::{topics[0].path}.")


def _described(topics: list[Topic], most: int = 100) -> str:
    return listing(
        (f"{each.path} ({counted(each.count, each.type_name + ' message')})" for each in topics), most
    )


def read_bag(path: Path, options: ReadOptions, stack: ExitStack, shared: dict[Hashable, Any] | None) -> Bag:
    """A bag's topics. Opening it reads its whole index, so it stays open among any `shared` facts."""
    if shared is None:
        stack.callback((recording := Recording(path)).close)
        return Bag(recording, options)
    if (key := ("recording", os.getpid())) not in shared:
        shared[key] = Recording(path)
    return Bag(shared[key], options)
