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
    """One result is copied into a worker's pinned memory while the next is computed, so two exist at most."""

    def __init__(self, device: Device) -> None:
        from voxtool.backends.cuda.copies import Copier

        self._device = device
        self._copy: _Copy | None = None
        with device.current():
            self._copier = Copier()

    @property
    def is_copying(self) -> bool:
        """Whether a worker is waiting for `deliver`."""
        return self._copy is not None

    def serve(self, worker: Worker, request: Parcel) -> None:
        """Run a call, and start copying its result."""
        requests, replies = worker.memories
        try:
            if request.size != len(requests.bytes):
                with self._pinning(requests):
                    requests.map(request.size)
            function, arguments = requests.unpack(request)
            with collecting() as warnings:
                value = _function(function)(*arguments, self._device)
            self.deliver()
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
            self.deliver()

    def deliver(self) -> None:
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
        self.deliver()
        for memory in worker.memories:
            self._copier.unpin(memory.bytes)

    @contextmanager
    def _pinning(self, memory: SharedMemory) -> Iterator[None]:
        """Around a change of the memory's size."""
        with self._device.current():
            self._copier.unpin(memory.bytes)
            yield
            self._copier.pin(memory.bytes)
