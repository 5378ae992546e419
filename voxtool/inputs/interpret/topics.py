"""`BAG::/TOPIC`: a frame in each message."""

from dataclasses import replace

from voxtool.core.errors import DataError
from voxtool.inputs.formats.bags import Topic
from voxtool.inputs.interpret.coordinates import Coordinates, Purpose
from voxtool.inputs.interpret.frame_values import own_values
from voxtool.inputs.interpret.reading import Reading
from voxtool.inputs.interpret.series import joined_frames
from voxtool.inputs.options import ReadOptions, advice
from voxtool.inputs.tree import counted, listing

BAG_FRAMES = 32
"""How many of a bag's frames a job over a dataset holds at once, unless it is told."""


class TopicFrames:
    """The point clouds of a topic, in the order of their recording."""

    def __init__(self, topic: Topic, options: ReadOptions, purpose: Purpose) -> None:
        self._topic, self._options, self._purpose = topic, options, purpose
        self.frame_count = topic.count

    def _read_message(self, number: int) -> Reading:
        cloud = self._topic.cloud(number)
        frame = Coordinates(cloud, self._options, self._purpose).read()
        cloud.release()
        if frame.batch is not None:
            cause = f"Each message of {self._topic.path} is one frame, and no field can number others."
            raise DataError(cause, advice("Leave out {batch_column}."))
        return replace(frame, frame_values=own_values(cloud, None, []), inputs=())

    def _read_frame(self, number: int, usual: list[str] | None) -> Reading:
        frame = self._read_message(number)
        if frame.feature_names != usual:
            found = f"{listing(frame.feature_names or ())}, and the first has {listing(usual or ())}"
            cause = f"Message {number:,} of {self._topic.path} has the fields {found}."
            raise DataError(cause, advice("Name those that all have with {features}."))
        return frame

    def read(self, wanted: range | None = None) -> Reading:
        """The `wanted` frames, or all, as one batch."""
        topic, wanted = self._topic, range(self.frame_count) if wanted is None else wanted
        first = topic.first_with_points[0]
        key = "names", self._purpose.with_features
        usual = topic.remember(key, lambda: self._read_message(first).feature_names)
        result = joined_frames(lambda number: self._read_frame(number, usual), wanted)
        frames = counted(len(wanted), "frame") + f" from message {wanted.start:,}" * bool(wanted.start)
        description = f"{topic.path}: {counted(len(result.coords), 'point')}, {frames}"
        found = {
            option: getattr(self._options, option) or "" for option in result.found
        }  # alike in all frames
        return result.signed(
            topic.source, len(wanted), inputs=(topic.address,), found=found, description=description
        )
