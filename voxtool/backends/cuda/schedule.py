"""A list of launches on several streams, written once and then replayed on a stream or in a graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from cupy.cuda import runtime as cudart

from voxtool.backends.cuda.runtime import Kernel, Lane
from voxtool.backends.cuda.streams import SideStream


class Launch(NamedTuple):
    """A kernel, with its arguments packed."""

    kernel: Kernel
    blocks: int
    threads: int
    arguments: bytes
    cooperative: bool

    def run(self, on: int) -> None:
        self.kernel.launch(self.blocks, self.threads, on, self.arguments, self.cooperative)


class Clear(NamedTuple):
    """Sets every byte of some memory."""

    address: int
    nbytes: int
    byte: int = 0

    def run(self, on: int) -> None:
        cudart.memsetAsync(self.address, self.byte, self.nbytes, on)


class Download(NamedTuple):
    """A copy to page-locked host memory."""

    target: int
    source: int
    nbytes: int

    def run(self, on: int) -> None:
        cudart.memcpyAsync(self.target, self.source, self.nbytes, cudart.memcpyDeviceToHost, on)


class Signal(NamedTuple):
    """Marks how far a stream has come."""

    event: Any

    def run(self, on: int) -> None:
        cudart.eventRecord(self.event.ptr, on)


class Wait(NamedTuple):
    """Holds a stream back until a `Signal` has been reached."""

    event: Any

    def run(self, on: int) -> None:
        cudart.streamWaitEvent(on, self.event.ptr)


class Foreign(NamedTuple):
    """Python that enqueues another library's work on the caller's stream."""

    function: Callable[[], None]

    def run(self, on: int) -> None:
        self.function()


Entry = Launch | Clear | Download | Signal | Wait | Foreign


class Schedule:
    """Launch on one of its `lanes` as on a stream. The first is the caller's stream, and the rest `sides`."""

    def __init__(self, sides: Sequence[SideStream] = ()) -> None:
        self._sides, self._side_handles = sides, [side.handle for side in sides]
        self.entries: list[tuple[int, Entry]] = []
        self.lanes = [Lane(number) for number in range(1 + len(sides))]
        for lane in self.lanes:
            lane.note = partial(_note, self.entries, int(lane), Launch)
            lane.note_fill = partial(_note, self.entries, int(lane), Clear)

    def add(self, lane: int, entry: Entry) -> None:
        """Append work that is no kernel's launch."""
        self.entries.append((int(lane), entry))

    def signal(self, lane: int) -> Wait:
        """What another lane adds, to wait for the work that this one has so far."""
        self.add(lane, Signal(event := self._sides[0].new_event()))
        return Wait(event)

    def follow(self, lane: int, other: int) -> None:
        """The later work of `lane` waits for the work that `other` has so far."""
        if lane != other:
            self.add(lane, self.signal(other))

    def behind(self, lane: int, other: int) -> Lane:
        """`lane`, for launches that must wait for whatever `other` was given just before them."""

        def note(kind: Callable[..., Entry], *fields: Any) -> None:
            if self.entries and self.entries[-1][0] == other:
                self.follow(lane, other)
            self.add(lane, kind(*fields))

        waiting = Lane(lane)
        waiting.note, waiting.note_fill = partial(note, Launch), partial(note, Clear)
        return waiting

    def split(self, count: int) -> "Schedule":
        """Keep the first `count` entries, and give the others as a schedule on the same streams."""
        later = Schedule(self._sides)
        later.entries += self.entries[count:]
        del self.entries[count:]
        return later

    def run(self, on: int) -> None:
        """Enqueue everything, with the stream `on` as the first lane."""
        handles = on, *self._side_handles
        for lane, entry in self.entries:
            entry.run(handles[lane])


def _note(entries: list[tuple[int, Entry]], lane: int, kind: Callable[..., Entry], *fields: Any) -> None:
    entries.append((lane, kind(*fields)))
