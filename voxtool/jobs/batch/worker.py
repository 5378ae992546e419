"""A worker process, which takes one file at a time, and the handle through which its parent talks to it.

Workers are processes because h5py and the interpreter each run one call at a time, and so that a file
which crashes a library takes only its own worker down. They are started afresh, as forking is unsafe
once CUDA is in use, and never touch the GPU: they ask their parent.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

from voxtool.backends.device import Call, Device, calling
from voxtool.core.progress import listening
from voxtool.host.memory import available_host_bytes
from voxtool.jobs.batch.task import Recipe, Task, perform
from voxtool.jobs.batch.transfer import SharedMemory, pack
from voxtool.store.safe import DiskFullError

MOST_ON_THE_CPU = 64
WORKER_BYTES, GROWTH = 256 << 20, 64
"""A worker may need this much memory, and this many times the size of its file."""
_SETTINGS = {
    "OPENBLAS_NUM_THREADS": "1",  # Else NumPy starts a thread for every core, in every worker.
    # One file's memory is reused for the next, not returned to the system and faulted in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


def memory_for_workers() -> int:
    """The bytes that all of them may share: what is available, or a guess."""
    return available_host_bytes() or 8 << 30


@contextmanager
def shielding_children(*signals: int) -> Iterator[None]:
    """Processes and threads started inside never get these signals, and we get them after the block.

    Ctrl-C reaches the whole process group, but only the parent can stop in good order.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Order(NamedTuple):
    """A worker answers with an `Entry` or a `DiskFullError`, after any number of `Parcel`s for the GPU."""

    task: Task
    threads: int
    recipe: Recipe | None
    """None means the same as before."""


class Worker:
    """The parent's side. With `uses_gpu`, its two `memories` carry the GPU's arguments and results."""

    module = __name__
    """The process runs this module's `main`."""

    def __init__(self, uses_gpu: bool) -> None:
        self.connection, theirs = Pipe()
        self.memories = [SharedMemory(), SharedMemory()] if uses_gpu else []
        self.task: Task | None = None
        self.recipe: Recipe | None = None
        descriptors = [theirs.fileno(), *(memory.descriptor for memory in self.memories)]
        with theirs, shielding_children(signal.SIGINT, signal.SIGTERM):
            self._process = subprocess.Popen(
                [sys.executable, "-Pc", f"from {self.module} import main; main()", *map(str, descriptors)],
                env=os.environ | _SETTINGS | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )

    def assign(self, recipe: Recipe, task: Task, threads: int) -> None:
        """Give an idle worker a file."""
        order = Order(task, threads, None if recipe is self.recipe else recipe)
        self.task, self.recipe = task, recipe
        self.send(order)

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
        return (signal.strsignal(-code) or "a signal").lower() if code < 0 else f"exit code {code}"


def calling_parent(connection: Connection, memories: list[SharedMemory]) -> Call:
    """A worker's way to run a function on the device: its parent's GPU, or without `memories`, the CPU."""
    if not memories:
        return calling(Device(None))
    requests, replies = memories

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        connection.send(requests.fill(pack((function, arguments))))
        if isinstance(reply := connection.recv(), Exception):
            raise reply
        return replies.unpack(reply)

    return call


def main() -> None:
    """The worker's side."""
    descriptor, *shared = map(int, sys.argv[1:])
    connection, memories, parent = Connection(descriptor), list(map(SharedMemory, shared)), os.getppid()
    call = calling_parent(connection, memories)

    def stop_if_orphaned(*_progress: object) -> None:
        if os.getppid() != parent:
            sys.exit(1)

    with suppress(EOFError, ConnectionError), listening(stop_if_orphaned):
        while True:
            order: Order = connection.recv()
            if order.recipe:
                recipe = order.recipe
                with suppress(OSError):  # A cluster's machine may lack it; only `--features FILE` needs it.
                    os.chdir(recipe.start)
            try:
                connection.send(perform(recipe, order.task, call, order.threads))
            except DiskFullError as error:
                connection.send(error)
