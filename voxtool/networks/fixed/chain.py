"""A network's tables on a GPU, in buffers of a fixed capacity. Fixed networks and models share this."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from cupy.cuda import runtime as cudart

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.occupancy import OPEN, UNBOUNDED, Bounded, Buffers, Count, open_call
from voxtool.backends.cuda.rows import enqueue_narrowing, narrowing_spec
from voxtool.backends.cuda.schedule import Download, Schedule
from voxtool.core.geometry import Shape
from voxtool.networks.chain import Step, level_extents, walk
from voxtool.ops.rulebook.cuda.fixed import FixedLayer, FixedLevel, FixedTables, layer_specs
from voxtool.ops.rulebook.cuda.fixed_search import FixedSearch, search_specs
from voxtool.ops.rulebook.cuda.walk import centre_only

_INT32 = np.dtype(np.int32)


class FixedChain:
    """The `FixedTables` of each step, which an inverse shares with the step that it undoes.

    Args:
        buffers: With a slot for each level. Their GPU must be current.
        steps: The network's rulebooks.
        extents: The input's batch size and grid.
        capacities: The most rows on each level.
        wanted: The names of the arrays to make for a step.
        also: Kernels to compile beside the chain's own.
        changing_grid: Whether `extents` are only the largest, and `set_extents` gives those of each call.
    """

    def __init__(
        self,
        buffers: Buffers,
        steps: Sequence[Step],
        extents: Shape,
        capacities: Mapping[int, int],
        wanted: Callable[[Step], Collection[str]],
        also: Sequence[KernelSpec] = (),
        changing_grid: bool = False,
    ) -> None:
        # Only a submanifold's survey checks the rows, so the input meets one first.
        on_input = (step.geometry for step in steps if step.mode == "submanifold" and not step.source)
        check = next((each for each in on_input if not each.searched), centre_only(len(extents) - 1))
        specs = layer_specs(check, False)[:1]
        for step in steps:
            if step.geometry.searched:
                specs += search_specs(step.geometry, changing_grid)
            elif step.inverse_of is None:
                survey, write = layer_specs(step.geometry, _keeps_index(step), changing_grid)
                specs += [write] if step.mode == "submanifold" and step.source else [survey, write]
        runtime.kernels([*specs, *also, OPEN, narrowing_spec(_INT32)])

        self._extents = np.zeros((1 + len(steps), len(extents)), np.int32)
        first = buffers.scratch(self._extents.nbytes, 0) if changing_grid else 0

        def allocate(step: Step, source: FixedLevel) -> tuple[FixedTables, FixedLevel]:
            given = buffers, source, step.geometry, wanted(step), capacities[step.target]
            true_extents = first and first + step.target * self._extents.strides[0]
            layer = (
                FixedSearch(*given, true_extents)
                if step.geometry.searched
                else FixedLayer(*given, _keeps_index(step), true_extents)
            )
            return layer, layer.target

        def between(step: Step, source: FixedLevel, target: FixedLevel) -> FixedTables:
            return FixedSearch(buffers, source, step.geometry, wanted(step), onto=target)

        self._buffers, self._steps = buffers, steps
        self.input = FixedLevel(buffers, extents, capacities[0], true_extents=first)
        self._check = FixedLayer(buffers, self.input, check)
        self.layers, self.levels = walk(steps, self.input, allocate, onto=between)
        self.checks_aside = all(layer.leaves_room for layer in (self._check, *self.layers))
        """Whether, for rows that are known to be good, `enqueue_check` may run beside the surveys."""
        host = buffers.stream.pinned(buffers.status.nbytes)
        self.host_status = host.view(np.int32).reshape(buffers.status.shape)
        """A copy of the buffers' status, so that reading the counts takes only a wait."""
        self.host_status.fill(0)

    def set_extents(self, on: int, extents: Shape) -> None:
        """The batch size and grid of the calls from now on. A grid that a layer cannot take is an error."""
        for level, each in level_extents(self._steps, extents).items():
            self._extents[level] = each
        source, nbytes = self._extents.ctypes.data, self._extents.nbytes
        cudart.memcpyAsync(self.input.true_extents, source, nbytes, cudart.memcpyHostToDevice, on)

    def enqueue_input(
        self,
        on: int,
        rows: bytes,
        length: int,
        count: Count,
        dtype: np.dtype = _INT32,
        limit: Bounded | None = None,
    ) -> None:
        """Begin a call: copy and check the `StridedRows` `rows`: all `length`, or the first `count`.

        They may have to fit a `limit` of their own too.
        """
        first = self.input
        open_call(on, limit or first.rows, length, count, voxels=first.rows.packed if limit else UNBOUNDED)
        size = first.rows.capacity * len(first.extents)
        enqueue_narrowing(on, rows, dtype, size, first.buffer.address, first.rows.packed)
        self.enqueue_check(on)

    def enqueue_check(self, on: int) -> None:
        """Check and index the input, once it is in place."""
        self._check.enqueue_survey(on)

    def schedule(
        self,
        schedule: Schedule,
        surveys: int,
        tables: int,
        input_tables: int,
        after: Callable[[int, int], None] = lambda number, lane: None,
    ) -> None:
        """Add every layer's launches, on up to three lanes that already wait for the input.

        Each level's survey needs the one before, so the tables are written beside that chain: those of the
        input level on a lane of their own. `after(step number, lane)` follows each step that is no inverse.
        """
        for number, (step, layer) in enumerate(zip(self._steps, self.layers, strict=True)):
            if step.inverse_of is None:
                lane = tables if step.target else input_tables
                if layer.enqueue_survey(surveys):
                    # A search may index either of its levels, for later layers on the other lane too.
                    for each in dict.fromkeys((tables, input_tables) if step.geometry.searched else (lane,)):
                        schedule.follow(each, surveys)
                layer.enqueue_tables(lane)
                after(number, lane)

    def send_status(self, schedule: Schedule, lane: int) -> None:
        """Add the copy to `host_status`, on a lane that waits for the last strided survey."""
        host = self.host_status
        schedule.add(lane, Download(host.ctypes.data, self._buffers.overflow, host.nbytes))


def _keeps_index(step: Step) -> bool:
    return step.keep_index and step.mode != "submanifold"
