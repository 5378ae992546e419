"""Pooling over a kernel. Only the rows that are present count, and a cell that reads none gets zeros."""

from typing import Any

from voxtool.core.errors import OptionError
from voxtool.core.geometry import PerAxis
from voxtool.minkowski.kernels import Kernel, KernelGenerator, generator_for
from voxtool.minkowski.layer import KernelLayer
from voxtool.minkowski.maps import CoordinateMap
from voxtool.minkowski.tensor import SparseTensor, on_cells
from voxtool.ops.pool import Reduction
from voxtool.torch.sparse import functions
from voxtool.torch.sparse.frames import check_floats


class MinkowskiPoolingBase(KernelLayer):
    """Where the kernel equals the stride, each cell is pooled into its parent."""

    _reduction: Reduction
    _transposes = False

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        generator = generator_for(kernel_generator, kernel_size, stride, dilation, dimension)
        if generator.expand_coordinates and not self._transposes:
            raise OptionError("Pooling does not take expand_coordinates.", "Leave it out of the generator.")
        super().__init__(generator, self._transposes, generator.expand_coordinates)

    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        """The pooled `input`. `coordinates` gives the output's cells: a tensor of them, or a key."""
        self._check(input)
        check_floats(input._F)
        engine = functions.direct_engine(input._F)
        kernel = input._manager.pooling_kernel(self.kernel_generator.kernel)
        target, link = self._route(input, coordinates, kernel, engine)
        output = functions.pool(input._F, self._reduction, link.kernel_map, engine, None)
        return on_cells(output, target, input._manager)

    def _kernel_onto(self, x: SparseTensor, target: CoordinateMap, is_plain: bool) -> Kernel:
        ends = None if is_plain else (x._map, target)
        return x._manager.pooling_kernel(self.kernel_generator.kernel, ends, self.is_transpose)


class MinkowskiAvgPooling(MinkowskiPoolingBase):
    """The mean of the rows under the kernel."""

    _reduction = "mean"


class MinkowskiSumPooling(MinkowskiPoolingBase):
    """Their sum."""

    _reduction = "sum"


class MinkowskiMaxPooling(MinkowskiPoolingBase):
    """Their maximum, which may be negative. Of rows that tie, the first gets the gradient."""

    _reduction = "first_maximum"


class MinkowskiAvgUnpooling(MinkowskiPoolingBase):
    """Each finer cell gets the mean of the rows whose kernels cover it."""

    _reduction, _transposes = "mean", True


class MinkowskiPoolingTranspose(MinkowskiPoolingBase):
    """Each finer cell gets the sum of the rows whose kernels cover it: for kernel and stride 2, one row."""

    _reduction, _transposes = "sum", True

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension)
        self.kernel_generator.expand_coordinates |= bool(expand_coordinates)
