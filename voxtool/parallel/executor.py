"""What there is to do, the interface of whatever does it, and doing it in this process."""

import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, TypeVar

from voxtool.backends.device import Call, Device, calling
from voxtool.core.errors import VoxtoolError
from voxtool.core.urls import CREDENTIALS

Item = TypeVar("Item")
Value = TypeVar("Value")

TICK_SECONDS = 0.1
_WORTH_SECONDS, WORTH_ITEMS = 1.0, 500
"""Other processes repay their start once the items that are left would take this long, or are this many."""


@dataclass(frozen=True)
class Work(ABC, Generic[Item, Value]):
    """What is done to the items. It is pickled, and so are they and the values."""

    start: str = field(default_factory=os.getcwd, kw_only=True)
    """The folder from which relative paths lead."""
    remote: bool = field(default=False, kw_only=True)
    """Whether the items spend much of their time waiting for a server."""
    _credentials: object = field(default_factory=lambda: CREDENTIALS, init=False, repr=False, compare=False)
    """Those that were taken out of URLs travel with the work."""

    @abstractmethod
    def run(self, items: Sequence[Item], call: Call, threads: int) -> Value:
        """Do a few items, reaching the device through `call`. An error that it raises stops all the work."""

    @abstractmethod
    def size(self, item: Item) -> int:
        """The bytes of an item's input, by which the memory that it takes is judged."""

    @abstractmethod
    def lost(self, item: Item, error: VoxtoolError) -> Value:
        """The value of an item that killed the processes which took it."""

    def items_at_once(self, item: Item, on_gpu: bool) -> int:
        """The most items that `run` should get together, if `item` is among them."""
        return 1

    def most_of(self, queue: deque[Item], on_gpu: bool) -> int:
        """How many of the next items may go together."""
        some = islice(queue, self.items_at_once(queue[0], on_gpu))
        return min(self.items_at_once(item, on_gpu) for item in some)

    def reply_size(self, items: Sequence[Item]) -> int:
        """About the bytes that a GPU will send back for them, if that is much and can be told."""
        return 0

    def settle(self, value: Value) -> Value:
        """A last step that only waits, as for a disk. It runs on the machine of `run`, in any thread."""
        return value

    def abandon(self, item: Item) -> None:
        """Clear up after a process that died, or was stopped, while it held `item`."""

    def check_machine(self) -> None:
        """Refuse a machine of a cluster that cannot do the work."""


class Executor(AbstractContextManager["Executor"]):
    """Use it in a `with` block."""

    devices: list[Device]
    """The device of each machine or Dask worker that takes part."""

    def start(self, work: Work[Any, Any], items: int) -> None:
        """Optional, before `map` of so many items: get ready, and refuse now a device that cannot be used."""

    @abstractmethod
    def map(self, work: Work[Item, Value], items: Sequence[Item]) -> Generator[list[Value], None, None]:
        """The settled values, in any order, a few at a time. Closing the generator stops the work.

        While other processes work, a list comes about every `TICK_SECONDS`, even if it is empty.
        """

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End whatever was started."""


def take(queue: deque[Item], most: int, shares: int = 1, fewest: int = 1) -> list[Item]:
    """The next few items. They are fewer towards the end, so that those who share them finish together."""
    count = max(-(-len(queue) // shares), fewest)
    return [queue.popleft() for _ in range(min(count, most, len(queue)))]


class InProcess(Executor):
    """Works here. It hands what is left to the executor `then`, if that is worth starting."""

    def __init__(self, device: Device, then: Executor | None = None) -> None:
        self.devices, self._then = [device], then

    def map(self, work: Work[Item, Value], items: Sequence[Item]) -> Generator[list[Value], None, None]:
        left, start = deque(items), time.perf_counter()
        while left:
            done = len(items) - len(left)
            slow = done and (time.perf_counter() - start) / done * len(left) > _WORTH_SECONDS
            if self._then and len(left) > 1 and (slow or len(left) >= WORTH_ITEMS):
                with self._then:
                    yield from self._then.map(work, left)
                return
            most = work.most_of(left, self.devices[0].gpu is not None)
            some = take(left, 1 if self._then and not done else most)
            yield [work.settle(work.run(some, calling(self.devices[0]), 1))]
