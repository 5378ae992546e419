"""The autograd nodes of layers that run an engine directly."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import Function

from voxtool.core.untraced import untraced
from voxtool.ops.pool import Reduction
from voxtool.torch.engines import Engine, engine_for
from voxtool.torch.sparse import frames
from voxtool.torch.sparse.cells import Cells
from voxtool.torch.sparse.maps import KernelMap
from voxtool.torch.sparse.operators import saveable

Gradients = tuple[Tensor | None, ...]


def quick_apply(node: type[Function]) -> Callable[..., Any]:
    """`node.apply`, without the microseconds that it spends on torch.func's wrappers when there are none."""
    direct = super(Function, node).apply  # type: ignore[misc]

    def apply(*arguments: Any) -> Any:
        return (node.apply if torch._C._are_functorch_transforms_active() else direct)(*arguments)

    return apply


class Final(Function):
    """A gradient that refuses to be differentiated with respect to anything that it came from."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Gradients:
        raise RuntimeError("voxtool.torch cannot differentiate twice.")


def _backward(function: Callable[..., Gradients]) -> Any:
    """Refuses second derivatives. With `once_differentiable`, `autograd.grad` would take them for zero."""

    def backward(ctx: Any, dy: Tensor) -> Gradients:
        saved = ctx.saved_tensors  # Read once: a checkpoint allows no more.
        # The gradient of `sgn`, for one, is all zeros and has no memory.
        dy = dy.new_zeros(dy.shape) if dy._is_zerotensor() else dy.contiguous()
        if not torch.is_grad_enabled():
            return function(ctx, dy, saved)
        with torch.no_grad():
            gradients = function(ctx, dy, saved)
        return tuple(None if each is None else Final.apply(each, dy, *saved) for each in gradients)

    return staticmethod(untraced(backward))


def _take_map(ctx: Any) -> KernelMap:
    """A node's map. A kept loss keeps its nodes, so this lets go of the map as torch does of tensors."""
    found = ctx.kernel_map
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        ctx.kernel_map = None
    return found


def _convolution_gradients(ctx: Any, x: Tensor, weight: Tensor, dy: Tensor, engine: Engine) -> Gradients:
    """Of the features, the weight and the bias, which are a node's first three inputs."""
    found, wanted = _take_map(ctx), ctx.needs_input_grad
    dweight = engine.weight_gradient(x, dy, weight, found.forward()) if wanted[1] else None
    dx = found.input_gradient(engine, dy, weight, ctx.channels) if wanted[0] else None
    return dx, dweight, engine.bias_gradient(dy) if wanted[2] else None


class Convolve(Function):
    """A convolution, with its bias."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, found: KernelMap, engine: Engine
    ) -> Tensor:
        ctx.kernel_map, ctx.channels = found, x.shape[1]
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return engine.convolve(x, weight, found.forward(), bias)

    @_backward
    def backward(ctx: Any, dy: Tensor, saved: tuple[Any, ...]) -> Gradients:
        x, weight = saved
        return *_convolution_gradients(ctx, x, weight, dy, engine_for(dy)), None, None


class ConvolveAndNormalize(Function):
    """A convolution, a BatchNorm in training and maybe a ReLU. With no map, `x` is already convolved."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        gamma: Tensor,
        beta: Tensor,
        layers: tuple[KernelMap | None, nn.BatchNorm1d, bool, Any],
    ) -> Tensor:
        found, norm, relu, engine = layers
        y = x if found is None else engine.convolve(x, weight, found.forward(), bias)
        z, statistics = engine.normalize(y, gamma, beta, norm, relu)
        ctx.kernel_map, ctx.channels, ctx.relu = found, x.shape[1], relu
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, gamma, y, statistics)
        return z

    @_backward
    def backward(ctx: Any, dz: Tensor, saved: tuple[Any, ...]) -> Gradients:
        x, weight, gamma, y, statistics = saved
        engine: Any = engine_for(dz)
        dy, dgamma, dbeta = engine.normalize_gradients(y, dz, gamma, statistics, ctx.relu)
        if ctx.kernel_map is None:
            return dy, None, None, dgamma, dbeta, None
        return *_convolution_gradients(ctx, x, weight, dy, engine), dgamma, dbeta, None


class Pool(Function):
    """A reduction of the rows that each output reads."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, found: KernelMap, reduction: Reduction, engine: Engine) -> Tensor:
        ctx.kernel_map, ctx.reduction = found, reduction
        ctx.save_for_backward(None if reduction in ("mean", "sum") else x)
        return found.pool(engine, x, reduction)

    @_backward
    def backward(ctx: Any, dy: Tensor, saved: tuple[Any, ...]) -> Gradients:
        return _take_map(ctx).pool_gradient(engine_for(dy), saved[0], dy, ctx.reduction), None, None, None


class Dense(Function):
    """`frames.dense`, where an engine's kernels make it."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, cells: Cells, channels_first: bool) -> Tensor:
        result, first_rows = frames.dense_by_kernels(features, cells, channels_first, engine_for(features))
        # A kept loss keeps its nodes, so this must not hold on to the cells' index or tables.
        ctx.extents, ctx.channels_first = cells.extents, channels_first
        ctx.save_for_backward(saveable(cells.coords), first_rows)
        return result

    @staticmethod
    @untraced
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        coords, first_rows = ctx.saved_tensors
        return (
            frames.dense_gradient(dy, Cells(coords, ctx.extents), ctx.channels_first, first_rows),
            None,
            None,
        )


class PoolFrames(Function):
    """`frames.pool_frames`, where an engine's kernels make it."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, cells: Cells, mean: bool) -> Tensor:
        pooled, order = frames.pool_frames_by_kernels(features, cells, mean)
        ctx.save_for_backward(features, saveable(cells.coords), order, None if mean else pooled.clone())
        return pooled

    @staticmethod
    @untraced
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        features, coords, order, maxima = ctx.saved_tensors
        if engine := frames.kernels_for_gradient(dy):
            return (
                engine.pool_frames_gradient(features.contiguous(), coords, order, maxima, dy.contiguous()),
                None,
                None,
            )
        return frames.pool_frames_gradient(features, coords, maxima, dy), None, None


class Union(Function):
    """The sums and the coordinates of several tensors' sorted distinct cells."""

    @staticmethod
    def forward(ctx: Any, parts: list[Cells], *features: Tensor) -> tuple[Tensor, Tensor]:
        sums, coords, cell_of = frames.union(features, parts)
        ctx.save_for_backward(cell_of)
        ctx.sizes = [len(each) for each in features]
        return sums, coords

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: Tensor) -> Gradients:
        return None, *dy.index_select(0, ctx.saved_tensors[0]).split(ctx.sizes)
