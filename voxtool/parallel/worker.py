"""A worker process, which takes a few items at a time, and its parent's handle on it.

Workers are processes because h5py and the interpreter each run one call at a time, and so that a file
which crashes a library takes only its own worker down. They are started afresh, as forking is unsafe
once CUDA is in use, and never touch the GPU: they ask their parent.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

from voxtool.backends.device import Call, Device, calling
from voxtool.core.failures import caught
from voxtool.core.progress import Wait, listening
from voxtool.core.warnings import warn
from voxtool.host.signals import shielding_children
from voxtool.parallel.executor import Work
from voxtool.parallel.transfer import SharedMemory, pack

_NICENESS = 4
"""Every worker waits for the parent, so the parent should never wait for a core."""
_SETTINGS = {
    "OPENBLAS_NUM_THREADS": "1",  # Else NumPy starts a thread for every core, in every worker.
    # One file's memory is reused for the next, not returned to the system and faulted in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


class Share(NamedTuple):
    """The items that a worker holds together."""

    items: list[Any]
    size: int


class Worker:
    """The parent's side. Its two `memories` carry the GPU's arguments and results."""

    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        self.memories = [SharedMemory(), SharedMemory()]
        self.share: Share | None = None
        self._work: Any = None
        descriptors = [theirs.fileno(), *(memory.descriptor for memory in self.memories)]
        with theirs, shielding_children():
            self._process = subprocess.Popen(
                [sys.executable, "-Pc", f"from {__name__} import main; main()", *map(str, descriptors)],
                env=os.environ | _SETTINGS | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )

    def prepare(self, work: Work[Any, Any]) -> None:
        """Send the work ahead of its items, so that the process imports what it needs."""
        if work is not self._work:
            self._work = work
            self.send(work)

    def assign(self, work: Work[Any, Any], share: Share, threads: int, uses_gpu: bool) -> None:
        """Give an idle worker items. It answers with a value or an error, after any `Parcel`s for the GPU."""
        self.prepare(work)
        self.share = share
        self.send((share.items, threads, uses_gpu))

    def send(self, message: object) -> None:
        """Send a message. A dead worker is noticed when its connection is next read."""
        with suppress(ConnectionError):
            self.connection.send(message)

    def kill(self) -> None:
        """End the process now. It may leave a temporary file."""
        self._process.kill()

    def close(self) -> str:
        """End the process, wait for it, and say how it ended."""
        self.kill()
        code = self._process.wait()
        self.connection.close()
        for memory in self.memories:
            memory.close()
        for item in self.share.items if self.share else ():
            self._work.abandon(item)
        return (signal.strsignal(-code) or "a signal").lower() if code < 0 else f"exit code {code}"


def _calling_parent(connection: Connection, memories: list[SharedMemory]) -> Call:
    """A worker's way to run a function on its parent's GPU."""
    requests, replies = memories

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        connection.send(requests.fill(pack((pickle.dumps(function), arguments))))
        if isinstance(reply := connection.recv(), Exception):
            raise reply
        value, warnings = replies.unpack(reply)
        for warning in warnings:
            warn(warning)
        return value

    return call


def main() -> None:
    """The worker's side."""
    descriptor, *shared = map(int, sys.argv[1:])
    connection, memories, parent = Connection(descriptor), list(map(SharedMemory, shared)), os.getppid()
    with suppress(OSError):
        os.nice(_NICENESS)
    on_gpu, on_cpu = _calling_parent(connection, memories), calling(Device(None))

    @cache
    def tell_once(wait: Wait) -> None:
        connection.send(wait)

    def listen(task: str, *_progress: int) -> None:
        if os.getppid() != parent:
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
                value = work.run(items, on_gpu if uses_gpu else on_cpu, threads)
            except Exception as error:
                value = caught(error)
            connection.send(value)
