"""Comparing stored datasets with their checksums, in bounded memory."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

import h5py
import numpy as np

from voxtool.core.errors import FileError
from voxtool.core.progress import report
from voxtool.core.results import Result
from voxtool.inputs.address import Address
from voxtool.inputs.formats.checksums import check_attributes, read_checksums
from voxtool.inputs.formats.hdf5 import check_dataset
from voxtool.store.blocks import LazyArray, Slices
from voxtool.store.checksums import checksum
from voxtool.store.schema import arrange, of_values
from voxtool.store.stored import layer_groups, open_result, read_attributes


def damaged_datasets(address: "str | os.PathLike[str] | Address") -> list[str]:
    """The datasets of the result at `address` that have changed. A changed attribute raises."""
    with open_result(Address.parse(address)) as group:
        if not (damage := find_damage(group)):
            for each in {group, *(layer_groups(group).values() if "layers" in group.attrs else ())}:
                check_attributes(each)
        return list(damage)


def holds(address: Address, result: Result) -> bool:
    """Whether the result at `address` was written with the arrays and the grids of `result`."""
    arranged = arrange(result)
    datasets = dict(arranged.datasets)
    for name, layer in arranged.layers.items():
        datasets |= {f"layers/{name}/{path}": dataset for path, dataset in layer.datasets.items()}
    checksums = {path: dataset.checksum for path, dataset in of_values(datasets).items()}
    with open_result(address) as group:
        is_same = checksums == of_values(read_checksums(group))
        return is_same and all(read_attributes(group[path]) == datasets[path].attrs for path in checksums)


def find_damage(group: h5py.Group) -> dict[str, str]:
    """What is wrong with each dataset of a result that is missing, unreadable or changed."""
    listed = read_checksums(group)
    datasets = {name: group.get(name) for name in listed}
    distinct = {item.id: item for item in datasets.values() if isinstance(item, h5py.Dataset)}
    done, total = 0, sum(dataset.nbytes for dataset in distinct.values() if dataset.shape)

    def read(dataset: h5py.Dataset, index: Slices) -> np.ndarray[Any, Any]:
        nonlocal done
        part = np.asarray(dataset[index])
        report("Checking", done := done + part.nbytes, total)
        return part

    found = dict.fromkeys(distinct, "")
    for key, dataset in distinct.items():
        if dataset.shape is not None and not dataset.dtype.hasobject:
            with suppress(OSError, FileError):
                check_dataset(dataset)
                found[key] = checksum(LazyArray(dataset.shape, dataset.dtype, partial(read, dataset)))
    damage = {}
    for name, dataset in datasets.items():
        if not isinstance(dataset, h5py.Dataset):
            damage[name] = "is missing"
        elif found[dataset.id] != listed[name]:
            damage[name] = "does not match its checksum" if found[dataset.id] else "cannot be read"
    return damage or _disagreeing_layers(group, listed)


def _disagreeing_layers(group: h5py.Group, listed: dict[str, str]) -> dict[str, str]:
    """A network's layer is loaded by a list of its own, which repeats a part of the network's."""
    expected: dict[str, dict[str, str]] = defaultdict(dict)
    for path, value in listed.items():
        if match := re.fullmatch("(layers/[^/]+)/(.+)", path, re.DOTALL):
            expected[match[1]][match[2]] = value
    wrong = (layer for layer, own in expected.items() if read_checksums(group[layer]) != own)
    return dict.fromkeys(wrong, "has other checksums than its network")
