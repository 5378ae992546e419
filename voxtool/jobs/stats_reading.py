"""Reading many files at once. A frame takes far longer to read than a GPU takes to count it.

h5py and the interpreter each run one call at a time, so the readers are processes. They take a moment to
start, so this process reads too whenever none of them has a file ready, and a short job starts none.
"""

import selectors
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from voxtool.core.errors import FileError, VoxtoolError
from voxtool.io.address import Address
from voxtool.io.readers import Reading
from voxtool.jobs.batch.transfer import SharedMemory, pack
from voxtool.jobs.batch.worker import Worker
from voxtool.jobs.failures import as_voxtool_error

Read = Callable[[Address], Reading]
Arrival = tuple[Address, Reading | VoxtoolError]

WORTH_SECONDS = 0.4
"""Readers start once the files that are left look like taking this long to read."""


class _Reader(Worker):
    module = __name__
    address: Address | None = None
    """The file that it is reading."""

    def collect(self) -> Reading | VoxtoolError | None:
        """Its answer, which no longer depends on the shared memory; None when it has just started."""
        if (message := self.connection.recv()) is None or isinstance(message, VoxtoolError):
            return message
        reading = self.memories[0].unpack(message)
        arrays = {name: getattr(reading, name) for name in ("coords", "batch", "features", "batch_ids")}
        return replace(reading, **{name: array.copy() for name, array in arrays.items() if array is not None})


def _attempt(read: Read, address: Address) -> Reading | VoxtoolError:
    try:
        return read(address)
    except Exception as error:
        return as_voxtool_error(error, address)


def read_all(read: Read, addresses: Sequence[Address], readers: int) -> Generator[Arrival, None, None]:
    """Each file's reading or error, in any order, with the help of up to `readers` processes."""
    queue, spent = deque(addresses), 0.0
    while queue and not (readers and spent * len(queue) > WORTH_SECONDS * (len(addresses) - len(queue))):
        address, start = queue.popleft(), time.perf_counter()
        outcome = _attempt(read, address)
        spent += time.perf_counter() - start
        yield address, outcome
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.PollSelector())
        for _ in range(min(readers, len(queue) - 1)):
            reader = _Reader(uses_gpu=True)
            stack.callback(reader.close)
            selector.register(reader.connection, selectors.EVENT_READ, reader)
            reader.send(read)
        while queue or any(key.data.address for key in selector.get_map().values()):
            events = selector.select(0 if queue else None)
            if queue and not events:
                address = queue.popleft()
                yield address, _attempt(read, address)
            for key, _ in events:
                yield from _serve(key.data, queue, selector)


def _serve(reader: _Reader, queue: deque[Address], selector: selectors.BaseSelector) -> list[Arrival]:
    """Take a reader's answer, and give it the next file."""
    finished, reader.address = reader.address, None
    try:
        outcome = reader.collect()
    except (EOFError, OSError):
        selector.unregister(reader.connection)
        outcome = FileError(
            f"{finished}: The process that was reading it died.\n"
            "The file may be damaged, or need more memory than there is: try `voxtool info` on it."
        )
    else:
        if queue:
            reader.address = queue.popleft()
            reader.send(reader.address)
    return [(finished, outcome)] if finished and outcome else []


def main() -> None:
    """A reader's side. It ends with its parent, whose end of the connection closes."""
    connection, memory = Connection(int(sys.argv[1])), SharedMemory(int(sys.argv[2]))
    with suppress(EOFError, ConnectionError):
        read = connection.recv()
        connection.send(None)
        while True:
            address = connection.recv()
            try:
                answer: object = memory.fill(pack(read(address)))
            except Exception as error:
                answer = as_voxtool_error(error, address)
            connection.send(answer)
