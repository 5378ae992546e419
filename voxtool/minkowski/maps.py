"""Coordinate maps, which are sets of cells, and the kernel maps between them.

MinkowskiEngine's layers become voxtool's rulebooks here. `Link`s hold no map, so no references form a cycle.
"""

from functools import lru_cache
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxtool.core.errors import OptionError
from voxtool.core.geometry import Geometry, Shape
from voxtool.minkowski.grids import ALIGNMENT, Bounds, Grid, covering, moved
from voxtool.minkowski.kernels import Kernel, cached_positions
from voxtool.torch.engines import Engine
from voxtool.torch.sparse import functions
from voxtool.torch.sparse.cells import Cells
from voxtool.torch.sparse.maps import KernelMap

Name = tuple[Shape, str]
"""A map's tensor stride, and a word that tells it from others of that stride."""


class CoordinateMap:
    """Distinct cells. The grid's unit is the tensor stride, unless some cells are no multiples of that."""

    def __init__(self, name: Name, grid: Grid, cells: Cells, bounds: Bounds | None = None) -> None:
        self.name, self.stride, self.grid, self.cells, self.bounds = name, name[0], grid, cells, bounds
        self.root = name
        """The finest map whose parents, or their parents, these cells are."""
        self.is_stand_in = False
        """Whether a transposed layer generated them only because it found no cells to go onto."""

    @property
    def is_off_stride(self) -> bool:
        """Whether some cells may be no multiples of the tensor stride."""
        return self.grid.unit != self.stride and 0 not in self.stride

    def rows(self) -> Tensor:
        """The cells on their own grid, which may not be changed."""
        return self.cells.coords if functions.is_traced() else self.cells.readable()

    def on(self, grid: Grid) -> Cells:
        """The same rows on a grid that holds them, and whose unit divides this one's."""
        if tuple(grid) == tuple(self.grid):
            return self.cells
        scale = _ratios(self.grid.unit, grid.unit)
        axes = zip(self.grid.origin, scale, grid.origin, strict=True)
        return grid.cells(moved(self.rows(), scale, [ours * s - theirs for ours, s, theirs in axes]))

    def spacing(self, kernel: Kernel) -> Shape:
        """The distance between a kernel's taps on these cells, in the input's units."""
        if 0 in self.stride and kernel.volume > 1:
            raise OptionError(
                "The tensor stride is 0, as after global pooling or a convolution onto a tensor of "
                "coordinates, so a kernel has no neighbours.",
                "Convolve onto a SparseTensor or a CoordinateMapKey that has a tensor stride.",
            )
        return tuple([d * max(s, 1) for d, s in zip(kernel.dilation, self.stride, strict=True)])


class Link(NamedTuple):
    """A layer's kernel map, and how its offsets are ordered."""

    kernel_map: KernelMap
    in_order: bool
    """Whether they are in MinkowskiEngine's order. If not, the weights must be put into voxtool's."""
    mirrored: bool = False
    """Whether they are negated too."""

    def inverted(self) -> "Link":
        """The transposed layer's link."""
        return Link(self.kernel_map.inverted(), self.in_order)


def _link(found: KernelMap, kernel: Kernel, engine: Engine | None, mirrored: bool = False) -> Link:
    """Eager layers are bound by the host, so they reorder one table, and not every layer's weights.

    A trace keeps voxtool's order, which the frozen and saved forms of a model have.
    """
    if engine is None:
        return Link(found, False, mirrored)
    return Link(found.reordered(cached_positions(kernel, mirrored), engine), True)


_cached_geometry = lru_cache(maxsize=1024)(Geometry.create)


def _geometry(kernel: Shape, stride: Any, padding: Any, dilation: Shape, **mode: bool) -> Geometry:
    create = Geometry.create if torch.compiler.is_dynamo_compiling() else _cached_geometry
    return create(len(kernel), kernel, stride, padding, dilation, **mode)


