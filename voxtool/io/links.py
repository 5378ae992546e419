"""Where an HDF5 input's values really lie: links and virtual datasets lead to other places and files."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import h5py

from voxtool.io.address import Address
from voxtool.io.readers.hdf5 import source_file


def with_sources(inputs: Iterable[Address]) -> list[Address]:
    """Datasets that were read, followed by the datasets behind them."""
    found = list(dict.fromkeys(inputs))
    known = {(address.file.resolve(), address.path) for address in found}
    for address in found:  # It grows as we go.
        for source in _behind(address):
            if (key := (source.file.resolve(), source.path)) not in known:
                known.add(key)
                found.append(source)
    return found


def _behind(address: Address) -> list[Address]:
    if address.path == "/":
        return []
    with suppress(OSError, KeyError, ValueError), h5py.File(address.file, "r") as file:
        if isinstance(dataset := file.get(address.path), h5py.Dataset):
            places = [(Path(dataset.file.filename), dataset.name)]
            if dataset.id.get_offset() is None and dataset.is_virtual:
                sources = dataset.virtual_sources()
                places += [(source_file(dataset, item.file_name), item.dset_name) for item in sources]
            return [Address(path, "/" + os.fsdecode(name).lstrip("/")) for path, name in places if path]
    return []
