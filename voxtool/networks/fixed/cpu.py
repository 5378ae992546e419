"""Fixed networks in NumPy: the ordinary rulebooks, copied into padded arrays."""

from dataclasses import replace
from typing import Any

import numpy as np

from voxtool.core.errors import DataError
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_ROWS
from voxtool.core.padding import Fault, Occupancy
from voxtool.core.results import Array
from voxtool.host.memory import check_host_memory
from voxtool.networks.chain import Step, walk
from voxtool.networks.config import Config
from voxtool.networks.fixed.capacity import Capacity
from voxtool.networks.fixed.plan import (
    FIRST_LEVEL_SLOT,
    INPUT_SLOT,
    FixedPlan,
    FixedResult,
    point_fields,
    result_fields,
)
from voxtool.ops.rulebook import Level, Network, Rulebook, build, cpu
from voxtool.ops.rulebook.padded import PER_VOXEL, PaddedNetwork, argsort_masks, fields_for, leading
from voxtool.ops.voxelize import voxelize_with

_NOTHING = np.zeros(0, np.int32)


class _Padded:
    """An array whose corner holds the latest values."""

    def __init__(self, shape: Shape, dtype: np.dtype | str, padding: int) -> None:
        self.array, self._padding, self._used = np.full(shape, padding, dtype), padding, (0,)

    def write(self, values: Array) -> None:
        leading(self.array, self._used)[...] = self._padding
        self._used = values.shape
        if values.size:
            leading(self.array, values.shape)[...] = values


class _HostBuffers:
    """A plan's arrays."""

    def __init__(self, plan: FixedPlan) -> None:
        wanted = sum(array.nbytes for arrays in plan.arrays for array in arrays.values())
        check_host_memory(
            wanted, "Padding the rulebooks", lambda option: f"Give a smaller {option('capacity')}."
        )
        self._plan, columns = plan, len(plan.extents[0])
        self.status = np.zeros((FIRST_LEVEL_SLOT + len(plan.rooms), len(Occupancy._fields)), np.int32)
        self.coords = {
            level: _Padded((room.capacity, columns), "int32", -1) for level, room in plan.rooms.items()
        }
        shared = {"coords"} if plan.layout == "paddle" else {"coords", "out_indices"}
        self._own = [
            {name: _Padded(*arrays[name]) for name in arrays.keys() - shared} for arrays in plan.arrays
        ]
        self.arrays = [
            {"coords": self.coords[step.source].array, "out_indices": self.coords[step.target].array}
            | {name: padded.array for name, padded in own.items()}
            for step, own in zip(plan.steps, self._own, strict=True)
        ]

    def note(self, slot: int, needed: int, fault: Fault) -> bool:
        """Record a number of rows. Returns whether they can be used."""
        self.status[slot] = Occupancy(0 if fault else needed, 0, min(needed, MAX_ROWS), fault)
        self.status[0, 0] |= bool(fault)
        return not fault

    def write_level(self, level: int, coords: np.ndarray) -> bool:
        """Returns whether the voxels fit."""
        fits = len(coords) <= self._plan.rooms[level].capacity
        self.coords[level].write(coords if fits else _NOTHING)
        return self.note(self._plan.slots[level], len(coords), Fault.NONE if fits else Fault.TOO_MANY)

    def write_step(self, number: int, book: Rulebook | None) -> None:
        """After its levels. Without a rulebook, it has no pairs."""
        own, target = self._own[number], self._plan.steps[number].target
        for name, padded in own.items():
            if name == "out_indices":
                padded.write(self.coords[target].array.T)
            elif name != "mask_argsort":
                padded.write(getattr(book, name, _NOTHING))
        if "mask" in own:
            own["mask_argsort"].write(
                argsort_masks(own["mask"].array[: self.status[self._plan.slots[target], 0]])
            )


def pad_network(network: Network, config: Config, capacity: Capacity) -> PaddedNetwork:
    """A network in host memory, padded to `capacity`, or the error for the first layer that does not fit."""
    books = {layer.step: network.layers[layer.name] for layer in config.chain.layers}
    first, rooms = books[0], capacity.rooms(config.chain, books[0].batch_size)
    plan = FixedPlan(config, (first.batch_size, *first.spatial_shape), rooms, first.layout)
    levels = {0: network.coords} | {
        plan.steps[number].target: book.out_coords for number, book in books.items()
    }
    for level, coords in levels.items():
        if len(coords) > rooms[level].capacity:
            raise rooms[level].overflow(len(coords))
    buffers, values = _HostBuffers(plan), fields_for(Network, network)
    for level, coords in levels.items():
        buffers.write_level(level, coords)
    for number, book in books.items():
        buffers.write_step(number, book)
    for name in PER_VOXEL.keys() - {"coords"}:
        if (array := values.get(name)) is not None:
            values[name] = np.zeros((rooms[0].capacity, *array.shape[1:]), array.dtype)
            values[name][: len(array)] = array
    return PaddedNetwork(**values | plan.network_fields(buffers.arrays, buffers.status))


