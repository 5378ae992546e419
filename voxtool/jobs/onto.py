"""Reading the cells that `rulebook --onto` names."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from voxtool.core.errors import VoxtoolError
from voxtool.inputs import Reading, ReadOptions, locate_source, read_coordinates
from voxtool.inputs.address import Address
from voxtool.inputs.names import split_name
from voxtool.store.summary import summarize


@dataclass(frozen=True, eq=False, kw_only=True)
class ReadingOnto(Reading):
    """An input, with the output cells of its rulebook."""

    onto: Reading


def with_onto(reading: Reading, source: str, options: ReadOptions, dims: int) -> ReadingOnto:
    """`reading`, which was made with `options`, and the voxels of `dims` axes in the file `source`."""
    main = reading.inputs[0]
    address, own = locate_source(source, main.file), ReadOptions(frames=options.frames)
    # Two files of one kind are written alike, so the input's columns and spelling hold for both.
    if not reading.is_points and _is_like(address, main):
        own = replace(options, shape=None, features=None, labels=None)
    cells = read_coordinates(address, replace(own, dims=dims), with_features=False)
    both: dict[str, Any] = {
        "inputs": (*reading.inputs, *cells.inputs),
        "description": f"{reading.description}; onto {cells.source}, {cells.description}",
    }
    return ReadingOnto(**vars(reading) | both, onto=cells)


def _is_like(address: Address, main: Address) -> bool:
    if split_name(address.file)[1].lower() != split_name(main.file)[1].lower():
        return False
    with suppress(VoxtoolError):  # It need not be HDF5.
        paths = [f"{result.path.rstrip('/')}/" for result in summarize(Address(address.file))]
        return not any(address.path == "/" or f"{address.path}/".startswith(path) for path in paths)
    return True
