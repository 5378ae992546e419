"""What convolution and pooling layers share: finding their output cells and their kernel map."""

from copy import copy
from typing import Any

from torch import Tensor, nn

from voxtool.core.errors import DataError, VoxtoolError
from voxtool.minkowski.kernels import Kernel, KernelGenerator
from voxtool.minkowski.manager import CoordinateMapKey
from voxtool.minkowski.maps import CoordinateMap, Link
from voxtool.minkowski.rows import check_row_count, check_tensor
from voxtool.minkowski.tensor import SparseTensor
from voxtool.torch.engines import Engine
from voxtool.torch.sparse import functions


class MinkowskiModuleBase(nn.Module):
    """The base of the layers, by which projects recognise them."""


class KernelLayer(MinkowskiModuleBase):
    """A layer that slides a kernel over the cells."""

    _given_stride = 1
    """The tensor stride of an output whose cells are given as a plain tensor, unless the layer expands."""

    def __init__(self, generator: KernelGenerator, is_transpose: bool, expand_coordinates: bool) -> None:
        super().__init__()
        self.kernel_generator = copy(generator)  # Other layers may share the one that was given.
        self.kernel_generator.expand_coordinates = bool(expand_coordinates)
        self.dimension, self.is_transpose = generator.dimension, is_transpose

    def _check(self, x: SparseTensor) -> None:
        check_tensor(x, SparseTensor, self)
        if len(x._map.stride) != self.dimension:
            cause = f"The input has {x.D} spatial axes, but the layer's dimension is {self.dimension}."
            raise DataError(cause, "Make them equal.", type(self).__name__)

    def _route(
        self, x: SparseTensor, coordinates: Any, kernel: Kernel, engine: Engine | None
    ) -> tuple[CoordinateMap, Link]:
        manager, source = x._manager, x._map
        try:
            if engine is not None and x._F.shape[0] != source.cells.coords.shape[0]:
                check_row_count(x._F, source.cells.coords)
            if coordinates is None:
                target, link = manager.route(
                    source, kernel, self.is_transpose, self.kernel_generator.expand_coordinates, engine
                )
            else:
                target = self._given(x, coordinates, kernel)
                kernel = self._kernel_onto(x, target, isinstance(coordinates, Tensor))
                link = manager.link(source, target, kernel, self.is_transpose, engine)
        except VoxtoolError as error:
            raise error.at(type(self).__name__) from None
        if engine is None:
            functions.expect_rows(target.cells.coords, self.training)
        return target, link

    def _given(self, x: SparseTensor, coordinates: Any, kernel: Kernel) -> CoordinateMap:
        if isinstance(coordinates, SparseTensor):
            x.check_manager(coordinates)
            return coordinates._map
        if isinstance(coordinates, CoordinateMapKey):
            return x._manager.find(coordinates)
        if not isinstance(coordinates, Tensor):
            raise DataError(
                f"coordinates is a {type(coordinates).__name__}.",
                "Give a tensor of cells, a SparseTensor or a CoordinateMapKey.",
            )
        stride = (1 if self.kernel_generator.expand_coordinates else self._given_stride,) * self.dimension
        if self.is_transpose:
            stride = x._manager.stride_after(x._map, kernel, True)
        return x._manager.insert(coordinates.to(x.device), stride)[0]

    def _kernel_onto(self, x: SparseTensor, target: CoordinateMap, is_plain: bool) -> Kernel:
        """The kernel for given cells. Those of a plain tensor came with no tensor stride."""
        return self.kernel_generator.kernel

    def extra_repr(self) -> str:
        return self.kernel_generator.describe()
