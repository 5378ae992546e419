"""Capturing a program as a CUDA graph, and replaying it.

Rulebooks depend only on coordinates, so they run on a branch of their own, ahead of the convolutions. That
branch ends by sending the counts to the host, which then sizes the results while the convolutions still run.
"""

from contextlib import nullcontext
from threading import Lock
from typing import Any

import numpy as np
import torch
from cupy.cuda import runtime as cudart

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.occupancy import Count
from voxtool.backends.cuda.rows import rows_at
from voxtool.backends.cuda.streams import Stream
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.engines import engine_for
from voxtool.torch.engines.cuda import CudaEngine
from voxtool.torch.freezing.launches import Launches
from voxtool.torch.freezing.program import Program, Value, Values, leaves, map_leaves
from voxtool.torch.freezing.tables import FixedTables
from voxtool.torch.rulebooks.rows import check_indices

_POLLS = 2000
"""A few milliseconds. Watching memory answers sooner than a synchronisation, but holds the GIL."""


class Graph:
    """Calls take turns, whatever their threads and streams."""

    _graph: Any = None
    _changed_stream = False

    def __init__(
        self,
        program: Program,
        example: SparseConvTensor,
        row_counts: dict[int, int],
        capacities: dict[int, int],
    ) -> None:
        features, self._batch_size = example.features, example.batch_size
        self._device, self._lock = features.device, Lock()
        self._outputs = list(dict.fromkeys(leaves(program.outputs, Value)))
        with self._on_device():
            self._engine = engine = engine_for(features)
            extents = map_leaves(Values(self._batch_size, {}).resolve, program.extents)
            self._tables = FixedTables(engine, program, extents, capacities)
            self._launches = Launches(engine, program, self._tables, row_counts)
            self._features = features.new_zeros(capacities[0], *features.shape[1:])
            status = self._tables.buffers.status
            self._status = runtime.pinned(status.nbytes).view(np.int32).reshape(status.shape)
            self._values = self._enqueue_in_turn(engine)  # On no rows. It loads every kernel.
            if features.is_cuda:
                self._capture()

    def __del__(self) -> None:
        if self._changed_stream:  # The buffers return to their first stream, which knows nothing of this one.
            self._engine.wait()

    def _on_device(self) -> Any:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def _enqueue_tables(self, on: int, after_link: Any) -> None:
        stream, buffers = Stream(self._engine.gpu, on), self._tables.buffers
        stream.grid_state = buffers.grid_state
        for link in self._tables.enqueue(stream):
            after_link(link)
        status = self._status
        cudart.memcpyAsync(status.ctypes.data, buffers.overflow, status.nbytes, cudart.memcpyDeviceToHost, on)

    def _enqueue_in_turn(self, engine: CudaEngine) -> Values:
        self._enqueue_tables(engine.handle, lambda link: None)
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            return self._launches.enqueue(engine.handle, self._features, self._batch_size, lambda link: None)

    def _capture(self) -> None:
        self._graph, main, side = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.Stream(priority=-1)
        ready = {}
        with torch.cuda.graph(self._graph, stream=main, capture_error_mode="thread_local"):
            side.wait_stream(main)
            self._enqueue_tables(side.cuda_stream, lambda link: ready.update({link: side.record_event()}))

            def wait_for(link: int) -> None:
                if link in ready:
                    main.wait_event(ready.pop(link))

            self._values = self._launches.enqueue(
                main.cuda_stream, self._features, self._batch_size, wait_for
            )
            main.wait_stream(side)

    def run(self, x: SparseConvTensor) -> Values | None:
        """Copies of the outputs. None if the frame does not fit, or has rows that are bad or repeat."""
        features, indices = x.features, x.indices
        check_indices(indices, x.spatial_shape)
        count = features.shape[0]
        if count != indices.shape[0] or count > self._features.shape[0] or indices.device != self._device:
            return None
        with self._lock, self._on_device():
            engine = engine_for(features)
            if engine.handle != self._engine.handle:
                engine.adopt(self._engine)
                self._engine, self._changed_stream = engine, True
            try:
                status = self._replay(engine, features, indices)
            except BaseException:  # Such as an interrupt, after which the buffers may be in any state.
                self._tables.buffers.reset(engine)
                engine.wait()
                raise
            if status[0][0]:
                return None
            counts = {number: status[level.rows.slot][0] for number, level in self._tables.levels.items()}
            values = Values(self._batch_size, counts)
            for value in self._outputs:
                whole = self._values[value]
                used = whole if value.level is None else whole[: counts[value.level]]
                values[value] = used.clone(memory_format=torch.contiguous_format)
            return values

    def _replay(self, engine: CudaEngine, features: torch.Tensor, indices: torch.Tensor) -> list[list[int]]:
        """The rows of `Buffers.status`."""
        status, count, (down, across) = self._status, features.shape[0], indices.stride()
        status.fill(-1)
        rows = rows_at(indices.data_ptr(), indices.shape, (4 * down, 4 * across))
        self._tables.chain.enqueue_input(engine.handle, rows, count, Count())
        self._features[:count].copy_(features.detach() if features.requires_grad else features)
        if self._graph:
            self._graph.replay()
        else:
            self._values = self._enqueue_in_turn(engine)
        if not any(status.min() >= 0 for _ in range(_POLLS)):
            engine.wait()
        return status.tolist()
