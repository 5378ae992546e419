"""From a model file's contents to a model.

Kernels trust every size that they are given, and a file may have been edited. So each value's level and
channels follow from the operation that makes it, and every array must have the shape that they imply.
"""

import json
from collections.abc import Collection
from math import prod
from typing import Any, get_args

import numpy as np

from voxtool.core.errors import FileError
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_CHANNELS
from voxtool.core.results import StoredModel
from voxtool.networks.chain import INPUT, level_extents
from voxtool.networks.config import Config
from voxtool.networks.model import (
    FLOATS,
    FUNCTIONS,
    NORMALIZATIONS,
    ROW_FUNCTIONS,
    AcrossChannels,
    Concatenation,
    Convolution,
    Densifying,
    Elementwise,
    Model,
    Operation,
    Pooling,
    Selection,
    Value,
)
from voxtool.networks.toml import shown
from voxtool.ops.pool import Reduction

_ITEM_BYTES = FLOATS | {"int64": 8}
_MOST_AXES = 16
_MOST_DENSE_VALUES = 2**40
"""In one frame. No memory holds more, and sizes then stay far within 64 bits."""


def damaged(problem: str) -> FileError:
    """The error for contents that `save_model` cannot have written."""
    return FileError(f"{problem}.", "The model is damaged or was edited: save it again.")


def _unknown(what: str, name: Any) -> FileError:
    return FileError(f"This voxtool does not know the {what} {shown(name)}.", "Upgrade voxtool to read it.")


def require(holds: object, problem: str) -> None:
    """Raise `damaged` unless something holds."""
    if not holds:
        raise damaged(problem)


def lines(array: np.ndarray, name: str) -> list[str]:
    """A dataset that must hold text."""
    require(array.ndim == 1 and array.dtype.kind in "UT", f"The dataset {name} is not a list of texts")
    return array.tolist()


def whole_numbers(values: Any, low: int, high: int, name: str) -> Shape:
    """A list that must hold numbers from `low` to `high`."""
    fits = isinstance(values, list | tuple) and all(type(n) is int and low <= n <= high for n in values)
    require(fits, f"{name} must hold whole numbers from {low:,} to {high:,}")
    return tuple(values)


def decode(stored: StoredModel, config: Config, extents: Shape) -> Model:
    """The model on this batch size and grid. `config` is its network."""
    decoder, operations = _Decoder(stored, config, extents), []
    for number, line in enumerate(lines(stored.operations, "operations"), 1):
        try:
            operations.append(decoder.operation(line))
        except FileError as error:
            raise error.at(f"operation {number}") from None
    numbers = whole_numbers(stored.output_values, 0, len(operations), "output_values")
    return Model(decoder.values[0], extents, decoder.steps, operations, [decoder.values[n] for n in numbers])


