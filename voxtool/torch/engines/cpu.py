"""Layers on CPU tensors, in torch's own operations."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxtool.core.errors import DataError
from voxtool.core.geometry import Geometry, Shape
from voxtool.ops.pool import Reduction
from voxtool.ops.rulebook import Level, build
from voxtool.torch.engines.table import Built, Table


def _pairs(table: Table) -> list[tuple[Tensor, Tensor]]:
    """Each offset's (rows read, rows written). No row is written twice by one offset."""
    if table.derived is None:
        written = [torch.from_numpy(np.flatnonzero(line >= 0)) for line in table.sources.numpy()]
        table.derived = [(line[rows], rows) for line, rows in zip(table.sources, written, strict=True)]
    return table.derived


def _widened(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


class CpuEngine:
    """The `Engine` of the CPU."""

    normalizes = False

    def level(self, coords: Tensor, extents: Shape) -> Level:
        return Level.of(coords.numpy(), extents[1:], extents[0])

    def adopt(self, previous: Any, *tensors: Tensor) -> None:
        pass

    def is_capturing(self) -> bool:
        return False

    def build(self, level: Level, geometry: Geometry) -> Built | None:
        try:
            book, output = build(level, geometry, "table", keep_index=True)
        except DataError:
            return None
        counter = torch.from_numpy(book.counter)
        forward = Table(torch.from_numpy(book.pair_fwd), counter)
        if output is level:
            return Built(forward)
        backward = Table(torch.from_numpy(book.pair_bwd), counter)
        return Built(forward, backward, torch.from_numpy(output.coords), output)

    def convolve(self, x: Tensor, weight: Tensor, table: Table, bias: Tensor | None = None) -> Tensor:
        y = self._products(x, weight.to(x.dtype).flatten(1, -2).permute(1, 2, 0), table)
        return (y if bias is None else y.add_(bias)).to(x.dtype)

    def input_gradient(self, dy: Tensor, weight: Tensor, table: Table, mirrored: bool) -> Tensor:
        matrices = weight.to(dy.dtype).flatten(1, -2).transpose(0, 1)
        return self._products(dy, matrices.flip(0) if mirrored else matrices, table).to(dy.dtype)

    def _products(self, x: Tensor, matrices: Tensor, table: Table) -> Tensor:
        x, matrices = _widened(x), _widened(matrices)
        y = x.new_zeros(table.sources.shape[1], matrices.shape[2])
        with torch.autocast("cpu", enabled=False):
            for (read, written), matrix in zip(_pairs(table), matrices, strict=True):
                y.index_add_(0, written, x.index_select(0, read) @ matrix)
        return y

    def weight_gradient(self, x: Tensor, dy: Tensor, weight: Tensor, table: Table) -> Tensor:
        x, dy = _widened(x), _widened(dy)
        with torch.autocast("cpu", enabled=False):
            parts = [
                dy.index_select(0, written).T @ x.index_select(0, read) for read, written in _pairs(table)
            ]
        return torch.stack(parts, 1).view(weight.shape).to(weight.dtype)

    def pool(self, x: Tensor, table: Table, reduction: Reduction) -> Tensor:
        if reduction == "mean":
            return (self.pool(x, table, "sum") / table.reads_per_row()).to(x.dtype)
        x, combine = (_widened(x), torch.add) if reduction == "sum" else (x, torch.maximum)
        y = x.new_full((table.sources.shape[1], x.shape[1]), -torch.inf if reduction == "maximum" else 0)
        for read, written in _pairs(table):
            y[written] = combine(y[written], x[read])
        return y

    def maximum_gradient(self, x: Tensor, y: Tensor, dy: Tensor, table: Table) -> Tensor:
        dx = _widened(torch.zeros_like(x))
        for read, written in _pairs(table):
            dx[written] += dy[read].where(x[written] == y[read], 0)
        return dx.to(x.dtype)
