"""What an `indice_key` names."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from voxtool.core.errors import DataError
from voxtool.core.geometry import Geometry, Shape, check_centre
from voxtool.torch.indices import Indices, check_indices
from voxtool.torch.pair_lists import backward_table, map_of_pair_lists, map_of_table, pair_lists
from voxtool.torch.sparse.cells import Cells
from voxtool.torch.sparse.maps import KernelMap


def _uncached_geometry(
    kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, extra: Shape, subm: bool, transposed: bool
) -> Geometry:
    """The geometry that spconv computes for a layer's settings. `extra` is its output padding."""
    if subm:  # spconv ignores the stride of these.
        check_centre("submanifold", kernel)
        return Geometry.create(len(kernel), kernel, dilation=dilation, subm=True)
    geometry = Geometry.create(len(kernel), kernel, stride, padding, dilation, transposed=transposed)
    if not transposed:
        return geometry
    # spconv's transposed grid leaves no room for dilation, so the padding that matches it may be negative.
    axes = zip(extra, kernel, dilation, strict=True)
    return replace(geometry, output_padding=tuple(int(pad - (k - 1) * (d - 1)) for pad, k, d in axes))


spconv_geometry = lru_cache(maxsize=1024)(_uncached_geometry)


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
        return _uncached_geometry(*settings)
    return spconv_geometry(*settings)


@dataclass(eq=False, repr=False)
class IndiceData:
    """A value of `SparseConvTensor.indice_dict`: one layer's rulebook, as spconv's pair lists.

    Layers store a `LayerRulebook`. They also take one of these that a model made, or that spconv pickled.
    """

    out_indices: Tensor
    indices: Tensor
    indice_pairs: Tensor
    indice_pair_num: Tensor
    spatial_shape: list[int]
    out_spatial_shape: list[int]
    is_subm: bool
    algo: Any
    ksize: list[int]
    stride: list[int]
    dilation: list[int]
    padding: list[int]
    voxel_num: Any = None


@dataclass(eq=False, repr=False)
class ImplicitGemmIndiceData:
    """As `IndiceData`, with spconv's tables."""

    out_indices: Tensor
    indices: Tensor
    pair_fwd: Tensor
    pair_bwd: Tensor
    pair_mask_fwd_splits: Any
    pair_mask_bwd_splits: Any
    mask_argsort_fwd_splits: Any
    mask_argsort_bwd_splits: Any
    masks: Any
    spatial_shape: list[int]
    out_spatial_shape: list[int]
    is_subm: bool
    algo: Any
    ksize: list[int]
    stride: list[int]
    dilation: list[int]
    padding: list[int]
    in_voxel_num: Any = None
    out_voxel_num: Any = None


class LayerRulebook(IndiceData):
    """The rulebook that a layer built. Each read of its pairs, counts or tables gives a new copy."""

    def __init__(
        self, geometry: Geometry, source: Indices, kernel_map: KernelMap, target: Indices, algo: Any
    ) -> None:
        self.geometry, self.source, self.kernel_map, self.target = geometry, source, kernel_map, target
        self.algo = algo

    is_subm = property(lambda self: self.geometry.mode == "submanifold")
    ksize = property(lambda self: list(self.geometry.kernel))
    stride = property(lambda self: list(self.geometry.stride))
    padding = property(lambda self: list(self.geometry.padding))
    dilation = property(lambda self: list(self.geometry.dilation))
    spatial_shape = property(lambda self: list(self.source.cells.shape))
    out_spatial_shape = property(lambda self: list(self.target.cells.shape))
    indices = property(lambda self: self.source.unedited().lend())
    out_indices = property(lambda self: self.target.unedited().lend())
    indice_pairs = property(lambda self: pair_lists(self.kernel_map))
    indice_pair_num = property(lambda self: self.kernel_map.table.counter.clone())
    pair_fwd = property(lambda self: self.kernel_map.table.sources.clone())
    pair_bwd = property(lambda self: backward_table(self.kernel_map))


@torch.compiler.disable
def adopted(data: Any, batch_size: int, device: torch.device) -> LayerRulebook:
    """The checked rulebook of an `IndiceData` or `ImplicitGemmIndiceData` that no layer of ours built."""
    ends = []
    for indices, shape in ((data.indices, data.spatial_shape), (data.out_indices, data.out_spatial_shape)):
        check_indices(indices, shape)
        ends.append(Indices(None, Cells.copy_of(indices, (int(batch_size), *map(int, shape)), device)))
    rows = len(data.indices), len(data.out_indices)
    if hasattr(data, "pair_fwd"):
        found = map_of_table(data.pair_fwd.to(device), *rows)
    else:
        found = map_of_pair_lists(data.indice_pairs.to(device), data.indice_pair_num, *rows, data.is_subm)
    settings = map(tuple, (data.ksize, data.stride, data.padding, data.dilation))
    geometry = spconv_geometry(*settings, (), data.is_subm, False)
    if len(found.table.sources) != geometry.volume:
        raise DataError(
            f"The cached rulebook has {len(found.table.sources)} offsets, but its ksize is {data.ksize}.",
            "Give it the kernel size that its pairs were built with.",
        )
    return LayerRulebook(geometry, ends[0], found, ends[1], data.algo)
