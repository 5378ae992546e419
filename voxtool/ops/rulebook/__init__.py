"""Rulebooks: which input row meets which output row under each kernel offset."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from voxtool.backends.arrays import on_gpu, operands
from voxtool.backends.dispatch import backend_of
from voxtool.backends.reductions import REDUCTIONS
from voxtool.core.arguments import check_choice, flag
from voxtool.core.errors import OptionError
from voxtool.core.geometry import LAYOUTS, Geometry, PerAxis, Shape
from voxtool.core.results import Array, Nonzero, Prepared, Result
from voxtool.ops.rulebook.level import Level, check_rows_array
from voxtool.ops.rulebook.onto import OntoCells
from voxtool.ops.rulebook.preparing import (
    adopted,
    built_on,
    check_not_xyz,
    enlarged_for,
    merged,
    operands_of,
    shifted,
    with_batch,
)
from voxtool.ops.rulebook.results import Network, Rulebook
from voxtool.ops.sources import categorical_columns, has_inferred_grid, noting_grid, unpack

__all__ = ["Level", "Network", "Rulebook", "build", "build_on", "count", "prepare", "rulebook"]

_geometry = lru_cache(maxsize=256)(Geometry.create)
_shortcuts: dict[tuple[Any, ...], tuple[Any, dict[str, Any], Geometry]] = {}
"""By the arguments of earlier calls on a GPU: how to repeat one on other rows, and the result's fields.

A key may hold the geometry's `id`, which is quicker to hash. The entry keeps that `id` in use.
"""
_MOST_SHORTCUTS = 256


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
    parents: bool = False,
    cross: bool = False,
    onto: Any = None,
    batch_size: int | None = None,
    layout: str = "pairs",
    merge: bool = False,
    shift: bool = False,
    reduce: str | None = None,
    by_column: bool = False,
) -> Rulebook:
    """Build the rulebook of a regular, submanifold or transposed sparse convolution.

    `coords` is integers `[N, 1 + D]`: distinct rows `(batch, c1 .. cD)`, D = 1 to 4, in any order. `shape`
    and `batch_size` default to each column's maximum + 1, which on a GPU costs a pass and a wait.
    Pairs are ordered by kernel offset, then by input row. Duplicate, negative and out-of-grid rows raise
    `DataError`. Where `coords` is C-contiguous int32, the result refers to it and does not copy it.
    `Rulebook` gives the shapes and types of each layout's arrays.

    With `parents`, the outputs are the distinct `floor(cell / stride)`, whatever the kernel. There and with
    `subm`, an odd kernel is centred, and an even one has the offsets 0 to k - 1. `cross` keeps only the
    offsets on the axes through the centre. With `onto`, distinct rows `[M, 1 + D]` or a result that has them,
    the outputs are exactly those cells, in their order, whether or not a pair reaches them.

    `coords` may also be a result such as `Voxels`, or a sparse tensor of torch, SciPy, Paddle or spconv. That
    brings its grid, and the rulebook keeps its features and labels. `by_column` reads arrays as `[1 + D, N]`.
    `shift` first subtracts each axis's minimum, and records it in `attrs`. `merge` first coalesces equal
    rows as `coalesce` does with `reduce`, and gives each row's voxel as `input_inverse` `[N]`.

    `shift` shrinks an inferred grid, but not a given one, and moves `onto` along. With `parents` or `onto`,
    it moves by whole strides. A result may have no voxels, but an output size below 1 on any axis is an
    error.

    An inferred grid is enlarged where the layer would lose the voxels at its far edge. `[N, 3]` rows are
    2-D; several frames of them need `batch_size` or a per-axis argument, since they could be x, y and z.
    On a GPU it waits to learn the result's size, and again for unsorted rows in a regular or transposed
    layer, so a CUDA graph cannot capture it.
    """
    settings = kernel, stride, padding, dilation, subm, transposed, output_padding, parents, cross
    plain = merge is shift is by_column is False and onto is None
    key = type(coords), shape, batch_size, layout, settings
    try:
        known = plain and _shortcuts.get(key)
    except TypeError:  # Lists and arrays cannot be keys.
        known = False
    if known and (built := known[0].on_rows(coords)):
        return _book(known[1], coords, *built[:2])

    source = unpack(coords)
    if source is None and plain:
        with operands(coords) as (rows,):
            level = Level.of(rows, shape, batch_size)
            geometry = _geometry_for(len(level.extents) - 1, *settings)
            if batch_size is None and _stated_dims(shape, *settings) != 2:
                check_not_xyz(level)
            book = build(enlarged_for(level, geometry) if shape is None else level, geometry, layout)[0]
            if shape is None:
                vars(book)["attrs"] = noting_grid({}, inferred=True)
            elif known is None and batch_size is not None and level.coords is coords:
                _remember(key, level, geometry, layout, False)
            return book

    if reduce is not None:
        check_choice("reduction", reduce, REDUCTIONS)
    merge, shift, by_column = flag("merge", merge), flag("shift", shift), flag("by_column", by_column)
    voxels = source or Prepared(coords=coords)
    given = unpack(onto)
    cells = given or Prepared(coords=onto)
    with operands_of(voxels, cells.coords) as arrays:
        voxels = adopted(voxels, arrays)
        if source is None and by_column and voxels.coords is not None:
            voxels = replace(voxels, coords=voxels.coords.T)
        dims = _stated_dims(shape, *settings)
        may_be_xyz = dims != 2 and batch_size is None and voxels.batch_size is None
        voxels = with_batch(voxels, 3 if dims is None and isinstance(coords, Nonzero) else dims)
        inferred = shape is None and has_inferred_grid(coords, source)
        shape = voxels.spatial_shape if shape is None else shape
        frames = voxels.batch_size if batch_size is None else batch_size
        geometry, outputs = _geometry_for(check_rows_array(voxels.coords)[0][1] - 1, *settings), None
        if onto is not None:
            rows = arrays[3].T if by_column and given is None else arrays[3]
            outputs = OntoCells(replace(cells, coords=rows), has_inferred_grid(onto, given), geometry)
        if shift:
            fixed, period = not inferred, geometry.period
            voxels = outputs.shifted(voxels, fixed) if outputs else shifted(voxels, fixed, period=period)
            shape = None if inferred else shape
        level = Level.of(voxels.coords, shape, frames)
        if may_be_xyz:
            check_not_xyz(level)
        if merge and not isinstance(coords, Result):  # Whose rows are distinct.
            voxels = replace(voxels, spatial_shape=level.shape, batch_size=level.batch_size)
            voxels = merged(voxels, reduce, categorical_columns(coords))
            level = Level.of(voxels.coords, level.shape, level.batch_size)
        return build_on(voxels, level, inferred, geometry, layout, outputs, batch_size)


def build_on(
    voxels: Prepared,
    level: Level,
    inferred: bool,
    geometry: Geometry,
    layout: str,
    outputs: OntoCells | None = None,
    batch_size: int | None = None,
) -> Rulebook:
    """One layer's rulebook on the level of `voxels`, with all that came with them."""
    onto = None
    if outputs:
        level, onto = outputs.levels(level, voxels, batch_size)
    elif inferred:
        level = enlarged_for(level, geometry)
    return built_on(voxels, build(level, geometry, layout, onto=onto)[0], inferred)


