"""Work on one machine: worker processes do the items, and this process runs the GPU for all of them.

A worker holds one share of the items at a time, so memory is bounded by the workers, however long the work.
"""

import selectors
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, suppress
from typing import Any

from voxtool.backends.device import Device, choose_device, may_be_gpu
from voxtool.core.errors import VoxtoolError
from voxtool.core.progress import Wait, report
from voxtool.host.cores import usable_cores
from voxtool.host.memory import available_host_bytes
from voxtool.host.threads import Threads
from voxtool.parallel.executor import TICK_SECONDS, Executor, Item, Value, Work, take
from voxtool.parallel.gpu import GpuService
from voxtool.parallel.transfer import Parcel
from voxtool.parallel.worker import Share, Worker

_MOST_ON_THE_CPU, _MOST_BESIDE_A_GPU = 64, 20
"""Twenty workers keep one GPU busy, even when they compress."""
_OVERLAP = 3
"""Where workers wait for a server, there are this many times as many."""
_WORKER_BYTES, _GROWTH = 256 << 20, 64
"""A worker may need this much memory, and this many times the size of its input."""
_FINEST_CUT = 32
"""Every share costs this process time, so none is cut to less than this fraction of a worker's items."""
_ALONE = 1 << 62
"""A size that lets no other share run beside this one."""
_SETTLING_THREADS, _MOST_UNSETTLED = 16, 4096
"""A disk reaches its speed only with several syncs under way, and the work pauses when it is far behind."""


