"""What an `indice_key` names."""

from dataclasses import replace
from functools import cached_property, lru_cache

from torch import Tensor

from voxtool.core.geometry import Geometry, Shape
from voxtool.torch.rulebooks.routes import Route
from voxtool.torch.rulebooks.rows import GridRows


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


class Book:
    """A value of `SparseConvTensor.indice_dict`: one layer's rulebook, with spconv's names for its parts."""

    def __init__(self, geometry: Geometry, source: GridRows, route: Route, target: GridRows) -> None:
        self.geometry, self.source, self.route, self.target = geometry, source, route, target

    @cached_property
    def inverse(self) -> Route:
        """The route of the inverse layer."""
        return self.route.inverse()

    is_subm = property(lambda self: self.geometry.mode == "submanifold")
    ksize = property(lambda self: list(self.geometry.kernel))
    stride = property(lambda self: list(self.geometry.stride))
    padding = property(lambda self: list(self.geometry.padding))
    dilation = property(lambda self: list(self.geometry.dilation))
    spatial_shape = property(lambda self: list(self.source.shape))
    out_spatial_shape = property(lambda self: list(self.target.shape))
    indices = property(lambda self: self.source.pristine().indices())
    out_indices = property(lambda self: self.target.pristine().indices())

    @property
    def pair_fwd(self) -> Tensor:
        """A copy of the int32 `[K, outputs]` table of the input row that each output reads, or -1."""
        return self.route.forward.sources.clone()
