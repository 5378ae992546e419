"""Residual blocks, with the names that checkpoints have: `conv1`, `norm1` and so on."""

from typing import Any

from torch import nn

from voxtool.minkowski.convolution import MinkowskiConvolution
from voxtool.minkowski.pointwise import MinkowskiBatchNorm, MinkowskiReLU
from voxtool.minkowski.tensor import SparseTensor


class _Residual(nn.Module):
    """Convolutions with their norms, added to the input or to what `downsample` makes of it."""

    expansion: int
    _kernels: tuple[int, ...]
    """The first that is wider than 1 has the stride."""

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        widths = [inplanes, *[planes] * (len(self._kernels) - 1), planes * self.expansion]
        for number, size in enumerate(self._kernels):
            step, spacing = stride if number == self._kernels.index(3) else 1, dilation if size > 1 else 1
            layer = MinkowskiConvolution(
                widths[number], widths[number + 1], size, step, spacing, dimension=dimension
            )
            self.add_module(f"conv{number + 1}", layer)
            self.add_module(f"norm{number + 1}", MinkowskiBatchNorm(widths[number + 1], momentum=bn_momentum))
        self.relu, self.downsample = MinkowskiReLU(inplace=True), downsample

    def _branch(self, x: SparseTensor) -> SparseTensor:
        layers: Any = self._modules
        for number in range(1, len(self._kernels) + 1):
            x = layers[f"norm{number}"](layers[f"conv{number}"](layers["relu"](x) if number > 1 else x))
        return x

    def forward(self, x: SparseTensor) -> SparseTensor:
        total, shortcut = self._branch(x), self.downsample
        total += x if shortcut is None else shortcut(x)
        return self.relu(total)


class BasicBlock(_Residual):
    """Two layers of kernel 3."""

    expansion, _kernels = 1, (3, 3)


class Bottleneck(_Residual):
    """Layers of kernel 1, 3 and 1. The last gives four times `planes`."""

    expansion, _kernels = 4, (1, 3, 1)
