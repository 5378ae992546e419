"""A network's layers, and the distinct rulebooks that they need.

A level is a set of voxels. Level 0 is the network's input, and each regular or transposed step makes one.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from voxtool.core.errors import OptionError
from voxtool.core.geometry import PER_AXIS, Geometry
from voxtool.core.limits import MAX_DIMS
from voxtool.networks.toml import TomlTable, located, shown, suggestion
from voxtool.ops.rulebook.padded import INPUT as INPUT

MODES = ("regular", "submanifold", "transposed", "inverse")
_KEYS = ("name", "mode", *PER_AXIS, "inverse_of", "from", "channels", "repeats")
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Step:
    """One rulebook to compute."""

    name: str
    """The first layer that uses it."""
    source: int
    target: int
    geometry: Geometry
    inverse_of: int | None = None
    """The number of the step that this one inverts."""
    keep_index: bool = False
    """Whether a submanifold step will search this one's output."""

    @property
    def mode(self) -> str:
        """One of `MODES`."""
        return self.geometry.mode if self.inverse_of is None else "inverse"

    @property
    def place(self) -> str:
        """For errors."""
        return f"layer {self.name!r}"

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The geometry's fields. A batch records them for every file."""
        return asdict(self.geometry)


@dataclass(frozen=True)
class Layer:
    """A named rulebook, and the convolutions that use it."""

    name: str
    step: int
    macs_per_pair: int | None
    """Input times output channels, summed over those convolutions. None if any lacks `channels`."""


@dataclass(frozen=True)
class Chain:
    """Layers in the network's order, and their steps."""

    layers: tuple[Layer, ...]
    steps: tuple[Step, ...]
    dims: int | None
    """None if every setting is one value for all axes, which suits any data."""

    @cached_property
    def _steps_by_dims(self) -> dict[int, tuple[Step, ...]]:
        return {self.dims or 1: self.steps}

    @cached_property
    def prepared(self) -> set[object]:
        """The uses whose kernels have been compiled, since even checking that is slow beside a frame."""
        return set()

    def steps_for(self, dims: int) -> tuple[Step, ...]:
        """The steps, with geometries of `dims` axes."""
        if dims not in self._steps_by_dims:
            self._steps_by_dims[dims] = tuple(_widened(step, dims) for step in self.steps)
        return self._steps_by_dims[dims]


def _geometry(dims: int, mode: str, options: dict[str, Any]) -> Geometry:
    return Geometry.create(dims, subm=mode == "submanifold", transposed=mode == "transposed", **options)


def _widened(step: Step, dims: int) -> Step:
    options = {key: getattr(step.geometry, key) for key in PER_AXIS}
    with located(step.place):
        return replace(step, geometry=_geometry(dims, step.geometry.mode, options))


def is_layer_name(name: str) -> bool:
    """Whether `name` can be a layer's, and so the last part of an address."""
    return (
        0 < len(name) <= _LONGEST_NAME
        and name.isprintable()
        and name not in (INPUT, ".", "..")
        and not any(part in name for part in ("/", "::"))
    )


def inverse_name(name: str) -> str:
    """What the inverse of a layer is called."""
    return f"{name}_inverse"


def parse_chain(entries: Any, dims: int | None) -> Chain:
    """Check the `[[layers]]` tables of a network whose grid has `dims` axes, if that is known."""
    if not isinstance(entries, list) or not entries:
        raise OptionError("There are no layers.", "Give each one a table that starts with [[layers]].")
    dims = dims or _listed_dims(entries)
    builder = _Builder(dims or 1)
    for number, entry in enumerate(entries, 1):
        with located(_place(number, entry)):
            builder.add(TomlTable(entry, _KEYS))
    searched = {step.source for step in builder.steps if step.mode == "submanifold"}
    steps = (replace(step, keep_index=step.target in searched) for step in builder.steps)
    return Chain(tuple(builder.layers.values()), tuple(steps), dims)


def _listed_dims(entries: Sequence[Any]) -> int | None:
    values = (entry.get(key) for entry in entries if isinstance(entry, dict) for key in PER_AXIS)
    return next((min(len(v), MAX_DIMS) for v in values if isinstance(v, list) and len(v) > 1), None)


def _place(number: int, entry: Any) -> str:
    if isinstance(entry, dict):
        if isinstance(name := entry.get("name"), str):
            return f"layer {number} ({shown(name)})"
        if isinstance(name := entry.get("inverse_of"), str):
            return f"layer {number} ({shown(inverse_name(name))})"
    return f"layer {number}"


