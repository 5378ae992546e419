"""The file format: which fields of a result are datasets and which attributes, and under what names."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from math import prod
from typing import Any, TypeVar

import numpy as np

from voxtool.core import results
from voxtool.core.dtypes import is_bfloat16
from voxtool.core.errors import DataError
from voxtool.core.geometry import SWITCHES
from voxtool.core.limits import MAX_OFFSETS
from voxtool.core.results import Array, Cells, Result
from voxtool.core.version import __version__
from voxtool.inputs.formats.checksums import BLOCK_GROUP, OF_ATTRIBUTES, block_checksums, blocks_path
from voxtool.ops.rulebook import Network, Rulebook
from voxtool.ops.rulebook.layouts import layout_named
from voxtool.ops.rulebook.padded import PaddedNetwork, PaddedRulebook
from voxtool.store import frame_index, frame_lists
from voxtool.store.blocks import byte_blocks
from voxtool.store.datasets import NewDataset

FORMAT = "voxtool"
FORMAT_VERSION = 2
"""The newest. A result is written in the oldest version that can hold it."""
GENERATOR = f"voxtool {__version__}"
RESULT_TYPES: dict[str, type[Result]] = {
    result_type.kind: result_type
    for result_type in (
        Rulebook,
        results.Coalesced,
        results.Voxels,
        results.Nonzero,
        results.TriuIndices,
        results.Convolved,
        results.Pruned,
        results.Inferred,
        results.StoredModel,
        Network,
        PaddedRulebook,
        PaddedNetwork,
    )
}
GRID_ATTRIBUTES = ("shape", "spatial_shape", "batch_size")
"""They sit on coordinate datasets, so that each of those is a valid input by itself."""
CHECKSUM_ATTRIBUTES = ("checksums", OF_ATTRIBUTES)
FORMAT_ATTRIBUTES = (
    *("format", "format_version", "kind", "generator", "compression", "layers"),
    *CHECKSUM_ATTRIBUTES,
)
"""They describe the file, so they never come from or go to a result's `attrs`."""
SMALL = MAX_OFFSETS + 1
"""A dataset of at most so many values, such as any `counter`, is read whole even for one frame."""

_NOT_STORED_AS_SUCH = {
    *("attrs", "frame_values", "layers", "num_pairs", "out_shape", "outputs", "weights"),
    *GRID_ATTRIBUTES,
}
_Item = TypeVar("_Item")
_DERIVED = re.compile(rf"(layers/[^/]+/)?({frame_index.GROUP}|{BLOCK_GROUP})/")
_DATASET_NAMES = {"input_inverse": "inverse"}
_BY_OFFSET = ("rulebook", "pair", "pair_fwd", "pair_bwd")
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
    datasets, index = {}, frame_index.frame_starts(result)
    frames = vars(result)["batch_size"] if has_several_frames(result) else 1
    outputs = getattr(result, "outputs", None) or {}
    holders = {"": result} | {f"outputs/{_checked_name(name)}/": each for name, each in outputs.items()}
    for folder, holder in holders.items():
        for field_name, name in stored_fields(holder.kind)[0].items():
            if (value := getattr(holder, field_name)) is not None:
                array, attrs = storable(value)
                # A frame has a run of pairs for each kernel offset.
                runs = frames * len(vars(holder)["counter"]) if frames > 1 and name in _BY_OFFSET else frames
                attrs |= _grid(holder, name)
                datasets[folder + name] = NewDataset(array, role_of(name), attrs, runs)
    weights = {f"weights/{name}": array for name, array in getattr(result, "weights", {}).items()}
    for path, value in (dict(_frame_values(result)) | index | weights).items():
        array, attrs = storable(value)
        datasets[path] = NewDataset(array, path.partition("/")[0], attrs, frames)
    if has_several_frames(result):
        for path, dataset in list(datasets.items()):
            if prod(dataset.array.shape) > SMALL:
                blocks = block_checksums(byte_blocks(dataset.array))
                datasets[blocks_path(path)] = NewDataset(blocks, BLOCK_GROUP, {})
    layers = {}
    if isinstance(result, Network):
        groups = {id(layer): layer for layer in result.layers.values()}
        arranged = {key: arrange(layer) for key, layer in groups.items()}
        layers = {_checked_name(name): arranged[id(layer)] for name, layer in result.layers.items()}
    return NewGroup(result, datasets, layers)


def role_of(name: str) -> str:
    """The `NewDataset.role` of the dataset `name`."""
    return _ROLES.get(name, name)


def has_several_frames(result: Result) -> bool:
    """Whether a stored `result` may be read a frame at a time. Padded frames share their arrays."""
    return (getattr(result, "batch_size", None) or 1) > 1 and not hasattr(result, "input_count")


def _frame_values(result: Result) -> Iterator[tuple[str, Array]]:
    for name, value in (result.frame_values or {}).items():
        arrays = frame_lists.flattened(value) if isinstance(value, list) else {"frame_values": value}
        yield from ((f"{folder}/{_checked_name(name)}", array) for folder, array in arrays.items())


def of_values(by_path: Mapping[str, _Item]) -> dict[str, _Item]:
    """Without the datasets that only serve to find and to check a result's frames."""
    return {path: item for path, item in by_path.items() if not _DERIVED.match(path)}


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


def _version_of(result: Result) -> int:
    """Version 1 knows only whole kernels that find their own outputs, and submanifolds with a centre.

    Its readers would take any other rulebook for one of those, and serve it to the wrong layer.
    """
    if isinstance(result, Network):
        return max(map(_version_of, result.layers.values()), default=1)
    if not isinstance(result, Rulebook):
        return 1
    forward = replace(result.geometry, mode=result.attrs.get("inverse_of", result.mode))
    return 2 if forward.searched or forward.mode == "parent" else 1


def group_attributes(result: Result, compression: str, inherited: Mapping[str, Any]) -> dict[str, Any]:
    """Every attribute of a result's group but its checksums, in a fixed order."""
    given = {"source": "", "source_checksum": "", **inherited, **result.attrs}
    given.update((name, getattr(result, name)) for name in stored_fields(result.kind)[1])
    if isinstance(result, Rulebook):
        given.update((name, 1 if given[name] else None) for name in SWITCHES)
    attrs: dict[str, Any] = {
        "format": FORMAT,
        "format_version": _version_of(result),
        "kind": result.kind,
        "generator": GENERATOR,
        "compression": compression,
    }
    if isinstance(result, Network):
        attrs["layers"] = tuple(result.layers)
    if odd := [name for name in given if not isinstance(name, str)]:
        raise DataError(f"An attribute is named {odd[0]!r}.", "Give attributes names that are text.")
    names = sorted(given.keys() - FORMAT_ATTRIBUTES)
    return attrs | {name: given[name] for name in names if given[name] is not None}
