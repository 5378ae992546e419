"""Layers on CPU tensors, in torch's own operations."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from operator import le
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxtool.backends.cpu.keys import infer_extents, sort_keys
from voxtool.core.errors import DataError
from voxtool.core.geometry import Geometry, Shape
from voxtool.ops.cells import cpu as lookup
from voxtool.ops.conv.blocks import block_gradients, blocks_of, groups_of, in_bundles, product
from voxtool.ops.frames import cpu as per_frame
from voxtool.ops.points import cpu as points
from voxtool.ops.pool import Reduction
from voxtool.ops.rulebook import Level, build
from voxtool.torch.engines.products import (
    MOST_PADDING,
    MOST_ROWS,
    dense_matrices,
    gathered_product,
    suits_onednn,
)
from voxtool.torch.engines.table import Built, Table

Pairs = list[tuple[Tensor, Tensor]]
"""Each offset's (rows read, rows written). The rows written ascend, so none is written twice."""
_VALUES_PER_STEP = 1 << 19
"""Rows are gathered and multiplied in steps, so that the temporaries stay small, and in the cache."""

_FEW_PAIRS = 160
"""For an offset, on average. Below it, the calls cost more than their work."""


class _Listed(Table):
    """A table that is kept as its `Pairs`, which are all that this engine reads, and take less memory."""

    def __init__(self, pairs: Pairs, rows: int, counter: Tensor) -> None:
        self.derived, self.rows, self.counter, self.engine, self.view = pairs, rows, counter, None, None

    @cached_property
    def sources(self) -> Tensor:  # type: ignore[override]
        with torch.inference_mode(self.counter.is_inference()):
            table = np.full((len(self.derived), self.rows), -1, np.int32)
            for line, (read, written) in zip(table, self.derived, strict=True):
                line[written.numpy()] = read.numpy()
            return torch.from_numpy(table)

    def reads_per_row(self) -> Tensor:
        written = np.concatenate([rows.numpy() for _, rows in self.derived])
        return torch.from_numpy(np.bincount(written, minlength=self.rows))[:, None]

    def reordered(self, order: Sequence[int], engine: Any, counter: Tensor | None = None) -> Table:
        return _Listed([self.derived[offset] for offset in order], self.rows, self.counter[list(order)])


def _rows(table: Table) -> int:
    return table.rows if isinstance(table, _Listed) else table.sources.shape[1]


def _pairs(table: Table) -> Pairs:
    if table.derived is None:
        written = [torch.from_numpy(np.flatnonzero(line >= 0)) for line in table.sources.numpy()]
        table.derived = [(line[rows], rows) for line, rows in zip(table.sources, written, strict=True)]
    return table.derived


def _by_row_written(read: Tensor, written: Tensor) -> tuple[Tensor, Tensor]:
    rows = written.numpy()
    if (rows[1:] > rows[:-1]).all():
        return read, written
    order = sort_keys(rows.astype(np.int64))[1]
    return torch.from_numpy(read.numpy().take(order)), torch.from_numpy(rows.take(order))


