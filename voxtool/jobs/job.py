"""What every command's job shares: read on the host, compute on a device, write.

A job is a frozen dataclass of its options. Jobs, and what passes between their stages, can be pickled, so
that a batch can run the stages of different files side by side.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from stat import S_ISDIR
from typing import Any, ClassVar, Generic, Self, TypeVar

from voxtool.backends.device import Call, Device, calling
from voxtool.core.failures import blaming
from voxtool.core.results import Array, Result
from voxtool.inputs import ReadOptions, companions, folder_files, stem_of
from voxtool.inputs.address import Address
from voxtool.store.deflating import deflate_results
from voxtool.store.identity import Identity, Overwrite, check_output, options_text
from voxtool.store.results import write_result

Data = TypeVar("Data")


@dataclass(frozen=True)
class Loaded(Generic[Data]):
    """An input in host memory."""

    data: Data
    identity: Identity
    """The result that it will give, for the overwrite rule."""
    description: str
    """How it was read, in one line."""
    inputs: tuple[Address, ...]
    """The datasets that were read, which no output may replace. The main one is first."""

    @property
    def name(self) -> str:
        """The main input's file, for messages."""
        return str(self.inputs[0].file) if self.inputs else ""


@dataclass(frozen=True)
class Outcome:
    """A result that is ready to be written, and what to tell the user about it."""

    result: Result
    summary: dict[str, Any]
    """Ready for JSON. With `rows`, it is complete only after `write`."""
    inputs: tuple[Address, ...] = ()
    rows: Iterable[Mapping[str, Array]] | None = None
    """The slabs of a streamed result, which are computed as they are written."""

    def write(self, output: Address | Path, **options: Any) -> int:
        """Write the result with `write_result`'s options, and return its size in bytes."""
        return write_result(self.result, output, inputs=self.inputs, rows=self.rows, **options)


@dataclass(frozen=True, kw_only=True)
class Job(ABC, Generic[Data]):
    """One command with its options. Options that are wrong whatever the data are refused when it is made."""

    kind: ClassVar[str]

    @property
    def option_files(self) -> tuple[Address, ...]:
        """Files that the options were read from, which no output may replace."""
        return ()

    def other_inputs(self, address: Address) -> list[Path]:
        """Files that it reads for this input, apart from those of the features and labels."""
        return []

    @property
    def checks_as_it_computes(self) -> bool:
        """Whether the job can fail on an input whose output is already right."""
        return False

    @property
    def deflates_on_gpu(self) -> bool:
        """Whether `compute_deflated` suits the job: only the writer reads its result's arrays."""
        return False

    @abstractmethod
    def read(self, address: Address) -> Loaded[Data]:
        """Read the input. This never touches a GPU."""

    @property
    def read_options(self) -> ReadOptions:
        """How the input is read."""
        return ReadOptions()

    def count_frames(self, address: Address) -> int:
        """How many frames an input has, without reading them."""
        raise NotImplementedError

    def of_frames(self, frames: tuple[int, int]) -> Self:
        """This job on those frames alone. Only a job that can `count_frames` has it."""
        raise NotImplementedError

    def frames(self, loaded: Loaded[Data]) -> int | None:
        """How many frames the result will hold, if it has any."""
        return None

    def can_deflate(self, loaded: Loaded[Data]) -> bool:
        """Whether `compute_deflated` takes this input."""
        return self.deflates_on_gpu and self.frames(loaded) == 1

    def identity(self, loaded: Loaded[Data]) -> Identity:
        """`loaded.identity` with its `source_checksum`, which costs a streamed input a pass of its own."""
        return loaded.identity

    def check_output(self, output: Address, loaded: Loaded[Data], overwrite: Overwrite) -> None:
        """Refuse, before the work, an output that a single command must not write."""
        one_a_file = {read.file: read for read in loaded.inputs}.values()
        in_scenes = (Address(file) for read in one_a_file for file in companions(read, ReadOptions()))
        check_output(output, loaded.identity, overwrite, loaded.inputs, (*self.option_files, *in_scenes))

    def compute(self, loaded: Loaded[Data], device: Device) -> Outcome:
        """Do the work on `device`, and leave the result there."""
        return self.compute_through(loaded, calling(device))

    def compute_through(self, loaded: Loaded[Data], call: Call) -> Outcome:
        """`compute`, for a process that reaches the device only through `call`.

        One process makes the calls of many, so all that needs no device happens outside them.
        """
        with blaming(loaded.name):
            outcome = call(self._on_device, loaded.data)
        return self._completed(loaded, outcome)

    def compute_deflated(self, inputs: Sequence[Loaded[Data]], call: Call) -> list[Outcome]:
        """`compute_through` for a few inputs that it `can_deflate`, in one call to a GPU that compresses.

        The results are good only for writing with gzip, once they are on the host. Errors name no file.
        """
        outcomes = call(self._deflated_on_device, [loaded.data for loaded in inputs])
        return [self._completed(*pair) for pair in zip(inputs, outcomes, strict=True)]

    def _on_device(self, data: Data, device: Device) -> Outcome:
        with device.current():
            return self._compute(data, device)

    def _deflated_on_device(self, several: Sequence[Data], device: Device) -> list[Outcome]:
        with device.current():
            outcomes = self._compute_several(several, device)
            if device.gpu is not None:
                deflate_results([outcome.result for outcome in outcomes])
        return outcomes

    def _completed(self, loaded: Loaded[Data], outcome: Outcome) -> Outcome:
        result = replace(outcome.result, attrs={**outcome.result.attrs, **provenance(loaded.identity)})
        return replace(outcome, result=result, inputs=loaded.inputs)

    def _compute_several(self, several: Sequence[Data], device: Device) -> list[Outcome]:
        return [self._compute(data, device) for data in several]

    def _compute(self, data: Data, device: Device) -> Outcome:
        raise NotImplementedError

    def _identify(self, source: str, checksum: str, options: Mapping[str, Any]) -> Identity:
        return Identity(self.kind, source, options_text(options), checksum)


def provenance(identity: Identity) -> dict[str, Any]:
    """The attributes by which a rerun recognises its own output."""
    return {name: getattr(identity, name) for name in ("source", "source_checksum", "options")}


def default_output(file: Path, kind: str) -> Path:
    """`STEM.KIND.h5` beside the input."""
    folder = file / ".." if file.name in ("", "..") else file.parent
    return folder / f"{stem_of(file)}.{kind}.h5"


def size_of(file: Path) -> int:
    """The bytes of an input, file or folder; 0 if it cannot be reached, which reading it will explain."""
    try:
        status = file.stat()
        return sum(map(size_of, folder_files(file))) if S_ISDIR(status.st_mode) else status.st_size
    except OSError:
        return 0
