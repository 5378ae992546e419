"""Finding and reading the results in an open HDF5 file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import MISSING, fields
from typing import Any, TypeVar

import h5py
import numpy as np

from voxtool.core.dtypes import bfloat16
from voxtool.core.errors import FileError
from voxtool.core.geometry import LAYOUTS, SWITCHES
from voxtool.core.results import Inferred, Nonzero, Result, StoredModel, TriuIndices
from voxtool.inputs.address import Address
from voxtool.inputs.formats.checksums import broken, check_attributes, mismatch, read_checksums
from voxtool.inputs.formats.hdf5 import check_dataset, open_hdf5, read_attribute, read_dataset
from voxtool.inputs.formats.heap import check_heap
from voxtool.ops.rulebook import Network, Rulebook
from voxtool.ops.rulebook.layouts import Sizes, layout_named
from voxtool.ops.rulebook.padded import PaddedNetwork, PaddedRulebook
from voxtool.remote.catalog import remembering
from voxtool.store import decoder, frame_lists, schema
from voxtool.store.blocks import LazyArray
from voxtool.store.checksums import checksum

_Value = TypeVar("_Value")
_DATASET = h5py.Dataset, decoder.Dataset


def is_result(node: h5py.HLObject | None) -> bool:
    """Whether `node` claims to be a result, of any format version."""
    if isinstance(node, h5py.Group):
        check_heap(node)
    return isinstance(node, h5py.Group | decoder.Group) and bool(
        read_attribute(node, "format") == schema.FORMAT
    )


@contextmanager
def open_group(address: Address) -> Iterator[h5py.HLObject]:
    """The object at `address`. Errors inside the block name the file."""
    with open_hdf5(address.file) as file:
        if (node := file.get(address.path)) is None:
            raise FileError(f"There is no {address.path} in it.", "List its contents with `voxtool info`.")
        yield node


@contextmanager
def open_result(address: Address) -> Iterator[h5py.Group]:
    """The result at `address` or, where that is a plain group, the only result below it."""
    with open_group(address) as node:
        found = [node] if is_result(node) else find_results(node)
        if not found:
            raise no_result(address)
        if len(found) > 1:
            names = ", ".join(group.name for group in found)
            raise FileError(f"It holds {len(found)} results: {names}.", "Name one, as FILE::/path.")
        yield found[0]


@remembering()
def read_result(address: Address, read: Callable[[Any], _Value]) -> _Value:
    """What `read` makes of the group that `open_result` gives, or of the decoder's quicker likeness of it."""
    # What the decoder cannot read, for any reason, libhdf5 either reads or explains.
    with suppress(Exception), decoder.opened(address.file) as file:
        if is_result(group := file.root.get(address.path)):
            return read(group)
    with open_result(address) as group:
        return read(group)


def no_result(address: Address) -> FileError:
    """The error for an address with no result at or below it."""
    subject = "It" if address.path == "/" else address.path
    return FileError(f"{subject} holds no voxtool result.", "Name a file or group that voxtool wrote.")


def find_results(start: h5py.HLObject) -> list[h5py.Group]:
    """`start`, if it is a result, and every result below it but networks' layers."""
    if not isinstance(start, h5py.Group):
        return []
    found, layers = [], set()

    def visit(name: bytes, info: Any = None) -> None:
        if (info is None or info.type == h5py.h5o.TYPE_GROUP) and is_result(group := start[name]):
            if group.parent.name not in layers:
                found.append(group)
            if read_attribute(group, "kind") in (Network.kind, PaddedNetwork.kind):
                layers.add(f"{group.name.rstrip('/')}/layers")

    visit(b".")
    h5py.h5o.visit(start.id, visit, info=True)
    return found


def result_type(group: h5py.Group) -> type[Result]:
    """What a result group loads as. Refuses what only a newer voxtool understands."""
    version, kind = read_attribute(group, "format_version"), read_attribute(group, "kind")
    if type(version) is not int or version < 1 or not isinstance(kind, str):
        raise broken(group, "has no valid format_version and kind")
    if version > schema.FORMAT_VERSION:
        problem = f"has format version {version}, and this voxtool reads up to {schema.FORMAT_VERSION}"
    elif kind not in schema.RESULT_TYPES:
        problem = f"is of the kind {kind!r}, which this voxtool does not know"
    else:
        return schema.RESULT_TYPES[kind]
    raise FileError(f"The result {problem}.", "Upgrade voxtool to read it.")


def read_attributes(holder: h5py.HLObject) -> dict[str, Any]:
    """Every attribute whose name is text, with sequences as tuples."""
    values = ((name, read_attribute(holder, name)) for name in holder.attrs if isinstance(name, str))
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values}


def member(group: h5py.Group, name: str) -> h5py.Dataset:
    """A dataset that must be there."""
    if not isinstance(dataset := group.get(name), _DATASET) or dataset.shape is None:
        raise broken(group, f"lacks the dataset {name}")
    return dataset


def layer_groups(group: h5py.Group) -> dict[str, h5py.Group]:
    """A network's layers, in order."""
    names = read_attribute(group, "layers")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise broken(group, "has no valid layers attribute")
    layers = {name: group.get(f"layers/{name}") for name in names}
    kind = PaddedRulebook if result_type(group) is PaddedNetwork else Rulebook
    for name, layer in layers.items():
        if not is_result(layer) or result_type(layer) is not kind:
            raise broken(group, f"lacks the layer {name}")
    return layers


