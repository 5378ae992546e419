"""Convolution layers."""

from math import sqrt
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from voxtool.core.arguments import whole_number
from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import Geometry, PerAxis
from voxtool.minkowski.kernels import KernelGenerator, generator_for
from voxtool.minkowski.layer import KernelLayer
from voxtool.minkowski.options import ConvolutionMode, member
from voxtool.minkowski.tensor import SparseTensor, on_cells
from voxtool.ops.conv.blocks import checked_groups
from voxtool.torch.conv import in_compute_type
from voxtool.torch.engines import live_layers
from voxtool.torch.sparse import functions


class MinkowskiConvolutionBase(KernelLayer):
    """The base of every convolution. It maps features `[N, Cin]` to `[M, Cout]`.

    `kernel` is `[K, Cin / groups, Cout]`, with the first axis's offsets running fastest. For kernel 1 with
    stride 1 it has no K. `bias` is `[1, Cout]`. `convolution_mode` chooses among MinkowskiEngine's kernels,
    and changes no result.
    """

    _given_stride = 0
    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
        *,
        groups: int = 1,
    ) -> None:
        generator = generator_for(kernel_generator, kernel_size, stride, dilation, dimension)
        if generator.expand_coordinates and not expand_coordinates:
            raise OptionError(
                "The kernel_generator has expand_coordinates, which MinkowskiEngine's convolutions ignore.",
                "Give expand_coordinates=True to the layer, or leave it out of the generator.",
            )
        super().__init__(generator, is_transpose, expand_coordinates)
        self.in_channels = whole_number("in_channels", in_channels, 1)
        self.out_channels = whole_number("out_channels", out_channels, 1)
        self.groups = checked_groups(groups, self.in_channels, self.out_channels)
        self.convolution_mode = member("convolution_mode", convolution_mode, ConvolutionMode)
        self.use_mm = generator.kernel_volume == 1 and generator.requires_strided_coordinates
        self.kernel_shape = self._kernel_shape()
        self.kernel = nn.Parameter(torch.empty(self.kernel_shape))
        self.register_parameter("bias", nn.Parameter(torch.empty(1, out_channels)) if bias else None)
        self.reset_parameters(is_transpose)
        live_layers.add(self)

    def _kernel_shape(self) -> tuple[int, ...]:
        matrix = self.in_channels // self.groups, self.out_channels
        return matrix if self.use_mm else (self.kernel_generator.kernel_volume, *matrix)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        """Draw the kernel and the bias as MinkowskiEngine does, so that a seed gives both one model."""
        bound = 1 / sqrt(self._fan(is_transpose) * self.kernel_generator.kernel_volume)
        for each in (self.kernel, self.bias):
            if each is not None:
                nn.init.uniform_(each, -bound, bound)

    def _fan(self, is_transpose: bool) -> int:
        return (self.out_channels if is_transpose else self.in_channels) // self.groups

    # These make it a `LiveLayer`.

    def count_offsets(self) -> int:
        return self.kernel_generator.kernel_volume

    @property
    def conv1x1(self) -> bool:
        return self.use_mm

    @property
    def inverse(self) -> bool:
        return self.is_transpose

    def geometry(self) -> Geometry | None:
        """The layer's rulebook, if it is of a kind that does not depend on the input."""
        size, stride, dilation, cross, _ = self.kernel_generator.kernel
        if not cross and max(stride) == 1 and all(k % 2 for k in size):
            return Geometry.create(len(size), size, dilation=dilation, subm=True)
        return Geometry.create(len(size), size, stride) if size == stride and max(size) == 2 else None

    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        """The convolution of `input`. `coordinates` gives the output's cells: a tensor of them, or a key."""
        self._check(input)
        own: Any = self._parameters  # A module finds a parameter only after failing to find an attribute.
        weight, bias = (
            (own["kernel"], own["bias"]) if "kernel" in own and "bias" in own else (self.kernel, self.bias)
        )
        features, groups = self._operand(input._F, weight, bias), self.groups
        if self.use_mm and groups == 1 and coordinates is None:
            return input.with_features(
                features @ weight if bias is None else torch.addmm(bias, features, weight)
            )
        engine, kernel = functions.direct_engine(features), self.kernel_generator.kernel
        target, link = self._route(input, coordinates, kernel, engine)
        if weight.dim() == 2:
            weight = weight.reshape(kernel.volume, -1, self.out_channels)
        weight = weight.permute(2, 0, 1) if link.in_order else kernel.reordered(weight, link.mirrored)
        if groups > 1:
            weight = weight.contiguous()
        shift = None if bias is None else bias.view(-1)
        output = functions.convolve(features.contiguous(), weight, shift, link.kernel_map, engine, None)
        return on_cells(output, target, input._manager)

    def _operand(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The features in the type to compute in, once they and the parameters fit the layer."""
        if len(shape := features.shape) != 2 or shape[1] != self.in_channels:
            raise DataError(
                f"The features have the shape {list(features.shape)}, not [N, {self.in_channels}].",
                "Give the layer as many in_channels as the features have.",
                self._get_name(),
            )
        if weight.shape != self.kernel_shape or (bias is not None and bias.numel() != self.out_channels):
            raise DataError(
                f"The kernel has the shape {list(weight.shape)}, or the bias does not fit it.",
                f"Give a kernel {list(self.kernel_shape)}, and any bias [1, {self.out_channels}].",
                self._get_name(),
            )
        if forward_ad._current_level >= 0:
            functions.refuse_tangents(weight, bias)
        return in_compute_type(features, weight, self._get_name)

    def extra_repr(self) -> str:
        groups = f", groups={self.groups}" if self.groups > 1 else ""
        return f"in={self.in_channels}, out={self.out_channels}, {super().extra_repr()}{groups}"


class _Convolution(MinkowskiConvolutionBase):
    _transposes = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
        *,
        groups: int = 1,
    ) -> None:
        shared = in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator
        super().__init__(
            *shared, self._transposes, expand_coordinates, convolution_mode, dimension, groups=groups
        )


class MinkowskiConvolution(_Convolution):
    """`out[p] = sum of in[p + offset] @ kernel[k]`, on the input's cells or, with a stride, their parents.

    With `expand_coordinates`, the cells are every `p + offset` that is a multiple of the new stride.
    """


class MinkowskiConvolutionTranspose(_Convolution):
    """`out[p + offset] += in[p] @ kernel[k]`, on the manager's cells of the finer stride.

    If it has none, or with `expand_coordinates`, the cells are every `p + offset`.
    """

    _transposes = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """A transposed convolution onto every `p + offset`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
        *,
        groups: int = 1,
    ) -> None:
        shared = in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator
        super().__init__(*shared, True, True, convolution_mode, dimension, groups=groups)


class MinkowskiChannelwiseConvolution(MinkowskiConvolutionBase):
    """A depthwise convolution. Its `kernel` is `[K, C]`."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        shared = in_channels, in_channels, kernel_size, stride, dilation, bias, kernel_generator
        super().__init__(*shared, dimension=dimension, groups=in_channels)

    def _kernel_shape(self) -> tuple[int, ...]:
        return self.kernel_generator.kernel_volume, self.in_channels

    def _fan(self, is_transpose: bool) -> int:
        return self.in_channels

    def forward(self, input: SparseTensor, coords: Any = None) -> SparseTensor:
        """The convolution of `input`. `coords` gives the output's cells."""
        return super().forward(input, coords)
