"""From a model to a model file's contents. docs/format.md describes them, and `decoding` reads them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tomli_w

from voxtool.core.geometry import Geometry
from voxtool.core.results import StoredModel
from voxtool.networks.chain import INPUT
from voxtool.networks.model import (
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
    reads,
    writes,
)
from voxtool.networks.recording import Recording

_KINDS = {
    Convolution: "convolution",
    Pooling: "pooling",
    Concatenation: "concatenation",
    Densifying: "dense",
    Elementwise: "elementwise",
    AcrossChannels: "across_channels",
    Selection: "selection",
}


def encode(
    model: Model, grid: Mapping[str, Any], output_names: Sequence[str], usual_rows: Mapping[int, int]
) -> StoredModel:
    """A model with no `Call`, and a network file's `[grid]` table. `usual_rows` are those of one frame."""
    encoder = _Encoder(model)
    operations = [json.dumps(encoder.entry(operation)) for operation in model.operations]
    if not encoder.recording.steps:  # A network has at least one layer.
        encoder.recording.forward(None, 0, Geometry.create(len(model.extents) - 1, 1, subm=True), [0, 0])
    network = f"# A saved model's network\n\n[grid]\n{tomli_w.dumps(grid)}{encoder.recording.layers_text()}"
    return StoredModel(
        network=np.array(network.splitlines()),
        operations=np.array(operations, str),
        weights=encoder.weights,
        channels=model.features.channels,
        input_dtype=model.features.dtype,
        usual_rows=tuple(usual_rows[level] for level in encoder.levels),
        output_names=tuple(output_names),
        output_values=tuple(encoder.numbers[each] for each in model.outputs),
    )


class _Encoder:
    """Numbers values, and names layers and weights, as operations bring them up."""

    def __init__(self, model: Model) -> None:
        self._steps, self.recording = model.steps, Recording()
        self.numbers, self.weights = {model.features: 0}, dict[str, np.ndarray]()
        self.levels = {0: 0}
        """The recording's number for each of the model's levels, in the recording's order."""
        self._names: dict[int, str] = {}

    def entry(self, operation: Operation) -> dict[str, Any]:
        """An operation's fields, with numbers for its values and names for its arrays and its layer."""
        (result,), number = writes(operation), len(self.numbers)
        entry: dict[str, Any] = {
            "kind": _KINDS[type(operation)],
            "dtype": result.dtype,
            "shape": result.shape[result.level is None :],
        }
        for key, field in operation._asdict().items():
            if key == "step" and field is not None:
                channels = operation.weight.shape[1:] if isinstance(operation, Convolution) else (0, 0)
                entry["layer"] = self._layer(field, list(channels))
            elif key != "result" and field is not None:
                entry[key] = self._plain(field, f"{number}.{key}")
        if isinstance(operation, Convolution) and operation.groups > 1:
            # A kind of its own makes a voxtool that has no groups ask for an upgrade, and not report damage.
            entry |= {"kind": "grouped_convolution", "groups": operation.groups}
        if not reads(operation):
            entry["voxels"] = self._maker(result.level or 0)
        self.numbers[result] = number
        return entry

    def _plain(self, field: Any, name: str) -> Any:
        if isinstance(field, tuple):
            return [self._plain(each, f"{name}.{position}") for position, each in enumerate(field)]
        if isinstance(field, np.ndarray):
            self.weights[name] = np.ascontiguousarray(field)
            return name
        return self.numbers[field] if isinstance(field, Value) else field

    def _maker(self, level: int) -> str:
        """The name of the layer that makes a level's voxels."""
        return self._named(level - 1) if level else INPUT

    def _named(self, number: int) -> str:
        return self._names.get(number) or self._layer(number, [0, 0])

    def _layer(self, number: int, channels: list[int]) -> str:
        """Record one more use of a step, after those that it builds on."""
        step, recording = self._steps[number], self.recording
        if step.inverse_of is not None:
            return recording.inverse(self._named(step.inverse_of), channels)
        self._maker(step.source)
        if step.geometry.onto:
            self._maker(step.target)
        onto = self.levels[step.target] if step.geometry.onto else None
        name = self._names[number] = recording.forward(
            None, self.levels[step.source], step.geometry, channels, onto
        )
        self.levels[step.target] = recording.level
        return name
