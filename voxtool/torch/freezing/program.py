"""A frozen model: a list of steps on numbered values, with its own copy of every weight.

Level 0 is the input's rows. Level n + 1 is the output of link n, unless that is a submanifold.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxtool.core.geometry import Geometry, Shape


@dataclass(frozen=True)
class Value:
    """A tensor that depends on the input. With a `level`, its first axis is that level's rows."""

    number: int
    dtype: torch.dtype
    level: int | None = None
    row_shape: Shape = ()


def indices_of(level: int, dims: int) -> Value:
    """A level's coordinates."""
    return Value(-1 - level, torch.int32, level, (1 + dims,))


@dataclass(frozen=True)
class RowCount:
    """Stands for the length of a level's values."""

    level: int


@dataclass(frozen=True)
class BatchSize:
    """Stands for a multiple of the input's batch size."""

    times: int


class Link(NamedTuple):
    """A rulebook."""

    source: int
    geometry: Geometry


class Call(NamedTuple):
    """One of torch's operators. `result` is a value, or a tuple of them."""

    result: Any
    operator: Any
    arguments: dict[str, Any]


class Convolution(NamedTuple):
    """`sum * scale + shift + residual`, then maybe ReLU. With no link, each row reads only itself."""

    result: Value
    source: Value
    weight: Tensor
    """`[Cout, K, Cin]`."""
    link: int | None = None
    inverse: bool = False
    shift: Tensor | None = None
    scale: Tensor | None = None
    residual: Value | None = None
    relu: bool = False


class Pooling(NamedTuple):
    """A maximum, or else a mean."""

    result: Value
    source: Value
    link: int
    largest: bool


class Densifying(NamedTuple):
    """`SparseConvTensor.dense`."""

    result: Value
    source: Value
    channels_first: bool


class Sparse(NamedTuple):
    """A `SparseConvTensor` among the outputs."""

    features: Value
    indices: Value
    spatial_shape: Shape
    batch_size: int


Step = Call | Convolution | Pooling | Densifying


class Program(NamedTuple):
    """`outputs` is the model's result, with values for its tensors."""

    features: Value
    extents: Shape
    """The batch size and grid on which the model puts the input's rows."""
    links: list[Link]
    steps: list[Step]
    outputs: Any


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any, whole: Any = ()) -> Any:
    """Nested tuples, lists and dicts, with `function` applied to the rest, and to any of the type `whole`.

    `others` have the same nesting.
    """
    if isinstance(tree, dict):
        mapped = copy(tree)
        for key in tree:
            mapped[key] = map_leaves(function, tree[key], *(each[key] for each in others), whole=whole)
        return mapped
    if not isinstance(tree, tuple | list) or isinstance(tree, whole):
        return function(tree, *others)
    items = [map_leaves(function, *each, whole=whole) for each in zip(tree, *others, strict=True)]
    return (
        type(tree)(*items)
        if hasattr(tree, "_fields")
        else list(items)
        if isinstance(tree, list)
        else tuple(items)
    )


def leaves(tree: Any, kind: type) -> list[Any]:
    """The leaves of one type, in order."""
    found: list[Any] = []
    map_leaves(found.append, tree)
    return [leaf for leaf in found if isinstance(leaf, kind)]


def reads(step: Step) -> list[Value]:
    """The values that a step needs."""
    return leaves(step[1:], Value)


def last_reads(program: Program) -> list[list[Value]]:
    """For each step, the values that nothing needs after it."""
    needed, last = set(leaves(program.outputs, Value)), []
    for step in reversed(program.steps):
        last.append([value for value in dict.fromkeys(reads(step)) if value not in needed])
        needed.update(last[-1])
    return last[::-1]


class Values(dict[Value, Tensor]):
    """The tensors of one run."""

    def __init__(self, batch_size: int, row_counts: dict[int, int]) -> None:
        self._batch_size, self.row_counts = batch_size, row_counts

    def resolve(self, leaf: Any) -> Any:
        """What a leaf of a step stands for."""
        if isinstance(leaf, Value):
            return self[leaf]
        if isinstance(leaf, RowCount):
            return self.row_counts[leaf.level]
        return leaf.times * self._batch_size if isinstance(leaf, BatchSize) else leaf

    def call(self, step: Call) -> None:
        """Run an operator, and keep its results."""
        results = step.operator(**map_leaves(self.resolve, step.arguments))
        map_leaves(self.__setitem__, step.result, results)
