"""What runs on a Dask worker. It keeps one `Pipeline`, with a process for each of the worker's threads."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from voxtool.backends.device import Device, choose_device
from voxtool.core.errors import VoxtoolError
from voxtool.core.extras import require
from voxtool.core.progress import listening, report
from voxtool.core.version import __version__
from voxtool.jobs.batch.pipeline import Pipeline
from voxtool.jobs.batch.report import Entry
from voxtool.jobs.batch.task import Recipe, Task
from voxtool.jobs.failures import as_voxtool_error
from voxtool.store.safe import DiskFullError

_ended: set[str] = set()
_pipelines: dict[Device, Pipeline] = {}
_lock = threading.Lock()


def work_on(
    function: Callable[[list[Any], Device], Any],
    group: list[Any],
    session: str,
    device_name: str,
    version: str,
) -> tuple[str, Device | None, Any]:
    """This worker's address and device, and the function's value or error.

    Dask cannot stop a task that has started, so the work stops itself at a progress report.
    """

    def stop_if_ended(*_progress: object) -> None:
        if session in _ended:
            raise CancelledError

    address = _this_worker().address
    try:
        if version != __version__:
            raise VoxtoolError(
                f"The Dask worker {address} has voxtool {__version__}, not {version}.\n"
                "Install the same version on every machine."
            )
        device = choose_device(device_name)
        with listening(stop_if_ended):
            return address, device, function(group, device)
    except Exception as error:
        return address, None, as_voxtool_error(error, f"The Dask worker {address}")


def run_pipeline(recipe: Recipe, tasks: list[Task], device: Device) -> tuple[list[Entry], Exception | None]:
    """The lines of the tasks that finished, and the error if a full disk stopped the rest."""
    if not recipe.folder.is_dir():
        raise VoxtoolError(
            f"The Dask worker {_this_worker().address} cannot see the output folder, {recipe.folder}.\n"
            "Every machine needs the inputs and the outputs under the same paths."
        )
    with _lock:
        if device not in _pipelines:
            _pipelines[device] = Pipeline(device, _this_worker().state.nthreads)
    entries: list[Entry] = []
    try:
        _pipelines[device].run(recipe, tasks, entries.extend, lambda: report("Working", 0, 0))
    except DiskFullError as error:
        return entries, error
    return entries, None


async def end_session(session: str) -> None:
    """Stop a client's work, and the processes that were kept for it."""
    _ended.add(session)
    for pipeline in list(_pipelines.values()):
        await asyncio.to_thread(pipeline.close)


def _this_worker() -> Any:
    return require("distributed", "cluster", "Running on a cluster").get_worker()
