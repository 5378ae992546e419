"""A model of this interface as a function of `SparseConvTensor`s, which is what voxtool traces."""

from collections.abc import Callable
from copy import copy
from math import lcm
from operator import le
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from voxtool.core.errors import DataError
from voxtool.core.geometry import Shape
from voxtool.minkowski.grids import Bounds, Grid, bounds_of, moved
from voxtool.minkowski.manager import CoordinateManager
from voxtool.minkowski.maps import CoordinateMap, Name
from voxtool.minkowski.rows import check_row_count, check_tensor
from voxtool.minkowski.tensor import SparseTensor, on_cells
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.freezing import check_example
from voxtool.torch.freezing.branches import without_counting
from voxtool.torch.freezing.rules import refuse
from voxtool.torch.state import ModelState

_LEAST_SPAN = 64


class Placement:
    """The grid on which a model runs, and what its runs have shown.

    Moving a frame by a multiple of the `period` only moves the result, unless the model reads coordinates.
    So any frame that is small enough can be put on the grid, wherever it lies. With slots, none of this
    counts as state that the model has changed.
    """

    __slots__ = ("grid", "name", "period", "reads_coordinates")

    def __init__(self, example: SparseTensor) -> None:
        self.name, self.grid = example._map.name, example._map.grid
        self.period, self.reads_coordinates = (1,) * example.D, False

    def surround(self, x: SparseTensor) -> None:
        """Take a grid with `x` in its middle, which is twice as large on each axis."""
        ((_, *lows), (_, *highs)), origin, shape = _bounds(x), [], []
        for low, high, period in zip(lows, highs, self.period, strict=True):
            margin = max(high - low, _LEAST_SPAN) // 2
            origin.append((low - margin) // period * period)
            shape.append(((high + margin) // period + 1) * period - origin[-1])
        self.grid = Grid(tuple(origin), self.grid.unit, (self.grid.extents[0], *shape))

    def grow_around(self, x: SparseTensor) -> bool:
        """Enlarge the grid on the axes where `x` needs that. False if it would pass the `widest`."""
        (new := copy(self)).surround(x)
        extents = tuple(map(max, self.grid.extents, new.grid.extents))
        if fits := all(map(le, extents[1:], Grid.widest(x.D).extents[1:])):
            self.grid = self.grid._replace(extents=extents)
        return fits

    def widest(self) -> "Placement":
        """A copy with the largest grid about the same middle."""
        new, (frames, *sizes), shape = (
            copy(self),
            self.grid.extents,
            Grid.widest(len(self.period)).extents[1:],
        )
        axes = zip(self.grid.origin, sizes, shape, self.period, strict=True)
        origin = tuple((start + (size - wide) // 2) // period * period for start, size, wide, period in axes)
        new.grid = Grid(origin, self.grid.unit, (frames, *shape))
        return new

    def note(self, manager: CoordinateManager) -> None:
        """Learn from a run."""
        self.reads_coordinates |= manager.gave_coordinates
        for each in manager.maps.values():
            axes = zip(self.period, each.grid.unit, self.grid.unit, strict=True)
            self.period = tuple(lcm(period * ours, unit) // ours for period, unit, ours in axes)

    def suits(self, x: SparseTensor) -> bool:
        """Whether `x` is like the example, but for its rows."""
        check_tensor(x, SparseTensor, "")
        (stride, word), unit = x._map.name, x._map.grid.unit
        return (stride, bool(word), unit) == (self.name[0], bool(self.name[1]), self.grid.unit)

    def origin_for(self, x: SparseTensor) -> Shape | None:
        """Where the grid must start to hold `x`. None if it cannot."""
        if self.reads_coordinates:
            return self.grid.origin if self._holds(x, self.grid.origin) else None
        if self._holds(x, x._map.grid.origin):  # That saves a pass over the rows.
            return x._map.grid.origin
        nearest = tuple(
            low // period * period for low, period in zip(_bounds(x)[0][1:], self.period, strict=True)
        )
        return nearest if self._holds(x, nearest) else None

    def _holds(self, x: SparseTensor, origin: Shape) -> bool:
        lows, highs = _bounds(x)
        axes = zip(origin, self.period, lows[1:], highs[1:], self.grid.extents[1:], strict=True)
        return all(
            not start % period and start <= low and high < start + n for start, period, low, high, n in axes
        )

    def input_of(self, x: SparseTensor, origin: Shape | None = None) -> SparseConvTensor:
        """`x` on the grid, or on one of its size that starts at `origin`."""
        rows, own, (frames, *shape) = x._map.rows(), x._map.grid, self.grid.extents
        if (origin := origin or self.grid.origin) != own.origin:
            rows = moved(rows, (1,), [ours - start for ours, start in zip(own.origin, origin, strict=True)])
        return SparseConvTensor(x._F, rows, shape, max(own.extents[0], frames))


class _Sparse(NamedTuple):
    """A sparse output, and the name of its cells."""

    features: Tensor
    name: Name


class _Level(NamedTuple):
    """A map that the model has made, in plain values."""

    rows: Tensor
    name: Name
    origin: Shape
    unit: Shape
    is_ancestor: bool
    is_stand_in: bool
    shape: Shape


def _replacing(result: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A model's result, with each value of this kind changed. torch's pytrees skip subclasses of dict."""
    if isinstance(result, kind):
        return change(result)
    if isinstance(result, dict):
        new = copy(result)
        for key, value in result.items():
            new[key] = _replacing(value, kind, change)
        return new
    if isinstance(result, tuple | list):
        make = getattr(type(result), "_make", type(result))
        return make([_replacing(each, kind, change) for each in result])
    return result


def _bounds(x: SparseTensor) -> Bounds:
    """In units of the tensor's grid."""
    found = x._map
    if found.bounds is None:
        found.bounds = bounds_of(found.grid.coordinates(found.rows()))
    if max(found.grid.unit) == 1:
        return found.bounds
    lows, highs = (
        [each // unit for each, unit in zip(side, (1, *found.grid.unit), strict=True)]
        for side in found.bounds
    )
    return lows, highs


class _Result(NamedTuple):
    """What an `Adapter` gives. `starts` are the first coordinates of the grid on which it was traced."""

    outputs: Any
    levels: list[_Level]
    passed: list[Shape]
    """The strides of the input's parents, and theirs, that no output is on."""
    name: Name
    starts: list[int]


class Adapter(nn.Module):
    """The model on a grid. It takes that grid's rows, and gives what `restored` takes."""

    def __init__(self, model: Any, placement: Placement) -> None:
        super().__init__()
        self.model, self.placement, self.training = model, placement, getattr(model, "training", False)

    @classmethod
    def around(cls, model: Any, example: SparseTensor) -> "Adapter":
        """On a grid that surrounds the example. It runs the model once, in evaluation mode."""
        check_row_count(example._F, example._map.cells.coords)
        new = cls(model, placement := Placement(example))
        check_example(given := placement.input_of(example))
        # The example's type may suit the model only under the caller's autocast, whose cache must not keep
        # weights that were cast without gradients.
        kind = example.device.type
        autocast = torch.autocast(
            kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False
        )
        with without_counting(state := ModelState(model)), torch.no_grad(), autocast:
            for module in state.modules:
                module.training = False
            _check_history(example, new(given.replace_feature(given.features.clone())))
        placement.surround(example)
        return new

    def _run(self, x: SparseConvTensor) -> tuple[Any, CoordinateManager]:
        """The model's own result, and the manager of its tensors."""
        grid = self.placement.grid._replace(extents=(x.batch_size, *x.spatial_shape))
        manager = CoordinateManager(len(grid.origin))
        cells = manager.adopt(CoordinateMap(self.placement.name, grid, grid.cells(x.indices.clone())))
        result = self.model(on_cells(x.features, cells, manager))
        self.placement.note(manager)
        return result, manager

    def forward(self, x: SparseConvTensor) -> _Result:
        (result, manager), own = self._run(x), self.placement.name
        returned: set[Name] = set()

        def plain(y: SparseTensor) -> _Sparse:
            if y._manager is not manager:
                refuse(
                    "The model",
                    "makes a SparseTensor of new coordinates",
                    "Give that tensor the coordinate_map_key and the coordinate_manager of another.",
                )
            returned.add(y._map.name)
            return _Sparse(y._F, y._map.name)

        outputs, levels, passed = _replacing(result, SparseTensor, plain), [], []
        for name, each in list(manager.maps.items())[1:]:
            (origin, unit, (_, *shape)), is_ancestor = each.grid, each.root == own
            if is_ancestor and name not in returned:
                passed.append(each.stride)
            else:
                levels.append(
                    _Level(each.rows(), name, origin, unit, is_ancestor, each.is_stand_in, tuple(shape))
                )
        return _Result(outputs, levels, passed, own, self.placement.grid.starts())

    def with_sparse_outputs(self, x: SparseConvTensor) -> Any:
        """The model's result, with each sparse tensor in units of its own cells."""

        def plain(y: SparseTensor) -> SparseConvTensor:
            frames, *shape = y._map.grid.extents
            return SparseConvTensor(y._F, y._map.rows(), shape, frames)

        return _replacing(self._run(x)[0], SparseTensor, plain)


def _check_history(x: SparseTensor, result: _Result) -> None:
    """The model itself would use any cells that the manager has already. A trace cannot."""
    x._manager.keep_promises()
    if len(known := x._manager.maps) == 1:
        return
    ancestors = [*result.passed, *(each.name[0] for each in result.levels if each.is_ancestor)]
    clashes = [
        each
        for each in known.values()
        if each.name[1] == x._map.name[1] and each.stride in ancestors and each.root != x._map.root
    ]
    stand_ins = [each.name for each in result.levels if each.is_stand_in]
    for clash in clashes + [
        known[name] for name in stand_ins if name in known and not known[name].is_stand_in
    ]:
        raise DataError(
            f"A layer would go onto cells of the tensor stride {list(clash.stride)} that the input's "
            "coordinate manager had before the call, which a traced model cannot do.",
            "Trace the whole model, from the tensor that made the manager.",
        )


def restored(result: _Result, x: SparseTensor, origin: Shape) -> Any:
    """The model's result for `x`, on a grid from `origin`. Its manager gets every level, for later layers."""
    manager, own, found = x._manager, x._map, {result.name: x._map}
    _check_history(x, result)
    moves = [now * unit - was for now, unit, was in zip(origin, own.grid.unit, result.starts, strict=True)]
    for level in result.levels:
        name = (level.name[0], own.name[1]) if level.is_ancestor else level.name
        if not (level.is_ancestor and name in manager.maps):
            start = tuple(
                o + move // unit for o, move, unit in zip(level.origin, moves, level.unit, strict=True)
            )
            grid, name = Grid(start, level.unit, (own.grid.extents[0], *level.shape)), manager.new_name(*name)
            new = manager.add(CoordinateMap(name, grid, grid.cells(level.rows)))
            new.root, new.is_stand_in = own.root if level.is_ancestor else name, level.is_stand_in
        found[level.name] = manager.maps[name]
    for stride in result.passed:
        manager.promise(own, (stride, own.name[1]))
    return _replacing(
        result.outputs, _Sparse, lambda each: on_cells(each.features, found[each.name], manager)
    )
