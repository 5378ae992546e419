"""One block of memory for all of a plan's values and scratch, laid out once their lifetimes are known."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple
from weakref import finalize

from voxtool.backends.cuda.streams import Stream
from voxtool.networks.model.memory import Lease

_ALIGNMENT = 256


@dataclass
class _Request:
    """It needs its memory from the time `start` until before the time `end`. Time counts requests."""

    nbytes: int
    start: int
    end: float = inf


class Layout(NamedTuple):
    """The arena's size, and for each request its offset, and its size and start."""

    nbytes: int
    offsets: list[int]
    requests: list[tuple[int, int]]


class Arena:
    """Its user asks for memory in a trial, where the addresses are not real.

    After `settle`, it asks for the same again, and drops each lease at the same point.
    """

    def __init__(self) -> None:
        self._requests: list[_Request] = []
        self._planned: list[tuple[int, int]] = []
        self._offsets: Iterator[int] | None = None
        self.memory: Any = None
        """All its bytes, as an array."""

    @property
    def now(self) -> int:
        """The time of the next request."""
        return len(self._requests)

    def scratch(self, nbytes: int, since: int | None = None) -> tuple[int, Lease]:
        """As `Stream.scratch`. Nothing else has used the memory `since` that time, or uses it meanwhile."""
        nbytes = -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        request, requests = _Request(nbytes, self.now if since is None else since), self._requests
        requests.append(request)
        if self._offsets is None:
            address, lease = _ALIGNMENT, Lease(None)
        else:
            offset = next(self._offsets)
            address, lease = self._address + offset, Lease(self.memory[offset : offset + nbytes].data)
        finalize(lease, _end, request, requests).atexit = False
        return address, lease

    def lay_out(self) -> Layout:
        """End a trial. From the largest down, each request gets the lowest offset that is free meanwhile."""
        requests, self._requests = self._requests, []
        offsets, placed = [0] * len(requests), list[tuple[int, int, _Request]]()
        for number, request in sorted(enumerate(requests), key=lambda item: -item[1].nbytes):
            taken = [
                each[:2] for each in placed if each[2].start < request.end and request.start < each[2].end
            ]
            for start, end in sorted(taken):
                if start >= offsets[number] + request.nbytes:
                    break
                offsets[number] = max(offsets[number], end)
            placed.append((offsets[number], offsets[number] + request.nbytes, request))
        return Layout(max((end for _, end, _ in placed), default=0), offsets, _outline(requests))

    def settle(self, stream: Stream, layout: Layout) -> None:
        """Allocate, for the requests of one of the trials."""
        self._address, owner = stream.scratch(layout.nbytes)
        self.memory = stream.typed(owner, (layout.nbytes,), "uint8")
        self._offsets, self._planned = iter(layout.offsets), layout.requests

    def check(self) -> None:
        """After the real requests. Had it gone otherwise, two launches might share memory."""
        if _outline(self._requests) != self._planned:
            raise AssertionError("A plan did not use its memory as it had when that was laid out.")


def _outline(requests: list[_Request]) -> list[tuple[int, int]]:
    return [(each.nbytes, each.start) for each in requests]


def _end(request: _Request, requests: list[_Request]) -> None:
    request.end = len(requests)
