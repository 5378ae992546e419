"""`voxtool.frames`."""

import os
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from itertools import accumulate
from operator import index
from typing import Any

import h5py

from voxtool import inputs
from voxtool.core.arguments import flag
from voxtool.core.errors import DataError, FileError, OptionError
from voxtool.core.results import Result
from voxtool.datasets.stored import Memory, StoredFrames
from voxtool.inputs.address import Address
from voxtool.inputs.names import natural_order
from voxtool.jobs.batch.folder import BatchFolder
from voxtool.jobs.batch.inputs import Search
from voxtool.remote.catalog import remembering
from voxtool.remote.paths import local_copy
from voxtool.store.results import load
from voxtool.store.stored import is_result, open_group

_MOST_OUTLINES = 256
"""The result files whose attributes and small arrays are remembered."""
_MOST_OPEN = 8
"""The inputs of several frames that stay open."""
_SINGLE_SCANS = ("bin", "PLY", "PCD", "LAS", "text")
"""A file in these formats is taken for one frame, since counting its frames would mean reading it."""


@remembering()
def frames(
    path: str | os.PathLike[str],
    *,
    transform: Callable[[Any], Any] | None = None,
    incomplete: bool = False,
    **input_options: Any,
) -> Sequence[Any]:
    """The single frames of an input, a result, or a folder of either, each read when it is asked for.

    A result's frames are results of its kind, in NumPy arrays, with `batch_size` 1. An input's are what
    `voxtool.read` gives. The sequence can be pickled, and works in forked and spawned workers.

    Where an input interleaves its frames' rows, its arrays are read once and kept, if each takes under 1/64
    of the free memory. If they are larger, every frame costs a pass over the file. So it does in a stored
    rulebook whose rows are not in the order of their frames.

    A result of many frames records only how many points it dropped in all. One of its frames has -1 for
    a count that cannot be worked out.

    Args:
        path: A file, a folder of scans, or a batch's folder. A folder inside a batch's gives the frames below
            it, such as one split or one sequence.
        transform: Called on each frame as it is read, in the process that reads it. Its result is the item.
        incomplete: Take the finished outputs of a batch that has failed, pending or missing work. A folder
            that mixes options, or has some frames twice, is refused even so.
        input_options: Those of `voxtool.read`; and `include`, the globs that a folder's scans must match.
    """
    if transform is not None and not callable(transform):
        raise OptionError(
            f"transform takes a function, not a {type(transform).__name__}.", "Give a callable."
        )
    address, incomplete = Address.parse(path), flag("incomplete", incomplete)
    found: Sequence[Any]
    if address.file.is_dir() and not inputs.is_one_input(address.file):
        found = _frames_in_folder(address, incomplete, input_options)
    elif not input_options and _holds_a_result(address):
        found = ResultFrames([(address, None)])
    else:
        found = inputs.frames(path, **input_options)
    return found if transform is None else Transformed(found, transform)


def _frames_in_folder(address: Address, incomplete: bool, options: dict[str, Any]) -> Sequence[Any]:
    if batch := BatchFolder.around(address.file):
        if options:
            cause = f"{min(options)} is for inputs, and {address} is a batch's folder."
            raise OptionError(cause, "Leave it out.")
        return ResultFrames([(Address(file), count) for file, count in batch.outputs(incomplete)])
    include = options.pop("include", None) or ()
    reading = {name: value for name, value in options.items() if name not in ("as_points", "voxel_size")}
    beside = inputs.ReadOptions.from_keywords(reading)
    folder = Address(address.file.absolute(), address.path)
    search = Search([str(folder)], [include] if isinstance(include, str) else include, beside)
    for below in search.batches:
        below.outputs(incomplete)  # It refuses unfinished or mixed work.
    files = search.inputs(incomplete)
    files.sort(key=lambda each: natural_order(str(each.file)))
    if not options and all(map(_holds_a_result, files)):
        return ResultFrames([(file, None) for file in files])
    return ScanFrames(files, options)


def _holds_a_result(address: Address) -> bool:
    """Whether there is a result at `address`, or below it with nothing else beside it."""
    if "*" in address.path or not address.file.is_file() or not h5py.is_hdf5(local_copy(address.file)):
        return False
    with open_group(address) as node:
        while isinstance(node, h5py.Group) and not is_result(node) and len(node) == 1:
            if node.name.count("/") > 64:  # A group may be linked into itself.
                break
            node = node.get(next(iter(node)))
        return is_result(node)


