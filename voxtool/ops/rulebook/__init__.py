"""Rulebooks: which input row meets which output row under each kernel offset."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from voxtool.backends.arrays import on_gpu, operands
from voxtool.backends.dispatch import backend_of
from voxtool.core.arguments import check_choice, flag
from voxtool.core.errors import OptionError
from voxtool.core.geometry import LAYOUTS, Geometry, PerAxis
from voxtool.core.results import Array
from voxtool.ops.rulebook.level import Level
from voxtool.ops.rulebook.results import Network, Rulebook

__all__ = ["Level", "Network", "Rulebook", "build", "count", "prepare", "rulebook"]

_geometry = lru_cache(maxsize=256)(Geometry.create)


def _as_key(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    key = tuple(value) if isinstance(value, Sequence) else value
    try:
        hash(key)
    except TypeError:
        raise OptionError(
            f"Per-axis options take whole numbers, not {value!r}.", "Give an int, or one per axis."
        ) from None
    return key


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

    `coords` is integers `[N, 1 + D]`: distinct rows `(batch, c1 .. cD)`, D = 1 to 4, in any order. `shape`
    and `batch_size` default to each column's maximum + 1, which on a GPU costs a pass and a wait.
    Pairs are ordered by kernel offset, then by input row. Duplicate, negative and out-of-grid rows raise
    `DataError`. Where `coords` is C-contiguous int32, the result refers to it and does not copy it.
    `Rulebook` gives the shapes and types of each layout's arrays.
    """
    with operands(coords) as (coords,):
        level = Level.of(coords, shape, batch_size)
        dims = len(level.extents) - 1
        if type(subm) is not bool or type(transposed) is not bool:
            subm, transposed = flag("subm", subm), flag("transposed", transposed)
        try:
            geometry = _geometry(dims, kernel, stride, padding, dilation, subm, transposed, output_padding)
        except TypeError:  # Lists and arrays cannot be cache keys.
            k, s, p, d, extra = map(_as_key, (kernel, stride, padding, dilation, output_padding))
            geometry = _geometry(dims, k, s, p, d, subm, transposed, extra)
        return build(level, geometry, layout)[0]


def build(
    level: Level, geometry: Geometry, layout: str = "pairs", keep_index: bool = False
) -> tuple[Rulebook, Level]:
    """The rulebook of one layer, and the level that it leads to: `level` itself for a submanifold layer.

    `keep_index` leaves the output's index in that level, for a submanifold layer that follows.
    """
    check_choice("layout", layout, LAYOUTS)
    arrays, pairs, output = backend_of(__name__, level.coords).build(level, geometry, layout, keep_index)
    # A frozen dataclass's __init__ sets its 22 fields one slow call at a time, which here outlasts a kernel.
    book = object.__new__(Rulebook)
    vars(book).update(
        vars(geometry),
        attrs={},
        coords=level.coords,
        layout=layout,
        spatial_shape=level.extents[1:],
        out_shape=output.extents[1:],
        batch_size=level.extents[0],
        num_pairs=pairs,
    )
    vars(book).update(arrays)
    return book, output


def prepare(level: Level, layers: Sequence[tuple[Geometry, bool]], layout: str) -> None:
    """Optional, before several layers' `build` (or `count`, as the layout `counts`): compile them at once."""
    if on_gpu(level.coords):
        from voxtool.ops.rulebook.cuda.plan import load_kernels

        load_kernels(layers, layout, level.wide)


def count(level: Level, geometry: Geometry, keep_index: bool = False) -> tuple[Array, Level]:
    """Like `build`, but gives only int64 `[2, batch_size]`: each frame's output voxels and pairs."""
    return backend_of(__name__, level.coords).count(level, geometry, keep_index)
