"""A whole model as one CUDA graph: traced, lowered to a `Model`, planned on fixed buffers and captured."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from importlib import import_module
from math import ceil, isfinite
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from voxtool.core.errors import DataError, OptionError
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.engines import engine_for
from voxtool.torch.engines.cpu import CpuEngine
from voxtool.torch.freezing.branches import all_traces, trace_for
from voxtool.torch.freezing.checking import alike, own_result
from voxtool.torch.freezing.rules import refuse
from voxtool.torch.freezing.tracing import Trace
from voxtool.torch.indices import check_indices
from voxtool.torch.interfaces import interface_of
from voxtool.torch.sparse.cells import check_row_counts
from voxtool.torch.sparse.functions import refuse_tangents
from voxtool.torch.state import ModelState

TF32_SWITCHES: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
_LIKE_THE_FRAMES = "Give an example that is like the frames to come."


class Frozen:
    """What `freeze` returns. Call it with a `SparseConvTensor` like the example, of any number of rows."""

    capacities: list[int]
    """The most rows that the graph takes: in the input, then after each strided or transposed layer."""
    ungraphed_calls = 0
    """The calls so far that ran step by step, as all do on the CPU."""

    def __init__(
        self, model: Callable[[SparseConvTensor], Any], example: SparseConvTensor, headroom: float | None
    ):
        self._kind, self._batch_size = _kind_of(example), example.batch_size
        self._precisions = [each.fp32_precision for each in TF32_SWITCHES]
        state = ModelState(model)
        self._traces, self._for_any_batch_size = all_traces(model, example, state)
        first = self._traces[0]
        row_counts = first.lowering.row_counts(example)
        check_levels(row_counts)
        expected = own_result(model, example, first, state)
        if not alike(self._step_by_step(first, example), expected):
            refuse("The model", "computes outside torch's operators, such as in a compiled extension")
        for each in self._for_any_batch_size[:1]:  # A model may tell a symbol from an int, as by its type.
            if not (
                each.unmet_by(example, example.batch_size)
                or alike(self._step_by_step(each, example), expected)
            ):
                self._for_any_batch_size = []

        self._row_counts, self._graph = row_counts, None
        if headroom is None:  # Only the traces are wanted.
            return
        capacities = {level: ceil(count * headroom) for level, count in row_counts.items()}
        self.capacities = list(capacities.values())
        if not isinstance(engine_for(example.features), CpuEngine):
            self._graph = import_module("voxtool.torch.freezing.graph").Graph(
                first, example, row_counts, capacities
            )

    @torch.compiler.disable
    def __call__(self, x: SparseConvTensor) -> Any:
        """What the model gave for `x` when it was frozen, with no gradients and no cached rulebooks."""
        traces = (
            self._traces if getattr(x, "batch_size", None) == self._batch_size else self._for_any_batch_size
        )
        if (kind := _kind_of(x)) != self._kind or not traces:
            raise DataError(
                f"The input has {_describe(kind, x.batch_size)}, "
                f"but the model was frozen for {_describe(self._kind, self._batch_size)}.",
                "Freeze it again, with an example like this input.",
            )
        features, indices = x.features, x._indices.rows()
        check_indices(indices, x.spatial_shape)
        check_row_counts(features, indices.shape[0])
        if forward_ad._current_level >= 0:
            refuse_tangents(features)
        if (
            self._graph
            and traces is self._traces
            and (flat := self._graph.run(features, indices, x.batch_size)) is not None
        ):
            return traces[0].rebuild(iter(flat))
        self.ungraphed_calls += 1
        return self._step_by_step(trace_for(traces, x), x)

    def __deepcopy__(self, memo: Any) -> "Frozen":
        """The weights never change and calls take turns, so a copy shares them and the graph."""
        return copy(self)

    def _step_by_step(self, chosen: Trace, x: SparseConvTensor) -> Any:
        device = x.features.device
        with torch.no_grad(), torch.autocast(device.type, enabled=False), _with_precisions(self._precisions):
            # An output may be an input, or a view of one.
            inputs = (
                each.to(device, memory_format=torch.contiguous_format, copy=True)
                for each in (x.features, x._indices.rows())
            )
            flat = chosen.module(*inputs, torch.empty(x.batch_size, 0))
            constants = {id(each) for each in chosen.lowering.outputs}
            return chosen.rebuild(
                each.clone() if isinstance(each, Tensor) and id(each) in constants else each for each in flat
            )


@contextmanager
def _with_precisions(wanted: list[str]) -> Iterator[None]:
    """A graph keeps the TF32 switches as they were when it was captured, and so must the steps."""
    changed = [
        (each, each.fp32_precision, value)
        for each, value in zip(TF32_SWITCHES, wanted, strict=True)
        if each.fp32_precision != value
    ]
    try:
        for switch, _, value in changed:
            switch.fp32_precision = "ieee" if value == "none" else value
        yield
    finally:
        for switch, before, _ in changed:
            switch.fp32_precision = before


def check_input(x: Any) -> None:
    """Refuse anything but a sparse tensor."""
    if not isinstance(x, SparseConvTensor):
        raise DataError(f"The input is a {type(x).__name__}.", "Give voxtool.torch's SparseConvTensor.")


def _kind_of(x: SparseConvTensor) -> tuple[Any, ...]:
    check_input(x)
    features = x.features
    return [*x.spatial_shape], features.shape[1:], features.dtype, features.device


def _describe(kind: tuple[Any, ...], batch_size: int) -> str:
    shape, channels, dtype, device = kind
    return f"rows of {list(channels)} {dtype} on {device}, batch size {batch_size} and the grid {shape}"


def freeze(
    model: Callable[[SparseConvTensor], Any], example: SparseConvTensor, *, headroom: float = 1.5
) -> Frozen:
    """A model in evaluation mode as one CUDA graph, with its BatchNorms, residuals and ReLUs fused.

    Args:
        model: Takes a `SparseConvTensor`, and returns sparse or dense tensors, in tuples, lists or dicts.
            It is left as it was. Its weights are copied, so later changes to them need a new `freeze`.
        example: A typical input. It fixes the grid, the channels, the type and the device.
        headroom: Each level's capacity, in times the example's rows there. Larger frames, other batch sizes
            and repeated cells get the right answer too, but step by step.
    """
    check_headroom(headroom)
    if interface := interface_of(example):
        return interface.freeze(model, example, headroom)
    check_freezable(model, example)
    with torch.inference_mode(False), torch.no_grad():
        return Frozen(model, example, headroom)


def checked_traces(
    model: Callable[[SparseConvTensor], Any], example: SparseConvTensor
) -> tuple[list[Trace], dict[int, int], Any]:
    """The example's trace and any for all batch sizes, its rows on each level, and the model's result."""
    frozen = Frozen(model, example, None)
    return [frozen._traces[0], *frozen._for_any_batch_size], frozen._row_counts, frozen(example)


def check_levels(row_counts: dict[int, int]) -> None:
    """Refuse an example that shows nothing of some level."""
    if not all(row_counts.values()):
        raise DataError("The example has no voxels after one of the layers.", _LIKE_THE_FRAMES)


def check_headroom(headroom: Any) -> None:
    """Refuse a factor that would not hold the example itself."""
    if not (isinstance(headroom, int | float) and isfinite(headroom) and headroom >= 1):
        raise OptionError(f"headroom is {headroom!r}.", "Give a number from 1 up.")


def check_freezable(model: Callable[[SparseConvTensor], Any], example: SparseConvTensor) -> None:
    """Refuse a model in training mode, and an example that shows nothing."""
    if isinstance(model, nn.Module) and model.training:
        raise OptionError("The model is in training mode.", "Call eval() on it first.")
    check_example(example)


def check_example(example: SparseConvTensor) -> None:
    """Refuse an example that shows nothing."""
    if _kind_of(example) and not len(example.features):
        raise DataError("The example has no voxels.", _LIKE_THE_FRAMES)
    check_row_counts(example.features, len(example.indices))
