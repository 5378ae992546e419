"""How far a result reaches into its input, and so how many cells a tile needs around it."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from math import ceil, floor
from typing import NamedTuple

from voxtool.core.errors import OptionError
from voxtool.core.geometry import Geometry, Shape
from voxtool.networks.chain import Step


class Reach(NamedTuple):
    """On one axis, cell `c` depends on the input cells from `c * stride + low` to `c * stride + high`."""

    stride: Fraction = Fraction(1)
    low: Fraction = Fraction(0)
    high: Fraction = Fraction(0)

    def through(self, step: Step, axis: int) -> "Reach":
        """The reach of a step's output, where this is its input's."""
        kernel, stride, padding, dilation = step.geometry.along(axis)
        before, after = padding, dilation * (kernel - 1) - padding
        if step.geometry.mode == "parent":  # Any of its own cells makes a parent, even one that no tap meets.
            after = max(after, stride - 1)
        if (step.geometry.mode == "transposed") == (step.inverse_of is not None):
            return Reach(
                self.stride * stride, self.low - before * self.stride, self.high + after * self.stride
            )
        finer = self.stride / stride
        return Reach(finer, self.low - after * finer, self.high + before * finer)

    def touching(self, first: int, last: int) -> tuple[int, int]:
        """The first and the last cell that reach any of the input cells from `first` to `last`."""
        return ceil((first - self.high) / self.stride), floor((last - self.low) / self.stride)

    def joined(self, other: "Reach") -> "Reach":
        """The reach of what depends on two things at one level."""
        return Reach(self.stride, min(self.low, other.low), max(self.high, other.high))


def level_reaches(steps: Sequence[Step], axis: int) -> dict[int, Reach]:
    """For each level, the input cells that decide whether it has a voxel in a cell."""
    levels = {0: Reach()}
    for step in steps:
        reach = levels[step.source].through(step, axis)
        if levels.setdefault(step.target, reach).stride != reach.stride:
            raise OptionError(
                "Its stride does not lead to the scale of the cells that it goes onto, so no halo will do.",
                "Correct the stride, or work without tiles.",
                step.place,
            )
    return levels


def halo_for(results: Iterable[tuple[Reach, Reach]]) -> int:
    """The cells around a tile that settle every voxel to which one of the tile's own leads.

    Each result is given as the reach of its values, and that of its level.
    """
    return max(floor(max(values.high - level.low, level.high - values.low)) for values, level in results)


def halo_of_chain(steps: Sequence[Step], convolutions: Sequence[tuple[int, int]]) -> Shape:
    """The halo of a network. Its `convolutions` are in order, each a step's number and its repeats.

    A convolution may read whatever came before it on its level, as it does with a skip connection.
    """

    def along(axis: int) -> int:
        levels = level_reaches(steps, axis)
        values = dict(levels)
        for number, repeats in convolutions:
            source, target = values[steps[number].source], steps[number].target
            once = source.through(steps[number], axis)
            # Only a submanifold repeats, and each repeat reaches as much further.
            low, high = (once[end] + (repeats - 1) * (once[end] - source[end]) for end in (1, 2))
            values[target] = values[target].joined(Reach(once.stride, low, high))
        return halo_for((values[level], levels[level]) for level in levels)

    return tuple(map(along, range(steps[0].geometry.dims)))


def halo_of_layer(geometry: Geometry) -> Shape:
    """The halo of one convolution."""
    return halo_of_chain([Step("", 0, int(geometry.mode != "submanifold"), geometry)], [(0, 1)])
