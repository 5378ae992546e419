"""Running a saved model on CuPy: each plan is a CUDA graph, which is made anew when a frame outgrows it."""

from collections.abc import Callable, Mapping
from math import ceil, prod
from threading import Lock
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime as cudart

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.numbers import as_floats
from voxtool.backends.cuda.rows import strided_rows
from voxtool.backends.cuda.streams import Stream, current_stream
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_ROWS, check_rows
from voxtool.core.padding import Fault, Occupancy
from voxtool.core.results import Array
from voxtool.networks.model import Value
from voxtool.networks.model.cuda import Plan
from voxtool.networks.model.cuda_points import PointsPlan
from voxtool.networks.model.saved import SavedModel
from voxtool.ops.rulebook import Level
from voxtool.ops.rulebook.checks import explain_fault

_HEADROOM = 1.5
_LEAST_ROWS = 256
_MOST_GROWTH = 8
"""A first guess gives no level more than so many times the input's rows."""
_MOST_GRAPHS = 4
_MOST_SHARED_CELLS = 2**50
"""A grid that holds every frame so far could pass the limit on cells, where no frame's own does."""

Outputs = list[tuple[Value, Array]]


class _Graph:
    """A captured plan. With `points`, the most that it takes, the plan begins by voxelizing."""

    def __init__(
        self, saved: SavedModel, extents: Shape, classes: bool, capacities: Mapping[int, int], points: int
    ) -> None:
        self.extents, self.capacities, self.points = extents, capacities, points
        self.model = saved.model(extents, classes)
        sizes = current_stream(), self.model, capacities, saved.usual_rows
        self.plan: Any = PointsPlan(*sizes, saved.fixed_voxel_options(), points) if points else Plan(*sizes)
        capturing = cupy.cuda.Stream(non_blocking=True)
        capturing.begin_capture()
        try:
            self.plan.schedule.run(capturing.ptr)
        finally:
            self.launch = capturing.end_capture().launch

    def overflow(self, level: Level | None) -> dict[int, int]:
        """After a failed run, the rows that each level seems to need. Bad rows in `level` raise."""
        status, growth = self.plan.chain.host_status, 1.0
        found = {n: Occupancy(*status[each.rows.slot].tolist()) for n, each in self.plan.chain.levels.items()}
        if level and found[0].fault == Fault.BAD_ROWS:
            explain_fault(level.given.get(), level.extents)
        for number, each in found.items():
            if each.fault == Fault.TOO_MANY:
                check_rows(self.capacities[number] + 1, "voxels")
                growth = max(growth, each.needed / self.capacities[number])
        assert any(each.fault == Fault.TOO_MANY for each in found.values())
        # A level after one that overflowed is left empty, and will likely grow as much.
        return {n: each.needed or ceil(growth * self.capacities[n] / _HEADROOM) for n, each in found.items()}

    def copies(self, on: int, counts: Mapping[int, int]) -> tuple[Outputs, dict[int, Array]]:
        """The outputs, and the coordinates of their levels, in new arrays."""
        plan, outputs = self.plan, self.model.outputs
        rows = [each.shape[0] if each.level is None else counts[each.level] for each in outputs]
        levels = {each.level for each in outputs if each.level is not None}
        return (
            [(each, _first_rows(on, plan.arrays[each], n)) for each, n in zip(outputs, rows, strict=True)],
            {level: _first_rows(on, plan.chain.levels[level].coords, counts[level]) for level in levels},
        )


