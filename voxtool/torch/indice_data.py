"""What an `indice_key` names."""

from dataclasses import astuple, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from voxtool.core.geometry import Geometry, Shape
from voxtool.torch.indices import Indices
from voxtool.torch.sparse.maps import KernelMap


@lru_cache(maxsize=1024)
def spconv_geometry(
    kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, extra: Shape, subm: bool, transposed: bool
) -> Geometry:
    """The geometry that spconv computes for a layer's settings. `extra` is its output padding."""
    if subm:  # spconv ignores the stride of these.
        return Geometry.create(len(kernel), kernel, dilation=dilation, subm=True)
    geometry = Geometry.create(len(kernel), kernel, stride, padding, dilation, transposed=transposed)
    if not transposed:
        return geometry
    # spconv's transposed grid leaves no room for dilation, so the padding that matches it may be negative.
    axes = zip(extra, kernel, dilation, strict=True)
    return replace(geometry, output_padding=tuple(int(pad - (k - 1) * (d - 1)) for pad, k, d in axes))


@torch.compiler.assume_constant_result
def _geometry_fields(*settings: Any) -> tuple[Any, ...]:
    return astuple(spconv_geometry(*settings))


def geometry_of(layer: Any) -> Geometry:
    """The geometry of one of spconv's layers or of ours, from its attributes as they are now."""
    transposed = getattr(layer, "transposed", False)
    settings = (
        tuple(layer.kernel_size),
        tuple(layer.stride),
        tuple(layer.padding),
        tuple(layer.dilation),
        tuple(layer.output_padding) if transposed else (),
        layer.subm,
        transposed,
    )
    if torch.compiler.is_dynamo_compiling():
        return Geometry(*_geometry_fields(*settings))
    return spconv_geometry(*settings)


class IndiceData:
    """A value of `SparseConvTensor.indice_dict`: one layer's rulebook, with spconv's names for its parts."""

    def __init__(self, geometry: Geometry, source: Indices, kernel_map: KernelMap, target: Indices) -> None:
        self.geometry, self.source, self.kernel_map, self.target = geometry, source, kernel_map, target

    is_subm = property(lambda self: self.geometry.mode == "submanifold")
    ksize = property(lambda self: list(self.geometry.kernel))
    stride = property(lambda self: list(self.geometry.stride))
    padding = property(lambda self: list(self.geometry.padding))
    dilation = property(lambda self: list(self.geometry.dilation))
    spatial_shape = property(lambda self: list(self.source.cells.shape))
    out_spatial_shape = property(lambda self: list(self.target.cells.shape))
    indices = property(lambda self: self.source.unedited().lend())
    out_indices = property(lambda self: self.target.unedited().lend())

    @property
    def pair_fwd(self) -> Tensor:
        """A copy of the int32 `[K, outputs]` table of the input row that each output reads, or -1."""
        return self.kernel_map.table.sources.clone()
