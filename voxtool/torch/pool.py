"""Pooling layers. Only the cells that have a row take part."""

from math import prod

import torch
from torch import Tensor

from voxtool.core.errors import DataError, OptionError, VoxtoolError
from voxtool.core.geometry import Geometry, PerAxis
from voxtool.core.limits import MAX_OFFSETS
from voxtool.ops.pool import Reduction
from voxtool.torch.conv import FLOATS
from voxtool.torch.core import ConvAlgo, SparseConvTensor, cells_of, cells_to_read, layer_output
from voxtool.torch.fx import fx_leaf
from voxtool.torch.indices import Indices
from voxtool.torch.layer import KernelLayer, SparseModule
from voxtool.torch.sparse import functions
from voxtool.torch.sparse.wide_pool import wide_pool


class SparsePool(KernelLayer):
    """Maps features `[N, C]` to `[M, C]`, on the cells of a strided convolution."""

    true_maximum = False

    def __init__(
        self,
        ndim: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis | None = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: str | None = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
        *,
        true_maximum: bool = False,
    ) -> None:
        settings = (kernel_size, kernel_size if stride is None else stride, padding, dilation)
        algo = algo or ConvAlgo.MaskImplicitGemm
        super().__init__(ndim, settings, subm, indice_key, algo, record_voxel_count, name)
        self.true_maximum = true_maximum
        if not self._is_wide():
            self.geometry()

    @fx_leaf
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        """The pooled tensor."""
        features = input.features
        if features.dim() != 2 or features.dtype not in FLOATS:
            cause = f"The features are {features.dtype} of the shape {list(features.shape)}."
            raise DataError(cause, "Give [N, C] of a float type.", self.describe())
        if self._is_wide():
            return self._pool_wide(input)
        engine = functions.direct_engine(features)
        features, found, indices, cached = self._kernel_map(input, features, engine)
        output = functions.pool(features, self._reduction(), found, engine, self.indice_key)
        return layer_output(input, output, indices, cached)

    def _is_wide(self) -> bool:
        return prod(self.kernel_size) > MAX_OFFSETS and not self.subm

    @torch.compiler.disable
    def _pool_wide(self, x: SparseConvTensor) -> SparseConvTensor:
        """It builds no rulebook, so it stores none under an `indice_key`."""
        try:
            if functions.direct_engine(x.features) is None:
                raise OptionError(
                    f"A pool over more than {MAX_OFFSETS:,} offsets cannot be traced.",
                    "Use a global pool, or several smaller ones.",
                )
            self._check_axes(cells := cells_of(x))
            kernel, stride, padding, dilation = map(
                tuple, (self.kernel_size, self.stride, self.padding, self.dilation)
            )
            geometry = Geometry("regular", kernel, stride, padding, dilation, (0,) * self.ndim)
            features, outputs = wide_pool(x.features, cells, geometry, self._reduction())
        except VoxtoolError as error:
            raise error.at(self.describe()) from None
        self._count_voxels(outputs)
        return layer_output(x, features, Indices(None, outputs), x.indice_dict)

    def _reduction(self) -> Reduction:
        return "mean"


class SparseMaxPool(SparsePool):
    """Each window's maximum. Every input that ties for it gets the whole gradient.

    As in spconv, it never goes below 0, unless `true_maximum` is set.
    """

    def _reduction(self) -> Reduction:
        return "maximum" if self.true_maximum else "maximum_from_zero"


class SparseAvgPool(SparsePool):
    """The mean of the rows in each window."""


class _WithDims(SparsePool):
    _dims: int

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
        *,
        true_maximum: bool = False,
    ) -> None:
        settings = (kernel_size, stride, padding, dilation, indice_key, False, algo, record_voxel_count, name)
        super().__init__(self._dims, *settings, true_maximum=true_maximum)


class SparseGlobalMaxOrAvgPool(SparseModule):
    """Maps features `[N, C]` to a dense `[batch_size, C]`. A frame with no rows gives zeros."""

    def __init__(self, is_mean: bool, name: str | None = None) -> None:
        super().__init__(name)
        self.is_mean = is_mean

    @fx_leaf
    def forward(self, input: SparseConvTensor) -> Tensor:
        """Each frame's mean or maximum, over all of its rows."""
        return functions.pool_frames(input.features, cells_to_read(input), self.is_mean)


class SparseGlobalAvgPool(SparseGlobalMaxOrAvgPool):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(True, name)


class SparseGlobalMaxPool(SparseGlobalMaxOrAvgPool):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(False, name)


class SparseMaxPool1d(_WithDims, SparseMaxPool):
    _dims = 1


class SparseMaxPool2d(_WithDims, SparseMaxPool):
    _dims = 2


class SparseMaxPool3d(_WithDims, SparseMaxPool):
    _dims = 3


class SparseMaxPool4d(_WithDims, SparseMaxPool):
    _dims = 4


class SparseAvgPool1d(_WithDims, SparseAvgPool):
    _dims = 1


class SparseAvgPool2d(_WithDims, SparseAvgPool):
    _dims = 2


class SparseAvgPool3d(_WithDims, SparseAvgPool):
    _dims = 3


class SparseAvgPool4d(_WithDims, SparseAvgPool):
    _dims = 4
