"""The names of MinkowskiEngine's modules, and the names that voxtool leaves out."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

_SUBMODULES = """
    Broadcast ChannelwiseConvolution Common Convolution CoordinateManager Interpolation KernelGenerator
    Network Nonlinearity Normalization Ops Pooling Pruning SparseTensor Tensor TensorField Union
"""
_REMEDIES = {
    "spmm": "Use torch.sparse.mm.",
    "CoordsManager": "It belongs to MinkowskiEngine 0.4; use CoordinateManager.",
    "MinkowskiAdaptiveLogSoftmaxWithLoss": "Call torch's module on the features.",
    **dict.fromkeys(("set_gpu_allocator", "set_memory_manager_backend"), "All memory is torch's."),
    **dict.fromkeys(("cuda_version", "cudart_version", "get_gpu_memory_info"), "Ask torch.cuda."),
    **dict.fromkeys(("print_diagnostics", "diagnostics"), "Run `voxtool doctor`."),
    **dict.fromkeys(("KernelRegion", "convert_region_type", "get_kernel_volume"), "Use KernelGenerator."),
    "BroadcastMode": "Use the MinkowskiBroadcast layers.",
    "gradcheck": "Use torch.autograd.gradcheck.",
    "summary": "Print the model.",
}


def refusing(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""

    def refuse(name: str) -> NoReturn:
        is_function = name.startswith("Minkowski") and name.endswith("Function")
        if remedy := "Use the layer of that name." if is_function else _REMEDIES.get(name):
            raise AttributeError(f"MinkowskiEngine's {name} is not supported by voxtool. {remedy}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse


def alias_submodules(package: ModuleType, name: str) -> None:
    """Let `name.MinkowskiOps` and its kin be imported. Each is the package, which has all their names."""
    for word in _SUBMODULES.split():
        sys.modules[f"{name}.Minkowski{word}"] = package
        vars(package).setdefault(f"Minkowski{word}", package)
    sys.modules[f"{name}.MinkowskiFunctional"] = package.MinkowskiFunctional
    for own in [each for each in sys.modules if each.startswith(f"{package.__name__}.")]:
        sys.modules[name + own.removeprefix(package.__name__)] = sys.modules[own]
