"""Convolution layers."""

from collections.abc import Callable
from math import prod, sqrt
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import Geometry, PerAxis, per_axis
from voxtool.core.limits import MAX_DIMS
from voxtool.ops.conv.blocks import checked_groups
from voxtool.torch.activation import Activation, activated, activation_name
from voxtool.torch.core import ConvAlgo, SparseConvTensor, layer_output, with_cells
from voxtool.torch.engines import Engine, live_layers
from voxtool.torch.fx import fx_leaf
from voxtool.torch.layer import KernelLayer
from voxtool.torch.sparse import functions
from voxtool.torch.sparse.frames import FLOATS as FLOATS

_NO_ACTIVATION = Activation.None_
_CENTRES = {dims: Geometry.create(dims, 1, subm=True) for dims in range(1, MAX_DIMS + 1)}
"""The kernels through which each row reads only itself."""


def refuse_int8() -> NoReturn:
    """For whatever asks for spconv's quantized layers."""
    raise OptionError("int8 is not supported.", "Use float16 or bfloat16, with no scales.")


def in_compute_type(features: Tensor, weight: Tensor, place: Callable[[], str] = str) -> Tensor:
    """The features in the type to convolve in. `place` names the layer in an error."""
    dtype, device = features.dtype, features.device
    kind = "cuda" if features.is_cuda else device.type  # The second is slow.
    cast = torch.is_autocast_enabled(kind) and torch.float64 not in (dtype, weight.dtype)
    if dtype not in FLOATS or weight.device != device or not (cast or dtype == weight.dtype):
        if {dtype, weight.dtype} & {torch.int8, torch.qint8}:
            refuse_int8()
        raise DataError(
            f"The features are {dtype} on {device}, and the weight is {weight.dtype} on {weight.device}.",
            "Give both one float type and one device, or use autocast.",
            place(),
        )
    if cast and dtype != (wanted := torch.get_autocast_dtype(kind)):
        return features.to(wanted)
    return features