class Builder:
    """A fixed network's buffers, and the calls that fill them."""

    def __init__(self, plan: FixedPlan, input_rows: int, _voxelizes: bool) -> None:
        self._plan, self._input_rows, self._buffers = plan, input_rows, (buffers := _HostBuffers(plan))
        self._of_voxels = FixedResult(**result_fields(plan, input_rows, buffers.arrays, buffers.status))
        self.status, options = buffers.status, plan.config.voxel_options
        names = ["input_inverse"] + ["point_voxels"] * bool(options and options.max_points)
        self._per_point = {name: _Padded((input_rows,), "int32", -1) for name in names}
        self._of_points: dict[tuple[np.dtype, int], tuple[_Padded, FixedResult]] = {}

    def _rows_in_use(self, rows: int, count: int | np.ndarray) -> int:
        used, self._buffers.status[0, 0] = np.asarray(count).item(), 0
        fault = Fault.BAD_COUNT if not 0 <= used <= rows else Fault(used > self._input_rows)
        return used if self._buffers.note(INPUT_SLOT, 0 if fault == Fault.BAD_COUNT else used, fault) else 0

    def from_voxels(self, coords: np.ndarray, count: int | np.ndarray) -> FixedResult:
        """Integers `[N, 1 + D]`."""
        coords, limits = coords[: self._rows_in_use(len(coords), count)], np.iinfo(coords.dtype)
        self._build(coords.clip(max(limits.min, -(2**31)), min(limits.max, MAX_ROWS)).astype(np.int32))
        return self._of_voxels

    def from_points(
        self, points: np.ndarray, batch: np.ndarray | None, frame_rows: int, count: int | np.ndarray
    ) -> FixedResult:
        """Floats `[N, C]`. Without `batch`, each frame has `frame_rows` of them."""
        config, (frames, *shape) = self._plan.config, self._plan.extents[0]
        rows = self._rows_in_use(len(points), count)
        batch = np.arange(rows) // frame_rows if batch is None else batch[:rows]
        if rows and not 0 <= batch.min() <= batch.max() < frames:
            rows = self._buffers.note(INPUT_SLOT, rows, Fault.BAD_ROWS)
        assert config.voxel_options
        voxels = voxelize_with(
            points[:rows], config.voxel_options, batch=batch[:rows], batch_size=frames, shape=shape
        )
        if (kind := (points.dtype, points.shape[1])) not in self._of_points:
            padded = _Padded((self._plan.rooms[0].capacity, points.shape[1]), points.dtype, 0)
            arrays: dict[str, Any] = {name: each.array for name, each in self._per_point.items()}
            result = replace(self._of_voxels, features=padded.array, **arrays, attrs=point_fields(config))
            self._of_points[kind] = padded, result
        (features, result), fits = self._of_points[kind], self._build(voxels.coords)
        features.write(voxels.features if fits else _NOTHING)
        for padded, values in zip(
            self._per_point.values(), (voxels.inverse, voxels.point_voxels), strict=False
        ):
            padded.write(values if fits else _NOTHING)
        return result

    def _first_level(self, coords: np.ndarray) -> Level | None:
        if not self._buffers.write_level(0, coords):
            return None
        try:
            level = Level.of(coords, self._plan.extents[0][1:], self._plan.extents[0][0])
            cpu.index_of(level)
        except DataError:
            self._buffers.note(FIRST_LEVEL_SLOT, len(coords), Fault.BAD_ROWS)
            return None
        return level

    def _build(self, coords: np.ndarray) -> bool:
        """Returns whether the voxels themselves were usable."""

        def forward(step: Step, source: Level | None) -> tuple[Rulebook | None, Level | None]:
            book, target = build(source, step.geometry, self._plan.layout) if source else (None, None)
            if step.mode == "submanifold":
                return book, source
            fits = self._buffers.write_level(step.target, target.coords if target else _NOTHING)
            return (book, target) if fits else (None, None)

        def inverse(book: Rulebook | None) -> Rulebook | None:
            return book and book.inverse()

        def onto(step: Step, source: Level | None, target: Level | None) -> Rulebook | None:
            return (
                build(source, step.geometry, self._plan.layout, onto=target)[0] if source and target else None
            )

        books, levels = walk(self._plan.steps, self._first_level(coords), forward, inverse, onto)
        for number, book in enumerate(books):
            self._buffers.write_step(number, book)
        return levels[0] is not None