class Processes(Executor):
    """Its workers start when they are first needed, and serve every `map` until `close`."""

    def __init__(self, device: Device | str, cores: int | None = None) -> None:
        """A device that is given by its name is opened while the workers read their first items."""
        self._device, self.devices = device, []
        memory = available_host_bytes() or 8 << 30
        self._input_budget = memory // _GROWTH
        self._cores, self._affordable = cores or usable_cores(), memory // _WORKER_BYTES
        self._overlap = 1
        self._plan_for(gpu=False)
        self._gpu: GpuService | None = None
        self._workers: list[Worker] = []
        self._selector = selectors.PollSelector()
        self._in_use = threading.RLock()

    def start(self, work: Work[Any, Any], items: int) -> None:
        with self._in_use:
            self._hire_first(work, items)
            if items:
                self._open()

    def _hire_first(self, work: Work[Any, Any], items: int) -> None:
        if items and not (self.devices or self._workers):
            self._overlap = _OVERLAP if work.remote else 1
            self._plan_for(may_be_gpu(self._device))
            self._hire(min(items, self._most_workers), work)

    def _plan_for(self, gpu: bool) -> None:
        # At any time, some of the workers are waiting for a GPU.
        most, spare = (_MOST_BESIDE_A_GPU, self._cores // 4) if gpu else (_MOST_ON_THE_CPU, 0)
        # Even one core is better used by two, one of which is waiting for the disk.
        self._uses_gpu, self._most_busy = gpu, max(min(self._cores + spare, most, self._affordable), 2)
        self._most_workers = max(min(self._most_busy * self._overlap, self._affordable), 2)

    def _open(self) -> None:
        if not self.devices:
            device = choose_device(self._device) if isinstance(self._device, str) else self._device
            self._gpu = None if device.gpu is None else GpuService(device)
            self._plan_for(self._gpu is not None)
            self.devices = [device]

    def close(self) -> None:
        with self._in_use:
            for worker in self._workers:
                if self._gpu:
                    self._gpu.forget(worker)
                worker.kill()
            while self._workers:
                self._dismiss(self._workers[-1])

    def map(self, work: Work[Item, Value], items: Sequence[Item]) -> Generator[list[Value], None, None]:
        """Threads that call this at once take turns, except while their last values settle."""
        settling: deque[Future[Value]] = deque()
        threads, due = Threads(_SETTLING_THREADS, "voxtool-settle"), 0.0
        with ExitStack() as stack:
            stack.callback(threads.shutdown, cancel_futures=True)
            try:
                with self._in_use, closing(self._values(work, items)) as steps:
                    for values in steps:
                        settling.extend(threads.submit(work.settle, value) for value in values)
                        yield from _settled(settling, _MOST_UNSETTLED)
                        if time.monotonic() > due:
                            yield _finished(settling)
                            due = time.monotonic() + TICK_SECONDS
            except VoxtoolError:
                with suppress(VoxtoolError):  # What was finished before the error still counts.
                    yield from _settled(settling)
                raise
            yield from _settled(settling)

    def _values(self, work: Work[Item, Value], items: Sequence[Item]) -> Generator[list[Value], None, None]:
        left, shares = deque(items), deque[Share]()
        try:
            self._hire_first(work, len(items))
            while left or shares or any(worker.share for worker in self._workers):
                while left or shares:
                    if not shares:
                        fewest = len(items) // (self._most_workers * _FINEST_CUT)
                        most = work.most_of(left, self._uses_gpu)
                        some = take(left, most, self._most_workers, fewest)
                        shares.append(Share(some, max(map(work.size, some))))
                    if not (worker := self._worker_for(shares[0], work)):
                        break
                    side_by_side = min(len(items), self._input_budget // max(shares[0].size, 1)) or 1
                    threads = self._most_busy // side_by_side or 1
                    worker.assign(work, shares.popleft(), threads, self._uses_gpu)
                self._open()
                events = self._selector.select(0 if self._gpu and self._gpu.has_chores else TICK_SECONDS)
                if self._gpu and not events:
                    self._gpu.do_chore(more_to_come=bool(left))
                yield [value for key, _ in events for value in self._hear(key.data, work, shares)]
        except BaseException:
            self.close()
            raise

    def _worker_for(self, share: Share, work: Work[Any, Any]) -> Worker | None:
        """An idle or new worker, unless the shares under way already take the memory."""
        sizes = [worker.share.size for worker in self._workers if worker.share]
        if len(sizes) >= self._most_workers or (sizes and sum(sizes) + share.size > self._input_budget):
            return None
        if len(sizes) == len(self._workers):
            self._hire(1, work)
        return next(worker for worker in self._workers if not worker.share)

    def _hire(self, count: int, work: Work[Any, Any]) -> None:
        self._workers += (new := Worker.several(count, work))
        for worker in new:
            self._selector.register(worker.connection, selectors.EVENT_READ, worker)

    def _hear(self, worker: Worker, work: Work[Any, Value], shares: deque[Share]) -> Iterator[Value]:
        try:
            message = worker.connection.recv()
        except (EOFError, OSError):
            # It died. Each item gets a second try by itself, since others may have used up the memory.
            share, ending = worker.share, self._dismiss(worker)
            if share and share.size < _ALONE:
                shares.extend(Share([item], _ALONE) for item in share.items)
            elif share:
                cause = f"Two processes in turn died while working on it ({ending})."
                remedy = "The file may be damaged, or need more memory than there is: try it by itself."
                yield work.lost(share.items[0], VoxtoolError(cause, remedy))
            return
        if isinstance(message, VoxtoolError):
            raise message
        if isinstance(message, Wait):
            report(message, 0, 0)
        elif self._gpu and isinstance(message, Parcel):
            self._gpu.accept(worker, message)
        elif isinstance(message, Parcel):
            worker.send(None)
        else:
            worker.share = None
            yield message

    def _dismiss(self, worker: Worker) -> str:
        self._workers.remove(worker)
        with suppress(KeyError):  # An interrupt may have come before it was registered.
            self._selector.unregister(worker.connection)
        if self._gpu:
            self._gpu.forget(worker)
        return worker.close()


def _finished(settling: deque[Future[Value]]) -> list[Value]:
    """Take the values that are ready. An error is raised only once those before it have been taken."""
    values: list[Value] = []
    while settling and settling[0].done() and not (values and settling[0].exception()):
        values.append(settling.popleft().result())
    return values


def _settled(settling: deque[Future[Value]], leave: int = 0) -> Iterator[list[Value]]:
    while len(settling) > leave:
        wait([settling[0]], TICK_SECONDS)
        yield _finished(settling)
