"""A convolution's geometry: which cells each input cell reaches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from operator import index, ne
from typing import Any

from voxtool.core.errors import DataError, LimitError, OptionError
from voxtool.core.limits import MAX_DIMS, MAX_EXTENT, MAX_OFFSETS, format_shape

Shape = tuple[int, ...]
"""A grid's size has two names: `shape` has its spatial axes, and `extents` every column, the batch first."""
PerAxis = int | Sequence[int]
PER_AXIS = ("kernel", "stride", "padding", "dilation", "output_padding")
DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
LAYOUTS = ("pairs", "paddle", "spconv", "table")
FORWARD_MODES = ("regular", "submanifold", "transposed", "parent")
CENTRED_MODES = ("submanifold", "parent")
"""Their padding follows from the kernel."""
SWITCHES = ("cross", "onto")
"""Fields of a geometry that files and summaries mention only where they are set."""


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


def centred_padding(kernel: Shape, dilation: Shape) -> Shape:
    """The padding that centres an odd kernel on its cell, and begins an even kernel there."""
    return tuple(d * (k // 2) * (k % 2) for k, d in zip(kernel, dilation, strict=True))


def check_centre(kind: str, kernel: Shape) -> None:
    """Refuse a kernel of this kind that has an even size."""
    if not all(k % 2 for k in kernel):
        raise OptionError(f"A {kind} kernel needs a centre, which {list(kernel)} lacks.", "Use odd sizes.")


@dataclass(frozen=True)
class Tiling:
    """How a grid is cut: the cells of a tile's side, and those kept around it, if they were chosen."""

    size: int
    halo: int | None = None


@dataclass(frozen=True)
class Geometry:
    """Checked per-axis parameters. Geometries that give the same rulebook compare equal.

    A tap joins a coarse cell to the fine cell `coarse * stride - padding + tap * dilation`. The outputs are
    the coarse cells, unless the layer is transposed.
    """

    mode: str
    """One of `FORWARD_MODES`. The outputs of a `parent` layer are its inputs divided by the stride."""
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    output_padding: Shape
    cross: bool = False
    """Whether the kernel has only the taps on the axes through its centre."""
    onto: bool = False
    """Whether the outputs are given. The mode is then `regular` or `transposed`."""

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
        parents: bool = False,
        cross: bool = False,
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
        chosen = {"submanifold": subm, "parent": parents, "transposed": transposed}
        mode, *others = [name for name, is_chosen in chosen.items() if is_chosen] or ["regular"]
        if others:
            raise OptionError(f"A convolution cannot be both {mode} and {others[0]}.", "Choose one.")
        if any(output_padding) and not transposed:
            raise OptionError("output_padding applies to transposed convolution only.", "Leave it out.")
        if cross:
            check_centre("cross-shaped", kernel)
        if subm and max(stride) > 1:
            raise OptionError(
                f"Submanifold convolution keeps its voxels, so it needs stride 1, not {list(stride)}.",
                "Leave out the stride, or use a regular convolution.",
            )
        if mode in CENTRED_MODES:
            given, padding = padding, centred_padding(kernel, dilation)
            if parents and any(given) and given != padding:
                raise OptionError(
                    f"The kernel of this parent layer needs the padding {list(padding)}, not {list(given)}.",
                    "Leave out the padding.",
                )
        return cls(mode, kernel, stride, padding, dilation, output_padding, cross and max(kernel) > 1)

    def onto_cells(self) -> "Geometry":
        """The same taps, for a layer whose outputs are given."""
        if self.onto:
            return self
        return replace(self, mode="regular" if self.mode in CENTRED_MODES else self.mode, onto=True)

    def describe(self) -> dict[str, Any]:
        """The fields by name, without the `SWITCHES` that are off."""
        return {name: value for name, value in vars(self).items() if value is not False}

    @property
    def dims(self) -> int:
        """The number of spatial axes."""
        return len(self.kernel)

    @property
    def volume(self) -> int:
        """The number of kernel offsets, K."""
        return sum(self.kernel) - self.dims + 1 if self.cross else prod(self.kernel)

    @property
    def taps(self) -> list[Shape]:
        """Each kernel offset's tap on every axis. The last axis runs fastest."""
        box, centre = product(*map(range, self.kernel)), [k // 2 for k in self.kernel]
        return [taps for taps in box if sum(map(ne, taps, centre)) <= 1] if self.cross else list(box)

    @property
    def mirrored(self) -> bool:
        """Whether opposite offsets have the same pairs, swapped, as in a submanifold with a centre."""
        return self.mode == "submanifold" and prod(self.kernel) % 2 == 1

    @property
    def fills_parents(self) -> bool:
        """Whether the taps of each coarse cell are exactly the fine cells whose parent it is."""
        axes = map(self.along, range(self.dims))
        return not self.cross and all(k == s and p == 0 and (d == 1 or k == 1) for k, s, p, d in axes)

    @property
    def finds_outputs(self) -> bool:
        """Whether the layer makes a new set of voxels: its outputs are neither its inputs nor given."""
        return self.mode != "submanifold" and not self.onto

    @property
    def searched(self) -> bool:
        """Whether the pairs are found by looking one set of cells up in another, once both are known."""
        if self.cross or self.onto:
            return True
        if self.mode == "parent":
            return not self.fills_parents
        return self.mode == "submanifold" and not self.mirrored

    @property
    def period(self) -> Shape | None:
        """What a shift of the input must be a multiple of, if the layer's cells count from cell 0."""
        return self.stride if self.mode == "parent" else None

    def along(self, axis: int) -> tuple[int, int, int, int]:
        """One axis's kernel, stride, padding and dilation."""
        return self.kernel[axis], self.stride[axis], self.padding[axis], self.dilation[axis]

    def output_size(self, axis: int, size: int) -> int:
        """The output's size on one axis, which is below 1 if the input is too small."""
        k, s, p, d = self.along(axis)
        if self.mode in CENTRED_MODES:
            return -(-size // s)
        if self.mode == "transposed":
            return (size - 1) * s - 2 * p + d * (k - 1) + 1 + self.output_padding[axis]
        return (size + 2 * p - d * (k - 1) - 1) // s + 1

    def furthest_output(self, axis: int, cell: int) -> int:
        """On a grid with no far edge, the cells up to `cell` reach no output beyond this one."""
        k, s, p, d = self.along(axis)
        if self.mode in CENTRED_MODES:
            return cell // s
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
