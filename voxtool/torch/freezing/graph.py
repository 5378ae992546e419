"""Capturing a model's plan as a CUDA graph, and replaying it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from voxtool.backends.cuda.rows import rows_at
from voxtool.backends.cuda.schedule import Schedule
from voxtool.networks.model import Model, Value
from voxtool.networks.model.cuda import Plan
from voxtool.networks.model.folding import fold
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.engines import engine_for
from voxtool.torch.freezing.tracing import Trace
from voxtool.torch.freezing.translating import translate


class Replaying:
    """A plan on one device. Calls take turns, whatever their threads and streams."""

    _plan: Plan
    _engine: Any
    _changed_stream = False

    def __init__(self, example: Tensor) -> None:
        self._device, self._lock = example.device, Lock()
        self._graphs: dict[Schedule, Any] = {}
        with self._on_device():
            self._engine = engine_for(example)

    def __del__(self) -> None:
        if self._changed_stream:  # The buffers return to their first stream, which knows nothing of this one.
            self._engine.wait()

    def _on_device(self) -> Any:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def _capture(self, *schedules: Schedule, untried: Sequence[Schedule] = ()) -> None:
        """The schedules must later run in this order, since torch's results in them share memory.

        All but the `untried` first run on no rows, so that torch's libraries are ready for the capture.
        """
        for schedule in schedules:
            self._enqueue(schedule, self._engine.handle)
        if self._device.type == "cuda":
            stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
            for schedule in (*schedules, *untried):
                self._graphs[schedule] = graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    self._enqueue(schedule, stream.cuda_stream)

    def _enqueue(self, schedule: Schedule, on: int) -> None:
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):  # The trace has its casts.
            schedule.run(on)

    def _replay(self, schedule: Schedule) -> None:
        if self._graphs:
            self._graphs[schedule].replay()
        else:
            self._enqueue(schedule, self._engine.handle)

    @contextmanager
    def turn(self, features: Tensor) -> Iterator[None]:
        """Around all use of the plan, on torch's current stream."""
        with self._lock, self._on_device():
            engine: Any = engine_for(features)
            if engine.handle != self._engine.handle:
                engine.adopt(self._engine)
                self._engine, self._changed_stream = engine, True
            try:
                yield
            except BaseException:  # Such as an interrupt, after which the buffers may be in any state.
                self._reset()
                raise

    def _reset(self) -> None:
        self._plan.buffers.reset(self._engine)
        self._engine.wait()

    def _begin(self, indices: Tensor) -> None:
        engine, (down, across) = self._engine, indices.stride()
        rows = rows_at(engine.address(indices), indices.shape, (4 * down, 4 * across))
        self._plan.begin(engine.handle, rows, indices.shape[0])


class Graph(Replaying):
    """A frozen model's trace as one graph."""

    def __init__(
        self,
        trace: Trace,
        example: SparseConvTensor,
        row_counts: Mapping[int, int],
        capacities: Mapping[int, int],
    ) -> None:
        super().__init__(example.features)
        lowering, self._trace = trace.lowering, trace
        outputs = [each for each in lowering.outputs if isinstance(each, Value)]
        operations, extents = fold(translate(lowering.calls), outputs), lowering.extents(example.batch_size)
        self.model = Model(lowering.features, extents, lowering.steps.finished(), operations, outputs)
        with self._on_device():
            self._plan = Plan(self._engine, self.model, capacities, row_counts)
            self._capture(self._plan.schedule)

    def run(self, features: Tensor, indices: Tensor, batch_size: int) -> list[Any] | None:
        """Copies of the outputs. None if the frame does not fit or suit the trace, or rows repeat."""
        count, plan = features.shape[0], self._plan
        if count > plan.features.shape[0] or indices.device != self._device:
            return None
        with self.turn(features):
            self._begin(indices)
            plan.features[:count].copy_(features.detach() if features.requires_grad else features)
            self._replay(plan.schedule)
            counts = plan.counts(self._engine)
            if counts is None or (self._trace.conditions and self._trace.unmet(counts, batch_size)):
                return None
            return [self._copy(each, counts) for each in self._trace.lowering.outputs]

    def _copy(self, output: Any, counts: Mapping[int, int]) -> Any:
        if isinstance(output, Value):
            whole = self._plan.arrays[output]
            output = whole if output.level is None else whole[: counts[output.level]]
        return output.clone(memory_format=torch.contiguous_format) if isinstance(output, Tensor) else output
