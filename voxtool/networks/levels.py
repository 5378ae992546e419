"""What building and counting share: the network's first level, and its compiled steps."""

from collections.abc import Callable, Sequence

from voxtool.backends.arrays import on_gpu
from voxtool.core.errors import DataError
from voxtool.core.geometry import PerAxis
from voxtool.core.results import Array
from voxtool.networks.chain import Step, walk
from voxtool.networks.config import Config
from voxtool.ops.rulebook import Level, Rulebook, build, prepare


def check_axes(config: Config, coords: Array) -> None:
    """Refuse rows with another number of axes than the network's."""
    if config.dims and coords.ndim == 2 and coords.shape[1] != 1 + config.dims:
        raise DataError(
            f"{config.name} has {config.dims} axes, but the coordinates have {coords.shape[1]} columns.",
            f"Give rows of the batch number and {config.dims} coordinates.",
        )


def first_level(
    config: Config, coords: Array, shape: PerAxis | None, batch_size: int | None, inferred: bool = False
) -> Level:
    """The input voxels on the network's grid, or else on `shape`, which is enlarged if it was `inferred`."""
    check_axes(config, coords)
    shape = None if config.follows_voxels else config.shape or shape
    level = Level.of(coords, shape, batch_size)
    if config.shape is None and (inferred or shape is None) and len(coords):
        return level.on_grid(config.grid_around(level.shape))
    return level


def steps_from(config: Config, level: Level, layout: str) -> tuple[Step, ...]:
    """The network's steps for this first level, with their kernels compiled."""
    steps = config.chain.steps_for(len(level.shape))
    if (key := (len(level.shape), layout, on_gpu(level.coords))) not in config.chain.prepared:
        prepare(
            level, [(step.geometry, step.keep_index) for step in steps if step.inverse_of is None], layout
        )
        config.chain.prepared.add(key)
    return steps


def build_steps(
    steps: Sequence[Step],
    first: Level,
    layout: str,
    inverse: Callable[[Rulebook], Rulebook] = Rulebook.inverse,
) -> tuple[list[Rulebook], dict[int, Level]]:
    """Each step's rulebook, and each level."""
    return walk(
        steps,
        first,
        lambda step, source: build(source, step.geometry, layout, step.keep_index),
        inverse,
        lambda step, source, target: build(source, step.geometry, layout, onto=target)[0],
    )
