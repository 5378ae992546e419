"""A convolution's geometry: which cells each input cell reaches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from operator import index
from typing import Any

from voxtool.core.errors import DataError, LimitError, OptionError
from voxtool.core.limits import MAX_DIMS, MAX_EXTENT, MAX_OFFSETS, format_shape

Shape = tuple[int, ...]
"""A grid's size has two names: `shape` has its spatial axes, and `extents` every column, the batch first."""
PerAxis = int | Sequence[int]
PER_AXIS = ("kernel", "stride", "padding", "dilation", "output_padding")
DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
LAYOUTS = ("pairs", "paddle", "spconv", "table")


def _whole(value: Any) -> int:
    return int(value) if isinstance(value, float) and value.is_integer() else index(value)


def per_axis(name: str, value: PerAxis, dims: int, minimum: int) -> Shape:
    """One whole number per axis, from one for all axes or one each."""
    try:
        items = value if isinstance(value, Iterable) and getattr(value, "ndim", None) != 0 else (value,)
        values = tuple(map(_whole, items))
    except TypeError:
        raise OptionError(
            f"{name} takes whole numbers, not {value!r}.", "Give an int, or one per axis."
        ) from None
    if len(values) not in (1, dims):
        raise OptionError(
            f"{name} has {len(values)} values, but the coordinates have {dims} spatial axes.",
            "Give one value for all axes, or one per axis.",
        )
    if min(values) < minimum:
        raise OptionError(
            f"{name} must be at least {minimum} on every axis, not {list(values)}.",
            f"Give {minimum} or more.",
        )
    if max(values) > MAX_EXTENT:
        raise LimitError(
            f"{name} {list(values)} exceeds the limit of {MAX_EXTENT:,} (2**31 - 1) per axis.",
            "Use a smaller value.",
        )
    return values * (dims // len(values))


@dataclass(frozen=True)
class Tiling:
    """How a grid is cut: the cells of a tile's side, and those kept around it, if they were chosen."""

    size: int
    halo: int | None = None


@dataclass(frozen=True)
class Geometry:
    """Checked per-axis parameters. Geometries that give the same rulebook compare equal."""

    mode: str
    """`regular`, `submanifold` or `transposed`."""
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    output_padding: Shape

    @classmethod
    def create(
        cls,
        dims: int,
        kernel: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        subm: bool = False,
        transposed: bool = False,
        output_padding: PerAxis = 0,
    ) -> "Geometry":
        """Check and expand the options of `voxtool.rulebook` for `dims` spatial axes."""
        if not 1 <= dims <= MAX_DIMS:
            raise OptionError(
                f"Rulebooks have 1 to {MAX_DIMS} spatial axes, not {dims}.",
                f"Give at most {MAX_DIMS} values to a per-axis option, and leave out the batch.",
            )
        kernel = per_axis("kernel", kernel, dims, 1)
        stride = per_axis("stride", stride, dims, 1)
        dilation = per_axis("dilation", dilation, dims, 1)
        padding = per_axis("padding", padding, dims, 0)
        output_padding = per_axis("output_padding", output_padding, dims, 0)
        if prod(kernel) > MAX_OFFSETS:
            raise LimitError(
                f"The kernel {format_shape(kernel)} has {prod(kernel):,} offsets; "
                f"the limit is {MAX_OFFSETS:,}.",
                "Use a smaller kernel.",
            )
        if subm and transposed:
            raise OptionError("A convolution cannot be both submanifold and transposed.", "Choose one.")
        if any(output_padding) and not transposed:
            raise OptionError("output_padding applies to transposed convolution only.", "Leave it out.")
        if subm:
            if not all(k % 2 for k in kernel):
                raise OptionError(
                    f"A submanifold kernel needs a centre, which {list(kernel)} lacks.", "Use odd sizes."
                )
            if max(stride) > 1:
                raise OptionError(
                    f"Submanifold convolution keeps its voxels, so it needs stride 1, not {list(stride)}.",
                    "Leave out the stride, or use a regular convolution.",
                )
            padding = tuple(d * (k // 2) for k, d in zip(kernel, dilation, strict=True))
        mode = "submanifold" if subm else "transposed" if transposed else "regular"
        return cls(mode, kernel, stride, padding, dilation, output_padding)

    @property
    def dims(self) -> int:
        """The number of spatial axes."""
        return len(self.kernel)

    @property
    def volume(self) -> int:
        """The number of kernel offsets, K."""
        return prod(self.kernel)

    def along(self, axis: int) -> tuple[int, int, int, int]:
        """One axis's kernel, stride, padding and dilation."""
        return self.kernel[axis], self.stride[axis], self.padding[axis], self.dilation[axis]

    def output_size(self, axis: int, size: int) -> int:
        """The output's size on one axis, which is below 1 if the input is too small."""
        k, s, p, d = self.along(axis)
        if self.mode == "transposed":
            return (size - 1) * s - 2 * p + d * (k - 1) + 1 + self.output_padding[axis]
        return (size + 2 * p - d * (k - 1) - 1) // s + 1

    def furthest_output(self, axis: int, cell: int) -> int:
        """On a grid with no far edge, the cells up to `cell` reach no output beyond this one."""
        k, s, p, d = self.along(axis)
        return cell * s - p + d * (k - 1) if self.mode == "transposed" else (cell + p) // s

    def output_shape(self, shape: Shape) -> Shape:
        """The output grid. Sizes of 0 (no rows and no grid) pass through unchecked."""
        if self.mode == "submanifold" or not any(shape):
            return shape
        sizes = tuple(self.output_size(axis, size) for axis, size in enumerate(shape))
        for axis, size in enumerate(sizes):
            if size < 1:
                k, s, p, d = self.along(axis)
                raise DataError(
                    f"The output would have size {size} on axis {axis} "
                    f"(size {shape[axis]}, kernel {k}, stride {s}, padding {p}, dilation {d}).",
                    "Use a smaller kernel, more padding or a larger grid."
                    if self.mode == "regular"
                    else "Use less padding or a larger grid.",
                )
        return sizes
