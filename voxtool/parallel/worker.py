"""A worker process, which takes a few items at a time, and its parent's handle on it.

Workers are processes because h5py and the interpreter each run one call at a time, and so that a file
which crashes a library takes only its own worker down. They never touch the GPU: they ask their parent.
"""

import os
import pickle
import select
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, Self

from voxtool.backends.device import Call, Device, calling, is_gpu
from voxtool.core.failures import caught
from voxtool.core.progress import Wait, listening
from voxtool.core.warnings import warn
from voxtool.host import forking
from voxtool.parallel.executor import Work
from voxtool.parallel.transfer import SharedMemory, pack

_NICENESS = 4
"""Every worker waits for the parent, so the parent should never wait for a core."""


class Share(NamedTuple):
    """The items that a worker holds together."""

    items: list[Any]
    size: int


class Worker:
    """The parent's side. Its two `memories` carry the GPU's arguments and results."""

    _process: forking.Child

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.memories = [SharedMemory(), SharedMemory()]
        self.share: Share | None = None
        self._work: Any = None

    @classmethod
    def several(cls, count: int, work: Work[Any, Any]) -> list[Self]:
        """New workers, which import what `work` needs while the caller goes on."""
        workers, groups = [], []
        with ExitStack() as stack:
            for _ in range(count):
                ours, theirs = Pipe()
                stack.enter_context(theirs)
                workers.append(worker := cls(ours))
                groups.append([theirs.fileno(), *(memory.descriptor for memory in worker.memories)])
            modules = [__name__, type(work).__module__, *["voxtool.remote.preload"] * work.remote]
            processes = forking.start(modules, groups)
        for worker, process in zip(workers, processes, strict=True):
            worker._process = process
        return workers

    def assign(self, work: Work[Any, Any], share: Share, threads: int, uses_gpu: bool) -> None:
        """Give an idle worker items. It answers with a value or an error, after any `Parcel`s for the GPU."""
        if work is not self._work:
            self._work = work
            self.send(work)
        self.share = share
        self.send((share.items, threads, uses_gpu))

    def send(self, message: object) -> None:
        """Send a message. A dead worker is noticed when its connection is next read."""
        with suppress(ConnectionError):
            self.connection.send(message)

    def kill(self) -> None:
        """End the process now. It may leave a temporary file."""
        while self.memories:  # Whoever lets go last has to free the pages, and workers do so side by side.
            self.memories.pop().close()
        self._process.kill()

    def close(self) -> str:
        """End the process, wait for it, and say how it ended."""
        self.kill()
        code = self._process.wait()
        self.connection.close()
        for item in self.share.items if self.share else ():
            self._work.abandon(item)
        return (signal.strsignal(-code) or "a signal").lower() if code < 0 else f"exit code {code}"


def _calling_parent(connection: Connection, memories: list[SharedMemory]) -> Call:
    """A worker's way to run a function on its parent's GPU."""
    requests, replies = memories

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        if function is is_gpu:
            return True
        connection.send(requests.fill(pack((pickle.dumps(function), arguments))))
        if isinstance(reply := connection.recv(), Exception):
            raise reply
        if reply is None:  # The GPU that was expected could not be opened.
            return function(*arguments, Device(None))
        value, warnings = replies.unpack(reply)
        for warning in warnings:
            warn(warning)
        return value

    return call


def _has_hung_up(descriptor: int) -> bool:
    """Whether the parent has gone. `getppid` would tell of the leader, which a worker can do without."""
    poll = select.poll()
    poll.register(descriptor, select.POLLHUP)
    return bool(poll.poll(0))


def main(descriptors: list[int]) -> None:
    """The worker's side."""
    descriptor, *shared = descriptors
    connection, memories = Connection(descriptor), list(map(SharedMemory, shared))
    with suppress(OSError):
        os.nice(_NICENESS)
        if hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER:
            # Else a worker that the parent wakes takes the parent's core, however nice it is.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    replies = memories[1]
    on_gpu, on_cpu = _calling_parent(connection, memories), calling(Device(None))

    @cache
    def tell_once(wait: Wait) -> None:
        connection.send(wait)

    def listen(task: str, *_progress: int) -> None:
        if _has_hung_up(descriptor):
            sys.exit(1)
        if isinstance(task, Wait):
            tell_once(task)

    with suppress(EOFError, ConnectionError), listening(listen):
        while True:
            if isinstance(message := connection.recv(), Work):
                work = message
                # A cluster's machine may lack the folder. Relative paths must then lead to no data.
                os.chdir(work.start if os.access(work.start, os.X_OK) else os.path.dirname(__file__))
                continue
            items, threads, uses_gpu = message
            try:
                if uses_gpu and not len(replies.bytes) and (size := work.reply_size(items)):
                    replies.resize(replies.size_for(size))  # Else the parent makes every worker's pages.
                value = work.run(items, on_gpu if uses_gpu else on_cpu, threads)
            except Exception as error:
                value = caught(error)
            connection.send(value)
