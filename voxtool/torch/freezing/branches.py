"""Tracing each way through a model's branches on sizes, and finding the way that a frame takes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import torch

from voxtool.core.errors import DataError, VoxtoolError
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.freezing.rules import refuse
from voxtool.torch.freezing.tracing import Trace, trace
from voxtool.torch.layer import KernelLayer
from voxtool.torch.state import ModelState

_MOST_BRANCHES = 6
"""The ways through a model's branches to trace, besides those of the example and of an empty frame."""


def all_traces(model: Any, example: SparseConvTensor, state: ModelState) -> tuple[list[Trace], list[Trace]]:
    """The traces for the example's batch size, its own first, and those for any batch size."""
    copies: dict[Any, Any] = {}

    def attempt(
        x: SparseConvTensor, any_batch_size: bool = False, answers: Sequence[bool] = ()
    ) -> list[Trace]:
        """These only widen what the frozen model takes, so a way that cannot be frozen is left out."""
        with suppress(VoxtoolError), without_counting(state):
            return [trace(model, x, copies, any_batch_size, answers)]
        return []

    with without_counting(state):  # The second run sees whatever the first has left in the model.
        first, second = (trace(model, example, copies) for _ in range(2))
    if not _same_trace(first, second):
        refuse("The model", "changes from one call to the next", "Freeze the part that works on one frame.")
    own = [first, *(attempt(first_rows(example, 0, example.batch_size)) if first.conditions else ())]
    for turn in islice(_untried_turns(own), _MOST_BRANCHES):
        own += attempt(example, False, turn)
    return own, attempt(first_rows(example, len(example.features), example.batch_size + 2), True)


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
    """Inside the block no layer records its voxel count, and after it the model is as it was."""
    with state:
        for module in state.modules:
            if isinstance(module, KernelLayer):
                module.record_voxel_count = False
        yield


def first_rows(x: SparseConvTensor, rows: int, batch_size: int) -> SparseConvTensor:
    """A copy of so many rows, with another batch size."""
    new = SparseConvTensor(x.features.new_empty(0, 0), x.indices[:rows].clone(), x.spatial_shape, batch_size)
    return new.replace_feature(x.features[:rows].clone())


def _same_trace(one: Trace, other: Trace) -> bool:
    constants = (
        [getattr(each.module, node.target) for node in each.module.graph.find_nodes(op="get_attr")]
        for each in (one, other)
    )
    return one.module.code == other.module.code and all(
        a is b or (a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True))
        for a, b in zip(*constants, strict=True)
    )


def trace_for(traces: list[Trace], x: SparseConvTensor) -> Trace:
    """The trace in which the model's branches go as they do for `x`."""
    lines = []
    for each in traces:
        if not each.conditions or not (unmet := each.unmet(each.lowering.row_counts(x), x.batch_size)):
            return each
        lines.append(unmet.line)
    raise DataError(
        f"The model branches on a size at {lines[0]}, and this frame goes a way that was not frozen.",
        "Run the model itself on this frame, or freeze it again with an example like this frame.",
    )
