"""One job on one file, from start to end."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from voxtool.backends.device import Device
from voxtool.core import progress
from voxtool.core.failures import blaming
from voxtool.inputs.address import Address
from voxtool.jobs.devices import anticipate, quicker_device
from voxtool.jobs.estimates import gpu_saving, likely_gpu_saving
from voxtool.jobs.job import Job, size_of
from voxtool.remote.catalog import remembering
from voxtool.store.compression import check_compression
from voxtool.store.identity import Overwrite
from voxtool.store.safe import check_target


def describe_device(device: Device) -> dict[str, Any]:
    """The part of a summary that names the device, and says why it was chosen."""
    return {"device": device.name, "device_model": device.model or None, "device_reason": device.reason}


@contextmanager
def _stage(name: str) -> Iterator[None]:
    progress.report(name, 0, 0)
    yield
    progress.report(name, 1, 1)


@remembering()
def run_job(
    job: Job[Any],
    source: Address | None,
    output: Address,
    device: str = "auto",
    compress: str = "none",
    force: bool = False,
) -> dict[str, Any]:
    """Read `source`, compute, write `output`, and return a summary. A bad output is refused early."""
    start = time.perf_counter()
    overwrite: Overwrite = "always" if force else "same-job"
    check_compression(compress)
    if source is None or source.file.exists():  # Else the missing input is the thing to report.
        check_target(output.file)
    anticipate(device, likely_gpu_saving(job, size_of(source.file) if source else 0))
    with _stage("Reading"), blaming(source.file if source else "", only_unexpected=True):
        loaded = job.read(source)  # type: ignore[arg-type]
    job.check_output(output, loaded, overwrite)
    with _stage("Starting"):
        chosen = quicker_device(device, gpu_saving(job, loaded.data))
    with _stage("Computing"):
        outcome = job.compute(loaded, chosen)
    with blaming(output.file, only_unexpected=True), chosen.current():
        size = outcome.write(output, compress=compress, overwrite=overwrite)
    return {
        "command": job.kind,
        **describe_device(chosen),
        "input": source and str(source),
        "source": loaded.identity.source,
        "reading": loaded.description,
        **outcome.summary,
        "output": str(output),
        "bytes": size,
        "seconds": round(time.perf_counter() - start, 4),
    }
