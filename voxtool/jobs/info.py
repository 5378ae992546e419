"""What a file holds: voxtool's results, a user's own datasets, or both."""

from dataclasses import dataclass

from voxtool.core.failures import blaming
from voxtool.inputs import Description, ReadOptions, describe
from voxtool.inputs.address import Address
from voxtool.store.identity import read_identity
from voxtool.store.summary import ResultSummary, summarize


@dataclass(frozen=True)
class Inspection:
    """`dataclasses.asdict` of it is ready for JSON."""

    results: list[ResultSummary]
    contents: Description | None
    """How the readers see the file. None where the address is itself a result."""


def inspect(address: Address, options: ReadOptions) -> Inspection:
    """Look into any file that voxtool reads or writes."""
    with blaming(address.file, only_unexpected=True):
        if read_identity(address) is not None:
            return Inspection(summarize(address), None)
        contents = describe(address, options)
        has_results = any(item.dtype == "voxtool result" for item in contents.datasets)
        return Inspection(summarize(address) if has_results and contents.format == "HDF5" else [], contents)
