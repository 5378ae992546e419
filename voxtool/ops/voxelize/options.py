"""The options of voxelize, and the grid that they describe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from math import floor, isfinite, pi
from typing import Any, TypeVar

import numpy as np

from voxtool.backends.reductions import REDUCTIONS
from voxtool.core.arguments import check_choice, flag, whole_number
from voxtool.core.dtypes import kind_of
from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import PerAxis, Shape, per_axis
from voxtool.core.limits import MAX_ROWS, check_grid

T = TypeVar("T")
XYZ = ("absolute", "offset", "none")

_GIVE_SIZE = "Give a voxel's edge in the points' units: one length, or one each for x, y and z."
_GIVE_RANGE = "Give the low corner, then the high: X0 Y0 Z0 X1 Y1 Z1."


def _decimals(name: str, value: Any, lengths: tuple[int, ...], remedy: str) -> tuple[float, ...]:
    """Finite numbers by their decimal value, so that a float32 0.1 means 0.1."""
    try:
        items = value if isinstance(value, list | tuple) else np.atleast_1d(np.asarray(value))
        numbers = tuple(float(str(item) if isinstance(item, np.inexact) else item) for item in items)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise OptionError(f"The {name} takes numbers, not {value!r}.", remedy) from None
    if len(numbers) not in lengths:
        wanted = " or ".join(map(str, lengths))
        raise OptionError(f"The {name} takes {wanted} values, not {len(numbers)}.", remedy)
    if not all(map(isfinite, numbers)):
        raise OptionError(f"The {name} must be finite, not {list(numbers)}.", remedy)
    return numbers


def _cap(name: str, value: int | None) -> int | None:
    return None if value is None else min(whole_number(name, value, 1), MAX_ROWS)


def _needs(name: str, other: str, meaning: str) -> OptionError:
    return OptionError(lambda option: f"{option(name)} needs {option(other)}.", f"Give {meaning}.")


def _check_angles(low: float, high: float) -> None:
    """A range may overshoot pi by a rounding, or at both ends. Any other expects angles that no point has."""
    rounding = 0.1
    overshoot, is_whole_turn = max(-low, high) - pi, min(-low, high) > pi - rounding
    if overshoot > (pi / 2 if is_whole_turn else rounding):
        raise OptionError(
            f"The range's angles go from {low:g} to {high:g}, but those of points go from -pi to pi.",
            lambda option: f"Give {option('range')} and {option('voxel_size')} in radians, within that span.",
        )


def check_suits_voxels(given: Mapping[str, Any]) -> None:
    """For an input of voxels, refuse the options that promise something which only voxelizing can give."""
    names = ("max_voxels", "padded", "clamp", "cylindrical", *["xyz"] * (given.get("xyz") != "absolute"))
    if name := next(filter(given.get, names), ""):
        raise DataError(
            lambda option: f"The input holds voxels, and {option(name)} applies to points only.",
            lambda option: f"Leave it out, or give {option('voxel_size')} to read the input as points.",
        )


@lru_cache(maxsize=64)
def _cells_across(low: float, high: float, size: float) -> int:
    return floor((Fraction(repr(high)) - Fraction(repr(low))) / Fraction(repr(size)) + Fraction(1, 2))


@dataclass(frozen=True)
class VoxelOptions:
    """Checked options of `voxtool.voxelize`. Sizes and ranges are in x, y, z order."""

    voxel_size: tuple[float, ...]
    range: tuple[float, ...] | None
    reduce: str
    max_points: int | None
    max_voxels: int | None
    axes: str
    precision: str | None
    ignore_label: int | None = None
    padded: bool = False
    clamp: bool = False
    cylindrical: bool = False
    keeps_categories: bool = False
    """Whether `reduce` is only the default, so that classes, instance numbers and flags get the majority."""
    xyz: str | None = None
    """`offset` or `none`. None stands for `absolute`, which results do not record."""
    period: Shape | None = None
    """A saved model's, in the order of `axes`. A grid that is fitted to points starts at a multiple of it."""

    @classmethod
    def create(
        cls,
        voxel_size: float | Sequence[float],
        range: Sequence[float] | None = None,
        reduce: str | None = None,
        max_points: int | None = None,
        max_voxels: int | None = None,
        axes: str = "zyx",
        precision: str | None = None,
        ignore_label: int | None = None,
        padded: bool = False,
        clamp: bool = False,
        cylindrical: bool = False,
        xyz: str = "absolute",
        period: PerAxis | None = None,
    ) -> "VoxelOptions":
        """Check and expand the options."""
        sizes = _decimals("voxel size", voxel_size, (1, 3), _GIVE_SIZE)
        if min(sizes) <= 0:
            raise OptionError(f"The voxel size must be above zero, not {list(sizes)}.", _GIVE_SIZE)
        is_default, reduce = reduce is None, "mean" if reduce is None else reduce
        check_choice("reduction", reduce, REDUCTIONS)
        check_choice("axis order", axes, ("zyx", "xyz"))
        check_choice("xyz", xyz, XYZ)
        if precision is not None:
            check_choice("precision", precision, ("float32", "float64"))
        corners = None if range is None else _decimals("range", range, (6,), _GIVE_RANGE)
        caps = _cap("max_points", max_points), _cap("max_voxels", max_voxels)
        ignored = None if ignore_label is None else whole_number("ignore_label", ignore_label)
        switches = flag("padded", padded), flag("clamp", clamp), flag("cylindrical", cylindrical)
        if padded and max_points is None:
            raise _needs("padded", "max_points", "the number of points that each voxel is padded to")
        if clamp and range is None:
            raise _needs("clamp", "range", "the box that points are moved into")
        if cylindrical and corners:
            _check_angles(corners[1], corners[4])
        sizes *= 3 // len(sizes)
        held = None if xyz == "absolute" else xyz
        period = None if period is None else per_axis("period", period, 3, 1)
        options = cls(
            sizes, corners, reduce, *caps, axes, precision, ignored, *switches, is_default, held, period
        )
        if corners and options.xyz_shape:
            if min(options.xyz_shape) < 1:
                axis = options.xyz_shape.index(min(options.xyz_shape))
                names = ("the radius", "the angle", "z") if cylindrical else "xyz"
                raise OptionError(
                    f"The range from {corners[axis]} to {corners[axis + 3]} on {names[axis]} holds no voxel "
                    f"of size {options.voxel_size[axis]}.",
                    _GIVE_RANGE,
                )
            check_grid(options.in_axes(options.xyz_shape))
        return options

    @property
    def xyz_shape(self) -> Shape | None:
        """The cells along x, y and z, if there is a range: extent / size in exact decimals, halves up."""
        if self.range is None:
            return None
        return tuple(map(_cells_across, self.range[:3], self.range[3:], self.voxel_size))

    def describe(self) -> dict[str, Any]:
        """The options that are set, as keywords of `create`. They identify a job."""
        return {
            name: value
            for name, value in vars(self).items()
            if value is not None and value is not False and name != "keeps_categories"
        }

    @property
    def first_feature(self) -> int:
        """The first of the points' columns that is among the features."""
        return 3 if self.xyz == "none" else 0

    def precision_for(self, dtype: np.dtype) -> str:
        """The type that points of `dtype` are divided in."""
        return self.precision or ("float32" if kind_of(dtype) == "f" and dtype.itemsize <= 4 else "float64")

    def in_axes(self, xyz: Sequence[T]) -> tuple[T, ...]:
        """Three values for x, y and z, in the order of the output's columns."""
        return tuple(xyz if self.axes == "xyz" else xyz[::-1])


@lru_cache(maxsize=64)
def spconv_shape(corners: tuple[float, ...], voxel_size: tuple[float, ...]) -> Shape:
    """The cells along x, y and z as spconv counts them, in float32, where n + 0.5 may fall on either side."""
    with np.errstate(all="ignore"):
        low, high = np.array(corners, np.float32).reshape(2, 3)
        cells = np.nan_to_num((high - low) / np.array(voxel_size, np.float32))
    return tuple(floor(count + 0.5) for count in cells.tolist())
