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
    from voxtool.core.results import Coalesced, Convolved, Nonzero, TriuIndices, Voxels
    from voxtool.core.version import __version__
    from voxtool.networks import network
    from voxtool.ops.coalesce import coalesce
    from voxtool.ops.conv import conv
    from voxtool.ops.gather import gather
    from voxtool.ops.iota import iota
    from voxtool.ops.nonzero import nonzero
    from voxtool.ops.rulebook import Network, Rulebook, rulebook
    from voxtool.ops.triu_indices import triu_indices
    from voxtool.ops.voxelize import voxelize
    from voxtool.store.results import load, save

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

_EXPORTS = {
    "core.errors": "DataError DeviceError FileError LimitError MissingExtraError OptionError VoxtoolError",
    "core.results": "Coalesced Convolved Nonzero TriuIndices Voxels",
    "core.version": "__version__",
    "networks": "network",
    "ops.coalesce": "coalesce",
    "ops.conv": "conv",
    "ops.gather": "gather",
    "ops.iota": "iota",
    "ops.nonzero": "nonzero",
    "ops.rulebook": "Network Rulebook rulebook",
    "ops.triu_indices": "triu_indices",
    "ops.voxelize": "voxelize",
    "store.results": "load save",
}


def __getattr__(name: str) -> object:
    for module, names in _EXPORTS.items():
        if name in names.split():
            from importlib import import_module

            value = globals()[name] = getattr(import_module(f"voxtool.{module}"), name)
            return value
    raise AttributeError(f"module 'voxtool' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
