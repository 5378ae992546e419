"""Exact, fast preparation of voxel data for sparse convolution.

NumPy arrays run on the CPU. CuPy arrays and CUDA tensors run on their GPU, and results stay there.
"""

# Names load on first use, so that `voxtool --help` imports neither NumPy nor h5py.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from voxtool.core.errors import (
        DataError,
        DeviceError,
        FileError,
        LimitError,
        MissingExtraError,
        OptionError,
        VoxtoolError,
    )
    from voxtool.core.results import Coalesced, Convolved, Network, Nonzero, Rulebook, TriuIndices, Voxels
    from voxtool.core.version import __version__
    from voxtool.io.results import load, save
    from voxtool.networks import network
    from voxtool.ops.coalesce import coalesce
    from voxtool.ops.conv import conv
    from voxtool.ops.gather import gather
    from voxtool.ops.iota import iota
    from voxtool.ops.nonzero import nonzero
    from voxtool.ops.rulebook import rulebook
    from voxtool.ops.triu_indices import triu_indices
    from voxtool.ops.voxelize import voxelize

__all__ = [
    "Coalesced",
    "Convolved",
    "DataError",
    "DeviceError",
    "FileError",
    "LimitError",
    "MissingExtraError",
    "Network",
    "Nonzero",
    "OptionError",
    "Rulebook",
    "TriuIndices",
    "Voxels",
    "VoxtoolError",
    "__version__",
    "coalesce",
    "conv",
    "gather",
    "iota",
    "load",
    "network",
    "nonzero",
    "rulebook",
    "save",
    "triu_indices",
    "voxelize",
]

_MODULES = {"__version__": "core.version", "load": "io.results", "save": "io.results", "network": "networks"}


def _module_of(name: str) -> str:
    if name in _MODULES:
        return _MODULES[name]
    if name.endswith("Error"):
        return "core.errors"
    return "core.results" if name[0].isupper() else f"ops.{name}"


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'voxtool' has no attribute {name!r}")
    from importlib import import_module

    value = globals()[name] = getattr(import_module(f"voxtool.{_module_of(name)}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
