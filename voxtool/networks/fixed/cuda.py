"""Fixed networks on a GPU. Each level's survey needs the one before, so all other work runs beside those."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime as cudart

from voxtool.backends.arrays import gpu_scope
from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.occupancy import Buffers, Count
from voxtool.backends.cuda.rows import strided_rows
from voxtool.backends.cuda.streams import SideStream, Stream, current_stream
from voxtool.core.errors import DataError
from voxtool.core.results import Array
from voxtool.networks.fixed.plan import FixedPlan, FixedResult, point_fields, result_fields
from voxtool.ops.rulebook.cuda.fixed import FixedChain, FixedStep
from voxtool.ops.rulebook.cuda.fixed_layouts import LIST, ORDER, FixedLayouts
from voxtool.ops.voxelize.cuda_fixed import FixedVoxelizer, voxelizer_specs


def _chain_steps(plan: FixedPlan) -> tuple[list[FixedStep], list[int]]:
    """The forward steps, and for each of the plan's steps the one that has its tables."""
    table, inverted = plan.layout == "table", {step.inverse_of for step in plan.steps}
    steps: list[FixedStep] = []
    places: list[int] = []
    sources = {0: 0}
    for number, step in enumerate(plan.steps):
        places.append(len(steps) if step.inverse_of is None else places[step.inverse_of])
        if step.inverse_of is None:
            capacity = plan.rooms[step.target].capacity
            steps.append(
                FixedStep(
                    sources[step.source], step.geometry, capacity, True, table, table and number in inverted
                )
            )
            sources.setdefault(step.target, len(steps))
    return steps, places


class Builder:
    """A fixed network's buffers, and the calls that fill them. Make it with its GPU current."""

    def __init__(self, plan: FixedPlan, input_rows: int, voxelizes: bool) -> None:
        stream, (steps, places) = current_stream(), _chain_steps(plan)
        options = plan.config.voxel_options if voxelizes else None
        self._gpu, self._config = stream.gpu, plan.config
        self._input_side, self._side = SideStream(), SideStream()
        self._buffers = buffers = Buffers(stream, 1 + len(plan.rooms) + FixedVoxelizer.SLOTS)
        self._input = buffers.bounded(input_rows)
        also = [ORDER if plan.layout == "table" else LIST, *(voxelizer_specs(options) if options else ())]
        self._chain = chain = FixedChain(buffers, plan.extents[0], plan.rooms[0].capacity, steps, also)
        self._layouts = FixedLayouts(buffers, plan.layout)
        arrays = [
            self._layouts.add(chain.layers[place], step.inverse_of is not None)
            for step, place in zip(plan.steps, places, strict=True)
        ]
        self.status = buffers.status
        self._status = status = _HostCopy(buffers.status, stream.gpu)
        fields = result_fields(plan, input_rows, arrays, buffers.status)
        self._results: dict[Any, FixedResult] = {None: FixedResult(**fields, _fetch=status.fetch)}
        self._kind: Any = ()
        """Of the latest input: None for voxels, else the points' dtype and width. () before the first."""
        if options:
            first = chain.input
            self._voxelizer = FixedVoxelizer(
                buffers, options, plan.extents[0][0], self._input, first.rows, first.coords.address
            )
        stream.wait()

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
        self._input_side.follow(on)
        self._side.follow(on)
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
        self._side.follow(on)
        voxelizer.enqueue_features(self._side.handle, points, self._results[kind].features)
        if not self._chain.checks_aside:
            self._chain.enqueue_check(on)
        self._input_side.follow(on)
        if self._chain.checks_aside:
            self._chain.enqueue_check(self._input_side.handle)
        return self._finish(on, kind)

    def _finish(self, on: int, kind: Any) -> FixedResult:
        """Both sides must already follow the input."""
        for layer in self._chain.layers:
            side = self._input_side if layer.target is self._chain.input else self._side
            if layer.enqueue_survey(on):
                side.follow(on)
            layer.enqueue_tables(side.handle)
        self._input_side.join(on)
        self._side.join(on)
        self._status.enqueue(self._side.handle)
        self._layouts.enqueue(on)
        self._side.join(on)
        self._kind = kind
        return self._results[kind]


def _rows(array: Array, count: int | Array) -> tuple[int, Count]:
    return (count, Count()) if isinstance(count, int) else (len(array), Count(count.data.ptr, count.itemsize))


class _HostCopy:
    """Each call ends by copying the status, so that checking it takes only a wait."""

    def __init__(self, status: Array, gpu: int) -> None:
        self._status, self._gpu = status, gpu
        self._copy = runtime.pinned(status.nbytes).view(np.int32).reshape(status.shape)
        self._copy[...] = 0

    def enqueue(self, on: int) -> None:
        cudart.memcpyAsync(
            self._copy.ctypes.data, self._status.data.ptr, self._copy.nbytes, cudart.memcpyDeviceToHost, on
        )

    def fetch(self) -> np.ndarray:
        with closing(gpu_scope(self._gpu)):
            cudart.deviceSynchronize()  # A graph may have been replayed on any stream.
        return self._copy
