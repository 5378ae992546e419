"""Reading a network file's `[[layers]]` tables."""

from collections.abc import Sequence
from typing import Any

from voxtool.core.errors import OptionError
from voxtool.core.geometry import PER_AXIS, SWITCHES
from voxtool.core.limits import MAX_DIMS
from voxtool.networks.chain import (
    INPUT,
    LONGEST_NAME,
    MODES,
    Chain,
    Layer,
    StepList,
    geometry_in_mode,
    inverse_name,
    is_layer_name,
)
from voxtool.networks.toml import TomlTable, located, shown, suggestion

_KEYS = ("name", "mode", *PER_AXIS, *SWITCHES, "inverse_of", "from", "channels", "repeats")


def parse_chain(entries: Any, dims: int | None) -> Chain:
    """Check the `[[layers]]` tables of a network whose grid has `dims` axes, if that is known."""
    if not isinstance(entries, list) or not entries:
        raise OptionError("There are no layers.", "Give each one a table that starts with [[layers]].")
    dims = dims or _listed_dims(entries)
    builder = _Builder(dims or 1)
    for number, entry in enumerate(entries, 1):
        with located(_place(number, entry)):
            builder.add(TomlTable(entry, _KEYS))
    return Chain(tuple(builder.layers.values()), builder.steps.finished(), dims, tuple(builder.convolutions))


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
        self.steps = StepList()
        self.convolutions: list[tuple[int, int]] = []
        self._dims = dims
        self._level = 0

    def add(self, table: TomlTable) -> None:
        mode = table.text("mode", MODES) or ("inverse" if "inverse_of" in table.values else "regular")
        if (origin := self._level_named(table, "from")) is not None:
            self._level = origin
        name, number = self._inverse(table) if mode == "inverse" else self._forward(table, mode)
        if self.steps[number].mode != "submanifold" and (table.count("repeats") or 1) > 1:
            raise OptionError(
                "repeats is for submanifold layers: any other changes the voxels, so each repeat has a "
                "rulebook of its own.",
                "List the repeats as layers.",
            )
        self._name(name, number, _macs_per_pair(table))
        self.convolutions.append((number, table.count("repeats") or 1))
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

    def _level_named(self, table: TomlTable, key: str) -> int | None:
        """The input's level, or that of an earlier layer's outputs."""
        if (name := table.text(key)) is None:
            return None
        return 0 if name == INPUT else self.steps[self._earlier(key, name).step].target

    def _earlier(self, key: str, name: str) -> Layer:
        if name not in self.layers:
            known = list(self.layers) if key == "inverse_of" else [*self.layers, INPUT]
            remedy = suggestion(name, known) if known else "Put that layer first."
            raise OptionError(f"{key} is {shown(name)}, but no earlier layer has that name.", remedy)
        return self.layers[name]

    def _forward(self, table: TomlTable, mode: str) -> tuple[str, int]:
        if "inverse_of" in table.values:
            raise OptionError(f"inverse_of does not go with mode {mode!r}.", "Leave one of them out.")
        if (name := table.text("name")) is None:
            raise OptionError("name is missing.", "Give the layer's indice_key, or any other name.")
        if not is_layer_name(name):
            raise table.wrong(
                "name", f"1 to {LONGEST_NAME} printable characters without '/' or '::', other than {INPUT!r}"
            )
        if "kernel" not in table.values:
            raise OptionError(
                "kernel is missing.", "Give one size for all axes, or a list with one per axis."
            )
        options = {key: table.integers(key) for key in PER_AXIS if key in table.values}
        geometry = geometry_in_mode(self._dims, mode, {**options, "cross": bool(table.switch("cross"))})
        return name, self.steps.forward(name, self._level, geometry, self._level_named(table, "onto"))

    def _inverse(self, table: TomlTable) -> tuple[str, int]:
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
        for key in (*PER_AXIS, *SWITCHES):
            if key in table.values:
                raise OptionError(f"{key} comes from {other!r}, which this layer undoes.", "Leave it out.")
        if self._level != forward.target:
            raise OptionError(
                f"inverse_of is {other!r}, but this layer does not start on that one's output voxels.",
                f"Undo the layers in between first, or add from = {other!r}.",
            )
        return name, self.steps.inverse(name, number)