def _steps(
    table: Table, channels: int, most_rows: int = _VALUES_PER_STEP
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """(offset, rows read, rows written) for all the pairs, a part of an offset at a time.

    torch scatters several times as fast by int64 as by int32.
    """
    step = min(max(_VALUES_PER_STEP // max(channels, 1), 256), most_rows)
    for offset, (read, written) in enumerate(_pairs(table)):
        if (count := read.shape[0]) > step:
            for first in range(0, count, step):
                yield offset, read[first : first + step], written[first : first + step].long()
        elif count:
            yield offset, read, written.long()


def _joined(table: Table) -> tuple[Tensor, Tensor, list[int]] | None:
    """If the offsets have few pairs: all the rows read, all those written, and each offset's number.

    One gather and one scatter then serve the whole layer, in the same order.
    """
    if table.view is None:
        read, written = zip(*_pairs(table), strict=True)
        sizes = [each.shape[0] for each in read]
        are_few = sum(sizes) <= min(_FEW_PAIRS * len(sizes), 32 * _FEW_PAIRS)
        table.view = (torch.cat(read), torch.cat(written).long(), sizes) if are_few else ()
    return table.view or None


def _widened(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def _sums(x: Tensor, table: Table) -> Tensor:
    x = _widened(x)
    y = x.new_zeros(_rows(table), x.shape[1])
    for _, read, written in _steps(table, x.shape[1]):
        y.index_add_(0, written, x.index_select(0, read))
    return y


def _blocks(weight: Tensor, dtype: torch.dtype, groups: int) -> Tensor:
    return blocks_of(_widened(weight.detach().to(dtype)).flatten(1, -2).permute(1, 2, 0), groups)


def _convolve(x: Tensor, blocks: Tensor, table: Table, mirrored: bool = False) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        convolve = partial(_convolve_blocks, table=table, mirrored=mirrored)
        return in_bundles(torch, _widened(x.detach()), blocks, convolve)


def _convolve_blocks(x: Tensor, blocks: Tensor, table: Table, mirrored: bool) -> Tensor:
    y = x.new_zeros(_rows(table), blocks.shape[1] * blocks.shape[3])
    channels, direction = max(x.shape[1], y.shape[1]), -1 if mirrored else 1
    with torch.inference_mode():  # Each of the many small calls then skips autograd's bookkeeping.
        if blocks.shape[1] > 1:
            each = blocks.contiguous().unbind()[::direction]
            for offset, read, written in _steps(table, channels):
                y.index_add_(0, written, product(torch, x.index_select(0, read), each[offset]))
            return y
        each = dense_matrices(blocks[:, 0]).unbind()[::direction]
        if joined := _joined(table):
            read, written, sizes = joined
            products = x.new_empty(len(read), y.shape[1])
            for rows, matrix, out in zip(
                x.index_select(0, read).split(sizes), each, products.split(sizes), strict=True
            ):
                torch.mm(rows, matrix, out=out)
            y.index_add_(0, written, products)
        elif suits_onednn(each[0]):
            scratch = x.new_zeros(min(MOST_ROWS, _rows(table) + MOST_PADDING), x.shape[1])
            for offset, read, written in _steps(table, channels, MOST_ROWS):
                y.index_add_(0, written, gathered_product(x, read, each[offset], scratch))
        else:
            for offset, read, written in _steps(table, channels):
                y.index_add_(0, written, torch.mm(x.index_select(0, read), each[offset]))
    return y


def _weight_gradient(x: Tensor, dy: Tensor, table: Table, groups: int, sums: Tensor) -> None:
    """Write `sums`, `[K, Cin / groups, Cout]`."""
    each = sums.unbind()
    if groups == 1 and (joined := _joined(table)):
        read, written, sizes = joined
        parts = x.index_select(0, read).T.split(sizes, 1), dy.index_select(0, written).split(sizes)
        for features, gradient, out in zip(*parts, each, strict=True):
            torch.mm(features, gradient, out=out)
        return
    sums.zero_()
    for offset, read, written in _steps(table, max(x.shape[1], dy.shape[1]), MOST_ROWS):
        features, gradient = x.index_select(0, read), dy.index_select(0, written)
        if groups == 1:
            each[offset].addmm_(features.T, gradient)
        else:
            each[offset].add_(block_gradients(features, gradient, groups))


def _with_numpy(operation: Callable[..., Any]) -> Any:
    """A method that runs an operation on tensors. NumPy has no bfloat16, so that goes through float32."""

    def as_array(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return (value.float() if value.dtype is torch.bfloat16 else value).detach().numpy()

    def method(self: Any, *arguments: Any) -> Any:
        found = operation(*map(as_array, arguments))
        first, *others = map(torch.from_numpy, found if isinstance(found, tuple) else [found])
        if getattr(arguments[0], "dtype", None) is torch.bfloat16:
            first = first.bfloat16()
        return (first, *others) if others else first

    return method


class CpuEngine:
    """The `Engine` of the CPU."""

    normalizes = has_frame_kernels = False
    find_rows, corners = _with_numpy(lookup.find_rows), _with_numpy(points.corners)
    gather_rows, scatter_rows = _with_numpy(points.gather_rows), _with_numpy(points.scatter_rows)
    reduce_frames, broadcast = _with_numpy(per_frame.pool), _with_numpy(per_frame.broadcast)
    normalize_frames = _with_numpy(per_frame.normalize)
    normalize_frames_gradients = _with_numpy(per_frame.normalize_gradients)

    def frame_rows(self, coords: Tensor, frames: int) -> Any:
        return per_frame.frame_rows(coords.numpy(), frames)

    def all_inside(self, coords: Tensor, extents: Shape) -> bool:
        rows = coords.numpy()
        return rows.min(initial=0) >= 0 and all(map(le, infer_extents(rows), extents))

    def bound_rows(self, coords: Tensor) -> tuple[list[int], list[int], bool]:
        columns = coords.numpy().T
        return [int(each.min()) for each in columns], [int(each.max()) for each in columns], False

    def level(self, coords: Tensor, extents: Shape) -> Level:
        return Level.of(coords.numpy(), extents[1:], extents[0])

    def adopt(self, previous: Any, *tensors: Tensor) -> None:
        pass

    def is_capturing(self) -> bool:
        return False

    def build(self, level: Level, geometry: Geometry, onto: Level | None = None) -> Built | None:
        try:
            book, output = build(level, geometry, "pairs", True, onto)
        except DataError:
            return None
        counter = torch.from_numpy(book.counter)
        sizes = book.counter.tolist()
        inputs, outputs = (rows.split(sizes) for rows in torch.from_numpy(book.rulebook))
        # The pairs are in the order of their input rows, so they read from the outputs as they are.
        backward = _Listed(list(zip(outputs, inputs, strict=True)), len(level.coords), counter)
        if geometry.mirrored:
            return Built(_Listed(backward.derived[::-1], backward.rows, counter))
        forward = _Listed(list(map(_by_row_written, inputs, outputs)), len(output.coords), counter)
        return Built(forward, backward, torch.from_numpy(output.coords), output)

    def convolve(self, x: Tensor, weight: Tensor, table: Table, bias: Tensor | None = None) -> Tensor:
        y = _convolve(x, _blocks(weight, x.dtype, groups_of(x.shape[1], weight.shape[-1])), table)
        return (y if bias is None else y.add_(bias)).to(x.dtype)

    def input_gradient(
        self, dy: Tensor, weight: Tensor, table: Table, mirrored: bool, groups: int = 1
    ) -> Tensor:
        blocks = _blocks(weight, dy.dtype, groups).swapaxes(2, 3)
        return _convolve(dy, blocks, table, mirrored).to(dy.dtype)

    def weight_gradient(self, x: Tensor, dy: Tensor, weight: Tensor, table: Table) -> Tensor:
        x, dy, groups = _widened(x), _widened(dy), groups_of(x.shape[1], weight.shape[-1])
        sums = x.new_empty(len(_pairs(table)), weight.shape[-1], len(weight))
        with torch.autocast("cpu", enabled=False), torch.inference_mode():
            _weight_gradient(x, dy, table, groups, sums)
        sums = sums.permute(2, 0, 1)
        return (sums.contiguous() if weight.is_contiguous() else sums).view(weight.shape).to(weight.dtype)

    def pool(self, x: Tensor, table: Table, reduction: Reduction) -> Tensor:
        if reduction in ("sum", "mean"):
            sums = _sums(x, table)
            return (sums.div_(table.reads_per_row().clamp(min=1)) if reduction == "mean" else sums).to(
                x.dtype
            )
        y = x.new_zeros(_rows(table), x.shape[1])
        if reduction != "maximum_from_zero":
            y.masked_fill_(table.reads_per_row() > 0, -torch.inf)
        for _, read, written in _steps(table, x.shape[1]):
            y.index_copy_(0, written, torch.maximum(y.index_select(0, written), x.index_select(0, read)))
        return y

    def mean_gradient(self, dy: Tensor, forward: Table, backward: Table) -> Tensor:
        return _sums(_widened(dy) / forward.reads_per_row(), backward).to(dy.dtype)

    def first_maximum_gradient(self, x: Tensor, dy: Tensor, forward: Table, backward: Table) -> Tensor:
        y, left, dx = self.pool(x, forward, "maximum"), _widened(dy).clone(), _widened(torch.zeros_like(x))
        for _, read, written in _steps(forward, x.shape[1]):
            values, waiting = x.index_select(0, read), left.index_select(0, written)
            wins = (values == y.index_select(0, written)) | values.isnan()
            dx.index_add_(0, read.long(), waiting.where(wins, 0))
            left.index_copy_(0, written, waiting.masked_fill_(wins, 0))
        return dx.to(x.dtype)

    def maximum_gradient(self, x: Tensor, y: Tensor, dy: Tensor, table: Table) -> Tensor:
        dx = _widened(torch.zeros_like(x))
        for read, written in _pairs(table):
            dx[written] += dy[read].where(x[written] == y[read], 0)
        return dx.to(x.dtype)
