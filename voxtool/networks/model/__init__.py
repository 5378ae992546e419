"""A model: a network's rulebooks, and the operations on features with their weights. It needs no torch.

`cuda.Plan` turns one into launches. To add a kind of operation, describe it here and schedule it there.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voxtool.core.geometry import Shape
from voxtool.core.results import Array
from voxtool.networks.chain import Step
from voxtool.ops.pool import Reduction


@dataclass(frozen=True)
class Value:
    """An array that depends on the input. With a `level`, it has a row of the `shape` for each voxel."""

    number: int
    dtype: str
    itemsize: int
    level: int | None
    shape: Shape


def coords_of(level: int, dims: int) -> Value:
    """A level's coordinates."""
    return Value(-1 - level, "int32", 4, level, (1 + dims,))


class Convolution(NamedTuple):
    """`sum * scale + shift + residual`, then maybe a ReLU. With no `step`, each row reads only itself."""

    result: Value
    source: Value
    weight: np.ndarray
    """Floats `[K, Cin, Cout]`."""
    precision: str
    """The type of the result, or `tf32`."""
    step: int | None = None
    shift: np.ndarray | None = None
    scale: np.ndarray | None = None
    residual: Value | None = None
    relu: bool = False


class Pooling(NamedTuple):
    """A mean or a maximum over the rows that a step joins."""

    result: Value
    source: Value
    step: int
    reduction: Reduction


class Concatenation(NamedTuple):
    """The channels of values with one type and level, side by side."""

    result: Value
    sources: tuple[Value, ...]


class Densifying(NamedTuple):
    """`[B, C, *grid]` or `[B, *grid, C]`, with zeros where there is no voxel."""

    result: Value
    source: Value
    channels_first: bool


class Call(NamedTuple):
    """Another library's operation, in which a level's unused rows cannot reach a used one.

    `function(rows of each level, arrays of the sources, out)` gives the results. `out` has, for each result,
    None or the array that it is needed in, which the function may write into and return.
    """

    results: tuple[Value, ...]
    sources: tuple[Value, ...]
    function: Callable[[Mapping[int, int], Sequence[Array], Sequence[Array | None]], Sequence[Array]]


Operation = Convolution | Pooling | Concatenation | Densifying | Call


def reads(operation: Operation) -> tuple[Value, ...]:
    """The values that an operation needs."""
    if isinstance(operation, Call | Concatenation):
        return operation.sources
    if isinstance(operation, Convolution) and operation.residual:
        return operation.source, operation.residual
    return (operation.source,)


def writes(operation: Operation) -> tuple[Value, ...]:
    """The values that an operation makes."""
    return operation.results if isinstance(operation, Call) else (operation.result,)


@dataclass(frozen=True)
class Model:
    """From `features` on the batch size and grid `extents`, through the operations, to `outputs`."""

    features: Value
    extents: Shape
    steps: tuple[Step, ...]
    operations: Sequence[Operation]
    outputs: Sequence[Value]

    def with_last_uses(self) -> Iterator[tuple[Operation, list[Value]]]:
        """Each operation, and the values that nothing needs after it."""
        needed, last = set(self.outputs), []
        for operation in reversed(self.operations):
            used = dict.fromkeys((*reads(operation), *writes(operation)))
            last.append([value for value in used if value not in needed])
            needed.update(used)
        return zip(self.operations, reversed(last), strict=True)