class Runner:
    """Call it with the arrays' GPU and stream current. What it gives is valid in that stream's order."""

    def __init__(self, saved: SavedModel) -> None:
        self._saved, self._lock = saved, Lock()
        self._graphs: dict[Any, _Graph] = {}
        """By the kind of input, with the latest last."""
        self._stream: Any = None
        self._changed_stream = False
        self._count: Any = None
        """Page-locked memory, from which the number of points goes to the GPU."""

    def __del__(self) -> None:
        if self._changed_stream:  # The buffers return to their first stream.
            self._stream.synchronize()

    def of_voxels(
        self, level: Level, features: Array, classes: bool, is_open: bool
    ) -> tuple[Outputs, dict[int, Array]]:
        """The outputs and their coordinates. With `is_open`, a larger grid than the level's will do."""
        features, rows = as_floats(features, np.dtype(self._saved.stored.input_dtype)), len(features)

        def fill(plan: Plan, on: int) -> None:
            plan.begin(on, strided_rows(level.coords), rows)
            _copy(on, plan.features, features)

        key = classes, level.batch_size, None if is_open else level.shape
        with self._lock:
            graph, counts = self._run(key, level.extents, rows, 0, fill, level)
            return graph.copies(runtime.stream(), counts)

    def of_points(self, points: Array, classes: bool) -> tuple[Outputs, dict[int, Array], dict[str, Array]]:
        """`of_voxels` for one frame of float32 points, and with each point's voxel if an output needs it."""
        points, rows = runtime.contiguous(points), len(points)

        def fill(plan: PointsPlan, on: int) -> None:
            plan.chain.host_status.fill(-1)
            self._count[0] = rows  # The last call's copy is over, since its counts have come back.
            cudart.memcpyAsync(plan.point_count.data.ptr, self._count_at, 4, cudart.memcpyHostToDevice, on)
            _copy(on, plan.points, points)

        with self._lock:
            if self._count is None:
                self._count = runtime.pinned(4).view(np.int32)
                self._count_at = self._count.ctypes.data
            extents = 1, *(self._saved.config.shape or ())
            voxels = min(rows, self._saved.usual_rows[0])
            graph, counts = self._run((classes,), extents, voxels, max(rows, 1), fill, None)
            outputs, coords = graph.copies(on := runtime.stream(), counts)
            per_point = graph.plan.voxelizer.per_point.items() if 0 in coords else ()
            return (
                outputs,
                coords,
                {k: _first_rows(on, each, rows) for k, each in per_point if each is not None},
            )

    def _run(
        self,
        key: tuple[Any, ...],
        extents: Shape,
        voxels: int,
        points: int,
        fill: Callable[[Any, int], None],
        level: Level | None,
    ) -> tuple[_Graph, dict[int, int]]:
        """Run a graph that is large enough, and wait for its counts. `key` begins with `classes`."""
        stream, needed = self._take_turn(), {0: voxels}
        graph = self._graphs.pop(key, None)  # After an error or an interrupt its buffers may be in any state.
        try:
            while True:
                if graph is None or not _holds(graph, extents, needed, points):
                    stream.wait()
                    sizes, graph = self._sizes(graph, extents, needed, points), None  # This frees its memory.
                    graph = _Graph(self._saved, sizes[0], key[0], *sizes[1:])
                fill(graph.plan, stream.handle)
                graph.launch()
                if (counts := graph.plan.counts(stream)) is not None:
                    break
                needed = graph.overflow(level)
        except BaseException:
            stream.wait()
            raise
        if len(self._graphs) >= _MOST_GRAPHS:
            stream.wait()
            del self._graphs[next(iter(self._graphs))]
        self._graphs[key] = graph
        return graph, counts

    def _take_turn(self) -> Stream:
        """The current stream, once no other is using the buffers."""
        stream = cupy.cuda.get_current_stream()
        if self._stream is not None and self._stream.ptr != stream.ptr:
            self._stream.synchronize()
            self._changed_stream = True
        self._stream = stream
        return current_stream()

    def _sizes(
        self, old: _Graph | None, extents: Shape, needed: Mapping[int, int], points: int
    ) -> tuple[Shape, dict[int, int], int]:
        """The extents, capacities and points of a graph that has room to spare, and all that `old` had."""
        usual, capacities = self._saved.usual_rows, {}
        for level, rows in usual.items():
            likely = needed.get(level, needed[0] * min(rows / usual[0], _MOST_GROWTH))
            capacities[level] = max(_roomy(likely), old.capacities[level] if old else _LEAST_ROWS)
        if old:  # Only an open grid ever differs.
            grid = (
                have if cells <= have else _roomy(cells)
                for cells, have in zip(extents, old.extents, strict=True)
            )
            extents = both if prod(both := tuple(grid)) <= _MOST_SHARED_CELLS else extents
        return extents, capacities, old.points if old and points <= old.points else _roomy(points)


def _roomy(count: float) -> int:
    return min(ceil(count * _HEADROOM), MAX_ROWS)


def _holds(graph: _Graph, extents: Shape, needed: Mapping[int, int], points: int) -> bool:
    return (
        points <= graph.points
        and all(rows <= graph.capacities[level] for level, rows in needed.items())
        and (extents == graph.extents or all(a <= b for a, b in zip(extents, graph.extents, strict=True)))
    )


def _copy(on: int, target: Array, source: Array) -> None:
    """Between C-contiguous arrays, as much as the smaller holds."""
    if nbytes := min(target.nbytes, source.nbytes):
        cudart.memcpyAsync(target.data.ptr, source.data.ptr, nbytes, cudart.memcpyDeviceToDevice, on)


def _first_rows(on: int, array: Array, rows: int) -> Array:
    _copy(on, copy := runtime.empty((rows, *array.shape[1:]), array.dtype), array)
    return copy