def _macs_per_pair(table: TomlTable) -> int | None:
    channels, repeats = table.integers("channels"), table.count("repeats") or 1
    if channels is None:
        return None
    if len(channels) > 2 or not all(0 <= count < 2**31 for count in channels):
        raise table.wrong("channels", "[in, out] or one number for both, from 0 to 2**31 - 1")
    first, rest = channels[0], channels[-1]
    return first * rest + (repeats - 1) * rest * rest


class _Builder:
    def __init__(self, dims: int) -> None:
        self.layers: dict[str, Layer] = {}
        self.steps: list[Step] = []
        self._dims = dims
        self._level = 0
        self._numbers: dict[tuple[int, Geometry, int | None], int] = {}

    def add(self, table: TomlTable) -> None:
        mode = table.text("mode", MODES) or ("inverse" if "inverse_of" in table.values else "regular")
        if (origin := table.text("from")) is not None:
            self._level = 0 if origin == INPUT else self.steps[self._earlier("from", origin).step].target
        step = self._inverse(table) if mode == "inverse" else self._forward(table, mode)
        if mode != "submanifold" and (table.count("repeats") or 1) > 1:
            raise OptionError(
                "repeats is for submanifold layers: any other changes the voxels, so each repeat has a "
                "rulebook of its own.",
                "List the repeats as layers.",
            )
        number = self._numbers.setdefault((step.source, step.geometry, step.inverse_of), len(self.steps))
        if number == len(self.steps):
            self.steps.append(step)
        self._name(step.name, number, _macs_per_pair(table))
        self._level = self.steps[number].target

    def _name(self, name: str, step: int, macs: int | None) -> None:
        if earlier := self.layers.get(name):
            if earlier.step != step:
                raise OptionError(
                    "name is also that of an earlier layer with other voxels or another geometry.",
                    "Layers may share a name only if they share a rulebook: rename this one.",
                )
            macs = None if macs is None or earlier.macs_per_pair is None else macs + earlier.macs_per_pair
        self.layers[name] = Layer(name, step, macs)

    def _earlier(self, key: str, name: str) -> Layer:
        if name not in self.layers:
            known = [*self.layers, INPUT] if key == "from" else list(self.layers)
            remedy = suggestion(name, known) if known else "Put that layer first."
            raise OptionError(f"{key} is {shown(name)}, but no earlier layer has that name.", remedy)
        return self.layers[name]

    def _forward(self, table: TomlTable, mode: str) -> Step:
        if "inverse_of" in table.values:
            raise OptionError(f"inverse_of does not go with mode {mode!r}.", "Leave one of them out.")
        if (name := table.text("name")) is None:
            raise OptionError("name is missing.", "Give the layer's indice_key, or any other name.")
        if not is_layer_name(name):
            raise table.wrong(
                "name", f"1 to {_LONGEST_NAME} printable characters without '/' or '::', other than {INPUT!r}"
            )
        if "kernel" not in table.values:
            raise OptionError(
                "kernel is missing.", "Give one size for all axes, or a list with one per axis."
            )
        options = {key: table.integers(key) for key in PER_AXIS if key in table.values}
        target = self._level if mode == "submanifold" else len(self.steps) + 1
        return Step(name, self._level, target, _geometry(self._dims, mode, options))

    def _inverse(self, table: TomlTable) -> Step:
        if (other := table.text("inverse_of")) is None:
            raise OptionError("inverse_of is missing.", "Name the earlier layer that this one undoes.")
        number = self._earlier("inverse_of", other).step
        forward, name = self.steps[number], inverse_name(other)
        if forward.inverse_of is not None:
            raise OptionError(
                f"inverse_of is {other!r}, which is an inverse itself.", "Name a forward layer."
            )
        if table.text("name") not in (None, name):
            raise OptionError(f"name must be {name!r}, as this is the inverse of {other!r}.", "Leave it out.")
        for key in PER_AXIS:
            if key in table.values:
                raise OptionError(f"{key} comes from {other!r}, which this layer undoes.", "Leave it out.")
        if self._level != forward.target:
            raise OptionError(
                f"inverse_of is {other!r}, but this layer does not start on that one's output voxels.",
                f"Undo the layers in between first, or add from = {other!r}.",
            )
        return Step(name, forward.target, forward.source, forward.geometry, inverse_of=number)