class _Decoder:
    """Each method for a kind of operation takes its fields out of the current entry."""

    def __init__(self, stored: StoredModel, config: Config, extents: Shape) -> None:
        self._weights, self._frames, self._is_fixed = stored.weights, extents[0], config.shape is not None
        self.steps = config.chain.steps_for(len(extents) - 1)
        self._layers = {layer.name: layer.step for layer in config.chain.layers}
        self._grids = level_extents(self.steps, extents)
        require(stored.input_dtype in ("float32", "float64"), "input_dtype must be float32 or float64")
        shape = whole_numbers([stored.channels], 1, MAX_CHANNELS, "channels")
        self.values = [Value(0, stored.input_dtype, FLOATS[stored.input_dtype], 0, shape)]
        self._entry: dict[str, Any] = {}

    def operation(self, line: str) -> Operation:
        """The next operation."""
        try:
            self._entry = json.loads(line)
        except (ValueError, RecursionError):
            raise damaged("It is not JSON") from None
        require(isinstance(self._entry, dict), "It is not a JSON object")
        kinds: dict[str, Any] = {
            "convolution": self._convolution,
            "grouped_convolution": self._grouped_convolution,
            "pooling": self._pooling,
            "concatenation": self._concatenation,
            "dense": self._dense,
            "elementwise": self._elementwise,
            "across_channels": self._across_channels,
            "selection": self._selection,
        }
        operation = kinds[self._choice("kind", kinds)]()
        if self._entry:
            raise _unknown("field", next(iter(self._entry)))
        self.values.append(operation.result)
        return operation

    # Fields.

    def _take(self, key: str, kind: type) -> Any:
        require(type(field := self._entry.pop(key, None)) is kind, f"It has no valid {key}")
        return field

    def _choice(self, key: str, known: Collection[str]) -> Any:
        if (name := self._take(key, str)) not in known:
            raise _unknown(key, name)
        return name

    def _value(self, number: Any) -> Value:
        require(type(number) is int and 0 <= number < len(self.values), "It reads no earlier value")
        require(self.values[number].dtype in FLOATS, "It reads integers")
        return self.values[number]

    def _rows(self, number: Any) -> Value:
        """A value that has one vector for each voxel."""
        value = self._value(number)
        require(
            value.level is not None and len(value.shape) == 1, "It reads a value that is no matrix of rows"
        )
        return value

    def _array(self, name: Any, *shapes: Shape) -> np.ndarray:
        array = self._weights.get(name) if isinstance(name, str) else None
        if array is None:
            raise damaged(f"The file lacks its array {shown(name)}")
        require(array.dtype in (np.float16, np.float32, np.float64), f"{shown(name)} does not hold floats")
        require(array.shape in shapes, f"{shown(name)} has the shape {array.shape}, not {shapes[0]}")
        return array

    def _vector(self, key: str, channels: int) -> np.ndarray | None:
        return self._array(self._entry.pop(key), (channels,)) if key in self._entry else None

    def _step(self, key: str, source: Value | None = None) -> int:
        require((name := self._take(key, str)) in self._layers, f"The network has no layer {shown(name)}")
        step = self.steps[self._layers[name]]
        require(source is None or step.source == source.level, f"{step.place} starts from other voxels")
        return self._layers[name]

    def _result(
        self, level: int | None, channels: int | None, dtypes: Collection[str] = FLOATS, flat: bool = False
    ) -> Value:
        """The new value. It must have any given `channels`, and with `flat` only one axis."""
        most = _MOST_DENSE_VALUES if level is None else MAX_CHANNELS
        shape, dtype = whole_numbers(self._take("shape", list), 1, most, "shape"), self._take("dtype", str)
        fits = len(shape) <= _MOST_AXES and prod(shape) <= most and channels in (None, prod(shape))
        require(
            fits and (len(shape) == 1 or not flat), f"Its result cannot have the shape {shown(list(shape))}"
        )
        require(dtype in dtypes, f"Its result cannot have the dtype {shown(dtype)}")
        shape = (self._frames, *shape) if level is None else shape
        return Value(len(self.values), dtype, _ITEM_BYTES[dtype], level, shape)

    # Operations.

    def _grouped_convolution(self) -> Convolution:
        require("layer" in self._entry, "It has no valid layer")
        return self._convolution(*whole_numbers([self._take("groups", int)], 2, MAX_CHANNELS, "groups"))

    def _convolution(self, groups: int = 1) -> Convolution:
        source = self._rows(self._take("source", int))
        number = self._step("layer", source) if "layer" in self._entry else None
        step = None if number is None else self.steps[number]
        result = self._result(step.target if step else source.level, None, flat=True)
        require(
            source.channels % groups == result.channels % groups == 0, "Its groups do not divide its channels"
        )
        shape = step.geometry.volume if step else 1, source.channels // groups, result.channels
        weight, precision = self._array(self._take("weight", str), shape), self._take("precision", str)
        require(result.dtype == precision.replace("tf32", "float32"), "Its precision is not its result's")
        residual = self._rows(self._entry.pop("residual")) if "residual" in self._entry else None
        alike = residual and (residual.dtype, residual.level, residual.shape)
        require(
            alike in (None, (result.dtype, result.level, result.shape)), "Its residual is unlike its result"
        )
        shift, scale = (self._vector(key, result.channels) for key in ("shift", "scale"))
        relu = self._take("relu", bool)
        return Convolution(result, source, weight, precision, number, shift, scale, residual, relu)

    def _pooling(self) -> Pooling:
        source = self._rows(self._take("source", int))
        step, reduction = self._step("layer", source), self._choice("reduction", get_args(Reduction))
        result = self._result(self.steps[step].target, source.channels, [source.dtype], flat=True)
        return Pooling(result, source, step, reduction)

    def _concatenation(self) -> Concatenation:
        parts = tuple(map(self._rows, self._take("sources", list)))
        require(len({(each.dtype, each.level) for each in parts}) == 1, "Its sources are not alike")
        channels = sum(each.channels for each in parts)
        return Concatenation(self._result(parts[0].level, channels, [parts[0].dtype], flat=True), parts)

    def _dense(self) -> Densifying:
        source = self._rows(self._take("source", int))
        require(self._is_fixed, "It is dense, but the network has no fixed grid")
        grid = self._grids[source.level or 0]
        axes = whole_numbers(self._take("axes", list), 0, len(grid), "axes")
        require(
            sorted(axes) == list(range(len(grid) + 1)) and not axes[0], "Its axes are no order of a frame's"
        )
        return Densifying(self._result(None, prod(grid[1:]) * source.channels, [source.dtype]), source, axes)

    def _elementwise(self) -> Elementwise:
        function, given = self._choice("function", FUNCTIONS), self._take("operands", list)
        require(len(given) == FUNCTIONS[function], f"{function} takes {FUNCTIONS[function]} operands")
        values = [self._value(each) for each in given if not isinstance(each, str)]
        levels = {each.level for each in values} or {self._level()}
        require(len(levels) == 1, "Its operands lie on different voxels")
        result = self._result(levels.pop(), None)
        require(
            all(each.channels in (1, result.channels) for each in values), "An operand has other channels"
        )
        shapes = (result.channels,), (1,)
        operands = (self._array(n, *shapes) if isinstance(n, str) else self._value(n) for n in given)
        return Elementwise(result, function, tuple(operands))

    def _level(self) -> int:
        if self._entry.get("voxels") == INPUT:
            del self._entry["voxels"]
            return 0
        return self.steps[self._step("voxels")].target

    def _across_channels(self) -> AcrossChannels:
        source, function = self._rows(self._take("source", int)), self._choice("function", ROW_FUNCTIONS)
        channels = source.channels if function in NORMALIZATIONS else 1
        result = self._result(
            source.level, channels, ["int64"] if function in ("argmax", "class") else FLOATS
        )
        scale, shift = (self._vector(key, source.channels) for key in ("scale", "shift"))
        return AcrossChannels(result, source, function, self._take("epsilon", float), scale, shift)

    def _selection(self) -> Selection:
        source = self._rows(self._take("source", int))
        channels = whole_numbers(self._take("channels", list), 0, source.channels - 1, "channels")
        return Selection(self._result(source.level, len(channels), [source.dtype]), source, channels)
