"""What a result file holds, without reading its large arrays."""

import os
from dataclasses import dataclass
from math import isfinite
from typing import Any

import h5py

from voxtool.core.limits import MAX_OFFSETS
from voxtool.inputs.address import Address
from voxtool.inputs.formats.checksums import check_attributes, read_checksums
from voxtool.inputs.formats.hdf5 import read_attribute, read_dataset
from voxtool.ops.rulebook import Network, Rulebook
from voxtool.store.compression import FILTER_IDS
from voxtool.store.schema import CHECKSUM_ATTRIBUTES
from voxtool.store.stored import (
    find_results,
    layer_groups,
    member,
    open_group,
    read_attributes,
    result_type,
)


@dataclass(frozen=True)
class DatasetSummary:
    """One dataset of a result."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    stored_bytes: int
    compression: str
    attrs: dict[str, Any]


@dataclass(frozen=True)
class ResultSummary:
    """One result. `dataclasses.asdict` of it is ready for JSON."""

    path: str
    kind: str
    attrs: dict[str, Any]
    datasets: list[DatasetSummary]
    layers: "dict[str, ResultSummary]"
    num_pairs: int | None
    counts: dict[str, int]
    """A padded result's `input_count`, and a rulebook's `output_count` too."""


def summarize(address: "str | os.PathLike[str] | Address") -> list[ResultSummary]:
    """Every result at or below `address`: none for an HDF5 file that voxtool has not written to."""
    with open_group(Address.parse(address)) as node:
        return [_result(group) for group in find_results(node)]


def _result(group: h5py.Group) -> ResultSummary:
    kind = result_type(group)
    found = read_attributes(group).items()
    attrs = {name: _json_ready(value) for name, value in found if name not in CHECKSUM_ATTRIBUTES}
    datasets = [_dataset(group, name) for name in read_checksums(group) if not name.startswith("layers/")]
    layers = layer_groups(group) if issubclass(kind, Network) else {}
    pairs = None
    if issubclass(kind, Rulebook) and (counter := member(group, "counter")).size <= MAX_OFFSETS:
        pairs = int(read_dataset(counter).sum(dtype="i8")) if counter.dtype.kind == "i" else None
    scalars = (
        each.name
        for each in datasets
        if each.name.endswith("put_count") and each.shape == () and each.dtype == "int32"
    )
    counts = {name: int(read_dataset(member(group, name))) for name in scalars}
    inner = {name: _result(layer) for name, layer in layers.items()}
    check_attributes(group)
    return ResultSummary(group.name, kind.kind, attrs, datasets, inner, pairs, counts)


def _dataset(group: h5py.Group, name: str) -> DatasetSummary:
    dataset = member(group, name)
    plist = dataset.id.get_create_plist()
    filters = {plist.get_filter(index)[0] for index in range(plist.get_nfilters())}
    compression = next((name for name, code in FILTER_IDS.items() if code in filters), "none")
    dtype = str(read_attribute(dataset, "dtype") or dataset.dtype.name)
    attrs = {key: _json_ready(value) for key, value in read_attributes(dataset).items()}
    return DatasetSummary(name, dataset.shape, dtype, dataset.id.get_storage_size(), compression, attrs)


def _json_ready(value: Any) -> Any:
    """A user may have added attributes of any type."""
    if isinstance(value, tuple | list):
        return [_json_ready(item) for item in value]
    if isinstance(value, float):
        return value if isfinite(value) else str(value)
    return value if isinstance(value, str | int | None) else str(value)
