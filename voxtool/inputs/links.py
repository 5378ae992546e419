"""Where an HDF5 input's values really lie: links and virtual datasets lead to other places and files."""

import os
from collections.abc import Iterable
from contextlib import closing, suppress
from itertools import groupby
from pathlib import Path

import h5py

from voxtool.core.errors import FileError
from voxtool.inputs.address import Address
from voxtool.inputs.formats.hdf5 import source_file, virtual_sources


def with_sources(inputs: Iterable[Address]) -> list[Address]:
    """Datasets that were read, followed by the datasets behind them."""
    found = new = list(inputs)
    while new:
        behind = []
        for file, addresses in groupby(new, lambda address: address.file):
            # A batch asks this of every input, and h5py's own File costs several times as much.
            with suppress(OSError), closing(h5py.h5f.open(os.fsencode(file), h5py.h5f.ACC_RDONLY)) as root:
                behind += [source for address in addresses for source in _behind(root, address.path)]
        new = sorted(set(behind) - set(found), key=str)
        found = found + new
    return found


def _behind(root: h5py.h5f.FileID, path: str) -> list[Address]:
    places: list[tuple[Path | None, str]] = []
    with suppress(KeyError, ValueError, FileError):
        stored = h5py.h5d.open(root, os.fsencode(path))
        if (holder := h5py.h5f.get_name(stored)) != root.name:
            places.append((Path(os.fsdecode(holder)), os.fsdecode(h5py.h5i.get_name(stored))))
        if stored.get_offset() is None and (dataset := h5py.Dataset(stored)).is_virtual:
            places += [(source_file(dataset, file), name) for _, file, name, _ in virtual_sources(dataset)]
    return [Address(file, "/" + name.lstrip("/")) for file, name in places if file]
