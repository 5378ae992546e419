"""Operators that look rows up, and move features between points and cells.

No model calls these often, so eager code calls the operators too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxtool.core.errors import DataError, LimitError
from voxtool.torch.engines import engine_for
from voxtool.torch.sparse.frames import check_floats
from voxtool.torch.sparse.operators import cells_behind, define, new_size


@define("(Tensor coords, SymInt[] extents, str cause, str remedy) -> (Tensor, Tensor)")
def first_seen(coords: Tensor, extents: Sequence[int], cause: str, remedy: str) -> tuple[Tensor, Tensor]:
    """See `Repeats.first_seen`. The texts are the error for a row outside the grid."""
    cells = cells_behind(coords, extents)
    try:
        cells.check(engine_for(coords))
    except DataError:
        raise LimitError(cause, remedy) from None
    if cells.repeats:
        first_rows, cell_of = cells.repeats.first_seen()
        return first_rows.clone(memory_format=torch.contiguous_format), cell_of
    return (every_row := torch.arange(len(coords), device=coords.device)), every_row.clone()


@first_seen.register_fake
def _(coords: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(coords.new_empty(size, dtype=torch.int64) for size in (new_size(), coords.shape[0]))


@define("(Tensor mask, SymInt rows) -> Tensor")
def pruning(mask: Tensor, rows: int) -> Tensor:
    """int64: where a mask of so many rows is true."""
    if len(mask) != rows:
        raise DataError(f"The mask has {len(mask):,} values for {rows:,} rows.", "Give one for each.")
    return mask.nonzero().view(-1).clone()


pruning.register_fake(lambda mask, rows: mask.new_empty(new_size(), dtype=torch.int64))


@define("(Tensor coords, SymInt[] extents, Tensor wanted) -> Tensor")
def find_rows(coords: Tensor, extents: Sequence[int], wanted: Tensor) -> Tensor:
    """int32 `[Q]`: the row of each of the int32 cells `wanted`, or -1. No row of `coords` repeats."""
    if not (len(coords) and len(wanted)):
        return wanted.new_full((len(wanted),), -1)
    engine = engine_for(coords)
    return engine.find_rows(cells_behind(coords, extents).level(engine), wanted.contiguous())


find_rows.register_fake(lambda coords, extents, wanted: wanted.new_empty(wanted.shape[0]))


@define("(Tensor coords, SymInt[] extents, Tensor positions) -> (Tensor, Tensor)")
def corners(coords: Tensor, extents: Sequence[int], positions: Tensor) -> tuple[Tensor, Tensor]:
    """`[2^D, Q]`: the int32 rows around each of the positions `[Q, 1 + D]`, or -1, and their weights."""
    if not (len(coords) and len(positions)):
        rows, weights = _corner_tensors(coords, extents, positions)
        return rows.fill_(-1), weights.zero_()
    engine = engine_for(coords)
    return engine.corners(cells_behind(coords, extents).level(engine), positions.contiguous())


def _corner_tensors(coords: Tensor, extents: Sequence[int], positions: Tensor) -> tuple[Tensor, Tensor]:
    shape = 2 ** (len(extents) - 1), positions.shape[0]
    return coords.new_empty(shape), positions.new_empty(shape)


corners.register_fake(_corner_tensors)


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if each is None else each.resolve_neg().contiguous() for each in tensors]


@define("(Tensor features, Tensor rows, Tensor? weights) -> Tensor")
def gather_rows(features: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    """`[Q, C]`: the weighted sums of the features at int32 `rows`, `[Q]` or `[K, Q]`. -1 adds nothing."""
    check_floats(features)
    if not (features.numel() and rows.numel()):
        return features.new_zeros(rows.shape[-1], features.shape[1])
    return engine_for(features).gather_rows(*_contiguous(features, rows, weights))


gather_rows.register_fake(lambda features, rows, _: features.new_empty(rows.shape[-1], features.shape[1]))


@define("(Tensor values, Tensor rows, SymInt count, Tensor? weights, str reduce) -> Tensor")
def scatter_rows(values: Tensor, rows: Tensor, count: int, weights: Tensor | None, reduce: str) -> Tensor:
    """`[count, C]`: the `sum`, `mean` or `max` of the values that go to each row, or zeros.

    The sum is the transpose of `gather_rows`. The others take `rows` `[Q]`, and no weights.
    """
    check_floats(values)
    if not (values.numel() and count):
        return values.new_zeros(count, values.shape[1])
    values, rows, weights = _contiguous(values, rows, weights)
    return engine_for(values).scatter_rows(values, rows, count, weights, reduce)


scatter_rows.register_fake(lambda values, rows, count, *_: values.new_empty(count, values.shape[1]))


def _keep_gathering(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])
    ctx.count = inputs[0].shape[0]


def _gathering_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights = ctx.saved_tensors
    return scatter_rows(dy, rows, ctx.count, weights, "sum"), None, None


gather_rows.register_autograd(_gathering_gradients, setup_context=_keep_gathering)


def _keep_scattering(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, rows, _, weights, ctx.reduce = inputs
    ctx.save_for_backward(rows, weights, values if ctx.reduce == "max" else None)


def _scattering_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """Of the values that tie for a maximum, the first gets its gradient."""
    (rows, weights, values), count = ctx.saved_tensors, dy.shape[0]
    if ctx.reduce == "mean":
        sizes = rows.new_zeros(count + 1).index_add(0, rows + 1, torch.ones_like(rows))
        weights = 1 / sizes[rows + 1].double()
    dx = gather_rows(dy, rows, weights)
    if ctx.reduce == "max":
        maxima = gather_rows(scatter_rows(values.detach(), rows, count, None, "max"), rows, None)
        numbers = torch.arange(total := rows.shape[0], device=rows.device)[:, None]
        candidates, places = (
            numbers.where(values == maxima, total),
            (rows + 1).long()[:, None].expand_as(values),
        )
        winners = candidates.new_full((count + 1, dy.shape[1]), total).scatter_reduce(
            0, places, candidates, "amin"
        )
        dx = dx.where(winners.gather(0, places) == numbers, 0)
    return dx, None, None, None, None


scatter_rows.register_autograd(_scattering_gradients, setup_context=_keep_scattering)
