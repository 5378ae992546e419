"""Choosing an operation's `cpu` or `cuda` module. The latter imports CuPy, so it loads on first use."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType

from voxtool.backends.arrays import on_gpu
from voxtool.backends.device import Device, choose_device
from voxtool.core.results import Array

_gpus: dict[str, Device] = {}


@cache
def _backend(package: str, gpu: bool, module: str = "") -> ModuleType:
    return import_module(f"{package}.{'cuda' if gpu else 'cpu'}{module}")


def primitives(module: str, array: Array) -> ModuleType:
    """`backends.cpu.MODULE` or `backends.cuda.MODULE`, whichever works where `array` lives."""
    return _backend("voxtool.backends", on_gpu(array), f".{module}")


def backend_of(package: str, array: Array) -> ModuleType:
    """The module of the operation `package` that works where `array` lives."""
    return _backend(package, on_gpu(array))


@contextmanager
def backend_on(package: str, device: str | Device) -> Iterator[ModuleType]:
    """The module for an operation that takes no array, with `device` current."""
    backend, device = backend_and_device(package, device)
    with device.current():
        yield backend


def backend_and_device(package: str, device: str | Device) -> tuple[ModuleType, Device]:
    """The parts of `backend_on`, for calls so short that a generator's cost counts."""
    if not isinstance(device, Device):
        device = _chosen(str(device))
    return _backend(package, device.gpu is not None), device


def _chosen(name: str) -> Device:
    """A GPU that was usable stays so, whereas `auto` may find one later."""
    if name in _gpus:
        return _gpus[name]
    if (device := choose_device(name)).gpu is not None:
        _gpus[name] = device
    return device
