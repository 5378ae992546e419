"""A convolution, its BatchNorm and its ReLU as one step, where nothing could tell the difference."""

from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

from voxtool.torch.activation import Activation, activation_name
from voxtool.torch.conv import SparseConvolution
from voxtool.torch.core import SparseConvTensor, layer_output
from voxtool.torch.engines import engine_for
from voxtool.torch.sparse.autograd import ConvolveAndNormalize, quick_apply

_CONVOLVE, _NORMALIZE, _RECTIFY = SparseConvolution.forward, nn.BatchNorm1d.forward, nn.ReLU.forward
_fused = quick_apply(ConvolveAndNormalize)
_CONVOLVE_WITH = SparseConvolution._conv_forward


def is_plain(module: nn.Module, forward: object) -> bool:
    """Whether calling the module would do nothing but run `forward`."""
    kind = type(module)
    return (
        kind.forward is forward
        and kind.__call__ is nn.Module.__call__
        and "forward" not in module.__dict__
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
    )


def has_global_hooks() -> bool:
    """Whether every module has a hook."""
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def suits_kernels(norm: nn.BatchNorm1d, channels: int, kind: torch.dtype) -> bool:
    """Whether the BatchNorm is of the usual kind, and agrees with its input's channels and type."""
    parameters, buffers = norm._parameters, norm._buffers
    gamma = parameters.get("weight")
    if gamma is None or norm.momentum is None or not norm.track_running_stats:
        return False
    dtype, shape = gamma.dtype, (channels,)
    for each in (gamma, parameters.get("bias"), buffers.get("running_mean"), buffers.get("running_var")):
        if each is None or each.dtype is not dtype or each.shape != shape or not each.is_contiguous():
            return False
    return torch.float64 not in (dtype, kind) and dtype in (torch.float32, kind)


def run_fused(conv: Any, later: list[nn.Module], x: SparseConvTensor) -> SparseConvTensor | None:
    """Run `conv` with the first one or two of `later`, and remove those. None if they do not fuse."""
    norm = later[0]
    if not (
        type(norm) is nn.BatchNorm1d
        and is_plain(conv, _CONVOLVE)
        and is_plain(norm, _NORMALIZE)
        and type(conv)._conv_forward is _CONVOLVE_WITH
        and "_conv_forward" not in conv.__dict__
        and (conv.act_type is Activation.None_ or activation_name(conv.act_type) == "None_")
        and x._features.shape[0]
        and (norm.training or not torch.is_grad_enabled())
        and (current := engine_for(x._features)).normalizes
        and forward_ad._current_level < 0
        and not has_global_hooks()
    ):
        return None
    engine: Any = current  # It has more methods than every `Engine` does.
    weight, bias = conv._weight_and_bias()
    features, weight = conv._operands(x, weight, bias)
    if not suits_kernels(norm, weight.shape[0], weight.dtype):
        return None
    relu = len(later) > 1 and type(later[1]) is nn.ReLU and is_plain(later[1], _RECTIFY)

    if conv.conv1x1:
        if not norm.training:
            return None
        x = conv._convolve(x, weight, bias)
        features, indices, cached = x._features, x._indices, x.indice_dict
        weight = bias = found = None
    else:
        features, found, indices, cached = conv._kernel_map(x, features, engine)
    assert indices.cells
    if not norm.training:
        assert found
        output = engine.convolve(features, weight, found.forward(), bias, norm, relu)
    elif indices.cells.coords.shape[0] < 2:  # torch's BatchNorm refuses one row, and is skipped on none.
        return conv(x) if found else x
    else:
        gamma, beta = norm._parameters["weight"], norm._parameters["bias"]
        output = _fused(features, weight, bias, gamma, beta, (found, norm, relu, engine))
    del later[: 1 + relu]
    return layer_output(x, output, indices, cached)
