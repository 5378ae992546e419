"""A set of cells in a torch tensor, with everything that has been learned about it."""

from dataclasses import fields
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from voxtool.core.errors import DataError
from voxtool.core.geometry import Geometry, Shape
from voxtool.core.limits import MAX_DIMS, check_grid
from voxtool.ops.rulebook import Level
from voxtool.ops.rulebook.level import output_extents
from voxtool.torch.engines import Engine, engine_for
from voxtool.torch.engines.table import Built, Table
from voxtool.torch.sparse.maps import KernelMap
from voxtool.torch.sparse.repeats import Repeats, flatten
from voxtool.torch.sparse.stored import StoredRulebook

_output_extents = lru_cache(maxsize=256)(output_extents)
_centre_only = lru_cache(lambda dims: Geometry.create(dims, 1, subm=True))


class Cells(Level):
    """A `Level` whose `coords` are a tensor that never changes, and in which cells may repeat.

    Its `index` is the engine's own level of the distinct cells. Making one reads no tensor, so `coords` may
    be symbolic. The methods are for real tensors.
    """

    _inside = False
    _by_frame: Any = None

    def __init__(
        self,
        coords: Tensor,
        extents: Shape,
        path: tuple[Geometry, ...] = (),
        engine: Engine | None = None,
        index: Level | None = None,
    ) -> None:
        self.coords, self.extents, self.given, self.wide = coords, extents, coords, False
        self.checked, self.index, self.path = index is not None, index, path
        self.repeats: Repeats | None = None
        """Known once the rows are `checked`."""
        self.submanifolds: dict[tuple[Shape, Shape], KernelMap] = {}
        """By kernel and dilation. Layers share them, whatever their keys."""
        self.stored: list[StoredRulebook] = []
        """Rulebooks that came with these cells."""
        self._engine = engine

    @classmethod
    def copy_of(cls, indices: Tensor, extents: Shape, device: torch.device) -> "Cells":
        """The cells that int32 `indices` hold now."""
        return cls.owning(indices.to(device, memory_format=torch.contiguous_format, copy=True), extents)

    @classmethod
    def owning(cls, coords: Tensor, extents: Shape) -> "Cells":
        """The cells of new, contiguous int32 rows, which nothing else will change."""
        check_grid(extents, "grid (batch first)")
        return cls(coords, extents, (), engine_for(coords))

    @classmethod
    def borrowing(cls, indices: Tensor, extents: Shape, device: torch.device) -> "Cells":
        """As `copy_of`, for work that keeps nothing of them, so that it can do without a copy."""
        if indices.device != device or not indices.is_contiguous() or indices.data_ptr() % 16:
            return cls.copy_of(indices, extents, device)
        return cls.owning(indices, extents)

    def readable(self) -> Tensor:
        """`coords`, once it is safe to read them on the current stream."""
        self._move_to(engine_for(self.coords))
        return self.coords

    def check(self, engine: Engine) -> None:
        """Refuse negative and out-of-grid rows, and find repeats. Any first rulebook does that too."""
        if not self.checked:
            self._build(_centre_only(len(self.shape)), engine)
        self._move_to(engine)  # The caller goes on to read `coords`.

    def check_inside(self, engine: Engine) -> None:
        """As `check`, for work that does not care about repeats. It is several times as quick."""
        self._move_to(engine)
        if not (self.checked or self._inside):
            self._inside = self._suits_kernels(engine) and engine.all_inside(self.coords, self.extents)
            if not self._inside:
                self.check(engine)  # It describes the fault.

    def first_rows(self, engine: Any) -> Tensor:
        """From an engine that `has_frame_kernels`: each grid cell's first row. It does `check_inside` too."""
        self._move_to(engine)
        check = not (self.checked or self._inside)
        if check and not self._suits_kernels(engine):
            self.check(engine)
        if (found := engine.first_rows(self.coords, self.extents, check)) is None:
            self.check(engine)  # It describes the fault.
        self._inside = True
        return found

    def _suits_kernels(self, engine: Engine) -> bool:
        return 2 <= len(self.extents) <= MAX_DIMS + 1 and min(self.extents) > 0 and not engine.is_capturing()

    def submanifold(self, geometry: Geometry, engine: Engine) -> KernelMap:
        """The map of a submanifold layer."""
        if (found := self.submanifolds.get(key := (geometry.kernel, geometry.dilation))) is None:
            stored = self.stored and self._stored_for(geometry)
            built = stored.tables(self.coords.device) if stored else self._build(geometry, engine)
            found = self.submanifolds[key] = KernelMap.of_distinct(built.forward, None, self.repeats)
        return found

    def strided(self, geometry: Geometry, engine: Engine) -> tuple[KernelMap, "Cells"]:
        """The map of a regular or transposed layer, and its sorted output cells."""
        extents, stored = _output_extents(geometry, self.extents), self.stored and self._stored_for(geometry)
        built = stored.tables(self.coords.device) if stored else self._build(geometry, engine)
        assert built.coords is not None
        if self.index:  # Models seldom want new tables for cells that they have left, so free the memory.
            self.index.index = None
        target = Cells(built.coords, extents, (*self.path, geometry), engine, built.level)
        if stored:
            target.stored = stored.following
        return KernelMap.of_distinct(built.forward, built.backward, self.repeats), target

    def onto(self, target: "Cells", geometry: Geometry, engine: Engine) -> KernelMap:
        """The map of a layer whose outputs are given. No cell repeats on either side."""
        if not (self.coords.shape[0] and target.coords.shape[0]):
            tables = (
                each.coords.new_full((geometry.volume, len(each.coords)), -1) for each in (target, self)
            )
            return KernelMap(*map(Table, tables))  # type: ignore[arg-type]
        built = engine.build(self.level(engine), geometry.onto_cells(), target.level(engine))
        assert built
        return KernelMap(built.forward, built.backward)

    def level(self, engine: Engine) -> Level:
        """The engine's level of the distinct cells."""
        self._move_to(engine)
        if self.index is None:
            distinct = self.coords[self.repeats.first] if self.repeats else self.coords
            self.index = engine.level(distinct, self.extents)
        return self.index

    def by_frame(self, engine: Engine) -> Any:
        """The rows as the engine's work on whole frames takes them. There must be some."""
        self.check_inside(engine)
        if self._by_frame is None:
            self._by_frame = engine.frame_rows(self.coords, self.batch_size)
        return self._by_frame

    def _stored_for(self, geometry: Geometry) -> StoredRulebook | None:
        return next((each for each in self.stored if each.geometry == geometry), None)

    def _build(self, geometry: Geometry, engine: Engine) -> Built:
        """The rulebook of the distinct cells."""
        if not self.coords.shape[0]:
            nothing = Table(self.coords.new_empty(geometry.volume, 0))
            return Built(nothing, nothing, self.coords)
        try:
            built = engine.build(self.level(engine), geometry)
        except DataError as error:
            raise error.with_remedy(
                "Keep indices from 0 to below batch_size and spatial_shape, with the axes in the same order."
            ) from None
        if built is None:
            self.repeats = Repeats(flatten(self.coords, self.extents))
            self.index = engine.level(self.coords[self.repeats.first], self.extents)
            built = engine.build(self.index, geometry)
            assert built
        self.checked = True
        return built

    def _move_to(self, engine: Engine) -> None:
        if engine is not self._engine and not engine.is_capturing():
            engine.adopt(self._engine, self.coords, *(self.repeats.tensors() if self.repeats else ()))
            self._engine = engine
            self.index = self._by_frame = None  # Their memory belongs to the other stream.

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        slots = {each.name: getattr(self, each.name) for each in fields(Level)}
        return vars(self) | {"_engine": None, "_by_frame": None}, slots | {"index": None}


def check_row_counts(features: Tensor, rows: int) -> None:
    """Refuse features that are not one per row."""
    if features.shape[0] != rows:
        raise DataError(
            f"features has {features.shape[0]:,} rows, but indices has {rows:,}.", "Change both together."
        )
