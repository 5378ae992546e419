"""Pooling layers. Only the cells that have a row take part."""

import torch
from torch import Tensor

from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import PerAxis
from voxtool.torch import watching
from voxtool.torch.autograd import Pool
from voxtool.torch.conv import FLOATS
from voxtool.torch.core import ConvAlgo, SparseConvTensor, check_row_counts, on_rows, rows_of
from voxtool.torch.engines import engine_for
from voxtool.torch.layer import KernelLayer, SparseModule
from voxtool.torch.rulebooks.routes import Route


class SparsePool(KernelLayer):
    """Maps features `[N, C]` to `[M, C]`, on the cells of a strided convolution."""

    largest: bool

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
    ) -> None:
        settings = (kernel_size, kernel_size if stride is None else stride, padding, dilation)
        algo = algo or ConvAlgo.MaskImplicitGemm
        super().__init__(ndim, settings, subm, indice_key, algo, record_voxel_count, name)
        self.geometry()

    @torch.compiler.disable
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        """The pooled tensor."""
        if watching.thread.watcher:
            return watching.watch(self, input, lambda: self.forward(input))
        features = input.features
        if features.dim() != 2 or features.dtype not in FLOATS:
            cause = f"The features are {features.dtype} of the shape {list(features.shape)}."
            raise DataError(cause, "Give [N, C] of a float type.", self.describe())
        route, rows, books = self._route(input, engine_for(features))
        if self.subm and rows.repeats:
            raise OptionError(
                "subm=True pooling does not take repeated cells.", "Merge them first.", self.describe()
            )
        return on_rows(input, pooled(features, route, self.largest), rows, books)


def pooled(features: Tensor, route: Route, largest: bool) -> Tensor:
    """The maximum, or else the mean, of the rows that each output reads."""
    result = Pool.apply(features.contiguous(), route, largest)
    return result if largest else (result / (route.forward.sources >= 0).sum(0)[:, None]).to(features.dtype)


class SparseMaxPool(SparsePool):
    """Each window's maximum. As in spconv, every input that ties for it gets the whole gradient."""

    largest = True


class SparseAvgPool(SparsePool):
    """The mean of the rows in each window."""

    largest = False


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
    ) -> None:
        settings = (kernel_size, stride, padding, dilation)
        super().__init__(self._dims, *settings, indice_key, False, algo, record_voxel_count, name)


class SparseGlobalMaxOrAvgPool(SparseModule):
    """Maps features `[N, C]` to a dense `[batch_size, C]`. A frame with no rows gives zeros."""

    def __init__(self, is_mean: bool, name: str | None = None) -> None:
        super().__init__(name)
        self.is_mean = is_mean

    @torch.compiler.disable
    def forward(self, input: SparseConvTensor) -> Tensor:
        """Each frame's mean or maximum, over all of its rows."""
        if watching.thread.watcher:
            return watching.watch(self, input, lambda: self.forward(input))
        features, rows = input.features, rows_of(input)
        check_row_counts(features, rows)
        rows.check(engine_for(features))
        frame_of = rows.coords[:, 0]
        sizes = frame_of.bincount(minlength=input.batch_size).tolist()
        frames = features[frame_of.argsort(stable=True)].split(sizes)
        reduce = torch.mean if self.is_mean else torch.amax
        return torch.stack(
            [reduce(frame, 0) if len(frame) else frame.sum(0, dtype=frame.dtype) for frame in frames]
        )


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
