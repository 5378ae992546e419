"""A batch on one machine.

Worker processes each read a file, wait for the GPU, then compress and write the result. This process runs
the GPU for all of them, and syncs what they wrote. A worker holds one file at a time, so the files in
memory are bounded by the workers, however long the batch.
"""

import selectors
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from voxtool.backends.device import Device
from voxtool.host.cores import usable_cores
from voxtool.jobs.batch.gpu import GpuService
from voxtool.jobs.batch.syncer import TICK_SECONDS, Deliver, Syncer, Tick
from voxtool.jobs.batch.task import Recipe, Task, discard_temporary
from voxtool.jobs.batch.transfer import Parcel
from voxtool.jobs.batch.worker import GROWTH, MOST_ON_THE_CPU, WORKER_BYTES, Worker, memory_for_workers
from voxtool.store.safe import DiskFullError

_MOST_BESIDE_A_GPU = 16
"""This many keep one GPU busy, even when they compress."""
_ALONE = 1 << 62
"""A size that lets no other file run beside this one."""


class Pipeline:
    """Its workers start when they are first needed, and serve every `run` until `close`."""

    def __init__(self, device: Device, cores: int | None = None) -> None:
        self.device = device
        memory = memory_for_workers()
        self._input_budget = memory // GROWTH
        most = MOST_ON_THE_CPU if device.gpu is None else _MOST_BESIDE_A_GPU
        # Even one core is better used by two, one of which is waiting for the disk.
        self._most_workers = max(min(cores or usable_cores(), most, memory // WORKER_BYTES), 2)
        self._gpu = None if device.gpu is None else GpuService(device)
        self._workers: list[Worker] = []
        self._selector = selectors.PollSelector()
        self._in_use = threading.RLock()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers, and remove what they were writing."""
        with self._in_use:
            for worker in self._workers:
                worker.kill()
            while self._workers:
                self._dismiss(self._workers[-1])

    def run(self, recipe: Recipe, tasks: Sequence[Task], deliver: Deliver, tick: Tick) -> None:
        """Work through `tasks`. Threads that call this at once take turns, except for their last syncs."""
        with Syncer(recipe.folder, deliver) as syncer:
            try:
                with self._in_use:
                    try:
                        self._work(recipe, deque(tasks), syncer, tick)
                    except BaseException:
                        self.close()
                        raise
            except DiskFullError:
                with suppress(DiskFullError):
                    syncer.finish(tick)
                raise
            syncer.finish(tick)

    def _work(self, recipe: Recipe, queue: deque[Task], syncer: Syncer, tick: Tick) -> None:
        total = len(queue)
        while queue or any(worker.task for worker in self._workers):
            tick()
            syncer.poll()
            while queue and not syncer.is_behind and (worker := self._worker_for(queue[0])):
                task = queue.popleft()
                side_by_side = min(total, self._input_budget // max(task.size, 1)) or 1
                worker.assign(recipe, task, threads=self._most_workers // side_by_side or 1)
            events = self._selector.select(0 if self._gpu and self._gpu.is_copying else TICK_SECONDS)
            if self._gpu and not events:
                self._gpu.deliver()
            for key, _ in events:
                self._hear(key.data, queue, syncer)

    def _worker_for(self, task: Task) -> Worker | None:
        """An idle or new worker, unless the files under way already take the memory."""
        sizes = [worker.task.size for worker in self._workers if worker.task]
        if len(sizes) == self._most_workers or (sizes and sum(sizes) + task.size > self._input_budget):
            return None
        if len(sizes) == len(self._workers):
            self._workers.append(worker := Worker(uses_gpu=self._gpu is not None))
            self._selector.register(worker.connection, selectors.EVENT_READ, worker)
        return next(worker for worker in self._workers if not worker.task)

    def _hear(self, worker: Worker, queue: deque[Task], syncer: Syncer) -> None:
        try:
            message = worker.connection.recv()
        except (EOFError, OSError):
            self._mourn(worker, queue, syncer)
            return
        if isinstance(message, DiskFullError):
            raise message
        if self._gpu and isinstance(message, Parcel):
            self._gpu.serve(worker, message)
        else:
            worker.task = None
            syncer.add(message)

    def _mourn(self, worker: Worker, queue: deque[Task], syncer: Syncer) -> None:
        """A worker died. Its file gets a second try by itself, since others may have used up the memory."""
        task, ending = worker.task, self._dismiss(worker)
        if task and task.size < _ALONE:
            queue.append(replace(task, size=_ALONE))
        elif task:
            cause = f"{task.input}: Two processes in turn died while working on it ({ending})."
            remedy = "The file may be damaged, or need more memory than there is: try it in a single command."
            syncer.add(task.pending().failed(f"{cause}\n{remedy}"))

    def _dismiss(self, worker: Worker) -> str:
        self._workers.remove(worker)
        with suppress(KeyError):  # An interrupt may have come before it was registered.
            self._selector.unregister(worker.connection)
        if self._gpu:
            self._gpu.forget(worker)
        ending = worker.close()
        if worker.task and worker.recipe:
            discard_temporary(worker.recipe.folder / worker.task.output)
        return ending
