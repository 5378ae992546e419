"""Fixed networks on a GPU. Each level's survey needs the one before, so all other work runs beside those."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime as cudart

from voxtool.backends.arrays import gpu_scope
from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.occupancy import Buffers, Count
from voxtool.backends.cuda.rows import strided_rows
from voxtool.backends.cuda.schedule import Schedule
from voxtool.backends.cuda.streams import SideStream, Stream, current_stream
from voxtool.core.errors import DataError
from voxtool.core.results import Array
from voxtool.networks.chain import Step
from voxtool.networks.fixed.chain import FixedChain
from voxtool.networks.fixed.plan import FixedPlan, FixedResult, point_fields, result_fields
from voxtool.ops.rulebook.cuda.fixed_layouts import LIST, ORDER, FixedLayouts
from voxtool.ops.voxelize.cuda_fixed import FixedVoxelizer, voxelizer_specs


class Builder:
    """A fixed network's buffers, and the calls that fill them. Make it with its GPU current."""

    def __init__(self, plan: FixedPlan, input_rows: int, voxelizes: bool) -> None:
        stream, options = current_stream(), plan.config.voxel_options if voxelizes else None
        self._gpu, self._config = stream.gpu, plan.config
        self._buffers = buffers = Buffers(stream, 1 + len(plan.rooms) + FixedVoxelizer.SLOTS)
        self._input = buffers.bounded(input_rows)
        also = [ORDER if plan.layout == "table" else LIST, *(voxelizer_specs(options) if options else ())]

        def wanted(step: Step) -> tuple[str, ...]:
            masks = ("mask", "mask_bwd")[: 1 + step.inverted] if plan.layout == "table" else ()
            return "pair_fwd", "pair_bwd", *masks

        capacities = {level: room.capacity for level, room in plan.rooms.items()}
        self._chain = chain = FixedChain(buffers, plan.steps, plan.extents[0], capacities, wanted, also)
        self._layouts = FixedLayouts(buffers, plan.layout)
        arrays = [
            self._layouts.add(layer, step.inverse_of is not None)
            for step, layer in zip(plan.steps, chain.layers, strict=True)
        ]
        self.status = buffers.status
        self._sides = SideStream(), SideStream()
        self._of_voxels, self._of_points = self._schedule(False), self._schedule(True)
        fields = result_fields(plan, input_rows, arrays, buffers.status)
        self._results: dict[Any, FixedResult] = {
            None: FixedResult(**fields, _fetch=partial(_fetch, chain.host_status, stream.gpu))
        }
        self._kind: Any = ()
        """Of the latest input: None for voxels, else the points' dtype and width. () before the first."""
        if options:
            first = chain.input
            self._voxelizer = FixedVoxelizer(
                buffers, options, plan.extents[0][0], self._input, first.rows, first.buffer.address
            )
        stream.wait()

    def _schedule(self, from_points: bool) -> Schedule:
        """Everything that follows the input. Voxels that come from points are yet to be indexed."""
        schedule, chain = Schedule(self._sides), self._chain
        main, side, input_side = schedule.lanes
        if from_points and not chain.checks_aside:
            chain.enqueue_check(main)
        schedule.follow(input_side, main)
        if not from_points:  # Otherwise the voxels' features have started it.
            schedule.follow(side, main)
        elif chain.checks_aside:
            chain.enqueue_check(input_side)
        chain.schedule(schedule, main, side, input_side)
        schedule.follow(main, input_side)
        schedule.follow(main, side)
        chain.send_status(schedule, side)
        self._layouts.enqueue(main)
        schedule.follow(main, side)
        return schedule

    def _begin(self, kind: Any) -> int:
        """The call's stream. Restoring the padding relies on the last call having been whole, and alike."""
        on = runtime.stream()
        if self._kind not in (kind, ()):
            self._buffers.reset(Stream(self._gpu, on))
        self._kind = "interrupted"
        return on

    def from_voxels(self, coords: Array, count: int | Array) -> FixedResult:
        """Integers `[N, 1 + D]`."""
        on = self._begin(None)
        self._chain.enqueue_input(on, strided_rows(coords), *_rows(coords, count), coords.dtype, self._input)
        return self._finish(on, None)

    def from_points(
        self, points: Array, batch: Array | None, frame_rows: int, count: int | Array
    ) -> FixedResult:
        """Floats `[N, C]`. Without `batch`, each frame has `frame_rows` of them."""
        if not points.flags.c_contiguous and cupy.cuda.get_current_stream().is_capturing():
            raise DataError(
                "The points are not C-contiguous, and a graph cannot allocate a copy.", "Make them so first."
            )
        kind, voxelizer, points = (points.dtype, points.shape[1]), self._voxelizer, runtime.contiguous(points)
        if kind not in self._results:
            arrays = {"features": voxelizer.features(*kind), **voxelizer.per_point}
            self._results[kind] = replace(self._results[None], **arrays, attrs=point_fields(self._config))
        on = self._begin(kind)
        voxelizer.enqueue_voxels(on, points, batch, frame_rows, *_rows(points, count))
        self._sides[0].follow(on)
        voxelizer.enqueue_features(self._sides[0].handle, points, self._results[kind].features)
        return self._finish(on, kind)

    def _finish(self, on: int, kind: Any) -> FixedResult:
        (self._of_voxels if kind is None else self._of_points).run(on)
        self._kind = kind
        return self._results[kind]


def _rows(array: Array, count: int | Array) -> tuple[int, Count]:
    return (count, Count()) if isinstance(count, int) else (len(array), Count(count.data.ptr, count.itemsize))


def _fetch(host_status: np.ndarray, gpu: int) -> np.ndarray:
    with closing(gpu_scope(gpu)):
        cudart.deviceSynchronize()  # A graph may have been replayed on any stream.
    return host_status
