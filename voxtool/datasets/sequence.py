"""`voxtool.frames`."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import index
from pathlib import Path
from typing import Any

import h5py

from voxtool import inputs
from voxtool.core.errors import FileError, OptionError
from voxtool.core.results import Result
from voxtool.datasets.stored import StoredFrames
from voxtool.inputs.address import Address
from voxtool.jobs.batch.report import NAME, finished_outputs
from voxtool.store.results import load
from voxtool.store.stored import is_result, open_group

_MOST_OUTLINES = 256
"""The files whose attributes and small arrays are remembered."""


def frames(path: str | os.PathLike[str], **input_options: Any) -> Sequence[Any]:
    """The single frames of an input, a result or a batch's folder, each read when it is asked for.

    A folder inside a batch's gives the frames below it, such as one split or one sequence.
    A result's frames are results of its kind, in NumPy arrays, with `batch_size` 1. An input's are what
    `voxtool.read` gives, and it takes the same options. The sequence can be pickled, holds no file open, and
    works in forked and spawned workers.
    """
    address = Address.parse(path)
    if address.file.is_dir() and not inputs.is_scene(address.file):
        outputs = [(Address(file), count) for file, count in _outputs_in(address.file)]
    elif not input_options and _holds_a_result(address):
        outputs = [(address, None)]
    else:
        return inputs.frames(path, **input_options)
    if input_options:
        raise OptionError(
            f"{min(input_options)} is for inputs, and {path} is a batch's folder.", "Leave it out."
        )
    return ResultFrames(outputs)


def _outputs_in(folder: Path) -> list[tuple[Path, int | None]]:
    """The finished outputs below `folder`, by the nearest report in it or above it."""
    whole = Path(os.path.abspath(folder))
    top = next((up for up in (whole, *whole.parents) if os.path.exists(up / NAME)), whole)
    if top == whole:
        return finished_outputs(folder)
    if outputs := finished_outputs(top, f"{whole.relative_to(top)}/"):
        return outputs
    raise FileError(f"The batch in {top} has finished no output in it.", "Name a folder of outputs.", folder)


def _holds_a_result(address: Address) -> bool:
    """Whether there is a result at `address`, or below it with nothing else beside it."""
    if "*" in address.path or not address.file.is_file() or not h5py.is_hdf5(address.file):
        return False
    with open_group(address) as node:
        while isinstance(node, h5py.Group) and not is_result(node) and len(node) == 1:
            if node.name.count("/") > 64:  # A group may be linked into itself.
                break
            node = node.get(next(iter(node)))
        return is_result(node)


class ResultFrames(Sequence[Result]):
    """The frames of several results, one after another."""

    def __init__(self, results: Sequence[tuple[Address, int | None]]) -> None:
        """A result whose number of frames is not given is opened to count them."""
        self._addresses = [Address(Path(address.file).absolute(), address.path) for address, _ in results]
        self._opened: dict[int, StoredFrames] = {}
        counts = (self._stored(at).count if count is None else count for at, (_, count) in enumerate(results))
        self._starts = [0, *accumulate(counts)]
        self._numbers = range(self._starts[-1])

    def _stored(self, at: int) -> StoredFrames:
        if (stored := self._opened.get(at)) is None:
            if len(self._opened) >= _MOST_OUTLINES:
                self._opened.clear()
            stored = self._opened[at] = StoredFrames(self._addresses[at])
        return stored

    def __len__(self) -> int:
        return len(self._numbers)

    def __repr__(self) -> str:
        return f"<{len(self):,} frames of {len(self._addresses):,} voxtool results>"

    def __getitem__(self, number: Any) -> Any:
        if isinstance(number, slice):
            part = object.__new__(ResultFrames)
            vars(part).update(vars(self), _numbers=self._numbers[number])
            return part
        if not -len(self) <= index(number) < len(self):
            raise IndexError(f"There is no frame {number} among {len(self):,}.")
        at = bisect_right(self._starts, overall := self._numbers[index(number)]) - 1
        count = self._starts[at + 1] - self._starts[at]
        result: Any = load(self._addresses[at]) if count == 1 else None  # type: ignore[arg-type]
        found = (getattr(result, "batch_size", None) or 1) if result else self._stored(at).count
        if found != count:
            cause = f"It has {found:,} frames, and had {count:,}."
            raise FileError(cause, "Run the batch again, and then voxtool.frames.", self._addresses[at])
        return result or self._stored(at).read(overall - self._starts[at])