class ResultReader:
    """Reads results from one file. What is stored once is read once, and shared.

    `raw` is for `verify`: checksums are not compared, values keep their stored types, and the kinds that
    may exceed memory get `LazyArray`s.
    """

    def __init__(self, raw: bool = False) -> None:
        self._raw = raw
        self._read: dict[Any, Any] = {}

    def read(self, group: h5py.Group) -> Result:
        """The result in `group`, in host memory."""
        if group.id not in self._read:
            self._read[group.id] = self._result(group)
        return self._read[group.id]

    def _result(self, group: h5py.Group) -> Result:
        kind = result_type(group)
        arrays, attributes = schema.stored_fields(kind.kind)
        attrs, listed = read_attributes(group), read_checksums(group)
        values = {name: attrs.pop(name) for name in attributes if name in attrs}
        for field_name, name in arrays.items():
            if name in listed or isinstance(group.get(name), _DATASET):
                lazy = self._raw and kind in (Nonzero, TriuIndices)
                values[field_name] = (
                    _lazy(member(group, name)) if lazy else self._array(group, name, listed.get(name))
                )
        values["frame_values"] = self._frame_values(group, listed) or None
        needed = [item.name for item in fields(kind) if item.default is item.default_factory is MISSING]
        if "coords" in values:
            grid = read_attributes(member(group, "coords"))
            known = {item.name for item in fields(kind)}.intersection(schema.GRID_ATTRIBUTES)
            values.update((name, grid[name]) for name in known if name in grid)
        if issubclass(kind, Rulebook):
            if (out_shape := read_attributes(member(group, "out_indices")).get("spatial_shape")) is not None:
                values["out_shape"] = out_shape
            if "counter" in values and values["counter"].dtype.kind == "i":
                values["num_pairs"] = int(values["counter"].sum(dtype=np.int64))
            values.update((name, values[name] == 1) for name in SWITCHES if name in values)
            known_layout = values.get("layout") in LAYOUTS
            needed += (
                layout_named(values["layout"]).own_arrays(Sizes()) if known_layout else ["a known layout"]
            )
        elif issubclass(kind, Network):
            values["layers"] = {name: self.read(layer) for name, layer in layer_groups(group).items()}
        elif kind is StoredModel:
            values["weights"] = self._folder(group, "weights/", listed)
        elif kind is Inferred:
            values["outputs"] = self._outputs(group, listed) or None
        if missing := [name for name in needed if name not in values]:
            raise broken(group, f"lacks {', '.join(missing)}")
        check_attributes(group)
        rest = {name: value for name, value in attrs.items() if name not in schema.FORMAT_ATTRIBUTES}
        return kind(**values, attrs=rest)

    def _folder(self, group: h5py.Group, prefix: str, listed: dict[str, str]) -> dict[str, Any]:
        paths = (path for path in listed if path.startswith(prefix))
        return {path.removeprefix(prefix): self._array(group, path, listed[path]) for path in paths}

    def _outputs(self, group: h5py.Group, listed: dict[str, str]) -> dict[str, Inferred]:
        found = {}
        for name in dict.fromkeys(path.split("/")[1] for path in listed if path.startswith("outputs/")):
            values = self._folder(group, f"outputs/{name}/", listed)
            values = {key: values[key] for key in schema.stored_fields(Inferred.kind)[0] if key in values}
            grid = read_attributes(group[f"outputs/{name}/coords"]) if "coords" in values else {}
            values.update((key, grid.get(key)) for key in schema.GRID_ATTRIBUTES)
            found[name] = Inferred(**values)
        return found

    def _frame_values(self, group: h5py.Group, listed: dict[str, str]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for path, expected in listed.items():
            folder, _, name = path.partition("/")
            if folder in ("frame_values", frame_lists.VALUES):
                found[name] = self._array(group, path, expected)
            if folder == frame_lists.VALUES:
                shapes = f"{frame_lists.SHAPES}/{name}"
                found[name] = self._list(found[name], self._array(group, shapes, listed.get(shapes)))
        return found

    def _list(self, values: Any, shapes: Any) -> Any:
        return [frame_lists.item(values, row) for row in shapes]

    def _array(self, group: h5py.Group, path: str, expected: str | None) -> np.ndarray[Any, Any]:
        if (dataset := member(group, path)).id not in self._read:
            array = dataset.read() if isinstance(dataset, decoder.Dataset) else read_dataset(dataset)
            if not self._raw and expected is not None and checksum(array) != expected:
                raise mismatch(dataset)
            self._read[dataset.id] = array if self._raw else restored(array, read_attribute(dataset, "dtype"))
        return self._read[dataset.id]


def _lazy(dataset: h5py.Dataset) -> LazyArray:
    check_dataset(dataset)
    return LazyArray(dataset.shape, dataset.dtype, dataset.__getitem__)


def restored(array: np.ndarray[Any, Any], dtype: object) -> np.ndarray[Any, Any]:
    """Undo `schema.storable`."""
    if dtype == "bfloat16" and array.dtype == np.uint16:
        return array.view(bfloat16())
    if dtype == "str" and array.dtype.kind == "S":
        return np.strings.decode(array, "utf-8", "replace")
    return array
