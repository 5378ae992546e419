"""Writing a network's steps as the TOML that `stats` and `network` read."""

from itertools import count
from typing import Any

import tomli_w

from voxtool.core.geometry import CENTRED_MODES, DEFAULTS, PER_AXIS, Geometry, Shape
from voxtool.networks.chain import INPUT, StepList, inverse_name, is_layer_name

_HEADER = """\
# Recorded from a spconv model

[grid]
shape = {shape}
# To start from points, add voxel_size and range (in x, y, z order) and axes.
"""


class Recording:
    """A model's layers in the order in which they ran. Each method returns the layer's name."""

    def __init__(self) -> None:
        self.steps = StepList()
        self.numbers: dict[str, int] = {}
        """Each layer's step, by its name."""
        self.level = 0
        """Where the last layer ended."""
        self._tables: list[dict[str, Any]] = []

    def forward(
        self, key: Any, source: int, geometry: Geometry, channels: list[int], onto: int | None = None
    ) -> str:
        """A layer is named by its key, which is numbered if another step has taken it or if there is none.

        `onto` is the level of its outputs, if those are given.
        """
        geometry = geometry if onto is None else geometry.onto_cells()
        stem = "" if key is None else str(key)
        usable = is_layer_name(f"{stem}_000") and is_layer_name(stem) and not stem.endswith(inverse_name(""))
        names = (f"layer{n}" if not usable else stem if n == 1 else f"{stem}_{n}" for n in count(1))
        name = next(
            each for each in names if each not in self.numbers or self._is(each, source, geometry, onto)
        )
        table: dict[str, Any] = {"name": name, "mode": geometry.mode}
        for setting in PER_AXIS:
            values = getattr(geometry, setting)
            is_implied = setting == "padding" and geometry.mode in CENTRED_MODES
            if set(values) != {DEFAULTS.get(setting)} and not is_implied:
                table[setting] = values[0] if len(set(values)) == 1 else list(values)
        if geometry.cross:
            table["cross"] = True
        if onto is not None:
            table["onto"] = self._name_of_level(onto)
        return self._add(name, self.steps.forward(name, source, geometry, onto), table, channels)

    def inverse(self, undone: str, channels: list[int]) -> str:
        """The layer that undoes the one of this name."""
        name = inverse_name(undone)
        return self._add(
            name, self.steps.inverse(name, self.numbers[undone]), {"inverse_of": undone}, channels
        )

    def _is(self, name: str, source: int, geometry: Geometry, onto: int | None) -> bool:
        step = self.steps[self.numbers[name]]
        return (step.source, step.geometry) == (source, geometry) and onto in (None, step.target)

    def _name_of_level(self, level: int) -> str:
        return self.steps[level - 1].name if level else INPUT

    def _add(self, name: str, number: int, table: dict[str, Any], channels: list[int]) -> str:
        step, self.numbers[name] = self.steps[number], number
        if step.source != self.level:
            table["from"] = self._name_of_level(step.source)
        self.level, last = step.target, self._tables[-1] if self._tables else {}
        follows_itself = last.get("name") == name and step.mode == "submanifold" and "from" not in table
        if follows_itself and channels == last["channels"][1:] * 2:
            last["repeats"] = last.get("repeats", 1) + 1
        else:
            self._tables.append(table | {"channels": channels})
        return name

    def text(self, shape: Shape) -> str:
        """The file, for an input on this grid."""
        return _HEADER.format(shape=list(shape)) + self.layers_text()

    def layers_text(self) -> str:
        """The `[[layers]]` tables."""
        return "".join(f"\n[[layers]]\n{tomli_w.dumps(table)}" for table in self._tables)
