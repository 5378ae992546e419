"""Format version 1: which fields of a result are datasets and which attributes, and under what names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

import numpy as np

from voxtool.core import results
from voxtool.core.dtypes import is_bfloat16
from voxtool.core.errors import DataError
from voxtool.core.results import Array, Cells, Result
from voxtool.core.version import __version__
from voxtool.ops.rulebook import Network, Rulebook
from voxtool.ops.rulebook.layouts import layout_named
from voxtool.ops.rulebook.padded import PaddedNetwork, PaddedRulebook
from voxtool.store.datasets import NewDataset
from voxtool.store.frame_index import frame_starts

FORMAT = "voxtool"
FORMAT_VERSION = 1
RESULT_TYPES: dict[str, type[Result]] = {
    result_type.kind: result_type
    for result_type in (
        Rulebook,
        results.Coalesced,
        results.Voxels,
        results.Nonzero,
        results.TriuIndices,
        results.Convolved,
        Network,
        PaddedRulebook,
        PaddedNetwork,
    )
}
GRID_ATTRIBUTES = ("shape", "spatial_shape", "batch_size")
"""They sit on coordinate datasets, so that each of those is a valid input by itself."""
FORMAT_ATTRIBUTES = ("format", "format_version", "kind", "generator", "compression", "checksums", "layers")
"""They describe the file, so they never come from or go to a result's `attrs`."""

_NOT_STORED_AS_SUCH = {"attrs", "frame_values", "layers", "num_pairs", "out_shape", *GRID_ATTRIBUTES}
_DATASET_NAMES = {"input_inverse": "inverse"}
_ROLES = {"out_indices": "coords", "pair_num": "counter", "pair_bwd": "pair_fwd"}
"""Names under which the same array may appear again."""


@dataclass(frozen=True, eq=False)
class NewGroup:
    """A result, sorted into what the file will hold."""

    result: Result
    datasets: Mapping[str, NewDataset]
    layers: Mapping[str, "NewGroup"]

    def all_datasets(self) -> Iterator[NewDataset]:
        """Its own datasets, then its layers'."""
        yield from self.datasets.values()
        for layer in self.layers.values():
            yield from layer.all_datasets()


@cache
def stored_fields(kind: str) -> tuple[dict[str, str], tuple[str, ...]]:
    """The array fields, each with its dataset's name, and the fields that are attributes of the group."""
    arrays, attributes = {}, []
    for item in fields(RESULT_TYPES[kind]):
        if item.type in (Array, Array | None):
            arrays[item.name] = _DATASET_NAMES.get(item.name, item.name)
        elif item.name not in _NOT_STORED_AS_SUCH:
            attributes.append(item.name)
    return arrays, tuple(attributes)


def arrange(result: Result) -> NewGroup:
    """The datasets and layers that store `result`."""
    if RESULT_TYPES.get(getattr(result, "kind", "")) is None or not isinstance(result, Result):
        raise DataError(
            f"A {type(result).__name__} is not a result.", "Save what a voxtool function returned."
        )
    if isinstance(result, PaddedNetwork):
        result.check()
    datasets, index = {}, frame_starts(result)
    frames = vars(result)["batch_size"] if index else 1
    for field_name, name in stored_fields(result.kind)[0].items():
        if (value := getattr(result, field_name)) is not None:
            array, attrs = storable(value)
            datasets[name] = NewDataset(array, _ROLES.get(name, name), attrs | _grid(result, name), frames)
    values = {
        f"frame_values/{_checked_name(name)}": each for name, each in (result.frame_values or {}).items()
    }
    for path, value in (values | index).items():
        array, attrs = storable(value)
        datasets[path] = NewDataset(array, path.partition("/")[0], attrs, frames)
    layers = {}
    if isinstance(result, Network):
        groups = {id(layer): layer for layer in result.layers.values()}
        arranged = {key: arrange(layer) for key, layer in groups.items()}
        layers = {_checked_name(name): arranged[id(layer)] for name, layer in result.layers.items()}
    return NewGroup(result, datasets, layers)


def storable(array: Array) -> tuple[Array, dict[str, Any]]:
    """`array` in a type that HDF5 has, and the attributes that tell how to get it back."""
    if not isinstance(getattr(array, "dtype", None), np.dtype):
        raise DataError(f"A {type(array).__name__} cannot be stored.", "Use a NumPy or CuPy array.")
    kind = array.dtype.kind
    if kind in "biufcS":
        return array, {}
    if kind in "UT":
        return np.strings.encode(array, "utf-8"), {"dtype": "str"}
    if is_bfloat16(array.dtype):
        return array.view(np.uint16), {"dtype": "bfloat16"}
    raise DataError(f"Values of type {array.dtype} cannot be stored.", "Convert them to numbers or text.")


def _grid(result: Result, name: str) -> dict[str, Any]:
    if name == "coords" and isinstance(result, Rulebook | Cells):
        grid = ((key, getattr(result, key, None)) for key in GRID_ATTRIBUTES)
        return {
            key: tuple(value) if key != "batch_size" else value for key, value in grid if value is not None
        }
    if name == "out_indices" and isinstance(result, Rulebook):
        by_column = {"layout": result.layout} if layout_named(result.layout).by_column else {}
        return {"spatial_shape": tuple(result.out_shape), "batch_size": result.batch_size, **by_column}
    return {}


def _checked_name(name: str) -> str:
    if name in ("", ".") or "/" in name:
        raise DataError(f"Nothing can be stored under the name {name!r}.", "Use a name without slashes.")
    return name


def group_attributes(result: Result, compression: str, inherited: Mapping[str, Any]) -> dict[str, Any]:
    """Every attribute of a result's group but `checksums`, in a fixed order."""
    given = {"source": "", "source_checksum": "", **inherited, **result.attrs}
    given.update((name, getattr(result, name)) for name in stored_fields(result.kind)[1])
    attrs: dict[str, Any] = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "kind": result.kind,
        "generator": f"voxtool {__version__}",
        "compression": compression,
    }
    if isinstance(result, Network):
        attrs["layers"] = tuple(result.layers)
    if odd := [name for name in given if not isinstance(name, str)]:
        raise DataError(f"An attribute is named {odd[0]!r}.", "Give attributes names that are text.")
    names = sorted(given.keys() - FORMAT_ATTRIBUTES)
    return attrs | {name: given[name] for name in names if given[name] is not None}
