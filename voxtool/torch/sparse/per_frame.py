"""Operators between rows and their frames: sums, broadcasts and instance norm. Eager code calls them too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxtool.core.errors import DataError
from voxtool.torch.engines import Engine, engine_for
from voxtool.torch.sparse.cells import check_row_counts
from voxtool.torch.sparse.operators import cells_behind, define

_CELLS = "Tensor coords, SymInt[] extents"


def _operands(features: Tensor, coords: Tensor, extents: Sequence[int]) -> tuple[Engine, Tensor, Any]:
    """The engine, the features as it takes them, and its rows by frame."""
    engine = engine_for(features)
    return engine, features.resolve_neg().contiguous(), cells_behind(coords, extents).by_frame(engine)


def _check(features: Tensor, coords: Tensor, *per_channel: Tensor) -> None:
    check_row_counts(features, len(coords))
    for each in per_channel:
        if each.shape[-1] != features.shape[1] or each.device != features.device:
            raise DataError(
                f"The features have {features.shape[1]} channels on {features.device}, but the layer's other "
                f"tensor has {each.shape[-1]} on {each.device}.",
                "Give both one width and one device.",
            )


@define(f"(Tensor features, {_CELLS}) -> Tensor")
def sum_frames(features: Tensor, coords: Tensor, extents: Sequence[int]) -> Tensor:
    """`[B, C]`: each frame's sum."""
    _check(features, coords)
    if not features.numel():
        return features.new_zeros(extents[0], features.shape[1])
    engine, features, rows = _operands(features, coords, extents)
    return engine.reduce_frames(features, rows, "sum")


sum_frames.register_fake(lambda features, coords, extents: features.new_empty(extents[0], features.shape[1]))


def _keep_cells(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.extents = inputs[2]


def _sum_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (coords,) = ctx.saved_tensors
    return broadcast(dy.new_zeros(coords.shape[0], dy.shape[1]), dy, coords, ctx.extents, "add"), None, None


sum_frames.register_autograd(_sum_gradients, setup_context=_keep_cells)


@define(f"(Tensor features, Tensor per_frame, {_CELLS}, str operation) -> Tensor")
def broadcast(
    features: Tensor, per_frame: Tensor, coords: Tensor, extents: Sequence[int], operation: str
) -> Tensor:
    """Each row, with its frame's row of `[B, C]` of the same type. `operation` is `add` or `multiply`."""
    _check(features, coords, per_frame)
    if not features.numel():
        return features.new_empty(features.shape)
    engine, features, rows = _operands(features, coords, extents)
    return engine.broadcast(features, rows, per_frame.resolve_neg().contiguous(), operation)


broadcast.register_fake(lambda features, *_: features.new_empty(features.shape))


def _keep_broadcast(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, per_frame, coords, ctx.extents, ctx.operation = inputs
    ctx.save_for_backward(coords, *((features, per_frame) if ctx.operation == "multiply" else ()))


def _broadcast_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    coords, *factors = ctx.saved_tensors
    dx = broadcast(dy, factors[1], coords, ctx.extents, "multiply") if factors else dy
    return dx, sum_frames(dy * factors[0] if factors else dy, coords, ctx.extents), None, None, None


broadcast.register_autograd(_broadcast_gradients, setup_context=_keep_broadcast)


@define(f"(Tensor features, {_CELLS}, Tensor weight, Tensor bias, float epsilon) -> (Tensor, Tensor)")
def instance_norm(
    features: Tensor, coords: Tensor, extents: Sequence[int], weight: Tensor, bias: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The result, and statistics for its gradients. `weight` and `bias` are `[C]`, in the sums' type."""
    _check(features, coords, weight, bias)
    if not features.numel():
        return _norm_results(features, coords, extents, weight)
    engine, features, rows = _operands(features, coords, extents)
    return engine.normalize_frames(features, rows, weight.contiguous(), bias.contiguous(), epsilon)


def _norm_results(features: Tensor, coords: Tensor, extents: Sequence[int], weight: Tensor, *_: Any) -> Any:
    return features.new_empty(features.shape), weight.new_empty(extents[0], 2, features.shape[1])


instance_norm.register_fake(_norm_results)


@define(
    f"(Tensor features, {_CELLS}, Tensor weight, Tensor statistics, Tensor dy) -> (Tensor, Tensor, Tensor)"
)
def instance_norm_gradients(
    features: Tensor, coords: Tensor, extents: Sequence[int], weight: Tensor, statistics: Tensor, dy: Tensor
) -> tuple[Tensor, ...]:
    """Of the features, the weight and the bias."""
    if not features.numel():
        return features.new_empty(features.shape), torch.zeros_like(weight), torch.zeros_like(weight)
    engine, features, rows = _operands(features, coords, extents)
    others = (each.resolve_neg().contiguous() for each in (weight, statistics, dy))
    return engine.normalize_frames_gradients(features, rows, *others)


@instance_norm_gradients.register_fake
def _(features: Tensor, coords: Tensor, extents: Any, weight: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    return features.new_empty(features.shape), weight.new_empty(weight.shape), weight.new_empty(weight.shape)


def _keep_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    features, coords, ctx.extents, weight, *_ = inputs
    ctx.save_for_backward(features, coords, weight, output[1])


def _norm_gradients(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    features, coords, weight, statistics = ctx.saved_tensors
    dx, dweight, dbias = instance_norm_gradients(features, coords, ctx.extents, weight, statistics, dy)
    return dx, None, None, dweight, dbias, None


instance_norm.register_autograd(_norm_gradients, setup_context=_keep_norm)