def _stated_dims(*arguments: Any) -> int | None:
    """The number of axes, if any of the arguments lists a value for each."""
    return max((len(key) for key in map(_as_key, arguments) if isinstance(key, tuple)), default=None)


def _geometry_for(dims: int, *settings: Any) -> Geometry:
    k, s, p, d, subm, transposed, extra, parents, cross = settings
    if not type(subm) is type(transposed) is type(parents) is type(cross) is bool:
        subm, transposed = flag("subm", subm), flag("transposed", transposed)
        parents, cross = flag("parents", parents), flag("cross", cross)
    try:
        return _geometry(dims, k, s, p, d, subm, transposed, extra, parents, cross)
    except TypeError:  # Lists and arrays cannot be cache keys.
        k, s, p, d, extra = map(_as_key, (k, s, p, d, extra))
        return _geometry(dims, k, s, p, d, subm, transposed, extra, parents, cross)


def build(
    level: Level,
    geometry: Geometry,
    layout: str = "pairs",
    keep_index: bool = False,
    onto: Level | None = None,
) -> tuple[Rulebook, Level]:
    """The rulebook of one layer, and the level that it leads to: `level` itself for a submanifold layer.

    `keep_index` leaves the output's index in that level, for a submanifold layer that follows. With `onto`, a
    level of as many frames, that is the output.
    """
    check_choice("layout", layout, LAYOUTS)
    if onto:
        geometry = geometry.onto_cells()
        arrays, pairs, _ = backend_of(__name__, level.coords).build(level, geometry, layout, True, onto)
        return _book(_fields(geometry, layout, level.extents, onto.shape), level.coords, arrays, pairs), onto
    key = type(level.coords), id(geometry), level.extents, level.wide, layout, keep_index
    if (known := _shortcuts.get(key)) and (built := known[0].on_level(level)):
        return _book(known[1], level.coords, built[0], built[1]), built[2]
    arrays, pairs, output = backend_of(__name__, level.coords).build(level, geometry, layout, keep_index)
    _remember(key, level, geometry, layout, keep_index)
    return _book(_fields(geometry, layout, level.extents), level.coords, arrays, pairs), output


def _remember(key: tuple[Any, ...], level: Level, geometry: Geometry, layout: str, keep_index: bool) -> None:
    if on_gpu(level.coords) and level.coords.size and not geometry.searched:
        if len(_shortcuts) >= _MOST_SHORTCUTS:
            _shortcuts.clear()
        shortcut = backend_of(__name__, level.coords).Shortcut(level, geometry, layout, keep_index)
        _shortcuts[key] = shortcut, _fields(geometry, layout, level.extents), geometry


def _fields(geometry: Geometry, layout: str, extents: Shape, onto: Shape | None = None) -> dict[str, Any]:
    return {
        **geometry.__dict__,
        "layout": layout,
        "spatial_shape": extents[1:],
        "out_shape": onto or geometry.output_shape(extents[1:]),
        "batch_size": extents[0],
    }


def _book(fields: dict[str, Any], coords: Array, arrays: dict[str, Array], pairs: int) -> Rulebook:
    # A frozen dataclass's __init__ sets its fields one slow call at a time, which here outlasts a kernel.
    book = object.__new__(Rulebook)
    values = book.__dict__
    values.update(fields)
    values.update(arrays)
    values["attrs"], values["coords"], values["num_pairs"] = {}, coords, pairs
    return book


def prepare(level: Level, layers: Sequence[tuple[Geometry, bool]], layout: str) -> None:
    """Optional, before several layers' `build` (or `count`, as the layout `counts`): compile them at once."""
    if on_gpu(level.coords):
        from voxtool.ops.rulebook.cuda.plan import load_kernels

        load_kernels(layers, layout, level.wide)


def count(
    level: Level, geometry: Geometry, keep_index: bool = False, onto: Level | None = None
) -> tuple[Array, Level]:
    """Like `build`, but gives only int64 `[2, batch_size]`: each frame's output voxels and pairs."""
    return backend_of(__name__, level.coords).count(
        level, geometry.onto_cells() if onto else geometry, keep_index, onto
    )
