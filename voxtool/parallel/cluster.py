"""Work on a Dask cluster. Only items and values pass through the scheduler.

Each Dask worker keeps `Processes` of its own, with a process for each of its threads.
"""

import logging
import os
import signal
import threading
import uuid
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, suppress
from functools import partial
from importlib import import_module
from itertools import cycle, takewhile
from tempfile import TemporaryDirectory
from typing import Any

from voxtool.backends.device import Device, choose_device, gpu_count
from voxtool.core.errors import OptionError, VoxtoolError, first_line
from voxtool.core.extras import require
from voxtool.core.failures import blaming, caught
from voxtool.core.progress import Wait, report
from voxtool.core.version import __version__
from voxtool.host.cores import usable_cores
from voxtool.host.signals import shielding_children
from voxtool.parallel.executor import TICK_SECONDS, Executor, Item, Value, Work, take
from voxtool.parallel.processes import Processes

_WAITING = Wait("Waiting for a Dask worker")
_SAME_VERSION = "Install the same version of voxtool on every machine."
_LOOPBACK = "127.0.0.1"
_NO_WEB_PAGES = {"distributed.scheduler.http.routes": (), "distributed.worker.http.routes": ()}
"""Dask always listens for HTTP, with no password. Its pages would show the job's files and logs."""
_LARGEST_GROUP = 256
_GROUPS_PER_WORKER = 2
"""One is worked on while the other settles, or waits its turn."""


