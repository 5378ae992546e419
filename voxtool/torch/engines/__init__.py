"""What computes on each device. `cpu.CpuEngine` documents the methods, and `cuda.CudaEngine` has the same."""

from functools import cache
from importlib import import_module
from typing import Any, TypeAlias
from weakref import WeakSet

import torch
from torch import Tensor

from voxtool.core.errors import DeviceError
from voxtool.core.extras import require
from voxtool.torch.engines.cpu import CpuEngine

Engine: TypeAlias = Any

_CPU = CpuEngine()
live_layers: WeakSet[Any] = WeakSet()
"""Every convolution that exists. The first to run on a GPU has the kernels of all compiled side by side."""


def engine_for(tensor: Tensor) -> Engine:
    """The engine of a tensor's device. On a GPU, it is that of torch's current stream."""
    if tensor.is_cuda:
        return _cuda().current_engine(tensor.get_device(), live_layers)
    if not tensor.is_cpu:
        raise DeviceError(
            f"voxtool.torch has no kernels for {tensor.device}.",
            "Move the model and its input to cuda or cpu.",
        )
    return _CPU


@cache
def _cuda() -> Any:
    require("cupy", f"cuda{str(torch.version.cuda).partition('.')[0]}", "voxtool.torch on a GPU")
    return import_module("voxtool.torch.engines.cuda")
