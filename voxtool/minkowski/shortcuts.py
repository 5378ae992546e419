"""Quicker ways to run the torch module that a layer wraps, where nothing could tell the difference.

Each layer is two modules here, where spconv's interface has one or fuses several, and eager models are bound
by the host.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from voxtool.torch.fusion import has_global_hooks, is_plain, suits_kernels
from voxtool.torch.sparse.autograd import ConvolveAndNormalize, quick_apply
from voxtool.torch.sparse.frames import kernels_for
from voxtool.torch.sparse.functions import is_traced

_NORMALIZE, _RECTIFY = nn.BatchNorm1d.forward, nn.ReLU.forward
_normalize = quick_apply(ConvolveAndNormalize)


def relu(module: Any, features: Tensor) -> Tensor:
    """`module(features)`, where that is usually a ReLU."""
    if torch.compiler.is_compiling() or not is_plain(module, _RECTIFY) or has_global_hooks():
        return module(features)
    return features.relu_() if module.inplace else features.relu()


def batch_norm(norm: Any, features: Tensor) -> Tensor:
    """`norm(features)`."""
    if (
        not is_traced()
        and type(norm) is nn.BatchNorm1d
        and (norm.training or not torch.is_grad_enabled())
        and (engine := kernels_for(features))
        and is_plain(norm, _NORMALIZE)
        and len(shape := features.shape) == 2
        and suits_kernels(norm, shape[1], features.dtype)
        and features.is_contiguous()
        and forward_ad._current_level < 0
        and not has_global_hooks()
    ):
        if not norm.training:
            return engine.evaluate(features, norm)
        if shape[0] > 1 and not features.data_ptr() % 16:
            gamma, beta = norm._parameters["weight"], norm._parameters["bias"]
            return _normalize(features, None, None, gamma, beta, (None, norm, False, engine))
    return norm(features)
