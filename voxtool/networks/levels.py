"""What building and counting share: the network's first level, and errors that name a layer."""

from voxtool.core.errors import DataError, VoxtoolError
from voxtool.core.geometry import PerAxis
from voxtool.core.results import Array
from voxtool.networks.chain import Step
from voxtool.networks.config import Config
from voxtool.ops.rulebook import Level


def first_level(config: Config, coords: Array, shape: PerAxis | None, batch_size: int | None) -> Level:
    """The input voxels on the network's grid, or else on `shape`."""
    if config.dims and coords.ndim == 2 and coords.shape[1] != 1 + config.dims:
        raise DataError(
            f"{config.name} has {config.dims} axes, but the coordinates have {coords.shape[1]} columns.\n"
            f"Give rows of the batch number and {config.dims} coordinates."
        )
    if config.follows_voxels:
        spanned = Level.of(coords, None, batch_size)
        return Level.of(coords, config.padded(spanned.shape) if len(coords) else None, spanned.batch_size)
    return Level.of(coords, config.shape or shape, batch_size)


def in_layer(step: Step, error: VoxtoolError) -> VoxtoolError:
    """`error`, starting with the layer that met it."""
    return type(error)(f"layer {step.name!r}: {error}")