class Cluster(Executor):
    """A new local cluster of `workers`, or the running one at `scheduler`."""

    def __init__(
        self, workers: int | None = None, scheduler: str | None = None, device: str = "auto"
    ) -> None:
        if (workers is None) == (scheduler is None):
            raise OptionError(
                "--workers starts a cluster, and --scheduler joins one.", "Give one of the two."
            )
        self._dask = require("distributed", "cluster", "Running on a cluster")
        self._workers, self._scheduler, self._device = workers, scheduler, device
        self._session = uuid.uuid4().hex
        self._served: dict[str, Device] = {}
        self.devices = []

    def __enter__(self) -> "Cluster":
        with ExitStack() as stack:
            self._client = stack.enter_context(self._connect(stack))
            stack.callback(self._end_session)
            self._stack = stack.pop_all()
        return self

    def close(self) -> None:
        self._stack.close()

    def map(self, work: Work[Item, Value], items: Sequence[Item]) -> Generator[list[Value], None, None]:
        """Groups are handed out a few at a time, so that workers who join late get their share."""
        running: dict[Any, list[Item]] = {}
        left, finished = deque(items), threading.Event()
        try:
            while running or left:
                yield []
                workers = len(self._client.nthreads())
                report(_WAITING, min(workers, 1), 1)
                slots = _GROUPS_PER_WORKER * workers or 1
                while left and len(running) < slots:
                    group = take(left, _LARGEST_GROUP, 2 * slots)
                    call = partial(_work_on, work, group, self._session, self._device, __version__)
                    future = self._client.submit(call, key=f"voxtool-{uuid.uuid4().hex}")
                    future.add_done_callback(lambda _future: finished.set())
                    running[future] = group
                finished.wait(TICK_SECONDS)
                finished.clear()
                for future in [future for future in running if future.done()]:
                    values, error = self._outcome(future, work, running.pop(future))
                    yield values
                    if error:
                        raise error
        except (OSError, CancelledError) as error:
            raise self._unreachable(error) from error

    def _outcome(self, future: Any, work: Work[Item, Value], group: list[Item]) -> tuple[list[Value], Any]:
        try:
            served, values, error = future.result()
        except self._dask.KilledWorker:
            died = VoxtoolError("Every Dask worker that took it died.", "See their logs, and try again.")
            return [work.lost(item, died) for item in group], None
        except ImportError as cause:
            return [], VoxtoolError(f"A Dask worker cannot run the job: {cause}", _SAME_VERSION)
        self._served |= served
        self.devices = list(self._served.values())
        return values, error

    def _connect(self, stack: ExitStack) -> Any:
        # Dask logs pages of tracebacks about failures that it recovers from, or that we report.
        logger = logging.getLogger("distributed")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        target = self._scheduler
        if self._workers:
            stack.enter_context(import_module("dask.config").set(_NO_WEB_PAGES))
            # Workers import from their folder, and Dask's own is one that all users share.
            folder = stack.enter_context(TemporaryDirectory(prefix="voxtool-dask-"))
            target = stack.enter_context(self._local_cluster(self._workers, folder))
        try:
            return self._dask.Client(target, set_as_default=False)
        except (OSError, ValueError) as error:
            raise self._unreachable(error) from error

    def _unreachable(self, error: BaseException) -> VoxtoolError:
        return VoxtoolError(
            f"Cannot reach the Dask scheduler ({self._scheduler or 'local'}): {first_line(error)}.",
            "Check that it is running, and its address. A rerun of a batch keeps the finished files.",
        )

    def _local_cluster(self, count: int, folder: str) -> Any:
        """Workers that take the visible GPUs in turn.

        Dask runs code for whoever reaches its ports. So they are on this machine only, and need a
        certificate that is made for this run.
        """
        from multiprocessing import resource_tracker

        environments = [{"CUDA_VISIBLE_DEVICES": name} for name in _gpu_names(self._device)]
        if environments:
            self._device = "cuda"  # Each worker sees only its own.
        require("cryptography", "cluster", "Starting a cluster")
        security = self._dask.Security.temporary()
        private = {"host": _LOOPBACK, "protocol": "tls", "security": security, "local_directory": folder}
        private |= {"dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"}
        threads = max(usable_cores() // count, _GROUPS_PER_WORKER)
        options = {**private, "nthreads": threads, "memory_limit": 0, "silence_logs": logging.CRITICAL}
        workers = {
            index: {"cls": self._dask.Nanny, "options": {**options, "env": environment}}
            for index, environment in zip(range(count), cycle(environments or [{}]), strict=False)
        }
        scheduler = {"cls": self._dask.Scheduler, "options": {**private, "port": 0}}
        with shielding_children((signal.SIGHUP,)):  # It ignores only the other two by itself.
            resource_tracker.ensure_running()  # Starting it later would lift the shield.
        with shielding_children((signal.SIGINT, signal.SIGHUP)):
            return self._dask.SpecCluster(
                workers, scheduler, security=security, silence_logs=logging.CRITICAL
            )

    def _end_session(self) -> None:
        if self._client.status == "running":
            with suppress(OSError, CancelledError):
                self._client.run(_stop_working, self._session, on_error="ignore")


def cluster_for(workers: int | None, scheduler: str | None, device: str) -> Cluster | None:
    """The cluster that these options ask for, if any."""
    return None if workers is None and scheduler is None else Cluster(workers, scheduler, device)


def _gpu_names(device: str) -> list[str]:
    """What CUDA_VISIBLE_DEVICES calls the GPUs that `device` allows."""
    if (gpu := choose_device(device).gpu) is None:
        return []
    count, visible = gpu_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    return [names[gpu]] if ":" in device else names


# The rest runs on the Dask workers.
_ended: set[str] = set()
_kept: dict[Device, Processes] = {}
_lock = threading.Lock()


def _work_on(
    work: Work[Item, Value], group: list[Item], session: str, device_name: str, version: str
) -> tuple[dict[str, Device], list[Value], VoxtoolError | None]:
    """This worker's device by its address, the values, and the error that stopped the rest, if any."""
    worker, values = require("distributed", "cluster", "Running on a cluster").get_worker(), []
    place = f"The Dask worker {worker.address}"
    try:
        if version != __version__:
            raise VoxtoolError(f"It has voxtool {__version__}, not {version}.", _SAME_VERSION, place)
        with blaming(place):
            work.check_machine()
        device = choose_device(device_name)
        with _lock:
            if device not in _kept:
                _kept[device] = Processes(device, worker.state.nthreads)
        with closing(_kept[device].map(work, group)) as steps:
            # Dask cannot stop a task that has started, so it stops itself.
            for finished in takewhile(lambda _: session not in _ended, steps):
                values += finished
    except Exception as error:
        return {}, values, caught(error, place)
    return {worker.address: device}, values, None


async def _stop_working(session: str) -> None:
    """Stop a client's work, and the processes that were kept for it."""
    import asyncio

    _ended.add(session)
    for processes in list(_kept.values()):
        await asyncio.to_thread(processes.close)
