"""Writing down a model's layers as a network TOML."""

import os
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from voxtool.core.errors import DataError, FileError
from voxtool.core.geometry import DEFAULTS, PER_AXIS, Geometry, Shape
from voxtool.networks.chain import INPUT, inverse_name, is_layer_name
from voxtool.store.safe import check_target, replacing
from voxtool.torch.layer import KernelLayer, geometry_of
from voxtool.torch.watching import watched_by

_HEADER = """\
# Recorded from a spconv model

[grid]
shape = {shape}
# To start from points, add voxel_size and range (in x, y, z order) and axes.
"""


def record(
    model: Callable[[Any], Any],
    example: Any,
    path: str | os.PathLike[str] = "network.toml",
    *,
    force: bool = False,
) -> Path:
    """Run `model(example)`, and write its layers as the network file that `stats` and `network` read.

    A module runs in evaluation mode, and is left as it was. An existing file is replaced only with `force`.
    """
    recorder = Recorder(path, force, many_passes=False)

    def watcher(operation: Any, x: Any, run: Callable[[], Any]) -> Any:
        output = run()
        if isinstance(operation, KernelLayer):
            recorder.saw(operation, x, output)
        return output

    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    switches = [(each, "training") for each in modules if each.training]
    layers = (each for each in modules if isinstance(each, KernelLayer))
    switches += [(each, "record_voxel_count") for each in layers if each.record_voxel_count]
    try:
        for each, name in switches:
            setattr(each, name, False)
        with torch.no_grad(), watched_by(watcher):
            model(example)
    finally:
        for each, name in switches:
            setattr(each, name, True)
    recorder.write()
    return Path(path)


class _Level(NamedTuple):
    """A set of voxels. Tensors are copied, because a model may change its own in place."""

    name: str
    indices: Tensor
    shape: Shape


class _Layer(NamedTuple):
    source: _Level
    geometry: Geometry | None
    """None for an inverse."""
    target: _Level


