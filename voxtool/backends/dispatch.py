"""Choosing an operation's `cpu` or `cuda` module. The latter imports CuPy, so it loads on first use."""

from functools import cache
from importlib import import_module
from types import ModuleType

from voxtool.backends.arrays import on_gpu
from voxtool.core.results import Array


@cache
def backend_for(package: str, gpu: bool) -> ModuleType:
    """The module of the operation `package` for the GPU, or for the CPU."""
    return import_module(f"{package}.{'cuda' if gpu else 'cpu'}")


def backend_of(package: str, array: Array) -> ModuleType:
    """The module of the operation `package` that works where `array` lives."""
    return backend_for(package, on_gpu(array))
