"""A sparse tensor's coordinates, with everything that has been learned about them."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import Geometry, Shape
from voxtool.core.limits import check_grid
from voxtool.ops.rulebook import Level
from voxtool.ops.rulebook.level import output_extents
from voxtool.torch.engines import Engine, engine_for
from voxtool.torch.engines.table import Built, Table
from voxtool.torch.rulebooks.repeats import Repeats, flatten
from voxtool.torch.rulebooks.routes import RepeatedStrided, Route, repeated_submanifold

_output_extents = lru_cache(maxsize=256)(output_extents)
_centre_only = lru_cache(lambda dims: Geometry.create(dims, 1, subm=True))


class GridRows:
    """int32 `coords`, `[count, 1 + D]`, on a grid. They never change: a model can edit only `indices`."""

    def __init__(self, coords: Tensor, extents: Shape, engine: Engine, level: Level | None = None) -> None:
        self.coords, self.extents, self.count = coords, extents, coords.shape[0]
        self.shape = list(extents[1:])
        self.checked = level is not None or not self.count
        self.repeats: Repeats | None = None
        """Known once the rows are `checked`."""
        self._engine, self._level = engine, level
        self._routes: dict[Geometry, Route] = {}
        self._indices: Tensor = None
        self._version = 0

    @classmethod
    def of(cls, indices: Tensor, extents: Shape, features: Tensor) -> "GridRows":
        """A copy of a model's own `indices`, beside `features`."""
        if torch.jit.is_tracing():
            raise OptionError(
                "torch.jit.trace cannot see sparse layers, so it would keep this input's rulebooks.",
                "Use voxtool.torch.freeze.",
            )
        check_indices(indices, extents[1:])
        check_grid(extents, "grid (batch first)")
        coords = indices.to(features.device, memory_format=torch.contiguous_format, copy=True)
        rows = cls(coords, extents, engine_for(coords))
        if not indices.is_inference():  # Such a tensor does not count its changes.
            rows._indices, rows._version = indices, indices._version
        return rows

    @torch.compiler.disable
    def indices(self) -> Tensor:
        """The coordinates as a model sees them. Most never look, so the copy is made on first use."""
        if self._indices is None:
            self._move_to(engine_for(self.coords))
            with torch.inference_mode(False):
                self._indices = self.coords.clone()
            self._version = self._indices._version
        return self._indices

    def edited(self) -> bool:
        """Whether the model has changed `indices` in place."""
        return self._indices is not None and self._indices._version != self._version

    def same_as(self, indices: Tensor) -> bool:
        """Whether a tensor holds these very rows, in order. It may wait for the GPU."""
        if indices is self._indices and not self.edited():
            return True
        self._move_to(engine_for(self.coords))
        return torch.equal(indices.to(self.coords.device), self.coords)

    def pristine(self) -> "GridRows":
        """These rows, without any edit to `indices`."""
        if not self.edited():
            return self
        twin = object.__new__(GridRows)
        vars(twin).update(vars(self), _indices=None)
        return twin

    def check(self, engine: Engine) -> None:
        """Refuse negative and out-of-grid rows, and find repeats. Any first rulebook does that too."""
        if not self.checked:
            self._build(_centre_only(len(self.shape)), engine)
        self._move_to(engine)  # The caller goes on to read `coords`.

    def submanifold(self, geometry: Geometry, engine: Engine) -> Route:
        """The route of a submanifold layer. Layers share it, whatever their keys."""
        if (route := self._routes.get(geometry)) is None:
            table = self._build(geometry, engine).forward
            route = repeated_submanifold(table, self.repeats) if self.repeats else Route(table, table, True)
            self._routes[geometry] = route
        return route

    def strided(self, geometry: Geometry, engine: Engine) -> tuple[Route, "GridRows"]:
        """The route of a regular or transposed layer, and its sorted output rows."""
        extents = _output_extents(geometry, self.extents)
        forward, backward, coords, level = self._build(geometry, engine)
        assert backward
        if self._level:  # Models seldom want new tables for rows that they have left, so free the memory.
            self._level.index = None
        route = Route(forward, backward)
        return RepeatedStrided(route, self.repeats) if self.repeats else route, GridRows(
            coords, extents, engine, level
        )

    def _build(self, geometry: Geometry, engine: Engine) -> Built:
        """The rulebook of the distinct cells."""
        if not self.count:
            nothing = Table(self.coords.new_empty(geometry.volume, 0))
            return Built(nothing, nothing, self.coords)
        self._move_to(engine)
        try:
            if self._level is None:
                cells = self.coords[self.repeats.first] if self.repeats else self.coords
                self._level = engine.level(cells, self.extents)
            built = engine.build(self._level, geometry)
        except DataError as error:
            raise error.with_remedy(
                "Keep indices from 0 to below batch_size and spatial_shape, with the axes in the same order."
            ) from None
        if built is None:
            self.repeats = Repeats(flatten(self.coords, self.extents))
            self._level = engine.level(self.coords[self.repeats.first], self.extents)
            built = engine.build(self._level, geometry)
        self.checked = True
        return built

    def _move_to(self, engine: Engine) -> None:
        if engine is not self._engine:
            engine.adopt(self._engine, self.coords, *(self.repeats.tensors() if self.repeats else ()))
            self._engine, self._level = engine, None  # The index's memory belongs to the other stream.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": None, "_level": None, "_indices": None}


def check_indices(indices: Tensor, shape: Any) -> None:
    """Refuse a tensor that cannot be the `indices` of this `spatial_shape`."""
    if indices.dim() != 2 or indices.shape[1] != len(shape) + 1:
        raise DataError(
            f"indices has the shape {list(indices.shape)}, but spatial_shape has {len(shape)} axes.",
            f"Give [N, {len(shape) + 1}]: one row per voxel, with the batch number first.",
        )
    if indices.dtype != torch.int32:
        raise DataError(f"indices is {indices.dtype}, not torch.int32.", "Pass indices.int().")
