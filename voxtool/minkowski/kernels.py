"""MinkowskiEngine's kernels, and the order of their offsets."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxtool.core.errors import OptionError
from voxtool.core.geometry import Geometry, PerAxis, Shape, per_axis
from voxtool.core.limits import MAX_DIMS
from voxtool.minkowski.options import RegionType, member


class Kernel(NamedTuple):
    """A layer's settings for each axis. An odd size is centred, and an even one starts at offset 0."""

    size: Shape
    stride: Shape
    dilation: Shape
    cross: bool = False
    from_zero: bool = False
    """Whether it covers all of a parent's cells, in which case odd sizes start at offset 0 too."""

    @property
    def volume(self) -> int:
        """The number of offsets."""
        return sum(self.size) - len(self.size) + 1 if self.cross else prod(self.size)

    def padding(self, dilation: Sequence[int]) -> Shape:
        """How far before its cell the kernel starts, with so many cells between its taps."""
        axes = zip(self.size, dilation, strict=True)
        return tuple([0 if self.from_zero else k % 2 * d * (k // 2) for k, d in axes])

    def for_pooling(self, off_stride: bool) -> "Kernel":
        """Where the sizes equal the strides, MinkowskiEngine pools each cell into its parent.

        A convolution's kernel does that too, unless it is centred or some cells are `off_stride`.
        """
        if self.size != self.stride:
            return self
        misses_cells = any(k > 1 and (k % 2 or off_stride) for k in self.size)
        return Kernel(self.size, self.stride, (1,) * len(self.size), False, misses_cells)

    def between(self, fine: Shape, coarse: Shape) -> "Kernel":
        """For pooling into parents, the two tensor strides say how large a parent is, unless one is 0."""
        if self.size != self.stride or 0 in fine or 0 in coarse:
            return self
        if any(large % small for small, large in zip(fine, coarse, strict=True)):
            raise OptionError(
                f"Cells of the tensor stride {list(coarse)} cannot be the parents of cells of {list(fine)}.",
                "Give the coarser cells a tensor_stride that is a multiple of the finer one.",
            )
        size = tuple([large // small for small, large in zip(fine, coarse, strict=True)])
        return self._replace(size=size, stride=size)

    def positions(self, mirrored: bool) -> tuple[int, ...]:
        """For each of MinkowskiEngine's offsets, its place among voxtool's.

        There the first axis runs fastest, and here the last. `mirrored` negates the offsets.
        """
        if self.cross:
            taps = [centre := tuple([k // 2 for k in self.size])]
            for axis, k in enumerate(self.size):
                line = [*range(k // 2 + 1, k), *range(k // 2)]
                taps += [(*centre[:axis], tap, *centre[axis + 1 :]) for tap in line]
        else:
            taps = [each[::-1] for each in product(*[range(k) for k in self.size[::-1]])]
        places = {tap: place for place, tap in enumerate(sorted(taps, reverse=mirrored))}
        return tuple([places[tap] for tap in taps])

    def reordered(self, weight: Tensor, mirrored: bool) -> Tensor:
        """`[Cout, K, Cin]` with voxtool's order of offsets, from `[K, Cin, Cout]` with MinkowskiEngine's."""
        if self.cross:
            # `graphed` sees through a stack. An index would be a tensor, whose values might change.
            places, matrices = self.positions(mirrored), weight.unbind()
            ordered = [matrices[places.index(place)] for place in range(len(places))]
            return torch.stack(ordered).permute(2, 0, 1)
        dims, (offsets, inputs, outputs) = len(self.size), weight.shape
        box = (weight.flip(0) if mirrored else weight).reshape(*self.size[::-1], inputs, outputs)
        # The copy moves whole matrices, which is quicker than transposing them. The kernels take any strides.
        moved = box.permute(*range(dims - 1, -1, -1), dims, dims + 1).reshape(offsets, inputs, outputs)
        return moved.permute(2, 0, 1)


cached_positions = lru_cache(maxsize=256)(Kernel.positions)


def check_dimension(dimension: Any, name: str = "dimension") -> int:
    """The number of spatial axes, within the limit."""
    if dimension is None or not 1 <= dimension <= MAX_DIMS:
        raise OptionError(
            f"{name} is {dimension}.", f"Give the number of spatial axes, from 1 to {MAX_DIMS}."
        )
    return int(dimension)


def convert_to_int_list(arg: PerAxis, dimension: int) -> list[int]:
    """One whole number for each axis."""
    return list(per_axis("The value", arg, dimension, 0))


def convert_to_int_tensor(arg: PerAxis, dimension: int) -> Tensor:
    """The same as an int32 tensor."""
    return torch.IntTensor(convert_to_int_list(arg, dimension))


class KernelGenerator:
    """A kernel's sizes, strides, dilations and shape. They cannot be changed later."""

    axis_types = None

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: Tensor | None = None,
        expand_coordinates: bool = False,
        axis_types: Any = None,
        dimension: int = -1,
    ) -> None:
        if member("region_type", region_type, RegionType) is RegionType.CUSTOM:
            _refuse_region("RegionType.CUSTOM")
        if region_offsets is not None and len(region_offsets):
            _refuse_region("region_offsets")
        if axis_types is not None:
            _refuse_region("axis_types")
        self.dimension = dims = check_dimension(dimension)
        self.is_transpose, self.expand_coordinates = is_transpose, expand_coordinates
        self._region_type = region_type
        size = per_axis("kernel_size", kernel_size, dims, 1)
        cross = region_type is RegionType.HYPER_CROSS and max(size) > 1
        if cross and not all(k % 2 for k in size):
            raise OptionError(f"A HYPER_CROSS needs a centre, which {list(size)} lacks.", "Use odd sizes.")
        checked = Geometry.create(dims, size, stride, dilation=dilation)
        self.kernel = Kernel(size, checked.stride, checked.dilation, cross)

    kernel_size = property(lambda self: list(self.kernel.size))
    kernel_stride = property(lambda self: list(self.kernel.stride))
    kernel_dilation = property(lambda self: list(self.kernel.dilation))
    region_offsets = property(lambda self: torch.IntTensor())
    kernel_volume = property(lambda self: self.kernel.volume)
    region_type = property(lambda self: self._region_type)
    requires_strided_coordinates = property(lambda self: max(self.kernel.stride) == 1)
    """As in MinkowskiEngine, it is true when no axis has a stride."""

    def get_kernel(self, tensor_stride: PerAxis, is_transpose: bool) -> tuple[RegionType, Tensor, int]:
        """The region and offsets for the manager's `kernel_map`, and the volume. No argument changes them."""
        return self._region_type, torch.IntTensor(), self.kernel.volume

    def describe(self) -> str:
        """The settings, as a layer prints them."""
        text = f"kernel_size={self.kernel_size}, stride={self.kernel_stride}, dilation={self.kernel_dilation}"
        return text + (f", region_type={self.region_type}" if self.kernel.cross else "")

    def __repr__(self) -> str:
        return f"KernelGenerator({self.describe()})"


def _refuse_region(name: str) -> None:
    raise OptionError(f"{name} is not supported.", "Use RegionType.HYPER_CUBE or RegionType.HYPER_CROSS.")


def generator_for(
    given: KernelGenerator | None, size: PerAxis, stride: PerAxis, dilation: PerAxis, dimension: Any
) -> KernelGenerator:
    """A layer's generator. Beside one that is given, the layer's own settings must agree or be left out."""
    dims = check_dimension(dimension)
    if given is None:
        return KernelGenerator(size, stride, dilation, dimension=dims)
    if not isinstance(given, KernelGenerator) or given.dimension != dims:
        raise OptionError(f"kernel_generator is {given!r}.", f"Give a KernelGenerator with dimension={dims}.")
    for name, value, default, wanted in (
        ("kernel_size", size, -1, given.kernel.size),
        ("stride", stride, 1, given.kernel.stride),
        ("dilation", dilation, 1, given.kernel.dilation),
    ):
        if per_axis(name, value, dims, -1) not in ((default,) * dims, wanted):
            raise OptionError(
                f"{name} is {value}, but the kernel_generator has {list(wanted)}.", f"Leave {name} out."
            )
    return given
