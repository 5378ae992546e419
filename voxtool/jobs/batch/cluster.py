"""Spreading work over a Dask cluster. Only names and summaries pass through the scheduler."""

import logging
import os
import signal
import threading
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import cycle
from multiprocessing import resource_tracker
from typing import Any, TypeVar

from voxtool.backends.device import Device, choose_device, gpu_count
from voxtool.core.errors import OptionError, VoxtoolError, first_line
from voxtool.core.extras import require
from voxtool.core.progress import report
from voxtool.core.version import __version__
from voxtool.host.cores import usable_cores
from voxtool.jobs.batch import remote
from voxtool.jobs.batch.syncer import TICK_SECONDS, Deliver, Tick
from voxtool.jobs.batch.task import Recipe, Task
from voxtool.jobs.batch.worker import shielding_children

Item = TypeVar("Item")
Value = TypeVar("Value")

WAITING = "Waiting for a Dask worker"
"""The progress task that is reported while the cluster has none."""
_LOOPBACK = "127.0.0.1"
_LARGEST_GROUP = 256
_GROUPS_PER_WORKER = 2
"""One is worked on while the other is synced, or waits its turn."""


class _WorkersDied(VoxtoolError):
    """Dask gave up on a group."""


class Cluster:
    """A new local cluster of `workers`, or the running one at `scheduler`. Use it in a `with` block."""

    def __init__(
        self, workers: int | None = None, scheduler: str | None = None, device: str = "auto"
    ) -> None:
        if (workers is None) == (scheduler is None):
            raise OptionError("--workers starts a cluster, and --scheduler joins one.\nGive one of the two.")
        self._dask = require("distributed", "cluster", "Running on a cluster")
        self._workers, self._scheduler, self._device = workers, scheduler, device
        self._session = uuid.uuid4().hex
        self.devices: dict[str, Device] = {}
        """The device of each worker that has finished some work, by the worker's address."""

    def __enter__(self) -> "Cluster":
        with ExitStack() as stack:
            self._client = stack.enter_context(self._connect(stack))
            stack.callback(self._end_session)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def map(
        self, function: Callable[[list[Item], Device], Value], items: Sequence[Item]
    ) -> Iterator[tuple[list[Item], Value]]:
        """Each group of `items`, with `function(group, device)` from a worker, in any order."""
        with closing(self._spread(function, items, lambda: None)) as results:
            for group, value in results:
                if isinstance(value, Exception):
                    raise value
                yield group, value

    def run(self, recipe: Recipe, tasks: Sequence[Task], deliver: Deliver, tick: Tick) -> None:
        """As `Pipeline.run`."""
        with closing(self._spread(partial(remote.run_pipeline, recipe), tasks, tick)) as results:
            for group, value in results:
                if isinstance(value, _WorkersDied):
                    deliver([task.pending().failed(f"{task.input}: {value}") for task in group])
                    continue
                if isinstance(value, Exception):
                    raise value
                entries, disk_full = value
                deliver(entries)
                if disk_full:
                    raise disk_full

    def _spread(
        self, work: Callable[..., Any], items: Sequence[Item], tick: Tick
    ) -> Generator[tuple[list[Item], Any], None, None]:
        """Hand out groups, a few at a time, so that workers who join late get their share."""
        running: dict[Any, list[Item]] = {}
        start, finished = 0, threading.Event()
        try:
            while running or start < len(items):
                tick()
                workers = len(self._client.nthreads())
                report(WAITING, min(workers, 1), 1)
                slots = _GROUPS_PER_WORKER * max(workers, 1)
                while start < len(items) and len(running) < (slots if workers else 1):
                    # Groups shrink towards the end, so that the workers finish together.
                    size = min((len(items) - start) // (2 * slots) + 1, _LARGEST_GROUP)
                    group, start = list(items[start : start + size]), start + size
                    call = partial(remote.work_on, work, group, self._session, self._device, __version__)
                    future = self._client.submit(call, key=f"voxtool-{uuid.uuid4().hex}")
                    future.add_done_callback(lambda _future: finished.set())
                    running[future] = group
                finished.wait(TICK_SECONDS)
                finished.clear()
                for future in [future for future in running if future.done()]:
                    yield running.pop(future), self._outcome(future)
        except (OSError, CancelledError) as error:
            raise self._unreachable(error) from error

    def _outcome(self, future: Any) -> Any:
        try:
            address, device, value = future.result()
        except self._dask.KilledWorker:
            return _WorkersDied("Every Dask worker that took it died.\nSee their logs, then run this again.")
        except ImportError as error:
            return VoxtoolError(
                f"A Dask worker cannot run the job: {error}\nInstall the same voxtool on each."
            )
        if device:
            self.devices[address] = device
        return value

    def _connect(self, stack: ExitStack) -> Any:
        # Dask logs pages of tracebacks about failures that it recovers from, or that we report.
        logger = logging.getLogger("distributed")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        target = stack.enter_context(self._local_cluster(self._workers)) if self._workers else self._scheduler
        try:
            return self._dask.Client(target, set_as_default=False)
        except (OSError, ValueError) as error:
            raise self._unreachable(error) from error

    def _unreachable(self, error: BaseException) -> VoxtoolError:
        return VoxtoolError(
            f"Cannot reach the Dask scheduler ({self._scheduler or 'local'}): {first_line(error)}.\n"
            "Check that it is running, and its address. A rerun of a batch keeps the finished files."
        )

    def _local_cluster(self, count: int) -> Any:
        """Workers that listen on this machine only, and take the visible GPUs in turn."""
        environments = [{"CUDA_VISIBLE_DEVICES": name} for name in _gpu_names(self._device)]
        if environments:
            self._device = "cuda"  # Each worker sees only its own.
        private = {"host": _LOOPBACK, "dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"}
        threads = max(usable_cores() // count, _GROUPS_PER_WORKER)
        options = {**private, "nthreads": threads, "memory_limit": 0, "silence_logs": logging.CRITICAL}
        workers = {
            index: {"cls": self._dask.Nanny, "options": {**options, "env": environment}}
            for index, environment in zip(range(count), cycle(environments or [{}]), strict=False)
        }
        scheduler = {"cls": self._dask.Scheduler, "options": {**private, "port": 0}}
        resource_tracker.ensure_running()  # Starting it later would lift the shield.
        with shielding_children(signal.SIGINT):
            return self._dask.SpecCluster(workers, scheduler, silence_logs=logging.CRITICAL)

    def _end_session(self) -> None:
        if self._client.status == "running":
            with suppress(OSError, CancelledError):
                self._client.run(remote.end_session, self._session, on_error="ignore")


def _gpu_names(device: str) -> list[str]:
    """What CUDA_VISIBLE_DEVICES calls the GPUs that `device` allows."""
    if (gpu := choose_device(device).gpu) is None:
        return []
    count, visible = gpu_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    return [names[gpu]] if ":" in device else names
