"""From runs on particular frames to a program for any.

A number that a model takes from a tensor's shape looks like any other constant. So the model is traced again,
with other numbers of rows and a larger batch size, and the two programs must agree.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from voxtool.core.errors import DataError
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.freezing import rules
from voxtool.torch.freezing.interpreter import interpret
from voxtool.torch.freezing.program import BatchSize, Call, Program, Values, map_leaves
from voxtool.torch.freezing.tracing import NoRowsError, refuse, trace
from voxtool.torch.rulebooks.repeats import flatten


def general_program(
    model: Callable[[SparseConvTensor], Any], x: SparseConvTensor
) -> tuple[Program, dict[int, int], bool]:
    """The program, the example's rows on each level, and whether the program suits any batch size."""

    def copy(rows: Tensor, batch_size: int) -> SparseConvTensor:
        return SparseConvTensor(x.features[rows], x.indices[rows], x.spatial_shape, batch_size)

    order = flatten(x.indices, (x.batch_size, *x.spatial_shape)).argsort(stable=True)
    program, expected = trace(model, copy(order, x.batch_size))
    _check_results(interpret(program, copy(order, x.batch_size)), expected)

    def compared(frame: SparseConvTensor) -> tuple[Program, bool]:
        """The program that suits both, and whether some level has as many rows as in the example."""
        other, found = trace(model, frame)
        unvaried = found.row_counts.items() & expected.row_counts.items()
        return _merge(program, other, (x.batch_size, frame.batch_size)), bool(unvaried)

    def with_half(batch_size: int) -> tuple[Program, bool]:
        try:
            return compared(copy(order[len(order) // 2 :], batch_size))
        except NoRowsError:
            return compared(copy(order, batch_size))

    for_any = None
    with suppress(Exception):  # A model may be written for one batch size, and fail on another in any way.
        for_any = with_half(x.batch_size + 2)
    general, unvaried = for_any or with_half(x.batch_size)
    if unvaried:
        frame = copy(order.repeat(2), x.batch_size + 2) if for_any else copy(order[:1], x.batch_size)
        frame.indices[len(order) :, 0] = x.batch_size  # One more frame enlarges every level.
        with suppress(DataError):
            compared(frame)
    return general, expected.row_counts, bool(for_any)


def _check_results(found: Values, expected: Values) -> None:
    """Refuse a model whose program gives something else, far beyond rounding."""
    for value, tensor in expected.items():
        ours, theirs = (each.double().nan_to_num(0, 0, 0) for each in (found[value], tensor))
        if tensor.is_floating_point() and (ours - theirs).norm() > 0.1 * theirs.norm():
            refuse("The model", "computes outside torch's operators, such as in a compiled extension")


def _merge(program: Program, other: Program, batch_sizes: tuple[int, int]) -> Program:
    def merge_leaves(leaf: Any, twin: Any) -> Any:
        if isinstance(leaf, Tensor):
            if leaf.shape == twin.shape and torch.allclose(leaf, twin, 0, 0, equal_nan=True):
                return leaf
        elif leaf == twin:
            return leaf
        elif type(leaf) is int and [leaf // batch_sizes[0] * size for size in batch_sizes] == [leaf, twin]:
            return BatchSize(leaf // batch_sizes[0])
        raise ValueError

    def merge(name: str, part: Any, twin: Any) -> Any:
        try:
            return map_leaves(merge_leaves, part, twin)
        except (ValueError, TypeError, KeyError, AttributeError):
            refuse(name, "depends on the number of rows, or on something else that changes between calls")

    steps = []
    for step, twin in zip(program.steps, other.steps, strict=False):
        is_operator = isinstance(step, Call) and hasattr(step.operator, "overloadpacket")
        steps.append(merge(rules.name_of(step[1]) if is_operator else "A layer", step, twin))
    merge(
        "The model's order of operations",
        (len(program.steps), program.links),
        (len(other.steps), other.links),
    )
    extents = merge("The model's grid", program.extents, other.extents)
    return program._replace(
        extents=extents, steps=steps, outputs=merge("An output", program.outputs, other.outputs)
    )