class Transformed(Sequence[Any]):
    """What a function makes of each of some frames."""

    def __init__(self, frames: Sequence[Any], transform: Callable[[Any], Any]) -> None:
        self._frames, self._transform = frames, transform

    def __len__(self) -> int:
        return len(self._frames)

    def __repr__(self) -> str:
        return f"<{self._transform!r} of {self._frames!r}>"

    def __getitem__(self, number: Any) -> Any:
        found = self._frames[number]
        return Transformed(found, self._transform) if isinstance(number, slice) else self._transform(found)

    def __iter__(self) -> Any:
        """`Sequence`'s own would take an IndexError in the transform for the end of the frames."""
        return map(self._transform, self._frames)


class _FramesOfFiles(Sequence[Any]):
    """The frames of several files, one after another."""

    def __init__(self, counts: Iterable[int]) -> None:
        self._starts = [0, *accumulate(counts)]
        self._numbers = range(self._starts[-1])

    @abstractmethod
    def _read(self, at: int, number: int, count: int) -> Any:
        """Frame `number` of file `at`, which had `count` frames."""

    def __len__(self) -> int:
        return len(self._numbers)

    def __repr__(self) -> str:
        return f"<{len(self):,} frames of {len(self._starts) - 1:,} files>"

    def __getitem__(self, number: Any) -> Any:
        if isinstance(number, slice):
            part = copy(self)
            part._numbers = self._numbers[number]
            return part
        if not -len(self) <= index(number) < len(self):
            raise IndexError(f"There is no frame {number} among {len(self):,}.")
        at = bisect_right(self._starts, overall := self._numbers[index(number)]) - 1
        return self._read(at, overall - self._starts[at], self._starts[at + 1] - self._starts[at])


def _changed(address: Address, found: int, count: int, remedy: str) -> FileError:
    return FileError(f"It has {found:,} frames, and had {count:,}.", remedy, address)


class ResultFrames(_FramesOfFiles):
    """The frames of stored results. No file stays open."""

    def __init__(self, results: Sequence[tuple[Address, int | None]]) -> None:
        """A result whose number of frames is not given is opened to count them."""
        self._addresses = [Address(address.file.absolute(), address.path) for address, _ in results]
        self._opened: dict[int, StoredFrames] = {}
        self._memory = Memory()
        super().__init__(
            self._stored(at).count if count is None else count for at, (_, count) in enumerate(results)
        )

    def _stored(self, at: int) -> StoredFrames:
        if (stored := self._opened.get(at)) is None:
            if len(self._opened) >= _MOST_OUTLINES:
                self._opened.clear()
            stored = self._opened[at] = StoredFrames(self._addresses[at], self._memory)
        return stored

    def _read(self, at: int, number: int, count: int) -> Result:
        result: Any = load(self._addresses[at]) if count == 1 else None  # type: ignore[arg-type]
        found = (getattr(result, "batch_size", None) or 1) if result else self._stored(at).count
        if found != count:
            raise _changed(self._addresses[at], found, count, "Run the batch again, and then voxtool.frames.")
        return result or self._stored(at).read(number)


class ScanFrames(_FramesOfFiles):
    """The frames of the inputs in a folder."""

    def __init__(self, files: Sequence[Address], options: dict[str, Any]) -> None:
        self._files, self._options = files, options
        self._opened: dict[int, Sequence[inputs.Reading]] = {}
        super().__init__(1 if self._is_single(at) else len(self._frames(at)) for at in range(len(files)))

    def _is_single(self, at: int) -> bool:
        is_cut = any(self._options.get(name) is not None for name in ("batch_column", "frames"))
        return not is_cut and inputs.named_format(self._files[at].file) in _SINGLE_SCANS

    def _frames(self, at: int) -> Sequence[inputs.Reading]:
        if (found := self._opened.get(at)) is None:
            if len(self._opened) >= _MOST_OPEN:
                self._opened.clear()
            found = self._opened[at] = inputs.frames(self._files[at], **self._options)
        return found

    def _read(self, at: int, number: int, count: int) -> inputs.Reading:
        if not self._is_single(at):
            if len(found := self._frames(at)) != count:
                raise _changed(self._files[at], len(found), count, "Call voxtool.frames again.")
            return found[number]
        scan = inputs.read(self._files[at], **self._options)
        if (scan.batch_size or 1) > 1:
            remedy = "Name the column that numbers them with batch_column, so that every file's are counted."
            raise DataError(f"It has {scan.batch_size:,} frames.", remedy, self._files[at])
        return scan
