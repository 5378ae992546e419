"""Residual blocks with squeeze and excitation."""

from typing import Any

from torch import nn

from voxtool.minkowski.frames import MinkowskiBroadcastMultiplication, MinkowskiGlobalPooling
from voxtool.minkowski.modules.resnet_block import BasicBlock, Bottleneck, _Residual
from voxtool.minkowski.pointwise import MinkowskiLinear, MinkowskiReLU, MinkowskiSigmoid
from voxtool.minkowski.tensor import SparseTensor


class SELayer(nn.Module):
    """Scales each channel of a frame by a gate, which it computes from the frame's means, in any `D`."""

    def __init__(self, channel: int, reduction: int = 16, D: int = -1) -> None:
        super().__init__()
        narrow = channel // reduction
        squeeze, excite = MinkowskiLinear(channel, narrow), MinkowskiLinear(narrow, channel)
        self.fc = nn.Sequential(squeeze, MinkowskiReLU(inplace=True), excite, MinkowskiSigmoid())
        self.pooling, self.broadcast_mul = MinkowskiGlobalPooling(), MinkowskiBroadcastMultiplication()

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self.broadcast_mul(x, self.fc(self.pooling(x)))


class _Excited(_Residual):
    def _add_gate(self, planes: int, reduction: int) -> None:
        self.se = SELayer(planes * self.expansion, reduction)

    def _branch(self, x: SparseTensor) -> SparseTensor:
        return self.se(super()._branch(x))


class SEBasicBlock(_Excited, BasicBlock):
    """A `BasicBlock` whose branch ends in an `SELayer`."""

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        reduction: int = 16,
        D: int = -1,
    ) -> None:
        super().__init__(inplanes, planes, stride, dilation, downsample, dimension=D)
        self._add_gate(planes, reduction)


class SEBottleneck(_Excited, Bottleneck):
    """A `Bottleneck` whose branch ends in an `SELayer`."""

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        D: int = 3,
        reduction: int = 16,
    ) -> None:
        super().__init__(inplanes, planes, stride, dilation, downsample, dimension=D)
        self._add_gate(planes, reduction)
