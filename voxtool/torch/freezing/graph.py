"""Capturing a model's plan as a CUDA graph, and replaying it."""

from collections.abc import Mapping
from contextlib import nullcontext
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from voxtool.backends.cuda.rows import rows_at
from voxtool.networks.model import Model, Value
from voxtool.networks.model.cuda import Plan
from voxtool.networks.model.folding import fold
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.engines import engine_for
from voxtool.torch.freezing.tracing import Trace
from voxtool.torch.freezing.translating import translate


class Graph:
    """Calls take turns, whatever their threads and streams."""

    _engine: Any
    _graph: Any = None
    _changed_stream = False

    def __init__(
        self,
        trace: Trace,
        example: SparseConvTensor,
        row_counts: Mapping[int, int],
        capacities: Mapping[int, int],
    ) -> None:
        lowering, self._trace = trace.lowering, trace
        self._device, self._lock = example.features.device, Lock()
        outputs = [each for each in lowering.outputs if isinstance(each, Value)]
        operations, extents = fold(translate(lowering.calls), outputs), lowering.extents(example.batch_size)
        self.model = Model(lowering.features, extents, lowering.steps.finished(), operations, outputs)
        with self._on_device():
            self._engine = engine_for(example.features)
            self._plan = Plan(self._engine, self.model, capacities, row_counts)
            self._enqueue(
                self._engine.handle
            )  # On no rows, so that torch loads its kernels before the capture.
            if example.features.is_cuda:
                self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
                with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                    self._enqueue(stream.cuda_stream)

    def __del__(self) -> None:
        if self._changed_stream:  # The buffers return to their first stream, which knows nothing of this one.
            self._engine.wait()

    def _on_device(self) -> Any:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def _enqueue(self, on: int) -> None:
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):  # The trace has its casts.
            self._plan.schedule.run(on)

    def run(self, features: Tensor, indices: Tensor, batch_size: int) -> list[Any] | None:
        """Copies of the outputs. None if the frame does not fit or suit the trace, or rows repeat."""
        count, plan = features.shape[0], self._plan
        if count > plan.features.shape[0] or indices.device != self._device:
            return None
        with self._lock, self._on_device():
            engine: Any = engine_for(features)
            if engine.handle != self._engine.handle:
                engine.adopt(self._engine)
                self._engine, self._changed_stream = engine, True
            try:
                down, across = indices.stride()
                plan.begin(
                    engine.handle,
                    rows_at(engine.address(indices), indices.shape, (4 * down, 4 * across)),
                    count,
                )
                plan.features[:count].copy_(features.detach() if features.requires_grad else features)
                if self._graph:
                    self._graph.replay()
                else:
                    self._enqueue(engine.handle)
                counts = plan.counts(engine)
            except BaseException:  # Such as an interrupt, after which the buffers may be in any state.
                plan.buffers.reset(engine)
                engine.wait()
                raise
            if counts is None or (self._trace.conditions and self._trace.unmet(counts, batch_size)):
                return None
            return [self._copy(each, counts) for each in self._trace.lowering.outputs]

    def _copy(self, output: Any, counts: Mapping[int, int]) -> Any:
        if isinstance(output, Value):
            whole = self._plan.arrays[output]
            output = whole if output.level is None else whole[: counts[output.level]]
        return output.clone(memory_format=torch.contiguous_format) if isinstance(output, Tensor) else output
