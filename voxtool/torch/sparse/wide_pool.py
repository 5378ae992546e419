"""Pooling with more kernel offsets than a rulebook may have, as over a whole grid.

A table would have an entry for every offset of every row. This lists only the windows that each row is in.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function

from voxtool.core.geometry import Geometry, Shape
from voxtool.ops.pool import Reduction
from voxtool.ops.rulebook.level import output_extents
from voxtool.torch.engines import engine_for
from voxtool.torch.sparse.cells import Cells, check_row_counts


def wide_pool(x: Tensor, cells: Cells, geometry: Geometry, reduction: Reduction) -> tuple[Tensor, Cells]:
    """The mean or the maximum of each window that has a row, and those windows as sorted cells."""
    check_row_counts(x, len(cells.coords))
    cells.check(engine_for(x))
    extents = output_extents(geometry, cells.extents)
    rows, keys = _pairs(cells, geometry, extents)
    keys, windows, sizes = keys.unique(return_inverse=True, return_counts=True)
    coords = torch.stack(torch.unravel_index(keys, extents), 1).int()
    return _Reduce.apply(x, rows, windows, sizes, reduction), Cells.copy_of(coords, extents, x.device)


def _pairs(cells: Cells, geometry: Geometry, extents: Shape) -> tuple[Tensor, Tensor]:
    """Ascending rows, each once for every window that it is in, and the keys of those windows."""
    coords = cells.coords.long()
    rows = torch.arange(len(coords), device=coords.device)
    if cells.repeats:
        rows = rows[~cells.repeats.is_repeat]
    keys = coords[rows, 0]
    for axis, size in enumerate(extents[1:]):
        kernel, stride, padding, dilation = geometry.along(axis)
        span, places = (kernel - 1) * dilation, coords[rows, axis + 1, None] + padding
        last = (places // stride).clamp_(max=size - 1)
        windows = last - torch.arange(min(span // stride + 1, size), device=coords.device)
        distances = places - windows * stride
        pairs = ((windows >= 0) & (distances <= span) & (distances % dilation == 0)).nonzero().unbind(1)
        rows, keys = rows[pairs[0]], keys[pairs[0]] * size + windows[pairs]
    return rows, keys


def _sums(values: Tensor, sizes: Tensor) -> Tensor:
    """Of runs of rows, in float64 and in one order."""
    return torch.segment_reduce(values.double(), "sum", lengths=sizes, unsafe=True, initial=0)


class _Reduce(Function):
    """Reduces pairs of a row and a window. Each row that equals a maximum gets that maximum's gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, rows: Tensor, windows: Tensor, sizes: Tensor, reduction: Reduction
    ) -> Tensor:
        values, ctx.mean = x[rows[windows.argsort(stable=True)]], reduction == "mean"
        if not len(rows):
            y = values
        elif ctx.mean:
            y = _sums(values, sizes) / sizes[:, None]
        else:
            floor = 0 if reduction == "maximum_from_zero" else -torch.inf
            y = torch.segment_reduce(values, "max", lengths=sizes, unsafe=True, initial=floor)
        ctx.save_for_backward(x, y, rows, windows, sizes)
        return y.to(x.dtype, copy=True)  # A ReLU may overwrite the result.

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, y, rows, windows, sizes = ctx.saved_tensors
        if not len(rows):
            return torch.zeros_like(x), None, None, None, None
        shares = (
            (dy.double() / sizes[:, None])[windows]
            if ctx.mean
            else dy[windows].where(x[rows] == y[windows], 0)
        )
        return _sums(shares, rows.bincount(minlength=len(x))).to(x.dtype), None, None, None, None
