"""A network's layers, and the distinct rulebooks that they need.

A level is a set of voxels. Level 0 is the network's input, and a step n that finds its own outputs makes
level n + 1. Network files, traced models and recordings all describe their rulebooks as these steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from math import lcm
from typing import Any, TypeVar

from voxtool.core.errors import VoxtoolError
from voxtool.core.geometry import FORWARD_MODES, PER_AXIS, Geometry, Shape
from voxtool.networks.toml import located
from voxtool.ops.rulebook.level import output_extents
from voxtool.ops.rulebook.padded import INPUT as INPUT

MODES = (*FORWARD_MODES, "inverse")
LONGEST_NAME = 200
AnyLevel = TypeVar("AnyLevel")
AnyResult = TypeVar("AnyResult")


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
    """Whether a later step will look cells up in this one's output."""
    inverted: bool = False
    """Whether a later step undoes this one."""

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
        return self.geometry.describe()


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
    convolutions: tuple[tuple[int, int], ...] = field(repr=False)
    """In the network's order, each a step's number and how many times in a row it is used."""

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

    def period(self, dims: int) -> Shape | None:
        """`Geometry.period` for all the layers together."""
        if not any(step.geometry.period for step in self.steps) or self.dims not in (None, dims):
            return None
        axes = zip(*level_strides(self.steps_for(dims), dims).values(), strict=True)
        return tuple(lcm(*(each.numerator for each in axis)) for axis in axes)


def geometry_in_mode(dims: int, mode: str, options: dict[str, Any]) -> Geometry:
    """`Geometry.create`, with the mode by its name."""
    flags = {"subm": mode == "submanifold", "transposed": mode == "transposed", "parents": mode == "parent"}
    return Geometry.create(dims, **flags, **options)


def _widened(step: Step, dims: int) -> Step:
    options = {key: getattr(step.geometry, key) for key in (*PER_AXIS, "cross")}
    with located(step.place):
        geometry = geometry_in_mode(dims, step.geometry.mode, options)
    return replace(step, geometry=geometry.onto_cells() if step.geometry.onto else geometry)


def is_layer_name(name: str) -> bool:
    """Whether `name` can be a layer's, and so the last part of an address."""
    return (
        0 < len(name) <= LONGEST_NAME
        and name.isprintable()
        and name not in (INPUT, ".", "..")
        and not any(part in name for part in ("/", "::"))
    )


def inverse_name(name: str) -> str:
    """What the inverse of a layer is called."""
    return f"{name}_inverse"


class StepList(list[Step]):
    """Steps as a file, a trace or a recording brings them up. One that is already listed is not added."""

    def forward(self, name: str, source: int, geometry: Geometry, onto: int | None = None) -> int:
        """The number of the step with this geometry from the level `source`, and `onto` another if given."""
        if onto is not None:
            return self._number(Step(name, source, onto, geometry.onto_cells()))
        target = source if geometry.mode == "submanifold" else len(self) + 1
        return self._number(Step(name, source, target, geometry))

    def inverse(self, name: str, number: int) -> int:
        """The number of the step that undoes another."""
        forward = self[number]
        return self._number(Step(name, forward.target, forward.source, forward.geometry, inverse_of=number))

    def _number(self, new: Step) -> int:
        for number, step in enumerate(self):
            alike = (step.source, step.inverse_of, step.geometry) == (
                new.source,
                new.inverse_of,
                new.geometry,
            )
            if alike and (step.target == new.target or not new.geometry.onto):
                return number
        self.append(new)
        return len(self) - 1

    def finished(self) -> tuple[Step, ...]:
        """The steps, each with what the later ones need of it."""
        forward = [step for step in self if step.inverse_of is None]
        searched = {step.source for step in forward if step.mode == "submanifold" or step.geometry.searched}
        searched |= {step.target for step in forward if step.geometry.onto}
        undone = {step.inverse_of for step in self}
        return tuple(
            replace(step, keep_index=step.target in searched, inverted=number in undone)
            for number, step in enumerate(self)
        )


def walk(
    steps: Sequence[Step],
    first: AnyLevel,
    forward: Callable[[Step, AnyLevel], tuple[AnyResult, AnyLevel]],
    inverse: Callable[[AnyResult], AnyResult] = lambda result: result,
    onto: Callable[[Step, AnyLevel, AnyLevel], Any] = lambda step, source, target: None,
) -> tuple[list[AnyResult], dict[int, AnyLevel]]:
    """Each step's result, and each level. An error names its layer.

    `forward(step, source level)` gives a step's result and its target level, and `inverse` turns a result
    into that of the step which undoes it. `onto(step, source level, target level)` gives the result of a step
    between two earlier levels. A level is whatever the caller follows: voxels, buffers or a grid.
    """
    results: list[AnyResult] = []
    levels = {0: first}
    for step in steps:
        try:
            if step.inverse_of is not None:
                result = inverse(results[step.inverse_of])
            elif step.geometry.onto:
                result = onto(step, levels[step.source], levels[step.target])
            else:
                result, levels[step.target] = forward(step, levels[step.source])
        except VoxtoolError as error:
            raise error.at(step.place) from None
        results.append(result)
    return results, levels


def level_strides(steps: Sequence[Step], dims: int) -> dict[int, list[Fraction]]:
    """For each level, the input's cells from one of its own to the next along each axis."""

    def follow(step: Step, strides: list[Fraction]) -> tuple[None, list[Fraction]]:
        power = -1 if step.mode == "transposed" else 1
        return None, [
            each * Fraction(s) ** power for each, s in zip(strides, step.geometry.stride, strict=True)
        ]

    return walk(steps, [Fraction(1)] * dims, follow)[1]


def level_extents(steps: Sequence[Step], extents: Shape) -> dict[int, Shape]:
    """Each level's batch size and grid, from the input's."""
    return walk(steps, extents, lambda step, grid: (None, output_extents(step.geometry, grid)))[1]