class SparseConvolution(KernelLayer):
    """The base of every convolution layer. It maps features `[N, Cin]` to `[M, Cout]`.

    `weight` is `[Cout, *kernel_size, Cin / groups]`. As in spconv, a 1x1 layer with stride 1 and one group
    reads that memory as a `[Cin, Cout]` matrix, and a submanifold layer ignores `stride` and `padding`.
    `algo`, `fp32_accum` and `large_kernel_fast_algo` choose among spconv's kernels, and change nothing here:
    sums are always in float32 or float64.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: PerAxis = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        act_type: Any = Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings, counted = (kernel_size, stride, padding, dilation), record_voxel_count and not inverse
        super().__init__(ndim, settings, subm, indice_key, algo or ConvAlgo.MaskImplicitGemm, counted, name)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.transposed, self.inverse, self.fp32_accum = transposed, inverse, fp32_accum
        self.output_padding = list(per_axis("output_padding", output_padding, ndim, 0))
        self.act_type, self.act_alpha, self.act_beta = act_type, act_alpha, act_beta
        self.conv1x1 = prod(self.kernel_size) == 1 and (subm or prod(self.stride) == 1)
        self._check_options()
        self.weight_shape = [out_channels, *self.kernel_size, in_channels // self.groups]
        self.weight = nn.Parameter(torch.empty(self.weight_shape, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None)
        if counted and not subm:
            self.to(self.weight.device)  # Moves the count's buffer.
        self.reset_parameters()
        live_layers.add(self)

    def _check_options(self) -> None:
        if min(self.in_channels, self.out_channels) < 1:
            raise OptionError(
                "in_channels and out_channels must be at least 1.", "Give the features' widths."
            )
        self.groups = checked_groups(self.groups, self.in_channels, self.out_channels)
        if any(self.output_padding) and (self.conv1x1 or not self.transposed):
            raise OptionError("output_padding needs a transposed layer that is not 1x1.", "Leave it out.")
        if self.conv1x1 and not self.subm and any(self.padding):
            raise OptionError("A 1x1 layer with stride 1 takes no padding.", "Leave it out.")
        activation_name(self.act_type)
        self.geometry()

    def reset_parameters(self) -> None:
        """Draw the weight and the bias as spconv does, so that one seed gives both the same model."""
        fan_in = self.in_channels // self.groups * self.count_offsets()
        bound = sqrt(3) * (nn.init.calculate_gain("leaky_relu", sqrt(5)) / sqrt(fan_in))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -1 / sqrt(fan_in), 1 / sqrt(fan_in))

    def is_inverseable(self) -> bool:
        """Whether an inverse layer can undo this one."""
        return self.indice_key is not None and not self.subm

    @fx_leaf
    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        """The convolution of `input`, plus the features of `add_input`, then any `act_type`."""
        weight, bias = self._weight_and_bias()
        return self._conv_forward(
            self.training, input, weight, bias, add_input, act_type=self.act_type, act_alpha=self.act_alpha
        )

    def _weight_and_bias(self) -> tuple[Any, Any]:
        """A module finds a parameter only after failing to find an attribute, which is slow."""
        own = self._parameters
        return (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (self.weight, self.bias)

    def _conv_forward(
        self,
        training: bool,
        input: SparseConvTensor,
        weight: Tensor,
        bias: Tensor | None,
        add_input: SparseConvTensor | None = None,
        channel_scale: Tensor | None = None,
        output_scale: float | None = None,
        name: str | None = None,
        sparse_unique_name: str = "",
        act_type: Any = Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
    ) -> SparseConvTensor:
        """`forward` with any weight and bias. Subclasses call or replace it, as in spconv."""
        if channel_scale is not None or output_scale is not None:
            refuse_int8()
        output = self._convolve(input, weight, bias)
        if add_input is not None:
            output = output + add_input
        if act_type is not _NO_ACTIVATION and activation_name(act_type) != "None_":
            output = output.replace_feature(activated(output.features, act_type, act_alpha))
        return output

    def _convolve(self, x: SparseConvTensor, weight: Tensor, bias: Tensor | None) -> SparseConvTensor:
        features, weight = self._operands(x, weight, bias)
        engine = functions.direct_engine(features)
        if self.conv1x1:
            if not (self.inverse and self.indice_key in x.indice_dict):
                return self._convolve_each_row(x, features, weight, bias, engine)
            if self.groups == 1:
                weight = weight.view(self.in_channels, self.out_channels).T.contiguous().view(weight.shape)
        features, found, indices, cached = self._kernel_map(x, features, engine)
        output = functions.convolve(features, weight, bias, found, engine, self.indice_key)
        return layer_output(x, output, indices, cached)

    def _convolve_each_row(
        self,
        x: SparseConvTensor,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        engine: Engine | None,
    ) -> SparseConvTensor:
        """A 1x1 layer with stride 1."""
        indices = with_cells(x, engine)
        cells = indices.cells
        assert cells is not None
        if self.groups > 1:
            self._check_axes(cells)
            functions.check_rows(features, cells, engine)
            found = functions.submanifold(cells, _CENTRES[self.ndim], engine)
            product = functions.convolve(features, weight, bias, found, engine, None)
        else:
            if engine is not None:
                cells.check_inside(engine)
            matrix = weight.view(self.in_channels, self.out_channels)
            product = features @ matrix if bias is None else torch.addmm(bias, features, matrix)
        return layer_output(x, product, indices, x.indice_dict)

    def _operands(self, x: SparseConvTensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The features, in the type to compute in, and the weight: both checked and contiguous."""
        if not isinstance(x, SparseConvTensor):
            kind = f"{type(x).__module__}.{type(x).__name__}"
            raise DataError(
                f"The input is a {kind}.", "Give voxtool.torch's SparseConvTensor.", self.describe()
            )
        features, size = x._features, x._features.shape
        (outputs, *kernel, inputs), groups = weight.shape, self.groups
        if kernel != [*self.kernel_size] or (bias is not None and bias.shape != (outputs,)):
            sizes = ", ".join(map(str, ["Cout", *self.kernel_size, "Cin" if groups == 1 else "Cin / groups"]))
            raise DataError(
                f"The weight has the shape {list(weight.shape)}, which the kernel or the bias does not fit.",
                f"Give a weight [{sizes}], and any bias [Cout].",
                self.describe(),
            )
        if outputs % groups:
            raise DataError(
                f"The weight's {outputs:,} output channels do not split into {groups:,} groups.",
                "Give each group as many.",
                self.describe(),
            )
        if len(size) != 2 or size[1] != inputs * groups:
            raise DataError(
                f"The features have the shape {list(size)}, not [N, {inputs * groups}].",
                "Give the layer as many in_channels as the features have.",
                self.describe(),
            )
        features = in_compute_type(features, weight, self.describe)
        if forward_ad._current_level >= 0:
            functions.refuse_tangents(weight, bias)
        return features.contiguous(), weight.contiguous()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Adds a hint to torch's error for a weight in an older layout. mmdetection3d converts it instead."""
        errors, weight = args[-1], state_dict.get(prefix + "weight")
        known = len(errors)
        super()._load_from_state_dict(state_dict, prefix, *args)
        if len(errors) == known or not isinstance(weight, Tensor):
            return
        dims, channels = self.ndim, (self.in_channels // self.groups, self.out_channels)
        layouts = ("1.x, [*kernel, Cin, Cout]", dims + 1, dims), ("2.1, [*kernel, Cout, Cin]", dims, dims + 1)
        for (layout, first, last), sizes in zip(layouts, (channels, channels[::-1]), strict=True):
            if weight.shape == (*self.kernel_size, *sizes):
                errors.append(
                    f"{prefix}weight fits the layout of spconv {layout}. If that saved it, convert it with "
                    f"weight.permute{(first, *range(dims), last)}."
                )

    def count_offsets(self) -> int:
        """The kernel's volume."""
        return prod(self.kernel_size)

    def extra_repr(self) -> str:
        settings = super().extra_repr() + (f", groups={self.groups}" if self.groups > 1 else "")
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"


class _Strided(SparseConvolution):
    _dims: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        shared = (in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        super().__init__(
            self._dims,
            *shared,
            transposed=self.transposed,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count,
            name=name,
        )


class _Transposed(_Strided):
    transposed = True


class _Submanifold(SparseConvolution):
    _dims: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        shared = (in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        super().__init__(
            self._dims, *shared, subm=True, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name
        )


class _Inverse(SparseConvolution):
    _dims: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: str,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        *,
        groups: int = 1,
    ) -> None:
        shared = (in_channels, out_channels, kernel_size)
        super().__init__(
            self._dims,
            *shared,
            groups=groups,
            bias=bias,
            inverse=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


class SubMConv1d(_Submanifold):
    _dims = 1


class SubMConv2d(_Submanifold):
    _dims = 2


class SubMConv3d(_Submanifold):
    _dims = 3


class SubMConv4d(_Submanifold):
    _dims = 4


class SparseConv1d(_Strided):
    _dims = 1


class SparseConv2d(_Strided):
    _dims = 2


class SparseConv3d(_Strided):
    _dims = 3


class SparseConv4d(_Strided):
    _dims = 4


class SparseConvTranspose1d(_Transposed):
    _dims = 1


class SparseConvTranspose2d(_Transposed):
    _dims = 2


class SparseConvTranspose3d(_Transposed):
    _dims = 3


class SparseConvTranspose4d(_Transposed):
    _dims = 4


class SparseInverseConv1d(_Inverse):
    _dims = 1


class SparseInverseConv2d(_Inverse):
    _dims = 2


class SparseInverseConv3d(_Inverse):
    _dims = 3


class SparseInverseConv4d(_Inverse):
    _dims = 4
