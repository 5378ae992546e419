"""Layers as nodes of torch's autograd graph. Where no gradient is wanted, callers skip the nodes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import Function

from voxtool.torch.engines import Engine, engine_for
from voxtool.torch.rulebooks.routes import Route

Gradients = tuple[Tensor | None, ...]
_graph_is_retained = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)


class _Final(Function):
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
        if not torch.is_grad_enabled():
            return function(ctx, dy, saved)
        with torch.no_grad():
            gradients = function(ctx, dy, saved)
        return tuple(None if each is None else _Final.apply(each, dy, *saved) for each in gradients)

    return staticmethod(torch.compiler.disable(backward))


def _take_route(ctx: Any) -> Route:
    """A node's route, which it then lets go of as torch does saved tensors: a kept loss keeps its nodes."""
    route = ctx.route
    if not _graph_is_retained():
        ctx.route = None
    return route


def _convolution_gradients(ctx: Any, x: Tensor, weight: Tensor, dy: Tensor, engine: Engine) -> Gradients:
    """Of the features, the weight and the bias, which are a node's first three inputs."""
    route, wanted = _take_route(ctx), ctx.needs_input_grad
    dx = dweight = dbias = None
    if wanted[1]:
        dweight = engine.weight_gradient(x, dy, weight, route.forward)
    if wanted[0]:
        dx = engine.input_gradient(route.gradient_rows(dy), weight, route.backward, route.mirrored)
    if wanted[2]:
        dbias = dy.sum(0, dtype=torch.promote_types(dy.dtype, torch.float32))
    return dx, dweight, dbias


class Convolve(Function):
    """A convolution, with its bias."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, route: Route, engine: Engine
    ) -> Tensor:
        ctx.route = route
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return engine.convolve(x, weight, route.forward, bias)

    @_backward
    def backward(ctx: Any, dy: Tensor, saved: tuple[Any, ...]) -> Gradients:
        x, weight = saved
        return *_convolution_gradients(ctx, x, weight, dy.contiguous(), engine_for(dy)), None, None


class ConvolveAndNormalize(Function):
    """A convolution, a BatchNorm in training and maybe a ReLU. With no route, `x` is already convolved."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        gamma: Tensor,
        beta: Tensor,
        layers: tuple[Route | None, nn.BatchNorm1d, bool, Engine],
    ) -> Tensor:
        route, norm, relu, engine = layers
        y = x if route is None else engine.convolve(x, weight, route.forward, bias)
        z, statistics = engine.normalize(y, gamma, beta, norm, relu)
        ctx.route, ctx.relu = route, relu
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, gamma, y, statistics)
        return z

    @_backward
    def backward(ctx: Any, dz: Tensor, saved: tuple[Any, ...]) -> Gradients:
        x, weight, gamma, y, statistics = saved
        engine = engine_for(dz)
        dy, dgamma, dbeta = engine.normalize_gradients(y, dz.contiguous(), gamma, statistics, ctx.relu)
        earlier = (
            (dy, None, None) if ctx.route is None else _convolution_gradients(ctx, x, weight, dy, engine)
        )
        return *earlier, dgamma, dbeta, None


class Pool(Function):
    """The maximum of the rows that each output reads, or their sum in float32 or float64."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, route: Route, largest: bool) -> Tensor:
        ctx.route, ctx.dtype = route, x.dtype
        ctx.save_for_backward(x if largest else None)
        return engine_for(x).pool(x, route.forward, largest)

    @_backward
    def backward(ctx: Any, dy: Tensor, saved: tuple[Any, ...]) -> Gradients:
        (x,), route, engine, dy = saved, _take_route(ctx), engine_for(dy), dy.contiguous()
        if x is None:
            return engine.pool(dy, route.backward, False).to(ctx.dtype), None, None
        y = engine.pool(x, route.forward, True)  # Not saved, so that a ReLU may work on it in place.
        return engine.maximum_gradient(x, y, dy, route.backward), None, None
