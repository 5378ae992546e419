"""The `verify` command's job, on files and on a batch's folder."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from voxtool.backends.device import Call, Device
from voxtool.core.errors import StorageError, VoxtoolError
from voxtool.core.failures import as_voxtool_error
from voxtool.core.progress import report
from voxtool.core.urls import is_url
from voxtool.inputs.address import Address
from voxtool.jobs.batch.folder import BatchFolder
from voxtool.jobs.job import size_of
from voxtool.models import read_model
from voxtool.parallel import InProcess, Processes, Work
from voxtool.remote.catalog import remembering
from voxtool.remote.paths import as_path, isdir
from voxtool.store.verify import Verification, verify


def _failed(file: object, error: VoxtoolError) -> Verification:
    return Verification(str(file), 0, 0, 0, 0, (error.command_message,))


@dataclass(frozen=True)
class _Verifying(Work[Path, Verification]):
    def run(self, items: Sequence[Path], call: Call, threads: int) -> Verification:
        return _verify_file(Address(items[0]))

    def size(self, item: Path) -> int:
        return size_of(item)

    def lost(self, item: Path, error: VoxtoolError) -> Verification:
        return _failed(item, error.at(item))


@remembering()
def verify_any(name: str) -> list[Verification]:
    """A check of a file; or of each output in a batch's folder, and a failed one if it is unfinished."""
    try:
        if not isdir(folder := as_path(name)):
            return [_verify_file(Address.parse(name))]
        batch = BatchFolder.around(folder) or BatchFolder(folder)
    except Exception as error:
        return [_failed(name, as_voxtool_error(error, name))]
    outputs, checks = [batch.top / entry.output for entry in batch.entries if entry.status == "done"], []
    executor = InProcess(Device(None), then=Processes(Device(None)))
    with closing(executor.map(_Verifying(remote=is_url(folder)), outputs)) as steps:
        for finished in steps:
            checks += finished
            report("Verifying files", len(checks), len(outputs))
    order = {str(output): number for number, output in enumerate(outputs)}
    checks.sort(key=lambda check: order[check.address])
    return checks + ([_failed(name, problem)] if (problem := batch.unfinished()) else [])


@remembering()
def _verify_file(address: Address) -> Verification:
    """A file that cannot be opened fails alone, unless its server has gone."""
    try:
        return verify(address, read_model)
    except StorageError:
        raise
    except Exception as error:
        return _failed(address, as_voxtool_error(error, address))
