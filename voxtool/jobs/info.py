"""What a file holds: voxtool's results, a user's own datasets, or both."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxtool.core.failures import blaming
from voxtool.core.results import StoredModel
from voxtool.inputs import Description, ReadOptions, describe
from voxtool.inputs.address import Address
from voxtool.jobs.batch.folder import BatchFolder
from voxtool.jobs.batch.report import NAME
from voxtool.models import read_model
from voxtool.remote.catalog import remembering
from voxtool.remote.paths import as_path, holds_file
from voxtool.store.identity import read_identity
from voxtool.store.summary import ResultSummary, summarize


@dataclass(frozen=True)
class BatchSummary:
    """What the report in a batch's folder says."""

    commands: list[str]
    done: int
    failed: int
    pending: int
    missing: int
    frames: int | None
    bytes: int
    first_output: str | None
    first_error: str | None
    mixture: str | None
    """Why the outputs are not one dataset, if they are not."""


@dataclass(frozen=True)
class Inspection:
    """`dataclasses.asdict` of it is ready for JSON."""

    results: list[ResultSummary]
    contents: Description | None
    """How the readers see the file. None where the address is itself a result."""
    batch: BatchSummary | None = None
    """For a batch's folder. The results are then those of its first output."""
    model: dict[str, Any] | None = None
    """For a saved model: `SavedModel.describe`."""


@remembering()
def inspect(address: Address, options: ReadOptions) -> Inspection:
    """Look into any file that voxtool reads or writes."""
    with blaming(address.file, only_unexpected=True):
        if holds_file(address.file, NAME):
            batch = _summarize_batch(address.file)
            return Inspection(
                summarize(Address(as_path(batch.first_output))) if batch.first_output else [], None, batch
            )
        if (identity := read_identity(address)) is not None:
            model = read_model(str(address)).describe() if identity.kind == StoredModel.kind else None
            return Inspection(summarize(address), None, model=model)
        contents = describe(address, options)
        has_results = any(item.dtype == "voxtool result" for item in contents.datasets)
        return Inspection(summarize(address) if has_results and contents.format == "HDF5" else [], contents)


def _summarize_batch(folder: Path) -> BatchSummary:
    batch = BatchFolder(folder)
    errors = [entry.error for entry in batch.entries if entry.status == "failed"]
    frames = [entry.frames for entry in batch.done if entry.frames is not None]
    return BatchSummary(
        commands=sorted({entry.kind for entry in batch.entries} - {""}),
        done=len(batch.done),
        failed=len(errors),
        pending=sum(entry.status == "pending" for entry in batch.entries),
        missing=batch.missing,
        frames=sum(frames) if len(frames) == len(batch.done) else None,
        bytes=sum(entry.size for entry in batch.done),
        first_output=str(folder / batch.done[0].output) if batch.done else None,
        first_error=next(iter(errors), None),
        mixture=error.cause if (error := batch.mixture()) else None,
    )