def _ratios(numbers: Shape, units: Shape) -> Shape:
    return tuple([number // unit for number, unit in zip(numbers, units, strict=True)])


def _coarser(grid: Grid, unit: Shape) -> Grid:
    """The grid of the parents. This one starts at a multiple of their unit."""
    stride = _ratios(unit, grid.unit)
    shape = [(size + s - 1) // s for size, s in zip(grid.extents[1:], stride, strict=True)]
    return Grid(_ratios(grid.origin, stride), unit, (grid.extents[0], *shape))


def link_between(
    source: CoordinateMap, target: CoordinateMap, kernel: Kernel, spacing: Shape, engine: Engine | None
) -> Link:
    """Each cell `p` of `target` reads `source` at `p + offset * spacing`."""
    if is_submanifold(source, target, kernel):
        return submanifold_link(source, kernel, spacing, engine, False)
    if kernel.from_zero:  # It needs a tap for every cell of the grid, between the strides too.
        span = tuple([k * step for k, step in zip(kernel.size, spacing, strict=True)])
        kernel, spacing = kernel._replace(size=_ratios(span, source.grid.unit)), source.grid.unit
    unit = tuple([gcd(*each) for each in zip(source.grid.unit, target.grid.unit, spacing, strict=True)])
    fine, coarse = covering([source.grid], unit, target.grid.unit), target.grid
    if fine.starts() != coarse.starts() or fine.extents[0] != coarse.extents[0]:
        fine = covering([source.grid, coarse], unit, coarse.unit)
        coarse = _coarser(fine, coarse.unit)
    dilation = _ratios(spacing, unit)
    stride, padding = _ratios(coarse.unit, unit), kernel.padding(dilation)
    geometry = _geometry(kernel.size, stride, padding, dilation, cross=kernel.cross)
    return _link(functions.onto(source.on(fine), target.on(coarse), geometry, engine), kernel, engine)


def is_submanifold(source: CoordinateMap, target: CoordinateMap, kernel: Kernel) -> bool:
    """Whether one table serves both directions."""
    is_centred_box = not kernel.cross and not kernel.from_zero and all(k % 2 for k in kernel.size)
    return source is target and is_centred_box


def submanifold_link(
    source: CoordinateMap, kernel: Kernel, spacing: Shape, engine: Engine | None, mirrored: bool
) -> Link:
    """The link from a map to itself. The transposed layer's is `mirrored`."""
    geometry = _geometry(kernel.size, 1, 0, _ratios(spacing, source.grid.unit), subm=True)
    found = functions.submanifold(source.cells, geometry, engine)
    if engine is not None:  # Only the reordered table is kept.
        source.cells.submanifolds.clear()
    return _link(found, kernel, engine, mirrored)


def parents(
    source: CoordinateMap, name: Name, kernel: Kernel, engine: Engine | None
) -> tuple[CoordinateMap, Link | None]:
    """The cells `floor(p / s) * s`, and the kernel's link to them if it comes at no further cost."""
    unit = name[0]
    fine = covering([source.grid], source.grid.unit, unit)
    stride, dilation = _ratios(unit, fine.unit), _ratios(source.spacing(kernel), fine.unit)
    if kernel.from_zero:  # A parent rulebook would centre it.
        ones = (1,) * len(unit)
        geometry = _geometry(ones, stride, 0, ones, parents=True)
    else:
        geometry = _geometry(kernel.size, stride, 0, dilation, parents=True, cross=kernel.cross)
    found, cells = functions.strided(source.on(fine), geometry, engine)
    link = _link(found, kernel, engine) if geometry.kernel == kernel.size else None
    target = CoordinateMap(name, _coarser(fine, unit), cells)
    target.root = source.root
    return target, link


def _widened(grid: Grid, before: Shape, after: Shape) -> Grid:
    """The grid with at least so many more cells at each end, which stay aligned."""
    before, after = [tuple([-(-n // ALIGNMENT) * ALIGNMENT for n in side]) for side in (before, after)]
    origin = tuple([start - n for start, n in zip(grid.origin, before, strict=True)])
    sizes = [size + n + m for size, n, m in zip(grid.extents[1:], before, after, strict=True)]
    return Grid(origin, grid.unit, (grid.extents[0], *sizes))


def _reach(kernel: Kernel, dilation: Shape) -> tuple[Shape, Shape]:
    """How many cells the kernel reaches before its own, and after it."""
    before = kernel.padding(dilation)
    return before, tuple([(k - 1) * d - p for k, d, p in zip(kernel.size, dilation, before, strict=True)])


def expanded(source: CoordinateMap, name: Name, kernel: Kernel, engine: Engine | None) -> CoordinateMap:
    """Every `p + offset` that is a multiple of the new stride."""
    unit, dilation = name[0], _ratios(source.spacing(kernel), source.grid.unit)
    before, after = _reach(kernel, dilation)
    fine = covering([_widened(source.grid, before, after)], source.grid.unit, unit)
    geometry = _geometry(kernel.size, _ratios(unit, fine.unit), after, dilation, cross=kernel.cross)
    cells = functions.strided(source.on(fine), geometry, engine)[1]
    return CoordinateMap(name, Grid(_coarser(fine, unit).origin, unit, cells.extents), cells)


def generated(
    source: CoordinateMap, name: Name, kernel: Kernel, engine: Engine | None
) -> tuple[CoordinateMap, Link]:
    """Every `p + offset`, with the offsets in units of the new stride, and the transposed layer's link."""
    source.spacing(kernel)
    spacing = tuple([d * max(s, 1) for d, s in zip(kernel.dilation, name[0], strict=True)])
    unit = tuple([gcd(u, s) for u, s in zip(source.grid.unit, name[0], strict=True)])
    stride, dilation = _ratios(source.grid.unit, unit), _ratios(spacing, unit)
    before = kernel.padding(dilation)
    coarse = _widened(source.grid, before, before)  # The padding crops the output at both ends.
    geometry = _geometry(kernel.size, stride, before, dilation, transposed=True, cross=kernel.cross)
    found, cells = functions.strided(source.on(coarse), geometry, engine)
    origin = tuple([start * s for start, s in zip(coarse.origin, stride, strict=True)])
    return CoordinateMap(name, Grid(origin, unit, cells.extents), cells), _link(found, kernel, engine)
