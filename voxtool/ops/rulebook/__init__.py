"""Rulebooks: which input row meets which output row under each kernel offset."""

from functools import lru_cache
from typing import Any

from voxtool.backends.arrays import on_gpu, operands
from voxtool.core.errors import OptionError
from voxtool.core.geometry import LAYOUTS, Geometry, PerAxis
from voxtool.core.results import Array, Rulebook
from voxtool.ops.rulebook import cpu
from voxtool.ops.rulebook.inverse import invert
from voxtool.ops.rulebook.level import Level, cuda_backend

__all__ = ["Level", "build", "count", "invert", "rulebook"]

_cached_geometry = lru_cache(maxsize=256)(Geometry.create)


def rulebook(
    coords: Any,
    shape: PerAxis | None = None,
    *,
    kernel: PerAxis,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    subm: bool = False,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    batch_size: int | None = None,
    layout: str = "pairs",
) -> Rulebook:
    """Build the rulebook of a regular, submanifold or transposed sparse convolution.

    `coords` holds distinct integer rows `(batch, c1 .. cD)`, D = 1 to 4, in any order. `shape` and
    `batch_size` default to each column's maximum + 1, which on a GPU costs a pass and a wait.
    Pairs are ordered by kernel offset, then by input row. Duplicate, negative and out-of-grid rows raise
    `DataError`. Where `coords` is C-contiguous int32, the result refers to it and does not copy it.
    """
    with operands(coords) as (coords,):
        level = Level.of(coords, shape, batch_size)
        options: list[Any] = [kernel, stride, padding, dilation, subm, transposed, output_padding]
        options = [tuple(value) if type(value) is list else value for value in options]
        try:
            geometry = _cached_geometry(len(level.shape), *options)
        except TypeError:  # Arrays cannot be cache keys.
            geometry = Geometry.create(len(level.shape), *options)
        return build(level, geometry, layout)[0]


def build(
    level: Level, geometry: Geometry, layout: str = "pairs", keep_index: bool = False
) -> tuple[Rulebook, Level]:
    """The rulebook of one layer, and the level that it leads to: `level` itself for a submanifold layer.

    `keep_index` leaves the output's index in that level, for a submanifold layer that follows.
    """
    if layout not in LAYOUTS:
        raise OptionError(f"Unknown layout {layout!r}.\nUse one of {', '.join(LAYOUTS)}.")
    backend = cuda_backend() if on_gpu(level.coords) else cpu
    arrays, pairs, output = backend.build(level, geometry, layout, keep_index)
    book = Rulebook(
        coords=level.coords,
        mode=geometry.mode,
        kernel=geometry.kernel,
        stride=geometry.stride,
        padding=geometry.padding,
        dilation=geometry.dilation,
        output_padding=geometry.output_padding,
        layout=layout,
        spatial_shape=level.shape,
        out_shape=output.shape,
        batch_size=level.batch_size,
        num_pairs=pairs,
        **arrays,
    )
    return book, output


def count(level: Level, geometry: Geometry, keep_index: bool = False) -> tuple[Array, Level]:
    """Like `build`, but gives only int64 `[2, batch_size]`: each frame's output voxels and pairs."""
    backend = cuda_backend() if on_gpu(level.coords) else cpu
    return backend.count(level, geometry, keep_index)
