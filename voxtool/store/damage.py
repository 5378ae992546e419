"""Comparing stored datasets with their checksums, in bounded memory."""

import os
from typing import Any

import h5py
import numpy as np

from voxtool.core.errors import FileError
from voxtool.core.progress import report
from voxtool.inputs.address import Address
from voxtool.inputs.formats.hdf5 import check_dataset
from voxtool.store.blocks import Index, LazyArray
from voxtool.store.checksums import checksum
from voxtool.store.stored import open_result, read_checksums


def damaged_datasets(address: "str | os.PathLike[str] | Address") -> list[str]:
    """The datasets of the result at `address` that are not as they were written."""
    with open_result(Address.parse(address)) as group:
        return list(find_damage(group))


def find_damage(group: h5py.Group) -> dict[str, str]:
    """What is wrong with each dataset of a result that is missing, unreadable or changed."""
    listed = read_checksums(group)
    datasets = {name: group.get(name) for name in listed}
    distinct = {item.id: item for item in datasets.values() if isinstance(item, h5py.Dataset)}
    progress = _Progress(sum(dataset.nbytes for dataset in distinct.values() if dataset.shape))
    found = {key: _stored_checksum(dataset, progress) for key, dataset in distinct.items()}
    damage = {}
    for name, dataset in datasets.items():
        if not isinstance(dataset, h5py.Dataset):
            damage[name] = "is missing"
        elif found[dataset.id] != listed[name]:
            damage[name] = "does not match its checksum" if found[dataset.id] else "cannot be read"
    return damage


class _Progress:
    def __init__(self, total: int) -> None:
        self._done, self._total = 0, total

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        report("Checking", self._done, self._total)


def _stored_checksum(dataset: h5py.Dataset, progress: _Progress) -> str | None:
    def read(index: Index) -> np.ndarray[Any, Any]:
        part = np.asarray(dataset[index])
        progress.advance(part.nbytes)
        return part

    if dataset.shape is None or dataset.dtype.hasobject:
        return None
    try:
        check_dataset(dataset)
        return checksum(LazyArray(dataset.shape, dataset.dtype, read))
    except (OSError, FileError):
        return None
