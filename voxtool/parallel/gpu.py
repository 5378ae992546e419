"""Running the workers' calls on the one GPU, and copying the results back to them."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from voxtool.backends.device import Device
from voxtool.core.failures import caught
from voxtool.core.warnings import collecting
from voxtool.parallel.transfer import LARGEST_KEPT, Parcel, SharedMemory, pack
from voxtool.parallel.worker import Worker

_function = lru_cache(maxsize=16)(pickle.loads)
"""Every file brings the same job, which keeps what it has worked out only if it stays one object."""


class _Copy(NamedTuple):
    worker: Worker
    parcel: Parcel


class GpuService:
    """One result is copied into a worker's pinned memory while the next is computed, so two exist at most.

    Pinning a worker's memory takes as long as several calls. So a worker's first call waits until there is
    nothing else to do, and no more workers take part than it takes to keep this process busy.
    """

    def __init__(self, device: Device) -> None:
        from voxtool.backends.cuda.copies import Copier

        self._device = device
        self._copy: _Copy | None = None
        self._first_calls: dict[Worker, Parcel] = {}
        self._pinned_sizes: dict[Worker, int] = {}
        """Of the requests' memory, for each worker that has been served."""
        with device.current():
            self._copier = Copier()

    @property
    def has_chores(self) -> bool:
        """Whether a worker is waiting for `do_chore`."""
        return self._copy is not None or bool(self._first_calls)

    def do_chore(self, more_to_come: bool) -> None:
        """Use a moment in which no worker has anything to say."""
        if self._copy:
            self._deliver()
        elif self._first_calls:
            worker = next(iter(self._first_calls))
            self._pinned_sizes[worker] = 0
            self._serve(worker, self._first_calls.pop(worker), pin=more_to_come)

    def accept(self, worker: Worker, request: Parcel) -> None:
        """Take a worker's call."""
        if worker in self._pinned_sizes:
            self._serve(worker, request, pin=True)
        else:
            self._first_calls[worker] = request

    def _serve(self, worker: Worker, request: Parcel, pin: bool) -> None:
        """Run a call, and start copying its result."""
        requests, replies = worker.memories
        try:
            if pin and request.size != self._pinned_sizes[worker]:
                with self._pinning(requests):
                    requests.map(request.size)
                self._pinned_sizes[worker] = request.size
            function, arguments = requests.unpack(request)
            with collecting() as warnings:
                value = _function(function)(*arguments, self._device)
            self._deliver()
            with self._device.current():
                packed = pack((value, warnings))
                if (size := replies.size_for(packed.size)) != len(replies.bytes):
                    with self._pinning(replies):
                        replies.resize(size)
                self._copy = _Copy(worker, replies.fill(packed, self._copier.start))
        except Exception as error:
            worker.send(caught(error))
        # A large result is not kept beside the next, which may need its memory.
        if self._copy and self._copy.parcel.size > LARGEST_KEPT:
            self._deliver()

    def _deliver(self) -> None:
        """Wait for the copy under way, if any, and tell its worker."""
        if copy := self._copy:
            self._copy = None
            try:
                self._copier.wait()
            except Exception as error:
                copy.worker.send(caught(error))
            else:
                copy.worker.send(copy.parcel)

    def forget(self, worker: Worker) -> None:
        """Stop using a worker's memory, so that it can be closed."""
        self._deliver()
        self._first_calls.pop(worker, None)
        self._pinned_sizes.pop(worker, None)
        for memory in worker.memories:
            self._copier.unpin(memory.bytes)

    @contextmanager
    def _pinning(self, memory: SharedMemory) -> Iterator[None]:
        """Around a change of the memory's size."""
        with self._device.current():
            self._copier.unpin(memory.bytes)
            yield
            self._copier.pin(memory.bytes)
