"""What a file holds: voxtool's results, a user's own datasets, or both."""

from dataclasses import dataclass
from pathlib import Path

from voxtool.core.failures import blaming
from voxtool.inputs import Description, ReadOptions, describe
from voxtool.inputs.address import Address
from voxtool.jobs.batch.report import NAME, read_entries
from voxtool.store.identity import read_identity
from voxtool.store.summary import ResultSummary, summarize


@dataclass(frozen=True)
class BatchSummary:
    """What the report in a batch's folder says."""

    commands: list[str]
    done: int
    failed: int
    pending: int
    frames: int | None
    bytes: int
    first_output: str | None
    first_error: str | None


@dataclass(frozen=True)
class Inspection:
    """`dataclasses.asdict` of it is ready for JSON."""

    results: list[ResultSummary]
    contents: Description | None
    """How the readers see the file. None where the address is itself a result."""
    batch: BatchSummary | None = None
    """For a batch's folder. The results are then those of its first output."""


def inspect(address: Address, options: ReadOptions) -> Inspection:
    """Look into any file that voxtool reads or writes."""
    with blaming(address.file, only_unexpected=True):
        if (address.file / NAME).is_file():
            batch = _summarize_batch(address.file)
            return Inspection(
                summarize(Address(Path(batch.first_output))) if batch.first_output else [], None, batch
            )
        if read_identity(address) is not None:
            return Inspection(summarize(address), None)
        contents = describe(address, options)
        has_results = any(item.dtype == "voxtool result" for item in contents.datasets)
        return Inspection(summarize(address) if has_results and contents.format == "HDF5" else [], contents)


def _summarize_batch(folder: Path) -> BatchSummary:
    entries = read_entries(folder)
    done = [entry for entry in entries if entry.status == "done"]
    errors = [entry.error for entry in entries if entry.status == "failed"]
    frames = [entry.frames for entry in done if entry.frames is not None]
    return BatchSummary(
        commands=sorted({entry.kind for entry in entries} - {""}),
        done=len(done),
        failed=len(errors),
        pending=len(entries) - len(done) - len(errors),
        frames=sum(frames) if len(frames) == len(done) else None,
        bytes=sum(entry.size for entry in done),
        first_output=next((str(path) for entry in done if (path := folder / entry.output).is_file()), None),
        first_error=next(iter(errors), None),
    )
