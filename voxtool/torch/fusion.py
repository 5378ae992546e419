"""A convolution, its BatchNorm and its ReLU as one step, where nothing could tell the difference."""

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from voxtool.torch import watching
from voxtool.torch.autograd import ConvolveAndNormalize
from voxtool.torch.conv import SparseConvolution
from voxtool.torch.core import SparseConvTensor, on_rows
from voxtool.torch.engines import engine_for

_CONVOLVE, _NORMALIZE, _RECTIFY = SparseConvolution.forward, nn.BatchNorm1d.forward, nn.ReLU.forward


def _is_plain(module: nn.Module, forward: object) -> bool:
    """Whether calling the module would do nothing but run `forward`."""
    kind = type(module)
    return (
        kind.forward is forward
        and kind.__call__ is nn.Module.__call__
        and "forward" not in module.__dict__
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
    )


def _anyone_watches() -> bool:
    return bool(
        watching.thread.watcher
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def _suits_kernels(norm: nn.BatchNorm1d, weight: Tensor) -> bool:
    """Whether the BatchNorm is of the usual kind, and agrees with the convolution's weight."""
    parameters, buffers = norm._parameters, norm._buffers
    gamma = parameters.get("weight")
    if gamma is None or norm.momentum is None or not norm.track_running_stats:
        return False
    kind = (gamma.dtype, weight.device, weight.shape[:1])
    for each in (gamma, parameters.get("bias"), buffers.get("running_mean"), buffers.get("running_var")):
        if each is None or (each.dtype, each.device, each.shape) != kind or not each.is_contiguous():
            return False
    return torch.float64 not in (gamma.dtype, weight.dtype) and gamma.dtype in (torch.float32, weight.dtype)


def run_fused(conv: nn.Module, later: list[nn.Module], x: SparseConvTensor) -> SparseConvTensor | None:
    """Run `conv` with the first one or two of `later`, and remove those. None if they do not fuse."""
    norm = later[0]
    if not (
        type(norm) is nn.BatchNorm1d
        and _is_plain(conv, _CONVOLVE)
        and _is_plain(norm, _NORMALIZE)
        and conv.act_type is None
        and x._features.shape[0]
        and (norm.training or not torch.is_grad_enabled())
        and engine_for(x._features).normalizes
        and not _anyone_watches()
    ):
        return None
    features, weight, bias, engine = conv._operands(x)
    if not _suits_kernels(norm, weight):
        return None
    relu = len(later) > 1 and type(later[1]) is nn.ReLU and _is_plain(later[1], _RECTIFY)

    if conv.conv1x1:
        if not norm.training:
            return None
        x = conv._convolve(x)
        features, weight, bias, route, rows, books = x._features, None, None, None, x._rows, x.indice_dict
    else:
        route, rows, books = conv._route(x, engine)
    assert rows
    if not norm.training:
        assert route
        output = engine.convolve(features, weight, route.forward, bias, norm, relu)
    elif rows.count < 2:  # torch's BatchNorm has its own ways with these.
        return conv(x) if route else x
    else:
        gamma, beta = norm._parameters["weight"], norm._parameters["bias"]
        output = ConvolveAndNormalize.apply(features, weight, bias, gamma, beta, (route, norm, relu, engine))
    del later[: 1 + relu]
    return on_rows(x, output, rows, books)
