"""Counting a dataset with several processes, since a frame takes far longer to read than a GPU to count it.

Workers read and join the files, and ask this process for the GPU, as a batch's do. They take a moment to
start, so this process counts alone until one is ready, and a short job starts none.
"""

import os
import selectors
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from voxtool.backends.device import Call, Device, calling
from voxtool.host.cores import usable_cores
from voxtool.inputs.address import Address
from voxtool.jobs.batch.transfer import Parcel, SharedMemory, pack
from voxtool.jobs.batch.worker import (
    GROWTH,
    MOST_ON_THE_CPU,
    WORKER_BYTES,
    Worker,
    calling_parent,
    memory_for_workers,
)
from voxtool.jobs.failures import as_voxtool_error
from voxtool.networks.statistics import Failure, Tally

Count = Callable[[Sequence[Address], Call], Tally]

FILES_AT_ONCE = 16
_WORTH_SECONDS, _WORTH_FILES = 1.0, 500
"""Workers start once the files that are left look like taking this long, or are this many."""
_MOST_BESIDE_A_GPU = 10


class _Worker(Worker):
    module = __name__
    ready = False
    files: Sequence[Address] = ()


def _affordable_workers(addresses: Sequence[Address], device: Device) -> int:
    """How many the cores and the memory allow, judged by a sample of the files."""
    largest = 0
    for address in addresses[:: len(addresses) // 64 + 1]:
        with suppress(OSError, ValueError):
            largest = max(largest, os.stat(address.file).st_size)
    by_memory = memory_for_workers() // (WORKER_BYTES + GROWTH * largest)
    most = MOST_ON_THE_CPU if device.gpu is None else _MOST_BESIDE_A_GPU
    return min(usable_cores(), most, by_memory, len(addresses))


def count_all(count: Count, addresses: Sequence[Address], device: Device) -> Generator[Tally, None, None]:
    """Tallies that hold each file once, in any order."""
    done, start = 0, time.perf_counter()
    while left := len(addresses) - done:
        slow = done and (time.perf_counter() - start) / done * left > _WORTH_SECONDS
        if (slow or left >= _WORTH_FILES) and (workers := _affordable_workers(addresses[done:], device)) > 1:
            yield from count_in_pool(count, addresses[done:], device, workers)
            return
        files = addresses[done : done + (FILES_AT_ONCE if done else 1)]
        yield count(files, calling(device))
        done += len(files)


def count_in_pool(
    count: Count, addresses: Sequence[Address], device: Device, workers: int
) -> Generator[Tally, None, None]:
    """`count_all` with so many workers."""
    pool = _Pool(count, addresses, device)
    try:
        for _ in range(workers):
            pool.hire()
        yield from pool.tallies()
    finally:
        pool.close()


class _Pool:
    def __init__(self, count: Count, addresses: Sequence[Address], device: Device) -> None:
        self._count, self._device = count, device
        self._queue = deque(addresses)
        self._suspects: list[Address] = []
        """Files that a worker held when it died. Each gets a worker to itself."""
        self._workers: list[_Worker] = []
        self._selector = selectors.PollSelector()

    def hire(self) -> None:
        self._workers.append(worker := _Worker(uses_gpu=self._device.gpu is not None))
        self._selector.register(worker.connection, selectors.EVENT_READ, worker)
        worker.send(self._count)

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.close()

    def tallies(self) -> Generator[Tally, None, None]:
        starting = True
        while self._queue or self._suspects or any(worker.files for worker in self._workers):
            for worker in self._workers:
                if worker.ready and not worker.files and (files := self._next_files()):
                    worker.files = files
                    worker.send(files)
            starting = starting and not any(worker.ready for worker in self._workers)
            alone = starting or not self._workers
            events = self._selector.select(0 if alone else None)
            if alone and not events:
                yield self._count(self._next_files(), calling(self._device))
            for key, _ in events:
                if tally := self._hear(key.data):
                    yield tally

    def _next_files(self) -> list[Address]:
        if self._suspects:
            return [self._suspects.pop()]
        # Fewer towards the end, so that the workers finish together.
        share = len(self._queue) // max(len(self._workers), 1) + 1
        return [self._queue.popleft() for _ in range(min(share, FILES_AT_ONCE, len(self._queue)))]

    def _hear(self, worker: _Worker) -> Tally | None:
        try:
            message = worker.connection.recv()
        except (EOFError, OSError):
            return self._mourn(worker)
        if isinstance(message, Exception):
            raise message
        if isinstance(message, Parcel):
            self._serve(worker, message)
            return None
        worker.ready, worker.files = True, ()
        return message

    def _serve(self, worker: _Worker, request: Parcel) -> None:
        requests, replies = worker.memories
        try:
            function, arguments = requests.unpack(request)
            reply: object = replies.fill(pack(function(*arguments, self._device)))
        except Exception as error:
            reply = as_voxtool_error(error)
        worker.send(reply)

    def _mourn(self, worker: _Worker) -> Tally | None:
        self._selector.unregister(worker.connection)
        self._workers.remove(worker)
        ending = worker.close()
        if worker.ready:
            self.hire()
        if len(worker.files) != 1:
            self._suspects += worker.files
            return None
        file = str(worker.files[0])
        remedy = "It may be damaged, or need more memory than there is: try it by itself."
        return Tally(failures=[Failure(file, f"{file}: The process counting it died ({ending}).\n{remedy}")])


def main() -> None:
    """A worker's side. It ends with its parent, whose end of the connection closes."""
    descriptor, *shared = map(int, sys.argv[1:])
    connection = Connection(descriptor)
    call = calling_parent(connection, list(map(SharedMemory, shared)))
    with suppress(EOFError, ConnectionError):
        count, answer = connection.recv(), None
        while True:
            connection.send(answer)
            files = connection.recv()
            try:
                answer = count(files, call)
            except Exception as error:
                answer = as_voxtool_error(error)
