"""A model: a network's rulebooks, and the operations on features with their weights. It needs no torch.

`cuda.Plan` turns one into launches, and `cpu.run` computes it with NumPy. A new kind of operation is
described here, and needs a case in both of those, in `encoding` and in `decoding`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np

from voxtool.core.geometry import Shape
from voxtool.core.results import Array
from voxtool.networks.chain import Step
from voxtool.ops.pool import Reduction

FLOATS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
"""The types that the operations compute on, and their sizes."""
FUNCTIONS = {
    **dict.fromkeys(("copy", "abs", "exp", "log", "sqrt", "tanh", "sigmoid", "log_sigmoid", "relu"), 1),
    **dict.fromkeys(("selu", "gelu", "gelu_tanh", "silu", "mish", "hardsigmoid", "hardswish"), 1),
    **dict.fromkeys(("add", "multiply", "divide", "maximum", "minimum", "power", "leaky_relu"), 2),
    **dict.fromkeys(("multiply_add", "clamp", "elu", "softplus"), 3),
}
"""What `Elementwise` can do, and with how many operands. channels.cu lists them in the same order."""
NORMALIZATIONS = ("layer_norm", "softmax", "log_softmax")
ROW_FUNCTIONS = (*NORMALIZATIONS, "sum", "mean", "norm", "max", "argmax", "class")
"""What `AcrossChannels` can do, in the order of channels.cu. Those from `sum` on give one number a row.
`class` is `argmax`, but -1 where the largest score is NaN or infinite."""


@dataclass(frozen=True)
class Value:
    """An array that depends on the input. With a `level`, it has a row of the `shape` for each voxel."""

    number: int
    dtype: str
    itemsize: int
    level: int | None
    shape: Shape

    @property
    def channels(self) -> int:
        """The numbers in a row. A dense value's rows are its frames."""
        return prod(self.shape[self.level is None :])


def alike(one: Value, other: Value) -> bool:
    """Whether two values have one type, level and shape."""
    return (one.dtype, one.level, one.shape) == (other.dtype, other.level, other.shape)


def coords_of(level: int, dims: int) -> Value:
    """A level's coordinates."""
    return Value(-1 - level, "int32", 4, level, (1 + dims,))


class Convolution(NamedTuple):
    """`sum * scale + shift + residual`, then maybe a ReLU. With no `step`, each row reads only itself."""

    result: Value
    source: Value
    weight: np.ndarray
    """Floats `[K, Cin / groups, Cout]`."""
    precision: str
    """The type of the result, or `tf32`."""
    step: int | None = None
    shift: np.ndarray | None = None
    scale: np.ndarray | None = None
    residual: Value | None = None
    relu: bool = False

    @property
    def groups(self) -> int:
        """Only a convolution with a `step` may have more than one."""
        return self.source.channels // self.weight.shape[1]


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
    """`[B, *grid, C]` with zeros where there is no voxel, transposed to `axes`, in the result's shape."""

    result: Value
    source: Value
    axes: Shape


class Elementwise(NamedTuple):
    """One of `FUNCTIONS`, computed in float32, or in float64 if any value has that type.

    An operand has the result's channels or one: it is a value with the result's rows, or a float64 vector.
    """

    result: Value
    function: str
    operands: tuple[Value | np.ndarray, ...]


class AcrossChannels(NamedTuple):
    """One of `ROW_FUNCTIONS`, on each row. The other fields are those of a LayerNorm, as float64."""

    result: Value
    source: Value
    function: str
    epsilon: float = 0.0
    scale: np.ndarray | None = None
    shift: np.ndarray | None = None


class Selection(NamedTuple):
    """Some of the source's channels, in any order."""

    result: Value
    source: Value
    channels: Shape


class Call(NamedTuple):
    """Another library's operation, in which a level's unused rows cannot reach a used one.

    `function(rows of each level, arrays of the sources, out)` gives the results. `out` has, for each result,
    None or the array that it is needed in, which the function may write into and return.
    """

    results: tuple[Value, ...]
    sources: tuple[Value, ...]
    function: Callable[[Mapping[int, int], Sequence[Array], Sequence[Array | None]], Sequence[Array]]


Operation = (
    Convolution | Pooling | Concatenation | Densifying | Elementwise | AcrossChannels | Selection | Call
)


def reads(operation: tuple[Any, ...]) -> tuple[Value, ...]:
    """The values that an operation needs: those in any field but the first."""
    fields = (field if isinstance(field, tuple) else (field,) for field in operation[1:])
    return tuple(each for field in fields for each in field if isinstance(each, Value))


def writes(operation: tuple[Any, ...]) -> tuple[Value, ...]:
    """The values that an operation makes: those in its first field."""
    first = operation[0]
    return (first,) if isinstance(first, Value) else tuple(each for each in first if each is not None)


def parts_of(join: Concatenation) -> list[tuple[Value, int]]:
    """Each part, and its first channel."""
    return list(
        zip(join.sources, accumulate((part.shape[0] for part in join.sources), initial=0), strict=False)
    )


def working_type(operation: Operation) -> str:
    """The type in which an operation's sums and functions are computed."""
    is_double = any(each.dtype == "float64" for each in (*reads(operation), *writes(operation)))
    return "float64" if is_double else "float32"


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
