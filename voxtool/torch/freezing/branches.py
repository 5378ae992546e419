"""Tracing each way through a model's branches on sizes, and finding the way that a frame takes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor, fx

from voxtool.core.errors import DataError, VoxtoolError
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.freezing.tracing import RemembersError, Shared, Trace, trace
from voxtool.torch.layer import KernelLayer
from voxtool.torch.state import ModelState

_MOST_BRANCHES = 6
"""The ways through a model's branches to trace, besides those of the example and of an empty frame."""


def all_traces(model: Any, example: SparseConvTensor, state: ModelState) -> tuple[list[Trace], list[Trace]]:
    """The traces for the example's batch size, its own first, and those for other batch sizes."""
    try:
        return _all_traces(model, example, state, Shared())
    except (
        RemembersError
    ):  # What it keeps may only be a constant that it made in the shape of a frame's tensor.
        with suppress(VoxtoolError):
            return _all_traces(model, example, state, Shared(constant_fills=True))
        raise


def _all_traces(
    model: Any, example: SparseConvTensor, state: ModelState, shared: Shared
) -> tuple[list[Trace], list[Trace]]:
    def attempt(
        rows: int, batch_size: int, any_batch_size: bool = False, answers: Sequence[bool] = ()
    ) -> list[Trace]:
        """These only widen what the frozen model takes, so a way that cannot be frozen is left out."""
        with suppress(VoxtoolError):
            return [trace(model, first_rows(example, rows, batch_size), shared, any_batch_size, answers)]
        return []

    rows, frames = len(example.features), example.batch_size
    with without_counting(state):  # Each run sees whatever those before it have left in the model.
        own = [trace(model, example, shared)]
        own += attempt(0, frames) if own[0].conditions else []
        for turn in islice(_untried_turns(own), _MOST_BRANCHES):
            own += attempt(rows, frames, False, turn)
        if not _same_trace(own[0], trace(model, example, shared)):
            raise RemembersError("changes from one call to the next")
    with without_counting(state):
        others = attempt(rows, frames + 2, True)
    if frames > 1 and any(each.unmet_by(example, 1) for each in others):
        with without_counting(state):  # One frame often goes its own way, as in `squeeze`.
            others += attempt(rows, 1)
    return own, others


def _untried_turns(traces: list[Trace]) -> Iterator[tuple[bool, ...]]:
    """Answers that follow a trace to one of its branches, and there go a new way. `traces` may grow."""
    tried: set[tuple[bool, ...]] = set()
    for each in traces:
        answers = tuple(bool(condition.value) for condition in each.conditions)
        for number, answer in enumerate(answers):
            turn = (*answers[:number], not answer)
            taken = (
                tuple(bool(condition.value) for condition in other.conditions[: number + 1])
                for other in traces
            )
            if turn not in tried and turn not in taken:
                tried.add(turn)
                yield turn


@contextmanager
def without_counting(state: ModelState) -> Iterator[None]:
    """Inside the block no layer records its voxel count or is compiled. After it, the model is as it was."""
    with state, torch.compiler.set_stance("force_eager"):
        for module in state.modules:
            if isinstance(module, KernelLayer):
                module.record_voxel_count = False
        yield


def first_rows(x: SparseConvTensor, rows: int, batch_size: int) -> SparseConvTensor:
    """A copy of so many rows, with another batch size."""
    indices = x.indices[:rows].clone()
    if batch_size < x.batch_size:
        indices[:, 0] %= batch_size
    new = SparseConvTensor(x.features.new_empty(0, 0), indices, x.spatial_shape, batch_size)
    return new.replace_feature(x.features[:rows].clone())


def same_constant(one: Tensor, other: Tensor) -> bool:
    """Whether two traces hold the same tensor. A NaN equals a NaN."""
    return one is other or (one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True))


def _same_trace(one: Trace, other: Trace) -> bool:
    (code, constants), (other_code, other_constants) = _outline(one), _outline(other)
    return code == other_code and all(
        same_constant(a, b) for a, b in zip(constants, other_constants, strict=True)
    )


def _outline(traced: Trace) -> tuple[list[str], list[Tensor]]:
    """The operators and the constants that the outputs need. A first call may do more, to fill a cache."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(traced.module.graph, {}))
    graph.eliminate_dead_code()
    names = {node: f"%{number}" for number, node in enumerate(graph.nodes)}
    code = [
        node.op
        if node.op == "get_attr"
        else f"{node.target} {fx.map_arg((node.args, node.kwargs), names.get)}"
        for node in graph.nodes
    ]
    return code, [getattr(traced.module, node.target) for node in graph.find_nodes(op="get_attr")]


def trace_for(traces: list[Trace], x: SparseConvTensor) -> Trace:
    """The trace in which the model's branches go as they do for `x`."""
    lines = []
    for each in traces:
        if each.batch_size not in (None, x.batch_size):
            continue
        if not (unmet := each.unmet_by(x, x.batch_size)):
            return each
        lines.append(unmet.line)
    raise DataError(
        f"The model branches on a size at {lines[0]}, and this frame goes a way that was not frozen.",
        "Run the model itself on this frame, or freeze it again with an example like this frame.",
    )