class Recorder:
    """Watches one forward pass. Among `many_passes`, the first ends when its first layer runs again."""

    def __init__(self, path: str | os.PathLike[str], force: bool, many_passes: bool = True) -> None:
        self._path, self._force, self._many_passes = path, force, many_passes
        self._check_path()
        self._first: Any = None
        self._finished = False
        self._levels: list[_Level] = []
        self._current: _Level | None = None
        self._layers: dict[str, _Layer] = {}
        self._names_by_key: dict[Any, str] = {}
        self._names_by_book: Any = WeakIdKeyDictionary()
        """Two branches may use one key."""
        self._levels_by_indices: Any = WeakIdKeyDictionary()
        """Two levels may have equal voxels in the example, and not in other frames."""
        self._entries: list[dict[str, Any]] = []

    def _check_path(self) -> None:
        if check_target(self._path) and not self._force:
            raise FileError(f"{os.fspath(self._path)} exists.", "Choose another name, or pass force=True.")

    def saw(self, layer: Any, before: Any, after: Any) -> None:
        """Note that a layer, spconv's or ours, has turned one sparse tensor into another."""
        self._finished |= self._many_passes and layer is self._first
        # A 1x1 convolution is a plain matrix product, with no rulebook.
        if not self._finished and not getattr(layer, "conv1x1", False):
            self._add(layer, before, after)

    def _add(self, module: Any, before: Any, after: Any) -> None:
        if self._first is None:
            self._first, self._current = module, self._new_level(INPUT, before)
        if getattr(module, "inverse", False):
            partner = self._partner_of(module, before)
            source = self._level_of(module, before, [self._layers[partner].target])
            name, entry = self._inverse(partner, source)
        else:
            likely = [self._levels_by_indices.get(before.indices), self._current, *reversed(self._levels)]
            source = self._levels_by_indices[before.indices] = self._level_of(module, before, likely)
            name, entry = self._forward(module, source, after)
        if source is not self._current:
            entry["from"] = source.name
        # Pooling multiplies nothing.
        entry["channels"] = [int(getattr(module, f"{side}_channels", 0)) for side in ("in", "out")]
        self._current = self._levels_by_indices[after.indices] = self._layers[name].target
        last = self._entries[-1] if self._entries else {}
        repeated = last.get("name") == name and entry.get("mode") == "submanifold" and "from" not in entry
        if repeated and entry["channels"] == last["channels"][1:] * 2:
            last["repeats"] = last.get("repeats", 1) + 1
        else:
            self._entries.append(entry)

    def _new_level(self, name: str, tensor: Any) -> _Level:
        self._levels.append(_Level(name, tensor.indices.clone(), tuple(tensor.spatial_shape)))
        return self._levels[-1]

    def _partner_of(self, module: Any, tensor: Any) -> str:
        """The name of the layer that an inverse layer undoes."""
        key = module.indice_key
        if name := self._names_by_book.get(tensor.indice_dict[key], self._names_by_key.get(key)):
            return name
        raise DataError(
            f"{type(module).__name__} (indice_key {key!r}) undoes a layer that ran before the recording.",
            "Record both layers.",
        )

    def _level_of(self, module: Any, tensor: Any, levels: list[Any]) -> _Level:
        """The first of `levels` that has the tensor's voxels."""
        for level in filter(None, levels):
            if level.shape == tuple(tensor.spatial_shape) and torch.equal(level.indices, tensor.indices):
                return level
        raise DataError(
            f"The voxels entering {type(module).__name__} (indice_key {module.indice_key!r}) are neither the "
            "model's input nor an earlier layer's output, so a network TOML cannot describe them.",
            "Record only the part of the model before it changes the voxels itself.",
        )

    def _forward(self, module: Any, source: _Level, after: Any) -> tuple[str, dict[str, Any]]:
        geometry = geometry_of(module)
        if min(geometry.output_padding) < 0:
            raise DataError(
                f"spconv crops the output of a dilated transposed layer (indice_key {module.indice_key!r}), "
                "which a network TOML cannot describe.",
                "Run this model without record.",
            )
        name = self._name_for(module.indice_key, source, geometry)
        if book := after.find_indice_pair(module.indice_key):
            self._names_by_book[book] = self._names_by_key[module.indice_key] = name
        if name not in self._layers:
            self._layers[name] = _Layer(source, geometry, self._target(name, source, geometry, after))
        entry: dict[str, Any] = {"name": name, "mode": geometry.mode}
        for key in PER_AXIS:
            values = getattr(geometry, key)
            if set(values) != {DEFAULTS.get(key)} and not (module.subm and key == "padding"):
                entry[key] = values[0] if len(set(values)) == 1 else list(values)
        return name, entry

    def _target(self, name: str, source: _Level, geometry: Geometry, after: Any) -> _Level:
        if geometry.mode == "submanifold":
            return source
        twins = (old for old in self._layers.values() if old.source is source and old.geometry == geometry)
        return next((old.target for old in twins), None) or self._new_level(name, after)

    def _name_for(self, key: Any, source: _Level, geometry: Geometry) -> str:
        """The layer's indice_key, numbered if another rulebook has taken it or if there is none."""
        stem = "" if key is None else str(key)
        usable = is_layer_name(f"{stem}_000") and is_layer_name(stem) and not stem.endswith(inverse_name(""))
        for number in count(1):
            name = f"layer{number}" if not usable else stem if number == 1 else f"{stem}_{number}"
            old = self._layers.get(name)
            if old is None or (old.source is source and old.geometry == geometry):
                break
        return name

    def _inverse(self, forward: str, source: _Level) -> tuple[str, dict[str, Any]]:
        name = inverse_name(forward)
        self._layers[name] = _Layer(source, None, self._layers[forward].source)
        return name, {"inverse_of": forward}

    def write(self) -> None:
        """Write what was seen."""
        if not self._entries:
            raise DataError(
                "No spconv layer ran, so there is nothing to record.", "Run a model that has sparse layers."
            )
        layers = (f"\n[[layers]]\n{tomli_w.dumps(entry)}" for entry in self._entries)
        with replacing(self._path) as out:
            self._check_path()
            out.write("".join([_HEADER.format(shape=list(self._levels[0].shape)), *layers]).encode())
