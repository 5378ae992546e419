"""Exact, fast preparation of voxel data for sparse convolution.

NumPy arrays run on the CPU. CuPy arrays and CUDA tensors run on their GPU, and results stay there.
"""

# Names load on first use, so that `voxtool --help` imports neither NumPy nor h5py.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from voxtool.core.errors import (
        DataError as DataError,
        DeviceError as DeviceError,
        FileError as FileError,
        LimitError as LimitError,
        MissingExtraError as MissingExtraError,
        OptionError as OptionError,
        StorageError as StorageError,
        VoxtoolError as VoxtoolError,
    )
    from voxtool.core.results import (
        Coalesced as Coalesced,
        Convolved as Convolved,
        Inferred as Inferred,
        Nonzero as Nonzero,
        Pruned as Pruned,
        TriuIndices as TriuIndices,
        Voxels as Voxels,
    )
    from voxtool.core.version import __version__ as __version__
    from voxtool.core.warnings import VoxtoolWarning as VoxtoolWarning
    from voxtool.datasets.counting import stats as stats
    from voxtool.datasets.joining import collate as collate
    from voxtool.datasets.sequence import frames as frames
    from voxtool.inputs import Reading as Reading, read as read
    from voxtool.models import load_model as load_model
    from voxtool.networks import network as network
    from voxtool.networks.fixed import FixedNetwork as FixedNetwork, fixed_network as fixed_network
    from voxtool.networks.model.loaded import LoadedModel as LoadedModel
    from voxtool.networks.points import voxelize as voxelize
    from voxtool.ops.cells import lookup as lookup, prune as prune, union as union
    from voxtool.ops.coalesce import coalesce as coalesce
    from voxtool.ops.conv import (
        ConvGradients as ConvGradients,
        conv as conv,
        conv_gradients as conv_gradients,
    )
    from voxtool.ops.frames import (
        BroadcastGradients as BroadcastGradients,
        NormGradients as NormGradients,
        broadcast as broadcast,
        broadcast_gradients as broadcast_gradients,
        instance_norm as instance_norm,
        instance_norm_gradients as instance_norm_gradients,
        pool_frames as pool_frames,
        pool_frames_gradient as pool_frames_gradient,
    )
    from voxtool.ops.gather import gather as gather
    from voxtool.ops.iota import iota as iota
    from voxtool.ops.nonzero import nonzero as nonzero
    from voxtool.ops.points import (
        Corners as Corners,
        corners as corners,
        interpolate as interpolate,
        interpolate_gradient as interpolate_gradient,
        to_points as to_points,
        to_voxels as to_voxels,
        to_voxels_gradient as to_voxels_gradient,
    )
    from voxtool.ops.rulebook import Network as Network, Rulebook as Rulebook, rulebook as rulebook
    from voxtool.ops.rulebook.padded import PaddedNetwork as PaddedNetwork, PaddedRulebook as PaddedRulebook
    from voxtool.ops.triu_indices import triu_indices as triu_indices
    from voxtool.store.results import load as load, save as save

_EXPORTS = {
    "core.errors": "DataError DeviceError FileError LimitError MissingExtraError OptionError StorageError "
    "VoxtoolError",
    "core.results": "Coalesced Convolved Inferred Nonzero Pruned TriuIndices Voxels",
    "core.version": "__version__",
    "core.warnings": "VoxtoolWarning",
    "datasets.counting": "stats",
    "datasets.joining": "collate",
    "datasets.sequence": "frames",
    "inputs": "Reading read",
    "models": "load_model",
    "networks": "network",
    "networks.fixed": "FixedNetwork fixed_network",
    "networks.model.loaded": "LoadedModel",
    "networks.points": "voxelize",
    "ops.cells": "lookup prune union",
    "ops.coalesce": "coalesce",
    "ops.conv": "ConvGradients conv conv_gradients",
    "ops.frames": "BroadcastGradients NormGradients broadcast broadcast_gradients instance_norm "
    "instance_norm_gradients pool_frames pool_frames_gradient",
    "ops.gather": "gather",
    "ops.iota": "iota",
    "ops.nonzero": "nonzero",
    "ops.points": "Corners corners interpolate interpolate_gradient to_points to_voxels to_voxels_gradient",
    "ops.rulebook": "Network Rulebook rulebook",
    "ops.rulebook.padded": "PaddedNetwork PaddedRulebook",
    "ops.triu_indices": "triu_indices",
    "store.results": "load save",
}
__all__ = sorted(" ".join(_EXPORTS.values()).split())


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name == "torch":  # It is not among the exports, since it needs an extra.
        return import_module("voxtool.torch")
    for module, names in _EXPORTS.items():
        if name in names.split():
            from voxtool.core.untraced import untraced

            value = getattr(import_module(f"voxtool.{module}"), name)
            if callable(value) and not isinstance(value, type):
                value = untraced(value)
                value.__module__ = __name__  # So that pickle finds this very function.
            globals()[name] = value
            return value
    raise AttributeError(f"module 'voxtool' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
