"""Threads as a way to go faster, which the work can do without."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from voxtool.host.memory import address_space_left

_Value = TypeVar("_Value")
_THREAD_BYTES = 256 << 20
"""A thread's stack and heap take 72 MiB of address space, and most of it must be left for the arrays."""


class Threads(ThreadPoolExecutor):
    """A pool whose caller does the work where no thread can start, as under `ulimit -v` or `-u`."""

    def __init__(self, most: int, name: str = "voxtool") -> None:
        room = address_space_left()
        super().__init__(most if room is None else max(min(most, room // _THREAD_BYTES), 1), name)

    def submit(self, function: Callable[..., _Value], /, *arguments: Any, **named: Any) -> Future[_Value]:
        result: Future[_Value] = Future()
        unclaimed = [result]

        def run() -> None:
            with suppress(IndexError):  # A call whose thread did not start stays in the pool's queue.
                if unclaimed.pop().set_running_or_notify_cancel():
                    try:
                        result.set_result(function(*arguments, **named))
                    except BaseException as error:
                        result.set_exception(error)

        try:
            super().submit(run)
        except RuntimeError:
            run()
        return result
