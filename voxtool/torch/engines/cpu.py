"""Layers on CPU tensors, in torch's own operations."""

from collections.abc import Callable, Iterable, Iterator, Sequence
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
    add_outer_products,
    dense_matrices,
    fewest_rows,
    fewest_summed,
    new_sums,
    padded_product,
)
from voxtool.torch.engines.table import Built, Table

Pairs = list[tuple[Tensor, Tensor]]
"""Each offset's (rows read, rows written). The rows written ascend, so none is written twice."""
_VALUES_PER_STEP = 1 << 19
"""Rows are gathered and multiplied in steps, so that the temporaries stay small, and in the cache."""
_MOST_JOINED = 1 << 20
"""The most values of a layer's pairs that are gathered all at once."""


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


class _Joined:
    """All of a table's pairs, end to end. One gather and one sum then serve a whole layer."""

    def __init__(self, table: Table) -> None:
        (self._read, self._written), self._rows = zip(*_pairs(table), strict=True), _rows(table)
        self.sizes = [each.shape[0] for each in self._read]
        self.count = sum(self.sizes)

    @cached_property
    def read(self) -> Tensor:
        return torch.cat(self._read)

    @cached_property
    def written(self) -> Tensor:
        return torch.cat(self._written)

    @cached_property
    def _bags(self) -> tuple[Tensor, Tensor]:
        """The pairs in the order of the rows that they write, and where each row's begin."""
        written = self.written.numpy()
        order = written.astype(np.min_scalar_type(self._rows)).argsort(kind="stable")
        counts = np.bincount(written, minlength=self._rows)
        return torch.from_numpy(order), torch.from_numpy(counts.cumsum() - counts)

    def sums(self, products: Tensor) -> Tensor:
        """Each row's sum of its pairs' products, offset by offset. `index_add_` takes three times as long."""
        return torch.embedding_bag(products, *self._bags)[0]


def _joined(table: Table, channels: int) -> _Joined | None:
    """None unless the pairs are so few that a call for each offset would cost more than its work."""
    if table.view is None:
        table.view = _Joined(table)
    return table.view if 0 < table.view.count * max(channels, 32) <= _MOST_JOINED else None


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
    _, groups, _, outputs = blocks.shape
    channels, direction = max(x.shape[1], groups * outputs), -1 if mirrored else 1
    each = (blocks.contiguous() if groups > 1 else dense_matrices(blocks[:, 0])).unbind()[::direction]
    if groups == 1 and outputs and (joined := _joined(table, channels)):
        return joined.sums(_joined_products(x, joined, each))
    y = x.new_zeros(_rows(table), groups * outputs)
    with torch.inference_mode():  # Each of the many small calls then skips autograd's bookkeeping.
        if groups > 1:
            for offset, read, written in _steps(table, channels):
                y.index_add_(0, written, product(torch, x.index_select(0, read), each[offset]))
        elif (fewest := fewest_rows(each[0])) <= MOST_ROWS:
            scratch = x.new_zeros(min(MOST_ROWS, _rows(table) + MOST_PADDING), x.shape[1])
            for offset, read, written in _steps(table, channels, MOST_ROWS):
                count, matrix = read.shape[0], each[offset]
                rows = torch.index_select(x, 0, read, out=scratch[:count])
                found = (
                    torch.mm(rows, matrix) if count < fewest else padded_product(scratch, 0, count, matrix)
                )
                y.index_add_(0, written, found)
        else:
            for offset, read, written in _steps(table, channels):
                y.index_add_(0, written, torch.mm(x.index_select(0, read), each[offset]))
    return y


@torch.inference_mode()
def _joined_products(x: Tensor, joined: _Joined, matrices: Sequence[Tensor]) -> Tensor:
    count, sizes, fewest, first = joined.count, joined.sizes, fewest_rows(matrices[0]), 0
    gathered, products = (
        x.new_empty(count + MOST_PADDING, x.shape[1]),
        x.new_empty(count, matrices[0].shape[1]),
    )
    if max(sizes) >= fewest:
        gathered[count:].zero_()
    parts = torch.index_select(x, 0, joined.read, out=gathered[:count]).split_with_sizes(sizes)
    for size, rows, matrix, out in zip(sizes, parts, matrices, products.split_with_sizes(sizes), strict=True):
        if fewest <= size <= MOST_ROWS:
            out.copy_(padded_product(gathered, first, size, matrix))
        elif size:
            torch.mm(rows, matrix, out=out)
        first += size
    return products


def _weight_gradient(x: Tensor, dy: Tensor, table: Table, groups: int, sums: Tensor) -> None:
    """Write `sums`, `[K, Cin / groups, Cout]`."""
    each, channels = sums.unbind(), max(x.shape[1], dy.shape[1])
    parts: Iterable[tuple[int, Tensor, Tensor]] = (
        (offset, x.index_select(0, read), dy.index_select(0, written))
        for offset, read, written in _steps(table, channels, MOST_ROWS)
    )
    if groups > 1:
        sums.zero_()
        for offset, features, gradient in parts:
            each[offset].add_(block_gradients(features, gradient, groups))
        return
    if joined := _joined(table, channels):
        rows = x.index_select(0, joined.read), dy.index_select(0, joined.written)
        parts = zip(range(len(each)), *(side.split_with_sizes(joined.sizes) for side in rows), strict=True)
    unwritten, fewest = set(range(len(each))), fewest_summed(each[0])
    for offset, features, gradient in parts:
        add_outer_products(each[offset], features, gradient, offset in unwritten, fewest)
        unwritten.discard(offset)
    for offset in unwritten:
        each[offset].zero_()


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
        sums = new_sums((len(_pairs(table)), weight.shape[-1], len(weight)), x)
        with torch.autocast("cpu", enabled=False), torch.inference_mode():
            _weight_gradient(x, dy, table, groups, sums)
        sums = sums.permute(2, 0, 1)
        return (sums.contiguous() if weight.is_contiguous() else sums).view(weight.shape).to(weight.dtype)

    def bias_gradient(self, dy: Tensor) -> Tensor:
        return dy.sum(0, dtype=torch.promote_types(dy.dtype, torch.float32))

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
